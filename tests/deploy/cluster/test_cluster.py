"""Runs on separate hosts: the robot's is the head, and the two others' clocks are hours ahead of it.

Waits are generous: speed belongs to the benchmarks.
"""

import itertools
import json
import re
import shutil
import sys
import time
import zipfile
from contextlib import closing, suppress
from subprocess import PIPE
from types import SimpleNamespace

import numpy as np
import pytest
from zmq.utils import z85

from support import hosts
from support.hosts import cut, heal
from support.processes import MIDSTRIDE, wait_for

pytestmark = pytest.mark.skipif(bool(hosts.obstacle()), reason=str(hosts.obstacle()))

# Only the robot's host has these. `helpers` is first imported in the workers.
FILES = {
    "helpers.py": "import socket\nHOST = socket.gethostname()",
    "mine.py": """
import os, pathlib, time
import numpy as np
from gymnasium.spaces import Box
from midstride import Agent, Choice, Sample

class Desk:
    observation_space = action_space = Box(0, 1e6, (1,))
    hardware, period_s, safe_action = False, 0.05, 0

    def reset(self, now, rng):
        import helpers
        self.steps, self.reward = 0, rng.integers(100)
        if helpers.HOST == "doomed":
            pathlib.Path("/tmp/home/busy").touch()
            time.sleep(3600)

    def write(self, now, action):
        with open("/tmp/home/writes", "a") as log:
            print(int(action[0]), file=log)

    def read(self, now):
        self.steps += 1
        return Sample(np.ones(1, np.float32), self.reward, terminated=self.steps > 40)

    def halt(self):
        pass

class Signer:
    def begin_episode(self):
        self.name = int.from_bytes(os.urandom(2)) + 1 if not hasattr(self, "name") else self.name

    def choose(self, weights, state, rng):
        return Choice([self.name])

class Adder:
    sums = np.zeros(2)

    def observe(self, step):
        self.sums = self.sums + [1, step.elapsed_s]

    def train(self, rng):
        return False

    def weights(self):
        return {"sums": self.sums}

    save = weights

    def restore(self, saved):
        self.sums = saved["sums"]

def agent(problem, rng):
    return Agent(Signer(), Adder())
""",
    "desk.toml": '[world]\nkind = "mine.py:Desk"\n[agent]\nkind = "mine.py:agent"\n[run]\npatience = "3s"\n',
    "telling.py": """
from midstride import cli
from midstride.runtime.transport import discovery

def new_keys(make=discovery.new_keys):
    keys = make()
    print(keys.secret.decode(), flush=True)
    return keys

discovery.new_keys = new_keys
cli.main()
""",
}
ON_A_TRAINER = "run.hosts.{}.labels.role=trainer"
TRACED = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect", "-e", "signal=none", "-o"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with closing(hosts.Network(tmp_path_factory.mktemp("hosts"))) as network:
        robot, trainer = network.add("robot"), network.add("trainer", clock_ahead_s=3 * 3600, delay_ms=20)
        standby = network.add("standby", clock_ahead_s=7 * 3600)
        traced = [*TRACED, "trace"] if shutil.which("strace") else []
        address = hosts.start_head(robot, "--cpus", "0", under=traced)
        options = ["--cpus", "1", "--label", "role=trainer"]
        joining = [
            hosts.start_joining(trainer, robot, *options, "--resource", "key=1", under=traced),
            hosts.start_joining(standby, robot, *options, "--label", "room=lab"),
        ]
        for name, text in FILES.items():
            (robot.home / name).write_text(text)
        for wait in joining:
            wait()
        yield SimpleNamespace(network=network, robot=robot, trainer=trainer, standby=standby, address=address)


@pytest.fixture
def cluster(made):
    heal(*made.network.hosts[:3])
    if "Lost" in made.trainer.read("join.log") or getattr(made, "was_cut", False):
        time.sleep(3)  # it may be about to give up on its head
        wait_for(lambda: made.trainer.read("join.log").splitlines()[-1].startswith("Joined"))
    made.was_cut = False
    return made


