import json

import pytest

import midstride
from midstride.runtime.errors import BadInput
from midstride.studies.on_off_policy import exact_values

FIRM = {
    "cycle-time": "10 ms beats 250 ms on return",
    "adaptation": "σ rises after the robot is lowered",
    "reaction-time": "virtual clock: acting first reacts sooner",
    "never-wait": "1. By the clock, all three values are within 5% of the exact one",
    "on-off-policy": "Q-learning's greedy path returns −13",
}
"""The findings that are strong enough to appear at the quick size. The other studies have tests of their own."""
QUICKEST = ("cycle-time", "reaction-time")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICKEST else pytest.mark.slow) for name in FIRM]
)
def test_a_quick_study_writes_its_table_and_plot(name, tmp_path):
    study = midstride.study(name, quick=True, wall=False, out=tmp_path, jobs=1, quiet=True)
    rows = json.loads((tmp_path / "study.json").read_text())["rows"]
    table = (tmp_path / "table.md").read_text(encoding="utf-8")
    assert rows and all(row["low"] <= row["mean"] <= row["high"] and row["measure"] in table for row in rows)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert study.findings[FIRM[name]]


def test_the_exact_values_satisfy_a_case_worked_by_hand():
    q = exact_values()
    assert (q[0, 3], q[1, 2]) == (-1, 1)
    assert q[0, 2] == pytest.approx(0.9 * (0.7 * 1 + 0.1 * (q[1, 0] + q[1, 1] + q[1, 3])))


@pytest.mark.parametrize("options", [{"name": "cycle"}, {"name": "temporl", "quick": True, "full": True}])
def test_bad_input(options):
    with pytest.raises(BadInput):
        midstride.study(**options)
