"""Runs the commands and snippets of the README, the manual and the examples."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import midstride
from midstride.cli import app
from midstride.config import agents, worlds
from midstride.config.experiment import PerceptionSettings, RunSettings
from midstride.config.load import draft, examples
from midstride.terminal.arguments import parse_assignments

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
LENGTHS = ("--for", "--steps", "--episodes")
TIMINGS = ("timer jitter", "highest rate", "bad replies")
"""What `doctor` rightly complains of on a busy machine."""


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [text for marked, text in found if marked == language]


def commands(text):
    return [words for line in text.splitlines() if (words := shlex.split(line, comments=True))]


def shortened(words, seconds):
    """The same command, with only its length changed."""
    if words[1] != "run":
        return words
    kept = [word for before, word in zip(["", *words], words, strict=False) if not {before, word} & set(LENGTHS)]
    return [*kept, "--for", f"{seconds}s"]


def check_outcome(words, status, output, folder, seconds):
    """`folder` is where the command ran."""
    if words[1] == "doctor":
        problems = re.findall(r"^PROBLEM (.*?)  ", output, re.MULTILINE)
        assert set(problems) <= set(TIMINGS) and status == bool(problems) and "timer jitter" in output, output
        return
    assert status == 0, output
    if words[1] == "run":
        results = folder / re.search(r"report.html are in (.*)", output)[1]
        summary = json.loads((results / "summary.json").read_text())
        assert summary["status"] == "finished" and summary["world_seconds"] >= seconds and summary["steps"] > 0
        assert "Is it learning" in (results / "report.html").read_text(encoding="utf-8")


def test_the_readmes_commands_work_from_an_installed_copy(tmp_path):
    """`make test` is what runs this. The dependencies, which `make run` and `pip` would fetch, are already here."""
    listed = [words for text in blocks(ROOT / "README.md", "sh") for words in commands(text)]
    (install,), site = [words for words in listed if words[0] == "pip"], tmp_path / "site"
    local = ["--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", *install, *local], cwd=ROOT, check=True, capture_output=True)
    recipe = subprocess.check_output(["make", "--dry-run", "--silent", "run"], cwd=ROOT, text=True)
    (work := tmp_path / "my wörk").mkdir()
    for words in listed:
        if words in (install, ["make", "test"]):
            continue
        words = commands(recipe)[-1] if words == ["make", "run"] else words
        assert Path(words[0]).name == "midstride"
        seconds = 5 if "virtual" in words else 1
        done = subprocess.run(
            [site / "bin/midstride", *shortened(words, seconds)[1:]],
            cwd=work,
            env=os.environ | {"PYTHONPATH": str(site)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        check_outcome(words, done.returncode, done.stdout + done.stderr, work, seconds)
    assert len(list(work.glob("runs/*"))) == 3


@pytest.mark.parametrize("name", examples())
def test_an_examples_commands_work(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = re.findall(r"^# +(midstride .*)", (ROOT / "examples" / f"{name}.toml").read_text(encoding="utf-8"), re.M)
    assert any(line.startswith(f"midstride run {name}") for line in lines)
    for words in commands("\n".join(lines)):
        done = CliRunner().invoke(app, shortened(words, 1)[1:], catch_exceptions=False)
        check_outcome(words, done.exit_code, done.output, tmp_path, 1)


@pytest.mark.parametrize("name", examples())
def test_a_copy_of_an_example_runs_without_the_checkout(name, tmp_path):
    copy = midstride.init(name, tmp_path)[0]
    result = midstride.run(copy, clock="virtual", steps=150, out=False, quiet=True)
    assert result.summary["updates"] > 0
    assert str(ROOT) not in result.experiment.toml()
    assert f"`{name}`" in (DOCS / "reference/commands.md").read_text(encoding="utf-8")


def run_commands(page, folder, seconds=None):
    """Runs a page's `midstride` commands in order: shortened to `seconds`, or else as they are written."""
    for words in commands("".join(blocks(page, "sh"))):
        if words[0] == "midstride":
            arguments = shortened(words, seconds) if seconds else words
            done = CliRunner().invoke(app, arguments[1:], catch_exceptions=False)
            check_outcome(words, done.exit_code, done.output, folder, seconds or 0)


