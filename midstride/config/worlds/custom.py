"""`kind = "my_robot.py:Robot"`."""

from typing import Any

from gymnasium import Env
from pydantic import Field

from midstride.config.settings import Code, PositiveDuration, WorldSettings
from midstride.config.usercode import load
from midstride.config.worlds.robots import Limit, Wait
from midstride.devices.device import Device
from midstride.devices.guard import guarded
from midstride.devices.silence import SILENCE_S
from midstride.devices.wrappers import UserDevice
from midstride.runtime.errors import BadInput

_REQUIRED = ("observation_space", "action_space", "hardware", "reset", "write", "read", "halt")


class CustomWorldSettings(WorldSettings):
    kind: Code
    options: dict[str, Any] = Field(default_factory=dict)
    """Passed to the class by name."""
    limits: dict[str, Limit] = Field(default_factory=dict)
    ramp: Wait | None = None
    silence: PositiveDuration | None = None
    """Hardware that gives no reading for longer than this waits to be armed."""

    def build(self) -> Device:
        device: Device = load(self.kind)(**self.options)
        if missing := [name for name in _REQUIRED if not hasattr(device, name)]:
            hint = " `hardware` is True if something real moves, else False." if "hardware" in missing else ""
            if isinstance(device, Env):
                hint = ' Register a Gymnasium environment in its file, and give id = "file.py:Id" in place of `kind`.'
            raise BadInput(f"{self.kind} is not a Device: it lacks {', '.join(missing)}.{hint}")
        silence_s = self.silence or max(SILENCE_S, self.expiry or 0.0)
        return guarded(UserDevice(device), self.limits, self.safe_action, self.period, self.ramp, silence_s)
