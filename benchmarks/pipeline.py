"""Pipelines on the wall clock.

python benchmarks/pipeline.py pace [--seconds 8]     three 10 ms layers on three workers, while SAC learns Pendulum
python benchmarks/pipeline.py wide [--width 4096]    two wide layers of real computation, on one worker and on two
"""

import argparse
import statistics
from contextlib import closing
from types import SimpleNamespace

import numpy as np

import midstride
from midstride.actors.nets.network import initialise, mlp
from midstride.actors.perception.normaliser import Statistics
from midstride.actors.pipeline.layers import PipelinePolicy
from midstride.actors.pipeline.layout import Pipeline
from midstride.actors.sac import SacPolicy
from midstride.config.load import draft
from midstride.running.dry_run import dry_run
from midstride.running.launch import launch
from midstride.running.plan import PlanBuilder
from midstride.running.prepare import set_up
from midstride.runtime.durations import nanos
from midstride.runtime.storage.store import Store

EXPECTED_MS = {"sequential": (30, 30), "parallel": (10, 30), "skip": (10, 10)}


def pace(options):
    for variant in options.variants:
        result = midstride.run(
            "pendulum-pipeline", duration=options.seconds, out=False, quiet=True, set={"agent.pipeline": variant}
        )
        summary = result.summary
        (every, age) = EXPECTED_MS[variant]
        every_ms = 1e3 * result.episodes[-1].world_seconds / sum(row.decisions for row in result.episodes)
        p50, p99 = (summary["reaction_us"][rank] / 1e3 for rank in ("p50", "p99"))
        print(
            f"{variant:11} acts every {every_ms:.2f} ms ({every_ms / every - 1:+.1%}) on input {p50:.2f} ms old "
            f"({p50 / age - 1:+.1%}; p99 {p99:.2f} ms); on time {summary['on_time']:.1%}; {summary['updates']} updates"
            f"\n{'':11} returns {[round(value) for value in result.returns]}"
        )


def frozen(problem, rng, width):
    """Random weights and no learning, since SAC refuses a network whose checkpoint would not fit in a message.

    The two wide layers lie between a thin first layer and a thin head.
    """
    layout = mlp(problem.state_size, [width] * 3, 2)
    normaliser = Statistics(problem.state_size, False).normaliser
    pipeline = Pipeline("parallel", layout, "actor", nanos(problem.period_s))
    policy = PipelinePolicy(pipeline, SacPolicy(layout, problem.action_space, greedy=True))
    learner = SimpleNamespace(observe=None, train=None, save=None, restore=None)
    learner.weights = lambda: {"actor": initialise(layout, rng), "normaliser": normaliser}
    return midstride.Agent(policy, learner, policy, pipeline=pipeline)


def actions_per_s(options, workers):
    tables = {
        "world": {"id": "Pendulum-v1", "period": options.period, "expiry": "200ms", "time_limit": f"{options.seconds}s"}
        | {"options": {"max_episode_steps": 10**9}},
        "agent": {"kind": f"{__file__}:frozen", "options": {"width": options.width}},
        "run": {"episodes": 2, "placement": {"perception": "world", "actor": "world"}},
    }
    tables["run"]["placement"] |= {f"stage-{number}": worker for number, worker in enumerate(workers, 1)}
    with set_up(draft(tables)) as setup, closing(Store(None)) as store:
        setup = dry_run(setup, acting=False, learning=False)
        result = launch(PlanBuilder(setup, evaluating=setup.learner().weights()), store, "wide", quiet=True)
    # The first episode is left out: the spare process loads these wide layers then, on the stages' core.
    rate = result.episodes[-1].decisions / options.seconds
    age_ms = result.summary["reaction_us"]["p50"] / 1e3
    layers = np.round(np.array(setup.layers_s) * 1e3, 2).tolist()
    print(
        f"  {len(set(workers))} worker(s): {rate:.0f} actions a second on {age_ms:.1f} ms old input; layers {layers} ms"
    )
    if len(set(workers)) == 1 and rate * max(sum(setup.layers_s), setup.problem.period_s) < 0.8:
        print("  That is far below what the layers allow. Something else is using the cores, so the ratio is void.")
    return rate


def wide(options):
    rounds = [(actions_per_s(options, "aaaa"), actions_per_s(options, "aabb")) for _ in range(options.rounds)]
    one, two = map(statistics.median, zip(*rounds, strict=True))
    print(f"one worker {one:.0f}, two workers {two:.0f} actions a second: {two / one:.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["pace", "wide"])
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--variants", nargs="+", choices=EXPECTED_MS, default=list(EXPECTED_MS))
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--period", default="2ms")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    (pace if options.part == "pace" else wide)(options)


if __name__ == "__main__":
    main()
