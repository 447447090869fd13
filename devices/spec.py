"""What an agent needs to know of a device, as JSON values, so that it can be rebuilt where the device is not."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from numpy.random import Generator

from midstride.devices.device import Device, Sample
from midstride.runtime.durations import Nanos

FORMAT = 1
_DURATIONS = ("period_s", "delay_s", "watchdog_s")


def describe_device(device: Device) -> dict[str, Any]:
    safe_action = getattr(device, "safe_action", None)
    return {
        "format": FORMAT,
        "observation_space": _describe(device.observation_space),
        "action_space": _describe(device.action_space),
        "hardware": bool(device.hardware),
        "safe_action": np.array(safe_action).tolist(),
    } | {name: float(seconds) for name in _DURATIONS if (seconds := getattr(device, name, None))}


class SpecDevice(Device):
    """A `Device` with a portrait's attributes, which never gives a sample."""

    def __init__(self, device_spec: dict[str, Any]) -> None:
        self.observation_space, self.action_space = (
            _build(device_spec["observation_space"]),
            _build(device_spec["action_space"]),
        )
        self.hardware: bool = device_spec["hardware"]
        self.safe_action = device_spec["safe_action"]
        vars(self).update({name: device_spec[name] for name in _DURATIONS if name in device_spec})

    def reset(self, now: Nanos, rng: Generator) -> None:
        pass

    def write(self, now: Nanos, action: Any) -> None:
        pass

    def read(self, now: Nanos) -> Sample | None:
        return None

    def halt(self) -> None:
        pass


def _describe(space: Space[Any]) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"kind": "Dict", "parts": [[key, _describe(part)] for key, part in space.items()]}
    if isinstance(space, Tuple):
        return {"kind": "Tuple", "parts": [_describe(part) for part in space]}
    if isinstance(space, Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiDiscrete):
        return {
            "kind": "MultiDiscrete",
            "n": space.nvec.tolist(),
            "start": space.start.tolist(),
            "dtype": str(space.dtype),
        }
    if isinstance(space, MultiBinary):
        return {"kind": "MultiBinary", "n": np.array(space.n).tolist()}
    assert isinstance(space, Box)
    return {
        "kind": "Box",
        "shape": space.shape,
        "dtype": str(space.dtype),
        "low": _bound(space.low),
        "high": _bound(space.high),
    }


def _bound(bound: Any) -> list[Any]:
    """Flat, and one value if all are alike. JSON has no infinity, so that is text."""
    values = bound.ravel()[: 1 if bound.size and (bound == bound.flat[0]).all() else None].tolist()
    return [str(value) if abs(value) == np.inf else value for value in values]


def _build(described: dict[str, Any]) -> Space[Any]:
    match described["kind"]:
        case "Dict":
            return Dict([(key, _build(part)) for key, part in described["parts"]])
        case "Tuple":
            return Tuple(map(_build, described["parts"]))
        case "Discrete":
            return Discrete(described["n"], start=described["start"])
        case "MultiDiscrete":
            return MultiDiscrete(described["n"], described["dtype"], start=described["start"])
        case "MultiBinary":
            return MultiBinary(described["n"])
    low, high = (
        np.resize(np.array([float(it) if isinstance(it, str) else it for it in described[side]]), described["shape"])
        for side in ("low", "high")
    )
    return Box(low.astype(described["dtype"]), high.astype(described["dtype"]), dtype=described["dtype"])