def run_snippets(page):
    for text in blocks(page, "python"):
        exec(compile(text, str(page), "exec"), {})


def test_the_tutorial_works_and_so_do_the_snippets_that_use_its_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_commands(DOCS / "tutorial.md", tmp_path, seconds=1)
    (reward,) = blocks(DOCS / "tutorial.md", "python")
    assert reward in (tmp_path / "task.py").read_text(encoding="utf-8")
    midstride.export("runs/first")
    for page in ("guides/trained-agents.md", "guides/gymnasium.md", "reference/run-folder.md", "reference/commands.md"):
        run_snippets(DOCS / page)


def test_the_guides_own_device_and_agent_learn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = DOCS / "guides/own-code.md"
    for text in blocks(page, "python") + blocks(page, "toml"):
        name = text.splitlines()[0].removeprefix("# ")
        (tmp_path / name).write_text(text, encoding="utf-8")
    run_commands(page, tmp_path)
    folders = list(tmp_path.glob("runs/*"))
    assert len(folders) == 2
    for folder in folders:
        # A pump that stays on or off earns about -2. The best policy earns about -0.1.
        assert midstride.eval(folder, quiet=True).mean_return > -0.6


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_commands_and_snippets_are_valid(page):
    for words in commands("".join(blocks(page, "sh"))):
        if words[0] == "midstride":
            given = get_command(app).commands[words[1]].make_context(words[1], words[2:]).params
            if "target" in given and not given["target"].endswith(".toml"):
                draft(given["target"], parse_assignments(given["assignments"]))
    for text in blocks(page, "toml"):
        draft(tomllib.loads(text))
    for text in blocks(page, "python"):
        compile(text, str(page), "exec")


def section(page, title):
    text = (DOCS / "reference" / f"{page}.md").read_text(encoding="utf-8")
    return text.split(f"\n## {title}\n")[1].split("\n## ")[0]


@pytest.mark.parametrize(
    ("page", "title", "settings"),
    [
        ("agents", "SAC", agents.KINDS["sac"]),
        ("agents", "DQN", agents.KINDS["dqn"]),
        ("agents", "Planning", agents.KINDS["mcts"]),
        ("agents", "Actor-critic", agents.KINDS["actor-critic"]),
        ("agents", "Action values", agents.KINDS["sarsa"]),
        ("experiment", "`[perception]`", PerceptionSettings),
        ("experiment", "`[run]`", RunSettings),
        ("worlds", "Critterbot", worlds.KINDS["critterbot"]),
        ("worlds", "Grids", worlds.KINDS["grid"]),
    ],
)
def test_a_default_that_the_docs_give_as_a_number_is_the_real_one(page, title, settings):
    text = section(page, title).replace("−", "-")
    in_tables = re.findall(r"^\| `(\w+)` \| (-?[\d.,]+) \|", text, re.MULTILINE)
    in_sentences = re.findall(r"`(\w+)` \((-?[\d.,]+)\)", text)
    stated = {key: float(number.replace(",", "")) for key, number in in_tables + in_sentences}
    assert stated
    assert stated == {key: settings.model_fields[key].default for key in stated}


def test_the_diagnoses_that_the_guides_quote_are_the_products():
    folders = (ROOT / "midstride/reports", ROOT / "learners")
    source = "".join(file.read_text(encoding="utf-8") for folder in folders for file in folder.rglob("*.py"))
    for guide in ("not-learning", "late-decisions"):
        text = (DOCS / "guides" / f"{guide}.md").read_text(encoding="utf-8")
        first_cells = "".join(re.findall(r"^\| (`.*?) \|", text, re.MULTILINE))
        quoted = re.findall(r"`(.*?)`", first_cells)
        assert quoted
        assert [words for words in quoted if words not in source] == []
