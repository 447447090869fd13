"""Every agent, placement, clock and command, on worlds of many sizes.

python benchmarks/wide.py [virtual] [wall] [commands] [sweeps]
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tomli_w

import midstride
from midstride.terminal.progress import table

TITLE = "Other sizes, and every command"
WORLDS = Path(__file__).with_name("wide_worlds.py").resolve()
SIZES = {"3 × 1": (3, 1), "40 × 6": (40, 6), "400 × 20": (400, 20), "image × 4": (None, 4)}
NETWORKS = {
    "sac": {"kind": "sac"},
    "sac, pipelined": {"kind": "sac", "pipeline": "skip", "layer_time": "5ms"},
    "dqn": {"kind": "dqn"},
    "temporl": {"kind": "temporl"},
    "mcts": {"kind": "mcts", "model": f"{WORLDS}:step"},
}
LINEAR = {kind: {"kind": kind} for kind in ("sarsa", "expected-sarsa", "q-learning", "monte-carlo", "actor-critic")}
PLACEMENTS = ("separate", "agent-thread", "inline")
WALL = {
    ("sac", "400 × 20"): PLACEMENTS,
    ("dqn", "image × 4"): PLACEMENTS,
    ("sarsa", "40 × 6"): PLACEMENTS,
} | {(agent, "40 × 6"): PLACEMENTS[:1] for agent in ("sac, pipelined", "temporl", "mcts", "actor-critic")}
FOLDERS = [("3 × 1", 10**4), ("400 × 20", 10**4), ("image × 4", 10**4), ("3 × 1", 10**5), ("40 × 6", 10**6)]
# A child inherits its parent's peak memory, so a small process stands between.
MEASURING = """import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(usage.ru_maxrss)
sys.exit(bool(status))"""


def experiment(agent, size, **changes):
    values, actions = SIZES[size]
    keys = (NETWORKS | LINEAR)[agent]
    discrete = keys["kind"] not in ("sac", "actor-critic")
    options = {"actions": max(actions, 2) if discrete else actions, "discrete": discrete}
    if values:
        world = {"kind": f"{WORLDS}:Noise", "options": options | {"values": values}}
        perception = {}
    else:
        world = {"kind": f"{WORLDS}:MovingSquare", "options": options}
        perception = {"function": f"{WORLDS}:shrink"}
    if agent in LINEAR:
        perception["tilings"] = 5
    return {"world": world, "perception": perception, "agent": keys | changes}


def seconds(function, *arguments, **options):
    began_s = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began_s


def command(*arguments):
    """Its seconds and its peak memory, as a table's cell."""
    line = [sys.executable, "-S", "-c", MEASURING, sys.executable, "-m", "midstride", *map(str, arguments)]
    began_s = time.perf_counter()
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"midstride {arguments[0]} failed: {done.stderr}")
    return f"{time.perf_counter() - began_s:.1f} s, {int(done.stdout) * 1024 / 1e6:.0f} MB"


def virtual(scratch):
    rows = []
    for agent in NETWORKS | LINEAR:
        steps, changes = (5000, {}) if agent in LINEAR else (1500, {"updates_per_step": 1})
        options = {"clock": "virtual", "quiet": True}
        cells = []
        for size in SIZES:
            tables = experiment(agent, size, **changes)
            midstride.run(tables, steps=1, out=False, **options)  # imports and compiles
            run_s = seconds(midstride.run, tables, steps=steps, out=scratch / "run", **options)
            eval_s = seconds(midstride.eval, scratch / "run", steps=steps, **options)
            cells.append(f"{run_s / steps * 1e6:,.0f} / {eval_s / steps * 1e6:,.0f}")
            shutil.rmtree(scratch / "run")
        rows.append([agent, *cells])
    return (
        "**The virtual clock**, from Python: µs a step of a whole `run`, with its recording, checkpoints and report, "
        "and of a whole `eval`. Networks take 1,500 steps with one update each; linear agents 5,000, with 5 tilings."
        f"\n\n{table(['run / eval', *SIZES], rows)}"
    )


