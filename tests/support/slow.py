"""A device and a learner whose calls take real time."""

import faulthandler
import subprocess
import sys
import time
from pathlib import Path

from midstride import Agent

from support import toys


class Arm(toys.Counter):
    """It computes through its first reset, for `reset_s`. It is slow to take its first step, and to park."""

    def __init__(self, reset_s=0.0, first_step_s=0.0, park_s=0.0, hangs_at=None, mark=None):
        super().__init__(length=50)
        self.reset_s, self.first_step_s, self.park_s = reset_s, first_step_s, park_s
        self.hangs_at, self.mark, self.moved = hangs_at, mark, False

    def reset(self, now, rng):
        if not self.moved:
            self.moved = True
            faulthandler.enable()
            sys.stdout.buffer.write(f"terminal: {sys.stdout.isatty()}\n".encode())
            sys.stdout.flush()
            subprocess.run(["echo", "from a child"], stdout=sys.stderr, check=True)
            if self.mark:
                Path(self.mark).touch()
            end_s = time.monotonic() + self.reset_s
            while time.monotonic() < end_s:
                pass
        super().reset(now, rng)

    def read(self, now):
        if self.reads == 1:
            time.sleep(self.first_step_s)
        if self.reads == self.hangs_at:
            time.sleep(1000)
        return super().read(now)

    def close(self):
        if self.moved:
            time.sleep(self.park_s)
            print("parked")


class Compiler(toys.Listener):
    """It does not count its updates. The first comes after 20 real steps, and takes `compile_s`."""

    def __init__(self, compile_s):
        super().__init__()
        self.compile_s, self.steps = compile_s, 0

    def observe(self, step):
        self.steps += bool(step.number)

    def train(self, rng):
        if self.steps >= 20:
            time.sleep(0 if self.seen[0] else self.compile_s)
            self.seen += 1
        return False


def compiling(problem, rng, compile_s):
    return Agent(toys.Echo(0.01, 1), Compiler(compile_s))
