"""Seeded random faults on the virtual clock, over all placements. A failure's name gives its seed."""

import random
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from midstride import RunFailed
from midstride.actors.perception.node import PerceptionNode
from midstride.devices.control import Control
from midstride.devices.node import _ACTING, WorldNode
from midstride.devices.spaces import Actions
from midstride.learners.deep.replay import ReplayBuffer
from midstride.learners.node import LearnerNode
from midstride.running import plan as builder
from midstride.runtime.routing import Inbox
from midstride.runtime.worker import Worker

from support import chaos, chaos_pipeline
from support.chaos import MS

SEEDS, PIPELINED_SEEDS = range(300), range(300, 360)
NODES = ("world", "perception", "actor", "learner")
FAULTS_MS, CALM_MS = 4000, 6000
LASTING_MS = (30, 200, 600, 1300, 2400)
AMOUNTS = {
    "delay": ("5ms", "30ms", "80ms", "400ms"),
    "duplicate": (1, 3, 20),
    **dict.fromkeys(("loss", "nan", "garbage"), (0.1, 0.5, 1.0)),
}
KINDS = ("kill", "freeze", "spin", "partition", *AMOUNTS, "disk-full", "disk-stall")


def schedule(seed):
    """The faults, the settings and the device's options. Too few faults end a worker to make a crash loop."""
    rng = random.Random(seed)
    period_ms = rng.choice((20, 25, 40))
    changes = {
        "run.seed": seed,
        "run.placement": ("separate", "agent-thread", "inline", {node: rng.choice("abc") for node in NODES})[seed % 4],
        "run.checkpoint_every": rng.choice(("300ms", "2s")),
        "world.period": f"{period_ms}ms",
        "world.expiry": f"{period_ms * rng.choice((2, 5, 5, 20))}ms",
        "agent.options.diverges_at": rng.choice((0, 0, 0, rng.randrange(1, 100))),
    }
    faults, fatal, nodes, longest = [], 0, NODES, (5, 40, 400)
    if seed >= PIPELINED_SEEDS.start:
        changes |= chaos_pipeline.changes(rng, period_ms)
        nodes, longest = NODES + 2 * chaos_pipeline.STAGES, (20, 400)
    for _ in range(rng.randint(1, 8)):
        kind = rng.choice(KINDS if fatal < 3 else KINDS[4:])
        fatal += kind in KINDS[:4]
        at_ms, lasts_ms = rng.randrange(FAULTS_MS), rng.choice(LASTING_MS)
        lasts = "inf" if kind in KINDS[:4] and rng.random() < 0.2 else f"{lasts_ms}ms"
        node = None if kind.startswith("disk") else rng.choice(nodes)
        amount = {"amount": rng.choice(AMOUNTS[kind])} if kind in AMOUNTS else {}
        faults.append(chaos.fault(kind, node, f"{at_ms}ms", duration=lasts, **amount))
    return faults, changes, {"shortest": 1, "longest": rng.choice(longest), "spoil": rng.choice((0, 0.03))}


def broken_invariants(seed):
    faults, changes, device = schedule(seed)
    try:
        log = chaos.play(faults, changes, (FAULTS_MS + CALM_MS) / 1000, **device)
    except RunFailed as failure:
        return {"recovery": failure}
    require, result, host, commands = log.require, log.result, log.host, log.commands()

    require("queue", host.most_queued <= chaos.QUEUE_LENGTH and host.most_events < 3000, host.most_queued)
    remaining = iter(log.returns)  # an episode's report can die with its world
    require("reward", all(value in remaining for value in result.returns), result.returns, log.returns)
    if not host.fences["world"]:
        totals = {reading.episode: reading.total for reading in log.readings}
        require("reward", result.returns == log.returns, result.returns, log.returns)
        require("reward", result.summary["counts"]["reward"] == sum(totals.values()), result.summary["counts"])
    ends = [row.world_seconds for row in result.episodes]
    require("time", ends == sorted(ends) and result.summary["steps"] >= sum(row.steps for row in result.episodes), ends)

    for before, after in pairwise(commands):
        require("order", after.reading > before.reading, before, after)
        require("older weights", after.policy != before.policy or after.trained >= before.trained, before, after)
    for fenced_ns, saved in host.saved_at_fences:
        restored = next((seen for at_ns, learner, seen in log.learned if learner.made_ns > fenced_ns), saved + 1)
        require("fresh weights", restored > saved, fenced_ns, saved, restored)

    end_ns = log.readings[-1].at_ns
    require("recovery", result.summary["status"] == "finished", result.summary)
    require("recovery", commands[-1].at_ns > end_ns - 500 * MS < log.learned[-1][0], commands[-1], end_ns)

    replay, held = ReplayBuffer(1, 3, chaos.REPLAY_ROWS), log.learner.replay
    if log.saved:
        replay.load(log.saved.first_row, log.saved.rows)
    same = (replay.oldest, replay.written) == (held.oldest, held.written) and np.array_equal(replay.table, held.table)
    same |= np.isnan(log.learner.seen[0])  # it diverged as the run ended
    require("saved replay", same, replay.oldest, replay.written, held.oldest, held.written)
    return log.broken


@pytest.mark.parametrize("seed", [*SEEDS, *PIPELINED_SEEDS])
def test_no_schedule_breaks_an_invariant(seed):
    assert not broken_invariants(seed), f"seed {seed}: {schedule(seed)}"


def before(owner, name, change):
    """A mutation that calls `change` with a method's arguments, and the method with what it returns."""
    method = getattr(owner, name)
    return owner, name, lambda self, *arguments: method(self, *change(self, *arguments))


def forget_incarnation(inbox, envelope):
    return ((envelope[0], inbox.roster[envelope[0]], *envelope[2:]),)


def forget_episode(world, command, obey=WorldNode._on_command):
    if command.action is None or world._last is None:
        return obey(world, command)
    phase, world._phase = world._phase, _ACTING
    obey(world, command._replace(episode=world._episode))
    world._phase = phase


def forget_losses(learning, step):
    learning._last_number = step.number - 1
    return (step,)


def forget_total(world, *arguments):
    world._rewards.total = min(world._rewards.total, 20.0)
    return arguments


MUTATIONS = {
    "expired": before(WorldNode, "__init__", lambda _, c, d, rules, s: (c, d, replace(rules, expiry_ns=10**10), s)),
    "left standing": (Control, "watch_expiry", lambda *_: None),
    "finite": (Actions, "for_device", lambda _, action: action),
    "old episode": (WorldNode, "_on_command", forget_episode),
    "old incarnation": before(Inbox, "receive", forget_incarnation),
    "reward": before(WorldNode, "_publish", forget_total),
    "gap": before(PerceptionNode, "_on_observation", lambda _, observation: (observation._replace(gaps=0),)),
    "false join": before(LearnerNode, "_on_transition", forget_losses),
    "queue": before(Worker, "__init__", lambda _, name, plan, *rest: (name, replace(plan, queue_length=9999), *rest)),
    "fresh weights": (LearnerNode, "_start_from_checkpoint", lambda *_: None),
    "saved replay": before(LearnerNode, "_on_orders", lambda _, o: (o._replace(saved_rows=o.saved_rows + 1),)),
    "recovery": (builder, "_BEAT_NS", 2000 * MS),
}


@pytest.mark.parametrize("invariant", MUTATIONS)
@pytest.mark.slow
def test_each_invariant_fails_when_its_defence_is_taken_away(invariant, monkeypatch):
    monkeypatch.setattr(*MUTATIONS[invariant])
    assert any(invariant in broken_invariants(seed) for seed in SEEDS)
