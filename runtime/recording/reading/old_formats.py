"""Converts the recordings of midstride 0.1.0 and 0.2.0, formats 1 and 2, to the present one.

They named each pipeline stage's messages as a kind of their own, such as "Activation2", and kept messages as frames.
Their keyframes were copies of those releases' objects, which no other release can load.
"""

from string import digits

import msgpack

from midstride.runtime.messages import Fields
from midstride.runtime.topics import instance

TRACES = "/tapes"
_TOPIC_OF_KIND = {
    "Command": "commands",
    "State": "states",
    "Observation": "observations",
    "Orders": "orders",
    "Publication": "weights",
    "WeightsWanted": "wanted",
    "Transition": "transitions",
}
_TOPIC_OF_NUMBERED_KIND = {"Activation": "layer", "Publication": "share"}
_ORDERS_FIELDS = ("roster", "go", "stop", "leave", "armed", "save", "saved_rows", "faults", "keyframe", "pause")


def convert_run(run: Fields) -> Fields:
    """The `/run` record, with a topic for each kind."""
    kinds = [name.rstrip(digits) for name in run["kinds"]]
    topics = []
    for name, kind in zip(run["kinds"], kinds, strict=True):
        if name == kind:
            topics.append(_TOPIC_OF_KIND.get(kind, "reports"))
        else:
            topics.append(instance(_TOPIC_OF_NUMBERED_KIND[kind], name.removeprefix(kind)))
    return run | {"topics": topics, "kinds": kinds}


def convert_batch(batch: Fields, run: Fields) -> Fields:
    """`run` is already converted."""
    batch["sent"] = {}
    for node, topic in (("world", "observations"), ("actor", "commands")):
        if topic in batch:
            batch["sent"][node] = {topic: batch.pop(topic)}
    # The other kept messages serve only a replay from a keyframe.
    batch["kept"] = [_kept_orders(frame) for code, frame in batch["kept"] if run["topics"][code] == "orders"]
    if batch.pop("keyframe", None) is not None:
        batch["no_keyframe"] = f"midstride {run['midstride']} stored it in a form that only that release can load"
    return batch


def _kept_orders(frame: bytes) -> Fields:
    _, sender, incarnation, number, _, *values = msgpack.unpackb(frame)
    fields = dict(zip(_ORDERS_FIELDS, values, strict=False))  # 0.1.0 had no `pause`
    return {"topic": "orders", "sender": sender, "incarnation": incarnation, "number": number, "fields": fields}
