"""Pipelined networks in whole runs. Times are on the virtual clock, where a period is 10 ms."""

import subprocess
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import midstride
from midstride import BadInput
from midstride.actors.nets import network
from midstride.actors.perception.normaliser import Statistics
from midstride.actors.pipeline.stages import PipelineActor
from midstride.actors.weights import WeightsSubscriber
from midstride.learners.deep import sac
from midstride.learners.deep.off_policy import ReplayLearner
from midstride.learners.deep.replay import feed
from midstride.runtime.storage.run_folder import read_summary

from support import oracle, toys
from support.processes import MIDSTRIDE, wait_for

VARIANTS = ["sequential", "parallel", "skip"]
MEAN, SCALE = np.array([20, 3, 0.5]), np.array([0.1, 0.5, 2])
JITTER = [
    {"kind": "loss", "node": "perception", "at": "0s", "amount": 0.1},
    {"kind": "loss", "node": "stage-1", "at": "0s", "amount": 0.1},
    *(
        {"kind": "delay", "node": node, "at": f"{start + 70 * turn}ms", "duration": "35ms", "amount": f"{late}ms"}
        for turn in range(40)
        for node, start, late in [("stage-1", 0, 4 + turn % 17), ("stage-2", 20, 13), ("perception", 45, turn % 7 + 1)]
    ),
]


def pipelined(variant, device="Marked", length=40, faults=(), placement="separate", **agent):
    keys = {"pipeline": variant, "layer_time": "10ms", "hidden": [12, 7], "warmup": 10**6} | agent
    world = {"kind": f"support.pipelined:{device}", "options": {"length": length}}
    return {"world": world, "agent": keys, "run": {"placement": placement}, "faults": list(faults)}


@pytest.fixture
def spied(monkeypatch):
    """Each head that the actor drew from, and each step that the learner got. The normaliser stands still."""
    found = SimpleNamespace(heads={}, steps=[], rule=None)
    observe, begin, on_head = ReplayLearner.observe, Statistics.__init__, PipelineActor._on_head

    def observed(self, step):
        if step.number:  # not the dry run
            found.rule = self.rule
            found.steps.append(step)
        observe(self, step)

    def standing(self, size, enabled):
        begin(self, size, False)
        self.normaliser[:2, :3], self.normaliser[2] = (MEAN, SCALE), 100

    def heard(self, head):
        found.heads[head.seen.tobytes()] = head.value
        on_head(self, head)

    monkeypatch.setattr(PipelineActor, "_on_head", heard)
    monkeypatch.setattr(ReplayLearner, "observe", observed)
    monkeypatch.setattr(Statistics, "__init__", standing)
    monkeypatch.setattr(sac, "initialise", lambda layout, rng, head_gain=1: network.initialise(layout, rng))
    return found


def lags(step):
    """In ticks, of what each layer read, before the state in which the action took effect."""
    return tuple((step.state[0] - step.choice.extras[:: len(step.state)]).astype(int).tolist())


@pytest.mark.parametrize(
    ("variant", "hidden", "layer_ms", "placement", "every_ms", "age_ms", "expected"),
    [
        ("sequential", [8, 8], 10, "separate", 30, 30, (3,)),
        ("parallel", [8, 8], 10, "separate", 10, 30, (3,)),
        ("skip", [8, 8], 10, "separate", 10, 10, (3, 2, 1)),
        ("skip", [8, 8], 10, "inline", 10, 10, (3, 2, 1)),
        ("skip", [8, 8], 10, "agent-thread", 10, 10, (3, 2, 1)),
        ("skip", [8, 8, 8, 8], 20, "separate", 20, 20, (10, 8, 6, 4, 2)),
        ("skip", [], 10, "separate", 10, 10, (1,)),
        ("skip", [8, 8], 10, {"stage-2": "late", "stage-3": "late"}, 20, 10, (3, 2, 1)),
        ("parallel", [8, 8], 10, {"stage-1": "actor", "stage-2": "actor", "stage-3": "actor"}, 30, 30, (3,)),
        ("parallel", [8, 8], 4, "separate", 10, 12, (1,)),
        ("sequential", [8, 8], 4, "separate", 20, 12, (1,)),
        ("sequential", [8, 8], 0, "separate", 10, 0, (0,)),
        ("skip", [8, 8], 0, "separate", 10, 0, (0, 0, 0)),
    ],
)
def test_pace_and_age(spied, variant, hidden, layer_ms, placement, every_ms, age_ms, expected):
    target = pipelined(variant, placement=placement, hidden=hidden, layer_time=f"{layer_ms}ms")
    summary = toys.play(target=target, episodes=1).summary
    times = [ms for ms, action in toys.writes() if action != toys.Counter.safe_action]
    assert np.diff(times) == pytest.approx(every_ms, abs=0.01)
    assert summary["reaction_us"]["max"] / 1e3 == pytest.approx(age_ms, abs=0.4)
    assert {lags(step) for step in spied.steps} == {expected}
    assert summary["counts"]["scheduled"] == summary["counts"]["on_time"] == len(times)


