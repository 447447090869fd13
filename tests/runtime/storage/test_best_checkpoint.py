"""The best checkpoint, the series of older ones, and resuming from them."""

import json
import os
import shutil
from contextlib import closing
from itertools import count, pairwise
from pathlib import Path

import numpy as np
import pytest

import midstride
from midstride import BadInput
from midstride.runtime.messages import Beat, Checkpoint
from midstride.runtime.storage import checkpoint_files, history
from midstride.runtime.storage import checkpoints as checkpoints_module
from midstride.runtime.storage.checkpoints import Checkpoints
from midstride.runtime.storage.metrics import EpisodeRow
from midstride.runtime.storage.run_folder import is_run_folder
from midstride.runtime.storage.store import Store

from support import toys

RELEASED = Path(__file__).parents[2] / "released"
STEPS = 200


@pytest.fixture(autouse=True)
def quick_files(monkeypatch):
    monkeypatch.setattr(checkpoints_module, "_BLOCK_BYTES", 8000)
    monkeypatch.setattr(os, "fsync", bool)  # it matters only in a power cut


class Run:
    """Plays the supervisor. An episode takes 10 s, and a checkpoint's weights and new rows say when it was made."""

    def __init__(self, folder, **options):
        self.store = Store(folder, **options)
        if folder:
            (folder / "experiment.toml").touch()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.store.close()

    @property
    def seconds(self):
        return self.store.metrics.world_seconds

    def pass_time(self, seconds=10, steps=STEPS, reward=0.0):
        counts = {"world_ns": seconds * 10**9, "steps": steps, "reward": reward}
        self.store.metrics.add(Beat("world", counts, {}, {}))

    def end_episode(self, reward, evaluation=False):
        self.pass_time()
        number = len(self.store.episodes) + (not evaluation)
        self.store.add_episode(EpisodeRow(number, self.seconds, STEPS, STEPS, reward), evaluation)

    def save(self):
        first, when = self.store.checkpoints.saved_rows, np.array([self.seconds])
        rows = {"made": np.full(STEPS, self.seconds)}
        self.store.keep_checkpoint(Checkpoint(0, {}, {"made": when}, {"adam": -when}, 0, first, rows))

    def flush(self):
        counts, digest = dict(self.store.metrics.counts), self.store.checkpoints.weights_sha256
        assert self.store.flush(lambda: {"format": 1, "counts": counts, "weights_sha256": digest})

    def play(self, returns, flush_every=1):
        for number, reward in enumerate(returns, 1):
            self.end_episode(reward)
            self.save()
            if number % flush_every == 0:
                self.flush()
        self.flush()
        return self


def opened(folder, choice):
    checkpoints = Checkpoints(folder / "checkpoints", pytest.fail)
    checkpoints.open(choice)
    return checkpoints


def made(folder, choice):
    return opened(folder, choice).weights["made"][0]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


COLLAPSE = [-900] * 3 + [-100, -110, -120, -130, -140, -150] + [-600] * 21
"""The checkpoint after the sixth episode has the six good ones around it. Their middle four average -125."""


@pytest.mark.parametrize("flush_every", [1, 1000])
def test_the_best_is_in_the_middle_of_the_good_stretch_however_rarely_the_run_writes(tmp_path, flush_every):
    with Run(tmp_path) as run:
        run.play(COLLAPSE, flush_every)
        assert "its return was -125 at 60 s, and is now -600" in run.store.below_best()
        assert "--checkpoint best" in run.store.below_best()
    best = opened(tmp_path, "best")
    assert best.description == "the best checkpoint, from 60 s (return -125)"
    assert run.store.best() == {
        "world_seconds": 60,
        "score": -125,
        "measure": "return",
        "weights_sha256": best.weights_sha256,
    }
    assert (made(tmp_path, "best"), made(tmp_path, "last"), made(tmp_path, 41)) == (60, 300, 40)


def test_a_run_without_a_folder_knows_its_best_too():
    store = Run(None).play(COLLAPSE).store
    assert store.best()["score"] == -125 and "--checkpoint" not in store.below_best()


