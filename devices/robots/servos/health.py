"""Notices a servo that has rebooted, lost torque or tripped its watchdog."""

from midstride.devices.device import DeviceFault
from midstride.devices.robots.interface import WatchdogTripped
from midstride.devices.robots.servos.bus import Reply, span
from midstride.devices.robots.servos.group import TRIES, WATCHDOG_TRIPPED, ServoGroup
from midstride.runtime.durations import nanos


class HealthCheck:
    """Reads back two registers that were set when the servos were engaged, and that a reboot clears.

    One is the torque. The other is the watchdog, which was set to `watchdog_units`, or else the speed cap.
    """

    def __init__(self, group: ServoGroup, watchdog_units: int) -> None:
        self._group = group
        self._watchdog_units = watchdog_units
        self._setting = group.family.watchdog or group.family.speed_cap
        self.block = span([group.family.torque, self._setting])
        self._turn = 0

    def run(self) -> None:
        """Ask those not heard lately, or else one servo in turn. Raises DeviceFault or WatchdogTripped."""
        group = self._group
        replies = group.bus.read(self.block, self._due(), 1)
        for servo_id, reply in replies.items():
            group.servos[servo_id].verified = not self._changed(reply)
        # One reply may be corrupt, so a change counts only if a second read shows it too.
        doubtful = [servo_id for servo_id in replies if not group.servos[servo_id].verified]
        changed = [reply for reply in group.bus.read(self.block, doubtful, TRIES).values() if self._changed(reply)]
        rebooted = [reply.servo for reply in changed if not self._tripped(reply)]
        if rebooted:
            raise DeviceFault(
                f"{group.names(rebooted)} rebooted or lost torque. Check for an overload, or a weak power supply."
            )
        if changed:
            raise WatchdogTripped

    def _due(self) -> list[int]:
        servos = self._group.servos
        stale_before_ns = self._group.port.now() - nanos(2 * self._group.period_s)
        self._turn = (self._turn + 1) % len(servos)
        for servo in servos.values():
            if servo.read_at_ns < stale_before_ns:
                servo.verified = False
        overdue = [servo_id for servo_id, servo in servos.items() if not servo.verified]
        overdue.sort(key=lambda servo_id: -servos[servo_id].read_at_ns)  # in a chained read, the silent must go last
        return overdue or [list(servos)[self._turn]]

    def _changed(self, reply: Reply) -> bool:
        family = self._group.family
        expected = self._watchdog_units if family.watchdog else self._group.servos[reply.servo].speed_cap
        torque = family.torque.within(self.block, reply.data)
        return torque != 1 or self._setting.within(self.block, reply.data) != expected

    def _tripped(self, reply: Reply) -> bool:
        watchdog = self._group.family.watchdog
        return watchdog is not None and watchdog.within(self.block, reply.data) == WATCHDOG_TRIPPED
