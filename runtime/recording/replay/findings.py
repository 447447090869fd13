"""What a replay finds: how much was the same as in the run, and the first thing that was not."""

from dataclasses import dataclass, field

import numpy as np

from midstride.runtime.durations import Nanos
from midstride.runtime.messages import Command


class Difference(Exception):
    """The first thing that a replay did otherwise."""

    def __init__(self, what: str, tick_ns: Nanos | None = None) -> None:
        super().__init__(what)
        self.tick_ns = tick_ns
        self.world_ns = 0


def same(recorded: object, replayed: object) -> bool:
    """To the bit."""
    if isinstance(recorded, np.ndarray) and isinstance(replayed, np.ndarray):
        return recorded.tobytes() == replayed.tobytes()
    return type(recorded) is type(replayed) and bool(recorded == replayed)


@dataclass
class Findings:
    commands: int = 0
    """That were computed again, and were the same."""
    recorded: int = 0
    spans_ns: list[list[Nanos]] = field(default_factory=list)
    """The world times between which every command was verified, as exactly as batches are dated."""
    weights: set[str] = field(default_factory=set)
    """The `weights_sha256` of each checkpoint that was computed again, and was the same."""
    limits: list[str] = field(default_factory=list)
    """Why parts could not be verified."""
    from_keyframe: bool = False
    """Whether any worker was started from one."""
    unbroken: bool = False
    """Whether the next command follows the last one verified."""

    def limit(self, text: str) -> None:
        if text not in self.limits:
            self.limits.append(text)

    def verify(self, recorded: Command, replayed: Command, from_ns: Nanos, to_ns: Nanos) -> None:
        """Count a command of the batch between these world times, or raise Difference."""
        for name, then, now in zip(Command._fields, recorded, replayed, strict=True):
            if not same(then, now):
                shown = [repr(value.tolist() if isinstance(value, np.ndarray) else value) for value in (then, now)]
                raise Difference(
                    f"command {self.commands + 1:,} had the {name} {shown[0]} in the run, and {shown[1]} now",
                    recorded.tick_ns,
                )
        if not self.unbroken:
            self.spans_ns.append([from_ns, to_ns])
        self.commands += 1
        self.spans_ns[-1][1] = to_ns
        self.unbroken = True
