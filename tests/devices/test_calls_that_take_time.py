"""The world's node on a clock that a device's calls move on, with an agent that answers in a millisecond."""

import sys
from collections import Counter

import numpy as np
import pytest

import midstride
from midstride.devices.control import WorldConfig
from midstride.devices.node import WorldNode
from midstride.devices.wrappers import UserDevice
from midstride.runtime.clocks.in_process import start_in_process
from midstride.runtime.messages import Beat, Command, Observation, Orders
from midstride.runtime.node import DRIVER, NodeSpec, Plan

from support import toys
from support.toys import MS

PERIOD_NS = 50 * MS


class Bench(toys.Counter):
    """The device, the agent and the supervisor. The agent's action is a hundredth of the reading."""

    def __init__(self, reset_ms=0, step_ms=lambda number: 0, think_ms=1, length=20):
        super().__init__(length)
        self.reset_ms, self.step_ms, self.think_ms = reset_ms, step_ms, think_ms
        self.now_ns, self.action, self.stepped_on, self.totals = 0, None, [], Counter()
        self.handlers = {Observation: self.answer, Beat: lambda beat: self.totals.update(beat.counts)}

    def reset(self, now, rng):
        self.now_ns += self.reset_ms * MS
        super().reset(now, rng)

    def write(self, now, action):
        self.action = round(100 * float(action[0]))

    def read(self, now):
        if self.step >= 0:
            self.now_ns += round(self.step_ms(len(self.stepped_on)) * MS)
            self.stepped_on.append((self.step, self.action))
        return super().read(now)

    def answer(self, seen):
        action = None if seen.ending else seen.value / np.float32(100)
        command = Command(seen.episode + bool(seen.ending), seen.tick_ns, seen.read_ns, action, True)
        self.context.at(self.now_ns + self.think_ms * MS, lambda _: self.context.send(command))

    def order(self, _):
        self.context.send(Orders({DRIVER: 0}, True, False, False, 0, 0, 0, []))
        self.context.at(self.now_ns + 250 * MS, self.order)

    def gauges(self):
        return {}

    def join(self, context, _):
        self.context = context
        context.at(0, self.order)
        return self

    def play(self, steps):
        config = WorldConfig(PERIOD_NS, 5 * PERIOD_NS, until_steps=steps)
        world = NodeSpec(DRIVER, WorldNode.inputs, WorldNode.outputs, lambda c, _: WorldNode(c, device, config, {}), 0)
        device = UserDevice(self)
        device.counts = dict
        nodes = {
            "world": world,
            "bench": NodeSpec(DRIVER, ("observations", "reports"), ("orders", "commands"), self.join, 0),
        }
        worker = start_in_process(Plan(nodes, (0,)), nodes, lambda: self.now_ns, lambda _: None)
        while len(self.stepped_on) < steps:
            due_ns = worker.work()
            self.now_ns = max(due_ns, self.now_ns)
            assert self.now_ns < 1000_000 * MS
        return self.totals + Counter(worker.counts)


def test_a_reset_of_a_minute_is_neither_late_nor_a_silent_supervisor():
    counts = Bench(reset_ms=60_049).play(60)
    assert (counts["scheduled"], counts["on_time"], counts["ticks_skipped"], counts["halts"]) == (60, 60, 0, 0)


def test_a_cold_first_step_is_one_late_step():
    counts = Bench(step_ms=lambda number: 5000 * (number == 0)).play(60)
    assert (counts["scheduled"], counts["on_time"], counts["halts"]) == (60, 59, 0)


@pytest.mark.parametrize("step_ms", [49.5, 50.1, 55])
def test_a_step_that_sleeps_for_its_period_takes_the_action_chosen_from_the_reading_before(step_ms):
    bench = Bench(step_ms=lambda _: step_ms, length=90)
    counts = bench.play(80)
    assert [step for step, action in bench.stepped_on if action != step] in ([], [1])
    assert counts["scheduled"] - counts["on_time"] <= 1
    assert bench.now_ns / MS == pytest.approx(80 * (step_ms + 1), abs=150)


def test_such_a_step_does_not_wait_long_for_a_slow_agent_or_call_it_on_time():
    bench = Bench(step_ms=lambda _: 50, think_ms=40, length=90)
    assert bench.play(80)["on_time"] <= 2
    assert bench.now_ns / MS == pytest.approx(80 * 75, abs=150)


def test_steps_of_several_periods_are_still_late():
    assert Bench(step_ms=lambda _: 120, length=90).play(80)["ticks_skipped"] >= 2 * 75


class Game(toys.Counter):
    def read(self, now):
        return sys.exit() if self.reads == 30 else super().read(now)


def test_sys_exit_in_a_device_saves_and_says_why(tmp_path):
    target = toys.tables() | {"world": {"kind": f"{__file__}:Game"}}
    with pytest.raises(midstride.RunFailed, match=r"sys.exit\(\) was called \(.*in read\)\. What was learned is in"):
        toys.play(target=target, steps=100, out=tmp_path / "out")
    assert toys.calls[-1][0] == "halt"
