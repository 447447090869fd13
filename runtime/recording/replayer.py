"""Runs the nodes of a recorded stretch again, call by call, and compares what they do with what they did."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat, takewhile
from typing import Any

import numpy as np

from midstride.runtime.arrays import sha256
from midstride.runtime.durations import Nanos
from midstride.runtime.errors import explain
from midstride.runtime.messages import TOPICS, Checkpoint, Command, Observation
from midstride.runtime.node import Context, Handler, Handover, Node, Plan
from midstride.runtime.recording.keyframes import fixtures, thaw
from midstride.runtime.recording.packing import unpack
from midstride.runtime.recording.trace import (
    CALL_COLUMNS,
    KINDS,
    SEND_COLUMNS,
    TAG_BITS,
    given_by,
    is_source,
    node_names,
    sender_names,
    untable,
)
from midstride.runtime.transport.codec import Codec

_MOST_BEHIND = 2000
"""Tapes of one worker that may wait for a message. The sender's tape comes within a few."""
_MOST_UNCLAIMED = 2048


class Difference(Exception):
    """The first thing that a replay did otherwise."""

    def __init__(self, what: str, tick_ns: Nanos | None = None) -> None:
        super().__init__(what)
        self.tick_ns = tick_ns
        self.world_ns = 0


@dataclass
class Findings:
    commands: int = 0
    """That were computed again, and were the same."""
    recorded: int = 0
    spans_ns: list[list[Nanos]] = field(default_factory=list)
    """The world times between which every command was verified, as exactly as tapes are dated."""
    weights: set[str] = field(default_factory=set)
    """The `weights_sha256` of each checkpoint that was computed again, and was the same."""
    no_keyframes: list[str] = field(default_factory=list)
    """Why workers could not make them."""
    unbroken: bool = False
    """Whether the next command follows the last one verified."""


class Replayer:
    """Give it the tapes in the order in which they were stored, then call `finish`. Both raise Difference."""

    def __init__(self, plan: Plan, framed: bool, findings: Findings) -> None:
        """`framed`: messages between workers went through the codec, as they do on the wall clock."""
        self.plan, self.framed, self.findings, self.codec = plan, framed, findings, Codec()
        self.nodes, self.senders = node_names(plan), sender_names(plan)
        self.takers = {
            code: list(dict.fromkeys(plan.nodes[name].worker for name in self.nodes[1:] if self._takes(name, kind)))
            for code, kind in enumerate(KINDS)
        }
        self._workers: dict[tuple[str, int], _Worker] = {}
        self._newest: dict[str, _Worker] = {}
        self._past_calls: set[tuple[str, int]] = set()
        self._mail: dict[tuple[str, str, int, int], dict[int, Any]] = defaultdict(dict)
        """By taker, sender, incarnation and kind; then by number."""
        findings.unbroken = False

    def add(self, tape: dict[str, Any], world_ns: Nanos) -> None:
        name, incarnation = tape["worker"], tape["incarnation"]
        self.findings.recorded += len(tape.get("commands", {}).get("number", ()))
        if "no_keyframe" in tape:
            self.findings.no_keyframes.append(f"The {name} has no keyframe, since {tape['no_keyframe']}.")
        if tape.get("steps_only"):
            if (name, incarnation) in self._past_calls:
                return
            self._past_calls.add((name, incarnation))  # others' last calls may still need this tape's observations
        for number, observation in _messages(tape.get("observations"), Observation):
            self.post(name, incarnation, KINDS.index(Observation), number, observation)
        tape["kept"] = {
            (envelope[0], envelope[1], code, envelope[2]): envelope[4]
            for code, frame in tape["kept"]
            for envelope in [self.codec.decode(frame, TOPICS[KINDS[code]])]
        }
        for (sender, sender_incarnation, code, number), message in tape["kept"].items():
            if (sender, sender_incarnation) == (name, incarnation):
                self.post(name, incarnation, code, number, message)
        if any(not is_source(self.plan, node) for node in self.plan.on(name)):
            if (name, incarnation) not in self._workers:
                self._workers[name, incarnation] = self._newest[name] = _Worker(self, name, incarnation)
            self._workers[name, incarnation].tapes.append((world_ns, tape))
        self._settle(_MOST_BEHIND)

    def finish(self) -> None:
        self._settle(0)

    def post(self, sender: str, incarnation: int, code: int, number: int, message: Any) -> None:
        for taker in self.takers[code]:
            box = self._mail[taker, sender, incarnation, code]
            box[number] = message
            if len(box) > _MOST_UNCLAIMED and not (taker in self._newest and self._newest[taker].alive):
                del box[next(iter(box))]

    def collect(self, taker: str, sender: str, incarnation: int, code: int, number: int) -> Any:
        """None if it is not there yet. Earlier messages of its kind will not be asked for."""
        box = self._mail[taker, sender, incarnation, code]
        if (message := box.get(number)) is None:
            return None
        for earlier in list(takewhile(number.__gt__, box)):
            del box[earlier]
        if self.framed and sender != taker:
            return self.codec.decode(self.codec.encode((sender, 0, 0, 0, message)), TOPICS[KINDS[code]])[4]
        return message

    def _takes(self, node: str, kind: type) -> bool:
        return kind in self.plan.nodes[node].inputs and not is_source(self.plan, node)

    def _settle(self, most_behind: int) -> None:
        """Go on as far as possible. A worker whose input will never come is given up until its next keyframe."""
        while True:
            while any([worker.advance() for worker in self._workers.values()]):  # noqa: C419 - each gets its turn
                pass
            if not any(len(worker.tapes) > most_behind for worker in self._workers.values()):
                return
            min((worker for worker in self._workers.values() if worker.tapes), key=lambda w: w.tapes[0][0]).give_up()


