"""From a new interpreter to the first action, and the memory of all processes, beside bare Ray with four actors."""

import os
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
import turns

TITLE = "Start and memory"
ROUNDS = 3
SETTLED_S = 8


def since_launch_s():
    """This process's age. The kernel keeps its start in ticks since boot."""
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def megabytes():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.memory_full_info().pss for process in family) / 1e6


def bare_ray(_):
    from midstride.deploy import embedded

    embedded.lean_node = nullcontext  # Ray as `ray.init` starts it
    with embedded.embedded_ray(cpus=4):
        import ray

        @ray.remote(num_cpus=0)
        class Idle:
            def act(self):
                return 0

        actors = [Idle.remote() for _ in range(4)]
        ray.get([actor.act.remote() for actor in actors])
        started_s = since_launch_s()
        time.sleep(SETTLED_S)
        return started_s, megabytes()


def ours(seconds, _):
    import midstride

    figures = []

    def watch(session):
        if not figures and (slowest_us := session.summary()["reaction_us"]["max"]):
            first_tick_ns = session.store.metrics.gauges["world"]["origin_ns"]
            figures.append(since_launch_s() - (time.monotonic_ns() - first_tick_ns) / 1e9 + slowest_us / 1e6)
        if len(figures) == 1 and session.store.metrics.world_seconds > seconds:
            figures.append(megabytes())
            session.stop()

    with tempfile.TemporaryDirectory() as folder:
        midstride.run("Pendulum-v1", out=folder, quiet=True, watch=watch)
    return figures


def first_ever():
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NUMBA_CACHE_DIR"] = cache
        return ours(0, 0)[0]


def measure(peers):
    from midstride.terminal.progress import table

    turns.call(turns.OURS, ours, 0, 0)  # fills the caches of kernels, bytecode and files
    turns.call(peers, bare_ray, 0)
    runs = turns.take_turns({"Bare Ray": (peers, bare_ray), "midstride": (turns.OURS, ours, SETTLED_S)}, ROUNDS)
    (bare_s, bare_mb), (ours_s, ours_mb) = map(turns.medians, runs.values())
    first_s = turns.call(turns.OURS, first_ever)
    rows = [
        ["Bare Ray, four actors", f"{bare_s:.2f} s", f"{bare_mb:,.0f} MB"],
        ["midstride", f"{ours_s:.2f} s", f"{ours_mb:,.0f} MB"],
        ["midstride, first run ever", f"{first_s:.1f} s", ""],
    ]
    return f"""\
A default Pendulum run, timed from the launch of Python to its first action. Bare Ray has no dashboard, and is timed
until four empty actors have answered. Memory is the proportional set size of all processes {SETTLED_S} s later, our
spare worker included. Medians of {ROUNDS} rounds. The first run ever also compiles the kernels.

{table(["", "To the first action", "Memory"], rows)}

{turns.ratio_line("Start against bare Ray", ours_s / bare_s)}
{turns.ratio_line("Memory against bare Ray", ours_mb / bare_mb)}
"""
