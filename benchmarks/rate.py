"""The highest rate with 99% of decisions on time while SAC learns, beside rtgym with Stable-Baselines3."""

import sys
import time
import warnings

import turns

TITLE = "Rate"
SECONDS = 5
ROUNDS = 3
ON_TIME = 0.99
SEPARATE = "midstride, `separate`"
INLINE = "midstride, `inline`"
PEER = "rtgym + SB3"
RATES_HZ = {
    SEPARATE: [1000, 2000, 2500, 3200, 4000, 5000],
    INLINE: [5000, 8000, 10_000, 12_500, 16_000, 20_000],
    PEER: [100, 200, 250, 320, 400, 500, 640, 800, 1000],
}


def ours(placement, rate_hz, _):
    from reaction import pendulum

    summary = pendulum(1 / rate_hz, SECONDS, placement)
    return summary["on_time"], summary["updates"] / SECONDS


def rtgym_sb3(rate_hz, seed):
    import gymnasium
    import numpy as np
    import rtgym
    from stable_baselines3 import SAC

    from midstride.runtime.clocks.cores import claim_cores, take_role

    pendulum = gymnasium.make("Pendulum-v1").unwrapped
    sent_s = []

    class Pendulum(rtgym.RealTimeGymInterface):
        def __init__(self):
            take_role("world", cores)  # rtgym makes it in the thread that keeps time

        def send_control(self, control):
            self.action = control
            sent_s.append(time.monotonic())

        def reset(self, seed=None, options=None):
            return [pendulum.reset(seed=seed)[0]], {}

        def get_obs_rew_terminated_info(self):
            observation, reward, *_ = pendulum.step(self.action)
            return [observation], reward, False, {}

        def get_observation_space(self):
            return gymnasium.spaces.Tuple([pendulum.observation_space])

        def get_action_space(self):
            return pendulum.action_space

        def get_default_action(self):
            return np.zeros(1, np.float32)

    warnings.simplefilter("ignore")
    sys.setswitchinterval(1e-4)  # or the timekeeping thread waits up to 5 ms for the interpreter
    with claim_cores() as cores:
        take_role("heavy", cores)
        timing = dict.fromkeys(("time_step_duration", "start_obs_capture"), 1 / rate_hz)
        env = gymnasium.make("real-time-gym-v1", config=rtgym.DEFAULT_CONFIG_DICT | timing | {"interface": Pendulum})
        settings = {"batch_size": 100, "policy_kwargs": {"net_arch": [64, 64]}, "seed": seed}
        model = SAC("MlpPolicy", gymnasium.wrappers.FlattenObservation(env), **settings).learn(120)
        sent_s.clear()
        end_s = time.monotonic() + SECONDS
        model.learn(10**9, lambda *_: time.monotonic() < end_s, reset_num_timesteps=False)
    reached_hz = (len(sent_s) - 1) / (sent_s[-1] - sent_s[0])
    return min(reached_hz / rate_hz, 1.0), reached_hz


def measure(peers):
    from midstride.terminal.progress import table

    climbing = {
        SEPARATE: (turns.OURS, ours, "separate"),
        INLINE: (turns.OURS, ours, "inline"),
        PEER: (peers, rtgym_sb3),
    }
    best = dict.fromkeys(climbing, (0, 0, 0))
    beyond = dict.fromkeys(climbing, "")  # the first rate that was too high
    rung = 0
    while climbing:
        contenders = {name: (*contender, RATES_HZ[name][rung]) for name, contender in climbing.items()}
        for name, runs in turns.take_turns(contenders, ROUNDS).items():
            share, updates = turns.medians(runs)
            rate_hz = RATES_HZ[name][rung]
            if share >= ON_TIME:
                best[name] = (rate_hz, share, updates)
            else:
                beyond[name] = f"{share:.2%} at {rate_hz:,} Hz"
            if beyond[name] or rate_hz == RATES_HZ[name][-1]:
                del climbing[name]
        rung += 1
    rows = [[name, f"{hz:,} Hz", f"{share:.2%}", f"{n:,.0f}", beyond[name]] for name, (hz, share, n) in best.items()]
    return f"""\
Pendulum's rate is raised until fewer than 99% of decisions are on time, while a 64×64 SAC learns with batches of 100.
SB3 makes one update a step, rtgym's thread gets our control core and priority, and every action that it sends counts
as on time. Medians of {ROUNDS} rounds of {SECONDS} s.

{table(["", "Highest rate", "On time", "Updates a second", "The next rate tried"], rows)}

{turns.ratio_line(f"`separate` against {PEER}", best[SEPARATE][0] / best[PEER][0])}
{turns.ratio_line(f"`inline` against {PEER}", best[INLINE][0] / best[PEER][0])}
"""
