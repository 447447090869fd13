"""The same sweep on one core and on two, as whole commands: starting Python and Ray is included."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def sweep(cores, seeds, episodes):
    confined = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))]
    with tempfile.TemporaryDirectory() as folder:
        options = ["--seeds", str(seeds), "--episodes", str(episodes), "--out", folder, "--json"]
        began_s = time.monotonic()
        command = [*confined, sys.executable, "-m", "midstride", "sweep", "Pendulum-v1", *options]
        printed = subprocess.run(command, capture_output=True, check=True).stdout
        took_s = time.monotonic() - began_s
        runs = json.loads(printed)["settings"][0]["runs"]
        within_s = sum(json.loads(Path(run["folder"], "summary.json").read_text())["wall_seconds"] for run in runs)
    print(f"cores {cores}: {took_s:.1f} s, of which {took_s - within_s / cores:.1f} s outside the runs' own loops")
    return took_s, [run["mean_return"] for run in runs]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--episodes", type=int, default=60)
    args = parser.parse_args()
    sweep(1, 1, 1)  # compiles the kernels
    (one_s, alone), (two_s, shared) = (sweep(cores, args.seeds, args.episodes) for cores in (1, 2))
    print(f"two cores against one: {one_s / two_s:.2f}x. Same returns: {alone == shared}")
