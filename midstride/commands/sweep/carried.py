"""What a sweep's runs need of the calling program, and cannot find in their tables."""

from dataclasses import dataclass
from typing import Self

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from midstride.config.settings import WorldSettings
from midstride.config.usercode.portable import callers_registration, hash_of, make_portable
from midstride.config.worlds.given import GivenEnvironment, GivenSettings
from midstride.config.worlds.gym import GymSettings
from midstride.runtime.json_types import Tables


@dataclass(frozen=True, eq=False)
class CarriedWorld:
    """An environment that the program gave as an object, or an id that it registered. Most worlds have neither."""

    given: GivenEnvironment | None = None
    registration: EnvSpec | None = None

    @classmethod
    def of(cls, world: WorldSettings) -> Self:
        if isinstance(world, GivenSettings):
            return cls(given=world.given)
        if isinstance(world, GymSettings):
            return cls(registration=callers_registration(world.id))
        return cls()

    def hashes(self) -> list[str]:
        if self.given:
            return [self.given.content_hash()]
        if self.registration is None:
            return []
        creator = self.registration.entry_point
        return [hash_of([self.registration, load_env_creator(creator) if isinstance(creator, str) else creator])]

    def make_portable(self) -> None:
        """Raises BadInput unless Ray can carry this to a task."""
        if self.given or self.registration:
            make_portable(self)

    def register(self) -> None:
        """In a task's process, which may hold another sweep's environment under the same id."""
        if self.registration:
            gymnasium.registry[self.registration.id] = self.registration

    def added_to(self, tables: Tables) -> Tables:
        return tables | {"world": tables["world"] | {"given": self.given}} if self.given else tables
