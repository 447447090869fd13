"""What keeps short periods on time: the alarm, traces packed in pieces, and a world that never sleeps."""

import os
import select
import time
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from midstride.config.load import draft
from midstride.running.plan import PlanBuilder
from midstride.running.prepare import set_up
from midstride.runtime.clocks import cores
from midstride.runtime.clocks.wall import Alarm
from midstride.runtime.durations import MICROSECOND, MILLISECOND, NEVER
from midstride.runtime.messages import Command, State
from midstride.runtime.node import NodeSpec, Plan, Tracing
from midstride.runtime.recording.trace_format import CALL_COLUMNS, SEND_COLUMNS, unpack_table
from midstride.runtime.recording.trace_writer import TraceWriter
from midstride.runtime.topics import TOPICS
from midstride.runtime.transport.packing import unpack


def test_an_alarm_never_rings_early_and_repeats_on_its_own_grid():
    with closing(Alarm(3 * MILLISECOND)) as alarm:
        alarm.set(first_ns := time.monotonic_ns() + 2 * MILLISECOND)
        for _ in range(3):
            due_ns = alarm.due_ns
            assert select.select([alarm.descriptor], (), (), 60)[0]
            assert time.monotonic_ns() >= due_ns
            alarm.hear()
            assert alarm.due_ns > due_ns and (alarm.due_ns - first_ns) % (3 * MILLISECOND) == 0
        alarm.set(NEVER)
        assert not select.select([alarm.descriptor], (), (), 0.01)[0]


def answering(tracer, numbers):
    """As an actor that answers each state with a command."""
    for number in numbers:
        state, action = State(1, number, number, 0.0, 0, 0, False, np.zeros(1)), np.full(2, number, np.float32)
        tracer.calls += print, ("there", 0, number, number, TOPICS["states"], state), 10 * number, 10 * number + 1, 0
        tracer.sent.append(("here", 0, number, number, TOPICS["commands"], Command(1, number, number, action, True)))


@pytest.mark.parametrize("ending", ["in pieces", "by a checkpoint"])
def test_a_batch_packed_over_many_cycles_holds_every_step_once_and_in_order(ending):
    nodes = {
        "actor": NodeSpec("here", ("states",), ("commands",), None, NEVER),
        "eyes": NodeSpec("there", (), (), None, NEVER),
    }
    plan = Plan(nodes, (0,), tracing=Tracing(100 * MICROSECOND, 2**14, 2**20, NEVER))
    batches = []
    now = count(step=10 * MICROSECOND).__next__  # each look at the clock takes 10 µs
    own = SimpleNamespace(send=batches.append)
    tracer = TraceWriter(
        SimpleNamespace(name="here", incarnation=0, plan=plan, now=now, own_context=lambda: own), plan.tracing
    )
    tracer.on_start({"actor": SimpleNamespace(handlers={State: print})}, restored=False)
    answering(tracer, range(1, 201))
    for number in range(201, 240 if ending == "in pieces" else 204):
        tracer.between_cycles()
        assert not batches or number > 205
        answering(tracer, [number])
    assert len(batches) == (ending == "in pieces")
    tracer.flush(None)
    first, second = (unpack(batch.contents) for batch in batches)
    assert (first["batch"], second["batch"]) == (0, 1)
    for batch, numbers in ((first, range(1, 201)), (second, range(201, number + 1))):
        assert unpack_table(batch["calls"], CALL_COLUMNS)["began_ns"].tolist() == [10 * it for it in numbers]
        assert unpack_table(batch["sends"], SEND_COLUMNS)["number"].tolist() == [*numbers]
        assert batch["sent"]["actor"]["commands"]["action"].tolist() == [[it, it] for it in numbers]


@pytest.mark.parametrize(
    ("placement", "period", "role"),
    [
        ("inline", "100us", "restless"),
        ("inline", "1ms", "world"),
        ("separate", "100us", "world"),
        ("agent-thread", "100us", "world"),
        ({"actor": "world"}, "100us", "world"),  # perception needs the core too
    ],
)
def test_only_a_fast_world_with_its_core_to_itself_never_sleeps(placement, period, role):
    changes = {"world.period": period, "run.placement": placement, "agent.kind": "support.toys:echo"}
    with set_up(draft("Pendulum-v1", changes)) as setup:
        builder = PlanBuilder(setup)
        assert builder.worker_configs(builder.plan(0))["world"].role == role


def test_a_world_that_never_sleeps_stays_under_the_kernels_share_for_real_time(monkeypatch):
    policy = [os.SCHED_FIFO]
    monkeypatch.setattr(os, "sched_getscheduler", lambda _: policy[0])
    monkeypatch.setattr(os, "sched_setscheduler", lambda _, wanted, __: policy.__setitem__(0, wanted))
    monkeypatch.setattr(time, "monotonic_ns", count(step=MILLISECOND).__next__)
    poll = cores.with_respite(lambda *_: policy[0])
    assert 900 <= [poll(0, 1) for _ in range(1000)].count(os.SCHED_FIFO) < 950
