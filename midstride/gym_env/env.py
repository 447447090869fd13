"""`make_env`: any world as a Gymnasium environment that keeps moving between steps."""

import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete

from midstride.config.experiment import RunSettings
from midstride.config.load import Target, draft
from midstride.devices.spaces import observation_copier
from midstride.devices.spec import SpecDevice
from midstride.gym_env.stepper import OnVirtualClock, world_only
from midstride.gym_env.world_process import OnWallClock, raising
from midstride.running.api import run_changes
from midstride.running.launch import Arming, insist_on_arming, refuse_while_importing
from midstride.runtime.errors import BadInput


def make_env(
    target: Target,
    *,
    clock: str | None = None,
    period: str | float | None = None,
    set: Mapping[str, Any] | None = None,
    arm: Arming = False,
) -> "RealTimeEnv":
    """The target's `[world]`, with its guard, period and command expiry. Nothing moves before the first `reset`."""
    refuse_while_importing()
    drafted = world_only(draft(target, run_changes(set, None, None, None, clock, None, period)))
    world = OnVirtualClock(drafted) if drafted.check("run", RunSettings).clock == "virtual" else OnWallClock(drafted)
    env = RealTimeEnv(world)
    try:
        if world.greeting["device"]["hardware"]:
            insist_on_arming(arm)
    except BaseException:
        env.close()
        raise
    return env


class RealTimeEnv(gymnasium.Env[Any, Any]):
    """`step` applies the action at once, and returns the first reading after that.

    The reward is all that accrued since the last observation given. `info` has `elapsed_s` between the two,
    `reaction_s` from the last one to the action, `expired` if that was too long for the action to be applied, and
    `halted`, the reason if the guard stopped the device. A halt truncates the episode.
    """

    def __init__(self, world: OnVirtualClock | OnWallClock) -> None:
        device = SpecDevice(world.greeting["device"])
        self.observation_space, self.action_space = device.observation_space, device.action_space
        self.period_s: float = world.greeting["period_s"]
        self._world, self._copy = world, observation_copier(device.observation_space)
        self._seeded = self._acting = False
        self._close = weakref.finalize(self, world.close)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        fresh, self._acting = seed is not None or not self._seeded, False
        reply = self._ask("reset", int(self.np_random.integers(2**63)) if fresh else None)
        self._seeded = self._acting = True
        return self._copy(reply["observation"]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._acting:
            raise gymnasium.error.ResetNeeded("No episode is under way. Call reset() first.")
        reply = self._ask("step", self._checked(action))
        self._acting = not (reply["terminated"] or reply["truncated"])
        return self._copy(reply["observation"]), reply["reward"], reply["terminated"], reply["truncated"], reply["info"]

    def arm(self) -> None:
        """Let halted hardware move again. Call `reset` next."""
        self._ask("arm")

    def close(self) -> None:
        """Halt the device and release it."""
        self._close()

    def _ask(self, request: str, *arguments: Any) -> dict[str, Any]:
        if not self._close.alive:
            raise BadInput("This environment is closed. Make another.")
        return raising(self._world.ask(request, *arguments))

    def _checked(self, action: Any) -> Any:
        """As an agent of ours would give it. The world clips it."""
        space = self.action_space
        with suppress(TypeError, ValueError):
            if isinstance(space, Discrete):
                if np.size(action) == 1 and (number := np.asarray(action).item()) in range(
                    space.start, space.start + space.n
                ):
                    return int(number - space.start)
            elif np.isfinite(flat := np.array(action, np.float32).reshape(space.shape or ()).ravel()).all():
                return flat
        raise BadInput(f"{action!r:.200} is not a finite action of {space}.")
