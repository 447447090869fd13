"""`--init-from`: a new run takes an earlier one's agent, and keeps what its weights mean."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from midstride.devices.portraits import StandIn
from midstride.folders import read_portrait
from midstride.preparation import Setup
from midstride.runtime.checkpoints import Saved
from midstride.runtime.errors import BadInput
from midstride.runtime.messages import Checkpoint
from midstride.runtime.store import EXPERIMENT
from midstride.spelling import word
from midstride.targets import Draft, draft

KEPT_ROWS = 10_000
"""Of the earlier replay. With none, the first few new samples would be overfitted; with all, they would be drowned."""
_MEANING = {
    "perception": ("normalise", "history", "actions", "applied", "age", "tilings", "tiles", "low", "high"),
    "agent": ("layer_norm",),
}
"""Keys that change what weights mean, and may leave their shapes alone."""


def with_agent_of(drafted: Draft, source: Path) -> Draft:
    """The source's `[agent]` and `[perception]` are the defaults, since its weights mean nothing without them."""
    earlier = draft(source / EXPERIMENT).tables
    tables = {name: earlier.get(name, {}) | drafted.tables.get(name, {}) for name in ("agent", "perception")}
    kind, earlier_kind = str(tables["agent"]["kind"]), earlier["agent"]["kind"]
    if word(kind) != earlier_kind and not (":" in kind and ":" in earlier_kind):
        raise BadInput(f"{source} trained {earlier_kind}, and this experiment has {kind}. Remove agent.kind.")
    return keeping_meaning(replace(drafted, tables=drafted.tables | tables), source)


def keeping_meaning(drafted: Draft, source: Path) -> Draft:
    """The same draft, unless it would read the source's weights in another way."""
    earlier = draft(source / EXPERIMENT).tables
    for table, keys in _MEANING.items():
        for key in keys:
            if drafted.tables.get(table, {}).get(key) != earlier.get(table, {}).get(key):
                raise BadInput(f"{table}.{key} differs from that of {source}, whose weights depend on it. Remove it.")
    return drafted


def first_checkpoint(setup: Setup, source: Path, saved: Saved) -> Checkpoint:
    """The source's learner, with this run's own random numbers."""
    then, now = (portrait["action_space"] for portrait in (read_portrait(source), setup.portrait))
    if any(np.ravel(then.get(key)).tolist() != np.ravel(now.get(key)).tolist() for key in ("kind", "n", "shape")):
        raise BadInput(f"The actions of this world do not match those of {source}. Start from a run with the same.")
    tiled = setup.problem.features is not None and setup.experiment.perception.low is None
    if tiled and StandIn(read_portrait(source)).observation_space != setup.observation_space:
        raise BadInput(
            f"The features of {source} cover its own observation space, and this world has another. "
            "Set perception.low and perception.high for both, and train anew."
        )
    random = json.dumps(np.random.default_rng(setup.experiment.run.seed).bit_generator.state)
    details = saved.details | {"gauges": saved.details["gauges"] | {"samples": 0}, "random": random}
    return Checkpoint(0, details, saved.weights, saved.state, saved.first_row, saved.first_row, saved.rows)
