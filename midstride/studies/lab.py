"""`Lab`, with which a study runs its sweeps and notes its results, and `Study`, which holds those results."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypedDict, TypeVar, Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from midstride.commands.sweep import sweep
from midstride.commands.sweep.results import Trial
from midstride.config.load import EXAMPLES, Target
from midstride.reports.intervals import Estimate, half_width
from midstride.runtime.errors import RunFailed
from midstride.runtime.json_types import JsonObject
from midstride.runtime.storage.checkpoints import Checkpoints, Saved
from midstride.runtime.storage.run_folder import CHECKPOINTS
from midstride.terminal.progress import table

Size = TypeVar("Size")


class SweepOptions(TypedDict, total=False):
    """The arguments of `sweep` that a study chooses."""

    duration: float
    steps: int
    episodes: int
    clock: str
    set: Mapping[str, object]


class Row(NamedTuple):
    measure: str
    estimate: Estimate
    published: str


@dataclass(frozen=True)
class Study:
    name: str
    title: str
    size: str
    folder: Path
    rows: list[Row] = field(default_factory=list)
    findings: dict[str, bool] = field(default_factory=dict)
    """Each claim, and whether it appeared."""

    def markdown(self) -> str:
        rows = [(row.measure, row.estimate, row.estimate.samples, row.published) for row in self.rows]
        findings = [(claim, "yes" if shown else "NO") for claim, shown in self.findings.items()]
        caution = ""
        if self.size == "quick":
            caution = "\n\nThis size only shows that the study runs. It is too small to judge by."
        return (
            f"{self.title}{caution}\n\n{table(['Measure', 'Mean, 95% interval', 'n', 'Published or expected'], rows)}"
            f"\n\n{table(['Finding', 'Appears'], findings)}"
        )

    def as_json(self) -> JsonObject:
        return {
            "study": self.name,
            "size": self.size,
            "folder": str(self.folder),
            "plot": str(self.folder / "plot.png"),
            "rows": [
                {"measure": row.measure, **row.estimate._asdict(), "published": row.published} for row in self.rows
            ],
            "findings": [{"claim": claim, "appears": shown} for claim, shown in self.findings.items()],
        }


class Lab:
    """What a study's `conduct` is given. `size` is "quick", "default" or "full"."""

    def __init__(self, name: str, title: str, size: str, folder: Path, wall: bool, jobs: int | None, quiet: bool):
        self.study = Study(name, title, size, folder)
        self.quick = size == "quick"
        self.wall = wall
        """Whether to make the confirmations on the wall clock."""
        self.figure = Figure(layout="constrained")
        self._jobs = jobs
        self._quiet = quiet

    def pick(self, quick: Size, default: Size, full: Size) -> Size:
        """The one that suits this study's size."""
        return {"quick": quick, "default": default, "full": full}[self.study.size]

    def sweep(
        self,
        part: str,
        target: Target,
        variants: Mapping[str, Mapping[str, object]],
        seeds: int,
        **options: Unpack[SweepOptions],
    ) -> dict[str, list[Trial]]:
        """Each variant's runs, kept in the folder `part`. `options` are `sweep`'s; the clock defaults to virtual."""
        if isinstance(target, str) and (example := EXAMPLES / f"{target}.toml").is_file():
            target = example  # whatever files the current folder holds
        out = self.study.folder / part
        result = sweep(target, variants=variants, seeds=seeds, out=out, jobs=self._jobs, quiet=self._quiet, **options)
        if result.failures:
            place, failure = next(iter(result.failures.items()))
            raise RunFailed(f"{place} failed: {failure}")
        return result.trials

    def row(self, measure: str, samples: ArrayLike, published: str = "") -> Estimate:
        """Add a line to the table, from independent samples: usually one for each seed."""
        self.study.rows.append(Row(measure, Estimate.of(samples), published))
        return self.study.rows[-1].estimate

    def finding(self, claim: str, appears: object) -> None:
        """Note a claim, and whether it appeared."""
        self.study.findings[claim] = bool(appears)

    def panels(self, *labels: tuple[str, str], columns: int = 3) -> list[Axes]:
        """The plot's axes, each with a title and a label for x. Call once."""
        columns = min(columns, len(labels))
        rows = math.ceil(len(labels) / columns)
        self.figure.set_size_inches(max(3.8 * columns, 6), 3.1 * rows)
        panels = [self.figure.add_subplot(rows, columns, at + 1) for at in range(len(labels))]
        for axes, (title, across) in zip(panels, labels, strict=True):
            axes.set_title(title, fontsize=10)
            axes.set_xlabel(across)
            axes.spines[["top", "right"]].set_visible(False)
        return panels


def curve(axes: Axes, label: str, runs: ArrayLike, x: ArrayLike | None = None, bins: int = 40) -> None:
    """Draw the mean of equally long runs, averaged in bins, with its 95% band. `x` defaults to 1, 2, ..."""
    values = np.asarray(runs, float)
    across = np.arange(1, values.shape[1] + 1) if x is None else np.asarray(x, float)
    parts = np.array_split(np.arange(values.shape[1]), min(bins, values.shape[1]))
    across = np.array([across[part].mean() for part in parts])
    values = np.array([values[:, part].mean(1) for part in parts]).T
    mean = values.mean(0)
    (line,) = axes.plot(across, mean, label=label)
    if len(values) > 1:
        half = half_width(values)
        limits = axes.dataLim.frozen()  # a few seeds give wide bands, which should not set the scale
        axes.fill_between(across, mean - half, mean + half, color=line.get_color(), alpha=0.2, linewidth=0)
        axes.dataLim.set(limits)
    if label:
        axes.legend(fontsize=8, frameon=False)


def last_checkpoint(trial: Trial) -> Saved:
    """For the learner's final weights and state."""
    checkpoints = Checkpoints(trial.folder / CHECKPOINTS, print)
    checkpoints.open()
    saved = checkpoints.restore()
    if saved is None:
        raise RunFailed(f"{trial.folder} has no checkpoint. Delete it, and run the study again.")
    return saved
