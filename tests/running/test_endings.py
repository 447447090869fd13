"""How a run ends, what halts and re-arms a device, and what the world reports of it. All on the virtual clock."""

import json

import numpy as np
import pytest

import midstride
from midstride import DeviceFault, RunFailed
from midstride.devices.control import WorldConfig
from midstride.devices.node import WorldNode
from midstride.devices.wrappers import UserDevice
from midstride.reports.diagnosis import diagnose
from midstride.runtime.clocks.in_process import start_in_process
from midstride.runtime.messages import Beat, Notice, Observation, Orders
from midstride.runtime.node import DRIVER, NodeSpec, Plan

from support import toys
from support.toys import MS, Counter, play

LONG = {"world.options.length": 10**6}


class Paying(Counter):
    """Pays 0.25 a step, and `prize` at step 3."""

    def __init__(self, prize):
        super().__init__(length=10**6)
        self.prize = prize

    def read(self, now):
        return super().read(now)._replace(reward=self.prize if self.step == 3 else 0.25)


class Broken(Counter):
    def read(self, now):
        if now > 200 * MS:
            raise DeviceFault("The cable is out.")
        return super().read(now)

    def power(self):
        return "Torque is off."


class Erring(Counter):
    def counts(self):
        return {"timeouts": max(getattr(self, "step", 0), 0), "reboots": 0}


class Halving(Counter):
    def write(self, now, action):
        return action / 2


class Idle(toys.Listener):
    updates = 0


def idle(problem, rng):
    return midstride.Agent(toys.Echo(0.1, 1), Idle())


def own(device, **options):
    return {
        "world": {"kind": f"{__name__}:{device.__name__}", "options": options},
        "agent": {"kind": "support.toys:echo"},
    }


@pytest.mark.parametrize(
    ("changes", "target", "words"),
    [
        ({}, own(Broken), "still halted: The cable is out"),
        ({"world.options.every": 10**6}, None, "took no step: the device gave no readings"),
        ({"agent.options.gain": float("nan")}, None, "learned nothing: the policy's actions are NaN"),
        ({"virtual.link": "30ms", "agent.kind": "sac", "agent.warmup": 50} | LONG, None, "commands expire"),
        ({"agent.kind": f"{__name__}:idle"}, None, "made no update"),
    ],
)
def test_a_run_that_did_not_do_its_job_fails_and_says_why(changes, target, words, tmp_path):
    with pytest.raises(RunFailed, match=words):
        play(changes, target, duration=1, out=tmp_path)
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"


@pytest.mark.parametrize("agent", [{"agent.warmup": 500}, {"agent.warmup": 10, "agent.updates_per_step": 0}])
def test_no_update_is_no_failure_when_none_was_due(agent):
    summary = play({"agent.kind": "sac"} | agent, steps=100).summary
    assert (summary["status"], summary["updates"]) == ("finished", 0)


def test_a_stop_before_the_first_step_is_no_failure():
    summary = play({"world.options.every": 10**6}, watch=lambda session: session.stop()).summary
    assert (summary["status"], summary["steps"]) == ("stopped", 0)


def test_a_failed_run_says_last_whether_torque_is_on(capsys, tmp_path):
    with pytest.raises(RunFailed):
        play({}, own(Broken), duration=1, quiet=False, out=tmp_path)
    assert capsys.readouterr().out.splitlines()[-1] == "Torque is off."
    assert json.loads((tmp_path / "summary.json").read_text())["power"] == "Torque is off."


@pytest.mark.parametrize("prize", [1e20, -1e38])
def test_a_huge_reward_leaves_the_later_ones_exact(prize, tmp_path):
    result = play({}, own(Paying, prize=prize), steps=20, out=tmp_path)
    assert [step.reward for step in toys.observed] == [0.25, 0.25, prize] + [0.25] * 16  # step 4 is cut
    assert result.summary["counts"]["reward"] == 19 * 0.25
    assert midstride.read(tmp_path).steps["reward"].tolist() == [0, 0.25, 0.25, prize] + [0.25] * 17
    with midstride.make_env(own(Paying, prize=prize), clock="virtual") as env:
        env.reset()
        assert [env.step([0])[1] for _ in range(6)] == [0.25, 0.25, prize, 0.25, 0.25, 0.25]


def test_the_devices_counts_add_up_over_resumes_and_restarts(tmp_path):
    assert play(LONG, own(Erring), steps=30, out=tmp_path).summary["device"] == {"reboots": 0, "timeouts": 30}
    assert midstride.resume(tmp_path, steps=20, quiet=True).summary["device"]["timeouts"] == 50
    killed = play(LONG | {"faults": [{"kind": "kill", "node": "world", "at": "1s"}]}, own(Erring), steps=200)
    assert killed.summary["device"]["timeouts"] == killed.summary["steps"] == 200


