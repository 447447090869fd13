"""`[world]` for a board that runs the Midstride Arduino library."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from midstride.config.settings import Word
from midstride.config.worlds.fields import Baud, Limit, Wait
from midstride.config.worlds.robots import RobotSettings

if TYPE_CHECKING:
    from midstride.devices.robots.interface import RobotInterface
    from midstride.devices.robots.port import Port


class ArduinoSettings(RobotSettings):
    kind: str = "arduino"
    baud: Baud = 115200
    boot_time: Wait = 4.0
    safe_state: Annotated[Literal["brake", "coast"], Word] = "brake"
    limits: dict[str, Limit] = Field(default_factory=dict)

    @property
    def default_period_s(self) -> float:
        return 0.02

    def _interface(self, port: "Port") -> "RobotInterface":
        from midstride.devices.robots.arduino import ArduinoInterface

        return ArduinoInterface(port, self.limits, self.safe_state, self.watchdog_s, self.boot_time)
