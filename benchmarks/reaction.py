"""Reaction time of a real run, beside other transports over the same three hops."""

import ctypes
import tempfile

import relays
import turns

import midstride

TITLE = "Reaction"
PERIOD_NS = 1_000_000
SECONDS = 5
ROUNDS = 5
NO_RANDOM_ADDRESSES = 0x40000


def pendulum(period_s, seconds, placement):
    """The summary of a default run, recording included."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"period": period_s, "duration": seconds, "set": {"run.placement": placement}}
        return midstride.run("Pendulum-v1", out=folder, quiet=True, **options).summary


def ours(placement, _):
    summary = pendulum(PERIOD_NS / 1e9, SECONDS, placement)
    return summary["reaction_us"]["p50"], summary["reaction_us"]["p99"], summary["on_time"]


def ours_in_one_layout(number):
    ctypes.CDLL(None).personality(NO_RANDOM_ADDRESSES)  # for the processes started from here on
    return ours("separate", number)


def measure(peers):
    from midstride.terminal.progress import table

    contenders = {
        "Bare pyzmq": (peers, relays.pyzmq, PERIOD_NS, SECONDS),
        "midstride": (turns.OURS, ours, "separate"),
        "Ray compiled graph": (peers, relays.ray_compiled, PERIOD_NS, SECONDS, False),
        "Ray compiled graph, working": (peers, relays.ray_compiled, PERIOD_NS, SECONDS, True),
        "dora-rs": (peers, relays.dora, PERIOD_NS, SECONDS, False),
        "dora-rs, working": (peers, relays.dora, PERIOD_NS, SECONDS, True),
        "Ray calls": (peers, relays.ray_calls, PERIOD_NS, SECONDS),
        "midstride, under `setarch -R`": (turns.OURS, ours_in_one_layout),
        "midstride, `inline` (no hops)": (turns.OURS, ours, "inline"),
    }
    figures = {name: turns.medians(runs) for name, runs in turns.take_turns(contenders, ROUNDS).items()}
    rows = [[name, f"{p50:,.0f} µs", f"{p99:,.0f} µs", f"{share:.2%}"] for name, (p50, p99, share) in figures.items()]

    def against(name, quantile):
        column = ("p50", "p99").index(quantile)
        ratio = figures["midstride"][column] / figures[name][column]
        return turns.ratio_line(f"{quantile} against {name}", ratio)

    return f"""\
World → perception → actor → world at 1 kHz, with the three processes on one core and the other core saturated.
midstride steps Pendulum, runs SAC's policy, records everything and learns. The others only pass 80 bytes on, unless
marked as working: then they also step Pendulum, pass its arrays and run a 64×64 policy in numpy. All get real-time
priority where it is granted, except Ray's compiled graph, whose channels spin and then hang. Medians of {ROUNDS}
rounds of {SECONDS} s.

{table(["", "p50", "p99", "On time"], rows)}

{against("Ray calls", "p50")}
{against("dora-rs", "p99")}
{against("Ray compiled graph", "p99")}
{against("Bare pyzmq", "p50")}
"""