@pytest.mark.parametrize(("device", "share"), [(Counter, 1), (Halving, 0.5)])
def test_applied_is_what_the_device_got(device, share, tmp_path):
    play(LONG | {"agent.options.gain": 0.5}, own(device), steps=5, out=tmp_path)
    asked_and_clipped = np.array([-0.5, 0, 0.5, 1, 1, 1])
    assert midstride.read(tmp_path).steps["applied"].ravel().tolist() == list(share * asked_and_clipped)


def test_a_learner_that_is_far_behind_stores_its_whole_queue_before_the_last_checkpoint():
    stall = {"kind": "freeze", "node": "learner", "at": "500ms", "duration": "1500ms"}
    result = play(LONG | {"faults": [stall]}, steps=150)
    assert result.weights["seen"] == result.summary["samples"] == 150


def test_transitions_lost_at_the_very_end_are_counted():
    summary = play(LONG | {"faults": [{"kind": "loss", "node": "actor", "at": "975ms"}]}, steps=100).summary
    assert (summary["samples"], summary["counts"]["transitions_lost"]) == (97, 3)


class Robot(Counter):
    """Once `hot_until_ns` is set, it needs tending until then."""

    hardware = True
    hot_until_ns = 0
    needs_tending = False

    def tend(self, now):
        was, self.needs_tending = self.needs_tending, now < self.hot_until_ns
        return "Torque is cut." if was and not self.needs_tending else None


class Bench:
    """A world that re-arms itself after faults, with this in place of the supervisor."""

    def __init__(self):
        self.now_ns, self.device, self.heard = 0, Robot(length=10**6), []
        self.handlers = dict.fromkeys((Observation, Notice, Beat), self.heard.append)
        self.orders = Orders({DRIVER: 0}, True, False, False, 0, 0, 0, [])
        rules = WorldConfig(10 * MS, 50 * MS, lease_ns=100_000 * MS)

        def make_world(context, _):
            self.world = WorldNode(context, UserDevice(self.device), rules, {})
            return self.world

        def make_self(context, _):
            self.context = context
            return self

        nodes = {
            "world": NodeSpec(DRIVER, WorldNode.inputs, WorldNode.outputs, make_world, 0),
            "bench": NodeSpec(DRIVER, ("observations", "reports"), ("orders",), make_self, 0),
        }
        self.worker = start_in_process(Plan(nodes, (0,)), nodes, lambda: self.now_ns, lambda _: None)

    def gauges(self):
        return {}

    def order(self, then_ms=2000, **changes):
        """Says whether the device is running some time after these orders."""
        self.orders = self.orders._replace(**changes)
        self.context.at(0, lambda _: self.context.send(self.orders))
        end_ns = self.now_ns + then_ms * MS
        while (due_ns := self.worker.work()) <= end_ns:
            self.now_ns = max(due_ns, self.now_ns)
        return not self.world.gauges()["halted"]


def test_a_pause_holds_until_that_very_halt_is_armed():
    bench = Bench()
    assert bench.order()
    assert not bench.order(pause=1)
    first = bench.world.gauges()["halt_number"]
    assert not bench.order(pause=2, armed=first)
    assert not bench.order()
    assert bench.order(armed=bench.world.gauges()["halt_number"])


def test_hardware_whose_supervisor_fell_silent_waits_to_be_armed():
    bench = Bench()
    assert not bench.order(then_ms=101_000)
    assert not bench.order()
    assert bench.order(armed=bench.world.gauges()["halt_number"])


@pytest.mark.parametrize(("hot_ms", "waits_ms"), [(3000, 3000), (60_000, 10_000)])
def test_an_ending_run_tends_the_device_for_as_long_as_it_needs_up_to_ten_seconds(hot_ms, waits_ms):
    bench = Bench()
    bench.order()
    bench.device.hot_until_ns, bench.device.needs_tending = bench.now_ns + hot_ms * MS, True
    bench.order(stop=True, then_ms=waits_ms - 20)
    assert not bench.world.gauges()["done"]
    bench.order(then_ms=40)
    assert bench.world.gauges()["done"]
    assert (Notice("Torque is cut.") in bench.heard) == (hot_ms == waits_ms)


@pytest.mark.parametrize(("starved_ms", "words"), [(1900, "starved of CPU time"), (0, "one of its calls is slow")])
def test_a_learner_that_takes_nothing_is_not_said_to_get_nothing(starved_ms, words):
    before = {"halted": None, "world_seconds": 0, "samples": 0, "counts": {}}
    counts = dict.fromkeys(("steps", "scheduled", "on_time", "transitions_sent"), 200)
    counts |= {"world_ns": 2000 * MS, "learner_starved_ns": starved_ms * MS}
    assert words in diagnose(before | {"world_seconds": 2, "counts": counts}, before, [], 0.01)
