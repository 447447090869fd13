"""What people type and save means the same as the clean form, or gets a message that names the cause."""

import json
import subprocess
import sys

import gymnasium
import pytest
from typer.testing import CliRunner

import midstride
from midstride import BadInput
from midstride.cli import app
from midstride.config.load import draft
from midstride.running.prepare import check_world
from midstride.terminal.arguments import parse_assignments, parse_count, parse_lists

from support import toys
from support.processes import run_midstride
from support.toys import play

PLAIN = """\
[world]
kind = "gym"
id = "Pendulum-v1"
period = "10ms"
time_limit = "2s"

[agent]
kind = "support.toys:echo"

[run]
placement = { perception = "actor" }
"""
EYES = "def first(observation):\n    return observation[:1]\n"


def resolved(path, text):
    path.write_bytes(text.encode())
    return play(None, path, steps=1).experiment


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("[world]", "\ufeff[world]"),
        (" = ", "\t=\t"),
        ('"', "'"),
        ("[world]", "[World]  # °C, µs"),
        ("period", "PERIOD"),
        ("time_limit", "Time-Limit"),
        ("{ perception", "{ Perception"),
        ('"gym"', '"Gym "'),
        ('kind = "gym"\n', ""),
        ("support.toys:echo", " support.toys : echo"),
        *(("Pendulum-v1", typed) for typed in ("pendulum-v1", "PENDULUM_V1", "Pendulum", " Pendulum-v1 ")),
        *(("10ms", typed) for typed in ("100 Hz", "10\u00a0ms", "10 Milliseconds", "0.01S")),
    ],
)
def test_a_file_as_people_save_it(clean, typed, tmp_path):
    (folder := tmp_path / "my [robot] fïles").mkdir()
    assert clean in PLAIN
    assert resolved(folder / "as saved.TOML", PLAIN.replace(clean, typed)) == resolved(folder / "plain.toml", PLAIN)


@pytest.mark.parametrize(
    ("clean", "typed", "words"),
    [
        ('"10ms"', "10ms", "The line is 'period = 10ms'. Text needs quotes"),
        ('"10ms"', "“10ms”", "Use straight quotes"),
        ("period = ", "period =\u00a0", r"period =\xa0" + '"10ms"\'. Retype its spaces'),
        ("period = ", "period: ", "Write key = value"),
        ('period = "10ms"', "reveal = True", "in lower case"),
        ('period = "10ms"', "safe_action = 0,5", "as in 0.5"),
        ("support.toys:echo", r"my\agent.py:make", "Write paths with /"),
        ("[run]", "[world]", "each table and key once"),
        ("time_limit", "Period", "given twice"),
        ("[world]\n", "", "kind needs its table. Put it below [world] or [agent]"),
        ("[world]\n", "seed = 1\n[world]\n", "seed needs its table. Put it below [run]"),
        ("[run]", "steps = 5\n[run]", "agent.steps. It belongs in [run]"),
        ("[run]", "gamma = 0.99\n[run]", "Use 'horizon', a duration"),
        ('"support.toys:echo"', '"sac"\nlearning_rate = 0.1', "Use 'step_size'"),
        ('"support.toys:echo"', '"sac"\nhidden = "64,64"', "give a list"),
        ("[run]", "[run]\nhosts.learner.label = 1", "run.hosts.learner.label. Did you mean 'labels'"),
        ("Pendulum-v1", "Pendulm-v1", "Did you mean 'Pendulum-v1'"),
        ("Pendulum-v1", "mine.py:Mine-v0", "There is no file"),
        ('"gym"\nid = "Pendulum-v1"', '"gymnasium.envs.classic_control:PendulumEnv"', 'give id = "file.py:Id"'),
        ("[world]", "Format = 3\n[world]", "has format 3"),
    ],
)
def test_a_mistake_in_a_file_is_named(clean, typed, words, tmp_path):
    with pytest.raises(BadInput) as raised:
        resolved(tmp_path / "mine.toml", PLAIN.replace(clean, typed))
    assert words in str(raised.value)


def test_letter_case_in_a_robots_inner_tables(tmp_path):
    path = midstride.init("Dynamixel", tmp_path, emulator=True)[0]
    clean = check_world(draft(path))
    path.write_text(path.read_text().replace("speed =", "Speed =").replace("{ id =", "{ ID ="))
    assert check_world(draft(path)) == clean
    assert (clean.limits.speed, clean.joints["tilt"].id) == (1, 2)


