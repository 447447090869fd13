"""Merges a stored run's safety limits with those in the experiment file as it is now: the tighter one holds."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Annotated, Literal, TypeVar

from pydantic import TypeAdapter, ValidationError

from midstride.config.settings import PositiveDuration, Word
from midstride.config.worlds.fields import Limit, Wait
from midstride.config.worlds.robots import RESET_TIMEOUT_S, default_watchdog_s
from midstride.config.worlds.servos import JointSettings, ServoLimits
from midstride.config.worlds.so101 import So101JointSettings, WorkspaceSettings
from midstride.devices.guard.ramp import RAMP_S
from midstride.devices.guard.reach import Range, show_limit
from midstride.devices.guard.silence import SILENCE_S
from midstride.devices.robots.servos.families import FAMILIES
from midstride.runtime.durations import format_seconds
from midstride.runtime.errors import BadInput
from midstride.runtime.json_types import Tables

Value = TypeVar("Value")
_ROBOT_KINDS = ("arduino", "so101", *FAMILIES)
_BLOCKED_RAD = 0.07  # the default depends on the servo. This is that of an STS3215 as LeRobot sets it
_Rearm = Annotated[Literal["manual", "auto"], Word]


def tighter_limits(stored: Tables, present: Tables) -> tuple[Tables, list[str]]:
    """The stored `[world]` table with the tighter of each pair of limits, and a sentence for each pair that differs.

    A limit that only one table sets is obeyed, unless the other table's default for it is tighter.
    Raises BadInput if a value is malformed, or if two ranges have nothing in common.
    """
    merger = _Merger(stored, present)
    if stored.get("kind") == "so101":
        merger.merge_servo_limits(dict[str, So101JointSettings])
        merger.merge_workspace()
    elif str(stored.get("kind")) in FAMILIES:
        merger.merge_servo_limits(dict[str, JointSettings])
    else:
        merger.merge_channel_limits()
    merger.merge_hardware()
    merger.merge_durations()
    merger.merge_rearm()
    merger.compare_safe_states()
    return merger.merged, merger.sentences


class _Merger:
    """Throughout, `old` is the stored run's value, and `new` the experiment file's."""

    def __init__(self, stored: Tables, present: Tables) -> None:
        self._stored = stored
        self._present = present
        self.merged = deepcopy(stored)
        self.sentences: list[str] = []

    def merge_channel_limits(self) -> None:
        old, new = self._both("limits", dict[str, Limit], dict[str, Range]())
        for name in old | new:
            limit = self._overlap(f"limits.{name}", old.get(name), new.get(name))
            if limit and limit != old.get(name):
                self.merged.setdefault("limits", {})[name] = list(limit)

    def merge_servo_limits(self, joints_shape: object) -> None:
        old, new = self._both("limits", ServoLimits, ServoLimits())
        old_joints, new_joints = self._both("joints", joints_shape, dict[str, JointSettings]())
        # A limit belongs to the servo, whatever its joint is called now.
        new_by_id = {joint.id: joint for joint in new_joints.values()}
        pairs = {
            name: (joint, new_by_id.get(joint.id) or new_joints.get(name) or JointSettings(id=joint.id))
            for name, joint in old_joints.items()
        }
        for key in ServoLimits.model_fields:
            default = _BLOCKED_RAD if key == "blocked" else None
            old_shared = getattr(old, key) or default
            new_shared = getattr(new, key) or default
            shared = self._choose(f"limits.{key}", old_shared, new_shared, min, _show_number)
            if shared != old_shared:
                self.merged.setdefault("limits", {})[key] = shared
            for name, (old_joint, new_joint) in pairs.items():
                old_own, new_own = getattr(old_joint, key), getattr(new_joint, key)
                if old_own or new_own:
                    self.merged["joints"][name][key] = self._choose(
                        f"joints.{name}.{key}", old_own or old_shared, new_own or new_shared, min, _show_number
                    )
        for name, (old_joint, new_joint) in pairs.items():
            limit = self._overlap(f"joints.{name}.range", old_joint.range, new_joint.range)
            if limit and limit != old_joint.range:
                self.merged["joints"][name]["range"] = list(limit)

    def merge_workspace(self) -> None:
        old: WorkspaceSettings | None
        old, new = self._both("workspace", WorkspaceSettings, None)
        if old and new:
            for axis in "xyz":
                side = self._overlap(f"workspace.{axis}", getattr(old, axis), getattr(new, axis))
                self.merged["workspace"][axis] = list(side or ())
            self.merged["workspace"]["speed"] = self._choose("workspace.speed", old.speed, new.speed, min, _show_number)

    def merge_hardware(self) -> None:
        """A Gymnasium world is hardware if either table says so."""
        old, new = self._both("hardware", bool, False)
        if old != new:
            self.merged["hardware"] = True
            self._say("hardware", str(old).lower(), str(new).lower(), "true")
        if new and "safe_action" in self._present:
            self.merged.setdefault("safe_action", self._present["safe_action"])

    def merge_durations(self) -> None:
        kind = str(self._stored.get("kind"))
        users_own = ":" in kind or bool(self.merged.get("hardware"))
        if "expiry" in self._present:  # its default depends on the agent, and is already in the stored table
            self._merge_duration("expiry", PositiveDuration, None, min)
        if kind in _ROBOT_KINDS or users_own:
            self._merge_duration("ramp", Wait, RAMP_S, max)
        if users_own:
            expiry_s = _parse(self._stored, "expiry", PositiveDuration, 0.0)
            self._merge_duration("silence", PositiveDuration, max(SILENCE_S, expiry_s), min)
        if kind in _ROBOT_KINDS:
            period_s = _parse(self._stored, "period", PositiveDuration, 0.0)
            self._merge_duration("watchdog", PositiveDuration, default_watchdog_s(period_s), min)
            self._merge_duration("reset_timeout", PositiveDuration, RESET_TIMEOUT_S, min)

    def merge_rearm(self) -> None:
        old, new = self._both("rearm", _Rearm, "manual")
        if old != new:
            self.merged["rearm"] = "manual"
            self._say("rearm", f'"{old}"', f'"{new}"', '"manual"')

    def compare_safe_states(self) -> None:
        """Neither way to stop is the tighter one, so the stored one stays. The user must know that."""
        for key in ("safe_state", "safe_action"):
            old, new = self._stored.get(key), self._present.get(key)
            if new is not None and old is not None and str(old).lower() != str(new).lower() and old != new:
                self.sentences.append(f"world.{key} was {old} in the run and is {new} now: the run's {old} is obeyed.")

    def _merge_duration(
        self, key: str, shape: object, default_s: float | None, tighter: Callable[[float, float], float]
    ) -> None:
        old_s, new_s = self._both(key, shape, default_s)
        seconds = self._choose(key, old_s, new_s, tighter, format_seconds)
        if seconds is not None and seconds != old_s:
            self.merged[key] = format_seconds(seconds)

    def _overlap(self, name: str, old: Range | None, new: Range | None) -> Range | None:
        def overlap(old: Range, new: Range) -> Range:
            low, high = max(old[0], new[0]), min(old[1], new[1])
            if low >= high:
                raise BadInput(
                    f"world.{name} was {show_limit(old)} in the run and is {show_limit(new)} now, so no value keeps "
                    "to both. Make the two overlap, or begin a new run with --init-from."
                )
            return low, high

        return self._choose(name, old, new, overlap, show_limit)

    def _choose(
        self,
        name: str,
        old: Value | None,
        new: Value | None,
        tighter: Callable[[Value, Value], Value],
        show: Callable[[Value], str],
    ) -> Value | None:
        if old is None:
            if new is not None:
                self._say(name, "not set", show(new), show(new))
            return new
        if new is None:
            self._say(name, show(old), "not set", show(old))
            return old
        chosen = tighter(old, new)
        if old != new:
            self._say(name, show(old), show(new), show(chosen))
        return chosen

    def _say(self, name: str, old: str, new: str, obeyed: str) -> None:
        self.sentences.append(f"world.{name} was {old} in the run and is {new} now: the tighter, {obeyed}, is obeyed.")

    def _both(self, key: str, shape: object, default: Value) -> tuple[Value, Value]:
        return _parse(self._stored, key, shape, default), _parse(self._present, key, shape, default)


def _parse(table: Mapping[str, object], key: str, shape: object, default: Value) -> Value:
    if table.get(key) is None:
        return default
    adapter: TypeAdapter[Value] = TypeAdapter(shape)  # type: ignore[arg-type]
    try:
        return adapter.validate_python(table[key])
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(part for part in ("world", key, *first["loc"]) if isinstance(part, str))
        problem = first["msg"].removeprefix("Value error, ").rstrip(".")
        raise BadInput(f"{place} is {first['input']!r:.80}: {problem}. Correct it in the experiment file.") from None


def _show_number(number: float) -> str:
    return f"{number:g}"
