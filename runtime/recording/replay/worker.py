"""One incarnation of a worker in a replay, and the mail between such workers."""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import takewhile

from midstride.runtime.arrays import sha256
from midstride.runtime.durations import Nanos
from midstride.runtime.messages import Checkpoint, Command, Message, from_fields
from midstride.runtime.node import Plan
from midstride.runtime.recording.replay.findings import Difference, Findings
from midstride.runtime.recording.replay.node import ReplayedNode
from midstride.runtime.recording.trace_format import (
    CALL_COLUMNS,
    NO_TOPIC,
    SEND_COLUMNS,
    BatchContents,
    Names,
    messages_in,
    sent_columns,
    unpack_table,
)
from midstride.runtime.topics import topic_named
from midstride.runtime.transport.codec import Codec
from midstride.runtime.transport.packing import unpack

_MOST_UNCLAIMED = 2048

Origin = tuple[str, int, str]
"""The sending worker, its incarnation, and the topic."""


class Mail:
    """Holds each message until the replay reaches the call that took it."""

    def __init__(self, plan: Plan, framed: bool) -> None:
        self.listening: dict[str, bool] = {}
        """By worker, whether it is being replayed. Mail for the others is bounded."""
        self._takers: dict[str, set[str]] = defaultdict(set)
        for spec in plan.nodes.values():
            for topic in spec.inputs if spec.replayable else ():
                self._takers[topic].add(spec.worker)
        self._codec = Codec() if framed else None
        self._boxes: dict[tuple[str, Origin], dict[int, tuple[str, Message]]] = defaultdict(dict)
        """By taker and origin, then by number: the sending node, and the message."""

    def takers(self, topic: str) -> set[str]:
        return self._takers[topic]

    def post(self, origin: Origin, node: str, number: int, message: Message) -> None:
        for taker in self._takers[origin[2]]:
            box = self._boxes[taker, origin]
            box[number] = (node, message)
            if len(box) > _MOST_UNCLAIMED and not self.listening.get(taker):
                del box[next(iter(box))]

    def collect(self, taker: str, origin: Origin, number: int) -> Message | None:
        """None if it is not there yet. The same node's earlier messages on the topic will not be asked for."""
        box = self._boxes[taker, origin]
        if number not in box:
            return None
        node, message = box[number]
        for earlier in list(takewhile(lambda other: other < number, box)):
            if box[earlier][0] == node:
                del box[earlier]
        if self._codec and origin[0] != taker:
            topic = topic_named(origin[2])
            return self._codec.decode(self._codec.encode(("", 0, 0, 0, topic, message)), topic)[5]
        return message


