"""Checks that a device keeps the Device protocol."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box, Space

from midstride.devices.device import Device, MinimalDevice, Sample, SpaceValue
from midstride.devices.sim.gym import GymDevice
from midstride.devices.spaces import Actions, observation_copier
from midstride.devices.wrappers import REQUIRED_METHODS, UserDevice, innermost
from midstride.runtime.arrays import finite
from midstride.runtime.durations import SECOND, Nanos, format_seconds, nanos
from midstride.runtime.errors import BadInput, explain

_STEPS = 50
_RESET_S = 10.0
_SLOWEST_CALL_S = 0.25
_DECLARATIONS = {"observation_space": Space, "action_space": Space, "hardware": bool}


@dataclass(frozen=True)
class Check:
    name: str
    found: str
    fix: str = ""
    """Empty if all is well."""
    warning: bool = False
    """A danger that the user should know of, but that does not fail the checkup."""


class _Breach(Exception):
    def __init__(self, found: str, fix: str) -> None:
        self.found = found
        self.fix = fix


def adapt(instance: MinimalDevice) -> Device:
    """For the `make` of `conformance`: a user's object as a Device. One that lacks a member fails that check."""
    try:
        _check_declarations(instance)
    except _Breach:
        close = getattr(instance, "close", None)
        if callable(close):
            close()
        raise
    return UserDevice(instance)


def conformance(
    make: Callable[[], Device], period_s: float | None = None, safe_action: SpaceValue = None, arm: bool = False
) -> list[Check]:
    """Make a device twice and try its calls, up to the first failure.

    Hardware is reset only with `arm`, and is sent only its safe action. None leaves a value to the device.
    """
    checks = []
    name = "declarations"
    try:
        with _made(make, arm) as device:
            period_s = period_s or device.period_s
            if not period_s:
                raise _Breach("it has no period", "Set the attribute period_s, or `period` in [world].")
            trial = _Trial(device, period_s, safe_action)
            checks.append(Check(name, f"{device.observation_space} → {device.action_space}"))
            if device.hardware and not arm:
                return [*checks, Check("calls", "not checked, since a reset may move hardware; --arm allows it")]

            name = "halt before reset, and twice"
            trial.halt()
            trial.halt()
            checks.append(Check(name, "accepted"))

            name = "samples"
            first = trial.run(seed=0)
            checks.append(Check(name, f"{len(first)} read, all finite and in the observation space"))

            name = "reset after halt"
            trial.halt()
            trial.begin_episode(np.random.default_rng(1))
            checks += [Check(name, "gives samples again"), _check_timing(trial, period_s)]

        name = "made again after close"
        with _made(make, arm) as device:
            second = _Trial(device, period_s, safe_action).run(seed=0)
            checks.append(Check(name, "works"))
        if not device.hardware:
            checks.append(_check_repeats(first, second))
    except _Breach as breach:
        checks.append(Check(name, breach.found, breach.fix))
    except BadInput as error:
        checks.append(Check(name, "refused", str(error)))
    except Exception as error:
        fix = "Make the device accept this; docs/reference/protocols.md gives the order of calls."
        checks.append(Check(name, explain(error), fix))
    return checks


