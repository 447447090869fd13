"""Checks of a serial robot: its port, its readings, the rate that the line can hold, and what stops it."""

from contextlib import closing
from itertools import groupby
from math import isfinite

from midstride.commands.doctor.checkup import AGENT_LATE, HALTED, HOST_LOST, PROCESSES_KILLED, Checkup
from midstride.commands.doctor.timing import paced, percentiles_us
from midstride.config.worlds.robots import RobotSettings
from midstride.devices.conformance import Check
from midstride.devices.device import DeviceFault
from midstride.devices.robots.interface import RobotInterface
from midstride.devices.robots.port import SerialPort, latency_timer
from midstride.devices.robots.serial_robot import wait_for_reading
from midstride.devices.robots.servos.interface import ServoInterface
from midstride.runtime.durations import SECOND, Nanos, format_seconds, nanos
from midstride.runtime.errors import BadInput

_RATES_HZ = (2000, 1000, 800, 500, 400, 250, 200, 125, 100, 80, 50, 40, 25, 20, 10, 5, 2)
_TRIAL_S = 1.0
_TRIAL_TICKS = 20


def check_robot(checkup: Checkup, world: RobotSettings) -> None:
    try:
        with world.staged() as staged, closing(staged.connect()) as robot:
            interface = robot.interface
            assert isinstance(interface.port, SerialPort)
            _check_port(checkup, interface.port, world.emulated)
            _check_readings(checkup, interface)
            for notice in robot.notices:
                checkup.warn("robot", notice.rstrip("."))
            checkup.warn_of_unchecked_limits(interface.unchecked_limits)
            _check_stall_limits(checkup, interface)
            _check_line(checkup, interface, robot.period_s)
            _add_stop_guarantees(checkup, interface)
    except (BadInput, DeviceFault) as error:
        found, _, fix = str(error).partition(". ")
        checkup.add("robot", found, fix or "Correct that, and try again.")


def _check_port(checkup: Checkup, port: SerialPort, emulated: bool) -> None:
    where = "an emulator, not hardware" if emulated else port.path
    checkup.add("port", f"{where}, at {port.baud} baud; permitted, and in use by nothing else")
    if port.name.startswith("usb:"):
        checkup.add("identity", f'port = "{port.name}" finds it under any name')
    timer = latency_timer(port.path)
    timer_ms = int(timer.read_text()) if timer.exists() else None
    checkup.figures["usb_latency_timer_ms"] = timer_ms
    if timer_ms is None:
        checkup.add("USB latency timer", "this port has none")
    else:
        fix = f"It delays every reply. After each replug, run `echo 1 | sudo tee {timer}`." if timer_ms > 1 else ""
        checkup.add("USB latency timer", f"{timer_ms} ms", fix)


def _check_readings(checkup: Checkup, interface: RobotInterface) -> None:
    """A line for each joint, or one for a board."""
    readings = list(zip(interface.inputs, wait_for_reading(interface), strict=True))
    checkup.figures["readings"] = {channel.name: value if isfinite(value) else None for channel, value in readings}
    for joint, of_joint in groupby(readings, lambda reading: reading[0].joint):
        shown = []
        fix = ""
        for channel, value in of_joint:
            shown.append(f"{channel.quantity} {value:.3g} {channel.unit}".rstrip())
            if not channel.low <= value <= channel.high:
                fix = (
                    f"{channel.name} must be from {channel.low:.3g} to {channel.high:.3g} to arm. Bring it there (move "
                    "a joint by hand, with the power off), or change the limit."
                )
        checkup.add(joint or "readings", ", ".join(shown), fix)


def _check_stall_limits(checkup: Checkup, interface: RobotInterface) -> None:
    units = {channel.unit for channel in interface.inputs}
    by_position = isinstance(interface, ServoInterface) and interface.finds_blocks
    if not by_position and "A" in units and units & {"rad/s", "m/s"} and not interface.stall_limits:
        found = "a jammed motor that stays under the limit on current goes on pushing. Add stall_current to the limits"
        checkup.warn("jams", found)


