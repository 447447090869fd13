"""What a run prints as it ends."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from support import toys
from support.recorded import midstride_command


class Glitching(toys.Counter):
    """Its readings and rewards are noise below 1. The 300th of whichever is named `wild` is a billion."""

    observation_space = Box(-np.inf, np.inf, (1,))

    def __init__(self, wild):
        super().__init__(length=50)
        self.wild = wild

    def reset(self, now, rng):
        super().reset(now, rng)
        self.rng = rng

    def read(self, now):
        sample = super().read(now)
        values = {"readings": self.rng.random(), "rewards": self.rng.random()}
        if self.reads == 300:
            values[self.wild] = 1e9
        return sample._replace(observation=[values["readings"]], reward=values["rewards"])


def last_lines(tmp_path, wild):
    experiment = tmp_path / "glitching.toml"
    experiment.write_text(
        f'[world]\nkind = "{__name__}:Glitching"\noptions = {{ wild = "{wild}" }}\n'
        '[agent]\nkind = "sac"\nhidden = 16\nbatch = 8\nupdates_per_step = 1\n'
    )
    done = midstride_command("run", experiment, "--clock", "virtual", "--steps", 600, "--out", tmp_path / "run")
    assert done.exit_code == 0, done.output
    return done.stdout.splitlines()[-2:]


@pytest.mark.parametrize("wild", ["readings", "rewards"])
def test_a_wild_value_is_counted(tmp_path, wild):
    figures, ending = last_lines(tmp_path, wild)
    assert figures.endswith(f"| faults wild {wild} 1")
    assert ending == f"Finished. Results and report.html are in {tmp_path / 'run'}"


def test_a_steady_run_ends_with_no_warning(tmp_path):
    figures, _ = last_lines(tmp_path, "nothing")
    assert "600 steps, 12 episodes |" in figures and "faults" not in figures
