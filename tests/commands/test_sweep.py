import json

import pytest

import midstride
from midstride.runtime.errors import BadInput
from midstride.terminal.arguments import parse_lists

from support.processes import run_midstride

GRID = {"world": {"kind": "grid", "map": ["XS..G"]}, "agent": {"kind": "sarsa"}, "run": {"episodes": 10}}
HERE = {"jobs": 1, "quiet": True}


def returns(sweep):
    return {name: [trial.returns for trial in trials] for name, trials in sweep.trials.items()}


def test_lists_on_the_command_line():
    given = ["a.b=1,2.5", "a.c=10ms, 1s", "a.d=[8,8],[4]"]
    assert parse_lists(given) == {"a.b": [1, 2.5], "a.c": ["10ms", "1s"], "a.d": [[8, 8], [4]]}


def test_every_combination_is_an_ordinary_run(tmp_path):
    vary = {"agent.kind": ["sarsa", "q-learning"], "agent.epsilon": [0.1, 0.9]}
    sweep = midstride.sweep(GRID, vary=vary, seeds=[4, 2], out=tmp_path, **HERE)
    changes = {"agent.kind": "q-learning", "agent.epsilon": 0.9}
    alone = midstride.run(GRID, set=changes, seed=4, clock="virtual", out=False, quiet=True)
    assert [len(trials) for trials in sweep.trials.values()] == [2] * 4
    assert list(sweep.trials["agent.kind=q-learning agent.epsilon=0.9"][1].episodes) == list(alone.episodes)


def test_an_interrupted_sweep_runs_only_what_is_missing(tmp_path):
    whole = midstride.sweep(GRID, out=tmp_path, **HERE)
    kept, cut, lost = (trial.folder / "summary.json" for trial in whole.trials["default"])
    cut.write_text(cut.read_text().replace("finished", "running"))
    lost.unlink()
    written_ns = kept.stat().st_mtime_ns
    again = midstride.sweep(GRID, out=tmp_path, **HERE)
    assert (again.kept, kept.stat().st_mtime_ns, returns(again)) == (1, written_ns, returns(whole))


def test_results_do_not_outlive_a_change_to_the_experiment_or_its_code(tmp_path):
    code = tmp_path / "eyes.py"
    code.write_text("def see(cell):\n    return [cell]\n")
    target = GRID | {"perception": {"function": f"{code}:see"}}
    options = {"seeds": 1, "out": tmp_path / "sweep", **HERE}
    assert [midstride.sweep(target, **options).kept for _ in range(2)] == [0, 1]
    assert midstride.sweep(target, set={"agent.epsilon": 0.5}, **options).kept == 0
    code.write_text("def see(cell):\n    return [cell + 0]\n")
    assert midstride.sweep(target, **options).kept == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"vary": {"agent.epsilon": [0.1, 7]}}, "epsilon"),
        ({"vary": {"agent.epsilon": []}}, "list of values"),
        ({"vary": {"agent.epsilon": [0.1, 0.1]}}, "twice"),
        ({"vary": {"run.seed": [1]}}, "--seeds"),
        ({"vary": {"agent.boredom": range(2000)}}, "1,000 settings"),
        ({"seeds": 0}, "one seed"),
        ({"seeds": 10**12}, "100,000 runs"),
        ({"duration": "inf"}, "need a length"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(options, words, tmp_path):
    with pytest.raises(BadInput, match=words):
        midstride.sweep(GRID, out=tmp_path / "sweep", **options, **HERE)
    assert not (tmp_path / "sweep").exists()


def test_ray_tasks_match_runs_in_one_process_and_a_failure_spares_the_rest(tmp_path):
    (tmp_path / "worlds.py").write_text(
        "from midstride.devices.sim.grid import Grid\n"
        "class Brittle(Grid):\n"
        "    def __init__(self, breaks):\n"
        "        super().__init__(['XS..G'])\n"
        "        self.breaks = breaks\n"
        "    def write(self, now, action):\n"
        "        assert not self.breaks, 'snapped'\n"
        "        super().write(now, action)\n"
    )
    target = tmp_path / "brittle.toml"
    target.write_text('[world]\nkind = "worlds.py:Brittle"\n[agent]\nkind = "sarsa"\n')
    options = ["--vary", "world.options.breaks=false,true", "--episodes", "10", "--seeds", "2", "--jobs", "2", "--json"]
    done = run_midstride("sweep", target, *options, cwd=tmp_path)
    printed = json.loads(done.stdout)
    assert done.returncode == 1 and ["snapped" in cause for cause in printed["failures"].values()] == [True] * 2
    here = midstride.sweep(GRID, seeds=2, out=tmp_path / "here", **HERE).as_json()
    assert printed["settings"][0]["reward_per_s"] == here["settings"][0]["reward_per_s"]
