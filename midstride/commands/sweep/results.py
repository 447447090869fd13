"""What a sweep returns: its finished runs, and their means over seeds."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Self, cast

from midstride.reports.intervals import Estimate
from midstride.runtime.json_types import JsonObject, Tables
from midstride.runtime.storage.metrics import EpisodeRow
from midstride.runtime.storage.run_folder import EPISODES, EVALUATIONS, read_episodes, read_summary
from midstride.runtime.storage.summary import Summary, reward_per_second
from midstride.terminal.progress import table


@dataclass(frozen=True)
class Trial:
    """One finished run."""

    seed: int
    folder: Path
    summary: Summary
    episodes: list[EpisodeRow]
    evaluations: list[EpisodeRow]

    @classmethod
    def read(cls, seed: int, folder: Path) -> Self:
        summary = cast(Summary, read_summary(folder))  # a finished run has a whole one
        return cls(seed, folder, summary, read_episodes(folder / EPISODES), read_episodes(folder / EVALUATIONS))

    @property
    def returns(self) -> list[float]:
        return [row.reward for row in self.episodes]

    @property
    def figures(self) -> dict[str, float]:
        """`final_return` is over the last fifth of the episodes. The returns are absent if no episode ended."""
        rate = {"reward_per_s": reward_per_second(self.summary)}
        returns = self.returns
        if not returns:
            return rate
        last = returns[-math.ceil(len(returns) / 5) :]
        return {"mean_return": statistics.fmean(returns), "final_return": statistics.fmean(last)} | rate


@dataclass(frozen=True)
class Sweep:
    folder: Path
    settings: dict[str, Tables]
    """The changes that make each setting, by its name."""
    trials: dict[str, list[Trial]]
    """By setting, in order of seed."""
    failures: dict[str, str]
    """Why each missing run failed, by its folder. The next call tries them again."""
    kept: int
    """How many runs an earlier call had finished."""

    def estimates(self, setting: str) -> dict[str, Estimate]:
        """Each figure that all of the setting's runs have, over its seeds."""
        runs = [trial.figures for trial in self.trials[setting]]
        if not runs:
            return {}
        shared = [name for name in runs[0] if all(name in figures for figures in runs)]
        return {name: Estimate.of([figures[name] for figures in runs]) for name in shared}

    def markdown(self) -> str:
        estimates = {name: self.estimates(name) for name in self.settings}
        figures = list(dict.fromkeys(figure for found in estimates.values() for figure in found))
        rows = [
            [name, len(self.trials[name]), *(found.get(figure, "") for figure in figures)]
            for name, found in estimates.items()
        ]
        return f"{table(['setting', 'runs', *figures], rows)}\n\nMeans over seeds, with 95% intervals."

    def as_json(self) -> JsonObject:
        settings = [self._setting_as_json(name) for name in self.settings]
        return {"folder": str(self.folder), "kept": self.kept, "settings": settings, "failures": self.failures}

    def _setting_as_json(self, name: str) -> JsonObject:
        estimates = {figure: estimate._asdict() for figure, estimate in self.estimates(name).items()}
        runs: list[JsonObject] = [
            {"seed": trial.seed, "folder": str(trial.folder), **trial.figures} for trial in self.trials[name]
        ]
        return {"name": name, "set": self.settings[name], **estimates, "runs": runs}
