"""Sutton's four replacements for waiting, each against its absence."""

import math

import numpy as np
from gymnasium.spaces import Discrete
from matplotlib.axes import Axes
from numpy.random import Generator

from midstride.commands.sweep.results import Trial
from midstride.devices.device import Device, Sample
from midstride.reports.intervals import Estimate
from midstride.runtime.durations import SECOND, Nanos
from midstride.studies.lab import Lab, curve, last_checkpoint

JOURNEY_S = 1.0
HORIZON_S = 1.0
STAGES = 100


class Journey(Device):
    """Takes a second whatever the agent does, and shows which hundredth it is in. Readings are up to `jitter_s` late.

    It costs 1 a second, or with `per_step` 0.01 a reading, which is the same at 10 ms.
    """

    hardware = False

    def __init__(self, jitter_s: float = 0.0, per_step: bool = False) -> None:
        self.observation_space = Discrete(STAGES + 1)
        self.action_space = Discrete(1)
        self._jitter_s = jitter_s
        self._per_step = per_step

    def reset(self, now: Nanos, rng: Generator) -> None:
        self._rng = rng
        self._began_ns: Nanos | None = None
        self._paid_s = 0.0
        self._due_s = 0.0

    def write(self, now: Nanos, action: int) -> None:
        pass

    def read(self, now: Nanos) -> Sample | None:
        if self._began_ns is None:
            self._began_ns = now
        seconds = min((now - self._began_ns) / SECOND, JOURNEY_S)
        if seconds < self._due_s:
            return None
        cost = 0.01 if self._per_step else seconds - self._paid_s
        self._paid_s = seconds
        self._due_s = min(seconds + self._jitter_s * self._rng.random(), JOURNEY_S)
        return Sample(round(seconds / JOURNEY_S * STAGES), -cost, seconds == JOURNEY_S)

    def halt(self) -> None:
        pass


def conduct(lab: Lab) -> None:
    clock, faster, grid, critterbot, delayed = lab.panels(
        ("1. Value of the start", "period"),
        ("2. CartPole seen every 80 ms: return", "world seconds"),
        ("3. Open grid: share of goals reached", "episode"),
        ("3. Critterbot: return", "episode"),
        ("4. Critterbot delayed by 200 ms: return", "episode"),
    )
    _clock_time(lab, clock)
    _acting_faster(lab, faster)
    _exploration(lab, grid, critterbot)
    _delayed_trace(lab, delayed)


def _clock_time(lab: Lab, axes: Axes) -> None:
    periods = {"10 ms": (0.01, 0.0), "50 ms": (0.05, 0.0), "jittered, 10 to 60 ms": (0.01, 0.06)}
    variants = {
        f"{rule}, {name}": _journey_setting(period_s, jitter_s, per_step=rule == "per step")
        for rule in ("by the clock", "per step")
        for name, (period_s, jitter_s) in periods.items()
    }
    target = {"world": {"kind": Journey, "expiry": "1s"}, "agent": {"kind": "sarsa", "step_size": 0.2}}
    trials = lab.sweep("clock", target, variants, lab.pick(2, 5, 30), episodes=lab.pick(50, 150, 150))
    exact = -HORIZON_S * (1 - math.exp(-JOURNEY_S / HORIZON_S))
    spreads = {}
    for rule in ("by the clock", "per step"):
        values = [
            lab.row(
                f"1. {rule}, {name}: value",
                [last_checkpoint(trial).weights["q"][0, 0] for trial in trials[f"{rule}, {name}"]],
                f"{exact:.3f}",
            )
            for name in periods
        ]
        axes.errorbar(
            [name.split(",")[0] for name in periods],
            [value.mean for value in values],
            [value.high - value.mean for value in values],
            marker="o",
            label=rule,
        )
        spreads[rule] = max(abs(value.mean / exact - 1) for value in values)
    axes.axhline(exact, color="grey", linestyle=":", label="exact")
    axes.legend(fontsize=8, frameon=False)
    lab.finding("1. By the clock, all three values are within 5% of the exact one", spreads["by the clock"] < 0.05)
    lab.finding("1. Per step, they are not", spreads["per step"] > 0.05)


