"""Brings servos to their safe state, and looks after them while they are halted."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from midstride.devices.device import DeviceFault
from midstride.devices.robots.servos.bus import Register
from midstride.devices.robots.servos.group import TRIES, WATCHDOG_TRIPPED, ServoGroup
from midstride.devices.robots.servos.overheating import HeatCutoff
from midstride.runtime.durations import MILLISECOND, NEVER, Nanos

_TEND_EVERY_NS: Nanos = 250 * MILLISECOND
_NO_SPEED_CAP = 0
"""As after a power cycle. It replaces a cap that a killed process left, since what that one found is lost."""


class ServoStop:
    """`safe_state` is "hold" or "coast"."""

    def __init__(self, group: ServoGroup, safe_state: str) -> None:
        self._group = group
        self.safe_state = safe_state
        names = {servo_id: str(servo) for servo_id, servo in group.servos.items()}
        self.heat_cutoff = HeatCutoff(names, self._switch_off)
        self._next_tend_ns: Nanos = -NEVER
        self._confirmed = True
        """False after a halt that some servo did not confirm."""

    def halt(self, engaged: bool, inherited: bool, strains: Mapping[int, float]) -> None:
        """Raises DeviceFault, naming any servo that did not confirm the stop.

        `engaged`: this process was driving the servos. `inherited`: it has only just connected, so a worker that was
        killed may have left them pushing. `strains` has the part of each servo's lead that pushes on an obstacle.
        """
        group = self._group
        self._confirmed = False
        try:
            if self.safe_state == "coast":
                self._send_stop(group.family.torque, dict.fromkeys(group.servos, 0))
            elif engaged or group.mode == "velocity":  # a wheel may still turn, since any packet feeds its watchdog
                self._hold(strains)
            elif inherited:
                self._hold_powered()
            self._confirmed = True
        finally:
            for servo in group.servos.values():
                servo.goal = None
            with suppress(DeviceFault):
                self._restore_speed_caps(inherited)
            group.read_torques()

    def release(self) -> None:
        """Take the torque off every servo. Raises DeviceFault."""
        self._group.require_all(
            set(self._group.servos) - set(self._switch_off(list(self._group.servos))), "kept torque"
        )

    def note_speed_caps(self) -> None:
        """Read the caps that a halt is to put back. Raises DeviceFault."""
        group = self._group
        found = group.read_values(group.family.speed_cap, group.servos)
        group.require_all(found, "stopped answering")
        for servo_id, servo in group.servos.items():
            if found[servo_id] != servo.speed_cap:
                servo.found_speed_cap = found[servo_id]
            elif servo.found_speed_cap is None:
                servo.found_speed_cap = _NO_SPEED_CAP

    def tend(self, now: Nanos) -> str | None:
        """Watch the temperatures. Returns a notice for the user, or None."""
        if now < self._next_tend_ns:
            return None
        self._next_tend_ns = now + _TEND_EVERY_NS
        group = self._group
        with suppress(DeviceFault):  # unplugged: the last temperatures stand
            group.port.open()
            if group.mode == "velocity" and not self._confirmed:  # these reads feed the watchdog of a turning wheel
                self.halt(engaged=False, inherited=False, strains={})
        answering = group.read_torques()
        with suppress(DeviceFault):
            group.read_states(answering, 2, counted=False)
            if len(answering) == len(group.servos):
                self._restore_speed_caps(inherited=False)  # if the halt could not, for a pulled cable
        return self.heat_cutoff.update(now, self.too_hot())

    def too_hot(self) -> dict[int, float]:
        """The temperature of each servo that is above its limit, and whose torque may be on."""
        return {
            servo_id: servo.reading.temperature
            for servo_id, servo in self._group.servos.items()
            if servo.powered is not False and servo.reading.temperature > servo.joint.temperature
        }

    def power(self) -> str:
        """One sentence on where torque is on, with advice."""
        servos = self._group.servos
        on = [servo_id for servo_id, servo in servos.items() if servo.powered is True]
        off = [servo_id for servo_id, servo in servos.items() if servo.powered is False]
        unknown = [servo_id for servo_id, servo in servos.items() if servo.powered is None]
        parts = []
        for state, ids in ("on", on), ("off", off), ("unknown", unknown):
            if len(ids) == len(servos):
                parts.append(f"{state} at every servo")
            elif ids:
                parts.append(f"{state} at {self._group.names(ids)}")
        advice = ""
        if hot := self.too_hot():
            advice = f": one is at {max(hot.values()):g} °C, so support the arm and cut the power"
        elif unknown:
            advice = ": a servo that does not answer may still be powered"
        elif on:
            advice = ": support the arm before you cut the power"
        return f"Torque is {', and '.join(parts)}{advice}."

    def switch_off_warned(self) -> None:
        """Before closing: the user was told that these would lose torque, and nobody will watch them from now on."""
        self._switch_off([servo_id for servo_id in self.heat_cutoff.warned if servo_id in self.too_hot()])

    def _hold(self, strains: Mapping[int, float]) -> None:
        """A goal switches some servos' torque on, so one that may have lost power and fallen gets no old position."""
        group = self._group
        goals = {}
        stale = []
        for servo_id, servo in group.servos.items():
            if not servo.joint.range:
                goals[servo_id] = 0
            elif servo.goal and group.is_fresh(servo):
                goals[servo_id] = servo.goal_counts(servo.goal.holding(group.port.now(), strains.get(servo_id, 0.0)))
            else:
                stale.append(servo_id)
        self._send_stop(group.goal_register, goals, stale)

    def _hold_powered(self) -> None:
        """Each keeps the goal that carries its load. One further off than any load takes is pushing on something."""
        group = self._group
        powered = [servo_id for servo_id in group.read_torques() if group.servos[servo_id].powered]
        goals = {}
        for servo_id, counts in group.read_values(group.goal_register, group.read_states(powered, TRIES)).items():
            servo = group.servos[servo_id]
            goals[servo_id] = servo.goal_counts(servo.near(servo.joint.angle(counts), servo.model.heaviest_lead))
        self._send_stop(group.goal_register, goals)

    def _restore_speed_caps(self, inherited: bool) -> None:
        """A cap that stayed would slow the user's other programs until a power cycle."""
        group = self._group
        if inherited:
            for servo_id, cap in group.read_values(group.family.speed_cap, group.servos).items():
                servo = group.servos[servo_id]
                if cap == servo.speed_cap and servo.found_speed_cap is None:
                    servo.found_speed_cap = _NO_SPEED_CAP
        found = {servo_id: servo.found_speed_cap for servo_id, servo in group.servos.items()}
        caps = {servo_id: cap for servo_id, cap in found.items() if cap is not None}
        unconfirmed = group.write_checked(group.family.speed_cap, caps)
        for servo_id in caps.keys() - unconfirmed:
            group.servos[servo_id].found_speed_cap = None

    def _send_stop(self, register: Register, values: dict[int, int], stale: Sequence[int] = ()) -> None:
        """The `stale` servos reached their goals long ago, and need only answer."""
        group = self._group
        unconfirmed = group.write_checked(register, values)
        if group.family.watchdog:
            unconfirmed = self._release_watchdogs(group.family.watchdog, register, values, unconfirmed)
        answered = group.bus.read(group.family.torque, stale, len(stale) + 1)
        unconfirmed += [servo_id for servo_id in stale if servo_id not in answered]
        if unconfirmed:
            others = " The others have stopped." if len(unconfirmed) < len(group.servos) else ""
            raise DeviceFault(
                f"{group.names(unconfirmed)} did not confirm the stop.{others} Cut the power if anything still moves."
            )

    def _release_watchdogs(
        self, watchdog: Register, register: Register, written: Mapping[int, int], unconfirmed: list[int]
    ) -> list[int]:
        """Switch off the watchdog of each servo that confirmed the stop. Returns those that may still be moving.

        Left on, it would trip in the silence, and lock the goals against the user's other programs.
        """
        bus = self._group.bus
        # A tripped watchdog refuses the goal, but has stopped the servo.
        replies = bus.read(watchdog, unconfirmed, len(unconfirmed))
        tripped = [servo_id for servo_id, reply in replies.items() if reply.data[0] == WATCHDOG_TRIPPED]
        bus.write(watchdog, {servo_id: 0 for servo_id in written if servo_id not in unconfirmed})
        self._group.write_checked(register, {servo_id: written[servo_id] for servo_id in tripped}, clear_watchdog=True)
        return [servo_id for servo_id in unconfirmed if servo_id not in tripped]

    def _switch_off(self, ids: Sequence[int]) -> list[int]:
        """Returns the servos that did not confirm."""
        group = self._group
        try:
            unconfirmed = group.write_checked(group.family.torque, dict.fromkeys(ids, 0))
        except DeviceFault:
            unconfirmed = list(ids)
        for servo_id in ids:
            group.servos[servo_id].powered = None if servo_id in unconfirmed else False
        return unconfirmed