class _RateTrials:
    """Reads a robot at a given rate, and keeps the duration of every read."""

    def __init__(self, interface: RobotInterface) -> None:
        self._interface = interface
        self.durations_ns: list[Nanos] = []

    def holds(self, period_ns: Nanos) -> bool:
        """Whether 99% of reads leave time for a command within their period."""
        ticks = max(nanos(_TRIAL_S) // period_ns, _TRIAL_TICKS)
        overruns_allowed = max(ticks // 100, 1)
        command_ns = self._interface.command_time()
        overruns = 0
        for count, call in enumerate(paced(self._interface.read, period_ns, ticks), 1):
            self.durations_ns.append(call.duration_ns)
            if call.late_ns + call.duration_ns + command_ns > period_ns:
                overruns += 1
            if overruns > overruns_allowed and count >= _TRIAL_TICKS:
                break
        return overruns <= overruns_allowed

    def highest_rate_hz(self, above_hz: float, step_ns: float) -> float:
        """The highest usual rate that holds, or else `above_hz`. `step_ns` is the time of a read and a command."""
        for rate_hz in _RATES_HZ:
            if rate_hz > above_hz and step_ns < SECOND / rate_hz and self.holds(SECOND // rate_hz):
                return rate_hz
        return above_hz


def _check_line(checkup: Checkup, interface: RobotInterface, period_s: float) -> None:
    errors_before = interface.errors.copy()
    command_ns = interface.command_time()
    wanted_hz = 1 / period_s
    trials = _RateTrials(interface)

    proven_hz = wanted_hz if trials.holds(nanos(period_s)) else 0.0
    round_trip_us = percentiles_us(trials.durations_ns)
    checkup.figures["round_trip_us"] = round_trip_us
    p50_ms, p99_ms = round_trip_us["p50"] / 1e3, round_trip_us["p99"] / 1e3
    checkup.add("round trip", f"p50 {p50_ms:.2f} ms, p99 {p99_ms:.2f} ms; a command adds {command_ns / 1e6:.2f} ms")

    rate_hz = trials.highest_rate_hz(proven_hz, p50_ms * 1e6 + command_ns)
    checkup.figures["highest_rate_hz"] = rate_hz
    fix = ""
    if rate_hz < wanted_hz:
        longer = f'period = "{format_seconds(1 / rate_hz)}"' if rate_hz else "a longer period"
        fix = f"Use {longer}, or a higher baud rate on the robot and in `baud`."
    checkup.add("highest rate", f"{rate_hz:.4g} Hz holds; this file asks for {wanted_hz:.4g} Hz", fix)

    _check_bad_replies(checkup, dict(interface.errors - errors_before), len(trials.durations_ns))


def _check_bad_replies(checkup: Checkup, errors: dict[str, int], reads: int) -> None:
    checkup.figures["errors"] = errors
    listing = ", ".join(f"{name}: {count}" for name, count in errors.items()) or "none"
    fix = ""
    if sum(errors.values()) > 0.02 * reads + 2:
        fix = "Check the cables, the common ground and the power supply. On a busy machine, raise `reply_timeout`."
    checkup.add("bad replies", f"{listing}, in {reads} readings", fix)


def _add_stop_guarantees(checkup: Checkup, interface: RobotInterface) -> None:
    guarantees = interface.guarantees()
    checkup.figures["watchdog_s"] = interface.watchdog_s
    stops = [
        Check(AGENT_LATE, guarantees.agent_late),
        Check(HALTED, guarantees.halted),
        Check(PROCESSES_KILLED, guarantees.processes_killed),
        Check(HOST_LOST, guarantees.host_lost, warning=not interface.watchdog_s),
    ]
    checkup.add_stop_guarantees(stops)
