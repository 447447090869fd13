"""Loads an experiment from a file, an example or a Gymnasium id, and applies the user's changes to it."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from glob import glob
from pathlib import Path
from typing import TypeVar

from gymnasium import Env
from pydantic import BaseModel, ValidationError

from midstride.config.errors import describe_mistake, syntax_advice, unknown_table, with_table
from midstride.config.experiment import FORMAT, TABLES
from midstride.config.spelling import advice, dotted, guess, key, respelled, word
from midstride.config.toml_text import DEEPEST, TOO_DEEP, parse_toml
from midstride.config.usercode import locate, refer_to
from midstride.config.worlds.given import EnvironmentSource, GivenEnvironment, refer_to_hardware, world_table
from midstride.config.worlds.gym import registered, registered_ids
from midstride.config.worlds.gym_packages import how_to_name, package_of
from midstride.runtime.durations import format_seconds
from midstride.runtime.errors import BadInput, check_format
from midstride.runtime.json_types import Tables

Target = str | os.PathLike[str] | Mapping[str, object] | EnvironmentSource | GivenEnvironment
"""An experiment's file or tables, a bundled example's name, or a Gymnasium id, environment, class or factory."""
Settings = TypeVar("Settings", bound=BaseModel)
EXAMPLES = Path(__file__).parents[1] / "examples"
_LENGTHS = ("duration", "steps", "episodes")
_MOST_BYTES = 2**20


@dataclass(frozen=True)
class Draft:
    """An experiment whose tables are not yet checked, and the place that it came from."""

    name: str
    tables: Tables
    folder: Path
    """Where its relative paths start."""
    file: Path | None = None
    """The experiment file that the user wrote, if any."""
    import_roots: tuple[Path, ...] = ()
    """Folders in which its modules are looked for first."""
    working_folder: Path | None = None
    """The current folder to use during the run, for code that opens data by a relative path."""

    def changed(self, changes: Mapping[str, object] | None) -> "Draft":
        """`changes` maps dotted keys to values; None leaves a key as it is. A new length replaces the old ones."""
        tables = _copy_table(self.tables)
        changed = dotted(changes)
        if any(f"run.{length}" in changed for length in _LENGTHS) and isinstance(tables.get("run"), dict):
            tables["run"] = {kept: value for kept, value in tables["run"].items() if kept not in _LENGTHS}
        for dotted_key, value in changed.items():
            copy = _copy(value, depth=len(dotted_key.split(".")))
            _assign(tables, dotted_key, _locate_from_current_folder(copy, self.folder))
        _check_titles(tables)
        refer_to_hardware(tables)
        return replace(self, tables=tables)

    def reachable(self, path: Path) -> Path:
        """The path, made absolute if the run is going to change the current folder."""
        return path.absolute() if self.working_folder else path

    def check(self, table: str, settings: type[Settings], given: object = None) -> Settings:
        """Validate a table, or `given` in its place. Raises BadInput, naming up to five mistakes."""
        try:
            values = self.tables.get(table, {}) if given is None else given
            return settings.model_validate(values, context={"folder": self.folder})
        except ValidationError as errors:
            raise BadInput(
                "\n".join(describe_mistake(table, settings, error) for error in errors.errors()[:5])
            ) from None

    def check_kind(
        self, table: str, kinds: Mapping[str, type[Settings]], own: type[Settings], default: str
    ) -> Settings:
        """Validate a table against the settings of its `kind`: one of `kinds`, or `own` for the user's code."""
        values = {"kind": default} | self.tables.get(table, {})
        if ":" in str(values["kind"]):
            return self.check(table, own, values)
        kind = word(str(values["kind"]))
        if kind not in kinds:
            raise BadInput(f'{table}.kind: there is no {kind!r}. {advice(kind, kinds)} Your own is "file.py:name".')
        return self.check(table, kinds[kind], values | {"kind": kind})


def draft(target: Target, changes: Mapping[str, object] | None = None) -> Draft:
    """The target's tables, with `changes` as for `Draft.changed`."""
    name, given, file = _find(target)
    tables = _copy_table(given)
    stored_format = tables.pop("format", FORMAT)
    check_format(name, stored_format, FORMAT)
    if stored_format == 1:
        _migrate_format_1(tables)
    return Draft(name, tables, file.parent if file else Path.cwd(), file).changed(changes)


def _migrate_format_1(tables: Tables) -> None:
    """Give the keys that format 1 lacks the values that keep a stored run's meaning."""
    perception, agent = tables.setdefault("perception", {}), tables.get("agent")
    if isinstance(perception, dict):
        perception.setdefault("extend_tiles", False)
    if isinstance(agent, dict) and agent.get("kind") == "sac":
        agent.setdefault("curiosity", 0.0)


def captured(target: Target) -> Target:
    """The target, with an environment or a factory kept as it is now."""
    return GivenEnvironment(target) if isinstance(target, Env) or callable(target) else target


def examples() -> list[str]:
    return sorted(path.stem for path in EXAMPLES.glob("*.toml"))


