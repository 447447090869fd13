"""What recording costs, and whether wall-clock runs replay.

python benchmarks/recording.py reaction [--seconds 20]  reaction at 1 kHz, recorded and not, in turns within one run
python benchmarks/recording.py replay [--seconds 10]  four wall-clock runs, each replayed
"""

import argparse
import gc
import tempfile
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import midstride
from midstride.config.load import draft
from midstride.running.dry_run import dry_run
from midstride.running.launch import launch
from midstride.running.plan import PlanBuilder
from midstride.running.prepare import set_up
from midstride.runtime.recording.trace import Tracer
from midstride.runtime.storage.store import Store
from midstride.runtime.worker import Worker

SLICE_NS = 100_000_000
REPLAYED = {
    "SAC": ("Pendulum-v1", {}),
    "AC-S": ("critterbot", {}),
    "pipeline": ("Pendulum-v1", {"agent.pipeline": "skip", "agent.layer_time": "50ms"}),
    "planner": ("CartPole-v1", {"agent.kind": "mcts"}),
}


def recorded_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("recording/*"))


class Alternating(PlanBuilder):
    """Every worker records only in every other slice of time. Whole runs differ by more than recording costs."""

    def plan(self, steps_so_far):
        plan = super().plan(steps_so_far)
        nodes = {name: replace(node, make=partial(alternate, node.make)) for name, node in plan.nodes.items()}
        return replace(plan, nodes=nodes)


def alternate(make, context, handover):
    worker = next(found for found in gc.get_objects() if type(found) is Worker)
    writer = worker._tracer
    idle = Tracer()

    def switch(due):
        on = due // SLICE_NS % 2
        worker._tracer = writer if on else idle
        if worker.name == "world":
            context.timings_ns["reaction"].append(on)  # no reaction is that short, so it marks the slice
        context.at((context.now() // SLICE_NS + 1) * SLICE_NS, switch)

    context.at(0, switch)
    return make(context, handover)


def reaction(options, scratch):
    changes = {"world.period": "1ms", "run.duration": f"{options.seconds or 20}s"}
    with set_up(draft("Pendulum-v1", changes)) as setup, closing(Store(scratch)) as store:
        summary = launch(Alternating(dry_run(setup, True, True)), store, "", quiet=True).summary
    times_us = midstride.read(scratch).reactions_us
    slices = [part for part in np.split(times_us, np.flatnonzero(times_us < 0.01))[1:] if len(part) > 20]
    sides = [np.concatenate([part[1:] for part in slices if bool(part[0]) == on]) for on in (False, True)]
    for share in (50, 99):
        without, recorded = (np.percentile(side, share) for side in sides)
        print(f"p{share}: {without:.1f} µs without, {recorded:.1f} µs with recording: {recorded / without - 1:+.1%}")
    size = recorded_bytes(scratch) / len(sides[1])
    print(f"{len(slices)} slices, {summary['on_time']:.2%} on time, {size:.0f} bytes for each recorded step")


def replay(options, scratch):
    for name, (target, changes) in REPLAYED.items():
        midstride.run(target, clock="wall", duration=options.seconds or 10, out=scratch / name, set=changes, quiet=True)
        print(f"{name}, {recorded_bytes(scratch / name) / 1e6:.1f} MB: {midstride.replay(scratch / name)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = {part.__name__: part for part in (reaction, replay)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seconds", type=float)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[options.part](options, Path(scratch))


if __name__ == "__main__":
    main()
