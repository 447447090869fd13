"""The README, the docs and the examples against the product."""

import re
from pathlib import Path

import pytest

from midstride import agents, worlds
from midstride.experiment import PerceptionSettings, RunSettings

ROOT = Path(__file__).parents[2]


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
