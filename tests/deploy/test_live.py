"""Real Ray actors and sockets. Waits are generous: speed belongs to the benchmarks."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import midstride
from midstride.deploy.processes import alive
from midstride.runtime.clocks.cores import claim_cores
from midstride.runtime.storage.run_folder import read_summary

from support import toys
from support.processes import MIDSTRIDE, WITH_TOYS, run_midstride, wait_for

COMMAND = [*MIDSTRIDE, "run"]


def test_four_actors_learn_on_loopback_and_ctrl_c_saves_and_leaves_nothing(tmp_path):
    home, out = tmp_path / "home", tmp_path / "out"
    home.mkdir()
    arguments = [*COMMAND, "Pendulum-v1", "--period", "10ms", "--out", out, "--set", "agent.updates_per_step=1"]
    environment = os.environ | {"HOME": str(home)}
    with subprocess.Popen(arguments, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True) as run:
        try:
            wait_for(lambda: read_summary(out).get("updates", 0) > 150 or run.poll() is not None)
            live, family = read_summary(out), psutil.Process(run.pid).children(recursive=True)
            sockets = [socket for process in [psutil.Process(run.pid), *family] for socket in process.net_connections()]
            titles = [psutil.Process(worker["pid"]).cmdline()[0] for worker in live["workers"].values()]
        finally:
            os.killpg(run.pid, signal.SIGINT)
            errors = run.communicate(timeout=90)[1]
    assert run.returncode == 0, errors
    assert list(live["workers"]) == ["world", "perception", "actor", "learner"]
    assert len({worker["pid"] for worker in live["workers"].values()}) == 4
    assert all(title.startswith("ray::") for title in titles)
    assert {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets} == {"127.0.0.1"}
    final = read_summary(out)
    assert (live["status"], final["status"]) == ("running", "stopped")
    assert final["samples"] >= live["samples"] > 0
    assert final["reaction_us"]["p50"] > 0
    assert "Traceback" not in errors
    assert not any(map(alive, family))
    assert not list(home.iterdir())


class Closing(toys.Counter):
    def read(self, now):
        return super().read(now) if self.step < 500 else None

    def close(self):
        with Path("closed").open("a") as file:
            print(os.getpid(), file=file)


def test_an_inline_world_that_never_sleeps_loses_no_step_and_closes_its_device(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    world = {"kind": f"{__file__}:Closing", "period": "400us", "expiry": "10s", "options": {"length": 10**6}}
    experiment = {"world": world, "agent": {"kind": "support.toys:echo"}, "run": {"placement": "inline"}}

    def watch(session):
        if session.summary()["samples"] == 500:
            session.stop()

    result = midstride.run(experiment, duration=60, out=tmp_path / "out", quiet=True, watch=watch)
    assert (result.summary["status"], result.summary["samples"]) == ("stopped", 500)
    assert str(result.summary["workers"]["world"]["pid"]) in (tmp_path / "closed").read_text().split()
    assert midstride.replay(tmp_path / "out").commands == 501


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for a network namespace that nothing can leave")
def test_no_process_even_tries_an_outside_address(tmp_path):
    trace = tmp_path / "trace"
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    traced = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", trace]
    options = ["--set", "agent.kind=support.toys:echo", "--set", "run.placement=inline", "--for", "3s"]
    subprocess.run([*isolated, *traced, *COMMAND, "Pendulum-v1", *options], env=WITH_TOYS, cwd=tmp_path, check=True)
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', trace.read_text()))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1"}


@pytest.mark.slow
def test_an_exception_in_a_worker_ends_the_run_with_its_cause(tmp_path):
    file = tmp_path / "broken.toml"
    file.write_text(
        '[world]\nkind = "support.toys:Counter"\noptions.raises_at = 4\n[agent]\nkind = "support.toys:echo"\n'
    )
    done = run_midstride("run", file, cwd=tmp_path)
    assert done.returncode == 1
    assert "the toy broke" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_two_runs_side_by_side_one_confined_to_a_core_without_real_time_priority(tmp_path):
    core = str(min(os.sched_getaffinity(0)))
    no_privilege = ["setpriv", "--bounding-set", "-sys_nice"] if os.geteuid() == 0 else []
    confined = [*no_privilege, "prlimit", "--rtprio=0", "taskset", "-c", core]
    options = ["Pendulum-v1", "--set", "agent.kind=support.toys:echo", "--steps", "100", "--out"]
    runs = [
        subprocess.Popen([*confined, *COMMAND, *options, tmp_path / "a"], env=WITH_TOYS),
        subprocess.Popen([*COMMAND, *options, tmp_path / "b", "--set", "run.placement=agent-thread"], env=WITH_TOYS),
    ]
    assert [run.wait(180) for run in runs] == [0, 0]
    assert all(read_summary(tmp_path / name)["samples"] > 50 for name in "ab")
    for worker in read_summary(tmp_path / "a")["workers"].values():
        assert worker["granted"].startswith(f"core {core}, nice")


SCRIPT = """
import gymnasium, midstride
from gymnasium.envs.classic_control import PendulumEnv

class Mine(PendulumEnv):
    pass

def see(observation):
    print("seen")
    return observation[:2]

if __name__ == "__main__":
    gymnasium.register("Mine-v0", Mine, max_episode_steps=10)
    for _ in range(2):
        changes = {"perception.function": see, "agent.kind": "support.toys:echo", "run.placement": "inline"}
        print("steps", [row.steps for row in midstride.run("Mine-v0", episodes=2, set=changes, quiet=True).episodes])
"""


@pytest.mark.slow
def test_a_script_runs_its_own_environment_and_function_twice_and_sees_what_they_print(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], env=WITH_TOYS, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.count("steps [10, 10]") == 2, done.stderr
    assert done.stdout.count("seen") >= 40


def test_two_runs_never_claim_the_same_control_core():
    with claim_cores() as first, claim_cores() as second:
        assert first.control is None or first.control != second.control
        assert first.others | {first.control} >= os.sched_getaffinity(0)
        assert first.control not in first.others
