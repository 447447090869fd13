"""Environments given from Python as an object, a class or a factory, and ids that a script registers."""

import json
import socket
import subprocess
import sys
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete
from gymnasium.utils import EzPickle
from gymnasium.wrappers import TransformObservation, TransformReward

import midstride
from midstride import BadInput, RunFailed
from midstride.config.load import draft
from midstride.running.prepare import set_up

SHORT = {"clock": "virtual", "episodes": 2, "quiet": True}
HERE = {"seeds": 1, "episodes": 2, "jobs": 1, "quiet": True}


class Pays(gymnasium.Env):
    """An episode is four steps, each of which pays `pay` whatever the action."""

    observation_space = Box(-1, 1, (1,), np.float32)
    action_space = Discrete(2)
    dt = 0.02

    def __init__(self, pay=1.0):
        self.pay = pay
        self.resets = 0
        self.closed = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.resets += 1
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), self.reward(), self.steps == 4, False, {}

    def reward(self):
        return self.pay

    def close(self):
        self.closed = True


class Rebuilt(Pays, EzPickle):
    """As MuJoCo's and Box2D's are: by itself, a copy is made from the constructor's arguments."""

    def __init__(self, locked):
        Pays.__init__(self)
        EzPickle.__init__(self, locked)
        self.lock = threading.Lock() if locked else None


def returns(target, **options):
    return midstride.run(target, out=False, **SHORT, **options).returns


def test_a_class_a_factory_and_a_wrapped_object_all_run():
    assert returns(Pays, set={"world.options.pay": 2.0}) == [8, 8]
    assert returns(lambda: TransformReward(Pays(2.0), lambda reward: 3 * reward)) == [24, 24]
    assert returns(TransformReward(Pays(5.0), lambda reward: -reward)) == [-20, -20]


@pytest.mark.parametrize("through_lambda", [False, True])
def test_each_run_starts_from_the_given_state_and_leaves_the_object_alone(through_lambda):
    env = Pays()
    env.resets = 10
    env.reward = lambda: float(env.resets)  # a deep copy would go on reading the original
    for _ in range(2):
        assert returns((lambda: env) if through_lambda else env) == [4 * 11, 4 * 12]
    assert (env.resets, env.closed) == (10, False)


@pytest.mark.parametrize("locked", [False, True])
def test_a_copy_keeps_what_was_set_after_the_constructor(locked):
    env = Rebuilt(locked)
    env.pay = 7.0
    assert returns(env) == [28, 28]


def test_an_object_runs_as_its_id_does():
    options = {"clock": "virtual", "steps": 300, "out": False, "quiet": True}
    by_id = midstride.run("CartPole-v1", **options).returns
    assert midstride.run(gymnasium.make("CartPole-v1"), **options).returns == by_id


def test_mistakes_are_named():
    env = Pays()
    with socket.socket() as env.link, pytest.raises(BadInput, match=r"cannot be copied .*socket.* give a factory"):
        returns(env)
    with pytest.raises(BadInput, match=r"gave None, which is no gymnasium\.Env"):
        returns(lambda: None)
    with pytest.raises(BadInput, match="already made"):
        returns(Pays(), set={"world.options.pay": 2.0})
    for target in (Pays(), lambda: Pays()):
        with pytest.raises(BadInput, match=r"top level of a \.py file"):
            midstride.run(target, set={"world.hardware": True, "world.safe_action": 0}, arm=True, out=False, steps=1)


def test_eval_and_resume_take_the_object_again_and_nothing_else_needs_it(tmp_path):
    midstride.run(Pays(), out=tmp_path, set={"run.replayable": True}, **SHORT)
    assert midstride.replay(tmp_path).complete
    assert midstride.load_policy(midstride.export(tmp_path))(np.zeros(1)) in (0, 1)
    assert "Pays" in midstride.report(tmp_path).read_text()

    wider = TransformObservation(Pays(), lambda seen: seen, Box(-2, 2, (1,), np.float32))
    for command in (midstride.eval, midstride.resume):
        with pytest.raises(BadInput, match="Give it again"):
            command(tmp_path, episodes=1, quiet=True)
        with pytest.raises(BadInput, match="trained on the observation space"):
            command(tmp_path, env=wider, episodes=1, quiet=True)
    assert midstride.eval(tmp_path, env=Pays(2.0), episodes=1, quiet=True).returns == [8]
    assert midstride.resume(tmp_path, env=lambda: Pays(3.0), episodes=1, quiet=True).returns == [4, 4, 12]


