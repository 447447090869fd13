"""`make_env`: any world as a Gymnasium environment that keeps moving between steps."""

import weakref
from collections.abc import Mapping
from typing import Any

import gymnasium

from midstride.config.experiment import RunSettings
from midstride.config.load import Target, draft, run_changes
from midstride.devices.device import SpaceValue
from midstride.devices.spaces import Actions, observation_copier
from midstride.devices.spec import SpecDevice
from midstride.gym_env.requests import Argument, Method, SteppedWorld, WorldReply, raise_if_error
from midstride.gym_env.virtual_world import VirtualWorld
from midstride.gym_env.world_only import world_only
from midstride.gym_env.world_process import WorldProcess
from midstride.running.launch import Arming, insist_on_arming, refuse_while_importing
from midstride.runtime.arrays import Action
from midstride.runtime.errors import BadInput


def make_env(
    target: Target,
    *,
    clock: str | None = None,
    period: str | float | None = None,
    set: Mapping[str, object] | None = None,
    arm: Arming = False,
) -> "RealTimeEnv":
    """The target's `[world]` as a Gymnasium environment, with its guard, period and command expiry.

    `set` changes keys of the experiment, as in {"world.expiry": "100ms"}. Hardware needs `arm`, and nothing moves
    before the first `reset`. Raises BadInput.
    """
    refuse_while_importing()
    drafted = world_only(draft(target, run_changes(set, None, None, None, clock, None, period)))
    virtual = drafted.check("run", RunSettings).clock == "virtual"
    world: SteppedWorld = VirtualWorld(drafted) if virtual else WorldProcess(drafted)
    env = RealTimeEnv(world)
    try:
        if world.description["device_spec"]["hardware"]:
            insist_on_arming(arm)
    except BaseException:
        env.close()
        raise
    return env


class RealTimeEnv(gymnasium.Env[SpaceValue, SpaceValue]):
    """`step` applies the action at once, and returns the first reading after that.

    The reward is all that accrued since the last observation given. `info` has `elapsed_s` between the two,
    `reaction_s` from the last one to the action, `expired` if that was too long for the action to be applied, and
    `halted`, the reason if the guard stopped the device. A halt truncates the episode.
    """

    def __init__(self, world: SteppedWorld) -> None:
        device = SpecDevice(world.description["device_spec"])
        self.observation_space = device.observation_space
        self.action_space = device.action_space
        self.period_s: float = world.description["period_s"]
        self._world = world
        self._copy = observation_copier(device.observation_space)
        self._actions = Actions(device.action_space, None, hardware=False)
        self._seeded = False
        self._in_episode = False
        self._close = weakref.finalize(self, world.close)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[SpaceValue, dict[str, Any]]:
        super().reset(seed=seed)
        self._in_episode = False
        needs_seed = seed is not None or not self._seeded
        reply = self._ask("reset", int(self.np_random.integers(2**63)) if needs_seed else None)
        self._seeded = True
        self._in_episode = True
        return self._copy(reply["observation"]), {}

    def step(self, action: SpaceValue) -> tuple[SpaceValue, float, bool, bool, dict[str, Any]]:
        if not self._in_episode:
            raise gymnasium.error.ResetNeeded("No episode is under way. Call reset() first.")
        reply = self._ask("step", self._as_agent_action(action))
        self._in_episode = not (reply["terminated"] or reply["truncated"])
        return self._copy(reply["observation"]), reply["reward"], reply["terminated"], reply["truncated"], reply["info"]

    def arm(self) -> None:
        """Let halted hardware move again. Call `reset` next."""
        self._ask("arm")

    def close(self) -> None:
        """Halt the device and release it."""
        self._close()

    def _ask(self, method: Method, argument: Argument = None) -> WorldReply:
        if not self._close.alive:
            raise BadInput("This environment is closed. Make another.")
        return raise_if_error(self._world.ask(method, argument))

    def _as_agent_action(self, action: SpaceValue) -> Action:
        """An index from 0, or a flat float32 array, as the world expects from an agent. The world clips it."""
        converted = self._actions.from_user(action)
        if converted is None:
            raise BadInput(f"{action!r:.200} is not a finite action of {self.action_space}.")
        return converted
