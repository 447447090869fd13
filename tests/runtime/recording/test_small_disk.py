"""The recording gives way to checkpoints, and says when it has dropped its start."""

import json
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import midstride
from midstride.runtime.storage.checkpoints import Checkpoints

from support import toys
from support.recorded import wanderer

ON_SMALL_DISK = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=6m none disk && exec "$@"', "-"]
SCRIPT = """
import shutil, sys, midstride
from support import recorded

def crowd(drive):
    if sys.argv[1] == "crowded" and drive.store.metrics.counts["steps"] > 3000:
        with open("disk/theirs", "ab", buffering=0) as file:
            free = shutil.disk_usage("disk").free
            file.write(bytes(min(free, 4_000_000 - file.tell())))

open("disk/theirs", "wb").write(b"mine")
tables = {"world": recorded.wanderer("support.recorded:Noisy")["world"], "agent": {"kind": "test_small_disk:hoarder"}}
midstride.run(tables, clock="virtual", steps=9000, out="disk/run", quiet=True, watch=crowd)
shutil.copytree("disk", "copy")
"""


def hoarder(problem, rng):
    """An agent with a replay of 100 bytes a step, which makes 0.9 MB by the end."""
    from midstride.learners.deep.replay import ReplayBuffer

    class Hoarder(toys.Listener):
        replay = ReplayBuffer(10, 1, 10_000)

        def observe(self, step):
            self.seen += 1
            self.replay.add(step._replace(state=step.state[:10], next_state=step.next_state[:10]), step.choice.action)

    return midstride.Agent(toys.Echo(0.1, 1), Hoarder())


def can_mount():
    return shutil.which("unshare") and not subprocess.run(["unshare", "--mount", "true"], check=False).returncode


@pytest.mark.skipif(not can_mount(), reason="needs a mount namespace")
@pytest.mark.parametrize("others", ["alone", "crowded"])
def test_on_a_small_disk_the_last_checkpoint_and_all_experience_are_saved(tmp_path, others):
    (tmp_path / "disk").mkdir()
    here = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (here, here.parents[1])))}
    command = [*ON_SMALL_DISK, sys.executable, "-c", SCRIPT, others]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=100)
    folder = tmp_path / "copy" / "run"
    checkpoints = Checkpoints(folder / "checkpoints", pytest.fail)
    checkpoints.open()
    assert checkpoints.weights["seen"] == len(checkpoints.restore().rows["reward"]) == 9000
    assert (tmp_path / "copy" / "theirs").read_bytes().startswith(b"mine")
    assert "the recording drops its start" in (folder / "events.jsonl").read_text()
    if others == "alone":
        assert "The recording lacks the first" in (folder / "report.html").read_text()
        with pytest.warns(UserWarning, match="lacks the first"):
            assert midstride.read(folder).steps["world_seconds"][-1] > 89
    else:
        assert "The recording was dropped" in (folder / "report.html").read_text()
        with pytest.raises(midstride.BadInput, match="no recording left"):
            midstride.read(folder)


def test_a_checkpoint_that_does_not_fit_takes_the_room_of_the_oldest_recording(tmp_path, monkeypatch):
    """As under a quota, which the disk's free space does not show."""
    toys.play(steps=20, out=tmp_path)
    midstride.resume(tmp_path, steps=20, quiet=True)
    oldest, second = sorted(tmp_path.glob("recording/*"))
    write = midstride.runtime.storage.checkpoint_files.write_archive

    def within_quota(*arguments):
        if oldest.exists():
            raise OSError(122, "Disk quota exceeded")
        write(*arguments)

    monkeypatch.setattr("midstride.runtime.storage.checkpoint_files.write_archive", within_quota)
    result = midstride.resume(tmp_path, steps=20, quiet=True)
    assert second.exists() and not result.summary["counts"].get("saves_failed")
    assert any("drops its start" in notice for notice in result.summary["notices"])


def test_a_recording_that_outgrows_its_bound_says_so_everywhere(tmp_path):
    toys.play({"run.recording": "1MB"}, wanderer("support.recorded:Noisy"), steps=100, out=tmp_path)
    with warnings.catch_warnings(action="error"):
        assert midstride.read(tmp_path).missing_seconds == 0
    assert "lacks" not in (tmp_path / "report.html").read_text()
    midstride.resume(tmp_path, steps=2000, quiet=True)
    (notice,) = json.loads((tmp_path / "summary.json").read_text())["notices"]
    assert "reached its 1 MB" in notice
    with pytest.warns(UserWarning, match="lacks the first"):
        recording = midstride.read(tmp_path)
    assert recording.missing_seconds == pytest.approx(recording.steps["world_seconds"][0], abs=1.1)
    assert f"lacks the first {recording.missing_seconds:.1f} s" in (tmp_path / "report.html").read_text()
