"""`export` and `load_policy`: a trained agent as one file, which acts in the caller's thread."""

import sys
import tempfile
import tomllib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from midstride.config.destinations import check_destination
from midstride.config.load import Draft, draft
from midstride.config.project import references
from midstride.devices.spaces import Actions, observation_copier
from midstride.devices.spec import SpecDevice
from midstride.running.plan import PlanBuilder
from midstride.running.prepare import Setup, set_up
from midstride.running.saved_runs.folders import read_device_spec, run_folder, trained
from midstride.running.saved_runs.reopening import for_checkpoint
from midstride.running.saved_runs.stored_code import CodeVersion, StoredCode, store_code
from midstride.runtime.arrays import Arrays, Weights, finite
from midstride.runtime.clocks.in_process import start_in_process
from midstride.runtime.durations import NEVER, Nanos, nanos
from midstride.runtime.errors import BadInput, check_format
from midstride.runtime.messages import GOES_ON, Command, Observation
from midstride.runtime.node import DRIVER, Context, Handover, NodeSpec
from midstride.runtime.storage.archives import read_archive, write_archive
from midstride.runtime.storage.files import Damaged, Folder, scratch_folder
from midstride.runtime.storage.store import CHECKPOINTS

FORMAT = 2
"""1 had the text of each Python file in `details.json`, by its absolute path, and no data files."""
POLICY = "policy.npz"


def export(folder: Folder, *, out: Folder | None = None, checkpoint: str | float = "last") -> Path:
    """Write a checkpoint's greedy policy, with its perception and the code of yours that it was trained with.

    `out` defaults to `policy.npz` in the folder. `checkpoint` is "best", "last" or a world time. It needs no device,
    and runs the code that the folder keeps. That, and the weights' hash, are named on standard error.
    """
    folder = run_folder(folder)
    path = Path(out).expanduser() if out else folder / POLICY
    path = path / POLICY if path.is_dir() else path
    check_destination(path, ".npz", "An export is a zip of numpy arrays, for midstride.load_policy")
    if path.resolve().parent == (folder / CHECKPOINTS).resolve():
        raise BadInput(f"{path.parent} is for the run's own checkpoints. Give another place with --out.")
    checkpoints, device_spec = trained(folder, _say, checkpoint), read_device_spec(folder)
    weights = checkpoints.weights or {}
    with set_up(for_checkpoint(folder, checkpoints, _say).changed({"faults": []}), SpecDevice(device_spec)) as setup:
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
    try:
        write_archive(path, details, {"weights": weights, "code": code})
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}. Give another place with --out.") from None
    _say(f"Exported {checkpoints.description}. Weights' SHA-256: {checkpoints.weights_sha256}")
    return path


def load_policy(path: Folder) -> "TrainedPolicy":
    """Load what `export` wrote. If the agent used code of its author's, that code is run: load only what you trust."""
    path = Path(path).expanduser()
    path = path / POLICY if path.is_dir() else path
    if not path.is_file():
        raise BadInput(f"There is no file {path}. Make one with `midstride export DIR`.")
    try:
        details, groups = read_archive(path)
        check_format(path, details.get("format", FORMAT), FORMAT)
        if "code" not in details or list(groups.setdefault("weights", {})) != details["weights"]:
            raise Damaged(f"{path.name} is not an exported policy")
    except Damaged as damage:
        raise BadInput(f"{damage}. Make one with `midstride export DIR`.") from None
    return TrainedPolicy(details, groups["weights"], groups.get("code", {}))


