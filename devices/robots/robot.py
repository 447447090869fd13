"""A drive, a guard and a task, together as a Device."""

from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator

from midstride.devices.device import Device, DeviceFault, Sample
from midstride.devices.guard import Channel, Guard, box
from midstride.devices.robots.drive import ALONE, Drive, Lapsed, Steps
from midstride.devices.robots.stall import StallWatch
from midstride.devices.robots.task import RobotState, Task, flat, layout
from midstride.devices.silence import SilenceWatch
from midstride.runtime.arrays import Array, finite
from midstride.runtime.durations import MILLISECOND, SECOND, Nanos, format_seconds, nanos
from midstride.runtime.errors import BadInput, explain

_BLIND_PERIODS = 5
_HOUSEKEEPING = ("board_time", ".temperature", ".voltage", ".current", ".load")


def _observed_by_default(channel: Channel) -> bool:
    wheel_angle = channel.name.endswith(".position") and channel.high == np.inf  # it grows without end
    return not (wheel_angle or channel.name.endswith(_HOUSEKEEPING))


class Robot(Device):
    """Making one opens the port, reads the robot and tries the task's functions. It moves nothing."""

    hardware = True

    def __init__(self, drive: Drive, task: Task, period_s: float, ramp_s: float) -> None:
        self.drive, self._task, self.period_s, self.watchdog_s = drive, task, period_s, drive.watchdog_s
        self._starting: Steps | None = None
        self._armed = self._resetting = self._in_episode = self._interrupted = False
        self._lapses = self._misses = 0
        self._goal: dict[str, Any] = {}
        self._began = self._sampled = self._goal_drawn = 0
        self._silence = SilenceWatch(period_s)
        try:
            self._meet(ramp_s)
        except BaseException:
            drive.port.close()
            raise
        self.action_space = box(drive.outputs)
        self.safe_action = np.array(self.guard.rest, np.float32)

    def reset(self, now: Nanos, rng: Generator) -> None:
        self._rng, self._resetting, self._in_episode, self._interrupted = rng, True, False, False
        self._began = now
        self._silence.reset(now)
        self._draw_goal(now)
        self.guard.stop()
        if not self._armed:
            self.drive.port.open()
            self._armed, self._starting = True, self._start(connect=True)
        elif self._starting is None:
            self.drive.command(self.guard.rest)

    def write(self, now: Nanos, action: Array) -> Array:
        if self._armed and self._starting is None:
            self.drive.command(self.guard.admit(action.tolist()))
        return np.array(self.guard.applied, np.float32)

    def read(self, now: Nanos) -> Sample | None:
        if not self._armed:
            return None
        self._silence.before_read(now)
        if self._starting is not None:
            if next(self._starting, True):
                self._starting, self._began = None, now
            return None
        try:
            values = self.drive.read()
        except Lapsed:
            self._lapses += 1
            self._starting, self._interrupted = self._start(connect=False), self._in_episode
            self.guard.stop()
            return None
        if values is None:
            self._misses += 1
            if self._misses >= _BLIND_PERIODS:
                self.write(now, self.safe_action)
        else:
            self._misses = 0
            self.guard.check(values)
            self._stall.check(values)
        action = self.guard.applied
        if (standing := self.guard.tick()) is not None:
            self.drive.command(standing)
        if values is None:
            self._silence.after_read(now, heard=False)
            return None
        sample = self._sample(now, np.array(values), np.array(action))
        self._silence.after_read(now, heard=sample is None or finite(sample.observation))
        return sample

    def halt(self) -> None:
        armed, self._armed, self._starting = self._armed, False, None
        self.guard.stop()
        self._silence.halt()
        self._stall.clear()
        try:
            self.drive.halt()
        except DeviceFault:
            if self.drive.port.is_open:
                raise
            if armed:
                alone = self.drive.guarantees()[ALONE]
                raise DeviceFault(f"The stop could not be sent to {self.drive.port.name}: {alone}.") from None

    def close(self) -> None:
        if self._armed:
            with suppress(DeviceFault):
                self.halt()
        self.drive.close()

    def tend(self, now: Nanos) -> str | None:
        return None if self._armed else self.drive.tend(now)

    @property
    def needs_tending(self) -> bool:
        return self.drive.needs_tending

    def power(self) -> str:
        return self.drive.power()

    def counts(self) -> dict[str, int]:
        return dict(self.drive.errors) | ({"watchdog stops": self._lapses} if self._lapses else {})

    def _meet(self, ramp_s: float) -> None:
        drive, task = self.drive, self._task
        try:
            drive.port.open()
            try:
                for _ in drive.connect():
                    drive.port.sleep(MILLISECOND)
                while (values := drive.read()) is None:
                    pass
            except DeviceFault as fault:
                raise DeviceFault(f"{fault} {drive.search()}".rstrip()) from None
        except DeviceFault as fault:
            raise BadInput(str(fault)) from None
        self.guard = Guard(drive.inputs, drive.outputs, self.period_s, ramp_s)
        self._stall = StallWatch(drive.stall_limits, drive.inputs, self.period_s)
        self._names = layout(drive.inputs)
        self._observed = [i for i, channel in enumerate(drive.inputs) if _observed_by_default(channel)]
        self._rng = np.random.default_rng(0)
        try:
            self._draw_goal(0)
            state = self._state(0, np.array(values), np.array(self.guard.rest))
            self._rate(state)
            observation = self._observe(state)
            if task.terminated:
                bool(task.terminated(state))
        except Exception as error:
            raise BadInput(f"The task failed on a first reading: {explain(error)}") from error
        self.observation_space = Box(-np.inf, np.inf, observation.shape, np.float32)

    def _start(self, connect: bool) -> Steps:
        if connect:
            yield from self.drive.connect()
            while (values := self.drive.read()) is None:
                yield
            self.guard.check(values)
        yield from self.drive.engage()

    def _sample(self, now: Nanos, values: Array, action: Array) -> Sample | None:
        task, state = self._task, self._state(now, values, action)
        if self._resetting:
            if task.reset and (move := task.reset(state)) is not None:
                self._move_to_start(now, move)
                return None
            if task.reset:
                self.write(now, self.safe_action)
            self._resetting, self._in_episode = False, True
            self._began = self._sampled = self._goal_drawn = now
            action = np.array(self.guard.applied)
            return Sample(self._observe(self._state(now, values, action)), applied=action)
        reward = self._rate(state) * (now - self._sampled) / SECOND
        self._sampled = now
        terminated = bool(task.terminated and task.terminated(state))
        if now - self._goal_drawn >= nanos(task.goal_every_s):
            self._draw_goal(now)
            state = self._state(now, values, action)
        return Sample(self._observe(state), reward, terminated, self._interrupted and not terminated, action)

    def _move_to_start(self, now: Nanos, move: Any) -> None:
        action = np.array(flat(move))
        if action.shape != self.safe_action.shape or not finite(action):
            raise BadInput(
                f"The task's reset returned {move!r}. It must return a finite action of {len(self.safe_action)} "
                "numbers, or None when the robot is ready."
            )
        if now - self._began > nanos(self._task.reset_timeout_s):
            raise DeviceFault(
                f"The task's reset did not finish within {format_seconds(self._task.reset_timeout_s)}. "
                "Free the robot, or raise `reset_timeout`."
            )
        self.write(now, action)

    def _draw_goal(self, now: Nanos) -> None:
        if self._task.goal:
            goal = np.array(self._task.goal(self._rng), float)
            self._goal, self._goal_drawn = {"goal": goal if goal.ndim else float(goal)}, now

    def _state(self, now: Nanos, values: Array, action: Array) -> RobotState:
        return RobotState(self._names, values, action=action, time=(now - self._began) / SECOND, **self._goal)

    def _rate(self, state: RobotState) -> float:
        rate = flat(self._task.reward(state))
        if len(rate) != 1:
            raise BadInput(f"The reward must be one number, not {len(rate)}. Sum it over the joints.")
        return rate[0]

    def _observe(self, state: RobotState) -> Array:
        observe = self._task.observe
        parts = observe(state) if observe else [state._values[self._observed], *self._goal.values()]
        return np.array(flat([parts, state.action]), np.float32)
