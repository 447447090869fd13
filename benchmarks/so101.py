"""The SO-101's driver on its twin, with the files that `init` writes, for both supplies. It all takes about an hour.

python benchmarks/so101.py [PART...] [--clock virtual]
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import so101_trials as trials
from turns import HERE

import midstride
from midstride.devices.robots.so101.kinematics import JOINTS

TITLE = "The SO-101"
PAGE = HERE.parent / "docs" / "results" / "robots.md"
SEEDS = (0, 1, 2)
STANDING_STILL_RAD = 0.2
"""The mean size of a joint's goal in the task of `init feetech`."""
LAST_MISS = """
import numpy as np

def reward(s):  # summed over an episode, the mean distance in its last 0.2 s
    return np.linalg.norm(s.goal - s.grasp) / 0.2 if s.time > 2.85 else 0.0
"""


def safety(experiment, supply, clock):
    arguments = experiment, supply, clock
    of_grasp, of_joints = trials.speed_errors(*arguments)
    return {
        "Most that a joint moves in 20 cycles of hold and re-arm": f"{trials.drift_rad(*arguments):.4f} rad",
        "From a jam to the halt, the longest of 14": f"{trials.jam_halt_s(*arguments):.2f} s",
        **{
            f"From touching an obstacle at {speed} m/s to the halt, the longest of 5": (
                f"{trials.obstacle_halt_s(*arguments, speed):.2f} s"
            )
            for speed in (0.1, 0.05)
        },
        "Largest error in the grasp point's velocity, up to 0.1 m/s": f"{of_grasp:.0%}",
        "Largest error in a joint's speed, up to 1 rad/s": f"{of_joints:.0%}",
    }


def exploring(experiment, supply, clock):
    halts, touches, core_share = trials.exploration(experiment, supply, clock)
    rows = {"Ten minutes of exploration": f"{halts} halts, {touches} touches of the table"}
    return rows | {"The twin's share of a core meanwhile": f"{core_share:.0%}"} if clock == "wall" else rows


def drilling(experiment, supply, clock):
    if clock != "wall":
        return {}
    outcomes = midstride.drill(experiment, set=supply, arm=True, quiet=True).outcomes
    broken = "".join(f"; not {outcome.fault} {outcome.worker}" for outcome in outcomes if not outcome.ok)
    return {"`drill`": f"{sum(outcome.ok for outcome in outcomes)} of {len(outcomes)} pass{broken}"}


def reaching(experiment, supply, clock):
    def learn(name, seconds, clock, seed, changes, **options):
        out = experiment.parent / name
        shutil.rmtree(out, ignore_errors=True)
        keys = {"clock": clock, "seed": seed, "set": changes, "out": out, "arm": True, "quiet": True}
        midstride.run(experiment, duration=seconds, **keys, **options)
        return out

    def miss_cm(run, seed):
        changes = {"world.reward": f"{experiment.parent / 'miss.py'}:reward"}
        result = midstride.eval(run, episodes=10, seed=100 + seed, set=changes, arm=True, quiet=True)
        return 100 * statistics.mean(result.returns)

    (experiment.parent / "miss.py").write_text(LAST_MISS)
    from_nothing, from_simulation = [], []
    for seed in SEEDS:
        from_nothing.append(miss_cm(learn("run", 120, clock, seed, supply), seed))
        simulated = experiment.parent / f"simulated-{seed}"
        if not simulated.exists():  # both supplies start from it
            learn(simulated.name, 300, "virtual", seed, {"world.emulator.vary": True})
        from_simulation.append(miss_cm(learn("run", 20, clock, seed, supply, init_from=simulated), seed))
    return {
        "Miss after 2 minutes, cm": by_seed(from_nothing),
        "Miss after 20 s, from 5 varied minutes on the virtual clock at 5 V, cm": by_seed(from_simulation),
    }


def six_joints(experiment, supply, clock):
    folder = experiment.parent / "feetech"
    shutil.rmtree(folder, ignore_errors=True)
    experiment, _ = midstride.init("feetech", folder, emulator=True)
    shares = []
    for seed in SEEDS:
        out = folder / str(seed)
        midstride.run(experiment, duration=90, clock=clock, seed=seed, set=supply, out=out, arm=True, quiet=True)
        steps = midstride.read(out).steps
        errors = [steps["raw"][f"{name}.position"] - steps["raw"][f"goal.{at}"] for at, name in enumerate(JOINTS)]
        shares.append(np.abs(errors)[:, steps["world_seconds"] > 60].mean() / STANDING_STILL_RAD)
    return {"`init feetech`: error from 60 to 90 s, as a share of standing still's": by_seed(shares)}


def by_seed(figures):
    return f"{statistics.median(figures):.2f} ({', '.join(f'{figure:.2f}' for figure in figures)})"


PARTS = {part.__name__: part for part in (safety, exploring, drilling, reaching, six_joints)}


def measure(_peers=None, parts=PARTS, clock="wall"):
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        experiment, _ = midstride.init("so101", Path(folder), emulator=True)
        for part in parts:
            for supply in trials.SUPPLIES.values():
                for label, figure in PARTS[part](experiment, supply, clock).items():
                    print(f"  {label}: {figure}", file=sys.stderr, flush=True)
                    rows.setdefault(label, []).append(figure)
    table = [[f"On the {clock} clock", *trials.SUPPLIES], ["---"] * 3, *([label, *row] for label, row in rows.items())]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--clock", choices=["wall", "virtual"], default="wall")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    print(measure(parts=options.parts or PARTS, clock=options.clock))
