"""How much time one step of a Gymnasium environment stands for. There is no standard name for it."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real

import gymnasium

from midstride.devices.device import GymEnv
from midstride.runtime.durations import format_seconds
from midstride.runtime.errors import BadInput

_CONTROL_PERIODS = ("control_dt", "ctrl_dt", "step_dt", "control_timestep", "control_period")
_CONTROL_RATES = ("control_hz", "control_freq", "control_frequency", "ctrl_freq", "CTRL_FREQ", "policy_frequency")
_TIME_STEPS = ("dt", "tau")
_SUBSTEPS = ("frame_skip", "frameskip", "n_substeps", "substeps", "action_repeat", "decimation")
_WRAPPER_REPEATS = ("frame_skip", "skip", "_skip", "num_repeats", "repeat", "_repeat", "action_repeat")
_ATARI_FRAME_S = 1 / 60


class UnclearPeriod(BadInput):
    """The environment's figures allow more than one length of a step."""


def step_length_s(env: GymEnv) -> float | None:
    """None if the environment gives no figure. Raises UnclearPeriod."""
    repeats = 1.0
    layer = env
    while isinstance(layer, gymnasium.Wrapper):
        repeats *= _first_figure(vars(layer), _WRAPPER_REPEATS) or 1
        layer = layer.env
    inner_s = _declared_s(layer) or _simulated_s(layer, _first_figure(env.metadata, ["render_fps"]))
    return inner_s and repeats * inner_s


def _declared_s(env: GymEnv) -> float | None:
    """From a figure that can only mean the agent's step."""
    if hasattr(env, "ale") and hasattr(env, "_frameskip"):
        skip = env._frameskip  # a pair is a range to draw from, without its upper end
        return _ATARI_FRAME_S * float((sum(skip) - 1) / 2 if isinstance(skip, tuple) else skip)
    for holder in (env, getattr(env, "config", None)):
        if period_s := _first_figure(holder, _CONTROL_PERIODS):
            return period_s
        if rate_hz := _first_figure(holder, _CONTROL_RATES):
            return 1 / rate_hz
    return None


def _simulated_s(env: GymEnv, frames_per_s: float | None) -> float | None:
    """From `dt`, which may be a step or a physics substep, and `render_fps`, which is often copied from an example."""
    frame_s = 1 / frames_per_s if frames_per_s else None
    dt_s = _first_figure(env, _TIME_STEPS)
    if dt_s is None:
        # A maze, say, steps a simulator that it holds.
        held = (_first_figure(value, ["dt"]) for value in vars(env).values() if _computes_dt(value))
        return next(filter(None, held), frame_s)
    if _computes_dt(env) or (frame_s and math.isclose(dt_s, frame_s, rel_tol=0.02)):
        return dt_s
    substeps = _first_figure(env, _SUBSTEPS) or 1
    if substeps > 1:
        if frame_s and math.isclose(substeps * dt_s, frame_s, rel_tol=0.02):
            return substeps * dt_s
        raise _unclear(dt_s, f"it has {substeps:g} substeps", substeps * dt_s)
    if frame_s and frame_s > 1.99 * dt_s:  # a frame has room for several substeps
        raise _unclear(dt_s, f"its render_fps is {frames_per_s:g}", frame_s)
    return dt_s


def _computes_dt(holder: object) -> bool:
    """By MuJoCo's convention, a `dt` that is a property has the substeps multiplied in."""
    return isinstance(getattr(type(holder), "dt", None), property)


def _first_figure(holder: object, names: Sequence[str]) -> float | None:
    """The first of these attributes, or keys, that is a positive number."""
    for name in names:
        value = holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
        if isinstance(value, Real) and 0 < float(value) < math.inf:
            return float(value)
    return None


def _unclear(dt_s: float, evidence: str, longer_s: float) -> UnclearPeriod:
    short, long = format_seconds(round(dt_s, 6)), format_seconds(round(longer_s, 6))
    return UnclearPeriod(
        f"How long is one step of this environment? Its time step is {short}, but {evidence}. "
        f"Give --period {short} if a step is one time step, or --period {long} if it is several."
    )
