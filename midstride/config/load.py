"""From what the user names and sets to checked tables."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from glob import glob
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from midstride.config.errors import complaint, syntax_advice, unknown_table, with_table
from midstride.config.experiment import FORMAT, TABLES
from midstride.config.spelling import advice, dotted, guess, key, respelled, word
from midstride.config.toml_text import DEEPEST, TOO_DEEP, parse_toml
from midstride.config.usercode import locate, refer_to
from midstride.config.worlds.gym import registered, registered_ids
from midstride.runtime.errors import BadInput, check_format

Target = str | os.PathLike[str] | Mapping[str, Any]
"""An experiment file, a bundled example's name, a Gymnasium id, or the tables of an experiment."""
Settings = TypeVar("Settings", bound=BaseModel)
EXAMPLES = Path(__file__).parents[1] / "examples"
_LENGTHS = ("duration", "steps", "episodes")
_MOST_BYTES = 2**20


@dataclass(frozen=True)
class Draft:
    """An experiment as written: unchecked tables."""

    name: str
    tables: dict[str, Any]
    folder: Path
    """Where its relative paths start."""
    file: Path | None = None
    """The experiment file that the user wrote, if any."""
    import_roots: tuple[Path, ...] = ()
    """Folders in which its modules are looked for first."""
    working_folder: Path | None = None
    """To stand in while it runs, for code that opens data by a relative path."""

    def changed(self, changes: Mapping[str, Any] | None) -> "Draft":
        """`changes` maps dotted keys to values; None leaves a key as it is. A new length replaces the old ones."""
        tables, changed = _plain(self.tables), dotted(changes)
        if any(f"run.{length}" in changed for length in _LENGTHS) and isinstance(tables.get("run"), dict):
            tables["run"] = {kept: value for kept, value in tables["run"].items() if kept not in _LENGTHS}
        for place, value in changed.items():
            *path, last = place.split(".")
            if not path and last != "faults":
                raise BadInput(f"{place!r} needs its table, as in {with_table(last)}.")
            value, table = _typed_here(_plain(value, len(path) + 1), self.folder), tables
            for part in path:
                if not isinstance(table.get(part), dict):
                    table[part] = {}
                table = table[part]
            table[last] = value
        for title, table in tables.items():
            if title not in TABLES:
                raise BadInput(unknown_table(title))
            if not isinstance(table, list if title == "faults" else dict):
                heading = "[[faults]]" if title == "faults" else f"[{title}]"
                raise BadInput(f"{title} must be a table: write {heading} above its keys.")
        return replace(self, tables=tables)

    def check(self, table: str, settings: type[Settings], given: Any = None) -> Settings:
        try:
            values = self.tables.get(table, {}) if given is None else given
            return settings.model_validate(values, context={"folder": self.folder})
        except ValidationError as errors:
            raise BadInput("\n".join(complaint(table, settings, error) for error in errors.errors()[:5])) from None

    def check_kind(
        self, table: str, kinds: Mapping[str, type[Settings]], own: type[Settings], default: str
    ) -> Settings:
        values = {"kind": default} | self.tables.get(table, {})
        if ":" in str(values["kind"]):
            return self.check(table, own, values)
        kind = word(str(values["kind"]))
        if kind not in kinds:
            raise BadInput(f'{table}.kind: there is no {kind!r}. {advice(kind, kinds)} Your own is "file.py:name".')
        return self.check(table, kinds[kind], values | {"kind": kind})


def draft(target: Target, changes: Mapping[str, Any] | None = None) -> Draft:
    """The target's tables, with `changes` as for `Draft.changed`."""
    name, given, file = _find(target)
    tables = _plain(given)
    check_format(name, tables.pop("format", FORMAT), FORMAT)
    return Draft(name, tables, file.parent if file else Path.cwd(), file).changed(changes)


def examples() -> list[str]:
    return sorted(path.stem for path in EXAMPLES.glob("*.toml"))


def _find(target: Target) -> tuple[str, Mapping[str, Any], Path | None]:
    if isinstance(target, Mapping):
        return "run", target, None
    if not isinstance(target, str | os.PathLike):
        raise BadInput(f"The world's worker makes its own {target!r:.80}. Give a Gymnasium id, or an experiment.")
    name = os.fspath(target).strip()
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - unlike Path's, these never raise
    if not (name.lower().endswith(".toml") or os.path.isfile(path)):  # noqa: PTH113
        if name not in examples() and (gym_id := name if ":" in name else registered(name)):
            return gym_id.rpartition(":")[2].replace("/", "-"), {"world": {"kind": "gym", "id": gym_id}}, None
        if word(name) not in examples():
            raise BadInput(_no_target(name, path))
        path = EXAMPLES / f"{word(name)}.toml"
    return path.stem, _read(path), path.resolve()


def _no_target(name: str, path: Path) -> str:
    if os.path.isfile(path / "experiment.toml") and os.path.isfile(path / "summary.json"):  # noqa: PTH113
        return f"{name} is a run's folder. Continue it with `midstride resume`, or name its experiment.toml."
    near = path if os.path.isdir(path) else path.parent  # noqa: PTH112
    files = sorted(str(near / file) for file in glob("*.toml", root_dir=near))  # noqa: PTH207
    meant = guess(name, [*registered_ids(), *examples(), *files])
    meant = meant or f"The bundled examples are {', '.join(examples())}."
    return f"{name!r:.200} is no experiment file, bundled example or Gymnasium id (your own is `file.py:Id`). {meant}"


def _read(path: Path) -> dict[str, Any]:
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


def _typed_here(value: Any, folder: Path) -> Any:
    """A changed `file.py:name` that is not beside the experiment file is where the user stands."""
    file, _, name = value.strip().rpartition(":") if isinstance(value, str) else ("", "", "")
    if file.endswith(".py") and os.path.isfile(file) and not (folder / file).exists():  # noqa: PTH113
        return f"{locate(file, Path.cwd())}:{name}"
    return value


def _plain(value: Any, depth: int = 0, lists: int = 0) -> Any:
    """A deep copy, with our own keys in one spelling, and classes and functions as references.

    `depth` and `lists` count the tables and the lists around the value.
    """
    if depth + lists > DEEPEST:
        raise BadInput(TOO_DEEP)
    if isinstance(value, Mapping):
        copy = {name: _plain(item, depth + 1, lists) for name, item in value.items()}
        return respelled(copy, key) if depth < 2 else copy
    if isinstance(value, list | tuple):
        return [_plain(item, depth, lists + 1) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist") and not isinstance(value, type):
        return value.tolist()
    return refer_to(value) if callable(value) else value
