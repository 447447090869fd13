"""A run as the user watches it: a live panel in a terminal, and plain lines elsewhere."""

import time
from collections import deque
from contextlib import suppress
from typing import Protocol, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from midstride.config.experiment import Experiment
from midstride.reports.diagnosis import advise_on_lateness, diagnose, remark_on_constant_reward
from midstride.runtime.durations import format_seconds
from midstride.runtime.storage.store import Store
from midstride.runtime.storage.summary import Summary
from midstride.terminal.curves import MOST_POINTS, RewardRates, chart
from midstride.terminal.facts import facts
from midstride.terminal.prompts import ArmingPrompt

_REFRESH_S = 0.5
_PLAIN_EVERY_S = 5.0
_RECENT_SUMMARIES = 8
_SAME_REASON_CHARACTERS = 12
"""Reasons that begin alike differ only in their figures, and are printed once."""


class WatchedRun(Protocol):
    """What the view needs of a run that is under way."""

    store: Store
    over: bool
    """True only in the last call to the view."""

    def summary(self) -> Summary: ...

    def arm(self, halt_number: int, /) -> None:
        """Let the device move again after this halt."""


class View:
    """Enter it, and call it with the run a few times a second."""

    def __init__(self, name: str, experiment: Experiment, period_s: float, learning: bool, notices_shown: int) -> None:
        self._name = name
        self._experiment = experiment
        self._period_s = period_s
        self._learning = learning
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._live = Live(console=self._console, auto_refresh=False) if self._console.is_terminal else None
        self._run: WatchedRun | None = None
        self._recent: deque[Summary] = deque(maxlen=_RECENT_SUMMARIES)
        self._reward_rates = RewardRates()
        self._looked_s = 0.0
        self._printed_s = 0.0
        self._announced = False
        self._remarked = False
        self._notices_printed = notices_shown
        self._reason_printed = ""
        self._facts_printed = ""
        self._prompt: ArmingPrompt | None = None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Whether torque is on is said here, so that no way of ending leaves it out."""
        self._stop_panel()
        if self._run and (power := self._run.summary()["power"]):
            with suppress(OSError):
                self._say(power)

    def __call__(self, run: WatchedRun) -> None:
        self._run = run
        if time.monotonic() - self._looked_s < _REFRESH_S and not run.over:
            return
        self._looked_s = time.monotonic()
        summary = run.summary()
        with suppress(OSError):  # a closed terminal or pipe must not end the run
            self._show(run, summary)

    def _show(self, run: WatchedRun, summary: Summary) -> None:
        started = summary["status"] != "starting"
        if started and not self._announced:
            self._announce(summary)
        self._print_notices(summary)
        self._offer_arming(run, summary)
        if started:
            self._remember(summary)

        if self._learning and not self._remarked and (remark := remark_on_constant_reward(summary, run.store.episodes)):
            self._remarked = True
            self._say(remark)

        reason = None
        if self._recent and self._learning and not run.over:
            reason = diagnose(summary, self._recent[0], run.store.episodes, self._period_s)
        if self._live:
            self._live.update(self._panel(run, summary, reason), refresh=self._prompt is None)
        elif self._recent:
            self._print_plainly(run, summary, reason)
        if run.over:
            self._print_ending(run, summary)

    def _announce(self, summary: Summary) -> None:
        self._announced = True
        settings = self._experiment.run
        kind = self._experiment.agent.kind.rpartition("/")[2]
        self._say(f"{self._name}: {kind} every {format_seconds(self._period_s)}, on the {settings.clock} clock")
        for name, worker in summary["workers"].items():
            if "granted" in worker:
                where = f"on {worker['host']}, " if settings.hosts else ""
                self._say(f"  {name}: {where}pid {worker['pid']}, {worker['granted']}")

    def _print_notices(self, summary: Summary) -> None:
        total = summary["counts"].get("notices", 0)
        new = total - self._notices_printed
        if new > 0:
            for notice in summary["notices"][-new:]:
                if notice != summary["cause"]:  # that one ends the run, as its error
                    self._say(notice)
        self._notices_printed = total

    def _offer_arming(self, run: WatchedRun, summary: Summary) -> None:
        """The panel stands still meanwhile: redrawing it would wipe out what the user types."""
        halt_number = summary["halt_number"]
        if run.over or halt_number is None:
            if self._prompt and self._live:
                self._live.start()
            self._prompt = None
            return
        if self._prompt is None:
            self._stop_panel()
            self._prompt = ArmingPrompt(self._say, run.store.folder)
        if self._prompt.answered(halt_number):
            run.arm(halt_number)

    def _remember(self, summary: Summary) -> None:
        if self._recent:
            last = self._recent[-1]
            elapsed_s = summary["world_seconds"] - last["world_seconds"]
            if elapsed_s > 0:
                gained = summary["counts"].get("reward", 0) - last["counts"].get("reward", 0)
                self._reward_rates.add(gained / elapsed_s)
        self._recent.append(summary)

    def _print_plainly(self, run: WatchedRun, summary: Summary, reason: str | None) -> None:
        opening = (reason or "")[:_SAME_REASON_CHARACTERS]
        if reason and opening != self._reason_printed:
            self._say(_why_not_learning(reason, summary))
        self._reason_printed = opening
        if run.over or (self._looked_s - self._printed_s >= _PLAIN_EVERY_S and summary["steps"]):
            self._printed_s = self._looked_s
            line = " | ".join(f"{label} {text}" for label, text in self._facts(run, summary).items())
            if line != self._facts_printed:
                self._facts_printed = line
                self._say(line)

    def _print_ending(self, run: WatchedRun, summary: Summary) -> None:
        self._stop_panel()  # so that these lines come below the panel
        if summary["below_best"]:
            self._say(summary["below_best"])
        if summary["status"] == "failed":
            return  # the error that is raised says the rest
        if advice := advise_on_lateness(summary):
            self._say(advice)
        line = f"{summary['status'].capitalize()}."
        if run.store.folder and not summary["save_trouble"]:
            line += f" Results and report.html are in {run.store.folder}"
        self._say(line)

    def _facts(self, run: WatchedRun, summary: Summary) -> dict[str, str]:
        earlier = self._recent[0] if self._recent else summary
        return facts(summary, earlier, run.store.episodes, self._reward_rates, self._learning)

    def _panel(self, run: WatchedRun, summary: Summary, reason: str | None) -> Panel:
        parts: list[RenderableType] = []
        share_done = self._share_done(summary)
        if share_done is not None:
            bar = Table.grid(expand=True)
            bar.add_row(ProgressBar(1.0, share_done))
            parts.append(bar)

        episodes = run.store.episodes
        stride = len(episodes) // MOST_POINTS + 1
        curve = [row.reward for row in episodes[::stride]] or self._reward_rates.points
        if curve:
            parts.append(Text("return by episode" if episodes else "reward per second", "dim"))
            parts.append(Text("\n".join(chart(curve, max(self._console.width - 16, 8))), "cyan", no_wrap=True))

        figures = Table.grid(padding=(0, 2))
        for label, text in self._facts(run, summary).items():
            figures.add_row(Text(label, "dim"), Text(text))
        parts.append(figures)
        if reason:
            parts.append(Text(_why_not_learning(reason, summary), "yellow"))
        hint = None if run.over else "Ctrl-C stops and saves"
        return Panel(Group(*parts), title=Text(f"{self._name}: {summary['status']}"), subtitle=hint)

    def _share_done(self, summary: Summary) -> float | None:
        """Of the length that will be reached first. None for a run that has no length."""
        settings = self._experiment.run
        progress = (
            (summary["world_seconds"], settings.duration),
            (summary["steps"], settings.steps),
            (summary["episodes"], settings.episodes),
        )
        return max((done / length for done, length in progress if length), default=None)

    def _stop_panel(self) -> None:
        with suppress(OSError):
            if self._live:
                self._live.stop()

    def _say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)


def _why_not_learning(reason: str, summary: Summary) -> str:
    if reason == summary["waiting"]:  # a learner that says what it waits for is not in trouble
        return f"No updates yet: {reason}."
    return f"Nothing is being learned: {reason}."
