"""`export`: a trained agent as one file, for `load_policy` or for an ONNX runtime."""

import sys
import tomllib
from dataclasses import asdict
from pathlib import Path

import numpy as np
import tomli_w

from midstride.commands.trained_policy import FORMAT, POLICY
from midstride.config.destinations import check_destination
from midstride.config.load import Draft
from midstride.config.usercode.project import references
from midstride.devices.spec import SpecDevice
from midstride.running.prepare import set_up
from midstride.running.saved_runs.folders import read_device_spec, run_folder, trained
from midstride.running.saved_runs.reopening import for_checkpoint
from midstride.running.saved_runs.stored_code import CodeVersion, StoredCode, store_code
from midstride.running.setup import Setup
from midstride.runtime.arrays import Arrays
from midstride.runtime.errors import BadInput
from midstride.runtime.json_types import Parsed
from midstride.runtime.storage.archives import write_archive
from midstride.runtime.storage.checkpoints import Checkpoints
from midstride.runtime.storage.files import Folder, replace, scratch_folder
from midstride.runtime.storage.run_folder import CHECKPOINTS


def export(folder: Folder, *, out: Folder | None = None, checkpoint: str | float = "last") -> Path:
    """Write a checkpoint's greedy policy, with its perception and the code of yours that it was trained with.

    `out` defaults to `policy.npz` in the folder. A name that ends in `.onnx` gives an ONNX model instead.
    `checkpoint` is "best", "last" or a world time. It needs no device, and runs the code that the folder keeps.
    That, and the weights' hash, are named on standard error.
    """
    folder = run_folder(folder)
    path = Path(out).expanduser() if out else folder / POLICY
    path = path / POLICY if path.is_dir() else path
    as_onnx = path.suffix.lower() == ".onnx"
    if not as_onnx:
        check_destination(path, ".npz", "An export is an ONNX model (.onnx) or a zip of numpy arrays (.npz)")
    if path.resolve().parent == (folder / CHECKPOINTS).resolve():
        raise BadInput(f"{path.parent} is for the run's own checkpoints. Give another place with --out.")

    checkpoints = trained(folder, _say, checkpoint)
    device_spec = read_device_spec(folder)
    device = SpecDevice(device_spec)
    drafted = for_checkpoint(folder, checkpoints, _say).changed({"faults": []})
    with set_up(drafted, device) as setup:
        model = _onnx_model(setup, device, checkpoints) if as_onnx else None
    try:
        if model:
            replace(path, model)
        else:
            _write_policy(path, folder, setup, device_spec, checkpoints)
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}. Give another place with --out.") from None
    _say(f"Exported {checkpoints.description}. Weights' SHA-256: {checkpoints.weights_sha256}")
    return path


def _onnx_model(setup: Setup, device: SpecDevice, checkpoints: Checkpoints) -> bytes:
    from midstride.commands.onnx_export.model import onnx_model  # it needs the extra

    return onnx_model(setup, device, checkpoints.weights or {}, checkpoints.weights_sha256 or "")


def _write_policy(path: Path, folder: Path, setup: Setup, device_spec: Parsed, checkpoints: Checkpoints) -> None:
    """For `load_policy`. Raises OSError."""
    weights = checkpoints.weights or {}
    tables = tomllib.loads(setup.experiment.toml())
    tables["world"].get("emulator", {}).pop("record", None)
    version, code = _code_of(folder, checkpoints.world_seconds, setup)
    if version:
        tables = version.drafted_at(Path(version.folder), Draft("", tables, folder)).tables
    details = {
        "format": FORMAT,
        "experiment": tomli_w.dumps(tables),
        "device": device_spec,
        "code": asdict(version) if version else None,
        "weights": list(weights),
        "weights_sha256": checkpoints.weights_sha256,
    }
    write_archive(path, details, {"weights": weights, "code": code})


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _code_of(folder: Path, world_seconds: float, setup: Setup) -> tuple[CodeVersion | None, Arrays]:
    """The copy of the code behind a checkpoint, and its files. For a folder that keeps none, one is made now."""
    with scratch_folder() as scratch:
        code_references = references(tomllib.loads(setup.experiment.toml()))
        stored = StoredCode.read(folder) or store_code(scratch, setup.project, code_references, None, 0.0)
        version = stored.version_before(world_seconds)
        if not version.uses:
            return None, {}
        root = stored.root_of(version)
        return version, {name: np.fromfile(root / name, np.uint8) for name in version.uses if (root / name).is_file()}
