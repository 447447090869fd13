"""`[world]` for a Gymnasium environment."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Annotated, Self

import gymnasium
from gymnasium.envs.registration import EnvSpec
from pydantic import AfterValidator, Field, PrivateAttr, ValidationInfo, model_validator

from midstride.config.settings import folder_of
from midstride.config.spelling import guess, word
from midstride.config.usercode import import_source, locate
from midstride.config.usercode.portable import callers_registration, carrying
from midstride.config.worlds.guarded import GuardedSettings
from midstride.config.worlds.gym_packages import how_to_name, package_of
from midstride.devices.device import Device, GymEnv
from midstride.devices.sim.gym import GymDevice
from midstride.devices.sim.gym_hardware import GymHardware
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


class GymSettings(GuardedSettings):
    id: Annotated[str, AfterValidator(_resolve_id)]
    options: Tables = Field(default_factory=dict)
    """Passed to `gymnasium.make`."""
    hardware: bool = False
    """True if something real moves. It then needs arming, limits and a safe action."""
    reveal: bool = False
    """Add the environment's variables to each observation. `mcts` sets this when it plans with a copy."""
    reveal_also: list[str] | None = None
    """Variables to add although they look constant in trial episodes."""

    _registrations: dict[str, EnvSpec] = PrivateAttr(default_factory=dict)
    _keep_text: bool = PrivateAttr(default=False)

    @model_validator(mode="after")
    def _check_hardware(self) -> Self:
        if self.hardware and self.safe_action is None:
            raise ValueError("hardware must declare its safe action. Set `safe_action` to the action that stops it.")
        if self.hardware and self.reveal:
            raise ValueError("`reveal` steps a copy at random, which would move the hardware. Remove it.")
        return self

    @contextmanager
    def staged(self) -> Iterator[Self]:
        """Takes along an id that the calling program registered, which the world's worker has never heard of."""
        staged = self.model_copy()
        spec = callers_registration(self.id)
        staged._registrations = {self.id: spec} if spec else {}
        if self.hardware and spec:
            raise BadInput(
                f"If the run is killed, another process must make {self.id} anew to halt it. "
                f"Name the file or module that registers it, as in `file.py:{self.id}`."
            )
        yield staged

    def registrations(self) -> list[EnvSpec]:
        """The calling program's ids that the environment is made from. All are known once a copy has been made."""
        return list(self._registrations.values())

    def load_code(self) -> None:
        source, _, _ = self.id.rpartition(":")
        if source:
            import_source(source)

    def with_text(self) -> Self:
        changed = self.model_copy()
        changed._keep_text = True
        return changed

    def build(self) -> Device:
        device: GymDevice
        if self.hardware:
            device = GymHardware(self.make_environment, self.safe_action, self._keep_text)
        else:
            device = GymDevice(self._make_revealing if self.reveal else self.make_environment, self._keep_text)
        if device.unclear_period and not self.period:
            device.close()
            raise device.unclear_period
        return self.with_guard(device)

    def _make_revealing(self) -> GymEnv:
        from midstride.devices.sim.gym_state import ExposedState

        return ExposedState(self.make_environment(), self.reveal_also or (), twin=self.make_environment())

    def make_environment(self) -> GymEnv:
        """A new copy of the environment as its author wrote it. All else works on what this returns."""
        self.load_code()
        source, _, name = self.id.rpartition(":")
        try:
            with warnings.catch_warnings(), carrying(self._registrations) if self._registrations else nullcontext():
                warnings.filterwarnings("ignore", ".*is out of date")
                return gymnasium.make(name, **{"disable_env_checker": True, **self.options})
        except gymnasium.error.UnregisteredEnv:
            meant = "" if package_of(name) and not source else guess(name, registered_ids())
            meant = meant or (f"{source} does not register it." if source else how_to_name(name))
            raise BadInput(f"world.id: Gymnasium has no {name!r}. {meant}") from None
        except gymnasium.error.DependencyNotInstalled as error:
            fix = "Install midstride with its `mujoco` extra." if "mujoco" in str(error).lower() else error
            raise BadInput(f"{self.id} needs another package. {fix}") from None
        except Exception as error:
            raise BadInput(f"Cannot make {self.id}: {explain(error)}") from error