def _messages(columns: dict[str, Any] | None, kind: Any) -> Iterator[tuple[int, Any]]:
    if columns:
        fields = [columns[name] for name in kind._fields]
        fields = [map(np.array, column) if isinstance(column, np.ndarray) else column for column in fields]
        yield from zip(columns["number"], map(kind._make, zip(*fields, strict=True)), strict=True)


def _same(recorded: Any, replayed: Any) -> bool:
    if isinstance(recorded, np.ndarray) and isinstance(replayed, np.ndarray):
        return recorded.tobytes() == replayed.tobytes()
    return type(recorded) is type(replayed) and bool(recorded == replayed)


class _Worker:
    """One incarnation. It is alive while its nodes are in the state that they had in the run."""

    def __init__(self, replayer: Replayer, name: str, incarnation: int) -> None:
        self.name, self.alive = name, False
        self.tapes: deque[tuple[Nanos, dict[str, Any]]] = deque()
        self._replayer, self._incarnation = replayer, incarnation
        self._batch = 0
        self._playing: Iterator[bool] | None = None
        self._times: deque[Nanos] | None = None
        self._making: Iterator[Nanos] = iter(())
        self._nodes: dict[str, Node] = {}
        self._callbacks: dict[int, Handler] = {}
        self._tags: dict[str, int] = {}
        self._outbox: list[Any] = []
        self._digests: deque[str] = deque()
        self._last_ns = 0

    def advance(self) -> bool:
        """Whether it got any further."""
        progressed = False
        while self.tapes:
            world_ns, tape = self.tapes[0]
            self._playing = self._playing or self._play(tape, world_ns)
            try:
                moved = next(self._playing, None)
            except Difference as difference:
                difference.world_ns = world_ns
                raise
            if moved is not None:
                return progressed or moved
            self._playing, self._last_ns, progressed = None, world_ns, True
            self.tapes.popleft()
        return progressed

    def give_up(self) -> None:
        self._lose(self.tapes.popleft()[1])
        self._playing = None

    def _lose(self, tape: dict[str, Any]) -> None:
        self.alive, self._nodes = False, {}
        if "commands" in tape:
            self._replayer.findings.unbroken = False

    def _play(self, tape: dict[str, Any], world_ns: Nanos) -> Iterator[bool]:
        """Yields whenever an input is missing, saying whether any call was made since the last time."""
        self.alive &= tape["batch"] == self._batch
        self._batch = tape["batch"] + 1
        if not self.alive and ("keyframe" in tape or (tape["batch"] == 0 and not tape["making"]["restored"])):
            self._make(tape)
        if not self.alive or tape.get("steps_only"):
            self._lose(tape)
            return
        replayer, moved, told = self._replayer, False, 0
        numbers: dict[int, deque[int]] = defaultdict(deque)
        if "sends" in tape:
            sends = untable(tape["sends"], SEND_COLUMNS)
            for code, number in zip(sends["kind"].tolist(), sends["number"].tolist(), strict=True):
                numbers[code].append(number)
        numbers.pop(KINDS.index(Observation), None)
        self._digests = deque(tape.get("weights_sha256", ()))
        commands = dict(_messages(tape.get("commands"), Command))
        self._deliver(numbers, commands, world_ns)
        calls = untable(tape["calls"], CALL_COLUMNS) if "calls" in tape else {}
        times = tape["times"].tolist() if calls else []
        for index, code, sender, incarnation, number, *_, told_after in zip(
            *(column.tolist() for column in calls.values()), strict=True
        ):
            self._times, told, name = deque(times[told:told_after]), told_after, replayer.nodes[index]
            if name not in self._nodes:
                continue
            if code < 0:
                if (handler := self._callbacks.pop(index << TAG_BITS | number, None)) is None:
                    raise Difference(f"the {name} did not ask for a call that it asked for in the run")
                self._call(name, handler)
            else:
                origin = (replayer.senders[sender], incarnation, code, number)
                message = tape["kept"].get(origin)
                while message is None and (message := replayer.collect(self.name, *origin)) is None:
                    yield moved
                    moved = False
                self._call(name, self._nodes[name].handlers[KINDS[code]], message)
            self._deliver(numbers, commands, world_ns)
            moved = True
        for code, left in numbers.items():
            if left:
                raise Difference(f"the {self.name} did not send a {KINDS[code].__name__} that it sent in the run")

    def _call(self, name: str, handler: Any, *message: Any) -> None:
        try:
            handler(*message)
        except Difference:
            raise
        except Exception as error:
            raise Difference(f"the {name} raised {explain(error)}") from error
        if self._times:
            raise Difference(f"the {name} asked for the time less often than in the run")

    def _deliver(self, numbers: dict[int, deque[int]], commands: dict[int, Command], world_ns: Nanos) -> None:
        for message in self._outbox:
            kind = type(message)
            if kind is Checkpoint:
                self._compare_weights(message)
            if TOPICS[kind].supervisory:
                continue
            if not numbers[code := KINDS.index(kind)]:
                raise Difference(f"the {self.name} sent a {kind.__name__} that it did not send in the run")
            number = numbers[code].popleft()
            if kind is Command:
                self._compare(commands[number], message, world_ns)
            self._replayer.post(self.name, self._incarnation, code, number, message)
        self._outbox.clear()

    def _compare(self, recorded: Command, replayed: Command, world_ns: Nanos) -> None:
        findings = self._replayer.findings
        for name, then, now in zip(Command._fields, recorded, replayed, strict=True):
            if not _same(then, now):
                shown = [repr(value.tolist() if isinstance(value, np.ndarray) else value) for value in (then, now)]
                raise Difference(
                    f"command {findings.commands + 1:,} had the {name} {shown[0]} in the run, and {shown[1]} now",
                    recorded.tick_ns,
                )
        if not findings.unbroken:
            findings.spans_ns.append([self._last_ns or world_ns, world_ns])
        findings.commands += 1
        findings.spans_ns[-1][1], findings.unbroken = world_ns, True

    def _compare_weights(self, checkpoint: Checkpoint) -> None:
        recorded, replayed = self._digests.popleft() if self._digests else None, sha256(checkpoint.weights)
        if recorded != replayed:
            raise Difference(
                f"checkpoint {checkpoint.request} had the weights {recorded} in the run, and {replayed} now"
            )
        self._replayer.findings.weights.add(replayed)

    def _make(self, tape: dict[str, Any]) -> None:
        plan, times = self._replayer.plan, tape["making"]["times"]
        self._times, self._making, self._callbacks = None, chain(times, repeat(times[-1] if times else 0)), {}
        names = [name for name in plan.on(self.name) if not is_source(plan, name)]
        self._tags = {name: self._replayer.nodes.index(name) << TAG_BITS for name in names}
        contexts = {name: self._context(name) for name in names}
        self._nodes = {name: plan.nodes[name].make(contexts[name], Handover()) for name in names}
        if "keyframe" in tape:
            try:
                state = thaw(unpack(tape["keyframe"]), fixtures(self._nodes, given_by(contexts)))
            except (LookupError, AttributeError, TypeError, StopIteration) as error:
                raise Difference(f"the {self.name}'s keyframe names code that is no longer there") from error
            self._nodes, self._tags = state["nodes"], state["tags"]
            self._callbacks = {tag: partial(*call) for tag, call in state["callbacks"].items()}
            for name, context in contexts.items():
                context.rng.bit_generator.state = state["random"][name]
            self._outbox.clear()
        self.alive = True

    def _context(self, node: str) -> Context:
        def at(due: Nanos | None, handler: Handler) -> None:
            self._callbacks[self._tags[node]] = partial(handler, due)
            self._tags[node] += 1

        def now() -> Nanos:
            if self._times is None:
                return next(self._making)
            if not self._times:
                raise Difference(f"the {node} asked for the time more often than in the run")
            return self._times.popleft()

        return Context(
            now=now,
            rng=self._replayer.plan.rng(node, self._incarnation),
            incarnation=self._incarnation,
            send=self._outbox.append,
            at=at,
            soon=partial(at, None),
            idle=partial(at, None),
            spend=lambda _: None,
            beat=lambda: None,
            counts=defaultdict(int),
            timings_ns=defaultdict(lambda: deque(maxlen=0)),  # type: ignore[arg-type,return-value]
        )
