"""A short message, with the fix, for each mistake in an experiment's tables."""

import re
from types import NoneType
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from midstride.config.experiment import TABLES, PerceptionSettings, RunSettings
from midstride.config.settings import AgentSettings, WorldSettings
from midstride.config.spelling import advice

_GENERAL: dict[str, type[BaseModel]] = {
    "world": WorldSettings,
    "agent": AgentSettings,
    "perception": PerceptionSettings,
    "run": RunSettings,
}
_HOMES = {"id": "world"} | {key: table for table, it in _GENERAL.items() for key in it.model_fields if key != "kind"}
_OTHER_NAMES = {
    other: ours
    for ours, others in {
        "step_size": "lr learning_rate alpha",
        "horizon": "gamma discount",
        "trace": "lambda lam",
        "batch": "batch_size",
        "replay_size": "buffer_size",
        "target_rate": "tau",
        "warmup": "learning_starts",
        "hidden": "net_arch layers",
        "updates_per_step": "gradient_steps utd",
        "period": "dt rate hz frequency",
        "id": "env env_id name",
        "kind": "algo algorithm type",
        "steps": "total_timesteps max_steps",
        "duration": "for time",
    }.items()
    for other in others.split()
}
"""What other libraries call our keys."""
_MEANINGS = {"horizon": ", a duration: γ = exp(-period / horizon)", "trace": ", a duration: λ = exp(-period / trace)"}
_SYNTAX = {
    r"[^\S \t]": "Retype its spaces: one is not an ordinary space.",
    r"[“”‘’„]": 'Use straight quotes, as in period = "10ms".',
    r"\\": "Write paths with /.",
    r"^\s*[^\[=\s][^=]*$": "Write key = value, or begin a comment with #.",
    r"=\s*(True|False|TRUE|FALSE)\b": "Write true or false in lower case.",
    r"=\s*-?(\.\d|\d+,\d)": "Write numbers as in 0.5 and 10_000, and lists as in [1, 2].",
    r"=": 'Text needs quotes, as in period = "10ms".',
}
_SHAPES = {
    "tuple_type": "give a list, as in [1, 2]",
    "list_type": "give a list, as in [1, 2]",
    "dict_type": "give a table, as in { name = 1 }",
    "model_type": "give a table, as in { name = 1 }",
    "string_type": "give text, in quotes",
}


def syntax_advice(text: str, error: str) -> str:
    """The line that the TOML parser stopped at, and the usual cause."""
    place = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
    cause = next((cause for sign, cause in _SYNTAX.items() if re.search(sign, line.partition("#")[0])), "")
    if "overwrite" in error or "twice" in error:
        cause = "Give each table and key once."
    return f"The line is {line!r:.120}. {cause}".strip()


def with_table(key: str) -> str:
    return f"{_HOMES[key]}.{key}" if key in _HOMES else f"agent.{key} or world.{key}"


def unknown_table(name: str) -> str:
    if name == "kind" or name in _HOMES:
        return f"{name} needs its table. Put it below [{_HOMES.get(name, 'world] or [agent')}]."
    return f"Unknown table or key {name!r}. {advice(name, TABLES)}"


def complaint(table: str, settings: type[BaseModel], error: Any) -> str:
    """`error` is one of pydantic's."""
    where = ".".join([table, *map(str, error["loc"])])
    inner, last = error["loc"][:-1], "".join(map(str, error["loc"][-1:]))
    if inner in (("limits",), ("joints",)) and last in settings.model_fields:  # added at the end of a robot's file
        return f"{where} is in the wrong table. Move it up, to just below [{table}]."
    if error["type"] == "extra_forbidden":
        return f"Unknown key {where}. {_instead(last, table, _keys(settings, inner))}"
    if error["type"] == "missing":
        return f"{where} is required. Add it."
    if error["type"] == "value_error":
        return f"{where}: {error['ctx']['error']}"
    return f"{where} = {error['input']!r:.80}: {_SHAPES.get(error['type'], error['msg'].lower())}."


def _keys(annotation: Any, path: tuple[Any, ...]) -> list[str]:
    """Of the table at this place within a table."""
    if not hasattr(annotation, "model_fields"):  # a list or a dict of tables takes a step of the path
        inner = [it for it in get_args(annotation) if it is not NoneType][-1]
        return _keys(inner, path[1:] if get_origin(annotation) in (list, dict) else path)
    return _keys(annotation.model_fields[path[0]].annotation, path[1:]) if path else list(annotation.model_fields)


def _instead(key: str, table: str, known: list[str]) -> str:
    if (ours := _OTHER_NAMES.get(key, "")) in known:
        return f"Use {ours!r}{_MEANINGS.get(ours, '')}."
    if _HOMES.get(key, table) != table:
        return f"It belongs in [{_HOMES[key]}]."
    return advice(key, known)