class ReplayedWorker:
    """It has nodes only while they are in the state that they had in the run."""

    def __init__(self, name: str, incarnation: int, plan: Plan, names: Names, mail: Mail, findings: Findings) -> None:
        self.batches: deque[tuple[Nanos, BatchContents]] = deque()
        """Yet to be played, with their world times."""
        self._name = name
        self._incarnation = incarnation
        self._plan = plan
        self._names = names
        self._mail = mail
        self._findings = findings
        self._nodes: dict[str, ReplayedNode] = {}
        self._playing: Iterator[bool] | None = None
        self._next_batch = 0
        self._last_ns: Nanos | None = None
        # What the batch being played says was sent:
        self._numbers: dict[str, deque[int]] = {}
        self._commands: dict[int, Message] = {}
        self._hashes: deque[str] = deque()

    def advance(self) -> bool:
        """Play until an input is missing, and say whether that got any further."""
        progressed = False
        while self.batches:
            world_ns, batch = self.batches[0]
            self._playing = self._playing or self._play(batch)
            try:
                moved = next(self._playing, None)
            except Difference as difference:
                difference.world_ns = world_ns
                raise
            if moved is not None:
                return progressed or moved
            self.batches.popleft()
            self._playing = None
            self._last_ns = world_ns
            progressed = True
        return progressed

    def give_up(self) -> None:
        """Drop the batch being played, and wait for a keyframe."""
        self._lose(self.batches.popleft()[1])
        self._playing = None

    def _lose(self, batch: BatchContents) -> None:
        self._nodes = {}
        self._mail.listening[self._name] = False
        if sent_columns(batch, "commands"):
            self._findings.unbroken = False

    def _play(self, batch: BatchContents) -> Iterator[bool]:
        """Yields whenever an input is missing, saying whether any call was made since the last time."""
        if batch["batch"] != self._next_batch:
            self._nodes = {}
        self._next_batch = batch["batch"] + 1
        if not self._nodes:
            self._start_from(batch)
        if not self._nodes or batch.get("steps_only"):
            self._lose(batch)
            return
        self._expect_outputs(batch)
        for node in self._nodes.values():  # what they sent as they were made
            self._deliver(node)
        if "calls" in batch:
            yield from self._play_calls(batch)
        for topic, left in self._numbers.items():
            if left:
                raise Difference(f"the {self._name} did not send a message on {topic} that it sent in the run")

    def _start_from(self, batch: BatchContents) -> None:
        if "no_keyframe" in batch:
            self._findings.limit(f"The {self._name} has no keyframe to start from, since {batch['no_keyframe']}.")
        if "keyframe" not in batch and (batch["batch"] > 0 or batch["making"]["restored"]):
            return
        times = deque(batch["making"]["times"])
        nodes = {
            name: ReplayedNode(name, self._incarnation, self._plan, times, self._findings)
            for name, spec in self._plan.on(self._name).items()
            if spec.replayable
        }
        if "keyframe" in batch:
            keyframe = unpack(batch["keyframe"])
            if not all(node.restore(keyframe.get(name)) for name, node in nodes.items()):
                return
            self._findings.from_keyframe = True
        self._nodes = nodes
        self._mail.listening[self._name] = True

    def _expect_outputs(self, batch: BatchContents) -> None:
        outputs = {topic for name in self._nodes for topic in self._plan.nodes[name].outputs}
        self._numbers = {topic: deque() for topic in self._names.topics if topic in outputs}
        self._hashes = deque(batch.get("weights_sha256", ()))
        self._commands = {}
        others: set[int] = set()
        for node, columns in sent_columns(batch, "commands").items():
            if node in self._nodes:
                self._commands.update(messages_in(columns, Command))
            else:
                others.update(columns["number"])
        if "sends" in batch:
            sends = unpack_table(batch["sends"], SEND_COLUMNS)
            for index, number in zip(sends["topic"].tolist(), sends["number"].tolist(), strict=True):
                if self._names.topics[index] in outputs and number not in others:
                    self._numbers[self._names.topics[index]].append(number)

    def _play_calls(self, batch: BatchContents) -> Iterator[bool]:
        calls = unpack_table(batch["calls"], CALL_COLUMNS)
        columns = [calls[name].tolist() for name in ("node", "topic", "sender", "incarnation", "number", "told")]
        kept = {(it["sender"], it["incarnation"], it["number"]): it["fields"] for it in batch.get("kept", ())}
        notes = defaultdict(list)
        for row, note in batch.get("unsaved", ()):
            notes[row].append(note)
        times, told_before, moved = batch["times"].tolist(), 0, False
        for row, (index, topic, sender, incarnation, number, told) in enumerate(zip(*columns, strict=True)):
            call_times = times[told_before:told]
            told_before = told
            node = self._nodes.get(self._names.nodes[index])
            if node is None:
                continue
            node.prepare(call_times, notes.get(row, []))
            if topic == NO_TOPIC:
                node.call_back(number)
            else:
                origin = (self._names.senders[sender], incarnation, self._names.topics[topic])
                fields = kept.get((origin[0], incarnation, number))
                if fields is not None:
                    node.handle(from_fields(topic_named(origin[2]).kinds[0], fields))
                else:
                    while (message := self._mail.collect(self._name, origin, number)) is None:
                        yield moved
                        moved = False
                    node.handle(message)
            self._deliver(node)
            moved = True

    def _deliver(self, node: ReplayedNode) -> None:
        for topic, message in node.outbox:
            if isinstance(message, Checkpoint):
                self._verify_weights(message)
            if topic not in self._numbers or topic_named(topic).recorded == "no":
                continue  # also a topic that the recording's release did not have
            if not self._numbers[topic]:
                raise Difference(f"the {self._name} sent a {type(message).__name__} that it did not send in the run")
            number = self._numbers[topic].popleft()
            if isinstance(message, Command):
                self._verify_command(node, self._commands[number], message)
            self._mail.post((self._name, self._incarnation, topic), node.name, number, message)
        node.outbox.clear()

    def _verify_command(self, node: ReplayedNode, recorded: Message, replayed: Command) -> None:
        assert isinstance(recorded, Command)
        world_ns = self.batches[0][0]
        if node.copies_results:
            self._findings.unbroken = False
        else:
            from_ns = world_ns if self._last_ns is None else self._last_ns
            self._findings.verify(recorded, replayed, from_ns, world_ns)

    def _verify_weights(self, checkpoint: Checkpoint) -> None:
        recorded = self._hashes.popleft() if self._hashes else None
        replayed = sha256(checkpoint.weights)
        if recorded != replayed:
            raise Difference(
                f"checkpoint {checkpoint.request} had the weights {recorded} in the run, and {replayed} now"
            )
        self._findings.weights.add(replayed)
