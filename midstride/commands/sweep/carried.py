"""What a sweep's runs need of the calling program, and cannot find in their tables."""

from dataclasses import dataclass
from typing import Self

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from midstride.config.settings import WorldSettings
from midstride.config.usercode.portable import hash_of, make_portable
from midstride.config.worlds.given import GivenEnvironment, GivenSettings
from midstride.config.worlds.gym import GymSettings
from midstride.runtime.json_types import Tables


@dataclass(frozen=True, eq=False)
class CarriedWorld:
    """An environment that the program gave as an object, and the ids that it registered. Most worlds have neither."""

    given: GivenEnvironment | None = None
    registrations: tuple[EnvSpec, ...] = ()

    @classmethod
    def of(cls, world: WorldSettings) -> Self:
        if not isinstance(world, GymSettings):
            return cls()
        return cls(world.given if isinstance(world, GivenSettings) else None, tuple(world.registrations()))

    def hashes(self) -> list[str]:
        hashes = [self.given.content_hash()] if self.given else []
        for spec in self.registrations:
            creator = spec.entry_point
            hashes.append(hash_of([spec, load_env_creator(creator) if isinstance(creator, str) else creator]))
        return hashes

    def make_portable(self) -> None:
        """Raises BadInput unless Ray can carry this to a task."""
        if self.given or self.registrations:
            make_portable(self)

    def register(self) -> None:
        """In a task's process, which may hold another sweep's environment under the same id."""
        gymnasium.registry.update({spec.id: spec for spec in self.registrations})

    def added_to(self, tables: Tables) -> Tables:
        return tables | {"world": tables["world"] | {"given": self.given}} if self.given else tables
