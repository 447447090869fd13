"""Hardware with no watchdog, in real runs on a terminal that are suspended, killed and hung up on."""

import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from midstride.deploy.processes import alive
from midstride.runtime.storage.run_folder import read_summary
from midstride.terminal import prompts

from support import toys
from support.processes import MIDSTRIDE, WITH_TOYS, wait_for

DEVICE = """
import os, time
from support import toys

class Motor(toys.Counter):
    hardware = True

    def note(self, what):
        with open("calls", "a") as file:
            print(what, time.monotonic(), os.getpid(), file=file)

    def reset(self, now, rng):
        self.note("reset")
        super().reset(now, rng)

    def write(self, now, action):
        self.note("write")

    def halt(self):
        self.note("halt")

    def power(self):
        return "Torque is off."
"""
EXPERIMENT = """
[world]
kind = "motor.py:Motor"
options.length = 1000000
limits.action = 1
rearm = "auto"
[agent]
kind = "support.toys:echo"
"""


class Shell:
    """An interactive bash on a pseudo-terminal, for its job control."""

    def __init__(self, folder):
        (folder / "motor.py").write_text(DEVICE)
        (folder / "motor.toml").write_text(EXPERIMENT)
        (folder / "calls").touch()
        self.folder, self._shown = folder, b""
        self.terminal, theirs = pty.openpty()
        command = ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i"]
        environment = WITH_TOYS | {"TERM": "xterm", "COLUMNS": "200", "HISTFILE": os.devnull}
        self.process = psutil.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=folder, env=environment)
        os.close(theirs)
        os.set_blocking(self.terminal, False)

    def type(self, keys):
        os.write(self.terminal, keys.encode())

    def until(self, condition):
        def reading():
            with suppress(OSError):
                self._shown += os.read(self.terminal, 2**16)
            return condition()

        return wait_for(reading, 100)

    def expect(self, words):
        self.until(lambda: words.encode() in self._shown)
        self._shown = self._shown.partition(words.encode())[2]

    def calls(self, since_s=0.0):
        rows = map(str.split, (self.folder / "calls").read_text().split("\n")[:-1])
        return [(what, float(at_s), int(pid)) for what, at_s, pid in rows if float(at_s) > since_s]

    def until_moving(self):
        since_s = time.monotonic()
        self.until(lambda: sum(call[0] == "write" for call in self.calls(since_s)) > 30)

    def start_run(self):
        self.type(" ".join([*MIDSTRIDE, "run motor.toml --out out --arm\n"]))
        self.until_moving()
        return self.process.children()[0]


@contextmanager
def shell_in(folder):
    shell = Shell(folder)
    try:
        yield shell
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*shell.process.children(), shell.process]:
                process.kill()
        shell.process.wait()
        with suppress(OSError):
            os.close(shell.terminal)


def test_ctrl_z_halts_and_only_the_named_answer_moves_it_again_and_a_double_kill_halts_it(tmp_path):
    with shell_in(tmp_path) as shell:
        driver = shell.start_run()
        pressed_s = time.monotonic()
        shell.type("\x1a")
        shell.expect("Stopped")
        halt = shell.calls(pressed_s)[-1]
        assert halt[0] == "halt"
        print(f"Ctrl-Z to halt: {(halt[1] - pressed_s) * 1e3:.0f} ms")
        (tmp_path / "out" / "arm").touch()
        shell.type("fg\narm\nar")
        shell.expect("type `arm`")
        for answer in ("m\n", "no, stop\n", "\n"):
            shell.type(answer)
            shell.expect("It stays halted.")
        assert {call[0] for call in shell.calls(halt[1])} <= {"halt"}
        shell.type("arm\n")
        shell.until_moving()

        family, world = driver.children(recursive=True), psutil.Process(halt[2])
        driver.suspend()
        world.kill()
        driver.kill()
        killed_s = time.monotonic()
        shell.expect("The run was killed. Torque is off.")
        (last,) = [call for call in shell.calls(killed_s) if call[2] != world.pid]
        assert last[0] == "halt"
        print(f"Kill to halt: {(last[1] - killed_s) * 1e3:.0f} ms")
        shell.until(lambda: not any(map(alive, family)))


