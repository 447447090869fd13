"""Delivery within one worker: which messages are let in and kept, and where each that is sent goes."""

from collections import deque
from collections.abc import Mapping

from midstride.runtime.messages import Activation, Command, Kind, Orders
from midstride.runtime.node import DRIVER, Handler, Plan
from midstride.runtime.topics import Envelope, Topic

Route = tuple[Topic, list[Handler], list[str], bool]
"""The topic, its handlers in this worker, the other workers that take it, and whether it answers a reading.
It is a plain tuple because that unpacks fastest."""


class Router:
    """Joins the topics that a plan names to one worker's handlers."""

    def __init__(self, worker: str, plan: Plan) -> None:
        self.handlers: dict[str, dict[Kind, list[Handler]]] = {}
        """By the name of the topic as it arrives, and then by kind."""
        self._worker = worker
        self._plan = plan
        for topic in plan.inlets(worker):
            self._handlers_of(topic)

    def subscribe(self, name: str, handlers: Mapping[type, Handler]) -> None:
        """Give each message on the topic, from any sender, to the handler for its kind if there is one."""
        for topic in self._plan.arriving(name):
            for kind in topic.kinds:
                if kind in handlers:
                    self._handlers_of(topic)[kind].append(handlers[kind])

    def routes_from(self, node: str) -> tuple[dict[Kind, Route], dict[str, Route]]:
        """For what this node sends: the routes by kind of message, and by topic."""
        spec = self._plan.nodes.get(node)
        by_kind, by_topic = {}, {}
        for name in ("reports", "checkpoints", *(spec.outputs if spec else ())):
            topic = self._plan.sent_by(node, name)
            workers = [worker for worker in self._plan.receivers(name) if worker != self._worker]
            for kind in topic.kinds:
                route = (topic, self._handlers_of(topic)[kind], workers, kind in (Command, Activation))
                by_kind[kind] = route
                by_topic[name] = route
        return by_kind, by_topic

    def _handlers_of(self, topic: Topic) -> dict[Kind, list[Handler]]:
        return self.handlers.setdefault(topic.name, {kind: [] for kind in topic.kinds})


class Inbox:
    """The messages that wait for a worker. It refuses repeats, and all from an incarnation that was replaced."""

    def __init__(self, worker: str, roster: Mapping[str, int], queue_length: int, counts: dict[str, float]) -> None:
        self.newest: dict[str, Envelope] = {}
        """By the name of the topic as it arrives, which differs for each sender."""
        self.queued: deque[Envelope] = deque()
        self.roster = dict(roster)
        self.partitioned = False
        """An injected fault: nothing arrives."""
        self._worker = worker
        self._incarnation = roster[worker]
        self._queue_length = queue_length
        self._counts = counts
        self._heard: dict[tuple[str, str], int] = {}
        """The last sequence number, by sending worker and topic."""

    def receive(self, envelope: Envelope) -> None:
        sender, incarnation, sequence, _, topic, message = envelope
        if self.partitioned:
            return
        link = (sender, topic.name)
        if self.roster.get(sender) != incarnation or sequence <= self._heard.get(link, 0):
            self._counts["messages_fenced"] += 1
            return
        self._heard[link] = sequence
        if type(message) is Orders and message.roster.get(self._worker, -1) < self._incarnation:
            return  # queued for the worker that this one replaces
        if topic.newest_wins:
            self.newest[topic.name] = envelope
            return
        if len(self.queued) >= self._queue_length and self._worker != DRIVER:
            # Dropping only the oldest would leave no two neighbours, and so no eligibility traces.
            self._counts["queue_overflows"] += 1
            self.queued.clear()
        self.queued.append(envelope)

    def has_room(self, messages: int) -> bool:
        """Whether the queue can take this many more without overflowing."""
        return len(self.queued) + messages <= self._queue_length

    def set_roster(self, roster: Mapping[str, int]) -> None:
        """A new incarnation numbers its messages from the start again."""
        if roster != self.roster:
            replaced = {worker for worker, incarnation in roster.items() if self.roster[worker] != incarnation}
            self._heard = {link: sequence for link, sequence in self._heard.items() if link[0] not in replaced}
            self.roster = dict(roster)
