"""`--checkpoint best|last|TIME` on the command line, for a run that was good at first and then fell."""

import json
import shutil

import numpy as np
import pytest

import midstride
from midstride.runtime.arrays import sha256

from support import toys
from support.recorded import midstride_command

EPISODE_STEPS = 50
GOOD_EPISODES = 40
EPISODES = 100


class Tiring(toys.Counter):
    """Pays 1 a step in its first episodes, and then nothing."""

    episodes = 0

    def reset(self, now, rng):
        super().reset(now, rng)
        self.episodes += 1

    def read(self, now):
        return super().read(now)._replace(reward=float(self.episodes <= GOOD_EPISODES))


def hash_after(transitions):
    """The toy learner's only weight counts its transitions, so the hash says which checkpoint was taken."""
    return sha256({"seen": np.array([float(transitions)])})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The run's folder, and what `run` printed."""
    folder = tmp_path_factory.mktemp("tiring")
    experiment = folder / "tiring.toml"
    experiment.write_text(
        f'[world]\nkind = "{__name__}:Tiring"\noptions = {{ length = {EPISODE_STEPS} }}\n'
        '[agent]\nkind = "support.toys:echo"\n[run]\nclock = "virtual"\n'
    )
    done = midstride_command("run", experiment, "--episodes", EPISODES, "--out", folder / "run")
    assert done.exit_code == 0, done.output
    return folder / "run", done.stdout


@pytest.fixture(params=["best", "last", "30s"])
def case(request, trained, tmp_path):
    """A copy of the run, a choice, and the transitions that the chosen checkpoint had seen."""
    folder = shutil.copytree(trained[0], tmp_path / "run")
    candidates = {
        "best": range(1, GOOD_EPISODES * EPISODE_STEPS),
        "last": [EPISODES * EPISODE_STEPS],
        "30s": range(2400, 3600),  # at 100 Hz. The nearest that is still kept is taken
    }[request.param]
    return folder, request.param, candidates


def printed_hash(output):
    return output.partition("Weights' SHA-256: ")[2].split()[0]


def test_eval_prints_the_hash_of_the_chosen_weights(case):
    folder, choice, candidates = case
    plain = midstride_command("eval", folder, "--checkpoint", choice, "--steps", 5)
    as_json = midstride_command("eval", folder, "--checkpoint", choice, "--steps", 5, "--json")
    assert printed_hash(plain.stdout) == json.loads(as_json.stdout)["weights_sha256"]
    assert printed_hash(plain.stdout) in map(hash_after, candidates)


def test_export_writes_the_chosen_weights_and_prints_their_hash(case):
    folder, choice, candidates = case
    done = midstride_command("export", folder, "--checkpoint", choice)
    with np.load(done.stdout.strip()) as archive:
        (seen,) = archive["weights/seen"]
    assert seen in candidates
    assert printed_hash(done.stderr) == hash_after(seen)


def final_hash(folder):
    return json.loads((folder / "summary.json").read_text())["weights_sha256"]


def chosen_transitions(folder, choice):
    return midstride.eval(folder, checkpoint=choice, steps=1, quiet=True).weights["seen"][0]


def test_resume_goes_on_from_the_chosen_weights(case):
    folder, choice, _ = case
    before = chosen_transitions(folder, choice)
    assert midstride_command("resume", folder, "--checkpoint", choice, "--steps", 7).exit_code == 0
    assert final_hash(folder) == hash_after(before + 7)


def test_init_from_starts_from_the_chosen_weights(case, trained, tmp_path):
    folder, choice, _ = case
    options = ["--init-from", folder, "--checkpoint", choice, "--steps", 7, "--out", tmp_path / "new"]
    done = midstride_command("run", trained[0].parent / "tiring.toml", *options)
    assert f"Starting from the agent of {folder}" in done.stdout
    assert final_hash(tmp_path / "new") == hash_after(chosen_transitions(folder, choice) + 7)


@pytest.mark.parametrize("command", ["eval", "export", "resume"])
def test_a_choice_that_names_no_checkpoint_is_refused(trained, command):
    refusal = midstride_command(command, trained[0], "--checkpoint", "first").exception
    assert isinstance(refusal, midstride.BadInput) and "Give best, last, or a world time" in str(refusal)


def test_the_last_lines_say_that_the_run_ended_below_its_best(trained):
    *_, fall, ending = trained[1].splitlines()
    assert fall.startswith("The run is well below its best") and f"return was {EPISODE_STEPS} " in fall
    assert "--checkpoint best" in fall
    assert ending.startswith("Finished.")