def wall(scratch):
    rows = []
    for (agent, size), placements in WALL.items():
        cells = dict.fromkeys(PLACEMENTS, "")
        for placement in placements:
            tables = experiment(agent, size) | {"run": {"placement": placement}}
            summary = midstride.run(tables, period="5ms", duration=3, out=scratch / "run", quiet=True).summary
            reaction = summary["reaction_us"]
            cells[placement] = f"{reaction['p50']:,.0f} / {reaction['p99']:,.0f}, {summary['on_time']:.1%}"
            shutil.rmtree(scratch / "run")
        rows.append([f"{agent}, {size}", *cells.values()])
    return (
        "**The wall clock**, for 3 s at 200 Hz with each agent's defaults: reaction p50 / p99 in µs, and the share on "
        "time. The planner's reaction includes its search, and the pipeline's a layer time of 5 ms."
        f"\n\n{table(['', *PLACEMENTS], rows)}"
    )


def commands(scratch):
    rows = []
    folder = scratch / "run"
    file = scratch / "experiment.toml"
    for size, steps in FOLDERS:
        tables = experiment("dqn", size, updates_per_step=0.01) | {"run": {"replayable": steps < 10**6}}
        file.write_text(tomli_w.dumps(tables))
        midstride.run(file, clock="virtual", steps=1, out=False, quiet=True)
        cells = [command("run", file, "--clock", "virtual", "--steps", steps, "--out", folder)]
        cells.append(f"{sum(path.stat().st_size for path in folder.rglob('*')) / 1e6:,.0f} MB")
        for name in ("eval", "report", "export", "replay", "resume"):
            flags, options = (
                (["--steps", 100], {"steps": 100, "quiet": True}) if name in ("eval", "resume") else ([], {})
            )
            cell = command(name, folder, *flags)
            cells.append(f"{cell} ({seconds(getattr(midstride, name), folder, **options):.2f} s)")
        rows.append([f"{size}, {steps:,} steps", *cells])
        shutil.rmtree(folder)
    return (
        "**Commands**, on a virtual DQN run with one update in 100 steps, so that the runtime is what is timed: the "
        "time and peak memory of the whole command, and in brackets the same call in a Python process that has loaded "
        "the agent. `eval` and `resume` take 100 steps. `replay` repeats every step, but of the last run, which ends "
        "with a million samples in its replay buffer, only the first 2,000."
        f"\n\n{table(['', 'run', 'on disk', 'eval', 'report', 'export', 'replay', 'resume'], rows)}"
    )


def sweeps(scratch):
    rows = []
    file = scratch / "experiment.toml"
    file.write_text(tomli_w.dumps(experiment("sarsa", "3 × 1")))
    for seeds, steps in ((4, 1000), (40, 1000), (4, 40_000)):
        options = {"seeds": seeds, "steps": steps, "out": scratch / "sweep"}
        python_s = seconds(midstride.sweep, file, **options, jobs=1, quiet=True)
        shutil.rmtree(options["out"])
        line = ["sweep", file, *(part for key, value in options.items() for part in (f"--{key}", value))]
        rows.append([f"{seeds} runs of {steps:,} steps", f"{python_s:.2f} s", command(*line), command(*line)])
        shutil.rmtree(options["out"])
    header = ["", "Python, `jobs=1`", "Command, every core", "The command again"]
    return f"**Sweeps** of Sarsa on 3 × 1. Memory is that of the largest process.\n\n{table(header, rows)}"


PARTS = {part.__name__: part for part in (virtual, wall, commands, sweeps)}


def measure(peers, parts=PARTS):
    sections = [
        "The worlds are synthetic, and cost almost nothing themselves. A size is observed values × actions, of which "
        "a Discrete has at least 2. The image is 84 × 84 in colour, and a perception function reduces it to 49 values. "
        "Each figure is from one run."
    ]
    for name in parts:
        with tempfile.TemporaryDirectory() as scratch:
            sections.append(PARTS[name](Path(scratch)))
    return "\n\n".join(sections)


if __name__ == "__main__":
    print(f"## {TITLE}\n\n{measure(sys.executable, sys.argv[1:] or PARTS)}")
