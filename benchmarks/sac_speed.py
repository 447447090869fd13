"""10,000 whole Pendulum steps of plain SAC on one core, beside RLtools and SBX."""

import os
import statistics
import tempfile
import time

import gymnasium
import turns
from learning import greedy_return

TITLE = "Plain SAC"
STEPS = 10_000
WARM_STEPS = 400
SEEDS = 5
EPISODES = 50
PLAIN = {"layer_norm": False, "updates_per_step": 1, "actor_every": 1, "target_rate": 0.005, "step_size": 1e-3}
PLAIN |= {"hidden": [64, 64], "batch": 100, "n_step": 1}
TORQUE = 2.0


def ours(seed):
    import midstride

    turns.use_one_core()
    keys = {f"agent.{key}": value for key, value in PLAIN.items()}
    options = {"steps": STEPS, "clock": "virtual", "seed": seed, "set": keys, "quiet": True}
    with tempfile.TemporaryDirectory() as folder:
        kept = midstride.run("Pendulum-v1", out=folder, **options).summary
        policy = midstride.load_policy(midstride.export(folder))
    began = time.perf_counter()
    timed = midstride.run("Pendulum-v1", out=False, **options).summary
    seconds = time.perf_counter() - began
    assert timed["updates"] > 0.98 * STEPS and timed["weights_sha256"] == kept["weights_sha256"]
    return seconds, greedy_return("Pendulum-v1", EPISODES, policy)


class UnitTorque(gymnasium.ActionWrapper):
    """Quicker than Gymnasium's RescaleAction."""

    def __init__(self, env):
        super().__init__(env)
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def action(self, action):
        return TORQUE * action


def rltools(seed):
    os.environ["RL_TOOLS_FORCE_MKL"] = "1"
    from rltools import SAC

    turns.use_one_core()

    def make():
        env = UnitTorque(gymnasium.make("Pendulum-v1", disable_env_checker=True))
        env.reset(seed=seed)
        return env

    state = SAC(make, enable_evaluation=False, STEP_LIMIT=STEPS, interface_name="midstride_bench").State(seed)
    began = time.perf_counter()
    while not state.step():
        pass
    return time.perf_counter() - began, greedy_return(
        "Pendulum-v1", EPISODES, lambda observation: TORQUE * state.action(observation)
    )


def sbx(batched, seed):
    turns.use_one_core()
    from sbx import SAC

    settings = {"learning_rate": 1e-3, "batch_size": 100, "policy_kwargs": {"net_arch": [64, 64]}}
    model = SAC("MlpPolicy", "Pendulum-v1", seed=seed, train_freq=batched, gradient_steps=batched, **settings)
    model.learn(WARM_STEPS)
    began = time.perf_counter()
    model.learn(STEPS - WARM_STEPS, reset_num_timesteps=False)
    seconds = (time.perf_counter() - began) * STEPS / (STEPS - WARM_STEPS)
    return seconds, greedy_return(
        "Pendulum-v1", EPISODES, lambda observation: model.predict(observation, deterministic=True)[0]
    )


def measure(peers):
    from midstride.terminal.progress import table

    contenders = {
        "midstride": (turns.OURS, ours),
        "RLtools with MKL": (peers, rltools),
        "SBX, 20 updates in a call": (peers, sbx, 20),
        "SBX": (peers, sbx, 1),
    }
    runs = turns.take_turns(contenders, SEEDS)
    seconds = {name: statistics.median(time_s for time_s, _ in each) for name, each in runs.items()}
    rows = [
        [
            name,
            f"{time_s:.2f} s",
            f"{time_s / seconds['midstride']:.2f}x",
            ", ".join(f"{it:.0f}" for _, it in runs[name]),
        ]
        for name, time_s in seconds.items()
    ]
    return f"""\
{STEPS:,} whole steps of Gymnasium's Pendulum on one core: 64×64, batch 100, one update a step. Ours is a
`midstride.run` on the virtual clock, through all four nodes. Nobody's compiling is timed, and nobody evaluates or
writes files meanwhile. Times are medians of {SEEDS} seeds. Returns are means of {EPISODES} greedy episodes from the
same starts.

{table(["", "Time", "Against ours", "Return, by seed"], rows)}

{turns.ratio_line("Speed against RLtools", seconds["RLtools with MKL"] / seconds["midstride"])}
"""