@pytest.mark.parametrize("wild", [1e9, -1e9, 1e300, 500, float("nan")])
def test_one_wild_return_makes_no_best_and_hides_no_fall(wild):
    for place in range(9, len(COLLAPSE)):
        store = Run(None).play([*COLLAPSE[:place], wild, *COLLAPSE[place + 1 :]]).store
        assert store.best()["world_seconds"] == 60 and store.below_best()


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, n: rng.normal(size=n),
        lambda rng, n: (rng.random(n) < 0.7) * 1.0,
        lambda rng, n: np.r_[-1300, -1100, -400, rng.choice([-1, -120, -240, -360], n, p=[0.15, 0.55, 0.25, 0.05])],
    ],
)
def test_noise_is_not_called_a_fall(draw):
    rng = np.random.default_rng(0)
    alarms = [Run(None).play(draw(rng, length).tolist()).store.below_best() for length in [15, 40, 300] * 30]
    assert sum(map(bool, alarms)) <= 2


def test_a_fall_is_told_after_quick_learning_too():
    """Returns of SAC on Pendulum, whose speed sensor stuck after the eighth episode."""
    learning, stuck = [-1265, -647, -118, -124, -122, -232, -239, -254], [-1542, -1252, -1412, -1195, -1394, -1103]
    assert Run(None).play(learning).store.below_best() is None
    assert Run(None).play(learning + stuck * 2).store.below_best()


def test_evaluations_come_first_and_go_to_the_weights_that_were_evaluated(tmp_path):
    with Run(tmp_path) as run:
        for number, greedy in enumerate([10, 40, 70, 1e9, 10, 10, 10]):
            run.play([number] * 3)  # exploring returns rise throughout
            run.end_episode(greedy, evaluation=True)
        run.play([7])
        best = run.store.best()
    assert (best["measure"], best["score"]) == ("evaluation return", (10 + 40 + 70) / 3)
    assert made(tmp_path, "best") == 110  # the third evaluation ran from 110 s to 120 s


def test_without_episodes_it_goes_by_reward_per_second_and_a_halt_earns_nothing():
    run = Run(None)
    halted, wild = (0, 0.0), (STEPS, 1e30)
    costs = [(STEPS, -10.0 * cost) for cost in [9] * 3 + [2] * 6 + [5] * 20]
    for steps, reward in [*costs[:15], wild, *[halted] * 20, *costs[15:]]:
        run.pass_time(steps=steps, reward=reward)
        run.save()
    assert "its reward per second was -2 at 60 s, and is now -5" in run.store.below_best()


def test_the_series_thins_with_age_within_its_size_and_writes_nothing_twice(tmp_path, monkeypatch):
    write, names = checkpoint_files.write_archive, []
    monkeypatch.setattr(
        checkpoint_files, "write_archive", lambda path, *rest: names.append(path.name) or write(path, *rest)
    )
    with Run(tmp_path) as run:
        times = [entry.world_seconds for entry in run.play(range(400)).store.checkpoints.history.series]
    assert len(names) == len(set(names))
    assert len(times) == 16 and len(list(tmp_path.glob("checkpoints/checkpoint-*"))) <= 16 + 4
    assert all(later - earlier <= 4000 - later + 10 for earlier, later in pairwise([0, *times]))
    assert [made(tmp_path, seconds + 1) for seconds in times] == times
    small = history.History()
    for number in range(50):
        small = small.with_older(history.HistoryEntry(number, 10.0 * number, 100), most_bytes=350)
    assert len(small.series) == 3


def test_a_choice_that_cannot_be_met_says_what_is_kept(tmp_path):
    with Run(tmp_path) as run:
        run.play([1, 2, 3])
    for choice in ("best", 500, -1, float("nan")):
        with pytest.raises(BadInput, match="kept: 10s, 20s, 30s"):
            opened(tmp_path, choice)
    with pytest.raises(BadInput, match="no best checkpoint"):
        opened(RELEASED / "0.2.0" / "wall", "best")


def test_the_best_outlives_a_resume_and_the_last_two_checkpoints(tmp_path):
    with Run(tmp_path) as run:
        run.play(COLLAPSE[:9])
    with Run(tmp_path, resume=True) as run:
        assert run.play([-600] * 40).store.below_best()
    for path in sorted(tmp_path.glob("checkpoints/checkpoint-*"))[-2:]:
        path.write_bytes(b"junk")
    with pytest.raises(BadInput, match="last two checkpoints"):
        Store(tmp_path, resume=True)
    blocks = set(tmp_path.glob("checkpoints/replay-*"))
    with Run(tmp_path, resume=True, checkpoint="best") as run:
        assert run.store.checkpoints.weights["made"] == 60
        run.play([0] * 5)
    assert blocks <= set(tmp_path.glob("checkpoints/replay-*"))


