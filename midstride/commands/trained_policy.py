"""`load_policy`: an exported agent, which acts in the caller's thread."""

import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from midstride.config.load import Draft, draft
from midstride.config.usercode.project import references
from midstride.config.worlds.gym import GymSettings
from midstride.devices.device import SpaceValue
from midstride.devices.spaces import Actions, action_copier, observation_copier
from midstride.devices.spec import SpecDevice
from midstride.running.plan import PlanBuilder
from midstride.running.prepare import set_up
from midstride.running.saved_runs.stored_code import CodeVersion
from midstride.runtime.arrays import Arrays, Weights, free_of_nan
from midstride.runtime.clocks.in_process import start_in_process
from midstride.runtime.durations import NEVER, Nanos, nanos
from midstride.runtime.errors import BadInput, check_format
from midstride.runtime.json_types import Parsed
from midstride.runtime.messages import GOES_ON, Command, Fields, Observation
from midstride.runtime.node import DRIVER, Context, Handler, Handover, NodeSpec
from midstride.runtime.storage.archives import read_archive
from midstride.runtime.storage.files import Damaged, Folder

FORMAT = 2
"""Of an exported policy. Format 1 had the text of each Python file in `details.json`, by its
absolute path, and no data files."""
POLICY = "policy.npz"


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

    def __init__(self, details: Parsed, weights: Weights, code: Arrays) -> None:
        drafted = draft(tomllib.loads(details["experiment"]))
        device = SpecDevice(details["device"])
        if details["code"]:
            self._code = tempfile.TemporaryDirectory(prefix="midstride-policy-")
            drafted = _unpack_code(details, code, drafted, Path(self._code.name).resolve())
        self.observation_space = device.observation_space
        self.action_space = device.action_space
        self._copy = observation_copier(device.observation_space)
        self._episode = 0
        self._now_ns = 0
        self._next_tick_ns = 0
        with set_up(drafted, device) as setup:
            self.period_s = setup.problem.period_s
            self._actions = Actions.of(device, setup.experiment.world.safe_action)
            for_gymnasium = isinstance(setup.experiment.world, GymSettings)
            self._as_sampled = action_copier(device.action_space) if for_gymnasium else None
            self._applied = self._safe = setup.safe_action
            plan = PlanBuilder(setup, evaluating=weights).plan(0)
            # This object takes the world node's place: it sends observations, and receives commands.
            outside = NodeSpec(DRIVER, ("commands",), ("observations",), self._attach, NEVER)
            self._worker = start_in_process(plan, {**plan.nodes, "world": outside}, lambda: self._now_ns, self._spend)
        sys.path += map(str, drafted.import_roots)  # for modules that the code imports only when it is called

    def reset(self) -> None:
        """Begin a new episode, with no history and no held action."""
        self._episode += 1
        self._applied = self._safe

    def __call__(self, observation: object) -> Any:
        """A member of the action space. For an observation with NaN, it is the safe action."""
        try:
            value = self._copy(observation)
        except (ValueError, TypeError, LookupError):
            raise BadInput(f"{observation!r:.200} is not an observation of {self.observation_space}.") from None
        if not free_of_nan(value):
            self._applied = self._safe
            return self._action_in_force()
        tick_ns = self._now_ns = max(self._next_tick_ns, self._now_ns)
        self._next_tick_ns = tick_ns + nanos(self.period_s)
        message = Observation(self._episode, tick_ns, tick_ns, 0.0, GOES_ON, 0, False, self._applied, value)
        self._context.at(tick_ns, lambda _: self._context.send(message))
        while (due_ns := self._worker.work()) < self._next_tick_ns:
            self._now_ns = max(due_ns, self._now_ns)
        return self._action_in_force()

    def _action_in_force(self) -> SpaceValue:
        """A Gymnasium environment gets the types that its space samples, as it did in the run."""
        action = self._actions.for_device(self._applied)
        return self._as_sampled(action) if self._as_sampled else action

    def _attach(self, context: Context, _: Handover) -> "_CommandListener":
        self._context = context
        return _CommandListener(self._on_command)

    def _on_command(self, command: Command) -> None:
        if command.episode != self._episode or command.action is None:
            return
        clipped = self._actions.for_device(command.action)
        if clipped is None:  # not a finite action
            self._applied = self._safe
        else:
            self._applied = self._actions.as_applied(command.action, clipped)

    def _spend(self, duration_ns: Nanos) -> None:
        self._now_ns += duration_ns


class _CommandListener:
    """The node that stands in the world's place."""

    def __init__(self, on_command: Handler) -> None:
        self.handlers: dict[type, Handler] = {Command: on_command}

    def gauges(self) -> Fields:
        return {}

    def close(self) -> None:
        pass


def _unpack_code(details: Parsed, code: Arrays, drafted: Draft, into: Path) -> Draft:
    """Write the export's files below a folder, and give its experiment with its code taken from there."""
    if details["format"] == 1:
        contents = {name.lstrip("/"): text.encode(errors="surrogateescape") for name, text in details["code"].items()}
        named = {key: reference.lstrip("/") for key, reference in references(drafted.tables).items()}
        version = CodeVersion("", 0.0, named, {}, sorted({str(Path(name).parent) for name in contents}), None)
    else:
        contents = {name: array.tobytes() for name, array in code.items()}
        version = CodeVersion(**details["code"])
    for name, data in contents.items():
        place = (into / name).resolve()
        if not place.is_relative_to(into):
            raise BadInput(f"The export holds a file named {name}. Make it anew with `midstride export DIR`.")
        place.parent.mkdir(parents=True, exist_ok=True)
        place.write_bytes(data)
    return version.drafted_at(into, drafted)