class Run:
    def __init__(self, cluster, name, *changes, target="desk.toml", options=(), command=MIDSTRIDE, **popen):
        self.robot, self.name = cluster.robot, name
        sets = [part for change in changes for part in ("--set", change)]
        arguments = ["run", target, "--address", cluster.address, "--out", name, *sets, *options]
        self.process = self.robot.start(*command, *arguments, log=f"{name}.log", **popen)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        hosts.interrupt(self.process)
        status = self.process.wait(120)
        print(self.robot.read(f"{self.name}.log"))
        assert failure or (status, self.summary["status"]) == (0, "stopped")

    @property
    def summary(self):
        return self.robot.summary(self.name)

    def until(self, condition):
        def met():
            assert self.process.poll() is None
            return (summary := self.summary)["status"] == "running" and condition(summary) and summary

        return wait_for(met)

    def goes_on(self, count, by=20):
        before = self.until(bool)[count]
        return self.until(lambda summary: summary[count] >= before + by)


def worker(summary, name):
    return summary["workers"][name]["host"], summary["workers"][name]["restarts"]


def contents(path):
    """Also unpacked, if it is an archive."""
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def test_a_learner_on_a_distant_host_survives_loss_and_partitions(cluster):
    robot, trainer, command = cluster.robot, cluster.trainer, [sys.executable, "telling.py"]
    hosts.lose(1, robot, trainer)
    with Run(cluster, "far", ON_A_TRAINER.format("learner"), command=command, stdout=PIPE) as run:
        run.until(lambda summary: len(summary["link_delay_us"]) >= 2)
        trainer.drop_for(0.2, f"ip saddr {robot.ip}")
        before = run.goes_on("samples", by=60)
        assert {name: worker(before, name) for name in ("world", "actor", "learner")} == {
            "world": ("robot", 0),
            "actor": ("robot", 0),
            "learner": ("trainer", 0),
        }
        for link in ("actor > learner transitions", "learner > actor weights"):
            delay = before["link_delay_us"][link]
            assert 19_000 < delay["error"] < 2e6
            assert 19_000 - delay["error"] < delay["p50"] < 5e6

        cluster.was_cut = True
        cut(robot, trainer)
        time.sleep(5)
        run.until(lambda summary: worker(summary, "learner") == ("standby", 1))
        heal(robot, trainer)
        after = run.goes_on("samples")
        assert after["samples"] > before["samples"]
        assert worker(after, "actor") == ("robot", 0)
    with zipfile.ZipFile(max((robot.home / "far" / "checkpoints").glob("checkpoint-*"))) as checkpoint:
        samples, elapsed_s = np.load(checkpoint.open("weights/sums.npy"))
    assert samples == run.summary["samples"] >= after["samples"]
    assert elapsed_s / samples == pytest.approx(0.05, rel=0.5)  # by the world's clock alone

    key, token = run.process.communicate()[0].split()[0].encode(), robot.read(".ray/auth_token").strip().encode()
    assert len(key) == 40
    for host in cluster.network.hosts[:3]:
        for path in host.disk.rglob("*"):
            if path.name != "auth_token" and path.is_file():
                with suppress(FileNotFoundError):
                    found = contents(path)
                    assert not any(secret in found for secret in (key, z85.decode(key), token)), path


def test_what_cannot_work_is_refused(cluster):
    def refusal(*options, env=None):
        arguments = ["run", "desk.toml", "--address", cluster.address, "--out", "never", "--steps", "5", *options]
        done = cluster.robot.run(*MIDSTRIDE, *arguments, check=False, env=env)
        assert (done.returncode, (cluster.robot.home / "never").exists()) == (2, False), done.stderr
        return done.stderr

    assert "needs a host with 1 GPU free" in refusal("--set", "run.hosts.learner.resources.GPU=1")
    assert "token is missing or wrong" in refusal(env={"RAY_AUTH_TOKEN": "0" * 64})
    stranger = cluster.standby.run(*MIDSTRIDE, "join", cluster.address, check=False, env={"RAY_AUTH_TOKEN": "0" * 64})
    assert "refused this host's token" in stranger.stderr


