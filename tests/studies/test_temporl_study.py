"""The temporl study's table and findings, against its runs' own files and the authors' figures."""

import json

import numpy as np
import pytest

import midstride
from midstride.studies import temporl
from midstride.studies.lab import Lab

GRIDS = ("cliff", "bridge", "zigzag")


@pytest.mark.slow
def test_at_the_quick_size_temporl_learns_sooner_and_decides_less(tmp_path):
    study = midstride.study("temporl", quick=True, out=tmp_path, quiet=True)
    means = {row.measure: row.estimate.mean for row in study.rows}
    table = (tmp_path / "table.md").read_text(encoding="utf-8")
    rows = json.loads((tmp_path / "study.json").read_text())["rows"]
    assert rows and all(row["low"] <= row["mean"] <= row["high"] and row["measure"] in table for row in rows)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    for grid in GRIDS:
        for agent in ("Q-learning", "TempoRL"):
            files = tmp_path.glob(f"grids/{grid}_{agent}-*/seed-*/evaluations.csv")
            greedy = np.concatenate([np.loadtxt(file, delimiter=",", skiprows=1) for file in files])
            assert means[f"{grid}, {agent}: decisions"] == pytest.approx(greedy[:, 3].mean())
            assert means[f"{grid}, {agent}: reward AUC"] == pytest.approx((greedy[:, 4].mean() + 1) / 2)
        assert means[f"{grid}, TempoRL: reward AUC"] > means[f"{grid}, Q-learning: reward AUC"] + 0.1
    fewer_decisions = [appears for claim, appears in study.findings.items() if "decisions" in claim]
    assert fewer_decisions == [True] * 4
    # 300 episodes are far too few for the authors' AUC, and the study must say so.
    assert [appears for claim, appears in study.findings.items() if "AUC" in claim] == [False] * 3


class TwoSeeds(Lab):
    def sweep(self, part, target, variants, seeds, **options):
        return super().sweep(part, target, variants, 2, **options)


@pytest.mark.slow
def test_at_the_authors_length_every_finding_on_the_grids_appears(tmp_path):
    lab = TwoSeeds("temporl", "", "default", tmp_path, wall=False, jobs=1, quiet=True)
    temporl._grids(lab)
    assert list(lab.study.findings.values()) == [True] * 6, lab.study.markdown()
