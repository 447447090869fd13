"""Puts a guard around any Device, given its spaces and the user's `[world.limits]`.

A limit names "action", or a part of the observation: by the keys of a Dict space, by the device's `channels`, or else
by index.
"""

from collections.abc import Mapping

from gymnasium.spaces import Dict

from midstride.devices.device import Device, SpaceValue
from midstride.devices.guard.channels import Channel, limited_inputs, limited_outputs, refuse_unknown
from midstride.devices.guard.outputs import outputs_of
from midstride.devices.guard.ramp import RAMP_S
from midstride.devices.guard.reach import UNBOUNDED, Range, refuse_unreachable
from midstride.devices.guard.silence import SILENCE_S
from midstride.devices.guard.wrapper import GuardConfig, Guarded
from midstride.devices.spaces import Actions, bounds_of
from midstride.runtime.errors import BadInput

_SPACE_ADVICE = "That range is the device's observation or action space: widen the space if it is wrong."


def guarded(
    device: Device,
    limits: Mapping[str, Range],
    safe_action: SpaceValue,
    period_s: float | None,
    ramp_s: float | None,
    silence_s: float = SILENCE_S,
) -> Device:
    """Hardware always gets a guard; a simulator only if it is given limits. None leaves a value to the device.

    Raises BadInput, having closed the device, if the limits do not suit it.
    """
    if not (device.hardware or limits):
        return device
    if ramp_s is None:
        ramp_s = RAMP_S if device.hardware else 0.0
    period_s = period_s or device.period_s
    try:
        if not period_s:
            raise BadInput('A guard needs a period. Give the device a period_s, or set period = "20ms" in [world].')
        actions = Actions.of(device, safe_action)
        safe_action = actions.for_device(actions.safe)
        inputs = _inputs(device)
        outputs = _outputs(device, safe_action)
        _check_limits(limits, inputs + outputs)
        config = GuardConfig(
            inputs=limited_inputs(inputs, limits),
            outputs=limited_outputs(outputs, limits),
            safe_action=safe_action,
            period_s=period_s,
            ramp_s=ramp_s,
            silence_s=silence_s,
        )
        return Guarded(device, config)
    except BadInput:
        device.close()
        raise


def unchecked_limits(guard: Guarded, limits: Mapping[str, Range]) -> list[str]:
    """The limits whose unit could not be checked, since the device's spaces have no bounds there."""
    channels = _inputs(guard.wrapped) + _outputs(guard.wrapped, guard.safe_action)
    return [name for name in limits if _reach(channels, name) == UNBOUNDED]


def _check_limits(limits: Mapping[str, Range], channels: list[Channel]) -> None:
    names = list(dict.fromkeys(channel.name for channel in channels))
    if not limits:
        raise BadInput(
            f"Hardware moves only with limits set. Add [world.limits], with a range such as {names[0]} = [-1, 1] "
            f"for any of: {', '.join(names)}."
        )
    refuse_unknown(limits, names)
    for name, limit in limits.items():
        refuse_unreachable(name, limit, _reach(channels, name), "", _SPACE_ADVICE)


def _reach(channels: list[Channel], name: str) -> Range:
    """The range that the channels of this name span between them."""
    named = [channel for channel in channels if channel.name == name]
    return min(channel.low for channel in named), max(channel.high for channel in named)


def _inputs(device: Device) -> list[Channel]:
    space = device.observation_space
    bounds = bounds_of(space)
    if isinstance(space, Dict):
        names = [key for key, part in space.items() for _ in bounds_of(part)]
    elif device.channels is not None:
        names = list(device.channels)
    else:
        names = [str(index) for index in range(len(bounds))]
    if len(names) != len(bounds):
        raise BadInput(f"The device's `channels` has {len(names)} names, but an observation has {len(bounds)} numbers.")
    return [Channel(name, "", low, high) for name, (low, high) in zip(names, bounds, strict=True)]


def _outputs(device: Device, safe_action: SpaceValue) -> list[Channel]:
    outputs = outputs_of(device.action_space)
    columns = zip(outputs.bounds(), outputs.numbers(safe_action), strict=True)
    return [Channel("action", "", low, high, rest) for (low, high), rest in columns]