@pytest.mark.slow
def test_the_world_never_obeys_two_actors(cluster):
    """The old actor still reaches the world throughout. Only the supervisor cannot hear it."""
    lab = [f"run.hosts.{name}.labels.room=lab" for name in ("world", "perception")]
    with Run(cluster, "split", *lab, ON_A_TRAINER.format("actor"), "world.expiry=inf") as run:
        assert worker(run.goes_on("samples"), "actor") == ("trainer", 0)
        cluster.was_cut = True
        cut(cluster.trainer, cluster.robot, both_ways=False)
        run.until(lambda summary: worker(summary, "actor") == ("standby", 1))
        heal(cluster.robot)
        run.goes_on("samples", by=80)
    senders = [name for name in cluster.standby.read("writes").split() if name != "0"]
    assert len(list(itertools.groupby(senders))) == 2


@pytest.mark.slow
def test_resume_and_eval_use_the_cluster(cluster):
    robot, away = cluster.robot, ["--address", "auto", "--steps", "40"]
    placed = [part for name in ("actor", "learner") for part in ("--set", f"run.hosts.{name}.labels.room=lab")]
    robot.run(*MIDSTRIDE, "run", "desk.toml", "--clock", "virtual", "--steps", "100", "--out", "again", *placed)
    robot.run(*MIDSTRIDE, "resume", "again", "--clock", "wall", *away)
    summary = robot.summary("again")
    assert (summary["steps"], worker(summary, "learner")) == (140, ("standby", 0))
    assert summary["samples"] > 100
    assert json.loads(robot.run(*MIDSTRIDE, "eval", "again", "--json", *away).stdout)["on_time"] > 0


@pytest.mark.slow
def test_a_robot_acts_through_90_seconds_without_its_only_trainer(cluster):
    robot, trainer = cluster.robot, cluster.trainer
    robot.run(*MIDSTRIDE, "init", "arduino", "motor", "--emulator")
    target, needs = "motor/robot.toml", "run.hosts.learner.resources.key=1"
    elsewhere = ["run", target, "--arm", "--address", cluster.address, "--set", ON_A_TRAINER.format("world")]
    assert "plugged in here" in robot.run(*MIDSTRIDE, *elsewhere, check=False).stderr
    with Run(cluster, "long", needs, "world.rearm=auto", "run.patience=3s", target=target, options=["--arm"]) as run:
        run.goes_on("updates")
        cluster.was_cut = True
        cut(robot, trainer)
        healing_s = time.monotonic() + 90
        waiting = run.until(lambda summary: "waiting_for" in summary["workers"]["learner"])
        time.sleep(max(healing_s - time.monotonic(), 0))
        alone = run.summary
        assert alone["counts"]["on_time"] > waiting["counts"]["on_time"] + 500
        assert alone["updates"] == waiting["updates"]
        heal(robot, trainer)
        assert worker(run.until(lambda summary: summary["updates"] > alone["updates"]), "learner") == ("trainer", 1)


@pytest.mark.slow
def test_a_sweep_loses_no_run_when_a_host_dies(cluster):
    robot, doomed = cluster.robot, cluster.network.add("doomed")
    hosts.start_joining(doomed, robot, "--cpus", "4")()
    sweep = [*MIDSTRIDE, "sweep", "desk.toml", "--seeds", "6", "--episodes", "3", "--json", "--out"]
    spread = robot.start(*sweep, "spread", "--address", cluster.address, log="sweep.log", stdout=PIPE)
    wait_for(lambda: (doomed.home / "busy").exists() or spread.poll() is not None)
    assert spread.poll() is None, robot.read("sweep.log")
    doomed.switch_off()
    results = [spread.communicate(timeout=200)[0], robot.run(*sweep, "here", "--jobs", "1").stdout]
    there, here = ([run["mean_return"] for run in json.loads(it)["settings"][0]["runs"]] for it in results)
    assert there == here
    assert len(set(here)) == 6
    summaries = [json.loads(path.read_text()) for path in (robot.home / "spread").glob("*/seed-*/summary.json")]
    assert {worker(summary, "world")[0] for summary in summaries} <= {"trainer", "standby"}


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_ray_never_even_tries_an_address_outside_the_cluster(made):
    traces = made.robot.read("trace") + made.trainer.read("trace")
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', traces))
    assert made.robot.ip in addresses
    assert addresses <= {"127.0.0.1", "::1", *(host.ip for host in made.network.hosts)}
