"""Checks that a Device keeps the protocol."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Space

from midstride.devices.device import Device, Sample, close_device
from midstride.devices.spaces import Actions, observation_copier
from midstride.runtime.arrays import finite
from midstride.runtime.durations import SECOND, Nanos, format_seconds, nanos
from midstride.runtime.errors import BadInput, explain

_STEPS = 50
_RESET_S = 10.0
_SLOWEST_CALL_S = 0.25


@dataclass(frozen=True)
class Check:
    name: str
    found: str
    fix: str = ""
    """Empty if all is well."""
    warning: bool = False
    """A danger that the user should know of, but that does not fail the checkup."""


class _Broken(Exception):
    """What was found, and its fix."""


class _Trial:
    def __init__(self, device: Device, period_s: float, safe_action: Any) -> None:
        self.device, self._period_ns = device, nanos(period_s)
        self._actions = Actions.of(device, safe_action)
        self._copy = observation_copier(device.observation_space)
        self._now: Nanos = time.monotonic_ns() if device.hardware else 0
        self.durations_s: dict[str, list[float]] = {}

    def call(self, name: str, *arguments: Any) -> Any:
        began = time.perf_counter()
        result = getattr(self.device, name)(*arguments)
        self.durations_s.setdefault(name, []).append(time.perf_counter() - began)
        return result

    def read(self) -> Sample | None:
        self._now += self._period_ns
        if self.device.hardware:
            time.sleep(max(self._now - time.monotonic_ns(), 0) / SECOND)
            self._now = time.monotonic_ns()
        if (sample := self.call("read", self._now)) is None:
            return None
        if not isinstance(sample, Sample):
            raise _Broken(f"read returned a {type(sample).__name__}", "Return a midstride.Sample, or None.")
        observation = self._copy(sample.observation)
        if np.ndim(sample.reward) or not finite([observation, float(sample.reward)]):
            raise _Broken(f"read returned {sample}", "The reward must be one number, and all numbers finite.")
        if observation not in self.device.observation_space:
            raise _Broken(
                f"{sample.observation} is not in {self.device.observation_space}", "Widen the observation space."
            )
        if sample.applied is not None and self._actions.from_device(sample.applied) is None:
            raise _Broken(
                f"the sample's `applied` is {sample.applied!r}",
                "Give a finite numpy array of the action's shape, a numpy integer for a Discrete, or None.",
            )
        return sample._replace(observation=observation)

    def begin(self, rng: np.random.Generator) -> Sample:
        self.call("reset", self._now, rng)
        for _ in range(max(nanos(_RESET_S) // self._period_ns, 10)):
            if sample := self.read():
                return sample
        raise _Broken(f"no sample within {_RESET_S:g} s of reset", "Return a Sample from read once the reset is over.")

    def episodes(self, seed: int) -> list[Sample]:
        """Hardware only ever gets its safe action."""
        rng, space = np.random.default_rng(seed), self._actions.agent_space
        space.seed(seed)
        samples = [self.begin(rng)]
        for _ in range(_STEPS):
            action = self._actions.safe if self.device.hardware else space.sample()
            self.call("write", self._now, self._actions.for_device(action if isinstance(space, Box) else int(action)))
            if sample := self.read():
                samples.append(sample)
                if sample.terminated or sample.truncated:
                    samples.append(self.begin(rng))
        if len(samples) == 1 and _STEPS * self._period_ns >= SECOND:
            raise _Broken(f"no sample in {_STEPS} periods after the first", "Return each new reading from read.")
        return samples


@contextmanager
def _made(make: Callable[[], Device], arm: bool) -> Iterator[Device]:
    device = make()
    try:
        if missing := [
            name for name in ("reset", "write", "read", "halt") if not callable(getattr(device, name, None))
        ]:
            raise _Broken(f"it has no {', '.join(missing)}", "Add what is missing. `midstride init device` shows how.")
        for name, kind in (("observation_space", Space), ("action_space", Space), ("hardware", bool)):
            if not isinstance(getattr(device, name, None), kind):
                raise _Broken(f"its {name} is not a {kind.__name__}", f"Set the attribute {name}.")
        try:
            yield device
        finally:
            if arm or not device.hardware:  # even a halt can move hardware, by letting it fall
                device.halt()
    finally:
        close_device(device)


def conformance(
    make: Callable[[], Device], period_s: float | None = None, safe_action: Any = None, arm: bool = False
) -> list[Check]:
    """Stops at the first failure. Hardware is only reset, and sent its safe action, with `arm`."""
    checks, name = [], "declarations"
    try:
        with _made(make, arm) as device:
            if not (period_s := period_s or getattr(device, "period_s", None)):
                raise _Broken("it has no period", "Set the attribute period_s, or `period` in [world].")
            trial = _Trial(device, period_s, safe_action)
            checks.append(Check(name, f"{device.observation_space} → {device.action_space}"))
            if device.hardware and not arm:
                return [*checks, Check("calls", "not checked, since a reset may move hardware; --arm allows it")]
            name = "halt before reset, and twice"
            trial.call("halt")
            trial.call("halt")
            checks.append(Check(name, "accepted"))
            name = "samples"
            first = trial.episodes(seed=0)
            checks.append(Check(name, f"{len(first)} read, all finite and in the observation space"))
            name = "reset after halt"
            trial.call("halt")
            trial.begin(np.random.default_rng(1))
            checks += [Check(name, "gives samples again"), _timing(trial, period_s)]
        name = "made again after close"
        with _made(make, arm) as device:
            second = _Trial(device, period_s, safe_action).episodes(seed=0)
            checks.append(Check(name, "works"))
        if not device.hardware:
            checks.append(_repeats(first, second))
    except _Broken as broken:
        checks.append(Check(name, *broken.args))
    except BadInput as error:
        checks.append(Check(name, "refused", str(error)))
    except Exception as error:
        checks.append(
            Check(name, explain(error), "Make the device accept this; docs/own-device.md gives the order of calls.")
        )
    return checks


def _timing(trial: _Trial, period_s: float) -> Check:
    step_s = sum(float(np.median(trial.durations_s[name])) for name in ("read", "write"))
    slowest_s, slowest = max((max(durations), name) for name, durations in trial.durations_s.items())
    found = (
        f"a read and a write take {step_s * 1e3:.2f} ms; the slowest call was {slowest}, at {slowest_s * 1e3:.1f} ms"
    )
    if step_s > period_s:
        return Check("no call blocks", found, f"That overruns the period of {format_seconds(period_s)}. Lengthen it.")
    if trial.device.hardware and slowest_s > max(_SLOWEST_CALL_S, period_s):
        fix = "Nothing can stop the robot during a call. Begin slow work, and have read return None meanwhile."
        return Check("no call blocks", found, fix)
    return Check("no call blocks", found)


def _repeats(first: list[Sample], second: list[Sample]) -> Check:
    try:
        np.testing.assert_equal(first, second)
    except AssertionError:
        fix = "Draw random numbers from reset's rng, and take the time from `now`, so that a seed repeats a run."
        return Check("same seed, same samples", "they differ", fix)
    return Check("same seed, same samples", "yes")
