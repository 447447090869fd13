"""Checks that trained weights fit the experiment in which `resume`, `eval` or `--init-from` uses them."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from midstride.config.load import Draft, draft
from midstride.config.spelling import word
from midstride.config.usercode.project import references
from midstride.devices.device import AnySpace
from midstride.devices.spaces import Actions
from midstride.devices.spec import SpecDevice
from midstride.running.saved_runs.folders import read_device_spec
from midstride.running.setup import Setup
from midstride.runtime.arrays import Weights
from midstride.runtime.errors import BadInput
from midstride.runtime.messages import Checkpoint
from midstride.runtime.storage.checkpoints import Saved
from midstride.runtime.storage.run_folder import DEVICE, EXPERIMENT

KEPT_ROWS = 10_000
"""How much of the replay buffer `--init-from` keeps. With none, the learner would overfit its first few new samples.
With all of it, the new samples would seldom be drawn."""
_MEANING = {
    "perception": (
        "normalise",
        "history",
        "actions",
        "applied",
        "age",
        "tilings",
        "tiles",
        "low",
        "high",
        "extend_tiles",
    ),
    "agent": ("layer_norm", "action_range"),
}
"""Keys that change what weights mean, and may leave their shapes alone."""


def with_agent_of(drafted: Draft, source: Path, earlier: Draft) -> Draft:
    """The source's `[agent]` and `[perception]` are the defaults, since its weights mean nothing without them."""
    tables = {name: earlier.tables.get(name, {}) | drafted.tables.get(name, {}) for name in ("agent", "perception")}
    kind = str(tables["agent"]["kind"])
    earlier_kind = earlier.tables["agent"]["kind"]
    both_are_user_code = ":" in kind and ":" in earlier_kind
    if word(kind) != earlier_kind and not both_are_user_code:
        raise BadInput(f"{source} trained {earlier_kind}, and this experiment has {kind}. Remove agent.kind.")
    inherited = references(tables).items() - references(drafted.tables).items()
    if any(not reference.rpartition(":")[0].endswith(".py") for _, reference in inherited):
        drafted = replace(drafted, import_roots=earlier.import_roots)
    return keeping_meaning(replace(drafted, tables=drafted.tables | tables), source)


def keeping_meaning(drafted: Draft, source: Path) -> Draft:
    """The draft with the range of actions that the source's weights were trained on.

    Raises BadInput if it would read those weights in another way.
    """
    earlier = draft(source / EXPERIMENT).tables
    for table, keys in _MEANING.items():
        for key in keys:
            if drafted.tables.get(table, {}).get(key) != earlier.get(table, {}).get(key):
                raise BadInput(f"{table}.{key} differs from that of {source}, whose weights depend on it. Remove it.")
    if "action_range" in earlier["agent"] or not (source / DEVICE).exists():
        return drafted
    space = _agent_space(SpecDevice(read_device_spec(source)).action_space)
    if not isinstance(space, Box):
        return drafted
    return drafted.changed({"agent.action_range": [space.low.ravel(), space.high.ravel()]})


def note_action_range(setup: Setup, notice: Callable[[str], None]) -> None:
    """Tell the user if the agent was trained on another range of actions than the device now allows."""
    if setup.experiment.agent.action_range is None:
        return
    low, high = (np.array2string(np.array(bound), precision=3) for bound in setup.experiment.agent.action_range)
    notice(
        f"The agent was trained on actions from {low} to {high}, and keeps to those, in the device's units. "
        "They are clipped to the device's present limits."
    )


def check_fit(setup: Setup, saved: Weights | None, whose: str = "The checkpoint's weights") -> None:
    """Raises BadInput unless `saved` has every array of this agent's weights, in the same shape."""
    fresh = setup.example_weights() or {}
    for name, array in fresh.items():
        if saved is not None and (name not in saved or saved[name].shape != array.shape):
            raise BadInput(f"{whose} ({name}) do not fit this agent and perception. Undo the change, or run anew.")


def first_checkpoint(setup: Setup, source: Path, saved: Saved) -> Checkpoint:
    """The source's learner, with this run's own random numbers and counts."""
    earlier = SpecDevice(read_device_spec(source))
    if not _same_kind_and_size(earlier.action_space, SpecDevice(setup.device_spec).action_space):
        raise BadInput(f"The actions of this world do not match those of {source}. Start from a run with the same.")
    tiled = setup.problem.features is not None and setup.experiment.perception.low is None
    if tiled and earlier.observation_space != setup.observation_space:
        raise BadInput(
            f"The features of {source} cover its own observation space, and this world has another. "
            "Set perception.low and perception.high for both, and train anew."
        )
    random = json.dumps(np.random.default_rng(setup.experiment.run.seed).bit_generator.state)
    gauges = {name: value for name, value in saved.details["gauges"].items() if not name.startswith("wild_")}
    details = saved.details | {"gauges": gauges | {"samples": 0}, "random": random}
    state = {name: array for name, array in saved.state.items() if name != "wild_counts"}
    return Checkpoint(0, details, saved.weights, state, saved.first_row, saved.first_row, saved.rows)


def _agent_space(action_space: AnySpace) -> AnySpace:
    return Actions(action_space, None, hardware=False).agent_space


def _same_kind_and_size(one: AnySpace, other: AnySpace) -> bool:
    """A Box's bounds may differ, since the agent keeps the range that it was trained on."""
    if isinstance(one, Discrete) and isinstance(other, Discrete):
        return bool(one.n == other.n)
    if isinstance(one, MultiDiscrete) and isinstance(other, MultiDiscrete):
        return np.array_equal(one.nvec, other.nvec)
    if isinstance(one, Dict | Tuple) and type(one) is type(other):
        return _same_kind_and_size(_agent_space(one), _agent_space(other))
    return type(one) is type(other) and one.shape == other.shape
