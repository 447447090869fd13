"""A long run whose workers are killed at random. Memory must grow by under 5% once the replay buffer is full.

Memory is all that is resident and not backed by a file, in the driver and every process under it. It is sampled just
before each kill, when all workers and the spare are up. Growth compares the medians of the first and last fifth.

    python benchmarks/soak.py [--for 30min] [--kill-every 20s] [--replay 10000] [--seed 0]
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

import midstride
from midstride.deploy.processes import with_descendants
from midstride.runtime.durations import parse_seconds

ALLOWED_GROWTH = 0.05


def usage():
    """Megabytes in all, megabytes in the driver, descriptors and processes."""
    sizes = []
    descriptors = 0
    for process in with_descendants([psutil.Process()]):
        with suppress(psutil.Error):
            descriptors += process.num_fds()
            memory = process.memory_info()
            sizes.append((memory.rss - memory.shared) / 1e6)
    return sum(sizes), sizes[0], descriptors, len(sizes)


class Killer:
    def __init__(self, options):
        self.samples = []
        self.kills = Counter()
        self._options = options
        self._random = random.Random(options.seed)
        self._due_s = None

    def __call__(self, session):
        now_s = time.monotonic()
        if session.over or now_s < (self._due_s or 0) or (summary := session.summary())["status"] != "running":
            return
        first = self._due_s is None
        self._due_s = now_s + self._options.kill_every * self._random.uniform(0.75, 1.25)
        if first:
            return
        figures = usage()
        victim = self._random.choice(sorted(summary["workers"]))
        if summary["samples"] >= self._options.replay:
            self.samples.append(figures)
        total, driver, descriptors, processes = figures
        print(
            f"{summary['wall_seconds']:6.0f} s  {summary['samples']:7} samples  {total:6.1f} MB (driver {driver:.1f})  "
            f"{descriptors} descriptors  {processes} processes  killing the {victim}",
            flush=True,
        )
        if pid := summary["workers"][victim]["pid"]:
            with suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()
                self.kills[victim] += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--for", dest="duration", type=parse_seconds, default=1800)
    parser.add_argument("--kill-every", type=parse_seconds, default=20)
    parser.add_argument("--replay", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    killer = Killer(options)
    changes = {"agent.replay_size": options.replay, "agent.updates_per_step": 1}
    with tempfile.TemporaryDirectory() as folder:
        result = midstride.run(
            "Pendulum-v1",
            period="10ms",
            duration=options.duration,
            seed=options.seed,
            out=folder,
            set=changes,
            quiet=True,
            watch=killer,
        )
        sizes = [path.stat().st_size for path in Path(folder, "checkpoints").iterdir()]
    summary = result.summary
    fifth = len(killer.samples) // 5
    restarts = {name: worker["restarts"] for name, worker in summary["workers"].items()}
    print(
        f"{summary['status']}: {summary['steps']:,} steps, {summary['samples']:,} samples; kills {dict(killer.kills)}"
    )
    print(f"restarts {restarts}; mean of the last 20 returns {statistics.fmean(result.returns[-20:]):.0f}")
    print(f"checkpoints: {len(sizes)} files, {sum(sizes) / 1e6:.1f} MB")
    if not fifth:
        sys.exit("Too short to judge: the replay buffer was full for fewer than five samples.")
    early, late = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (killer.samples[:fifth], killer.samples[-fifth:])
    )
    for name, before, after in zip(("memory, MB", "driver, MB", "descriptors", "processes"), early, late, strict=True):
        print(f"{name:12} {before:7.1f} to {after:7.1f}  {after / before - 1:+.1%}")
    sys.exit(summary["status"] != "finished" or late[0] / early[0] - 1 >= ALLOWED_GROWTH)


if __name__ == "__main__":
    main()
