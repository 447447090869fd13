"""What other commands take from a run's folder."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from midstride.devices import spec as spec
from midstride.runtime.durations import parse_seconds
from midstride.runtime.errors import BadInput, check_format
from midstride.runtime.storage.checkpoints import Checkpoints
from midstride.runtime.storage.files import Folder
from midstride.runtime.storage.store import CHECKPOINTS, DEVICE, EXPERIMENT, is_run_folder


def run_folder(folder: Folder) -> Path:
    path = Path(folder).expanduser()
    if not (path / EXPERIMENT).is_file():
        raise BadInput(f"{path} is not a run's folder: it has no {EXPERIMENT}. Give the folder that `run` named.")
    if not is_run_folder(path):
        raise BadInput(f"{path} holds an experiment, and no run. Start one with `midstride run {path / EXPERIMENT}`.")
    return path


def parse_checkpoint(choice: str | float) -> str | float:
    """What `--checkpoint` takes: "best", "last", or a world time, which becomes seconds."""
    if (name := str(choice).strip().lower()) in ("best", "last"):
        return name
    with suppress(BadInput):
        if 0 <= (seconds := parse_seconds(choice) if isinstance(choice, str) else float(choice)) < math.inf:
            return seconds
    raise BadInput(f"{choice!r} names no checkpoint. Give best, last, or a world time with its unit, such as 90s.")


def trained(folder: Path, notice: Callable[[str], None], checkpoint: str | float = "last") -> Checkpoints:
    checkpoints = Checkpoints(folder / CHECKPOINTS, notice)
    checkpoints.open(parse_checkpoint(checkpoint))
    if checkpoints.weights is None:
        raise BadInput(f"{folder} has no checkpoint yet. Train first, with `midstride resume`.")
    return checkpoints


def read_device_spec(folder: Path) -> dict[str, Any]:
    try:
        device_spec: dict[str, Any] = json.loads((folder / DEVICE).read_bytes())
        check_format(folder, device_spec["format"], spec.FORMAT)
        spec.SpecDevice(device_spec)
    except BadInput:
        raise
    except (OSError, ValueError, LookupError, TypeError):
        raise BadInput(f"{folder / DEVICE} is missing or damaged. `midstride resume` writes it anew.") from None
    return device_spec
