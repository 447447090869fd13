"""Each emulated robot learns the task that `midstride init` writes, unedited, on the wall clock.

It has learned when its error over 10 episodes, while still exploring, is a third of what it would be standing still.

    python benchmarks/serial_learning.py [KIND...] [--seed N]
"""

import argparse
import tempfile
from types import SimpleNamespace

import numpy as np

import midstride
from midstride.config.load import draft
from midstride.config.usercode import load
from midstride.runtime.durations import parse_seconds

EPISODES = 10
LONGEST_S = 180


def standing_still(experiment, task):
    episode_s = parse_seconds(draft(experiment).tables["world"]["time_limit"])
    rng = np.random.default_rng(0)
    goal = load(f"{task}:goal")
    reward = load(f"{task}:reward")
    return episode_s * np.mean([reward(SimpleNamespace(position=0, speed=0, goal=goal(rng))) for _ in range(10_000)])


def learn(kind, seed):
    with tempfile.TemporaryDirectory() as folder:
        experiment, task, *_ = midstride.init(kind, folder, emulator=True)
        still = standing_still(experiment, task)

        def recent(episodes):
            return np.mean([row.reward for row in episodes[-EPISODES:]]) if len(episodes) >= EPISODES else -np.inf

        def stop_once_learned(session):
            if recent(session.store.episodes) >= still / 3:
                session.stop()

        result = midstride.run(
            experiment, duration=LONGEST_S, seed=seed, out=False, arm=True, quiet=True, watch=stop_once_learned
        )
    summary = result.summary
    final = recent(result.episodes)
    print(
        f"{kind}, seed {seed}: {'learned' if final >= still / 3 else 'NOT learned'} after "
        f"{summary['wall_seconds']:.0f} s; return {final:.2f}, against {still:.2f} standing still; "
        f"{summary['on_time']:.1%} on time; {summary['updates']} updates; {summary['counts'].get('halts', 0):.0f} halts"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["arduino", "dynamixel"])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for kind in arguments.kinds:
        learn(kind, arguments.seed)