@pytest.mark.parametrize("kind", ["arduino", "feetech"])
def test_a_key_added_at_the_end_of_a_robots_file_is_sent_up(kind, tmp_path):
    path = midstride.init(kind, tmp_path, emulator=True)[0]
    path.write_text(path.read_text() + 'period = "40ms"\n')
    with pytest.raises(BadInput, match=r"period is in the wrong table. Move it up, to just below \[world\]"):
        check_world(draft(path))


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("cartpole-v1", "CartPole-v1"),
        ("CartPole", "CartPole-v1"),
        ("cartpole", "cartpole"),
        ("Cliff_Walking", "cliff-walking"),
        ("cartpole-v0", "CartPole-v0"),
    ],
)
def test_a_target_in_any_letter_case(typed, name):
    assert draft(typed).name == name


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("robot", "Did you mean 'robot.toml'"),
        ("examples/critterbot", "Did you mean 'critterbot'"),
        ("Pendulum-v0", "Did you mean 'Pendulum-v1'"),
        ("task.py", "Name a .toml file"),
        ("~nobody-at-all/x", "no experiment file"),
        ("x" * 5000, "The bundled examples are"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistaken_target_is_named(typed, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    midstride.init("feetech")
    with pytest.raises(BadInput, match=words):
        draft(typed)


def test_values_on_the_command_line():
    texts = ["3", "10ms", "[64, 64]", "True", " FALSE", '"7"', "x=y", ".5", "-.5e1", "a.py:b"]
    values = [3, "10ms", [64, 64], True, False, "7", "x=y", 0.5, -5, "a.py:b"]
    assert [parse_assignments([f"a.b={text}"])["a.b"] for text in texts] == values
    assert parse_assignments(["World.Options.maxSpeed = 1"]) == {"world.options.maxSpeed": 1}
    assert parse_lists(["Agent.Kind=sarsa, dqn,", "agent.kind=sac"]) == {"agent.kind": ["sarsa", "dqn", "sac"]}
    assert [parse_count(text) for text in ("10000", "10_000", "1e4")] == [10_000] * 3


@pytest.mark.parametrize("text", ["10,000", "1.5", "10k", "inf"])
def test_what_is_not_a_count(text):
    with pytest.raises(BadInput, match="whole number"):
        parse_count(text)


def test_a_length_in_capitals_replaces_the_files_and_adds_to_a_resumed_run(tmp_path):
    first = play({"Run.Steps": 12}, toys.tables() | {"run": {"episodes": 1}}, out=tmp_path)
    assert first.summary["steps"] == 12
    assert midstride.resume(tmp_path, set={"RUN.steps": 3}, quiet=True).summary["steps"] == 15


def test_changes_from_python_may_be_whole_tables():
    tables = draft("cliff-walking", {"Agent": {"Epsilon": 0.2}, "run": {"steps": 5}, "run.seed": None}).tables
    assert (tables["agent"]["kind"], tables["agent"]["epsilon"], tables["run"]) == ("sarsa", 0.2, {"steps": 5})


def test_an_object_that_is_no_environment_is_refused():
    with pytest.raises(BadInput, match=r"is no gymnasium\.Env"):
        draft(gymnasium.spaces.Discrete(2))


def test_code_named_by_set_is_found_beside_the_file_or_else_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = midstride.init("pendulum", "away")[0]
    changes = {"perception.function": "eyes.py:first", "agent.kind": "support.toys:echo"}
    for folder in (tmp_path, tmp_path / "away"):
        (folder / "eyes.py").write_bytes(("\ufeff" + EYES.replace("\n", "\r\n")).encode())
        assert play(changes, file, steps=1).experiment.perception.function == f"{folder}/eyes.py:first"


def test_an_environment_registered_in_a_file_is_found_from_any_folder(tmp_path):
    (home := tmp_path / "my wörk").mkdir()
    (home / "mine.py").write_text(
        "import gymnasium\nfrom gymnasium.envs.classic_control import PendulumEnv\n"
        "gymnasium.register('Mine-v0', PendulumEnv, max_episode_steps=7)\n"
    )
    trained = run_midstride("run", "mine.py:Mine-v0", "--clock", "virtual", "--steps", 9, "--out", "run", cwd=home)
    assert trained.returncode == 0, trained.stderr
    evaluated = run_midstride("eval", home / "run", "--episodes", 1, "--json", cwd=tmp_path)
    assert json.loads(evaluated.stdout)["steps"] == 7


def test_a_module_in_the_working_folder_is_found(tmp_path):
    (tmp_path / "eyes.py").write_text(EYES)
    command = [sys.executable, "-P", "-m", "midstride", "run", "mountain-car", "--clock", "virtual", "--steps", "1e1"]
    done = subprocess.run([*command, "--set", "perception.function=eyes:first"], cwd=tmp_path, capture_output=True)
    assert b" 10 steps" in done.stdout, done.stderr


def test_help_is_whole_and_the_version_is_shown():
    listing = CliRunner().invoke(app, ["-h"]).output.partition("Commands:")[2]
    assert "drill" in listing and "..." not in listing
    assert CliRunner().invoke(app, ["--version"]).output.startswith("midstride 0.")
