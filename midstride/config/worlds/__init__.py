"""The kinds of `[world]`."""

from midstride.config.settings import WorldSettings
from midstride.config.worlds.gym import GymSettings
from midstride.config.worlds.plants import CritterbotSettings, GridSettings, RaceCarSettings
from midstride.config.worlds.robots import ArduinoSettings, DynamixelSettings, FeetechSettings

KINDS: dict[str, type[WorldSettings]] = {
    "gym": GymSettings,
    "critterbot": CritterbotSettings,
    "grid": GridSettings,
    "racecar": RaceCarSettings,
    "arduino": ArduinoSettings,
    "feetech": FeetechSettings,
    "dynamixel": DynamixelSettings,
}