def test_going_back_restores_the_replay_of_then_and_sets_the_rest_aside(tmp_path):
    with Run(tmp_path) as run:
        run.play(COLLAPSE)
    before = contents(tmp_path)
    with Run(tmp_path, resume=True, checkpoint="best") as run:
        saved = run.store.checkpoints.restore()
        assert (saved.weights["made"], saved.state["adam"], run.seconds) == (60, -60, 300)
        assert run.store.below_best() is None and "--checkpoint 300s" in run.store.metrics.notices[-1]
        assert contents(tmp_path) == before
        run.flush()
        assert made(tmp_path, "last") == 60
        run.play([-130] * 60)
    rows = opened(tmp_path, "last").restore().rows["made"]
    assert rows[::STEPS].tolist() == [*range(10, 61, 10), *range(310, 901, 10)]
    abandoned = opened(tmp_path, 300).restore()
    assert abandoned.weights["made"] == 300 and abandoned.rows["made"][::STEPS].tolist() == [*range(10, 301, 10)]


def test_the_experience_and_scores_of_other_code_never_come_back(tmp_path):
    with Run(tmp_path) as run:
        run.play(COLLAPSE)
    with Run(tmp_path, resume=True, keep_experience=False) as run:
        saved = run.store.checkpoints.restore()
        assert (saved.weights["made"], saved.first_row, len(saved.rows["made"])) == (300, 30 * STEPS, 0)
        assert run.store.best() is None
        run.play([-5000] * 12)
        assert (run.store.best()["score"], run.store.below_best()) == (-5000, None)
    assert opened(tmp_path, "last").restore().rows["made"].min() == 310
    for seconds in (60, 300):
        with closing(Store(tmp_path, resume=True, checkpoint=seconds)) as store:
            saved = store.checkpoints.restore()
            assert (saved.weights["made"], len(saved.rows["made"])) == (seconds, 0)


@pytest.mark.parametrize("choice", ["last", "best"])
def test_a_kill_between_any_two_changes_of_the_folder_loses_neither_best_nor_last(tmp_path, monkeypatch, choice):
    with Run(tmp_path / "run") as run:
        run.play(COLLAPSE[:15])
    numbers = count()

    def copying_first(change):
        def changed(path, *arguments, **options):
            shutil.copytree(tmp_path / "run", tmp_path / f"killed-{next(numbers)}")
            return change(path, *arguments, **options)

        return changed

    with monkeypatch.context() as patch, Run(tmp_path / "run", resume=True, checkpoint=choice) as run:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, copying_first(getattr(Path, name)))
        run.play([-50] * 9, flush_every=3)
    bests = set()
    for folder in tmp_path.glob("killed-*"):
        bests.add(made(folder, "best"))
        assert opened(folder, "last").restore().first_row == 0
        assert len(opened(folder, 150).restore().rows["made"]) == 15 * STEPS
    assert min(bests) == 60 and max(bests) > 150


class Tiring(toys.Counter):
    """Pays for 40 episodes, and then no more."""

    episodes = 0

    def reset(self, now, rng):
        super().reset(now, rng)
        self.episodes += 1

    def read(self, now):
        return super().read(now)._replace(reward=float(self.episodes <= 40))


def test_a_real_run_keeps_the_weights_from_before_its_fall(tmp_path):
    tables = toys.tables(length=50) | {"world": {"kind": f"{__name__}:Tiring", "options": {"length": 50}}}
    summary = toys.play(None, tables, episodes=100, out=tmp_path).summary
    best = opened(tmp_path, "best")
    assert 0 < best.weights["seen"] < 40 * 50 and summary["best"]["weights_sha256"] == best.weights_sha256
    assert "return was 50" in summary["below_best"]
    assert "well below its best" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("emptied", [False, True])
def test_resume_without_the_checkpoints_is_refused_and_changes_nothing(tmp_path, emptied):
    toys.play(episodes=4, out=tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    if emptied:
        (tmp_path / "checkpoints").mkdir()
    before = contents(tmp_path)
    with pytest.raises(BadInput, match="checkpoints is missing or empty"):
        midstride.resume(tmp_path, episodes=2, quiet=True)
    assert contents(tmp_path) == before


def test_a_users_project_is_not_resumed(tmp_path):
    (tmp_path / "experiment.toml").write_text("# mine")
    (tmp_path / "checkpoints").mkdir()  # of some other tool
    with pytest.raises(BadInput, match="not a run's folder"):
        Store(tmp_path, resume=True)
    assert contents(tmp_path) == {tmp_path / "experiment.toml": b"# mine"}
    (tmp_path / "device.json").write_text(json.dumps({"format": 1, "action_space": {}}))
    assert is_run_folder(tmp_path)  # as a kill before the first summary leaves it
