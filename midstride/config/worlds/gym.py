"""`[world]` for a Gymnasium environment."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Self

import gymnasium
from gymnasium.envs.registration import EnvSpec
from pydantic import AfterValidator, Field, PrivateAttr, ValidationInfo

from midstride.config.settings import WorldSettings, folder_of
from midstride.config.spelling import guess, word
from midstride.config.usercode import import_source, locate
from midstride.devices.device import Device
from midstride.devices.sim.gym import GymDevice, GymEnv
from midstride.runtime.errors import BadInput, explain
from midstride.runtime.json_types import Tables


def registered_ids() -> list[str]:
    return list(gymnasium.registry)


def registered(typed: str) -> str | None:
    """The id as Gymnasium spells it. Without a version it is the newest, so that a stored experiment names one."""
    if typed in gymnasium.registry:
        return typed
    specs = [
        spec
        for spec in gymnasium.registry.values()
        if word(typed) in (word(spec.id), word(spec.id.removesuffix(f"-v{spec.version}")))
    ]
    return max(specs, key=lambda spec: spec.version or 0).id if specs else None


def _resolve_id(typed: str, info: ValidationInfo) -> str:
    """A registered id, or "file.py:Id" with the file's whole path."""
    source, _, name = map(str.strip, typed.rpartition(":"))
    if source:
        return f"{locate(source, folder_of(info))}:{name}"
    return registered(name) or name


class GymSettings(WorldSettings):
    id: Annotated[str, AfterValidator(_resolve_id)]
    options: Tables = Field(default_factory=dict)
    """Passed to `gymnasium.make`."""
    reveal: bool = False
    """Add the environment's variables to each observation. `mcts` sets this when it plans with a copy."""
    reveal_also: list[str] | None = None
    """Variables to add although they look constant in trial episodes."""

    _registration: EnvSpec | None = PrivateAttr(default=None)

    @contextmanager
    def staged(self) -> Iterator[Self]:
        """Takes along an id that the calling program registered, which the world's worker has never heard of."""
        staged = self.model_copy()
        staged._registration = gymnasium.registry.get(self.id)
        yield staged

    def build(self) -> Device:
        env = self.make_environment()
        if self.reveal:
            from midstride.devices.sim.gym_state import ExposedState

            env = ExposedState(env, self.reveal_also or (), twin=self.make_environment())
        return GymDevice(env)

    def make_environment(self) -> GymEnv:
        """A new copy of the environment as its author wrote it. All else works on what this returns."""
        if self._registration:
            gymnasium.registry.setdefault(self.id, self._registration)
        source, _, name = self.id.rpartition(":")
        if source:
            import_source(source)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*is out of date")
                return gymnasium.make(name, **{"disable_env_checker": True, **self.options})
        except gymnasium.error.UnregisteredEnv:
            meant = guess(name, registered_ids())
            meant = meant or "Your own is `file.py:Id`, where that file calls gymnasium.register."
            raise BadInput(f"world.id: Gymnasium has no {name!r}. {meant}") from None
        except gymnasium.error.DependencyNotInstalled as error:
            fix = "Install midstride with its `mujoco` extra." if "mujoco" in str(error).lower() else error
            raise BadInput(f"{self.id} needs another package. {fix}") from None
        except Exception as error:
            raise BadInput(f"Cannot make {self.id}: {explain(error)}") from error
