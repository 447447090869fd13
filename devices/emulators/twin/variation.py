"""What differs between one arm and the next, drawn for each episode so that a policy does not rely on one."""

from random import Random
from typing import NamedTuple

from midstride.devices.emulators.twin.scene import Point

_JOINTS = 6


class Variation(NamedTuple):
    """The factors are for each joint, or the link that it moves. The defaults are the published arm."""

    friction: tuple[float, ...] = (1.0,) * _JOINTS
    gain: tuple[float, ...] = (1.0,) * _JOINTS
    mass: tuple[float, ...] = (1.0,) * _JOINTS
    delay_s: float = 0.0
    """From a goal's arrival until the servo acts on it."""
    brightness: float = 1.0
    light_direction: Point = (-0.3, 0.2, -1.0)


def draw_variation(rng: Random) -> Variation:
    def factors(low: float, high: float) -> tuple[float, ...]:
        return tuple(rng.uniform(low, high) for _ in range(_JOINTS))

    return Variation(
        friction=factors(0.5, 1.5),
        gain=factors(0.8, 1.2),
        mass=factors(0.85, 1.15),
        delay_s=rng.uniform(0.0, 0.03),
        brightness=rng.uniform(0.6, 1.3),
        light_direction=(rng.uniform(-0.8, 0.8), rng.uniform(-0.8, 0.8), -1.0),
    )
