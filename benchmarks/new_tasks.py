"""The default agents against Stable-Baselines3's, on five Gymnasium tasks at equal world time.

Both interpreters need `gymnasium[box2d,mujoco]`, and the peers' needs `stable-baselines3`:

    python benchmarks/new_tasks.py PEERS/bin/python

Finished runs are kept in `runs/new-tasks`, so a second call continues. Ours are made again when the source changes,
and SB3's when its version does.
"""

import hashlib
import json
import os
import statistics
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import gymnasium
import turns
from learning import greedy_return

TITLE = "Returns on five more tasks"
TASKS = {
    "LunarLander-v3": 50_000,
    "Taxi-v4": 20_000,
    "InvertedDoublePendulum-v5": 15_000,
    "Swimmer-v5": 10_000,
    "Pusher-v5": 10_000,
}
SEEDS = range(3)
EPISODES = 20
KEPT = turns.HERE.parent / "runs" / "new-tasks"


def ours(task, seed):
    import midstride

    with tempfile.TemporaryDirectory() as folder:
        midstride.run(task, steps=200, clock="virtual", out=False, quiet=True)  # compiles
        began = time.process_time()
        result = midstride.run(task, steps=TASKS[task], clock="virtual", seed=seed, out=folder, quiet=True)
        cpu_s = time.process_time() - began
        policy = midstride.load_policy(midstride.export(folder))
    return {
        "return": greedy_return(task, EPISODES, policy, policy.reset),
        "cpu_s": cpu_s,
        "kind": result.experiment.agent.kind,
        "period_s": policy.period_s,
    }


def sb3(task, seed):
    import stable_baselines3

    discrete = isinstance(gymnasium.make(task).action_space, gymnasium.spaces.Discrete)
    model = (stable_baselines3.DQN if discrete else stable_baselines3.SAC)("MlpPolicy", task, seed=seed, device="cpu")
    began = time.process_time()
    model.learn(TASKS[task])
    cpu_s = time.process_time() - began

    def policy(observation):
        action, _ = model.predict(observation, deterministic=True)
        return int(action) if discrete else action

    return {"return": greedy_return(task, EPISODES, policy), "cpu_s": cpu_s}


def sb3_version():
    return version("stable_baselines3")


def source_hash():
    import midstride

    package = Path(midstride.__file__).parent
    walk = os.walk(package, followlinks=True)  # in a checkout, the layers are symlinks
    files = sorted(Path(folder, name) for folder, _, names in walk for name in names if name.endswith(".py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def kept_run(folder, python, function, task, seed):
    file = folder / f"{task}-{TASKS[task]}-{seed}.json"
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(turns.call(python, function, task, seed)))
    return json.loads(file.read_text())


def mean(runs, key):
    return statistics.fmean(run[key] for run in runs)


def returns(runs):
    each = ", ".join(f"{run['return']:.0f}" for run in runs)
    return f"**{mean(runs, 'return'):.0f}** ({each})".replace("-", "−")


def measure(peers):
    from midstride.terminal.progress import table

    release = turns.call(peers, sb3_version)
    sides = [(KEPT / f"midstride-{source_hash()}", turns.OURS, ours), (KEPT / f"sb3-{release}", peers, sb3)]
    rows = []
    loads = []
    for task, steps in TASKS.items():
        mine, theirs = zip(*([kept_run(*side, task, seed) for side in sides] for seed in SEEDS), strict=True)
        world_s = steps * mine[0]["period_s"]
        cpu = [f"{mean(runs, 'cpu_s'):.0f} s" for runs in (mine, theirs)]
        length = f"{world_s:,.0f} s, {steps:,} steps"
        rows.append([task, mine[0]["kind"].upper(), length, returns(mine), returns(theirs), *cpu])
        loads.append(mean(mine, "cpu_s") / world_s)
    return f"""\
The default agents beside the default DQN or SAC of SB3 {release}, after the same steps with the same seeds, on one
thread. These are short runs: they show early learning, not where either would end. A return is the mean of {EPISODES}
greedy episodes, from the same starts for both, and each seed's is in brackets. For SB3 the world waits. Ours runs on
the virtual clock. Its CPU time is at most {max(loads):.0%} of the world time; below 100%, one real core keeps up.

{table(["Task", "Agent", "World time", "midstride", "SB3", "Our CPU time", "SB3's"], rows)}

No default was tuned on these tasks before their first run. That run then informed four: DQN's `updates_per_step`,
`n_step` and `table` (LunarLander, Taxi), and SAC's `entropy` (Pusher, Swimmer).
Only the double pendulum is still unseen.
"""


if __name__ == "__main__":
    print(measure(sys.argv[1]))