def test_a_sweep_keeps_its_runs_only_while_the_state_and_the_code_are_the_same(tmp_path, monkeypatch):
    def swept(target, **options):
        result = midstride.sweep(target, **HERE, **options)
        return result.kept, result.trials["default"][0].returns

    monkeypatch.chdir(tmp_path)
    assert [swept(Pays()) for _ in range(2)] == [(0, [4, 4])] * 2
    assert swept(Pays(), out="same") == (0, [4, 4])
    assert swept(Pays(), out="same") == (1, [4, 4])
    assert swept(Pays(2.0), out="same") == (0, [8, 8])

    monkeypatch.setitem(gymnasium.registry, "Pays-v0", EnvSpec("Pays-v0", Pays))
    assert [swept("Pays-v0") for _ in range(2)] == [(0, [4, 4]), (1, [4, 4])]
    monkeypatch.setattr(Pays, "reward", lambda self: 5.0)
    assert swept(Pays(), out="same") == (0, [20, 20])
    assert swept("Pays-v0") == (0, [20, 20])


@pytest.mark.parametrize("outer", ["factory", "id"])
def test_the_ids_that_an_environment_is_made_from_go_with_it(monkeypatch, outer):
    def make():
        return TransformReward(gymnasium.make("Inner-v0"), lambda reward: 2 * reward)

    for spec in (EnvSpec("Inner-v0", Pays), EnvSpec("Outer-v0", make), EnvSpec("Unused-v0", Pays)):
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with set_up(draft(make if outer == "factory" else "Outer-v0", {"run.clock": "virtual"})) as setup:
        world = setup.world
    for gym_id in ("Inner-v0", "Outer-v0", "Unused-v0"):  # as in a worker
        del gymnasium.registry[gym_id]
    env = world.make_environment()
    env.reset()
    assert env.step(0)[1] == 2
    assert "Unused-v0" not in gymnasium.registry


def test_a_sweep_in_which_every_run_fails_raises(tmp_path):
    env = Pays()
    env.reward = lambda: 1 / 0
    with pytest.raises(RunFailed, match=r"Every run .* ZeroDivisionError"):
        midstride.sweep(env, out=tmp_path, **HERE)


@pytest.mark.parametrize("clock", ["virtual", "wall"])
def test_make_env_takes_an_object(clock):
    given = Pays(3.0)
    with midstride.make_env(given, clock=clock, set={"world.expiry": "10s"}) as env:
        env.reset(seed=0)
        total, ended = 0.0, False
        while not ended:
            _, reward, ended, _, _ = env.step(0)
            total += reward
    assert (total, given.resets, given.closed) == (12, 0, False)


SCRIPT = """
import json, gymnasium, midstride, numpy as np

class Pays(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)
    dt = 0.02
    pay = 1.0

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), self.pay, self.steps == 4, False, {}

def see(observation):
    return observation

def run(target, clock, **options):
    return midstride.run(target, clock=clock, episodes=2, out=False, quiet=True, **options).returns

def sweep(target):
    trials = midstride.sweep(target, seeds=2, episodes=1, jobs=2, quiet=True).trials
    return [trial.returns[0] for trial in trials["default"]]

gymnasium.register("Pays-v0", Pays)
"""


def printed_by(ending, folder):
    (folder / "mine.py").write_text(SCRIPT + ending)
    done = subprocess.run([sys.executable, "mine.py"], capture_output=True, text=True, cwd=folder, timeout=200)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_script_runs_its_own_id_on_both_clocks_and_sweeps_it(tmp_path):
    ending = """
if __name__ == "__main__":
    runs = [run("Pays-v0", clock, set={"perception.function": see}) for clock in ("virtual", "wall")]
    print(json.dumps([*runs, sweep("Pays-v0")]))
"""
    assert printed_by(ending, tmp_path) == [[4, 4]] * 3


@pytest.mark.slow
def test_a_script_with_no_main_guard_gives_its_objects_to_workers(tmp_path):
    ending = """
env = Pays()
env.pay = 2.0
gymnasium.register("ByName-v0", "__main__:Pays")
with midstride.make_env("Pays-v0") as stepped:
    stepped.reset()
by_id = lambda: gymnasium.make("ByName-v0")
print(json.dumps([run(env, "virtual"), run(env, "wall"), sweep(env), run(by_id, "wall"), sweep(by_id)]))
"""
    assert printed_by(ending, tmp_path) == [[8, 8]] * 3 + [[4, 4]] * 2


@pytest.mark.slow
def test_another_process_continues_a_sweep_until_the_script_is_edited(tmp_path):
    ending = """
Pays.reward_scale = lambda self: {scale}
print(midstride.sweep(Pays(), seeds=1, episodes=1, out="kept", quiet=True).kept)
"""
    endings = [ending.format(scale=1), "# a comment\n" + ending.format(scale=1), ending.format(scale=2)]
    assert [printed_by(text, tmp_path) for text in endings] == [0, 1, 0]
