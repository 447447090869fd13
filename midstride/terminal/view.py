"""A run as the user watches it: a live panel in a terminal, and plain lines elsewhere."""

import statistics
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from midstride.reports.diagnosis import advise_on_lateness, diagnose
from midstride.running.session import Session
from midstride.runtime.durations import format_seconds
from midstride.terminal.prompts import ArmingPrompt

_REFRESH_S, _PLAIN_EVERY_S, _WINDOW = 0.5, 5.0, 8
_CHART_ROWS, _MOST_POINTS = 8, 4096
_BLOCKS = " ▁▂▃▄▅▆▇█"
_LOSSES = [
    "commands_expired",
    "commands_refused",
    "safe_stops",
    "readings_not_finite",
    "wild_readings",
    "wild_rewards",
    "states_not_finite",
    "weights_not_finite",
    "transitions_lost",
    "frames_refused",
    "messages_dropped",
    "saves_failed",
]


def chart(values: Sequence[float], width: int) -> list[str]:
    """Rows of block characters, top first, with the range at the left. Many values are averaged to fit."""
    columns = min(len(values), width)
    means = [
        statistics.fmean(values[len(values) * column // columns : len(values) * (column + 1) // columns])
        for column in range(columns)
    ]
    low, high = min(means), max(means)
    heights = [1 + round((mean - low) / (high - low or 1) * (8 * _CHART_ROWS - 1)) for mean in means]
    labels = {_CHART_ROWS - 1: f"{high:.4g}", 0: f"{low:.4g}"}
    stretch = max(1, min(8, width // columns))
    gap = " " * (stretch > 2)
    return [
        f"{labels.get(row, ''):>9} │"
        + "".join(_BLOCKS[min(max(height - 8 * row, 0), 8)] * (stretch - len(gap)) + gap for height in heights)
        for row in reversed(range(_CHART_ROWS))
    ]


def _time(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    return f"{microseconds:.0f} µs" if microseconds < 1e3 else f"{microseconds / 1e3:,.1f} ms"


def _verdict(reason: str, summary: dict[str, Any]) -> str:
    """A learner that says what it waits for is not in trouble."""
    return f"{'No updates yet' if reason == summary['waiting'] else 'Nothing is being learned'}: {reason}."


class View:
    """A `Watcher`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._live = Live(console=self._console, auto_refresh=False) if self._console.is_terminal else None
        self._recent: deque[dict[str, Any]] = deque(maxlen=_WINDOW)
        self._reward_rates: list[float] = []
        self._latest_rates: deque[float] = deque(maxlen=_WINDOW)
        self._looks, self._looks_per_point = 0, 1
        self._looked_s = self._printed_s = 0.0
        self._notices = 0
        self._announced = False
        self._prompt: ArmingPrompt | None = None
        self._drive: Session | None = None
        self._reason: str | None = None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Whether torque is on is said here, so that no way of ending leaves it out."""
        self._stop_panel()
        if self._drive and (power := self._drive.summary()["power"]):
            with suppress(OSError):
                self._say(power)

    def _stop_panel(self) -> None:
        with suppress(OSError):
            if self._live:
                self._live.stop()

    def __call__(self, session: Session) -> None:
        self._drive = session
        if time.monotonic() - self._looked_s < _REFRESH_S and not session.over:
            return
        self._looked_s, summary = time.monotonic(), session.summary()
        with suppress(OSError):  # a closed terminal or pipe must not end the run
            self._show(session, summary)

    def _show(self, session: Session, summary: dict[str, Any]) -> None:
        self._announce(session, summary)
        self._offer_arming(session, summary)
        if summary["status"] != "starting":
            last = self._recent[-1] if self._recent else summary
            if (elapsed_s := summary["world_seconds"] - last["world_seconds"]) > 0:
                gained = summary["counts"].get("reward", 0) - last["counts"].get("reward", 0)
                self._note_reward_rate(gained / elapsed_s)
            self._recent.append(summary)
        reason = None
        if self._recent and session.builder.evaluating is None and not session.over:
            reason = diagnose(summary, self._recent[0], session.store.episodes, session.builder.setup.problem.period_s)
        if self._live:
            self._live.update(self._panel(session, summary, reason), refresh=self._prompt is None)
        elif self._recent:
            if reason and (self._reason is None or reason[:12] != self._reason[:12]):
                self._say(_verdict(reason, summary))
            self._reason = reason
            if session.over or (self._looked_s - self._printed_s >= _PLAIN_EVERY_S and summary["steps"]):
                self._printed_s = self._looked_s
                self._say(" | ".join(f"{label} {value}" for label, value in self._facts(session, summary)))
        if session.over and summary["below_best"]:
            self._stop_panel()
            self._say(summary["below_best"])
        if session.over and summary["status"] != "failed":
            where = (
                f" Results and report.html are in {session.store.folder}"
                if session.store.folder and not summary["save_trouble"]
                else ""
            )
            self._stop_panel()  # so that the last words come below the panel
            if advice := advise_on_lateness(summary):
                self._say(advice)
            self._say(f"{summary['status'].capitalize()}.{where}")

    def _note_reward_rate(self, rate: float) -> None:
        """The curve spans the whole run in bounded memory: when it is full, its points are merged in pairs."""
        self._latest_rates.append(rate)
        self._looks += 1
        if self._looks % self._looks_per_point == 0:
            self._reward_rates.append(rate)
        if len(rates := self._reward_rates) == _MOST_POINTS:
            self._reward_rates = [(a + b) / 2 for a, b in zip(rates[::2], rates[1::2], strict=True)]
            self._looks_per_point *= 2

    def _say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def _announce(self, session: Session, summary: dict[str, Any]) -> None:
        if not self._announced and summary["status"] != "starting":
            self._announced, experiment = True, session.builder.setup.experiment
            period = format_seconds(session.builder.setup.problem.period_s)
            kind = experiment.agent.kind.rpartition("/")[2]
            self._say(f"{self._name}: {kind} every {period}, on the {experiment.run.clock} clock")
            for name, worker in summary["workers"].items():
                if "granted" in worker:
                    where = f"on {worker['host']}, " * bool(experiment.run.hosts)
                    self._say(f"  {name}: {where}pid {worker['pid']}, {worker['granted']}")
        total = summary["counts"].get("notices", 0)
        for notice in summary["notices"][-(total - self._notices) :] if total > self._notices else ():
            if notice != summary["cause"]:  # that one ends the run, as its error
                self._say(notice)
        self._notices = total

    def _offer_arming(self, session: Session, summary: dict[str, Any]) -> None:
        """The panel stands still meanwhile: redrawing it would wipe out what the user types."""
        if session.over or not summary["needs_arming"]:
            if self._prompt and self._live:
                self._live.start()
            self._prompt = None
            return
        if self._prompt is None:
            self._stop_panel()
            self._prompt = ArmingPrompt(self._say, session.store.folder)
        if self._prompt.answered(summary["halt_number"]):
            session.arm(summary["halt_number"])

    def _facts(self, session: Session, summary: dict[str, Any]) -> list[tuple[str, str]]:
        counts, reaction, episodes = summary["counts"], summary["reaction_us"], session.store.episodes
        first = self._recent[0] if self._recent else summary
        ended = f"{len(episodes):,} episode{'s' * (len(episodes) != 1)}"
        facts = [("time", f"{summary['world_seconds']:,.1f} s, {summary['steps']:,} steps, {ended}")]
        if episodes:
            last = [row.reward for row in episodes[-3:]]
            facts.append(("return", f"{last[-1]:.5g} (mean of last {len(last)}: {statistics.fmean(last):.5g})"))
        elif self._reward_rates:
            facts.append(("reward", f"{statistics.fmean(self._latest_rates):.4g} per second"))
        facts.append(("reaction", ", ".join(f"{name} {_time(reaction[name])}" for name in ("p50", "p99", "max"))))
        if summary["on_time"] is not None:
            missed = f"{summary['missed']:,} missed, {counts.get('ticks_skipped', 0):,} ticks skipped"
            facts.append(("on time", f"{summary['on_time']:.2%} ({missed})"))
        if session.builder.evaluating is None:
            rate = (summary["updates"] - first["updates"]) / (summary["world_seconds"] - first["world_seconds"] or 1)
            facts.append(("updates", f"{summary['updates']:,} ({max(rate, 0):,.0f} per second)"))
            facts.append(("weights' age", _time(summary["weights_age_s"] and summary["weights_age_s"] * 1e6)))
        troubles = {name.replace("_", " "): counts.get(name) for name in _LOSSES}
        troubles |= {f"{name} restarts": worker["restarts"] for name, worker in summary["workers"].items()}
        for label, named in (("faults", troubles), ("device", summary["device"])):
            if any(named.values()):
                facts.append((label, ", ".join(f"{name} {value:,.6g}" for name, value in named.items() if value)))
        return facts

    def _panel(self, session: Session, summary: dict[str, Any], reason: str | None) -> Panel:
        run, episodes = session.builder.setup.experiment.run, session.store.episodes
        parts: list[Any] = []
        lengths = ((run.duration, "world_seconds"), (run.steps, "steps"), (run.episodes, "episodes"))
        if shares := [summary[key] / length for length, key in lengths if length]:
            parts.append(bar := Table.grid(expand=True))
            bar.add_row(ProgressBar(1.0, max(shares)))
        curve = [row.reward for row in episodes[:: len(episodes) // _MOST_POINTS + 1]] or self._reward_rates
        if curve:
            parts.append(Text("return by episode" if episodes else "reward per second", "dim"))
            parts.append(Text("\n".join(chart(curve, max(self._console.width - 16, 8))), "cyan", no_wrap=True))
        facts = Table.grid(padding=(0, 2))
        for label, value in self._facts(session, summary):
            facts.add_row(Text(label, "dim"), Text(value))
        parts.append(facts)
        if reason:
            parts.append(Text(_verdict(reason, summary), "yellow"))
        hint = None if session.over else "Ctrl-C stops and saves"
        return Panel(Group(*parts), title=Text(f"{self._name}: {summary['status']}"), subtitle=hint)
