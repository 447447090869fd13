"""`export` and `load_policy`: a trained agent as one file, which acts in the caller's thread."""

import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from midstride.devices.portraits import StandIn
from midstride.devices.spaces import Actions, observation_copier
from midstride.folders import read_portrait, run_folder, set_up_without_device, trained
from midstride.runtime.alone import alone
from midstride.runtime.archives import read_archive, write_archive
from midstride.runtime.arrays import Weights, finite
from midstride.runtime.durations import NEVER, Nanos, nanos
from midstride.runtime.errors import BadInput, check_format
from midstride.runtime.files import Damaged, Folder
from midstride.runtime.messages import GOES_ON, Command, Observation
from midstride.runtime.node import DRIVER, Context, Inheritance, Placed
from midstride.runtime.store import EXPERIMENT
from midstride.targets import draft
from midstride.wiring import Wiring

FORMAT = 1
POLICY = "policy.npz"


def export(folder: Folder, *, out: Folder | None = None) -> Path:
    """Write the last checkpoint's greedy policy, with its perception and any code of yours that they use.

    `out` defaults to `policy.npz` in the folder. It needs no device.
    """
    folder = run_folder(folder)
    path = Path(out).expanduser() if out else folder / POLICY
    path = path / POLICY if path.is_dir() else path
    weights = trained(folder, lambda text: print(text, file=sys.stderr)).weights or {}
    portrait = read_portrait(folder)
    experiment = set_up_without_device(draft(folder / EXPERIMENT, {"faults": []}).tables, portrait).experiment.toml()
    details = {
        "format": FORMAT,
        "experiment": experiment,
        "device": portrait,
        "code": _code(tomllib.loads(experiment)),
        "weights": list(weights),
    }
    try:
        write_archive(path, details, {"weights": weights})
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}. Give another place with --out.") from None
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
    return TrainedPolicy(details, groups["weights"])


class TrainedPolicy:
    """Call it once a period with the device's observation, for the action to apply. Call `reset` between episodes.

    It runs the same nodes as `eval`, on a clock of its own, so history, holds and a pipeline's lags are as they were.
    """

    def __init__(self, details: dict[str, Any], weights: Weights) -> None:
        tables = tomllib.loads(details["experiment"])
        if details["code"]:
            self._code = tempfile.TemporaryDirectory(prefix="midstride-policy-")
            _unpack_code(details["code"], tables, Path(self._code.name))
        setup, device = set_up_without_device(tables, details["device"]), StandIn(details["device"])
        self.observation_space, self.action_space = device.observation_space, device.action_space
        self.period_s = setup.problem.period_s
        self._copy, self._safe = observation_copier(device.observation_space), setup.safe_action
        safe_action = setup.experiment.world.safe_action
        self._actions = Actions(device.action_space, device.safe_action if safe_action is None else safe_action, False)
        self._applied, self._episode = self._safe, 0
        self._now_ns = self._tick_ns = 0
        plan = Wiring(setup, evaluating=weights).plan(0)
        outside = Placed(DRIVER, (Command,), (Observation,), self._attach, NEVER)
        self._worker = alone(plan, {**plan.nodes, "world": outside}, lambda: self._now_ns, self._spend)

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

    def _attach(self, context: Context, _: Inheritance) -> Any:
        self._context, self.handlers = context, {Command: self._on_command}
        return self

    def _on_command(self, command: Command) -> None:
        if command.episode == self._episode and command.action is not None:
            self._applied = command.action if finite(command.action) else self._safe

    def _spend(self, duration_ns: Nanos) -> None:
        self._now_ns += duration_ns


def _references(tables: dict[str, Any]) -> list[tuple[dict[str, Any], str, str, str]]:
    """The table, key, file and name of each reference to code in a file."""
    return [
        (table, key, *value.rsplit(":", 1))  # type: ignore[misc]
        for table in (tables["agent"], tables["perception"])
        for key, value in table.items()
        if isinstance(value, str) and value.rpartition(":")[0].endswith(".py")
    ]


def _code(tables: dict[str, Any]) -> dict[str, str]:
    """By path: the files referred to, and the modules beside them that they imported."""
    paths = {Path(file) for _, _, file, _ in _references(tables)}
    folders = {path.parent for path in paths}
    for name, module in list(sys.modules.items()):
        path = Path(getattr(module, "__file__", None) or "")
        if path.parent in folders and path.name == f"{name}.py":
            paths.add(path)
    return {str(path): path.read_bytes().decode(errors="surrogateescape") for path in sorted(paths)}


def _unpack_code(code: dict[str, str], tables: dict[str, Any], into: Path) -> None:
    folders = sorted({Path(path).parent for path in code})
    places = {path: into / str(folders.index(Path(path).parent)) / Path(path).name for path in code}
    for path, place in places.items():
        place.parent.mkdir(exist_ok=True)
        place.write_bytes(code[path].encode(errors="surrogateescape"))
    for table, key, file, name in _references(tables):
        table[key] = f"{places[file]}:{name}"
