"""The README, the docs and the examples against the product."""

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
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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
def test_a_copy_of_an_example_learns_by_itself(name, tmp_path):
    copy = midstride.init(name, tmp_path)[0]
    result = midstride.run(copy, clock="virtual", steps=150, out=False, quiet=True)
    assert result.summary["updates"] > 0
    assert str(ROOT) not in result.experiment.toml()
    assert f"`{name}`" in (ROOT / "docs/experiments.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_commands_files_and_links_are_valid(page):
    for words in commands("".join(blocks(page, "sh"))):
        if words[0] == "midstride":
            given = get_command(app).commands[words[1]].make_context(words[1], words[2:]).params
            if "target" in given and not given["target"].endswith(".toml"):
                draft(given["target"], parse_assignments(given["assignments"]))
    for text in blocks(page, "toml"):
        draft(tomllib.loads(text))
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)" ]+)', page.read_text(encoding="utf-8")):
        file, _, heading = link.partition("#")
        linked = page.parent / file if file else page
        assert linked.exists(), link
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], link


@pytest.mark.parametrize(
    ("page", "settings"),
    [
        ("sac", agents.KINDS["sac"]),
        ("dqn", agents.KINDS["dqn"]),
        ("planning", agents.KINDS["mcts"]),
        ("actor-critic", agents.KINDS["actor-critic"]),
        ("action-values", agents.KINDS["sarsa"]),
        ("experiments", PerceptionSettings),
        ("experiments", RunSettings),
        ("worlds", worlds.KINDS["critterbot"]),
        ("worlds", worlds.KINDS["grid"]),
    ],
)
def test_a_default_that_the_docs_give_as_a_number_is_the_real_one(page, settings):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8").replace("−", "-")
    rows = re.findall(r"^\| `(?:agent\.)?(\w+)` \| (-?[\d.,]+) \|", text, re.MULTILINE)
    stated = {key: float(number.replace(",", "")) for key, number in rows if key in settings.model_fields}
    assert stated
    assert stated == {key: settings.model_fields[key].default for key in stated}
