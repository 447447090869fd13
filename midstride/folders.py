"""What other commands take from a run's folder."""

import json
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from midstride.devices import portraits
from midstride.preparation import Setup, set_up
from midstride.runtime.checkpoints import Checkpoints
from midstride.runtime.errors import BadInput, check_format
from midstride.runtime.files import Folder
from midstride.runtime.store import CHECKPOINTS, DEVICE, EXPERIMENT
from midstride.targets import draft


def run_folder(folder: Folder) -> Path:
    path = Path(folder).expanduser()
    if not (path / EXPERIMENT).is_file():
        raise BadInput(f"{path} is not a run's folder: it has no {EXPERIMENT}. Give the folder that `run` named.")
    return path


def trained(folder: Path, notice: Callable[[str], None]) -> Checkpoints:
    checkpoints = Checkpoints(folder / CHECKPOINTS, notice)
    checkpoints.open()
    if checkpoints.weights is None:
        raise BadInput(f"{folder} has no checkpoint yet. Train first, with `midstride resume`.")
    return checkpoints


def read_portrait(folder: Path) -> dict[str, Any]:
    try:
        portrait: dict[str, Any] = json.loads((folder / DEVICE).read_bytes())
        check_format(folder, portrait["format"], portraits.FORMAT)
        portraits.StandIn(portrait)
    except BadInput:
        raise
    except (OSError, ValueError, LookupError, TypeError):
        raise BadInput(f"{folder / DEVICE} is missing or damaged. `midstride resume` writes it anew.") from None
    return portrait


def set_up_without_device(experiment: str | Mapping[str, Any], portrait: dict[str, Any]) -> Setup:
    """`experiment` is a resolved one, as TOML or as tables."""
    tables = tomllib.loads(experiment) if isinstance(experiment, str) else experiment
    with set_up(draft(tables), portraits.StandIn(portrait)) as setup:
        return setup
