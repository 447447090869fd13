"""Ticks for a device that keeps time by itself, such as an environment whose `step` sleeps for its period."""

from midstride.devices.control import Control, WorldConfig
from midstride.runtime.durations import Nanos

_READS_IN_A_ROW = 2  # one long read may be a hiccup


class Pacing:
    """When reads fill the period, a fixed schedule leaves the agent no time between one and the next.

    So each read then follows the command that answers the last, and waits for it for half a period at most. A command
    that comes within that wait is on time. Reads of over one and a half periods are late, as for any device.
    """

    def __init__(self, control: Control, config: WorldConfig) -> None:
        self.long_read_ns = config.period_ns * 4 // 5
        self.long_reads = 0
        """In a row."""
        self.earliest_ns: Nanos | None = None
        """While the next tick waits for a command, the soonest that it may come."""
        self._control = control
        self._period_ns = config.period_ns
        self._latency_ns = config.latency_ns
        # An agent that declares a latency answers an earlier reading, so there is nothing to wait for.
        self._wait_ns = config.period_ns // (20 if config.latency_ns else 2)

    def after_read(self, began_ns: Nanos, ended_ns: Nanos) -> None:
        """Call it after a long read, and after the first short one that follows. It may move the next tick."""
        control, took_ns = self._control, ended_ns - began_ns
        self.long_reads = self.long_reads + 1 if took_ns >= self.long_read_ns else 0
        if self.long_reads >= _READS_IN_A_ROW and took_ns <= self._period_ns * 3 // 2:
            self.earliest_ns = min(began_ns + self._period_ns, control.next_tick_ns)
            control.next_tick_ns = max(ended_ns + self._wait_ns, self.earliest_ns)
            control.first_tick_ns = began_ns
            control.on_time_ns = control.next_tick_ns - began_ns + self._latency_ns
        else:
            control.first_tick_ns = control.next_tick_ns
            control.on_time_ns = self._period_ns + self._latency_ns

    def bring_tick_forward(self, now: Nanos) -> Nanos:
        """The awaited command has come. Returns the new time of the next tick."""
        control = self._control
        control.first_tick_ns = control.next_tick_ns = max(now, self.earliest_ns or now)
        self.earliest_ns = None
        return control.next_tick_ns
