"""The one table of topics: for each name, what it carries, how it is delivered, and what is recorded of it."""

from typing import Literal, NamedTuple

from midstride.runtime.durations import Nanos
from midstride.runtime.experience import Transition
from midstride.runtime.messages import (
    Activation,
    Beat,
    Checkpoint,
    Command,
    Episode,
    Failure,
    Kind,
    Message,
    Notice,
    Observation,
    Orders,
    Publication,
    SlowCall,
    State,
    TraceBatch,
    WeightsWanted,
)

MEGABYTE = 2**20
FRAME_LIMIT_BYTES = 512 * MEGABYTE
QUEUE_LENGTH = 4096


class Topic(NamedTuple):
    name: str
    newest_wins: bool
    """Only each sender's newest message is delivered. Otherwise it is a bounded queue."""
    limit_bytes: int
    supervisory: bool = False
    """It runs between the supervisor and every worker, whatever their nodes declare."""
    kinds: tuple[Kind, ...] = ()
    """Several kinds share a topic when they must stay in order."""
    recorded: Literal["whole", "order", "no"] = "no"
    """With "order", a trace keeps when each message was sent and taken, and a replay computes its contents again."""


NEWEST, QUEUE = True, False
TOPICS = {
    topic.name: topic
    for topic in (
        Topic("commands", NEWEST, MEGABYTE, kinds=(Command,), recorded="whole"),
        Topic("states", NEWEST, 16 * MEGABYTE, kinds=(State,), recorded="order"),
        Topic("observations", NEWEST, 64 * MEGABYTE, kinds=(Observation,), recorded="whole"),
        Topic("layer", NEWEST, 64 * MEGABYTE, kinds=(Activation,), recorded="order"),
        Topic("weights", NEWEST, 256 * MEGABYTE, kinds=(Publication,), recorded="order"),
        Topic("share", NEWEST, 256 * MEGABYTE, kinds=(Publication,), recorded="order"),
        Topic("wanted", NEWEST, 1024, kinds=(WeightsWanted,), recorded="order"),
        Topic("transitions", QUEUE, 64 * MEGABYTE, kinds=(Transition,), recorded="order"),
        Topic("orders", NEWEST, MEGABYTE, supervisory=True, kinds=(Orders,)),
        Topic("reports", QUEUE, 16 * MEGABYTE, supervisory=True, kinds=(Beat, Episode, Notice, Failure, SlowCall)),
        Topic("checkpoints", QUEUE, FRAME_LIMIT_BYTES, supervisory=True, kinds=(Checkpoint, TraceBatch)),
    )
}
KINDS = {kind.__name__: kind for topic in TOPICS.values() for kind in topic.kinds}

Envelope = tuple[str, int, int, Nanos, Topic, Message]
"""The sending worker, its incarnation, a rising sequence number, the time on its clock, the topic and the message."""


def instance(name: str, label: int | str) -> str:
    """The name of one instance of a topic, such as "layer-2". It is delivered as the topic is, but apart from it."""
    return f"{name}-{label}"


def topic_named(name: str) -> Topic:
    """A topic of the table, or an instance of one."""
    base, _, label = name.partition("-")
    return TOPICS[base]._replace(name=name) if label else TOPICS[name]
