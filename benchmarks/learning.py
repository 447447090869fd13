"""How much experience the default agents need, through the public API.

pendulum   episodes until the mean of the last three passes -300 (five seeds); takes --clock wall
greedy     steps until the mean of 20 greedy episodes reaches a task's mark (three seeds); needs the mujoco extra
temporl    return and decisions of greedy Pendulum episodes after 10,000 steps, with and without the skip head
"""

import argparse
import math
import statistics
import tempfile

import gymnasium

import midstride

FIRST_START = 1000
PENDULUM_MARK = -300
PENDULUM_EPISODES = 20
TASKS = {"CartPole-v1": (475, None), "Acrobot-v1": (-100, "200ms"), "Reacher-v5": (-6, None)}
EVERY = 2500
MOST_STEPS = 50_000
GREEDY_EPISODES = 20
TEMPORL_STEPS = 10_000


def passed_after(returns):
    ends = range(3, len(returns) + 1)
    return next((end for end in ends if statistics.fmean(returns[end - 3 : end]) > PENDULUM_MARK), math.inf)


def stop_once_passed(session):
    if passed_after([row.reward for row in session.store.episodes]) < math.inf:
        session.stop()


def pendulum(seeds, clock):
    needed = []
    for seed in range(seeds or 5):
        options = {"clock": clock, "seed": seed, "out": False, "quiet": True, "watch": stop_once_passed}
        result = midstride.run("Pendulum-v1", episodes=PENDULUM_EPISODES, **options)
        needed.append(passed_after(result.returns))
        print(f"  seed {seed}: {[round(value) for value in result.returns]}", flush=True)
    print(f"Pendulum-v1, {clock} clock: episodes {needed}, median {statistics.median(needed)}")


def greedy_return(task, episodes, policy, reset=lambda: None):
    """The mean return of any library's policy, from the same starts."""
    env = gymnasium.make(task)
    total = 0.0
    for episode in range(episodes):
        observation, _ = env.reset(seed=FIRST_START + episode)
        reset()
        ended = False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            total = total + float(reward)
            ended = terminated or truncated
    return total / episodes


def evaluate(folder, seed, episodes):
    return midstride.eval(folder, episodes=episodes, seed=FIRST_START + seed, quiet=True)


def steps_until(task, seed, clock):
    mark, period = TASKS[task]
    with tempfile.TemporaryDirectory() as folder:
        midstride.run(task, steps=EVERY, clock=clock, period=period, seed=seed, out=folder, quiet=True)
        for steps in range(EVERY, MOST_STEPS + 1, EVERY):
            if evaluate(folder, seed, GREEDY_EPISODES).mean_return >= mark:
                return steps
            midstride.resume(folder, steps=EVERY, quiet=True)
    return math.inf


def greedy(seeds, clock):
    for task, (mark, _) in TASKS.items():
        needed = [steps_until(task, seed, clock) for seed in range(seeds or 3)]
        print(f"{task} reaches {mark}: steps {needed}, median {statistics.median(needed)}", flush=True)


def temporl(seeds, clock):
    for kind in ("sac", "temporl"):
        returns = []
        decisions = []
        for seed in range(seeds or 5):
            with tempfile.TemporaryDirectory() as folder:
                options = {"clock": clock, "seed": seed, "out": folder, "quiet": True, "set": {"agent.kind": kind}}
                midstride.run("Pendulum-v1", steps=TEMPORL_STEPS, **options)
                result = evaluate(folder, seed, 50)
            returns.append(round(result.mean_return))
            decisions.append(round(statistics.fmean(row.decisions for row in result.episodes)))
        print(f"{kind}: returns {returns}, mean {statistics.fmean(returns):.0f}; ", end="")
        print(f"decisions {decisions}, mean {statistics.fmean(decisions):.0f}", flush=True)


if __name__ == "__main__":
    parts = {"pendulum": pendulum, "greedy": greedy, "temporl": temporl}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--clock", choices=["virtual", "wall"], default="virtual")
    parser.add_argument("--seeds", type=int)
    args = parser.parse_args()
    parts[args.part](args.seeds, args.clock)
