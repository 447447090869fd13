"""Ranges for tile coding where a simulated world declares none, found by acting at random in it."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from midstride.devices.device import AnySpace, Device, SpaceValue
from midstride.devices.spaces import Actions, observation_copier
from midstride.runtime.durations import nanos

_STEPS = 1000
_CHANGE_CHANCE = 0.3
"""Of a new random action in each step. Actions that last reach further than white noise."""
_MARGIN = 0.25
"""Added at each end, as a share of the range seen."""
_UNBOUNDED = 1e30


def tile_ranges(
    build: Callable[[], Device], space: AnySpace, function: Callable[[SpaceValue], ArrayLike] | None, period_s: float
) -> dict[str, list[float]]:
    """`low` and `high` for `[perception]`, or nothing if the space has them all. The same for every seed."""
    declared = None if function else spaces.flatten_space(space)
    if isinstance(declared, spaces.Box) and np.abs([declared.low, declared.high], dtype=float).max() < _UNBOUNDED:
        return {}
    perceive = function or partial(spaces.flatten, space)
    device = build()
    try:
        values = [np.array(perceive(reading), np.float64).ravel() for reading in _random_walk(device, period_s)]
    finally:
        device.close()
    seen = np.array([value for value in values if not np.isnan(value).any()])
    if not len(seen):
        return {}
    for column in seen.T:  # a range sensor with no echo reads infinity, which says nothing of its range
        is_finite = np.isfinite(column)
        column[~is_finite] = np.median(column[is_finite]) if is_finite.any() else 0.0
    from midstride.actors.perception.reading_bounds import sound_rows  # numba takes long to import

    sound = sound_rows(seen)
    if sound.any():
        seen = seen[sound]
    least, most = seen.min(0), seen.max(0)
    margin = np.where(most > least, _MARGIN * (most - least), np.maximum(np.abs(most), 1))
    low, high = least - margin, most + margin
    if isinstance(declared, spaces.Box):
        low = np.where(declared.low.astype(float) > -_UNBOUNDED, declared.low, low)
        high = np.where(declared.high.astype(float) < _UNBOUNDED, declared.high, high)
    return {"low": low.tolist(), "high": high.tolist()}


def _random_walk(device: Device, period_s: float) -> Iterator[SpaceValue]:
    """The readings of a simulated device under random actions."""
    actions = Actions(device.action_space, None, hardware=False)
    copy = observation_copier(device.observation_space)
    rng = np.random.default_rng(0)
    action = actions.safe
    actions.agent_space.seed(0)
    device.reset(0, rng)
    for now in range(0, _STEPS * nanos(period_s), nanos(period_s)):
        sample = device.read(now)
        if sample is None:
            continue
        yield copy(sample.observation)
        if sample.terminated or sample.truncated:
            device.reset(now, rng)
            continue
        if rng.random() < _CHANGE_CHANCE:
            drawn = actions.agent_space.sample()
            action = drawn if isinstance(drawn, np.ndarray) else int(drawn)
        device.write(now, actions.for_device(action))
    device.halt()
