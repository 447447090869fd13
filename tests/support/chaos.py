"""A world and an agent that mark all they touch, so that a run under faults can be judged by the device's own record.

Each reading carries its serial number. An action repeats that number, and names the policy and weights behind it.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import mock

import numpy as np
from gymnasium.spaces import Box

import midstride
from midstride import Agent, Choice, Sample
from midstride.learners.deep.replay import ReplayBuffer
from midstride.runtime.clocks.virtual import LINK_NS, VirtualHost
from midstride.runtime.durations import MILLISECOND as MS
from midstride.runtime.durations import NEVER, nanos

QUEUE_LENGTH, REPLAY_ROWS = 32, 150
SAFE = -1.0


class Reading(NamedTuple):
    at_ns: int
    episode: int
    total: float
    """The finite rewards of the episode so far."""
    lapses: int
    """Goes up with each spoilt sample, and whenever the device is left without a live command."""


class Write(NamedTuple):
    at_ns: int
    reading: int
    """Negative for the safe action."""
    policy: int
    trained: int


@dataclass
class ChaosLog:
    expiry_ns: int = NEVER
    host: "Haunted" = None
    readings: list = field(default_factory=list)
    writes: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    """(time, device, name) of each reset and halt."""
    returns: list = field(default_factory=list)
    learned: list = field(default_factory=list)
    """(time, learner, transitions that it has seen)."""
    policies_ns: list = field(default_factory=list)
    """When each was made."""
    learner: "Scribe" = None
    broken: dict = field(default_factory=dict)
    result: midstride.Result = None
    saved: object = None

    def require(self, invariant, holds, *evidence):
        if not holds:
            self.broken.setdefault(invariant, evidence)

    def now(self):
        return self.host.now_ns if self.host else 0

    def commands(self):
        return [write for write in self.writes if write.reading >= 0]


log = ChaosLog()


class NumberingDevice:
    observation_space = Box(0, 1e7, (1,))
    action_space = Box(-1, 1e7, (3,))
    hardware = False
    safe_action = SAFE

    def __init__(self, longest=10**6, shortest=10**6, spoil=0.0):
        self.lengths, self.spoil = (shortest, longest + 1), spoil
        self.standing = None

    def reset(self, now, rng):
        log.calls.append((now, self, "reset"))
        self.rng, self.episode = rng, len(log.calls)
        self.step, self.length = -1 - int(rng.integers(3)), rng.integers(*self.lengths)
        self.total, self.lapses, self.live_ns = 0.0, 0, None

    def write(self, now, action):
        if not np.isfinite(action).all():
            log.require("finite", False, now, action)
            return
        write = Write(now, *map(int, action))
        log.writes.append(write)
        if write.reading < 0:
            self.lapses += self.standing is not None
            self.standing = None
            return
        self.standing = reading = log.readings[write.reading]
        self.live_ns = reading.at_ns + log.expiry_ns
        log.require("expired", now < self.live_ns, write, reading)
        log.require("old episode", reading.episode == self.episode and 0 <= self.step < self.length, write, reading)
        fences = [at_ns for at_ns in log.host.fences["actor"] if at_ns >= log.policies_ns[write.policy]]
        log.require("old incarnation", not fences or now <= fences[0] + 2 * LINK_NS, write, fences)

    def read(self, now):
        self.step += 1
        if self.step < 0:
            return None
        self.live_ns = self.live_ns or now + log.expiry_ns
        if now >= self.live_ns:
            log.require("left standing", self.standing is None, now, self.standing)
            self.lapses += 1
        value, reward, luck = float(len(log.readings)), self.step and int(self.rng.integers(1, 9)), self.rng.random()
        if self.step and luck < self.spoil:
            self.lapses += 1
            value, reward = (np.nan, reward) if luck < self.spoil / 2 else (value, -np.inf)
        self.total += max(reward, 0)
        log.readings.append(Reading(now, self.episode, self.total, self.lapses))
        if ends := self.step == self.length:
            log.returns.append(self.total)
        return Sample([value], reward, ends and self.step % 2 == 0, ends and self.step % 2 == 1)

    def halt(self):
        self.standing = None
        log.calls.append((log.now(), self, "halt"))


class Marker:
    def __init__(self):
        self.number = len(log.policies_ns)
        log.policies_ns.append(log.now())

    def begin_episode(self):
        pass

    def choose(self, weights, state, rng):
        return Choice([state[0], self.number, weights["trained"][0]])


class Scribe:
    """Checks each transition against the device's record. Its weights count them, and its training."""

    def __init__(self, diverges_at):
        self.replay, self.last = ReplayBuffer(1, 3, REPLAY_ROWS), None
        self.seen, self.trained = np.zeros(1), np.zeros(1)
        self.diverges_at, self.made_ns = diverges_at, log.now()

    def observe(self, step):
        if not step.number:  # the dry run's
            return
        if not np.isfinite([*step.state, *step.next_state, *step.choice.action, step.reward]).all():
            log.require("finite", False, step)
            return
        first, last = (log.readings[int(state[0])] for state in (step.state, step.next_state))
        whole = (first.episode, first.lapses) == (last.episode, last.lapses)
        log.require("gap", whole and nanos(step.elapsed_s) == last.at_ns - first.at_ns > 0, step, first, last)
        log.require("false join", not step.follows or self.last == step.state[0], step, self.last)
        log.require("counted twice", self.last is None or step.state[0] >= self.last, step, self.last)
        log.require("reward", not whole or step.reward == last.total - first.total, step, first, last)
        self.replay.add(step, step.choice.action)
        self.last, log.learner = step.next_state[0], self
        self.seen += 1
        log.learned.append((log.now(), self, int(self.seen[0])))
        if len(log.learned) == self.diverges_at:
            self.seen[0] = np.nan

    def train(self, rng):
        self.trained += 1
        return False

    def weights(self):
        return {"seen": self.seen, "trained": self.trained}

    save = weights

    def restore(self, saved):
        self.seen, self.trained = saved["seen"], saved["trained"]


