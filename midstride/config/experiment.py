"""The tables of an experiment."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import tomli_w
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from midstride.config.settings import (
    AgentSettings,
    Code,
    Duration,
    Lateness,
    PositiveDuration,
    Table,
    Word,
    WorldSettings,
)
from midstride.config.spelling import respelled, word
from midstride.runtime.durations import nanos, parse_seconds
from midstride.runtime.faults import Fault, FaultKind

FORMAT = 2
TABLES = ("world", "agent", "perception", "run", "virtual", "faults")
NODES = ("world", "perception", "actor", "learner")
PLACEMENTS = {
    "separate": {},
    "agent-thread": {"perception": "agent", "actor": "agent", "learner": "agent"},
    "inline": {"perception": "world", "actor": "world"},
}
TAIL_SHARES = (0.75, 0.9, 0.99, 0.999, 1.0)
_MEGABYTES_PER_UNIT = {"m": 1, "g": 10**3, "t": 10**6}
Count = Annotated[int, Field(ge=1, le=10**15)]


def _node(name: str) -> str:
    """Whether the agent has this stage is known only once it is built."""
    if name not in NODES and not re.fullmatch(r"stage-[1-9][0-9]?", name):
        raise ValueError(f"there is no node {name!r}. The nodes are {', '.join(NODES)}, and a pipeline's stage-1, ...")
    return name


def _placement(given: object) -> object:
    if isinstance(given, dict):
        for worker in given.values():
            plain = isinstance(worker, str) and worker.isascii() and worker.replace("-", "").replace("_", "").isalnum()
            if not plain or len(worker) > 24 or worker == "driver":
                raise ValueError(
                    f"{worker!r} cannot name a worker. Use up to 24 letters, digits or dashes, not 'driver'."
                )
        return respelled(given, lambda node: _node(word(node)))
    name = word(str(given))
    if name not in PLACEMENTS:
        raise ValueError(f"{given!r} is no placement. Use {', '.join(PLACEMENTS)}, or a table of node = worker.")
    return name


def _megabytes(given: object) -> str:
    """A size such as "500MB" or "2 GB", in whole megabytes. Off is "0MB"."""
    spelled = str(given).strip().lower()
    if spelled in ("0", "off", "false"):
        return "0MB"
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*([mgt])b", spelled)
    megabytes = float(match[1]) * _MEGABYTES_PER_UNIT[match[2]] if match else 0.0
    if not match or 0 < megabytes < 1:
        raise ValueError(f'{given!r} is no size. Give at least "1MB", such as "500MB" or "2GB", or "off".')
    return f"{megabytes:.0f}MB"


def _divisible(amount: float) -> float:
    if amount > 1 and amount % 1:
        raise ValueError("Ray takes a whole number, or a fraction of one.")
    return amount


class PerceptionSettings(Table):
    """`[perception]`: how observations become states."""

    function: Code | None = None
    flatten: bool = True
    """False gives an agent of the user's its states as dicts of typed arrays."""
    normalise: bool = True
    history: int = Field(default=1, ge=1, le=1000)
    actions: int | None = Field(default=None, ge=0, le=1000)
    applied: bool = False
    age: bool | None = None
    tilings: int | None = Field(default=None, ge=1, le=256)
    tiles: int = Field(default=10, ge=2, le=1000)
    low: list[float] | None = None
    high: list[float] | None = None
    extend_tiles: bool = True
    """Whether tiles go on outside `low` and `high`. If not, readings are clamped, as in older stored runs."""


class HostSettings(Table):
    """What a worker needs of its host in a cluster."""

    labels: dict[str, Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]] = Field(default_factory=dict)
    resources: dict[str, Annotated[float, Field(ge=1e-4), AfterValidator(_divisible)]] = Field(default_factory=dict)


class RunSettings(Table):
    """`[run]`: the clock, the placement of nodes on workers, the run's length, and what is stored."""

    clock: Annotated[Literal["wall", "virtual"], Word] = "wall"
    placement: Annotated[str | dict[str, str], BeforeValidator(_placement)] = "separate"
    hosts: dict[str, HostSettings] | None = None
    """By worker. The others stay on the driver's host."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    duration: PositiveDuration | None = None
    steps: Count | None = None
    episodes: Count | None = None
    evaluate_every: Count | None = None
    checkpoint_every: PositiveDuration = 2.0
    patience: PositiveDuration | None = None
    recording: Annotated[str, BeforeValidator(_megabytes)] = "1000MB"
    replayable: bool = False
    """On the virtual clock, whether every call is recorded, as on the wall clock it always is."""
    tensorboard: bool = False
    notes: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None

    def worker_of(self, node: str) -> str:
        table = PLACEMENTS[self.placement] if isinstance(self.placement, str) else self.placement
        return table.get(node, node)


class VirtualSettings(Table):
    """What things cost on the virtual clock. The agent's own figures stand in for those left out."""

    link: Duration = 30e-6
    perceive: Duration = 5e-6
    act: Duration | None = None
    learn: PositiveDuration | None = None
    simulate: PositiveDuration | None = None
    tail: Annotated[list[Lateness], Field(min_length=len(TAIL_SHARES), max_length=len(TAIL_SHARES))] | None = None
    """How much later than the median command is the one at each of TAIL_SHARES."""


class FaultSettings(Table):
    """One of `[[faults]]`: a fault to inject."""

    kind: Annotated[FaultKind, Word]
    node: Annotated[str, AfterValidator(_node), Word] | None = None
    at: Duration
    duration: PositiveDuration = math.inf
    amount: float | str | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.node is None) != self.kind.startswith("disk"):
            raise ValueError("a disk fault takes no `node`, and every other kind needs one.")
        self.fault(RunSettings())
        return self

    def fault(self, run: RunSettings) -> Fault:
        amount = 1.0 if self.amount is None else self.amount
        if self.kind == "delay":
            amount = nanos(parse_seconds(amount))
        elif isinstance(amount, str) or not 0 <= amount <= (1000 if self.kind == "duplicate" else 1):
            raise ValueError("`amount` is a share from 0 to 1, or for `duplicate` up to 1000 copies.")
        worker = run.worker_of(self.node) if self.node else ""
        return Fault(self.kind, worker, nanos(self.at), nanos(self.duration), amount)


@dataclass(frozen=True)
class Experiment:
    """With every default filled in, so that it means the same to a later release."""

    world: WorldSettings
    agent: AgentSettings
    perception: PerceptionSettings
    run: RunSettings
    virtual: VirtualSettings
    faults: tuple[FaultSettings, ...] = ()

    def toml(self) -> str:
        tables: dict[str, object] = {"format": FORMAT}
        settings = {
            "world": self.world,
            "agent": self.agent,
            "perception": self.perception,
            "run": self.run,
            "virtual": self.virtual,
        }
        for name, table in settings.items():
            tables[name] = table.model_dump(mode="json", exclude_none=True)
        if self.faults:
            tables["faults"] = [fault.model_dump(mode="json", exclude_none=True) for fault in self.faults]
        return tomli_w.dumps(tables)
