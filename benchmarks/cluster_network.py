"""Pendulum with its learner on another host, behind delay and loss. The hosts are namespaces, so it needs root.

learning    reaction time and episodes to learn, beside the same run on one host
partition   the share of decisions on time while the learner's host is cut off, and how soon learning goes on
failover    how soon a lost host's learner is learning on another
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

from learning import PENDULUM_EPISODES, passed_after

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from midstride.runtime.storage.run_folder import EPISODES, read_episodes

from support import hosts
from support.processes import MIDSTRIDE, wait_for

# A trainer has cores of its own. Here it can at least keep off the robot's control core.
OFF_THE_CONTROL_CORE = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:-1]))]
ON_A_TRAINER = ["--address", "auto", "--set", "run.hosts.learner.labels.role=trainer"]


def add_trainer(network, robot, name, args):
    trainer = network.add(name, clock_ahead_s=3 * 3600, delay_ms=args.delay_ms)
    hosts.lose(args.loss_percent, robot, trainer)
    return trainer, hosts.start_joining(trainer, robot, "--label", "role=trainer", under=OFF_THE_CONTROL_CORE)


@contextmanager
def running(robot, name, *options):
    """Gives a function that waits for a summary that meets a condition."""
    process = robot.start(*MIDSTRIDE, "run", "Pendulum-v1", "--out", name, *options, log=f"{name}.log")

    def until(condition=bool):
        def met():
            assert process.poll() is None, robot.read(f"{name}.log")
            return (summary := robot.summary(name))["status"] == "running" and condition(summary) and summary

        return wait_for(met, seconds=600)

    try:
        yield until
    finally:
        hosts.interrupt(process)
        process.wait()


def learn(robot, name, *options):
    def returns():
        return [row.reward for row in read_episodes(robot.home / name / EPISODES)]

    with running(robot, name, *options) as until:
        until(lambda summary: min(passed_after(returns()), PENDULUM_EPISODES) <= summary["episodes"])
    summary = robot.summary(name)
    print(f"{name}: {passed_after(returns())} episodes {[round(it) for it in returns()]}, {summary['updates']} updates")
    print(f"  reaction {summary['reaction_us']} µs over {summary['steps']} steps, {summary['on_time']:.2%} on time")
    for link, delay in summary["link_delay_us"].items():
        print(f"  {link}: {delay} µs", flush=True)
    return summary["reaction_us"]["p99"]


def learning(network, robot, args):
    seed = ["--seed", args.seed]
    here_us = learn(robot, "local", *seed)
    hosts.start_head(robot)
    add_trainer(network, robot, "trainer", args)[1]()
    there_us = learn(robot, "remote", *seed, *ON_A_TRAINER)
    print(f"p99 reaction, remote over local: {there_us / here_us:.2f}")


def time_to_learn_again(until, began_s):
    """Until the actor holds fresh weights from a new learner that has made updates. Summaries come twice a second."""
    updates = until()["updates"]
    until(lambda summary: "granted" in (it := summary["workers"]["learner"]) and it["restarts"] > 0)
    placed_s = time.monotonic() - began_s
    updates = max(updates, until()["updates"])
    summary = until(lambda summary: summary["updates"] > updates and summary["weights_age_s"] < 1)
    host = summary["workers"]["learner"]["host"]
    print(
        f"placed on {host} after {placed_s:.1f} s, and acting on new weights after {time.monotonic() - began_s:.1f} s"
    )


def partition(network, robot, args):
    hosts.start_head(robot)
    trainer, joined = add_trainer(network, robot, "trainer", args)
    joined()
    with running(robot, "cut", *ON_A_TRAINER) as until:
        before = until(lambda summary: summary["updates"] > 100)
        hosts.cut(robot, trainer)
        time.sleep(args.seconds)
        after = until()
        missed = after["missed"] - before["missed"]
        decisions = after["counts"]["scheduled"] - before["counts"]["scheduled"]
        print(
            f"cut off for {args.seconds} s: {1 - missed / decisions:.2%} of {decisions} decisions on time", flush=True
        )
        hosts.lose(args.loss_percent, robot, trainer)
        healed_s = time.monotonic()
        wait_for(lambda: trainer.read("join.log").splitlines()[-1].startswith("Joined"))
        print(f"its host was in the cluster again {time.monotonic() - healed_s:.1f} s after the link was back")
        time_to_learn_again(until, healed_s)


def failover(network, robot, args):
    hosts.start_head(robot)
    (first, one), (_, other) = (add_trainer(network, robot, name, args) for name in ("trainer", "standby"))
    one()
    other()
    with running(robot, "lost", *ON_A_TRAINER) as until:
        until(lambda summary: summary["updates"] > 100)
        lost_s = time.monotonic()
        first.switch_off()
        time_to_learn_again(until, lost_s)


if __name__ == "__main__":
    parts = {"learning": learning, "partition": partition, "failover": failover}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--delay-ms", type=int, default=20, help="in each direction")
    parser.add_argument("--loss-percent", type=int, default=1, help="in each direction")
    parser.add_argument("--seconds", type=int, default=90, help="of the partition")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if obstacle := hosts.obstacle():
        sys.exit(f"This {obstacle}.")
    with tempfile.TemporaryDirectory() as folder, closing(hosts.Network(Path(folder))) as network:
        parts[args.part](network, network.add("robot"), args)
