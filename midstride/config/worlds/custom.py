"""`[world]` for a user's own device class: `kind = "my_robot.py:Robot"`."""

from gymnasium import Env
from pydantic import Field

from midstride.config.settings import Code
from midstride.config.usercode import load
from midstride.config.worlds.guarded import GuardedSettings
from midstride.devices.device import Device
from midstride.devices.wrappers import REQUIRED_ATTRIBUTES, REQUIRED_METHODS, UserDevice
from midstride.runtime.errors import BadInput
from midstride.runtime.json_types import Tables


class CustomWorldSettings(GuardedSettings):
    kind: Code
    options: Tables = Field(default_factory=dict)
    """Passed to the class by name."""

    def load_code(self) -> None:
        load(self.kind)

    def build(self) -> Device:
        instance = load(self.kind)(**self.options)
        self._check_members(instance)
        return self.with_guard(UserDevice(instance))

    def _check_members(self, instance: object) -> None:
        missing = [name for name in REQUIRED_ATTRIBUTES + REQUIRED_METHODS if not hasattr(instance, name)]
        if not missing:
            return
        hint = ""
        if isinstance(instance, Env):
            hint = ' Register a Gymnasium environment in its file, and give id = "file.py:Id" in place of `kind`.'
        elif "hardware" in missing:
            hint = " `hardware` is True if something real moves, else False."
        raise BadInput(f"{self.kind} is not a Device: it lacks {', '.join(missing)}.{hint}")
