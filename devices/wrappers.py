"""The adapter that makes a user's class a complete Device, and the base of devices that wrap another."""

from collections.abc import Mapping
from contextlib import suppress

from numpy.random import Generator

from midstride.devices.device import Device, MinimalDevice, Sample, SpaceValue
from midstride.runtime.durations import Nanos

REQUIRED_ATTRIBUTES = ("observation_space", "action_space", "hardware")
REQUIRED_METHODS = ("reset", "write", "read", "halt")
_OPTIONAL_ATTRIBUTES = ("safe_action", "period_s", "delay_s", "watchdog_s", "channels", "raw_channels")
_OPTIONAL_METHODS = ("tend", "park_step", "episodes_completed", "episode_ended", "counts", "close")


class DeviceWrapper(Device):
    """Declares what the wrapped device declares, and passes every call on to it. A subclass overrides some."""

    def __init__(self, device: Device) -> None:
        self.wrapped = device
        self.observation_space = device.observation_space
        self.action_space = device.action_space
        self.hardware = device.hardware
        self.safe_action = device.safe_action
        self.period_s = device.period_s
        self.delay_s = device.delay_s
        self.watchdog_s = device.watchdog_s
        self.channels = device.channels
        self.raw_channels = device.raw_channels
        self.notices = device.notices

    def reset(self, now: Nanos, rng: Generator) -> None:
        self.wrapped.reset(now, rng)

    def write(self, now: Nanos, action: SpaceValue) -> object:
        return self.wrapped.write(now, action)

    def read(self, now: Nanos) -> Sample | None:
        return self.wrapped.read(now)

    def halt(self) -> None:
        self.wrapped.halt()

    @property
    def needs_tending(self) -> bool:
        return self.wrapped.needs_tending

    @property
    def rising(self) -> bool:
        return self.wrapped.rising

    def tend(self, now: Nanos) -> str | None:
        return self.wrapped.tend(now)

    def park_step(self, now: Nanos) -> bool:
        return self.wrapped.park_step(now)

    def episodes_completed(self, count: int) -> None:
        self.wrapped.episodes_completed(count)

    def episode_ended(self) -> None:
        self.wrapped.episode_ended()

    def counts(self) -> Mapping[str, float]:
        return self.wrapped.counts()

    def power(self) -> str | None:
        return self.wrapped.power()

    def close(self) -> None:
        self.wrapped.close()


class UserDevice(Device):
    """A user's object, with the protocol's default for each optional member that it lacks.

    The object's own methods are bound directly onto the adapter, so a call costs no more than a call on the object.
    """

    def __init__(self, instance: MinimalDevice) -> None:
        self.instance = instance
        self.observation_space = instance.observation_space
        self.action_space = instance.action_space
        self.hardware = instance.hardware
        for name in REQUIRED_METHODS:
            setattr(self, name, getattr(instance, name))
        for name in _OPTIONAL_ATTRIBUTES:
            value = getattr(instance, name, None)
            if value is not None:
                setattr(self, name, value)
        for name in _OPTIONAL_METHODS:
            method = getattr(instance, name, None)
            if callable(method):
                setattr(self, name, method)

    # `__init__` hides these four behind the object's own methods.
    def reset(self, now: Nanos, rng: Generator) -> None:
        self.instance.reset(now, rng)

    def write(self, now: Nanos, action: SpaceValue) -> object:
        return self.instance.write(now, action)

    def read(self, now: Nanos) -> Sample | None:
        return self.instance.read(now)

    def halt(self) -> None:
        self.instance.halt()

    @property
    def needs_tending(self) -> bool:
        return bool(getattr(self.instance, "needs_tending", False))

    def power(self) -> str | None:
        """The user's `power` may be a method or a plain attribute, or may mean something else, as `power(watts)`."""
        power = getattr(self.instance, "power", None)
        if callable(power):
            with suppress(TypeError):
                power = power()
        return power if isinstance(power, str) else super().power()


def innermost(device: Device) -> MinimalDevice:
    """The object behind every wrapper and adapter, such as a GymDevice or the user's own."""
    while isinstance(device, DeviceWrapper):
        device = device.wrapped
    return device.instance if isinstance(device, UserDevice) else device
