"""Grid worlds, with the three of TempoRL (Biedenkapp et al.) by name."""

from collections.abc import Sequence

from gymnasium.spaces import Discrete
from numpy.random import Generator

from midstride.devices.device import Device, Sample
from midstride.runtime.durations import Nanos
from midstride.runtime.errors import BadInput

LAYOUTS = {
    "cliff": ("S.XXXXXX.G", "..XXXXXX..", "..XXXXXX..", "..........", "..........", ".........."),
    "bridge": ("S.XXXXXX.G", "..XXXXXX..", "..........", "..........", "..XXXXXX..", "..XXXXXX.."),
    "zigzag": ("S.XX......", "..XX......", "..XX..XX..", "..XX..XX..", "......XX..", "......XX.G"),
}
MOVES = ((0, -1), (-1, 0), (0, 1), (1, 0))
"""Left, up, right and down, in rows and columns."""
_REWARDS = {"S": 0.0, ".": 0.0, "X": -1.0, "G": 1.0}


class Grid(Device):
    """Moves one cell each period, by the newest command. The observation is row × width + column.

    `S` is the start. A goal `G` gives +1 and a pit `X` gives −1, and both end the episode. The edges are walls.
    """

    hardware = False
    period_s = 0.01

    def __init__(self, rows: Sequence[str], step_limit: int = 100) -> None:
        cells = "".join(rows)
        if len({len(row) for row in rows}) != 1 or cells.count("S") != 1 or not set(cells) <= set(_REWARDS):
            raise BadInput(
                "world.map needs rows of equal length, with one S (start) and any of . (free), X (pit) and G (goal), "
                'such as ["S..", ".XG"].'
            )
        height, width = len(rows), len(rows[0])
        self.observation_space = Discrete(len(cells))
        self.action_space = Discrete(len(MOVES))
        self.neighbours = [
            [
                min(max(row + down, 0), height - 1) * width + min(max(column + right, 0), width - 1)
                for down, right in MOVES
            ]
            for row in range(height)
            for column in range(width)
        ]
        """By cell and action: the next cell."""
        self.arrivals = [Sample(at, _REWARDS[cell], terminated=cell in "XG") for at, cell in enumerate(cells)]
        """By cell: the sample on entering it."""
        self.start = self._cell = cells.index("S")
        self._step_limit = step_limit
        self._action = 0
        self._steps = 0

    def reset(self, now: Nanos, rng: Generator) -> None:
        self._cell = self.start
        self._action = 0
        self._steps = -1  # the first read gives the start, and moves nothing

    def write(self, now: Nanos, action: int) -> None:
        self._action = action

    def read(self, now: Nanos) -> Sample:
        self._steps += 1
        if self._steps:
            self._cell = self.neighbours[self._cell][self._action]
        sample = self.arrivals[self._cell]
        return sample if self._steps < self._step_limit or sample.terminated else sample._replace(truncated=True)

    def halt(self) -> None:
        self._action = 0