def run_changes(
    assignments: Mapping[str, object] | None,
    duration: str | float | None,
    steps: int | None,
    episodes: int | None,
    clock: str | None,
    seed: int | None,
    period: str | float | None = None,
) -> Tables:
    """A command's options as changes by dotted key. The named options outrank `assignments`, which are `--set`."""
    options = {
        "run.duration": _with_unit(duration),
        "run.steps": steps,
        "run.episodes": episodes,
        "run.clock": clock,
        "run.seed": seed,
        "world.period": _with_unit(period),
    }
    return dotted(assignments) | dotted(options)


def _with_unit(duration: str | float | None) -> str | None:
    return format_seconds(duration) if isinstance(duration, int | float) else duration


def _assign(tables: Tables, dotted_key: str, value: object) -> None:
    *path, last = dotted_key.split(".")
    if not path and last != "faults":
        raise BadInput(f"{dotted_key!r} needs its table, as in {with_table(last)}.")
    table = tables
    for part in path:
        if not isinstance(table.get(part), dict):
            table[part] = {}
        table = table[part]
    table[last] = value


def _check_titles(tables: Tables) -> None:
    for title, table in tables.items():
        if title not in TABLES:
            raise BadInput(unknown_table(title))
        if not isinstance(table, list if title == "faults" else dict):
            heading = "[[faults]]" if title == "faults" else f"[{title}]"
            raise BadInput(f"{title} must be a table: write {heading} above its keys.")


def _find(target: Target) -> tuple[str, Mapping[str, object], Path | None]:
    """The target's name, its tables, and its file if it has one."""
    if isinstance(target, Mapping):
        return "run", target, None
    if not isinstance(target, str | os.PathLike):
        world = world_table(target)
        return world["id"], {"world": world}, None
    name = os.fspath(target).strip()
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - unlike Path's, these never raise
    if name.lower().endswith(".toml") or os.path.isfile(path):  # noqa: PTH113
        return path.stem, _read(path), path.resolve()
    if name not in examples():
        gym_id = name if ":" in name else registered(name)
        if gym_id:
            return gym_id.rpartition(":")[2].replace("/", "-"), {"world": {"kind": "gym", "id": gym_id}}, None
    if word(name) not in examples():
        raise BadInput(_no_target(name, path))
    example = EXAMPLES / f"{word(name)}.toml"
    return example.stem, _read(example), example.resolve()


def _no_target(name: str, path: Path) -> str:
    if os.path.isfile(path / "experiment.toml") and os.path.isfile(path / "summary.json"):  # noqa: PTH113
        return f"{name} is a run's folder. Continue it with `midstride resume`, or name its experiment.toml."
    near = path if os.path.isdir(path) else path.parent  # noqa: PTH112
    files = sorted(str(near / file) for file in glob("*.toml", root_dir=near))  # noqa: PTH207
    package = package_of(name)
    if package and not os.path.exists(name.partition("/")[0]):  # noqa: PTH110
        of_package = [gym_id for gym_id in registered_ids() if package_of(gym_id) == package]
        meant = guess(name, [*of_package, *examples(), *files]) or how_to_name(name)
        return f"{name!r:.200} is no experiment file, and Gymnasium has no such id. {meant}"
    meant = guess(name, [*registered_ids(), *examples(), *files])
    meant = meant or f"The bundled examples are {', '.join(examples())}."
    ids = "your own is `file.py:Id`, and a package's is `package:Id`"
    return f"{name!r:.200} is no experiment file, bundled example or Gymnasium id ({ids}). {meant}"


def _read(path: Path) -> Tables:
    if path.suffix.lower() in (".py", ".json", ".yaml", ".yml"):
        raise BadInput(f"{path} is not an experiment file. Name a .toml file; `midstride init` writes one.")
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise BadInput(f"{path} is over 1 MiB, too large for an experiment file.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Bundled examples: {', '.join(examples())}.") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    try:
        return parse_toml(text)
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{path} is not valid TOML: {error}. {syntax_advice(text, str(error))}") from None


def _locate_from_current_folder(value: object, experiment_folder: Path) -> object:
    """A `file.py:name` given as a change is looked for beside the experiment file, and then in the current folder."""
    if not isinstance(value, str):
        return value
    file, _, name = value.strip().rpartition(":")
    if file.endswith(".py") and os.path.isfile(file) and not (experiment_folder / file).exists():  # noqa: PTH113
        return f"{locate(file, Path.cwd())}:{name}"
    return value


def _copy_table(table: Mapping[str, object], depth: int = 0, lists: int = 0) -> Tables:
    copy = {name: _copy(item, depth + 1, lists) for name, item in table.items()}
    return respelled(copy, key) if depth < 2 else copy  # deeper keys are the user's own names


def _copy(value: object, depth: int, lists: int = 0) -> object:
    """A deep copy that TOML can hold: our keys in one spelling, arrays as lists, classes and functions as references.

    `depth` and `lists` count the tables and the lists around the value.
    """
    if depth + lists > DEEPEST:
        raise BadInput(TOO_DEEP)
    if isinstance(value, Mapping):
        return _copy_table(value, depth, lists)
    if isinstance(value, list | tuple):
        return [_copy(item, depth, lists + 1) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    return refer_to(value) if callable(value) else value
