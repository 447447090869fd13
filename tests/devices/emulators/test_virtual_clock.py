"""Emulated robots on the virtual clock, through their real drivers."""

import json

import numpy as np
import pytest

import midstride

from support.emulated import KINDS

NO_LEARNING = {"agent.warmup": 10_000}


def run(file, out, seed=0, **changes):
    midstride.run(file, clock="virtual", duration="4s", seed=seed, out=out, quiet=True, set=NO_LEARNING | changes)
    return midstride.read(out).steps


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_needs_no_arming_and_repeats_for_its_seed(kind, tmp_path):
    file = midstride.init(kind, tmp_path, emulator=True)[0]
    first, again, other = (run(file, tmp_path / name, seed) for name, seed in (("a", 0), ("b", 0), ("c", 1)))
    assert len(first["reward"]) > 30
    assert np.array_equal(first["observation"], again["observation"])
    assert not np.array_equal(first["observation"], other["observation"])


def test_the_board_keeps_the_virtual_clocks_time_and_a_halt_clears_itself(tmp_path):
    file = midstride.init("arduino", tmp_path, emulator=True)[0]
    steps = run(file, tmp_path / "run", **{"world.emulator.faults": [{"kind": "reboot", "at": "1s"}]})
    before = steps["episode"] == 1
    assert np.diff(steps["raw"]["board_time"][before]) == pytest.approx(
        np.diff(steps["world_seconds"][before]), abs=2e-3
    )
    assert json.loads((tmp_path / "run/summary.json").read_text())["counts"]["halts"] == 1
    assert steps["world_seconds"][-1] > 3.9
