"""Makes and finds a run's folder, and opens its checkpoints and its device's spec."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from midstride.devices import spec
from midstride.runtime.durations import parse_seconds
from midstride.runtime.errors import BadInput, check_format
from midstride.runtime.json_types import Parsed
from midstride.runtime.storage.checkpoints import Checkpoints
from midstride.runtime.storage.files import Folder
from midstride.runtime.storage.run_folder import CHECKPOINTS, DEVICE, EXPERIMENT, is_run_folder


def new_run_folder(name: str) -> Path:
    """Make a folder in `runs/`, named for the experiment and the time. Runs started at once each get their own."""
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    folder = Path("runs", stem)
    number = 1
    while True:
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            number += 1
            folder = Path("runs", f"{stem}-{number}")
            continue
        except OSError:
            pass  # opening the store fails too, with a message for the user
        return folder


def run_folder(folder: Folder) -> Path:
    """The folder of an existing run. Raises BadInput for any other."""
    path = Path(folder).expanduser()
    if not (path / EXPERIMENT).is_file():
        raise BadInput(f"{path} is not a run's folder: it has no {EXPERIMENT}. Give the folder that `run` named.")
    if not is_run_folder(path):
        raise BadInput(f"{path} holds an experiment, and no run. Start one with `midstride run {path / EXPERIMENT}`.")
    return path


def parse_checkpoint(choice: str | float) -> str | float:
    """What `--checkpoint` takes: "best", "last", or a world time, which becomes seconds."""
    name = str(choice).strip().lower()
    if name in ("best", "last"):
        return name
    with suppress(BadInput):
        seconds = parse_seconds(choice) if isinstance(choice, str) else float(choice)
        if 0 <= seconds < math.inf:
            return seconds
    raise BadInput(f"{choice!r} names no checkpoint. Give best, last, or a world time with its unit, such as 90s.")


def trained(folder: Path, notice: Callable[[str], None], checkpoint: str | float = "last") -> Checkpoints:
    """The run's checkpoints, opened at the chosen one. Raises BadInput if it has none."""
    checkpoints = Checkpoints(folder / CHECKPOINTS, notice)
    checkpoints.open(parse_checkpoint(checkpoint))
    if checkpoints.weights is None:
        raise BadInput(f"{folder} has no checkpoint yet. Train first, with `midstride resume`.")
    return checkpoints


def read_device_spec(folder: Path) -> Parsed:
    try:
        device_spec: Parsed = json.loads((folder / DEVICE).read_bytes())
        check_format(folder, device_spec["format"], spec.FORMAT)
        spec.SpecDevice(device_spec)
    except BadInput:
        raise
    except (OSError, ValueError, LookupError, TypeError):
        raise BadInput(f"{folder / DEVICE} is missing or damaged. `midstride resume` writes it anew.") from None
    return device_spec
