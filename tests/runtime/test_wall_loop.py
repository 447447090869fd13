"""The wall loop on real sockets, with senders in the same process."""

import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from midstride.runtime.clocks.wall import WallLoop, WeightsLoader
from midstride.runtime.durations import NEVER, SECOND
from midstride.runtime.messages import Command, Publication, State
from midstride.runtime.node import Handover, NodeSpec, Plan
from midstride.runtime.storage.files import scratch_folder
from midstride.runtime.topics import TOPICS
from midstride.runtime.transport.codec import Codec
from midstride.runtime.transport.sockets import Links
from midstride.runtime.worker import Worker


def test_one_senders_flood_does_not_replace_anothers_message_on_the_sockets():
    heard = {}

    def hear(command):
        heard[command.acted_by] = command.tick_ns
        loop.worker.stopped = heard == {"person": 1, "agent": 500}

    def make(context, _):
        context.at(context.now() + 20 * SECOND, lambda _: pytest.fail(f"only {heard} arrived"))
        return SimpleNamespace(handlers={Command: hear}, gauges=dict, close=lambda: None)

    sender = NodeSpec("there", (), ("commands",), None, NEVER)
    plan = Plan({"person": sender, "agent": sender, "world": NodeSpec("here", ("commands",), (), make, NEVER)}, (0,))
    with (
        scratch_folder() as folder,
        closing(WallLoop("here", plan, {"here": 0, "there": 0}, folder)) as loop,
        closing(Links(folder, "there", [], plan.outlets("there"))) as links,
    ):
        loop.link()
        for number, node in enumerate(["person", *["agent"] * 499], 1):
            topic, command = plan.sent_by(node, "commands"), Command(0, number, 0, 0, True, node)
            if number == 500:
                time.sleep(0.1)  # ZeroMQ may drop a message that is written while the one before is being read
            links.send("here", topic, Codec().encode(("there", 0, number, 0, topic, command)))
        loop.worker.start(Handover())
        loop.serve()
    assert heard == {"person": 1, "agent": 500}


class Actor:
    """Logs its calls, under a WeightsLoader and a clock that stands still."""

    def __init__(self):
        self.log, self.now_ns, self.sequence = [], 0, 0
        self.handlers = {State: self.answer, Publication: lambda _: self.log.append("weights")}
        plan = Plan({"actor": NodeSpec("here", ("states", "weights"), ("commands",), self.make, NEVER)}, (0,))
        self.worker = Worker("here", plan, {"here": 0, "there": 0}, lambda: self.now_ns, bool, lambda *_: None)
        self.worker.start(Handover())
        self.loader = WeightsLoader(self.worker, self.worker.receive_frame)

    def make(self, context, _):
        self.context = context
        return self

    def gauges(self):
        return {}

    def answer(self, state):
        self.log.append("state")
        self.context.send(Command(0, 0, 0, 0, True))

    def turn(self, after_ms, state=False, floats=0):
        self.now_ns += after_ms * 10**6
        self.sequence += 1
        if floats:
            topic, message = TOPICS["weights"], Publication(0, 0, None, {"w": np.zeros(floats, np.float32)}, [])
            self.loader.hold(Codec().encode(("there", 0, self.sequence, 0, topic, message)), topic)
        if state:
            message = State(0, 0, 0, 0.0, 0, 0, False, np.zeros(1))
            self.worker.receive(("there", 0, self.sequence, 0, TOPICS["states"], message))
        self.log.clear()
        self.loader.work()
        return self.log


def test_weights_load_after_the_answer_and_large_ones_wait_for_the_next():
    actor = Actor()
    assert actor.turn(0, floats=10**6) == ["weights"]  # nothing is being answered yet
    assert actor.turn(1, state=True, floats=10) == ["state", "weights"]
    assert actor.turn(1, floats=10) == ["weights"]
    assert actor.turn(1, floats=10**6) == []
    assert actor.turn(8, state=True) == ["state", "weights"]
    assert actor.turn(1, floats=10**6) == []
    assert actor.turn(249) == ["weights"]  # a beat has passed with no answer
