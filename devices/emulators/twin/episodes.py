"""Tells the twin of each new episode, which the serial line cannot."""

from numpy.random import Generator

from midstride.devices.device import Device
from midstride.devices.emulators.twin.scene import Twin
from midstride.devices.wrappers import DeviceWrapper
from midstride.runtime.durations import Nanos


class WithTwinEpisodes(DeviceWrapper):
    """Has the twin's scene set anew at each reset, as a person would set a real one."""

    def __init__(self, robot: Device, twin: Twin) -> None:
        super().__init__(robot)
        self._twin = twin

    def reset(self, now: Nanos, rng: Generator) -> None:
        self._twin.new_episode(int(rng.integers(2**31)))
        self.wrapped.reset(now, rng)