def marking(problem, rng, diverges_at=None):
    return Agent(Marker(), Scribe(diverges_at))


class Haunted(VirtualHost):
    """As on a machine that cannot be reached, a replaced worker lives on until its successor is up.

    The world's does not: a host must confirm that one is gone.
    """

    def boot(self, plan, roster):
        log.host, self.fences, self.ghosts = self, defaultdict(list), {}
        self.saved_at_fences = []
        """(time, transitions in the newest checkpoint) at each replacement of the learner."""
        self.most_queued = self.most_events = 0
        super().boot(plan, roster)

    def start(self, worker, roster, handover):
        old = self._processes.get(worker)
        died_ns = old and old.died_ns
        super().start(worker, roster, handover)
        for node in self._plan.on(worker) if old else ():
            self.fences[node].append(self.now_ns)
        if old and (saved := handover().saved):
            self.saved_at_fences.append((self.now_ns, saved.state["seen"][0]))
        if old and "world" not in self._plan.on(worker):
            old.died_ns = died_ns
            self._processes[worker] = self.ghosts[worker] = old

    def death(self, worker):
        return None if self._processes.get(worker) is self.ghosts.get(worker) else super().death(worker)

    def advance(self, events):
        super().advance(events)
        queues = [len(process.worker.inbox.queued) for name, process in self._processes.items() if name != "driver"]
        self.most_queued, self.most_events = max([self.most_queued, *queues]), max(self.most_events, len(self._events))

    def _spawn(self, name, *rest):
        self.kill(name)
        super()._spawn(name, *rest)


def fault(kind, node=None, at="3s", **rest):
    return {"kind": kind, "at": at, **({"node": node} if node else {}), **rest}


def play(faults, changes=None, duration=10.0, out=False, **device):
    """Run at a 10 ms period with 50 ms expiry, unless changed, and give the log."""
    tables = {
        "world": {"kind": "support.chaos:NumberingDevice", "period": "10ms", "expiry": "50ms", "options": device},
        "agent": {"kind": "support.chaos:marking"},
        "faults": faults,
    }
    log.__init__()

    def watch(drive):
        if drive.over:
            log.saved = drive.store.checkpoints.restore()

    log.expiry_ns = int((changes or {}).get("world.expiry", "50ms").removesuffix("ms")) * MS
    with (
        mock.patch("midstride.running.session.VirtualHost", Haunted),
        mock.patch("midstride.running.plan.QUEUE_LENGTH", QUEUE_LENGTH),
        mock.patch("midstride.runtime.storage.checkpoints._BLOCK_BYTES", 2000),
    ):
        options = {"clock": "virtual", "duration": duration, "out": out, "quiet": True, "watch": watch}
        log.result = midstride.run(tables, set=changes, **options)
    return log
