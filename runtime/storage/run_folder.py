"""The names in a run's folder, how to recognise and lock one, and how to read its summary and episodes."""

import json
from contextlib import ExitStack, suppress
from pathlib import Path

from midstride.runtime.errors import BadInput, check_format
from midstride.runtime.json_types import Parsed
from midstride.runtime.storage.checkpoint_files import CheckpointFiles
from midstride.runtime.storage.files import locked
from midstride.runtime.storage.metrics import EpisodeRow

FORMAT = 1
"""Of the summary."""
EXPERIMENT = "experiment.toml"
SUMMARY = "summary.json"
EPISODES = "episodes.csv"
EVALUATIONS = "evaluations.csv"
EVENTS = "events.jsonl"
CHECKPOINTS = "checkpoints"
ARM_REQUEST = "arm"
DEVICE = "device.json"
OVERVIEW = "overview.json"
RECORDING = "recording"
REPORT = "report.html"
CODE = "code"
CODE_INDEX = "code.json"
EPISODES_HEADER = "episode,world_seconds,steps,decisions,return"


def lock_folder(folder: Path) -> ExitStack:
    """Make a folder for results, and lock it until what is returned is closed. Raises BadInput."""
    lock = ExitStack()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.enter_context(locked(folder))
    except BlockingIOError:
        raise BadInput(f"Another process is running in {folder}. Stop it first, or use another folder.") from None
    except OSError as error:
        raise BadInput(f"Cannot use {folder} for results: {error.strerror}. Give another with --out.") from None
    return lock


def is_run_folder(path: Path) -> bool:
    """Whether a run has started in it, even one that was killed at once. A user's project has an experiment too."""
    if not (path / EXPERIMENT).is_file():
        return False
    marks = {SUMMARY: b'"weights_sha256"', DEVICE: b'"action_space"', EPISODES: EPISODES_HEADER.encode()}
    for name, mark in marks.items():  # the names alone could be those of a user's own files
        with suppress(OSError), (path / name).open("rb") as file:
            if mark in file.read(2**22):
                return True
    return bool(CheckpointFiles(path / CHECKPOINTS).numbers())


def refuse_to_overwrite(folder: Path) -> None:
    """Raises BadInput if a new run would replace anything in the folder."""
    signs_of_a_run = [name for name in (SUMMARY, EPISODES, CHECKPOINTS, EVENTS) if (folder / name).exists()]
    other_names = (EXPERIMENT, DEVICE, OVERVIEW, RECORDING, REPORT, CODE, CODE_INDEX)
    others = [name for name in other_names if (folder / name).exists()]
    if signs_of_a_run or len(others) > 1:
        raise BadInput(f"{folder} holds another run. Continue it with `midstride resume`, or give another --out.")
    if others:
        raise BadInput(f"{folder} holds {others[0]}, which the run would replace. Give another --out.")


def read_summary(folder: Path) -> Parsed:
    """Empty if there is none yet, or a power cut left it unreadable."""
    try:
        summary: Parsed = json.loads((folder / SUMMARY).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    check_format(folder, summary.get("format"), FORMAT)
    return summary


def read_episodes(path: Path) -> list[EpisodeRow]:
    """The rows of `episodes.csv` or `evaluations.csv`, and none if the file is missing. Raises BadInput."""
    rows = []
    lines = path.read_text(encoding="utf-8-sig").split("\n") if path.exists() else []
    for number, line in enumerate(lines[1:-1], start=2):  # whatever follows the last line end is half a row
        try:
            episode, world_seconds, steps, decisions, reward = line.split(",")
            rows.append(EpisodeRow(int(episode), float(world_seconds), int(steps), int(decisions), float(reward)))
        except ValueError:
            raise BadInput(f"Line {number} of {path} is not a row of {EPISODES_HEADER}. Mend or delete it.") from None
    return rows