class _Trial:
    """Calls a device as the world would, checks its samples and times its calls. A simulator's time is made up."""

    def __init__(self, device: Device, period_s: float, safe_action: SpaceValue) -> None:
        self.device = device
        self._period_ns = nanos(period_s)
        self._actions = Actions.of(device, safe_action)
        self._copy = observation_copier(device.observation_space)
        self._now: Nanos = time.monotonic_ns() if device.hardware else 0
        self.durations_s: dict[str, list[float]] = defaultdict(list)
        """By method."""

    def run(self, seed: int) -> list[Sample]:
        """Random actions for a simulator. Hardware only ever gets its safe action."""
        rng = np.random.default_rng(seed)
        space = self._actions.agent_space
        space.seed(seed)
        samples = [self.begin_episode(rng)]
        for _ in range(_STEPS):
            action = self._actions.safe if self.device.hardware else space.sample()
            device_action = self._actions.for_device(action if isinstance(space, Box) else int(action))
            with self._timed("write"):
                self.device.write(self._now, device_action)
            if sample := self._read():
                samples.append(sample)
                if sample.terminated or sample.truncated:
                    samples.append(self.begin_episode(rng))
        if len(samples) == 1 and _STEPS * self._period_ns >= SECOND:
            raise _Breach(f"no sample in {_STEPS} periods after the first", "Return each new reading from read.")
        return samples

    def begin_episode(self, rng: np.random.Generator) -> Sample:
        with self._timed("reset"):
            self.device.reset(self._now, rng)
        for _ in range(max(nanos(_RESET_S) // self._period_ns, 10)):
            if sample := self._read():
                return sample
        raise _Breach(f"no sample within {_RESET_S:g} s of reset", "Return a Sample from read once the reset is over.")

    def halt(self) -> None:
        with self._timed("halt"):
            self.device.halt()

    def _read(self) -> Sample | None:
        self._now += self._period_ns
        if self.device.hardware:
            time.sleep(max(self._now - time.monotonic_ns(), 0) / SECOND)
            self._now = time.monotonic_ns()
        with self._timed("read"):
            sample = self.device.read(self._now)
        return None if sample is None else self._checked(sample)

    def _checked(self, sample: object) -> Sample:
        """The sample, with a copy of its observation."""
        if not isinstance(sample, Sample):
            raise _Breach(f"read returned a {type(sample).__name__}", "Return a midstride.Sample, or None.")
        observation = self._copy(sample.observation)
        space = self.device.observation_space
        if np.ndim(sample.reward) or not finite([observation, float(sample.reward)]):
            raise _Breach(f"read returned {sample}", "The reward must be one number, and all numbers finite.")
        if observation not in space:
            raise _Breach(f"{sample.observation} is not in {space}", "Widen the observation space.")
        if sample.applied is not None and self._actions.from_device(sample.applied) is None:
            raise _Breach(
                f"the sample's `applied` is {sample.applied!r}",
                "Give a finite numpy array of the action's shape, a numpy integer for a Discrete, or None.",
            )
        return sample._replace(observation=observation)

    @contextmanager
    def _timed(self, method: str) -> Iterator[None]:
        began_s = time.perf_counter()
        yield
        self.durations_s[method].append(time.perf_counter() - began_s)


@contextmanager
def _made(make: Callable[[], Device], arm: bool) -> Iterator[Device]:
    device = make()
    try:
        _check_declarations(innermost(device))
        try:
            yield device
        finally:
            if arm or not device.hardware:  # even a halt can move hardware, by letting it fall
                device.halt()
    finally:
        device.close()


def _check_declarations(instance: object) -> None:
    missing = [name for name in REQUIRED_METHODS if not callable(getattr(instance, name, None))]
    if missing:
        raise _Breach(f"it has no {', '.join(missing)}", "Add what is missing. `midstride init device` shows how.")
    for name, expected in _DECLARATIONS.items():
        if not isinstance(getattr(instance, name, None), expected):
            raise _Breach(f"its {name} is not a {expected.__name__}", f"Set the attribute {name}.")


def _check_timing(trial: _Trial, period_s: float) -> Check:
    step_s = sum(float(np.median(trial.durations_s[name])) for name in ("read", "write"))
    slowest_s, slowest = max((max(durations), name) for name, durations in trial.durations_s.items())
    found = (
        f"a read and a write take {step_s * 1e3:.2f} ms; the slowest call was {slowest}, at {slowest_s * 1e3:.1f} ms"
    )
    must_block = slowest == "reset" and isinstance(innermost(trial.device), GymDevice)  # as Gymnasium defines it
    fix = ""
    if step_s > period_s:
        fix = f"That overruns the period of {format_seconds(period_s)}. Lengthen it."
    elif trial.device.hardware and slowest_s > max(_SLOWEST_CALL_S, period_s) and not must_block:
        fix = "Nothing can stop the robot during a call. Begin slow work, and have read return None meanwhile."
    return Check("no call blocks", found, fix)


def _check_repeats(first: list[Sample], second: list[Sample]) -> Check:
    try:
        np.testing.assert_equal(first, second)
    except AssertionError:
        fix = "Draw random numbers from reset's rng, and take the time from `now`, so that a seed repeats a run."
        return Check("same seed, same samples", "they differ", fix)
    return Check("same seed, same samples", "yes")
