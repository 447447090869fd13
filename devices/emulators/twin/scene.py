"""The truth about the twin, which a real arm would not give, and what can be done to its surroundings."""

from typing import NamedTuple, Protocol, TypeAlias

from midstride.runtime.durations import Nanos

Point: TypeAlias = tuple[float, float, float]
"""In metres from the arm's base: x forward, y left, z up. The table is at z = 0."""
CUBE_SIDE_M = 0.025


class Scene(NamedTuple):
    """One moment. It is all that a picture is drawn from."""

    time_ns: Nanos
    angles: tuple[float, ...]
    """In radians, in the order of the servos' ids, with the zeros of the maker's model."""
    grasp_point: Point
    elbow: Point
    cube: Point | None
    cube_quaternion: tuple[float, float, float, float] | None
    cube_held: bool
    """Both fingers touch it."""
    touching: tuple[str, ...]
    """Which of "base", "cube", "obstacle" and "table" the arm touches."""
    table_touches: int
    """How often the arm has come down on the table, however briefly. It starts with a fingertip there."""
    brightness: float
    light_direction: Point


class Twin(Protocol):
    """The twin as tests, cameras and scripted teachers reach it, beside the serial line."""

    def scene(self) -> Scene: ...

    def new_episode(self, seed: int) -> None:
        """Put the cube back, and draw what varies. The arm stays where it is."""
        ...

    def place_cube(self, centre: Point) -> None: ...

    def place_obstacle(self, centre: Point | None, half_size: Point = (0.02, 0.02, 0.02)) -> None:
        """A fixed box of up to 1 m that the cameras do not show. None removes it."""
        ...