@pytest.mark.slow
def test_a_job_in_the_background_stays_halted_and_a_closed_terminal_stops_the_run(tmp_path):
    with shell_in(tmp_path) as shell:
        driver = shell.start_run()
        shell.type("\x1a")
        shell.expect("Stopped")
        halted_s = time.monotonic()
        shell.type("bg\n")
        shell.expect("again, run `midstride arm")
        shell.type("fg\n")
        shell.expect("type `arm`")
        assert {call[0] for call in shell.calls(halted_s)} <= {"halt"}
        os.close(shell.terminal)
        wait_for(lambda: not alive(driver))
    summary = read_summary(tmp_path / "out")
    assert (summary["status"], summary["power"]) == ("stopped", "Torque is off.")
    assert summary["samples"] == summary["counts"]["transitions_sent"]


CALLER = """
import midstride
with midstride.make_env("motor.toml", arm=True) as env:
    env.reset()
    while not (info := env.step([1])[4])["halted"]:
        pass
    try:
        env.reset()
    except midstride.RunFailed as error:
        print(error, flush=True)
    env.arm()
    env.reset()
    while True:
        env.step([1])
"""


@pytest.mark.slow
def test_an_environment_halts_when_its_caller_is_suspended_or_both_are_killed(tmp_path):
    (tmp_path / "caller.py").write_text(CALLER)
    with shell_in(tmp_path) as shell:
        shell.type(f"{sys.executable} caller.py\n")
        shell.until_moving()
        shell.type("\x1a")
        shell.until(lambda: shell.calls()[-1][0] == "halt")
        shell.type("fg\n")
        shell.expect("call env.unwrapped.arm()")
        shell.until_moving()
        world = shell.calls()[-1][2]
        os.kill(world, signal.SIGKILL)
        shell.process.children()[0].kill()
        shell.expect("The run was killed. Torque is off.")
        assert [call[0] for call in shell.calls() if call[2] != world] == ["halt"]


@pytest.mark.parametrize(
    ("early", "answer", "confirmed"), [("y\n", "\n", False), ("y", "\n", False), ("", "Y\n", True)]
)
def test_the_first_question_takes_nothing_typed_before_it(early, answer, confirmed, monkeypatch):
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "wb", buffering=0) as keys, os.fdopen(theirs) as terminal:
        keys.write(early.encode())
        monkeypatch.setattr(sys, "stdin", terminal)
        monkeypatch.setattr(prompts, "print", lambda *_, **__: keys.write(answer.encode()), raising=False)
        assert prompts.confirm_motion() == confirmed


SPINNER = """
import os, resource, time
from midstride.runtime.clocks.cores import yield_when_stuck
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
yield_when_stuck()
before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
end_s = time.thread_time() + 0.3
while time.thread_time() < end_s:
    pass
print(resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before)
"""


def test_a_spinning_real_time_worker_keeps_giving_its_core_to_the_kernel():
    done = subprocess.run([sys.executable, "-c", SPINNER], capture_output=True, text=True)
    if "PermissionError" in done.stderr:
        pytest.skip("needs real-time priority")
    assert int(done.stdout) >= 4  # one sleep for each 25 ms, give or take the kernel's tick


@pytest.mark.slow
def test_a_learner_that_stalls_until_the_end_stores_what_waits_in_its_sockets():
    stall = {"kind": "freeze", "node": "learner", "at": "500ms", "duration": "4s"}
    changes = {"faults": [stall], "run.patience": "1min", "world.options.length": 10**6, "world.expiry": "1s"}
    result = toys.play(changes, clock="wall", period="1ms", duration=3)
    assert result.weights["seen"] == result.summary["samples"] == result.summary["counts"]["transitions_sent"] > 300
