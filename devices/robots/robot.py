"""A serial robot as the world of an experiment: the user's task, on top of the guard, on top of the hardware."""

from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator

from midstride.devices.device import DeviceFault, Sample
from midstride.devices.guard.channels import Channel
from midstride.devices.guard.wrapper import GuardConfig, Guarded
from midstride.devices.robots.interface import RobotInterface, WatchdogTripped
from midstride.devices.robots.serial_robot import SerialRobot
from midstride.devices.robots.task import RobotState, Task, flat, layout
from midstride.devices.wrappers import DeviceWrapper
from midstride.runtime.arrays import Array, finite
from midstride.runtime.durations import SECOND, Nanos, format_seconds, nanos
from midstride.runtime.errors import BadInput, explain

_REST_AFTER_MISSES = 5
_NOT_OBSERVED = ("board_time", ".temperature", ".voltage", ".current", ".load")


def _observed_by_default(channel: Channel) -> bool:
    wheel_angle = channel.name.endswith(".position") and channel.high == np.inf  # it grows without end
    return not (wheel_angle or channel.name.endswith(_NOT_OBSERVED))


class Robot(DeviceWrapper):
    """Turns a guarded robot's readings into the task's observations, rewards and episodes.

    Making one opens the port, reads the robot and tries the task's functions. It moves nothing.
    """

    period_s: float

    def __init__(self, interface: RobotInterface, task: Task, period_s: float, ramp_s: float) -> None:
        self.interface = interface
        self._task = task
        self._rng = np.random.default_rng(0)
        self._goal: dict[str, float | Array] = {}
        """What a RobotState gains from the goal: nothing, for a task without one."""
        self._resetting = False
        self._interrupted = False
        """Whether the hardware's watchdog stopped it during this episode."""
        self._observation_finite = True
        self._began_ns: Nanos = 0
        self._sampled_ns: Nanos = 0
        self._goal_drawn_ns: Nanos = 0
        try:
            self._serial = SerialRobot(interface)
            self._guard = Guarded(self._serial, self._guard_config(period_s, ramp_s))
            self._names = layout(interface.inputs)
            self._observed = [index for index, channel in enumerate(interface.inputs) if _observed_by_default(channel)]
            observation = self._try_task()
        except BaseException:
            interface.port.close()
            raise
        super().__init__(self._guard)
        self.period_s = period_s
        self.observation_space = Box(-np.inf, np.inf, observation.shape, np.float32)
        self.safe_action = self._serial.safe_action.astype(np.float32)
        self.raw_channels = [(channel.name, channel.unit) for channel in interface.inputs]
        self.raw_channels += [(f"goal.{index}", "") for index in range(np.size(self._goal.get("goal", ())))]

    def reset(self, now: Nanos, rng: Generator) -> None:
        self._rng = rng
        self._resetting = True
        self._interrupted = False
        self._began_ns = now
        self._draw_goal(now)
        self._guard.reset(now, rng)

    def write(self, now: Nanos, action: Array) -> Array:
        if self._serial.ready:
            self._guard.write(now, action)
        return np.array(self._guard.applied, np.float32)

    def read(self, now: Nanos) -> Sample | None:
        if not self._serial.armed:
            return None
        if not self._serial.ready:
            self._began_ns = now  # powering up does not count toward the task's reset
        action = self._guard.applied
        try:
            reading = self._guard.read(now)
        except WatchdogTripped:
            self._interrupted = not self._resetting
            self._guard.reset(now, self._rng)
            return None
        if reading is None:
            return None
        state = self._state(now, reading.observation, np.array(action))
        sample = self._continue_reset(now, state) if self._resetting else self._step(now, state)
        self._observation_finite = sample is None or finite(sample.observation)
        if sample is None:
            return None
        return sample._replace(raw=np.append(reading.observation, self._goal.get("goal", ())))

    def halt(self) -> None:
        self._observation_finite = True
        self._guard.halt()

    def _guard_config(self, period_s: float, ramp_s: float) -> GuardConfig:
        return GuardConfig(
            inputs=self.interface.inputs,
            outputs=self.interface.outputs,
            safe_action=self._serial.safe_action,
            period_s=period_s,
            ramp_s=ramp_s,
            stall_limits=self.interface.stall_limits,
            usable=self._usable,
            reset_may_block=False,
            rest_after_misses=_REST_AFTER_MISSES,
            keep_alive=True,
        )

    def _usable(self, values: Sequence[float]) -> bool:
        """What the agent last got decides: a channel that the task ignores may well read NaN."""
        return self._observation_finite

    def _try_task(self) -> Array:
        """Call the task's functions on the first reading. Returns its observation."""
        try:
            self._draw_goal(0)
            state = self._state(0, np.array(self._serial.first_reading), np.array(self._guard.applied))
            self._reward_per_s(state)
            observation = self._observe(state)
            self._terminated(state)
        except Exception as error:
            raise BadInput(f"The task failed on a first reading: {explain(error)}") from error
        return observation

    def _continue_reset(self, now: Nanos, state: RobotState) -> Sample | None:
        """One period of the task's reset. Returns the episode's first sample once that is over."""
        if self._task.reset:
            move = self._task.reset(state)
            if move is not None:
                self._move_to_start(now, move)
                return None
            self.write(now, self.safe_action)
        self._resetting = False
        self._began_ns = self._sampled_ns = self._goal_drawn_ns = now
        action = np.array(self._guard.applied)
        return Sample(self._observe(self._state(now, state._values, action)), applied=action)

    def _step(self, now: Nanos, state: RobotState) -> Sample:
        reward = self._reward_per_s(state) * (now - self._sampled_ns) / SECOND
        self._sampled_ns = now
        terminated = self._terminated(state)
        if now - self._goal_drawn_ns >= nanos(self._task.goal_every_s):
            self._draw_goal(now)
            state = self._state(now, state._values, state.action)
        truncated = self._interrupted and not terminated
        return Sample(self._observe(state), reward, terminated, truncated, applied=state.action)

    def _move_to_start(self, now: Nanos, move: object) -> None:
        action = np.array(flat(move))
        if action.shape != self.safe_action.shape or not finite(action):
            raise BadInput(
                f"The task's reset returned {move!r}. It must return a finite action of {len(self.safe_action)} "
                "numbers, or None when the robot is ready."
            )
        if now - self._began_ns > nanos(self._task.reset_timeout_s):
            raise DeviceFault(
                f"The task's reset did not finish within {format_seconds(self._task.reset_timeout_s)}. "
                "Free the robot, or raise `reset_timeout`."
            )
        self.write(now, action)

    def _draw_goal(self, now: Nanos) -> None:
        if self._task.goal:
            goal = np.array(self._task.goal(self._rng), float)
            self._goal = {"goal": goal if goal.ndim else float(goal)}
            self._goal_drawn_ns = now

    def _state(self, now: Nanos, values: Array, action: Array) -> RobotState:
        return RobotState(self._names, values, action=action, time=(now - self._began_ns) / SECOND, **self._goal)

    def _reward_per_s(self, state: RobotState) -> float:
        numbers = flat(self._task.reward(state))
        if len(numbers) != 1:
            raise BadInput(f"The reward must be one number, not {len(numbers)}. Sum it over the joints.")
        return numbers[0]

    def _terminated(self, state: RobotState) -> bool:
        return self._task.terminated is not None and bool(self._task.terminated(state))

    def _observe(self, state: RobotState) -> Array:
        observe = self._task.observe
        parts = observe(state) if observe else [state._values[self._observed], *self._goal.values()]
        return np.array(flat([parts, state.action]), np.float32)
