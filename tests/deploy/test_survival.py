"""Real runs that are interrupted, killed, confined, or given a disk that fills. Waits are generous."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import midstride
from midstride.deploy.processes import alive
from midstride.runtime.storage.run_folder import read_episodes, read_summary

from support.processes import MIDSTRIDE, WITH_TOYS, wait_for

pytestmark = pytest.mark.slow
EXPERIMENT = """
[world]
kind = "support.toys:Counter"
options.length = 20
[agent]
kind = "support.toys:echo"
[run]
checkpoint_every = "200ms"
"""


@contextmanager
def running(tmp_path, *options, before=(), more=""):
    """A run in tmp_path/out. At the end it is killed if it must be, and none of its processes may be left."""
    (tmp_path / "toy.toml").write_text(EXPERIMENT + more)
    command = [*before, *MIDSTRIDE, "run", "toy.toml", "--out", "out", *options]
    run = psutil.Popen(command, env=WITH_TOYS, cwd=tmp_path, stderr=subprocess.PIPE, start_new_session=True)
    with run:
        try:
            yield run
        finally:
            with suppress(psutil.NoSuchProcess):
                run.kill()


def interrupt(run):
    family = run.children(recursive=True)
    os.killpg(run.pid, signal.SIGINT)
    errors = run.communicate(timeout=90)[1].decode()
    assert run.returncode == 0, errors
    assert "Traceback" not in errors
    wait_for(lambda: not any(map(alive, family)), 10)


def named(run, prefix):
    with suppress(psutil.NoSuchProcess):
        return [child for child in run.children(recursive=True) if child.name().startswith(prefix)]


@pytest.mark.parametrize("once", ["gcs_server", "ray::WorkerActor"])
def test_ctrl_c_during_start_up_leaves_nothing_running_and_a_folder_that_resumes(tmp_path, once):
    with running(tmp_path) as run:
        wait_for(lambda: named(run, once))
        interrupt(run)
    assert read_summary(tmp_path / "out")["status"] == "stopped"
    assert len(midstride.resume(tmp_path / "out", episodes=2, clock="virtual", quiet=True).episodes) >= 2


def test_a_killed_driver_leaves_no_frozen_worker_and_no_scratch_folder(tmp_path):
    with running(tmp_path, "--set", "run.patience=1min") as run:
        wait_for(lambda: read_summary(tmp_path / "out").get("weights_sha256"))
        (raylet,), family = named(run, "raylet"), run.children(recursive=True)
        home = Path(raylet.environ()["HOME"])
        os.kill(read_summary(tmp_path / "out")["workers"]["actor"]["pid"], signal.SIGSTOP)
    wait_for(lambda: not any(map(alive, family)), 30)
    assert home.name.startswith("midstride-")
    assert not home.exists()


def test_workers_that_outlive_rays_head_stop_and_save(tmp_path):
    with running(tmp_path, "--set", "run.checkpoint_every=1h") as run:
        wait_for(lambda: read_summary(tmp_path / "out").get("samples"))
        named(run, "gcs_server")[0].kill()
        assert run.wait(90) == 1
    summary = read_summary(tmp_path / "out")
    assert "Ray" in summary["cause"]
    assert summary["weights_sha256"]


def test_sigkill_at_any_moment_leaves_a_folder_that_resumes(tmp_path):
    """On the virtual clock, so that many more episodes and checkpoints pass in each second."""
    out, steps = tmp_path / "out", 0
    with running(tmp_path, "--clock", "virtual"):
        wait_for((out / "experiment.toml").exists)
    command = [*MIDSTRIDE, "resume", out]
    for number in range(6):
        with subprocess.Popen(command, env=WITH_TOYS, stderr=subprocess.DEVNULL) as resumed:
            try:  # the store is part way through a flush when the episodes grow
                wait_for(lambda: len(read_episodes(out / "episodes.csv")) * 20 > steps)  # noqa: B023
                time.sleep(number * 0.002)
            finally:
                resumed.kill()
        steps = len(read_episodes(out / "episodes.csv")) * 20
    result = midstride.resume(out, episodes=1, quiet=True)
    assert [row.episode for row in result.episodes] == list(range(1, steps // 20 + 2))
    assert result.weights["seen"] == result.summary["samples"] >= 20


@pytest.mark.parametrize("placement", ["separate", "inline"])
def test_a_spinning_policy_is_replaced_on_a_single_core(tmp_path, placement):
    """Inline, it spins at the world's real-time priority, and the supervisor gets only what the kernel holds back."""
    core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    spin = '[[faults]]\nkind = "spin"\nnode = "actor"\nat = "1s"\nduration = "20s"\n'
    with running(tmp_path, "--set", f"run.placement={placement}", "--steps", "300", before=core, more=spin) as run:
        assert run.wait(120) == 0
    workers = read_summary(tmp_path / "out")["workers"]
    assert workers["world" if placement == "inline" else "actor"]["restarts"] == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount a small file system that only the run sees")
def test_a_disk_that_really_fills_leaves_control_alone_and_saving_resumes(tmp_path):
    (tmp_path / "out").mkdir()
    mounted = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=2m none out && exec "$@"', "-"]
    with running(tmp_path, before=mounted) as run:
        out = Path(f"/proc/{run.pid}/root{tmp_path}/out")
        wait_for(lambda: read_summary(out).get("weights_sha256"))
        with (out / "ballast").open("wb", buffering=0) as ballast:
            for _ in range(300):  # for three seconds, take each page that comes free
                with suppress(OSError):
                    ballast.write(bytes(2**21))
                time.sleep(0.01)
        stale = read_summary(out)
        (out / "ballast").unlink()
        summary = wait_for(lambda: (now := read_summary(out))["counts"].get("saves_failed") and now)
        wait_for(lambda: "Saving has resumed" in (out / "events.jsonl").read_text())
        events = [json.loads(line)["text"] for line in (out / "events.jsonl").read_text().splitlines()]
        episodes = read_episodes(out / "episodes.csv")
        interrupt(run)
    assert summary["steps"] > stale["steps"] + 100
    assert any("No space left" in text for text in events)
    assert not any(worker["restarts"] for worker in summary["workers"].values())
    assert [row.episode for row in episodes] == list(range(1, len(episodes) + 1))
    assert len(episodes) >= summary["episodes"]
