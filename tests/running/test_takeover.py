"""A person's commands beside the agent's, from a toy teacher that is added to the plan."""

import numpy as np
import pytest

import midstride
from midstride.running.plan import PlanBuilder
from midstride.runtime.messages import Command, Observation
from midstride.runtime.node import NodeSpec

from support import toys
from support.recorded import record


class Teacher:
    """Asks for -3, which the device clips to -1, at readings 3 to 5. At reading 6 it may let go."""

    def __init__(self, context, lets_go):
        self.handlers = {Observation: self.watch}
        self.context, self.lets_go = context, lets_go

    def watch(self, seen):
        step = seen.value[0]
        if 3 <= step <= 5 or (step == 6 and self.lets_go):
            action = np.float32([-3]) if step <= 5 else None
            self.context.send(Command(seen.episode, seen.tick_ns, seen.read_ns, action, True, "person"))

    def gauges(self):
        return {}

    def close(self):
        pass


@pytest.fixture
def teach(monkeypatch, tmp_path):
    """The agent chooses a twentieth of the reading's number. Commands are fresh for 25 ms, at a period of 10."""
    nodes = PlanBuilder._nodes

    def teach(lets_go, worker="teacher", changes=None):
        def with_teacher(builder, beat_ns):
            teacher = NodeSpec(worker, ("observations",), ("commands",), lambda c, _: Teacher(c, lets_go), 10**10)
            return nodes(builder, beat_ns) | {"teacher": teacher}

        monkeypatch.setattr(PlanBuilder, "_nodes", with_teacher)
        changes = {"agent.options.gain": 0.05, "world.expiry": "25ms"} | (changes or {})
        return record(tmp_path, changes, toys.tables(length=10), episodes=1)

    return teach


def credited():
    """For each transition: its first reading, who acted, the action credited, and whether it follows the last."""
    return [(int(it.state[0]), it.acted_by, round(float(it.choice.action[0]), 3), it.follows) for it in toys.observed]


@pytest.mark.parametrize("worker", ["teacher", "actor", "world"])
def test_a_persons_steps_are_credited_to_their_action_and_cut_off_at_each_handover(teach, tmp_path, worker):
    result = teach(lets_go=True, worker=worker)
    assert credited() == [
        (0, "agent", 0.0, False),
        (1, "agent", 0.05, True),
        (2, "agent", 0.1, True),
        (4, "person", -1.0, False),
        (5, "person", -1.0, True),
        (7, "agent", 0.35, False),
        (8, "agent", 0.4, True),
        (9, "agent", 0.45, True),
    ]
    assert all(step.applied == step.choice.action for step in toys.observed)
    assert result.summary["counts"]["on_time"] == 10 and "safe_stops" not in result.summary["counts"]
    steps = midstride.read(tmp_path).steps
    assert steps["acted_by"].tolist() == ["safe", *["agent"] * 3, *["person"] * 3, *["agent"] * 4]
    np.testing.assert_allclose(steps["applied"][:8, 0], [-0.5, 0, 0.05, 0.1, -1, -1, -1, 0.3], atol=1e-6)
    np.testing.assert_allclose(steps["action"][2:7, 0], [0.1, -3, -3, -3, 0.3], atol=1e-6)
    assert midstride.replay(tmp_path).complete


def test_when_a_persons_command_expires_the_agents_newest_takes_over_with_no_safe_stop(teach):
    teach(lets_go=False)
    after_takeover = [(round(ms), action) for ms, action in toys.writes() if 29 < ms < 85]
    assert after_takeover == [(30, -1), (40, -1), (50, -1), (75, 0.35), (80, 0.4)]
    assert [step[:2] for step in credited()[3:7]] == [(4, "person"), (5, "person"), (6, "person"), (8, "agent")]


def test_with_no_fresh_command_from_the_agent_the_safe_action_follows_the_persons(teach):
    teach(lets_go=False, changes={"faults": [{"kind": "loss", "node": "actor", "at": "41ms", "duration": "60ms"}]})
    assert [(round(ms), action) for ms, action in toys.writes() if 45 < ms < 85] == [(50, -1), (75, -0.5)]


def test_the_state_holds_the_persons_actions_while_they_act(teach):
    teach(lets_go=True, changes={"perception.actions": 1})
    assert [step.next_state[1] for step in toys.observed if step.acted_by == "person"] == [-3, -3]


def test_a_step_before_the_first_command_lands_names_the_safe_action_and_credits_the_choice():
    toys.play({"virtual.act": "12ms", "agent.options.gain": 0.05}, toys.tables(length=10), episodes=1)
    first = toys.observed[0]
    assert (first.acted_by, first.applied[0], first.choice.action[0]) == ("safe", -0.5, 0)
