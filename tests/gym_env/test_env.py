"""Any world as a Gymnasium environment."""

import time

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.utils.env_checker import check_env

import midstride
from midstride import BadInput, DeviceFault, RunFailed

from support import toys


class Fragile(toys.Counter):
    def read(self, now):
        if self.step == 2:
            raise DeviceFault("It overheated.")
        return super().read(now)


class Logging(toys.Counter):
    """Hardware with a guard, which reads its own action and writes down its calls."""

    hardware, safe_action = True, 0.0

    def __init__(self, path):
        super().__init__(length=10**9)
        self.path, self.action = path, 0.0

    def note(self, text):
        with open(self.path, "a") as file:  # noqa: PTH123
            print(text, file=file)

    def reset(self, now, rng):
        self.note("reset")

    def write(self, now, action):
        self.action = float(action[0])
        self.note(round(self.action, 3))

    def read(self, now):
        return midstride.Sample([abs(self.action)], 1.0)

    def halt(self):
        self.action = 0.0
        self.note("halt")


def virtual(target=None, **changes):
    toys.calls.clear()
    return midstride.make_env(target or toys.tables(), clock="virtual", set=changes)


@pytest.mark.filterwarnings("ignore::UserWarning")  # advice on the spaces, which are the world's own
@pytest.mark.parametrize(
    "target", ["Pendulum-v1", "CartPole-v1", "critterbot", "cliff-walking", toys.tables(toys.Nested)], ids=str
)
def test_it_passes_gymnasiums_checks(target):
    with virtual(target) as env:
        check_env(env)


def test_an_episode_is_the_devices():
    env = virtual()
    assert env.reset()[0] == 0
    steps = [env.step([0.1 * number]) for number in (1, 2, 3, 4, 50)]
    assert [(seen[0], reward, ended) for seen, reward, ended, _, _ in steps] == [(n, n, n == 5) for n in range(1, 6)]
    assert steps[0][4] == {"elapsed_s": 0.01, "reaction_s": 0.0, "expired": False, "halted": ""}
    assert toys.writes() == [(0, -0.5), (0, 0.1), (10, 0.2), (20, 0.3), (30, 0.4), (40, 1.0), (50, -0.5)]
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step([0])
    assert env.reset()[0] == 0
    env.step([0])
    assert env.reset()[0] == 0  # in the middle of an episode
    for action in ([np.nan], [0, 0], "left"):
        with pytest.raises(BadInput, match="not a finite action"):
            env.step(action)
    env.close()
    assert toys.calls[-1][0] == "halt"


def test_seeds_differ_and_a_time_limit_truncates():
    env = virtual("Pendulum-v1", **{"world.time_limit": "0.2s"})
    assert (env.reset(seed=1)[0] != env.reset(seed=2)[0]).any()
    assert [env.step([0])[3] for _ in range(4)] == [False, False, False, True]


def test_a_fault_truncates_the_episode_and_a_simulator_goes_on():
    env = virtual({"world": {"kind": f"{__file__}:Fragile"}})
    for _ in range(2):
        assert env.reset()[0] == 0
        *_, (_, _, terminated, truncated, info) = [env.step([0]) for _ in range(3)]
        assert (terminated, truncated, info["halted"]) == (False, True, "It overheated.")


def test_on_the_wall_clock_the_world_goes_on_and_the_guard_holds(tmp_path):
    log = tmp_path / "log"
    limits = {"action": 0.8, "0": 0.7}
    world = {
        "kind": f"{__file__}:Logging",
        "options": {"path": str(log)},
        "limits": limits,
        "ramp": "0s",
        "expiry": "0.5s",
    }
    children = set(psutil.Process().children())
    with pytest.raises(BadInput, match="arm=True"):
        midstride.make_env({"world": world})
    with pytest.raises(BadInput, match=r"Unknown key world\.colour"):
        midstride.make_env({"world": world | {"colour": 1}})
    assert not log.exists() or "reset" not in log.read_text()
    with midstride.make_env({"world": world}, arm=True) as env:
        env.reset()
        assert env.step([0.5])[0] == 0.5
        time.sleep(1.0)
        assert log.read_text().split()[-1] == "0.0"  # the safe action, while the caller was away
        seen, reward, _, _, info = env.step([0.6])
        assert seen == 0 and info["expired"] and info["elapsed_s"] >= 1 and reward > 10
        *_, truncated, info = env.step([1.0])
        assert truncated and "0.7" in info["halted"] and log.read_text().split()[-2:] == ["0.8", "halt"]
        with pytest.raises(RunFailed, match="arm"):
            env.reset()
        env.arm()
        env.reset()
        assert env.step([0.25])[0] == 0.25
    assert log.read_text().split()[-1] == "halt" and set(psutil.Process().children()) == children


@pytest.mark.slow
def test_stable_baselines3_learns_on_an_emulated_robot(tmp_path):
    baselines = pytest.importorskip("stable_baselines3", reason="`make test-full` installs it")
    pytest.importorskip("torch").set_num_threads(1)
    target = midstride.init("arduino", tmp_path, emulator=True)[0]
    with midstride.make_env(target, period="50ms", set={"world.time_limit": "2s"}, arm=True) as env:
        env = gymnasium.wrappers.TransformReward(env, lambda reward: reward * 2)
        env = gymnasium.wrappers.TransformObservation(env, lambda seen: seen / 10, env.observation_space)
        env = gymnasium.wrappers.RecordEpisodeStatistics(env)
        network = {"net_arch": [64, 64]}
        options = {"gamma": 0.8, "learning_rate": 3e-3, "batch_size": 64, "gradient_steps": 2, "ent_coef": 0.05}
        baselines.SAC("MlpPolicy", env, learning_starts=200, policy_kwargs=network, seed=0, **options).learn(1400)
    returns = list(env.return_queue)
    assert np.mean(returns[-8:]) > np.mean(returns[:5]) / 2, returns  # returns are costs, so this halves them
