"""The stored form of a trace, as of format 3.

A replayable node is a function of the order of its calls, their inputs, and the times that it is told. So a trace keeps
those. It names each input by its sender and number, and holds in full only what a replay cannot compute again.
Topics, kinds and fields are stored by name, so adding one breaks no older recording.
"""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from midstride.runtime.arrays import Array, Arrays
from midstride.runtime.durations import Nanos
from midstride.runtime.messages import Fields, Kind, Message, from_fields
from midstride.runtime.node import DRIVER, Plan
from midstride.runtime.recording.trace import node_names
from midstride.runtime.topics import topic_named

CALL_COLUMNS = (
    "node",
    "topic",
    "sender",
    "incarnation",
    "number",
    "sent_ns",
    "read_ns",
    "began_ns",
    "ended_ns",
    "told",
)
"""For a timer or a deferred call, `topic` is NO_TOPIC and `number` counts those that the node asked for. `told` counts
the times given out by the end of the call."""
SEND_COLUMNS = ("topic", "number", "sent_ns", "read_ns")
NO_TOPIC = -1
KEYFRAME_BITS = 44
"""A message's number has its sender's last keyframe above these bits."""


class Names(NamedTuple):
    """What the indices in a trace's tables stand for. Each file's `/run` record holds them."""

    nodes: list[str]
    senders: list[str]
    topics: list[str]
    kinds: list[str]
    """Of each topic's messages."""

    @classmethod
    def of(cls, plan: Plan) -> "Names":
        nodes = node_names(plan)
        used = [topic for name in nodes[1:] for topic in (*plan.nodes[name].inputs, *plan.nodes[name].outputs)]
        topics = list(dict.fromkeys(["orders", *used]))
        return cls(nodes, [DRIVER, *plan.workers], topics, [topic_named(name).kinds[0].__name__ for name in topics])

    @classmethod
    def stored_in(cls, run: Fields) -> "Names":
        return cls(*(run[field] for field in cls._fields))


class Making(TypedDict):
    """How the worker's nodes were made."""

    times: list[Nanos]
    restored: bool


class KeptMessage(TypedDict):
    """An input that a replay cannot compute: an order, or a message sent before its sender's keyframe."""

    topic: str
    sender: str
    incarnation: int
    number: int
    fields: Fields


class SavedNode(TypedDict):
    """One node's part of a keyframe."""

    version: int
    state: Fields
    random: str
    next_call: int
    pending: list[tuple[int, str, Nanos | None]]
    """The number and name of each call that it has asked for, and a timer's time."""


class _Header(TypedDict):
    worker: str
    incarnation: int
    host: str
    batch: int


class BatchContents(_Header, total=False):
    """A piece of one worker's trace."""

    making: Making
    """In the first, and with each keyframe."""
    keyframe: bytes
    """A packed SavedNode by name: the state before this batch's calls."""
    no_keyframe: str
    """Why a keyframe that was due here is missing."""
    calls: Array
    times: Array
    sends: Array
    sent: dict[str, dict[str, Fields]]
    """By node and topic, the messages that are recorded whole: a column for each field, and their `number`."""
    kept: list[KeptMessage]
    unsaved: list[tuple[int, Fields]]
    """By row of `calls`: a `result`, or the `random` state at a reset. See `UnsavedState`."""
    weights_sha256: list[str]
    steps_only: bool
    """Calls are no longer recorded."""


def pack_table(rows: "array[int]", columns: Sequence[str]) -> Array:
    """A line for each column, as differences from the value before, which compress several times better."""
    table = np.frombuffer(rows, np.int64).reshape(-1, len(columns)).T
    table[:, 1:] -= table[:, :-1]
    return table


def unpack_table(table: Array, columns: Sequence[str]) -> Arrays:
    return dict(zip(columns, np.cumsum(table, axis=1), strict=True))


def sent_columns(batch: BatchContents, topic: str) -> dict[str, Fields]:
    """By sending node, the columns of the batch's messages on a topic that is recorded whole."""
    return {node: topics[topic] for node, topics in batch.get("sent", {}).items() if topic in topics}


def messages_in(columns: Fields, kind: Kind) -> Iterator[tuple[int, Message]]:
    """Each message with its number."""
    values = [map(np.array, column) if isinstance(column, np.ndarray) else column for column in columns.values()]
    for row in zip(*values, strict=True):
        fields = dict(zip(columns, row, strict=True))
        yield fields["number"], from_fields(kind, fields)