def test_a_late_reading_is_waited_for_and_leaves_no_lasting_delay(spied):
    faults = [{"kind": "delay", "node": "perception", "at": "95ms", "duration": "10ms", "amount": "3ms"}]
    toys.play(target=pipelined("skip", faults=faults), episodes=1)
    assert [lags(step) for step in spied.steps] == [(3, 2, 1)] * 37
    late = [round(ms) for ms, _ in toys.writes() if ms % 10 > 1]
    assert late == [113, 123, 133]  # the three actions that the reading of 100 ms went into


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_step_holds_the_action_that_was_in_force_and_all_its_reward(spied, variant):
    toys.play(target=pipelined(variant), episodes=1)
    in_force, action = {}, None
    for what, _, value in toys.calls:
        if what == "read":
            in_force[len(in_force) - 1] = action
        elif what == "write":
            action = value
    for step in spied.steps:
        first, last = int(step.state[0]), int(step.next_state[0])
        assert {in_force[tick] for tick in range(first, last)} == {float(step.choice.action[0])}
        assert (step.reward, step.elapsed_s) == (sum(range(first + 1, last + 1)), pytest.approx((last - first) / 100))
    assert [step.follows for step in spied.steps] == [False] + [True] * (len(spied.steps) - 1)
    assert (spied.steps[-1].terminated, spied.steps[-1].next_state[0]) == (True, 40)


