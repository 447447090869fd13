"""Halting the device, looking after it while it is halted, and what it takes to start it again."""

from contextlib import suppress

from midstride.devices.device import Device, DeviceFault
from midstride.runtime.durations import Nanos
from midstride.runtime.messages import INCARNATION_BITS, Fields, Notice
from midstride.runtime.node import Context


class Halts:
    """Each halt has a number, and arming clears only the halt that it names."""

    def __init__(self, context: Context, device: Device, rearms_itself: bool) -> None:
        self.reason = ""
        """Why the device was halted, until it is running again."""
        self.fault = ""
        """The trip or fault that has yet to be cleared. A pause is none."""
        self.needs_arming = False
        self.held = False
        """Whether it waits to be armed even if it re-arms itself after faults."""
        self._context = context
        self._device = device
        self._rearms_itself = rearms_itself
        self._number = context.incarnation << INCARNATION_BITS

    def gauges(self) -> Fields:
        return {"needs_arming": self.needs_arming, "held": self.held, "halt_number": self._number, "fault": self.fault}

    def halt(self, reason: str, is_fault: bool) -> None:
        """With no reason it is the end of the run."""
        repeated = reason == self.reason
        self.reason = reason
        self.needs_arming = bool(reason) and (self.held or not self._rearms_itself)
        self._number += 1
        if reason and is_fault:
            self.fault = reason
        try:
            self._device.halt()
        except DeviceFault as fault:
            reason = f"{reason} While stopping: {fault}".strip()
            self.fault = self.fault or reason
        if reason and (self.needs_arming or not repeated):
            self._context.counts["halts"] += 1
            self._tell(f"The device is halted. {reason}")

    def arm(self, number: int) -> None:
        if self.needs_arming and number == self._number:
            self.needs_arming = self.held = False
            self._context.beat()

    def on_running(self) -> None:
        if self.reason:
            self._context.send(Notice("The device is running again."))
        self.reason = self.fault = ""

    def tend(self, now: Nanos) -> None:
        with suppress(DeviceFault):  # it is halted already, and `reset` will report what is still wrong
            notice = self._device.tend(now)
            if notice:
                self._tell(str(notice))

    def _tell(self, text: str) -> None:
        self._context.send(Notice(text))
        self._context.beat()
