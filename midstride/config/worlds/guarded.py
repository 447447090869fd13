"""The `[world]` keys of the guard, for worlds that the user wrote: a device class or a Gymnasium environment."""

from pydantic import Field

from midstride.config.settings import PositiveDuration, WorldSettings
from midstride.config.worlds.fields import Limit, Wait
from midstride.devices.device import Device
from midstride.devices.guard.from_spaces import guarded
from midstride.devices.guard.silence import SILENCE_S


class GuardedSettings(WorldSettings):
    limits: dict[str, Limit] = Field(default_factory=dict)
    ramp: Wait | None = None
    silence: PositiveDuration | None = None
    """Hardware that gives no reading for longer than this waits to be armed."""

    def with_guard(self, device: Device) -> Device:
        """Raises BadInput, having closed the device, if the limits do not suit it."""
        silence_s = self.silence or max(SILENCE_S, self.expiry or 0.0)
        return guarded(device, self.limits, self.safe_action, self.period, self.ramp, silence_s)