class TrainedPolicy:
    """Call it once a period with the device's observation, for the action to apply. Call `reset` between episodes.

    It runs the same nodes as `eval`, on a clock of its own, so history, holds and a pipeline's lags are as they were.
    """

    def __init__(self, details: dict[str, Any], weights: Weights, code: Arrays) -> None:
        drafted, device = draft(tomllib.loads(details["experiment"])), SpecDevice(details["device"])
        if details["code"]:
            self._code = tempfile.TemporaryDirectory(prefix="midstride-policy-")
            drafted = _unpack_code(details, code, drafted, Path(self._code.name).resolve())
        self.observation_space, self.action_space = device.observation_space, device.action_space
        self._copy = observation_copier(device.observation_space)
        self._episode = self._now_ns = self._tick_ns = 0
        with set_up(drafted, device) as setup:
            self.period_s = setup.problem.period_s
            self._actions = Actions.of(device, setup.experiment.world.safe_action)
            self._applied = self._safe = setup.safe_action
            plan = PlanBuilder(setup, evaluating=weights).plan(0)
            outside = NodeSpec(DRIVER, (Command,), (Observation,), self._attach, NEVER)
            self._worker = start_in_process(plan, {**plan.nodes, "world": outside}, lambda: self._now_ns, self._spend)
        sys.path += map(str, drafted.import_roots)  # for modules that the code imports only when it is called

    def reset(self) -> None:
        self._episode += 1
        self._applied = self._safe

    def __call__(self, observation: Any) -> Any:
        """A member of the action space. For an observation that is not finite, it is the safe action."""
        try:
            value = self._copy(observation)
        except (ValueError, TypeError, LookupError):
            raise BadInput(f"{observation!r:.200} is not an observation of {self.observation_space}.") from None
        if not finite(value):
            self._applied = self._safe
            return self._actions.for_device(self._safe)
        tick_ns = self._now_ns = max(self._tick_ns, self._now_ns)
        self._tick_ns = tick_ns + nanos(self.period_s)
        message = Observation(self._episode, tick_ns, tick_ns, 0.0, GOES_ON, 0, False, self._applied, value)
        self._context.at(tick_ns, lambda _: self._context.send(message))
        while (due_ns := self._worker.work()) < self._tick_ns:
            self._now_ns = max(due_ns, self._now_ns)
        return self._actions.for_device(self._applied)

    def _attach(self, context: Context, _: Handover) -> Any:
        self._context, self.handlers = context, {Command: self._on_command}
        return self

    def _on_command(self, command: Command) -> None:
        if command.episode == self._episode and command.action is not None:
            if (clipped := self._actions.for_device(command.action)) is None:
                self._applied = self._safe
            else:
                self._applied = command.action if type(command.action) is int else np.ravel(clipped).astype(np.float32)

    def _spend(self, duration_ns: Nanos) -> None:
        self._now_ns += duration_ns


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _code_of(folder: Path, world_seconds: float, setup: Setup) -> tuple[CodeVersion | None, Arrays]:
    """The copy of the code behind a checkpoint, and its files. For a folder that keeps none, one is made now."""
    with scratch_folder() as scratch:
        code_references = references(tomllib.loads(setup.experiment.toml()))
        stored = StoredCode.read(folder) or store_code(scratch, setup.project, code_references, None, 0.0)
        if not (version := stored.version_before(world_seconds)).uses:
            return None, {}
        root = stored.root_of(version)
        return version, {name: np.fromfile(root / name, np.uint8) for name in version.uses if (root / name).is_file()}


def _unpack_code(details: dict[str, Any], code: Arrays, drafted: Draft, into: Path) -> Draft:
    """Write the export's files below a folder, and give its experiment with its code taken from there."""
    if details["format"] == 1:
        contents = {name.lstrip("/"): text.encode(errors="surrogateescape") for name, text in details["code"].items()}
        named = {key: reference.lstrip("/") for key, reference in references(drafted.tables).items()}
        version = CodeVersion("", 0.0, named, {}, sorted({str(Path(name).parent) for name in contents}), None)
    else:
        contents, version = {name: array.tobytes() for name, array in code.items()}, CodeVersion(**details["code"])
    for name, data in contents.items():
        if not (place := (into / name).resolve()).is_relative_to(into):
            raise BadInput(f"The export holds a file named {name}. Make it anew with `midstride export DIR`.")
        place.parent.mkdir(parents=True, exist_ok=True)
        place.write_bytes(data)
    return version.drafted_at(into, drafted)
