"""Checkpoints and the store, on real files."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import closing
from itertools import count

import numpy as np
import pytest

import midstride
from midstride import BadInput
from midstride.runtime.messages import Checkpoint
from midstride.runtime.storage import archives, checkpoint_files, files, replay_blocks
from midstride.runtime.storage import checkpoints as module
from midstride.runtime.storage import store as store_module
from midstride.runtime.storage.checkpoints import Checkpoints
from midstride.runtime.storage.metrics import EpisodeRow
from midstride.runtime.storage.run_folder import read_episodes
from midstride.runtime.storage.store import Store

from support import toys

CAPACITY = 1000
LATE_FAULT = {"kind": "kill", "node": "actor", "at": "1h"}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(module, "_BLOCK_BYTES", 800)  # 100 rows


def keep(checkpoints, written, first=None, capacity=CAPACITY):
    """A checkpoint in which every value tells how many rows had been written."""
    oldest = max(0, written - capacity)
    first = max(checkpoints.saved_rows, oldest) if first is None else first
    weights, state = {"w": np.full(3, written, np.float32)}, {"adam": np.full((2, 2), written)}
    rows = {"number": np.arange(first, written)}
    checkpoints.keep(Checkpoint(0, {"written": written}, weights, state, oldest, first, rows), {})


def saved_up_to(folder, *counts):
    checkpoints = Checkpoints(folder, print)
    for written in counts:
        keep(checkpoints, written)
        checkpoints.write()
    return checkpoints


def reopen(folder):
    """How many rows had been written, those that are there, and what the user is told."""
    notices = []
    checkpoints = Checkpoints(folder, notices.append)
    checkpoints.open()
    saved = checkpoints.restore()
    written = saved.details["written"]
    assert (saved.weights["w"] == written).all()
    assert (saved.state["adam"] == written).all()
    numbers = saved.rows["number"].tolist()
    assert numbers == list(range(saved.first_row, written))
    return written, numbers, notices


def assert_whole(folder, *allowed):
    written, rows, notices = reopen(folder)
    assert written in allowed
    assert rows == list(range(rows[0], written))
    assert rows[0] <= max(0, written - CAPACITY)
    assert not notices
    return written


def test_bytes_written_and_files_kept_do_not_grow_with_replay(tmp_path, monkeypatch):
    sizes = []
    monkeypatch.setattr(os, "fsync", lambda file: os.path.isfile(file) and sizes.append(os.fstat(file).st_size))  # noqa: PTH113
    checkpoints, costs, file_counts = Checkpoints(tmp_path, print), [], []
    for written in range(50, 10_001, 50):
        keep(checkpoints, written)
        checkpoints.write()
        costs.append(sum(sizes))
        file_counts.append(len(list(tmp_path.iterdir())))
        sizes.clear()
    assert 0 < max(costs[-20:]) <= max(costs[22:42]) * 1.02 < 8 * CAPACITY / 2
    assert max(file_counts) <= CAPACITY // 100 + 4
    assert_whole(tmp_path, 10_000)


def test_a_checkpoint_that_answers_old_orders_loses_no_rows(tmp_path):
    checkpoints = saved_up_to(tmp_path, 150, 330)
    keep(checkpoints, 360, first=150)
    checkpoints.write()
    assert_whole(tmp_path, 360)


def die_at_line(number):
    """SIGKILL this process before that many more lines of the saving code have run."""
    lines = count()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in {
            it.__file__ for it in (module, checkpoint_files, replay_blocks, files, archives)
        }:
            return None
        if event == "line" and next(lines) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    sys.settrace(trace)


@pytest.mark.slow
def test_a_process_killed_at_any_line_of_a_save_leaves_a_whole_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", bool)  # it matters only in a power cut
    outcomes = []
    for number in count():
        folder = tmp_path / str(number)
        checkpoints = saved_up_to(folder, 500, 1000, 1520)
        keep(checkpoints, 2010)
        if not (child := os.fork()):
            die_at_line(number)
            try:
                checkpoints.write()
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1]
        outcomes.append(assert_whole(folder, 1520, 2010))
        resumed = Checkpoints(folder, print)
        resumed.open()
        keep(resumed, 2500)
        resumed.write()
        assert_whole(folder, 2500)
        assert not list(folder.glob(".*"))
        if not killed:
            break
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(1520), outcomes.count(2010)) > 10


def test_any_damage_to_the_newest_falls_back_and_says_so_or_changes_nothing(tmp_path):
    saved_up_to(tmp_path, 130, 160)
    newest, rng, fallbacks = max(tmp_path.glob("checkpoint-*")), random.Random(0), 0
    whole = newest.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 1 << rng.randrange(8)]) + whole[i + 1 :] for i in range(len(whole))]
    for contents in [*flipped, *(whole[:length] for length in range(0, len(whole), 37)), bytes(len(whole))]:
        newest.write_bytes(contents)
        written, rows, notices = reopen(tmp_path)
        assert rows == list(range(written))
        assert len(notices) == (written == 130)
        assert all("Falling back" in notice for notice in notices)
        fallbacks += len(notices)
    assert fallbacks > len(whole) / 2


def test_a_damaged_block_costs_only_older_rows_and_the_numbering_goes_on(tmp_path):
    saved_up_to(tmp_path, 100, 200, 300)
    *_, middle, last = sorted(tmp_path.glob("replay-*"))
    middle.write_bytes(b"")
    _, rows, (notice,) = reopen(tmp_path)
    assert rows == list(range(200, 300))
    assert middle.name in notice
    last.unlink()
    assert f"{last.name} is missing" in reopen(tmp_path)[2][0]
    checkpoints = Checkpoints(tmp_path, print)
    checkpoints.open()
    saved = checkpoints.restore()
    assert (saved.first_row, len(saved.rows["number"])) == (300, 0)


def test_no_whole_checkpoint_and_a_later_format_are_refused(tmp_path):
    saved_up_to(tmp_path, 10)
    (path,) = tmp_path.iterdir()
    archives.write_archive(path, {"format": checkpoint_files.FORMAT + 1}, {})
    with pytest.raises(BadInput, match="Upgrade midstride"):
        reopen(tmp_path)
    path.write_bytes(b"junk")
    with pytest.raises(BadInput, match="Every checkpoint"):
        reopen(tmp_path)
    assert path.exists()


def test_a_pickled_array_is_never_loaded(tmp_path):
    np.savez(tmp_path / "checkpoint-000000001.npz", **{"weights/w": np.array([print], object)})
    with pytest.raises(files.Damaged, match="pickle"):
        archives.read_archive(tmp_path / "checkpoint-000000001.npz")


def test_saves_that_fail_at_random_lose_nothing_and_leave_no_stray_file(tmp_path, monkeypatch):
    rng, checkpoints, on_disk = random.Random(1), saved_up_to(tmp_path, 10), 10

    def sometimes_full(_):
        if rng.random() < 0.3:
            raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "fsync", sometimes_full)
    for written in range(80, 6000, 70):
        keep(checkpoints, written)
        try:
            checkpoints.write()
        except OSError:
            assert_whole(tmp_path, on_disk)
        else:
            on_disk = assert_whole(tmp_path, written)
        assert len(list(tmp_path.iterdir())) < 20


def test_two_processes_cannot_own_a_folder_and_a_killed_owner_frees_it(tmp_path):
    code = "import sys, midstride.runtime.storage.store as s; s.Store(s.Path(sys.argv[1])); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        owner.stdout.readline()
        (tmp_path / "experiment.toml").touch()
        (tmp_path / "episodes.csv").write_text("episode,world_seconds,steps,decisions,return\n")
        with pytest.raises(BadInput, match="Another process"):
            Store(tmp_path, resume=True)
        owner.kill()
    Store(tmp_path, resume=True).close()


def test_half_a_row_is_dropped_and_a_removed_log_begins_again(tmp_path):
    path, row = tmp_path / "episodes.csv", EpisodeRow(1, 0.5, 3, 2, -1.25)
    path.write_text("episode,world_seconds,steps,decisions,return\n1,0.5,3,2,-1.25\n2,0.7")
    (tmp_path / "experiment.toml").touch()
    with closing(Store(tmp_path, resume=True)) as store:
        for expected in ([row, row], [row]):
            store.add_episode(row, evaluation=False)
            assert store.flush(dict)
            assert read_episodes(path) == expected
            path.unlink()
        assert (list(store.episodes), store.episodes[-1], store.episodes[::2]) == ([row] * 3, row, [row] * 2)


def test_a_write_that_hangs_is_counted_and_shown(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "STALL_S", 0.05)
    os.mkfifo(tmp_path / ".summary.json.partial")  # opening it waits for a reader
    with closing(Store(tmp_path)) as store:
        writing = threading.Thread(target=store.flush, args=(dict,), daemon=True)
        writing.start()
        while not store.trouble:
            store.watch_disk()
            time.sleep(0.01)
        (tmp_path / ".summary.json.partial").read_bytes()
        writing.join()
        assert store.flush(dict)
        assert (store.trouble, store.metrics.counts["saves_failed"]) == ("", 1)
    stalled, resumed = (json.loads(line)["text"] for line in (tmp_path / "events.jsonl").read_text().splitlines())
    assert "does not answer" in stalled
    assert resumed == "Saving has resumed."


def test_only_the_scratch_folders_of_dead_processes_are_swept():
    code = f"import {files.__name__} as f\nwith f.scratch_folder() as folder: print(folder, flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as owner:
        folder = files.Path(owner.stdout.readline().strip())
        files.sweep_scratch()
        assert folder.exists()
        owner.kill()
    with files.scratch_folder() as own:
        assert not folder.exists()
    assert not own.exists()


@pytest.mark.parametrize("gone", [[], ["summary.json"], ["checkpoints", "summary.json", "episodes.csv"]])
def test_resume_goes_on_from_whatever_a_kill_left(tmp_path, gone):
    toys.play(episodes=4, out=tmp_path)
    subprocess.run(["rm", "-rf", "--", "nothing", *gone], cwd=tmp_path, check=True)
    result = midstride.resume(tmp_path, episodes=2, quiet=True)
    total = 2 if "episodes.csv" in gone else 6
    assert [row.episode for row in read_episodes(tmp_path / "episodes.csv")] == list(range(1, total + 1))
    assert result.summary["steps"] == 5 * total
    assert result.weights["seen"] == (10 if "checkpoints" in gone else 30)


def test_a_resumed_learner_is_the_one_that_stopped_and_gives_the_same_actions(tmp_path):
    def held(drive):
        if drive.over:
            saves.append(drive.store.checkpoints.restore())

    saves, options = [], {"quiet": True, "watch": held}
    changes = {"agent.updates_per_step": 1, "agent.replay_size": 250, "agent.warmup": 20}
    midstride.run("Pendulum-v1", clock="virtual", steps=300, out=tmp_path, set=changes, **options)
    before = midstride.eval(tmp_path, episodes=1, quiet=True).returns
    # With nothing let through to it, the new learner can only save what it restored.
    deaf = [{"kind": "loss", "node": "actor", "at": "0s"}]
    midstride.resume(tmp_path, duration=0.001, set={"faults": deaf}, **options)
    first, second = saves
    assert second.details["gauges"]["updates"] == first.details["gauges"]["updates"] > 250
    assert second.details["random"] == first.details["random"]
    np.testing.assert_equal((second.weights, second.state, second.rows), (first.weights, first.state, first.rows))
    assert midstride.eval(tmp_path, episodes=1, quiet=True).returns == before


def test_only_the_newest_checkpoint_stays_in_memory(tmp_path):
    checkpoints = saved_up_to(tmp_path, 100)
    earlier = weakref.ref(checkpoints.weights["w"])
    keep(checkpoints, 200)
    assert earlier() is None


def test_the_newest_rows_are_restored_without_reading_the_older(tmp_path):
    checkpoints = saved_up_to(tmp_path, *range(100, 1000, 100), 950)
    min(tmp_path.glob("replay-*")).unlink()
    for count_wanted in (10, 50, 230):
        saved = checkpoints.restore(most_rows=count_wanted)
        assert saved.rows["number"].tolist() == list(range(saved.first_row, 950)) == list(range(950))[-count_wanted:]


@pytest.mark.parametrize("array", [np.float32(2), np.zeros((0, 3)), np.arange(6).reshape(2, 3).T, np.array([True])])
def test_numpy_reads_any_array_of_an_archive(tmp_path, array):
    archives.write_archive(tmp_path / "a.npz", {}, {"group": {"name": array}})
    for found in (
        np.load(tmp_path / "a.npz")["group/name"],
        archives.read_archive(tmp_path / "a.npz")[1]["group"]["name"],
    ):
        np.testing.assert_array_equal(found, array, strict=True)


@pytest.mark.parametrize(("tiles", "faults", "made"), [(2, [], 11), (100, [], 2), (100, [LATE_FAULT], 11)])
def test_a_simulation_without_faults_saves_a_large_table_more_rarely(tmp_path, tiles, faults, made):
    """One every 2 s, and one at the end. 100 tiles make 4.8 MB, which takes 2,400 steps and updates to earn."""
    changes = {"perception.tiles": tiles, "perception.tilings": 10, "faults": faults}
    toys.play(changes, "mountain-car", duration=12 if made == 2 else 21, out=tmp_path)
    assert max(tmp_path.glob("checkpoints/checkpoint-*")).stem == f"checkpoint-{made:09}"


def test_a_run_frees_the_memory_of_earlier_ones(monkeypatch):
    held = []
    toys.play(steps=5, watch=lambda drive: held.append(weakref.ref(drive.store)))
    monkeypatch.setattr("midstride.running.memory._MOST_GARBAGE_BYTES", -(2**40))
    toys.play(steps=5)
    assert held[0]() is None
