"""The kinds of `[world]`."""

from midstride.config.settings import WorldSettings
from midstride.config.worlds.arduino import ArduinoSettings
from midstride.config.worlds.given import GivenSettings
from midstride.config.worlds.gym import GymSettings
from midstride.config.worlds.plants import CritterbotSettings, GridSettings, RaceCarSettings
from midstride.config.worlds.servos import ServoSettings
from midstride.config.worlds.so101 import So101Settings
from midstride.devices.robots.servos.families import FAMILIES

KINDS: dict[str, type[WorldSettings]] = {
    "gym": GymSettings,
    "object": GivenSettings,
    "critterbot": CritterbotSettings,
    "grid": GridSettings,
    "racecar": RaceCarSettings,
    "arduino": ArduinoSettings,
    "so101": So101Settings,
    **dict.fromkeys(FAMILIES, ServoSettings),
}
