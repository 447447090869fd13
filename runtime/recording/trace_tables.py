"""Turns the calls and messages that a scheduler has logged into a batch's tables, in pieces of about 10 µs."""

from array import array
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from midstride.runtime.durations import Nanos
from midstride.runtime.messages import Fields, Message, to_fields
from midstride.runtime.node import Handler, Node, Plan
from midstride.runtime.recording.trace import TAG_BITS
from midstride.runtime.recording.trace_format import CALL_COLUMNS, NO_TOPIC, SEND_COLUMNS, Names, pack_table
from midstride.runtime.topics import KINDS, Envelope, Topic
from midstride.runtime.transport.packing import column

ENTRIES_PER_CALL = 5
_CALLS_PER_PIECE = 16
_SENDS_PER_PIECE = 32
_TIMED_KINDS = frozenset(kind for kind in KINDS.values() if "read_ns" in kind._fields)
_Entry = TypeVar("_Entry")


class TablePacker:
    """For one worker."""

    def __init__(self, worker: str, plan: Plan) -> None:
        self.first_number = 0
        """Messages with lower numbers were sent before their sender's present keyframe."""
        self._names = names = Names.of(plan)
        self._senders = {name: index for index, name in enumerate(names.senders)}
        self._topics = {topic.name: index for index, name in enumerate(names.topics) for topic in plan.arriving(name)}
        self._replayable = {names.nodes.index(name) for name, spec in plan.on(worker).items() if spec.replayable}
        self._whole: list[tuple[str, str, Topic]] = [
            (node, name, plan.sent_by(node, name))
            for node, spec in plan.on(worker).items()
            for name in spec.outputs
            if plan.sent_by(node, name).recorded == "whole"
        ]
        self.records_whole_messages = bool(self._whole)
        self._owners: dict[Handler, int] = {}
        self._from_checkpoint: list[Message] = []

    def on_start(self, nodes: Mapping[str, Node], from_checkpoint: list[Message]) -> None:
        """`from_checkpoint` is what restored nodes sent as they were made. No replay can compute it, so it is kept."""
        for name, node in nodes.items():
            self._owners |= dict.fromkeys(node.handlers.values(), self._names.nodes.index(name))
        self._from_checkpoint = from_checkpoint

    def pack(
        self, calls: list[object] | None, times: list[Nanos], sent: list[Envelope], contents: Fields
    ) -> Iterator[None]:
        """Add to `contents`, emptying the lists. With None for `calls`, add only the messages recorded whole."""
        if self._from_checkpoint:
            sent = self._keep_those_from_checkpoint(sent, contents)
        yield from self._pack_whole_messages(sent, contents)
        if calls is not None:
            yield from self._pack_sends(sent, contents)
            yield from self._pack_calls(calls, times, contents)

    def _keep_those_from_checkpoint(self, sent: list[Envelope], contents: Fields) -> list[Envelope]:
        others = []
        for envelope in sent:
            if envelope[4].recorded != "no" and any(envelope[5] is message for message in self._from_checkpoint):
                self._keep(envelope, contents)
            else:
                others.append(envelope)
        self._from_checkpoint = []
        return others

    def _keep(self, envelope: Envelope, contents: Fields) -> None:
        sender, incarnation, number, _, topic, message = envelope
        origin = {"sender": sender, "incarnation": incarnation, "number": number}
        name = self._names.topics[self._topics[topic.name]]
        contents.setdefault("kept", []).append({"topic": name, **origin, "fields": to_fields(message)})

    def _pack_whole_messages(self, sent: list[Envelope], contents: Fields) -> Iterator[None]:
        for node, name, topic in self._whole:
            topic_name = topic.name
            envelopes = [envelope for envelope in sent if envelope[4].name == topic_name]
            if not envelopes:
                continue
            _, _, numbers, _, _, messages = zip(*envelopes, strict=True)
            columns: Fields = {"number": numbers}
            for field, values in zip(topic.kinds[0]._fields, zip(*messages, strict=True), strict=True):
                yield
                columns[field] = column(values)
            contents.setdefault("sent", {}).setdefault(node, {})[name] = columns

    def _pack_sends(self, sent: list[Envelope], contents: Fields) -> Iterator[None]:
        table, topics = array("q"), self._topics
        message: Any
        for piece in _in_pieces(sent, _SENDS_PER_PIECE):
            yield
            rows: list[int] = []
            for _, _, number, sent_ns, topic, message in piece:
                if topic.recorded != "no":
                    read_ns = message.read_ns if type(message) in _TIMED_KINDS else 0
                    rows += (topics[topic.name], number, sent_ns, read_ns)
            table.fromlist(rows)
        if table:
            contents["sends"] = pack_table(table, SEND_COLUMNS)
            yield

    def _pack_calls(self, calls: list[Any], times: list[Nanos], contents: Fields) -> Iterator[None]:
        owners, senders, topics, first_number = self._owners, self._senders, self._topics, self.first_number
        table = array("q")
        for piece in _in_pieces(calls, ENTRIES_PER_CALL * _CALLS_PER_PIECE):
            rows: list[int] = []
            each = iter(piece)
            for handler, source, began_ns, ended_ns, told in zip(each, each, each, each, each, strict=True):
                if type(source) is int:
                    rows += (source >> TAG_BITS, NO_TOPIC, 0, 0, source % 2**TAG_BITS, 0, 0, began_ns, ended_ns, told)
                    continue
                sender, incarnation, number, sent_ns, topic, message = source
                node = owners.get(handler, 0)
                read_ns = message.read_ns if type(message) in _TIMED_KINDS else 0
                rows += (node, topics[topic.name], senders[sender], incarnation, number)
                rows += (sent_ns, read_ns, began_ns, ended_ns, told)
                if (number < first_number or topic.supervisory) and node in self._replayable:
                    self._keep(source, contents)
            table.fromlist(rows)
            yield
        if any(table[:: len(CALL_COLUMNS)]):  # the worker's own calls alone are not worth a batch
            contents["calls"] = pack_table(table, CALL_COLUMNS)
            contents["times"] = np.array(times, np.int64)
            yield


def _in_pieces(entries: list[_Entry], size: int) -> Iterator[list[_Entry]]:
    """Empties the list as it goes, since freeing thousands of messages also takes time."""
    entries.reverse()
    while entries:
        yield entries[: -size - 1 : -1]
        del entries[-size:]
