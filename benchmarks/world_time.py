"""World time until Pendulum is learned, beside SB3's default SAC and a tuned DroQ."""

import math
import statistics

import turns
from learning import passed_after, stop_once_passed

TITLE = "World time to learn"
SEEDS = 5
MOST_EPISODES = 40
EPISODE_STEPS = 200
EPISODE_S = 10.0
DROQ = {"gradient_steps": 20, "policy_delay": 2, "tau": 0.02, "learning_rate": 1e-3, "batch_size": 100}
DROQ_NETWORKS = {"net_arch": [64, 64], "dropout_rate": 0.01, "layer_norm": True}
"""The best of four settings tried."""


def ours(seed):
    import midstride

    result = midstride.run(
        "Pendulum-v1", episodes=MOST_EPISODES, seed=seed, out=False, quiet=True, watch=stop_once_passed
    )
    needed = passed_after(result.returns)
    return result.episodes[needed - 1].world_seconds if needed < math.inf else needed


def world_seconds(model):
    def needed():
        return passed_after([episode["r"] for episode in model.ep_info_buffer])

    model.learn(MOST_EPISODES * EPISODE_STEPS, lambda *_: needed() == math.inf)
    return needed() * EPISODE_S


def sb3(seed):
    from stable_baselines3 import SAC

    return world_seconds(SAC("MlpPolicy", "Pendulum-v1", seed=seed))


def droq(seed):
    from sbx import SAC

    return world_seconds(SAC("MlpPolicy", "Pendulum-v1", seed=seed, policy_kwargs=DROQ_NETWORKS, **DROQ))


def measure(peers):
    from midstride.terminal.progress import table

    contenders = {"midstride": (turns.OURS, ours), "DroQ in SBX, tuned": (peers, droq), "SB3's SAC": (peers, sb3)}
    runs = turns.take_turns(contenders, SEEDS)
    medians = ours_s, droq_s, sb3_s = [statistics.median(each) for each in runs.values()]
    rows = [
        [name, f"{median:.1f} s", ", ".join(f"{it:.0f}" for it in runs[name])]
        for name, median in zip(runs, medians, strict=True)
    ]
    settings = ", ".join(f"`{key}={value}`" for key, value in (DROQ | DROQ_NETWORKS).items())
    return f"""\
Until the mean of the last three Pendulum episodes passes −300. midstride runs with its defaults on the wall clock,
resets included. For the others the world waits, and each step counts as 50 ms. SB3 has its defaults. DroQ has
{settings}.

{table(["", "Median", "By seed"], rows)}

{turns.ratio_line("Against SB3's SAC", ours_s / sb3_s)}
{turns.ratio_line("Against DroQ", ours_s / droq_s)}
"""
