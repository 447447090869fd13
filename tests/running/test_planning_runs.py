import numpy as np
import pytest

import midstride
from midstride.config.load import draft
from midstride.running.plan import PlanBuilder
from midstride.running.prepare import set_up
from midstride.runtime.errors import BadInput
from midstride.studies.planning import Costs, charged_ends_s, mean_return

from support import planned

LINE = {"world": {"id": "Line-v0", "safe_action": 1}, "agent": {"kind": "mcts", "model": "support.planned:line"}}
FREE = {"virtual.link": "0s", "virtual.perceive": "0s", "virtual.act": "0s"}
MCTS = {"agent.kind": "mcts"}
BEST = -21  # 6 + 5 + ... + 1


def play(changes, target=LINE, **options):
    planned.steps_taken.clear()
    return midstride.run(target, set=changes, **{"clock": "virtual", "out": False, "quiet": True} | options)


def test_a_count_is_kept_and_charged():
    result = play(FREE | {"agent.budget": 200, "virtual.simulate": "10us"}, episodes=4)
    counts = result.summary["counts"]
    assert result.returns == [BEST] * 4
    assert (counts["simulations"], result.summary["reaction_us"]["max"]) == (200 * counts["searches"], 2000)


@pytest.mark.parametrize(("budget", "reaction_us"), [("3ms", 3000), (5000, 7500), ("adaptive", 7500)])
def test_it_answers_by_the_deadline(budget, reaction_us):
    summary = play(FREE | {"agent.budget": budget, "virtual.simulate": "400us"}, steps=60).summary
    assert reaction_us - 400 <= summary["reaction_us"]["p50"] <= summary["reaction_us"]["max"] <= reaction_us
    assert summary["on_time"] == 1


def test_a_model_too_slow_for_one_simulation_leaves_the_policy_to_act():
    summary = play({"virtual.simulate": "30ms"}, steps=250).summary
    assert summary["counts"]["policy_alone"] > 150
    assert summary["counts"]["simulations"] == 2  # which is how it found out


def test_a_budget_of_nothing_is_the_policy_alone():
    summary = play({"agent.budget": 0}, steps=150).summary
    assert (summary["counts"]["simulations"], summary["on_time"]) == (0, 1)
    assert "nothing to learn" in summary["notices"][0]


@pytest.mark.parametrize(
    ("changes", "waited"),
    [
        ({"world.motor_delay": "30ms"}, 3),
        ({"world.sensor_delay": "10ms", "world.motor_delay": "14ms"}, 2),
        ({"world.motor_delay": "4ms"}, 0),
    ],
)
def test_it_stops_on_the_spot_despite_delay(changes, waited):
    result = play(changes | {"agent.budget": 200}, episodes=2)
    assert result.returns == [BEST - 7 * waited] * 2


def test_a_search_may_last_several_periods_while_every_tick_is_answered():
    result = play({"agent.budget": "20ms", "virtual.simulate": "100us"}, episodes=4)
    actions = [action for _, action in planned.steps_taken]
    assert actions[:8] == [1, 1, 2, 2, 2, 2, 2, 2]
    assert all(len(set(actions[at : at + 3])) == 1 for at in range(2, 29, 3))
    counts = result.summary["counts"]
    assert result.summary["on_time"] == 1
    assert counts["simulations"] / counts["searches"] == pytest.approx(200, rel=0.1)


def test_a_model_in_python_gives_the_same_run_and_says_that_it_is_slow():
    compiled, python = (play({"agent.model": f"support.planned:{name}"}, episodes=5) for name in ("line", "slow_line"))
    assert compiled.returns == python.returns
    assert compiled.summary["counts"]["simulations"] == python.summary["counts"]["simulations"]
    assert (compiled.summary["notices"], "runs in Python" in python.summary["notices"][0]) == ([], True)


@pytest.mark.parametrize(("model", "cause"), [("raises_later", "off the map"), ("nan_later", "NaN")])
def test_a_model_that_fails_in_the_run_gives_the_safe_action(model, cause):
    result = play({"agent.model": f"support.planned:{model}", "agent.budget": 50}, episodes=4)
    assert planned.steps_taken[3:5] == [(3, 2), (4, 1)]
    assert result.summary["counts"]["model_failures"] >= 2
    assert cause in result.summary["notices"][1]
    assert max(x for x, _ in planned.steps_taken[30:]) >= 7  # it recovers


