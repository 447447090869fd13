"""The wheel installs, runs on the wall clock and evaluates, under the Pythons that users have."""

import json

import pytest

from support.installing import UV, call, conda_python, install, uv_python

pytestmark = pytest.mark.slow
VERSIONS = ("3.11", "3.12", "3.13")


def run_and_evaluate(command, folder):
    """The example's agent is plain numpy, so nothing is compiled."""
    run = ("run", "own-agent", "--clock", "wall", "--period", "10ms", "--steps", "50", "--out", "run")
    call(*command, *run, cwd=folder)
    summary = json.loads((folder / "run/summary.json").read_text())
    assert summary["status"] == "finished"
    assert summary["steps"] >= 50
    assert "return" in call(*command, "eval", "run", "--clock", "virtual", "--episodes", "1", cwd=folder).lower()


@pytest.mark.parametrize("version", VERSIONS)
def test_under_conda(version, wheel, tmp_path):
    python = conda_python(version, tmp_path / "env")
    install(python, wheel)
    run_and_evaluate([python.with_name("midstride")], tmp_path)


@pytest.mark.parametrize("version", VERSIONS)
def test_under_uv_run(version, wheel, tmp_path):
    install(uv_python(version, tmp_path / ".venv"), wheel)
    uv_run = [*UV, "run", "--no-project"]
    assert call(*uv_run, "python", "--version", cwd=tmp_path).startswith(f"Python {version}.")
    run_and_evaluate([*uv_run, tmp_path / ".venv/bin/midstride"], tmp_path)