def _journey_setting(period_s: float, jitter_s: float, per_step: bool) -> dict[str, object]:
    """Per step, γ and λ are those that suit 10 ms, whatever the period. So their times stretch with the period."""
    stretch = period_s / 0.01 if per_step else 1
    return {
        "world.period": f"{period_s}s",
        "world.options": {"jitter_s": jitter_s, "per_step": per_step},
        "agent.by_clock": not per_step,
        "agent.horizon": f"{HORIZON_S * stretch}s",
        "agent.trace": f"{2 * stretch}s",
    }


def _acting_faster(lab: Lab, axes: Axes) -> None:
    variants: dict[str, dict[str, object]] = {
        "waiting for each reading": {},
        "acting every 20 ms": {"world.reuse_readings": True, "perception.actions": 3},
    }
    seconds = lab.pick(80, 800, 2000)
    common = {"world.sensor_period": "80ms", "agent.kind": "expected-sarsa"}
    trials = lab.sweep("faster", "CartPole-v1", variants, lab.pick(2, 8, 30), duration=seconds, set=common)
    ends = []
    for name, runs in trials.items():
        times = np.linspace(0, seconds, 100)
        returns = np.array(
            [np.interp(times, [row.world_seconds for row in trial.episodes], trial.returns) for trial in runs]
        )
        ends.append(lab.row(f"2. {name}: return, last fifth of the time", returns[:, -20:].mean(1)))
        curve(axes, name, returns, times, bins=20)
    lab.finding("2. Acting faster than the sensor beats waiting for it", ends[1].above(ends[0]))


def _compare(lab: Lab, axes: Axes, label: str, trials: dict[str, list[Trial]]) -> list[Estimate]:
    for name, runs in trials.items():
        curve(axes, name, [trial.returns for trial in runs], bins=20)
    return [
        lab.row(label.format(name), [trial.figures["mean_return"] for trial in runs]) for name, runs in trials.items()
    ]


def _exploration(lab: Lab, grid: Axes, critterbot: Axes) -> None:
    world = {"kind": "grid", "map": ["S" + "." * 13, *["." * 14] * 12, "." * 13 + "G"], "step_limit": 60}
    variants: dict[str, dict[str, object]] = {
        "ε-greedy": {},
        "held random actions": {"agent.noise_time": "50ms"},
        "boredom bonus": {"agent.boredom": 0.003},
    }
    target = {"world": world, "agent": {"kind": "q-learning", "epsilon": 0.3}}
    trials = lab.sweep("grid", target, variants, lab.pick(2, 12, 50), episodes=lab.pick(40, 400, 400))
    plain, held, bored = _compare(lab, grid, "3. {}: share of goals reached", trials)
    lab.finding("3. Holding random actions finds a far goal more often", held.above(plain))
    lab.finding("3. So does a boredom bonus", bored.above(plain))

    variants = {"independent noise": {}, "correlated over 100 ms": {"agent.noise_time": "100ms"}}
    trials = lab.sweep("noise", "critterbot", variants, lab.pick(2, 12, 50), episodes=lab.pick(5, 100, 100))
    _compare(lab, critterbot, "3. {}: mean return", trials)
    quivering, smooth = (
        lab.row(
            f"3. {name}: seconds to the target, first 5 episodes",
            [trial.episodes[4].world_seconds / 5 for trial in runs],
        )
        for name, runs in trials.items()
    )
    lab.finding("3. With correlated noise, an untrained robot gets up to speed sooner", quivering.above(smooth))


def _delayed_trace(lab: Lab, axes: Axes) -> None:
    variants: dict[str, dict[str, object]] = {
        "short trace": {},
        "long trace": {"agent.trace": "200ms"},
        "trace that peaks at the delay": {"agent.trace_delay": "200ms"},
    }
    common = {"world.motor_delay": "200ms", "world.time_limit": "2s", "perception.history": 1, "perception.actions": 0}
    trials = lab.sweep(
        "trace", "critterbot", variants, lab.pick(2, 30, 100), episodes=lab.pick(10, 100, 100), set=common
    )
    short, long, shaped = _compare(lab, axes, "4. {}: mean return", trials)
    lab.finding("4. A trace shaped to the delay beats the same trace unshaped", shaped.above(short))
    lab.finding("4. It also beats a trace as long as the delay", shaped.above(long))
