"""The settings of the built-in simulated worlds."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from midstride.config.settings import Lateness, PositiveDuration, Word, WorldSettings
from midstride.devices.device import Device
from midstride.devices.sim.critterbot import Critterbot
from midstride.devices.sim.grid import LAYOUTS, Grid
from midstride.devices.sim.racecar import RaceCar


class CritterbotSettings(WorldSettings):
    """The delay and jitter default to the real robot's."""

    motor_delay: Lateness = 0.05
    sensor_jitter: Lateness = 0.005
    time_limit: PositiveDuration | None = 5.0
    target_speed: Annotated[float, Field(gt=0, le=29)] = 15.0
    noise: Annotated[float, Field(ge=0)] = 2.0
    suspended: bool = False
    lower_at_episode: Annotated[int, Field(ge=0)] | None = None

    def build(self) -> Device:
        suspended = self.suspended or self.lower_at_episode is not None
        return Critterbot(self.target_speed, self.noise, suspended, self.lower_at_episode)


class GridSettings(WorldSettings):
    layout: Annotated[Literal["cliff", "bridge", "zigzag"], Word] | None = None
    map: Annotated[list[Annotated[str, Field(max_length=300)]], Field(max_length=300)] | None = None
    step_limit: Annotated[int, Field(gt=0)] = 100

    @model_validator(mode="after")
    def _one_grid(self) -> Self:
        if self.layout is not None and self.map is not None:
            raise ValueError("give layout or map, not both.")
        return self

    def build(self) -> Device:
        return Grid(LAYOUTS[self.layout or "cliff"] if self.map is None else self.map, self.step_limit)


class RaceCarSettings(WorldSettings):
    step_limit: Annotated[int, Field(gt=0, le=10**9)] = 20

    def build(self) -> Device:
        return RaceCar(self.step_limit)
