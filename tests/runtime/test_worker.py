"""The scheduler's order of work, with no loop."""

from types import SimpleNamespace

from midstride import Choice, Transition
from midstride.runtime.durations import NEVER
from midstride.runtime.messages import Command, Notice
from midstride.runtime.node import Handover, NodeSpec, Plan
from midstride.runtime.topics import QUEUE_LENGTH, TOPICS
from midstride.runtime.worker import Worker


def command(number):
    return Command(number, 0, 0, 0, True)


def transition(number):
    return Transition(None, Choice(0), 0.0, 0.0, None, None, False, True, 0, number)


class Bench:
    """One worker, whose node logs what it handles and then does what `react` says."""

    def __init__(self, react=lambda context, message: None):
        self.log, self.now_ns, self.sequence = [], 0, 0
        self.handlers = dict.fromkeys((Command, Transition), self.handle)
        self.react = react
        plan = Plan(
            {"node": NodeSpec("here", ("commands", "transitions"), ("commands",), self.make, NEVER)}, (0,), NEVER // 2
        )
        self.worker = Worker("here", plan, {"here": 0, "there": 1}, lambda: self.now_ns, bool, self.transmit)
        self.worker.start(Handover())
        self.log.clear()

    def make(self, context, _):
        self.context = context
        return self

    def handle(self, message):
        self.react(self.context, message)
        self.log.append(message)

    def transmit(self, workers, topic, envelope):
        self.log.append(envelope[-1])

    def gauges(self):
        return {}

    def close(self):
        self.log.append("closed")

    def deliver(self, *messages, incarnation=1):
        for message in messages:
            self.sequence += 1
            topic = TOPICS["commands" if type(message) is Command else "transitions"]
            self.worker.receive(("there", incarnation, self.sequence, 0, topic, message))

    def drain(self):
        while self.worker.work() <= self.now_ns:
            pass
        return self.log


def test_the_newest_command_wins_and_transitions_queue():
    bench = Bench()
    bench.deliver(transition(1), command(1), transition(2), command(2))
    assert bench.drain() == [command(2), transition(1), transition(2)]


def test_the_newest_wins_for_each_sender_even_within_one_worker():
    heard = []
    listener = SimpleNamespace(handlers={Command: heard.append}, gauges=dict)
    sender = NodeSpec("there", (), ("commands",), None, NEVER)
    nodes = {"a": sender, "b": sender, "world": NodeSpec("here", ("commands",), (), lambda *_: listener, NEVER)}
    plan = Plan(nodes, (0,))
    worker = Worker("here", plan, {"here": 0, "there": 0}, lambda: 0, bool, lambda *_: None)
    worker.start(Handover())
    for number, node in enumerate("abaa", 1):
        worker.receive(("there", 0, number, 0, plan.sent_by(node, "commands"), command(number)))
    worker.work()
    assert heard == [command(4), command(2)]


def test_outputs_leave_when_the_handler_ends_and_local_ones_run_before_outside_input():
    def react(context, message):
        if message == transition(1):
            context.idle(lambda _: bench.log.append("idle"))
            context.send(Notice("out"))
            context.send(command(9))
            context.soon(lambda _: bench.log.append("soon"))

    bench = Bench(react)
    bench.deliver(transition(1), transition(2))
    assert bench.drain() == [transition(1), Notice("out"), command(9), "soon", transition(2), "idle"]


def test_timers_fire_in_order_and_not_early():
    bench = Bench()
    for due in (30, 10, 20):
        bench.context.at(due, bench.log.append)
    bench.now_ns = 20
    assert bench.worker.work() == 30
    assert bench.log == [10, 20]


def test_an_overflowing_queue_is_emptied_so_that_runs_stay_unbroken():
    bench = Bench()
    bench.deliver(*map(transition, range(QUEUE_LENGTH + 3)))
    assert [step.number for step in bench.drain()] == [QUEUE_LENGTH, QUEUE_LENGTH + 1, QUEUE_LENGTH + 2]
    assert bench.worker.counts["queue_overflows"] == 1


def test_other_incarnations_and_repeats_are_fenced():
    bench = Bench()
    bench.deliver(transition(1))
    bench.deliver(transition(2), incarnation=0)
    bench.deliver(transition(3), incarnation=2)
    bench.sequence = 0
    bench.deliver(transition(4))
    assert bench.drain() == [transition(1)]
    assert bench.worker.counts["messages_fenced"] == 3


def test_an_exception_closes_the_nodes_first_and_then_reports():
    bench = Bench(lambda context, message: 1 / 0)
    bench.deliver(command(1))
    log = bench.drain()
    assert log[0] == "closed"
    assert "ZeroDivisionError" in log[-1].cause
    assert "test_worker.py" in log[-1].cause
    assert bench.worker.stopped