@pytest.mark.parametrize(
    ("target", "changes", "message"),
    [
        ("Pendulum-v1", MCTS, "needs discrete actions"),
        ("Pendulum-v1", MCTS | {"agent.model": "support.planned:line"}, "needs discrete actions"),
        ({"world": {"kind": "grid"}}, MCTS, "needs a model of this world"),
        ("CartPole-v1", MCTS | {"perception.history": 2}, "needs a model of that state"),
        (LINE, {"agent.model": "support.planned:raising"}, "ValueError: off the map .*planned.py"),
        (LINE, {"agent.model": "support.planned:not_a_number"}, "NaN"),
        (LINE, {"agent.model": "support.planned:too_long"}, "must have 1 values, and has 2"),
        (LINE, {"agent.model": "support.planned:two_values"}, "must return"),
        (LINE, {"agent.model": "support.planned:steps_taken"}, "must name a function"),
        *[(LINE, {"agent.budget": it}, "is no budget") for it in (-1, 2.5, True, "inf", "fast", 10**9)],
        (LINE, {"agent.budget": "1h"}, "at most 7.5s"),
        (LINE, {"agent.budget": "5ms", "agent.deadline": "5ms"}, "Remove agent.deadline"),
        (LINE, {"agent.least": 500}, "above agent.most"),
        (LINE, {"agent.n_step": 3}, "Unknown key"),
    ],
)
def test_bad_input_is_refused_before_the_run(target, changes, message):
    with pytest.raises(BadInput, match=message):
        play(changes, target, steps=5)
    assert not planned.steps_taken


def test_it_plans_with_a_copy_of_an_environment_whose_state_is_hidden():
    assert play(MCTS | {"agent.budget": 100}, "Vault-v0", episodes=3).returns == [-5] * 3


@pytest.mark.parametrize("slippery", [True, False])
def test_a_random_environment_is_pointed_out(slippery):
    result = play(MCTS | {"world.options.is_slippery": slippery}, "FrozenLake-v1", episodes=10)
    assert any("random" in notice for notice in result.summary["notices"]) == slippery
    assert slippery or result.returns[-3:] == [1, 1, 1]


@pytest.mark.parametrize("example", ["racecar", "own-model"])
def test_what_the_search_teaches_drives_the_policy_alone(example, tmp_path):
    result = play({}, example, out=tmp_path, episodes=100)
    alone = midstride.eval(tmp_path, set={"agent.budget": 0}, episodes=30, quiet=True)
    assert np.mean(result.returns[-30:]) > -50
    assert alone.mean_return > -60
    assert midstride.resume(tmp_path, episodes=1, quiet=True).summary["updates"] > result.summary["updates"]


def test_a_searching_worker_stays_off_the_worlds_core():
    with set_up(draft(LINE)) as setup:
        builder = PlanBuilder(setup)
        assert builder.worker_configs(builder.plan(0))["actor"].role == "heavy"


def test_a_waiting_world_is_charged_every_cost_and_scored_on_its_last_episodes(tmp_path):
    tables = {"world": {"kind": "racecar"}, "agent": {"kind": "mcts", "budget": 4, "warmup": 21}}
    ((trial,),) = midstride.sweep(tables, seeds=1, steps=200, out=tmp_path, quiet=True).trials.values()
    ends_s = charged_ends_s(trial, Costs(step_s=1, simulation_s=2, update_s=3))[:3]
    assert ends_s.tolist() == [180, 420, 660]
    assert mean_return(ends_s, [1, 2, 4], 400, 500) == 3
    assert mean_return(ends_s, [1, 2, 4], 425, 500) == 4


@pytest.mark.slow
def test_mountain_car_is_solved():
    assert np.mean(play(MCTS, "MountainCar-v0", steps=40_000).returns[-100:]) > -110


@pytest.mark.slow
def test_it_plans_on_the_wall_clock():
    result = play({}, "own-model", clock="wall", episodes=10)
    assert result.mean_return > -80
    assert result.summary["updates"] > 0


@pytest.mark.slow
def test_the_study_runs(tmp_path):
    study = midstride.study("planning", quick=True, out=tmp_path, jobs=2, quiet=True)
    scores = {row.measure: row.estimate.mean for row in study.rows}
    assert scores["RaceCar, budget 64: score"] > scores["RaceCar, budget 1: score"]
    assert scores["RaceCar, moving world, budget 16: score"] > scores["RaceCar, moving world, budget 1024: score"]
    assert (tmp_path / "plot.png").is_file()


def test_the_summary_counts_the_searches_since_the_actors_last_beat():
    summary = play({"agent.budget": 4}, steps=5).summary
    assert summary["steps"] == 5 <= summary["counts"]["searches"] <= 6  # the last reading may be answered too
