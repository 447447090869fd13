"""Gymnasium environments written in the ways that people write them."""

import atexit
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple

import midstride


class Dial(gymnasium.Env):
    """Episodes of five steps. With `log`, it appends a line to that file for each call."""

    observation_space = Box(0, 10, (1,), np.float32)
    action_space = Box(-2, 2, (1,), np.float32)
    dt = 0.02

    def __init__(self, log=None):
        self.log = log
        self.count = 0
        self.note("made")

    def note(self, text):
        if self.log:
            with Path(self.log).open("a") as file:
                print(text, file=file)

    def observe(self):
        return np.float32([self.count])

    def pay(self, action):
        return 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.note("reset")
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        return self.observe(), self.pay(action), self.count == 5, False, {}


class Closing(Dial):
    def close(self):
        self.note("close")


class Winch(Closing):
    def step(self, action):
        self.note(f"step {float(action[0]):g}")
        return super().step(action)


class Listening(Dial):
    """It has no `close`, and refers to itself."""

    def __init__(self, address, log=None):
        super().__init__(log)
        self.itself = self
        self.link = socket.socket(socket.AF_UNIX)
        self.link.bind(f"\0{address}")


class ListeningAndClosing(Listening, Closing):
    pass


class HeldForExit(Listening):
    def __init__(self, address, log=None):
        super().__init__(address, log)
        atexit.register(self.observe)


class Threaded(Listening):
    def __init__(self, address, log=None):
        super().__init__(address, log)
        self.stop = threading.Event()
        self.thread = threading.Thread(target=lambda: self.stop.wait(), daemon=True)
        self.thread.start()

    def close(self):
        self.note("close")
        self.stop.set()
        self.thread.join()


class Launching(Listening):
    """A child process holds the port."""

    def __init__(self, address, log=None):
        super().__init__(address, log)
        waiting = [sys.executable, "-S", "-c", "import time; time.sleep(60)"]
        self.game = subprocess.Popen(waiting, pass_fds=[self.link.fileno()])
        self.link.close()

    def close(self):
        self.note("close")
        self.game.kill()
        self.game.wait()


class Locking(Dial):
    def __init__(self, address, log):
        super().__init__(log)
        self.lock = Path(log).with_name(address)
        os.close(os.open(self.lock, os.O_CREAT | os.O_EXCL))

    def close(self):
        self.note("close")
        self.lock.unlink()


class Levers(Dial):
    """Each subclass pays 1 for one action, and insists on the types that its space samples."""

    action_space = MultiDiscrete([3, 2], start=[-1, 5])

    def best(self, action):
        return action.tolist() == [1, 5]

    def pay(self, action):
        assert action in self.action_space
        assert types_of(action) == types_of(self.action_space.sample())
        return float(self.best(action))


class Button(Levers):
    action_space = Discrete(3, start=4)

    def best(self, action):
        return action.item() == 5


class Switches(Levers):
    """Too many combinations to list."""

    action_space = MultiBinary(7)

    def best(self, action):
        return np.mean(action == [1, 0, 1, 1, 0, 0, 1])


class Gripper(Levers):
    action_space = Dict(arm=Box(-1, 1, (2,), np.float64), grip=Discrete(3))

    def best(self, action):
        return (action["grip"] == 1) / 2 + (action["arm"][0] > 0) / 2


class Worded(Dial):
    observation_space = Dict(
        count=Dial.observation_space, order=Text(8), nested=Tuple([Sequence(Discrete(2)), Discrete(2)])
    )

    def observe(self):
        return {"count": super().observe(), "order": "go" * self.count, "nested": ((0,) * self.count, 1)}


def length_of_order(observation):
    if observation["order"] == "jump!":
        raise ValueError("It cannot jump.")
    return [len(observation["order"])]


def types_of(value):
    if isinstance(value, dict):
        return {key: types_of(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map(types_of, value))
    return type(value), value.dtype, value.shape


def target(kind, **options):
    """An experiment with this environment, which any process can make."""
    return {"world": {"kind": "gym", "id": f"{__file__}:{kind.__name__}-v0", "options": options}}


def learn(experiment, steps=20, **keys):
    return midstride.run(experiment, **{"steps": steps, "clock": "virtual", "out": False, "quiet": True} | keys)


for _kind in [value for value in globals().values() if isinstance(value, type) and issubclass(value, Dial)]:
    if f"{_kind.__name__}-v0" not in gymnasium.registry:
        gymnasium.register(f"{_kind.__name__}-v0", _kind)
