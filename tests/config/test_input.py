"""Bad input gets a short message with its cause and fix, and loses nothing."""

import json
import subprocess
import sys
import tomllib

import pytest

import midstride
from midstride import BadInput, RunFailed

from support import toys
from support.processes import run_midstride
from support.toys import play, tables


@pytest.mark.parametrize(
    ("target", "changes", "words"),
    [
        ("Pendulm-v1", {}, "Did you mean 'Pendulum-v1'"),
        ("no_such_module:Thing-v0", {}, "no_such_module"),
        ("missing.toml", {}, "Cannot read missing.toml"),
        ("Pendulum-v1", {"world.period": "fast"}, "world.period: 'fast' is not a duration"),
        ("Pendulum-v1", {"world.period": 10}, "number and a unit"),
        ("Pendulum-v1", {"world.period": "0s"}, "longer than 0s"),
        ("Pendulum-v1", {"world.period": "1ns"}, "from 20us to 1h"),
        ("Pendulum-v1", {"agent.stepsize": 0.1}, "Unknown key agent.stepsize. Did you mean 'step_size'"),
        ("Pendulum-v1", {"agnet.kind": "sac"}, "Did you mean 'agent'"),
        ("Pendulum-v1", {"kind": "sac"}, "needs its table"),
        ("Pendulum-v1", {"agent.kind": "ppo"}, "there is no 'ppo'"),
        ("Pendulum-v1", {"agent.kind": "dqn"}, "sac"),
        ("CartPole-v1", {"agent.kind": "sac"}, "dqn"),
        ("Pendulum-v1", {"run.placement": "together"}, "separate, agent-thread, inline"),
        ("Pendulum-v1", {"run.placement": {"actor": "../x"}}, "cannot name a worker"),
        ("Pendulum-v1", {"world.expiry": "50ms"}, "longer than the period"),
        ("Pendulum-v1", {"world.safe_action": 3}, "not in the action space"),
        ("Pendulum-v1", {"world.safe_action": [0, 0]}, "shape"),
        ("CartPole-v1", {"world.safe_action": 0.5}, "not in the action space"),
        ("Pendulum-v1", {"world.options.gravity": 3}, "gravity"),
        ("Pendulum-v1", {"perception.history": 10**6}, "perception.history"),
        ("Pendulum-v1", {"perception.function": "support.toys:nothing"}, "defines no 'nothing'"),
        ("Pendulum-v1", {"perception.function": "math:sqrt"}, "Perception failed: TypeError"),
        ("Pendulum-v1", {"agent.kind": "nowhere.py:make"}, "There is no file"),
        ("Pendulum-v1", {"agent.kind": "builtins:slice"}, "Return midstride.Agent"),
        ("CartPole-v1", {"agent.kind": "support.toys:echo"}, "not an action of Discrete"),
        ({"world": {"kind": "support.toys:Listener"}}, {}, "not a Device: it lacks observation_space"),
        ({"world": {}}, {}, "world.id is required"),
        ({"format": 3}, {}, "Upgrade midstride"),
    ],
)
def test_bad_input_names_its_cause_before_anything_is_made(target, changes, words, tmp_path):
    with pytest.raises(BadInput) as raised:
        play(changes, target, steps=5, out=tmp_path / "run")
    assert words in str(raised.value)
    assert len(str(raised.value)) < 600
    assert not (tmp_path / "run").exists()


def test_the_stored_experiment_runs_the_same_again(tmp_path):
    first = play({"agent.updates_per_step": 1}, "Pendulum-v1", steps=150, seed=3, out=tmp_path)
    stored = tomllib.loads((tmp_path / "experiment.toml").read_text())
    assert (stored["world"]["period"], stored["world"]["expiry"], stored["agent"]["horizon"]) == ("50ms", "250ms", "5s")
    assert play(None, tmp_path / "experiment.toml").summary["weights_sha256"] == first.summary["weights_sha256"]


def test_a_folder_that_holds_a_run_is_left_alone(tmp_path):
    play(episodes=1, out=tmp_path)
    assert (tmp_path / "episodes.csv").read_text() == "episode,world_seconds,steps,decisions,return\n1,0.05,5,5,15.0\n"
    before = (tmp_path / "summary.json").read_bytes()
    with pytest.raises(BadInput, match="holds another run"):
        play(episodes=2, out=tmp_path)
    assert (tmp_path / "summary.json").read_bytes() == before


@pytest.mark.parametrize("command", [midstride.eval, midstride.resume])
def test_stored_weights_are_not_read_in_another_way(command, tmp_path):
    play(None, "CartPole-v1", steps=5, out=tmp_path)
    with pytest.raises(BadInput, match="layer_norm differs"):
        command(tmp_path, steps=5, set={"agent.layer_norm": False})


def test_an_exception_in_the_users_device_halts_it_and_saves(tmp_path):
    with pytest.raises(RunFailed, match=r"ZeroDivisionError: the toy broke \(.*toys.py, line \d+, in read\)"):
        play(None, tables(length=99, raises_at=8), steps=50, out=tmp_path)
    assert toys.calls[-1][0] == "halt"
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["status"], summary["samples"]) == ("failed", 7)
    assert midstride.resume(tmp_path, steps=3, quiet=True).weights["seen"][0] == 10


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    script = tmp_path / "mine.py"
    script.write_text(
        "import midstride\ndef see(o): return o\nmidstride.run('Pendulum-v1', set={'perception.function': see})"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=tmp_path)
    assert 'if __name__ == "__main__"' in done.stderr


def test_the_command_line_runs_evaluates_and_refuses(tmp_path):
    run = ["run", "CartPole-v1", "--clock", "virtual", "--episodes", "3", "--out", "out", "--set", "agent.epsilon=0.5"]
    done = run_midstride(*run, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "3 episodes" in done.stdout + done.stderr
    assert "\x1b" not in done.stdout + done.stderr
    evaluation = json.loads(run_midstride("eval", "out", "--episodes", "2", "--json", cwd=tmp_path).stdout)
    assert evaluation["mean_return"] == sum(evaluation["returns"]) / 2 > 0
    again = run_midstride(*run, cwd=tmp_path)
    assert (again.returncode, again.stderr.count("\n")) == (2, 1)
