"""A device's spaces and timing as JSON, so that an agent can be rebuilt where the device is not."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from numpy.random import Generator

from midstride.devices.device import AnySpace, Device, SpaceValue
from midstride.devices.usable_parts import AnyText
from midstride.runtime.arrays import Array
from midstride.runtime.durations import Nanos
from midstride.runtime.json_types import JsonObject, Parsed

FORMAT = 1


def describe_device(device: Device) -> JsonObject:
    """The device's spec, from which `SpecDevice` makes a stand-in."""
    spec: JsonObject = {
        "format": FORMAT,
        "observation_space": _describe_space(device.observation_space),
        "action_space": _describe_space(device.action_space),
        "hardware": bool(device.hardware),
        "safe_action": _describe_value(device.safe_action),
    }
    durations = {"period_s": device.period_s, "delay_s": device.delay_s, "watchdog_s": device.watchdog_s}
    for name, seconds in durations.items():
        if seconds:
            spec[name] = float(seconds)
    if device.raw_channels:
        spec["raw_channels"] = [[name, unit] for name, unit in device.raw_channels]
    return spec


class SpecDevice(Device):
    """A stand-in that declares what a spec says, and never gives a sample."""

    def __init__(self, device_spec: Parsed) -> None:
        self.observation_space = _build_space(device_spec["observation_space"])
        self.action_space = _build_space(device_spec["action_space"])
        self.hardware = device_spec["hardware"]
        self.safe_action = device_spec["safe_action"]
        self.period_s = device_spec.get("period_s")
        self.delay_s = device_spec.get("delay_s", 0.0)
        self.watchdog_s = device_spec.get("watchdog_s")
        self.raw_channels = [(name, unit) for name, unit in device_spec.get("raw_channels", ())]

    def reset(self, now: Nanos, rng: Generator) -> None:
        pass

    def write(self, now: Nanos, action: SpaceValue) -> None:
        pass

    def read(self, now: Nanos) -> None:
        pass

    def halt(self) -> None:
        pass


def _describe_value(value: SpaceValue) -> SpaceValue:
    if isinstance(value, dict):
        return {key: _describe_value(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return [_describe_value(part) for part in value]
    return np.array(value).tolist()


def _describe_space(space: AnySpace) -> JsonObject:
    if isinstance(space, Dict):
        return {"kind": "Dict", "parts": [[key, _describe_space(part)] for key, part in space.items()]}
    if isinstance(space, Tuple):
        return {"kind": "Tuple", "parts": [_describe_space(part) for part in space]}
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
    if isinstance(space, AnyText):
        return {"kind": "Text", "example": space.example}
    assert isinstance(space, Box)
    return {
        "kind": "Box",
        "shape": space.shape,
        "dtype": str(space.dtype),
        "low": _describe_bound(space.low),
        "high": _describe_bound(space.high),
    }


def _describe_bound(bound: Array) -> list[float | str]:
    """Flat, and one value if all are alike. JSON has no infinity, so that is text."""
    values = bound.ravel()
    if values.size and (values == values[0]).all():
        values = values[:1]
    return [str(value) if abs(value) == np.inf else value for value in values.tolist()]


def _build_space(described: Parsed) -> AnySpace:
    match described["kind"]:
        case "Dict":
            return Dict([(key, _build_space(part)) for key, part in described["parts"]])
        case "Tuple":
            return Tuple([_build_space(part) for part in described["parts"]])
        case "Discrete":
            return Discrete(described["n"], start=described["start"])
        case "MultiDiscrete":
            return MultiDiscrete(described["n"], described["dtype"], start=described["start"])
        case "MultiBinary":
            return MultiBinary(described["n"])
        case "Text":
            return AnyText(described["example"])
    return Box(_build_bound(described, "low"), _build_bound(described, "high"), dtype=described["dtype"])


def _build_bound(box: Parsed, side: str) -> Array:
    values = [float(value) if isinstance(value, str) else value for value in box[side]]
    return np.resize(np.array(values), box["shape"]).astype(box["dtype"])
