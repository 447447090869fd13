"""Each bundled example learns, when copied out with `init` and run on the virtual clock."""

from statistics import fmean

import pytest

import midstride
from midstride.config.load import examples

# A full search drives well from the first episode, so only a small one shows what the network has learned.
SMALL_SEARCH = {"run.episodes": 500, "agent.budget": 4}
CASES = {
    # The changes, and a return that the first fifth of the episodes stays below and the last fifth exceeds.
    "cartpole": ({"run.steps": 3000}, 80),
    "cliff-walking": ({"run.episodes": 100}, -100),
    "critterbot": ({"run.episodes": 100}, -80),
    "mountain-car": ({"run.episodes": 100}, -175),
    "own-agent": ({"run.episodes": 300}, 170),
    "own-device": ({"run.steps": 2000, "world.time_limit": "10s"}, -18),
    "own-model": (SMALL_SEARCH, -70),
    "pendulum": ({"run.steps": 1800}, -600),
    "pendulum-pipeline": ({"run.steps": 4000}, -500),
    "racecar": (SMALL_SEARCH, -67),
    "temporl-grid": ({"run.episodes": 1000, "agent.epsilon_episodes": 1000}, 0.5),
    "wrapped-agent": ({"run.episodes": 12}, -600),
}
SLOW = ("own-agent", "own-device", "pendulum", "pendulum-pipeline", "wrapped-agent")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name in SLOW else ()) for name in examples()]
)
def test_a_copy_of_an_example_learns_by_itself(name, tmp_path):
    changes, mark = CASES[name]
    experiment = midstride.init(name, tmp_path)[0]
    returns = midstride.run(experiment, clock="virtual", set=changes, out=False, quiet=True).returns
    fifth = max(len(returns) // 5, 1)
    assert fmean(returns[:fifth]) < mark < fmean(returns[-fifth:])
