"""A short message, with the fix, for each mistake in an experiment's tables."""

import re
from types import NoneType
from typing import get_args, get_origin

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from midstride.config.experiment import TABLES, PerceptionSettings, RunSettings
from midstride.config.settings import AgentSettings, WorldSettings
from midstride.config.spelling import advice

_GENERAL: dict[str, type[BaseModel]] = {
    "world": WorldSettings,
    "agent": AgentSettings,
    "perception": PerceptionSettings,
    "run": RunSettings,
}
_TABLE_OF_KEY = {"id": "world"} | {
    key: table for table, settings in _GENERAL.items() for key in settings.model_fields if key != "kind"
}
_OTHER_NAMES = {
    "step_size": ("lr", "learning_rate", "alpha"),
    "horizon": ("gamma", "discount"),
    "trace": ("lambda", "lam"),
    "batch": ("batch_size",),
    "replay_size": ("buffer_size",),
    "target_rate": ("tau",),
    "warmup": ("learning_starts",),
    "hidden": ("net_arch", "layers"),
    "updates_per_step": ("gradient_steps", "utd"),
    "period": ("dt", "rate", "hz", "frequency"),
    "id": ("env", "env_id", "name"),
    "kind": ("algo", "algorithm", "type"),
    "steps": ("total_timesteps", "max_steps"),
    "duration": ("for", "time"),
}
"""What other libraries call our keys."""
_MEANINGS = {"horizon": ", a duration: γ = exp(-period / horizon)", "trace": ", a duration: λ = exp(-period / trace)"}
_SYNTAX_ADVICE = {
    r"[^\S \t]": "Retype its spaces: one is not an ordinary space.",
    r"[“”‘’„]": 'Use straight quotes, as in period = "10ms".',
    r"\\": "Write paths with /.",
    r"^\s*[^\[=\s][^=]*$": "Write key = value, or begin a comment with #.",
    r"=\s*(True|False|TRUE|FALSE)\b": "Write true or false in lower case.",
    r"=\s*-?(\.\d|\d+,\d)": "Write numbers as in 0.5 and 10_000, and lists as in [1, 2].",
    r"=": 'Text needs quotes, as in period = "10ms".',
}
_TYPE_ADVICE = {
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
    cause = next((cause for sign, cause in _SYNTAX_ADVICE.items() if re.search(sign, line.partition("#")[0])), "")
    if "overwrite" in error or "twice" in error:
        cause = "Give each table and key once."
    return f"The line is {line!r:.120}. {cause}".strip()


def with_table(key: str) -> str:
    """A bare key with the table that it probably belongs in, such as `run.seed`."""
    return f"{_TABLE_OF_KEY[key]}.{key}" if key in _TABLE_OF_KEY else f"agent.{key} or world.{key}"


def unknown_table(name: str) -> str:
    if name == "kind" or name in _TABLE_OF_KEY:
        heading = f"[{_TABLE_OF_KEY[name]}]" if name in _TABLE_OF_KEY else "[world] or [agent]"
        return f"{name} needs its table. Put it below {heading}."
    return f"Unknown table or key {name!r}. {advice(name, TABLES)}"


def describe_mistake(table: str, settings: type[BaseModel], error: ErrorDetails) -> str:
    """One of pydantic's errors in validating `table` against `settings`, as a sentence with the fix."""
    where = ".".join([table, *map(str, error["loc"])])
    inner = error["loc"][:-1]
    last = str(error["loc"][-1]) if error["loc"] else ""
    if inner in (("limits",), ("joints",)) and last in settings.model_fields:  # added at the end of a robot's file
        return f"{where} is in the wrong table. Move it up, to just below [{table}]."
    if error["type"] == "extra_forbidden":
        return f"Unknown key {where}. {_suggest_key(last, table, _keys(settings, inner))}"
    if error["type"] == "missing":
        return f"{where} is required. Add it."
    if error["type"] == "value_error":
        return f"{where}: {error['ctx']['error']}"
    return f"{where} = {error['input']!r:.80}: {_TYPE_ADVICE.get(error['type'], error['msg'].lower())}."


def _keys(annotation: object, path: tuple[int | str, ...]) -> list[str]:
    """The keys of the nested table that `path` leads to, from a settings class or a type that wraps one."""
    if hasattr(annotation, "model_fields"):
        fields = annotation.model_fields
        return _keys(fields[path[0]].annotation, path[1:]) if path else list(fields)
    wrapped = [argument for argument in get_args(annotation) if argument is not NoneType][-1]
    if get_origin(annotation) in (list, dict):  # the path names an item of it
        return _keys(wrapped, path[1:])
    return _keys(wrapped, path)


def _suggest_key(key: str, table: str, known: list[str]) -> str:
    for ours, others in _OTHER_NAMES.items():
        if key in others and ours in known:
            return f"Use {ours!r}{_MEANINGS.get(ours, '')}."
    if _TABLE_OF_KEY.get(key, table) != table:
        return f"It belongs in [{_TABLE_OF_KEY[key]}]."
    return advice(key, known)
