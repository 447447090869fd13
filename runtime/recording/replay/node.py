"""One node in a replay. Its context gives it the recorded times, and holds what it sends and asks for."""

import json
from collections import defaultdict, deque
from typing import cast

from numpy.random import Generator

from midstride.runtime.durations import Nanos
from midstride.runtime.errors import BadInput, explain
from midstride.runtime.messages import Checkpoint, Fields, Message, MessageT, from_fields
from midstride.runtime.node import Context, Handler, Handover, Plan, ReplayableNode, UnsavedState
from midstride.runtime.recording.replay.findings import Difference, Findings, same
from midstride.runtime.recording.trace_format import SavedNode
from midstride.runtime.topics import topic_named

_NO_SAVE = "The policy keeps state and has no `save`, so its commands are verified from the next episode's start."


class ReplayedNode(UnsavedState):
    """Call `prepare` before each `handle` or `call_back`, and empty `outbox` after. They raise Difference."""

    def __init__(self, name: str, incarnation: int, plan: Plan, times: deque[Nanos], findings: Findings) -> None:
        """The node takes the times that it is told as it is made from the front of `times`."""
        self.name = name
        self.outbox: list[tuple[str, Message]] = []
        self.copies_results = False
        """It depends on state that its keyframe lacked. Until that is reset, it gets the run's results, unverified."""
        self._findings = findings
        self._times = times
        self._being_made = True
        self._notes: Fields = {}
        self._pending: dict[int, tuple[Handler, Nanos | None]] = {}
        self._next_call = 0
        self._rng = plan.rng(name, incarnation)
        spec = plan.nodes[name]
        topics = {kind: topic for topic in ("reports", *spec.outputs) for kind in topic_named(topic).kinds}
        topics[Checkpoint] = "checkpoints"
        context = Context(
            now=self._now,
            rng=self._rng,
            incarnation=incarnation,
            send=lambda message: self.outbox.append((topics[type(message)], message)),
            send_on=lambda topic, message: self.outbox.append((topic, message)),
            at=self._ask_for_call,
            soon=lambda handler: self._ask_for_call(None, handler),
            idle=lambda handler: self._ask_for_call(None, handler),
            spend=lambda _: None,
            beat=lambda: None,
            counts=defaultdict(int),
            timings_ns=defaultdict(list),
            unsaved=self,
        )
        self._node = cast(ReplayableNode, spec.make(context, Handover()))
        self._being_made = False

    def restore(self, saved: SavedNode | None) -> bool:
        """Says whether it could. If not, the findings say why."""
        try:
            if saved is None or saved["version"] != self._node.state_version:
                raise BadInput("another release saved it in another form")
            self._node.restore(saved["state"])
        except Exception as error:  # the user's `restore` may raise anything
            self._findings.limit(f"The {self.name}'s keyframe cannot be loaded: {explain(error).rstrip('.')}.")
            return False
        self._rng.bit_generator.state = json.loads(saved["random"])
        self._pending = {number: (self._node.callbacks[name], due_ns) for number, name, due_ns in saved["pending"]}
        self._next_call = saved["next_call"]
        self.outbox.clear()
        return True

    def prepare(self, times: list[Nanos], notes: list[Fields]) -> None:
        """Give it what the trace holds for its next call."""
        self._times = deque(times)
        self._notes = {name: value for note in notes for name, value in note.items()}

    def handle(self, message: Message) -> None:
        self._call(self._node.handlers[type(message)], message)

    def call_back(self, number: int) -> None:
        if number not in self._pending:
            raise Difference(f"the {self.name} did not ask for a call that it asked for in the run")
        self._call(*self._pending.pop(number))

    def result(self, computed: MessageT) -> MessageT:
        if "result" not in self._notes:
            raise Difference(f"the {self.name} made a decision that it did not make in the run")
        recorded = from_fields(type(computed), self._notes["result"])
        plain = [(then, now) for then, now in zip(recorded, computed, strict=True) if not isinstance(then, list | dict)]
        if not all(same(then, now) for then, now in plain):
            self.copies_results = True
            self._findings.limit(_NO_SAVE)
        return recorded if self.copies_results else computed

    def was_reset(self, rng: Generator) -> None:
        if "random" in self._notes:
            rng.bit_generator.state = json.loads(self._notes["random"])
        self.copies_results = False

    def _call(self, handler: Handler, argument: object) -> None:
        try:
            handler(argument)
        except Difference:
            raise
        except Exception as error:
            raise Difference(f"the {self.name} raised {explain(error)}") from error
        if self._times:
            raise Difference(f"the {self.name} asked for the time less often than in the run")

    def _ask_for_call(self, due_ns: Nanos | None, handler: Handler) -> None:
        self._pending[self._next_call] = (handler, due_ns)
        self._next_call += 1

    def _now(self) -> Nanos:
        if self._times:
            return self._times.popleft()
        if self._being_made:
            return 0
        raise Difference(f"the {self.name} asked for the time more often than in the run")
