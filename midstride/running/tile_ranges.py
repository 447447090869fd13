"""Ranges for tile coding where a simulated world declares none, found by acting at random in it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from midstride.devices.device import Device, close_device
from midstride.devices.spaces import Actions, observation_copier
from midstride.runtime.durations import nanos

_STEPS, _CHANGE_CHANCE, _MARGIN, _UNBOUNDED = 1000, 0.3, 0.25, 1e30


def tile_ranges(
    build: Callable[[], Device], space: spaces.Space[Any], function: Callable[[Any], Any] | None, period_s: float
) -> dict[str, list[float]]:
    """`low` and `high` for `[perception]`, or nothing if the space has them all. The same for every seed."""
    declared = None if function else spaces.flatten_space(space)
    if isinstance(declared, spaces.Box) and np.abs([declared.low, declared.high], dtype=float).max() < _UNBOUNDED:
        return {}
    device, perceive = build(), function or partial(spaces.flatten, space)
    try:
        seen = np.array([np.array(perceive(reading), np.float64).ravel() for reading in _wander(device, period_s)])
    finally:
        close_device(device)
    if not len(seen) or not len(seen := seen[np.isfinite(seen).all(1)]):
        return {}
    from midstride.actors.perception.reading_bounds import sound_rows  # numba takes long to import

    if (sound := sound_rows(seen)).any():
        seen = seen[sound]
    least, most = seen.min(0), seen.max(0)
    margin = np.where(most > least, _MARGIN * (most - least), np.maximum(np.abs(most), 1))
    low, high = least - margin, most + margin
    if isinstance(declared, spaces.Box):
        low = np.where(declared.low.astype(float) > -_UNBOUNDED, declared.low, low)
        high = np.where(declared.high.astype(float) < _UNBOUNDED, declared.high, high)
    return {"low": low.tolist(), "high": high.tolist()}


def _wander(device: Device, period_s: float) -> Iterator[Any]:
    actions, copy = Actions(device.action_space, None, hardware=False), observation_copier(device.observation_space)
    rng, action = np.random.default_rng(0), actions.safe
    actions.agent_space.seed(0)
    device.reset(0, rng)
    for now in range(0, _STEPS * nanos(period_s), nanos(period_s)):
        if (sample := device.read(now)) is None:
            continue
        yield copy(sample.observation)
        if sample.terminated or sample.truncated:
            device.reset(now, rng)
            continue
        if rng.random() < _CHANGE_CHANCE:
            action = actions.agent_space.sample()
        device.write(now, actions.for_device(action if isinstance(action, np.ndarray) else int(action)))
    device.halt()