@pytest.mark.parametrize("faults", [(), JITTER], ids=["steady", "jitter"])
@pytest.mark.parametrize(("device", "name"), [("Marked", "actor"), ("MarkedChoices", "values")], ids=["sac", "dqn"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_learner_recomputes_what_the_stages_gave(spied, variant, device, name, faults):
    toys.play(target=pipelined(variant, device, faults=faults), episodes=6)
    steps, memory, trained = spied.steps, spied.rule.memory, getattr(spied.rule, name)
    assert len(steps) > 40
    assert (len(Counter(map(lags, steps))) > 1) == bool(faults)
    batch, activations = memory.new_batch(len(steps)), network.new_activations(trained.layout, len(steps))
    batch.spans[:, 0], batch.spans[:, 1] = np.arange(len(steps)), 1
    memory.gather(batch)
    for seen, choices in [
        (batch.seen, [step.choice for step in steps]),
        (batch.next_seen, [step.next_choice or step.choice for step in steps]),
    ]:
        live = np.array([spied.heads[choice.extras.tobytes()] for choice in choices])
        assert live.std(0).min() > 1e-3
        feed(seen, trained.layout, activations)
        network.forward(trained.layout, trained.parameters, activations)
        np.testing.assert_allclose(network.outputs(trained.layout, activations), live, atol=1e-6)
        read = (np.array([choice.extras for choice in choices]).reshape(len(steps), -1, 3) - MEAN) * SCALE
        first, *skips = read.swapaxes(0, 1)
        np.testing.assert_allclose(oracle.network(trained.layout, trained.parameters, first, skips), live, atol=1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_nothing_crosses_the_end_of_an_episode(spied, variant):
    """Episodes are hardly longer than the pipeline, so it is full at each ending."""
    toys.play(target=pipelined(variant, length=7, faults=JITTER), episodes=40)
    assert len({step.state[1] for step in spied.steps}) > 20
    for step in spied.steps:
        choices = [step.choice, step.next_choice or step.choice]
        episodes = {step.next_state[1], *np.concatenate([choice.extras[1::3] for choice in choices])}
        assert episodes == {step.state[1]}
    reads = 0
    for what, _, action in toys.calls:  # no action comes before this episode's first reading has passed every layer
        reads = 0 if what == "reset" else reads + (what == "read")
        assert what != "write" or action == toys.Counter.safe_action or reads > 3


def test_recent_actions_join_the_state_that_each_layer_reads(spied):
    toys.play({"perception.actions": 2}, pipelined("skip"), episodes=1)
    actions = [step.choice.action[0] for step in spied.steps]
    for at, step in list(enumerate(spied.steps))[3:]:
        assert step.choice.extras[-2:].tolist() == [actions[at - 2], actions[at - 3]]


def test_each_stage_is_a_worker_and_gets_only_its_own_weights(monkeypatch):
    got, take = {}, WeightsSubscriber.on_publication

    def spy(self, publication):
        got[self] = {name: array.size for name, array in publication.weights.items()}
        take(self, publication)

    monkeypatch.setattr(WeightsSubscriber, "on_publication", spy)
    summary = toys.play(target=pipelined("parallel", "MarkedChoices", hidden=[16, 32]), episodes=1).summary
    assert set(summary["workers"]) == {"world", "perception", "actor", "learner", "stage-1", "stage-2", "stage-3"}
    assert sorted(got.values(), key=lambda sizes: sizes.get("layer", 0)) == [
        {"epsilon": 1},
        {"layer": 4 * 16, "normaliser": 9},
        {"layer": 112},  # 33 * 3, in whole cache lines
        {"layer": 17 * 32},
    ]


def test_sequential_waits_for_real_computation_too():
    """A pass of 2048 x 1900 weights is modelled at about 150 µs, which is longer than this period."""
    changes = {"world.period": "50us", "world.expiry": "5ms", "agent.layer_time": "0s", "agent.batch": 1}
    every_ms = {}
    for variant in ("sequential", "parallel"):
        summary = toys.play(changes, pipelined(variant, length=400, hidden=[2048, 1900]), episodes=1).summary
        every_ms[variant] = np.diff([ms for ms, _ in toys.writes()][5:-1]).mean()
        assert summary["counts"].get("safe_stops") is None
    assert every_ms["parallel"] == pytest.approx(0.15, abs=0.01)
    assert every_ms["sequential"] == pytest.approx(0.15 + 4 * 0.03 + 0.01, abs=0.015)  # and four links


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("stage", ["stage-1", "stage-2", "stage-3"])
def test_a_dead_stage_stops_the_device_and_is_replaced(spied, variant, stage):
    faults = [{"kind": "kill", "node": stage, "at": "505ms"}]
    summary = toys.play(target=pipelined(variant, length=300, faults=faults), episodes=1).summary
    assert {name: worker["restarts"] for name, worker in summary["workers"].items() if worker["restarts"]} == {stage: 1}
    after = [(ms, action) for ms, action in toys.writes() if ms > 505]
    stop = next(at for at, (_, action) in enumerate(after) if action == toys.Counter.safe_action)
    assert after[stop][0] <= 505 + 100
    assert 1500 < after[stop + 1][0] < 1700
    assert max(step.elapsed_s for step in spied.steps) < 0.031
    assert sum(not step.follows for step in spied.steps) == 2


@pytest.mark.parametrize("device", ["Marked", "MarkedChoices"])
def test_spoilt_activations_never_act(spied, device):
    faults = [{"kind": "nan", "node": "stage-1", "at": "100ms", "duration": "200ms"}]
    summary = toys.play(target=pipelined("skip", device, faults=faults), episodes=1).summary
    assert summary["counts"]["activations_not_finite"] >= 19
    assert len([ms for ms, _ in toys.writes() if 135 < ms < 300]) == 1  # the safe action
    assert np.isfinite(spied.rule.memory.buffer.table[:50]).all()


def test_it_learns_then_resumes_and_evaluates(tmp_path):
    changes = {"agent.pipeline": "skip", "agent.layer_time": "50ms", "agent.updates_per_step": 4}
    options = {"clock": "virtual", "quiet": True}
    first = midstride.run("Pendulum-v1", episodes=5, out=tmp_path, set=changes | {"perception.actions": 2}, **options)
    resumed = midstride.resume(tmp_path, episodes=11, **options)
    assert resumed.summary["samples"] == 16 * 197
    assert first.returns[0] < -900
    evaluated = midstride.eval(tmp_path, episodes=5, **options)
    assert evaluated.mean_return > -400
    assert "learner" not in evaluated.summary["workers"]
    assert evaluated.summary["reaction_us"]["p50"] == pytest.approx(50_000, rel=0.02)


def test_greedy_episodes_teach_nothing(spied):
    result = toys.play({"run.evaluate_every": 1}, pipelined("skip"), episodes=2)
    assert len(result.evaluations) == 2
    assert {step.state[1] for step in spied.steps} == {1, 3}


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"agent.layer_time": "inf"}, "layer_time"),
        ({"agent.layer_time": 10}, "not a duration"),
        ({"agent.layer_time": "10s"}, "would never act"),
        ({"agent.layer_time": "1ns", "run.clock": "wall"}, "can only slow a layer down"),
        ({"agent.layer_time": "0s", "agent.hidden": [1900, 1900], "world.period": "20us", "world.expiry": "30us",
          "run.clock": "wall"}, "Raise world.expiry"),
        ({"world.expiry": "90ms"}, "must be longer than 100ms"),
        ({"run.placement": {"stage-4": "a"}}, "has 3 stages"),
        ({"run.placement": {"stage-0": "a"}}, "no node 'stage-0'"),
        ({"run.placement": {"stage-1": "a", "stage-3": "a"}}, "neighbouring stages"),
        ({"run.placement": {"stage-1": "a"}, "agent.pipeline": "instant"}, "not pipelined"),
        ({"faults": [{"kind": "kill", "node": "stage-7", "at": "1s"}]}, "no node stage-7"),
        ({"agent.learn_first": True, "run.placement": "agent-thread"}, "does not apply"),
        ({"agent.kind": "temporl"}, "pipeline"),
    ],
)  # fmt: skip
def test_what_cannot_work_is_refused(changes, complaint):
    base = {"agent.pipeline": "skip", "agent.layer_time": "50ms", "run.clock": "virtual"}
    with pytest.raises(BadInput, match=complaint):
        midstride.run("Pendulum-v1", episodes=1, out=False, quiet=True, set=base | changes)


def test_real_stages_are_processes_and_a_killed_one_comes_back(tmp_path):
    (tmp_path / "live.toml").write_text(
        '[world]\nid = "Pendulum-v1"\nperiod = "20ms"\n'
        '[agent]\npipeline = "skip"\nlayer_time = "20ms"\nupdates_per_step = 1\n'
        '[[faults]]\nkind = "kill"\nnode = "stage-2"\nat = "1s"\n'
    )
    command = [*MIDSTRIDE, "run", tmp_path / "live.toml", "--out", tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        try:
            wait_for(lambda: read_summary(tmp_path / "out").get("samples", 0) >= 150 or run.poll() is not None)
        finally:
            run.terminate()
            errors = run.communicate(timeout=90)[1]
    assert run.returncode == 0, errors
    summary = read_summary(tmp_path / "out")
    assert len({worker["pid"] for worker in summary["workers"].values()}) == 7
    assert summary["workers"]["stage-2"]["restarts"] >= 1
    assert summary["reaction_us"]["p50"] >= 19_500
