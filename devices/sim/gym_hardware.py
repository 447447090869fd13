"""A real robot behind a Gymnasium environment: `world.hardware = true`."""

from collections.abc import Callable

import gymnasium
from gymnasium.wrappers import OrderEnforcing, TimeLimit
from numpy.random import Generator

from midstride.devices.device import DeviceFault, GymEnv, Sample, SpaceValue
from midstride.devices.sim.gym import GymDevice
from midstride.devices.spaces import Actions
from midstride.runtime.durations import Nanos
from midstride.runtime.errors import explain


class GymHardware(GymDevice):
    """A robot keeps its last action until another `step`. So each episode's end and each halt adds a step with the
    safe action, whose result is not used. If the environment has a method `halt()`, that is called next.
    """

    hardware = True

    def __init__(self, make: Callable[[], GymEnv], safe_action: SpaceValue, keep_text: bool = False) -> None:
        super().__init__(make, keep_text)
        try:
            actions = Actions(self.action_space, safe_action, hardware=True)
        except BaseException:
            self.close()
            raise
        self.safe_action = self._action = actions.for_device(actions.safe)
        self._stopped = False
        """Whether the last thing that the environment got was its safe action. An earlier copy may have been killed."""

    def reset(self, now: Nanos, rng: Generator) -> None:
        if self._was_reset:
            self._stop()
        self._stopped = False
        super().reset(now, rng)

    def read(self, now: Nanos) -> Sample | None:
        self._stopped = False
        return super().read(now)

    def episode_ended(self) -> None:
        self._stop()

    def halt(self) -> None:
        self._stop()

    def power(self) -> str:
        if self._stopped:
            return "The environment was given its safe action. Torque may still be on."
        return "The environment has not been given its safe action, so it may still be moving."

    def _stop(self) -> None:
        """Raises DeviceFault if neither the safe action nor `halt()` is known to have reached the environment."""
        self._action = self.safe_action
        if self._stopped:
            return
        trouble = self._step_safely()
        if self.env.has_wrapper_attr("halt") and callable(halt := self.env.get_wrapper_attr("halt")):
            halt()
        elif trouble:
            when = "" if self._was_reset else " before any reset"
            raise DeviceFault(
                f"The safe action may not have reached the robot, since `step`{when} raised {trouble}. "
                "Let `step` take it at any time, or give the environment a method halt() that stops the robot."
            )
        self._stopped = True

    def _step_safely(self) -> str | None:
        """What went wrong, or None."""
        if not self._was_reset:
            _allow_step_before_reset(self.env)
        try:
            self.env.step(self._copy_action(self.safe_action))
        except Exception as error:
            return explain(error)
        return None


def _allow_step_before_reset(env: GymEnv) -> None:
    """After a kill, a new copy must stop the robot. A reset may move it, and the wrappers may rescale the action."""
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, OrderEnforcing):
            env._has_reset = True
        elif isinstance(env, TimeLimit):
            env._elapsed_steps = 0  # type: ignore[assignment]
        env = env.env
