"""Runs the nodes of a recorded stretch again, call by call, and compares what they do with what they did."""

from midstride.runtime.durations import Nanos
from midstride.runtime.messages import from_fields
from midstride.runtime.node import Plan
from midstride.runtime.recording.replay.findings import Findings
from midstride.runtime.recording.replay.worker import Mail, ReplayedWorker
from midstride.runtime.recording.trace_format import BatchContents, Names, messages_in, sent_columns
from midstride.runtime.topics import topic_named

_MOST_BEHIND = 2000
"""Batches of one worker that may wait for a message. The sender's batch comes within a few."""


class Replayer:
    """Give it the batches in the order in which they were stored, then call `finish`. Both raise Difference."""

    def __init__(self, plan: Plan, names: Names, framed: bool, findings: Findings) -> None:
        """`framed`: messages between workers went through the codec, as they do on the wall clock."""
        self._plan = plan
        self._names = names
        self._findings = findings
        self._mail = Mail(plan, framed)
        self._workers: dict[tuple[str, int], ReplayedWorker] = {}
        self._past_calls: set[tuple[str, int]] = set()
        """The workers whose calls are no longer recorded."""
        findings.unbroken = False

    def add(self, batch: BatchContents, world_ns: Nanos) -> None:
        name = batch["worker"]
        life = (name, batch["incarnation"])
        replayable = [node for node, spec in self._plan.on(name).items() if spec.replayable]
        for node, commands in sent_columns(batch, "commands").items():
            if node in replayable:
                self._findings.recorded += len(commands["number"])
        if life in self._past_calls:
            return
        if batch.get("steps_only"):
            self._past_calls.add(life)  # but others' last calls may still need this batch's observations
        self._post_recorded(batch, replayable)
        if replayable:
            if life not in self._workers:
                self._workers[life] = ReplayedWorker(*life, self._plan, self._names, self._mail, self._findings)
            self._workers[life].batches.append((world_ns, batch))
        self._settle(_MOST_BEHIND)

    def finish(self) -> None:
        self._settle(0)

    def _post_recorded(self, batch: BatchContents, replayable: list[str]) -> None:
        """Post the messages that this worker sent and that a replay does not compute."""
        name, incarnation = batch["worker"], batch["incarnation"]
        for node, topics in batch.get("sent", {}).items():
            for topic, columns in topics.items():
                if node not in replayable and self._mail.takers(topic):
                    for number, message in messages_in(columns, topic_named(topic).kinds[0]):
                        self._mail.post((name, incarnation, topic), node, number, message)
        for kept in batch.get("kept", ()):
            if (kept["sender"], kept["incarnation"]) == (name, incarnation) and self._mail.takers(kept["topic"]):
                message = from_fields(topic_named(kept["topic"]).kinds[0], kept["fields"])
                self._mail.post((name, incarnation, kept["topic"]), "", kept["number"], message)

    def _settle(self, most_behind: int) -> None:
        """Go on as far as possible. A worker whose input will never come is given up until its next keyframe."""
        workers = self._workers.values()
        while True:
            progressed = [worker.advance() for worker in workers]
            if any(progressed):
                continue
            if all(len(worker.batches) <= most_behind for worker in workers):
                return
            waiting = [worker for worker in workers if worker.batches]
            min(waiting, key=lambda worker: worker.batches[0][0]).give_up()
