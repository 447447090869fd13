"""`midstride doctor`: will this world run well on this machine? It moves nothing."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from midstride.commands import doctor_pipeline as pipeline_advice
from midstride.commands.doctor_halt import try_after_kill
from midstride.config.load import Target, draft
from midstride.config.settings import WorldSettings
from midstride.config.worlds.robots import RobotSettings
from midstride.devices.conformance import Check, conformance
from midstride.devices.device import Device, DeviceFault, close_device
from midstride.devices.guard import Guarded, guarded
from midstride.devices.reach import UNBOUNDED, Range
from midstride.devices.robots.drive import AGENT_GONE, ALONE, HALTED, KILLED
from midstride.devices.robots.port import SerialPort, latency_timer
from midstride.devices.robots.robot import Robot
from midstride.devices.wrappers import UserDevice
from midstride.running.prepare import Setup, blaming, check_world, set_up
from midstride.running.stage_groups import check_speed, time_layers
from midstride.runtime.durations import MILLISECOND, SECOND, Nanos, format_seconds, nanos, parse_seconds
from midstride.runtime.errors import BadInput

_RATES_HZ = (2000, 1000, 800, 500, 400, 250, 200, 125, 100, 80, 50, 40, 25, 20, 10, 5, 2)
_TRIAL_S, _TRIAL_TICKS = 1.0, 20


@dataclass
class Checkup:
    checks: list[Check] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not any(check.fix for check in self.checks)

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.ok, **self.figures, "checks": [asdict(check) for check in self.checks]}

    def __str__(self) -> str:
        width, lines = max(len(check.name) for check in self.checks), []
        for check in self.checks:
            verdict = "PROBLEM" if check.fix else "warning" if check.warning else "ok"
            lines.append(f"{verdict:8}{check.name:{width}}  {check.found}")
            lines += [f"{'':{width + 10}}{check.fix}"] if check.fix else []
        return "\n".join(lines)

    def add(self, name: str, found: str, fix: str = "") -> None:
        self.checks.append(Check(name, found, fix))

    def warn(self, name: str, found: str) -> None:
        self.checks.append(Check(name, found, warning=True))


def doctor(target: Target, *, set: Mapping[str, Any] | None = None, arm: bool = False) -> Checkup:
    """Only with `arm` is a user's own hardware reset and sent its safe action, to check its calls."""
    drafted, checkup = draft(target, set), Checkup()
    world = check_world(drafted)
    period_s = _robot(checkup, world) if isinstance(world, RobotSettings) else _device(checkup, world, arm)
    usable = checkup.ok
    lateness = [late for late, _ in _paced(lambda: None, MILLISECOND, 300)]
    p50, p99 = checkup.figures.setdefault("timer_jitter_us", _percentiles(lateness)).values()
    fix = "Close busy programs, choose the performance CPU governor, or lengthen the period."
    checkup.add("timer jitter", f"p50 {p50:.0f} µs, p99 {p99:.0f} µs", fix * bool(period_s and p99 > period_s * 5e5))
    if usable:
        with set_up(drafted) as setup:
            checkup.add("agent", f"{setup.experiment.agent.kind} fits, with a state of {setup.problem.state_size}")
            _pipeline(checkup, setup)
    return checkup


def check_device(
    make: Callable[[], Device],
    *,
    period: str | None = None,
    limits: Mapping[str, Range] | None = None,
    arm: bool = False,
) -> Checkup:
    """Check that a class, or a function that makes a device, keeps the protocol. Raises BadInput if it does not.

    Hardware's calls are checked only with `arm` and `limits`. It is then reset, and sent only its safe action.
    """
    period_s = parse_seconds(period) if period else None

    def make_guarded() -> Device:
        return guarded(UserDevice(make()), limits or {}, None, period_s, None)

    checkup = Checkup(conformance(make_guarded if arm or limits else make, period_s, arm=arm))
    if not checkup.ok:
        raise BadInput(f"The device does not keep the protocol.\n{checkup}")
    return checkup


def _percentiles(durations: list[Nanos]) -> dict[str, float]:
    return {f"p{rank}": round(float(np.percentile(durations, rank)) / 1e3, 1) for rank in (50, 99)}


def _paced(call: Callable[[], object], period: Nanos, ticks: int) -> Iterator[tuple[Nanos, Nanos]]:
    """For each tick: how late the call began, and how long it took."""
    due = time.monotonic_ns()
    for _ in range(ticks):
        now = time.monotonic_ns()
        due += period * max((now - due) // period + 1, 1)
        time.sleep((due - now) / SECOND)
        began = time.monotonic_ns()
        call()
        yield began - due, time.monotonic_ns() - began


def _device(checkup: Checkup, world: WorldSettings, arm: bool) -> float | None:
    with world.staged() as staged:
        with blaming("Making the device"):
            device = staged.build()
        hardware, watchdog_s = device.hardware, getattr(device, "watchdog_s", None)
        period_s = world.period or getattr(device, "period_s", None)
        close_device(device)
        checkup.checks += conformance(staged.build, period_s, world.safe_action, arm)
        if isinstance(device, Guarded):
            _unchecked_limits(checkup, [name for name, reach in device.reaches.items() if reach == UNBOUNDED])
        if hardware:
            stops = [Check(AGENT_GONE, "the safe action is written"), Check(HALTED, "halt() is called")]
            if watchdog_s:
                declared = f"the device declares that it stops itself after {format_seconds(watchdog_s)}"
                stops += [Check(KILLED, declared), Check(ALONE, declared)]
            else:
                alone = "NO WATCHDOG: the last action stays in force, and no software on this host can stop it"
                stops += [_after_kill(staged, arm), Check(ALONE, alone, warning=True)]
            _stops(checkup, stops)
    return period_s


def _after_kill(world: WorldSettings, arm: bool) -> Check:
    if trouble := try_after_kill(world, halt=arm):
        fix = (
            "The janitor process makes the device anew, and calls only halt() and close(). Make that work, or give "
            "the hardware a watchdog and set `watchdog_s`."
        )
        return Check(KILLED, f"the last action stays in force, since {trouble}", fix)
    found = "the last action stands for a few seconds, until the janitor process makes the device anew and calls halt()"
    if arm:
        return Check(KILLED, f"{found}; both worked in a trial")
    return Check(KILLED, f"{found}; making it worked in a trial, but only --arm tries halt()", warning=True)


def _unchecked_limits(checkup: Checkup, names: list[str]) -> None:
    if names:
        checkup.warn("limits", f"the device declares no range for {', '.join(names)}, so check each limit's unit")


def _pipeline(checkup: Checkup, setup: Setup) -> None:
    if found := pipeline_advice.measure(setup):
        checkup.figures["pipeline"] = found
        layers = ", ".join(f"{layer_us:.4g}" for layer_us in found["layers_us"])
        checkup.add("network", f"its layers take {layers} µs, and a message {found['link_us']:.4g} µs")
        checkup.add("pipeline", found["text"])
    if setup.pipeline:
        try:
            check_speed(setup.pipeline, setup.experiment, time_layers(setup.pipeline))
        except BadInput as error:
            checkup.add("layer time", *str(error).split(". ", 1))


def _stops(checkup: Checkup, stops: list[Check]) -> None:
    checkup.figures["stop_guarantees"] = {stop.name: stop.found for stop in stops}
    checkup.checks += stops


def _robot(checkup: Checkup, world: RobotSettings) -> float:
    try:
        with world.staged() as staged, closing(staged.connect()) as robot:
            _port(checkup, robot, emulated=world.emulated)
            _readings(checkup, robot)
            _unchecked_limits(checkup, robot.drive.unchecked_limits)
            _jams(checkup, robot)
            _speed(checkup, robot)
            checkup.figures["watchdog_s"] = robot.watchdog_s
            stops = [
                Check(event, outcome, warning=event == ALONE and not robot.watchdog_s)
                for event, outcome in robot.drive.guarantees().items()
            ]
            _stops(checkup, stops)
    except (BadInput, DeviceFault) as error:
        found, _, fix = str(error).partition(". ")
        checkup.add("robot", found, fix or "Correct that, and try again.")
    return world.period_s


def _port(checkup: Checkup, robot: Robot, emulated: bool) -> None:
    port = robot.drive.port
    assert isinstance(port, SerialPort)
    where = "an emulator, not hardware" if emulated else port.path
    checkup.add("port", f"{where}, at {port.baud} baud; permitted, and in use by nothing else")
    if port.name.startswith("usb:"):
        checkup.add("identity", f'port = "{port.name}" finds it under any name')
    timer = latency_timer(port.path)
    timer_ms = checkup.figures["usb_latency_timer_ms"] = int(timer.read_text()) if timer.exists() else None
    if timer_ms is None:
        checkup.add("USB latency timer", "this port has none")
    else:
        fix = f"It delays every reply. After each replug, run `echo 1 | sudo tee {timer}`."
        checkup.add("USB latency timer", f"{timer_ms} ms", fix * (timer_ms > 1))


def _readings(checkup: Checkup, robot: Robot) -> None:
    while (values := robot.drive.read()) is None:
        pass
    pairs = list(zip(robot.drive.inputs, values, strict=True))
    checkup.figures["readings"] = {channel.name: value if np.isfinite(value) else None for channel, value in pairs}
    for joint, group in groupby(pairs, lambda pair: pair[0].name.rpartition(".")[0]):
        shown, fix = [], ""
        for channel, value in group:
            shown.append(f"{channel.name.rpartition('.')[2]} {value:.3g} {channel.unit}".rstrip())
            if not channel.low <= value <= channel.high:
                fix = (
                    f"{channel.name} must be from {channel.low:.3g} to {channel.high:.3g} to arm. Bring it there (move "
                    "a joint by hand, with the power off), or change the limit."
                )
        checkup.add(joint or "readings", ", ".join(shown), fix)


def _jams(checkup: Checkup, robot: Robot) -> None:
    units = {channel.unit for channel in robot.drive.inputs}
    if "A" in units and units & {"rad/s", "m/s"} and not robot.drive.stall_limits:
        found = "a jammed motor that stays under the limit on current goes on pushing. Add stall_current to the limits"
        checkup.warn("jams", found)


def _speed(checkup: Checkup, robot: Robot) -> None:
    drive, period = robot.drive, nanos(robot.period_s)
    command, errors_before, reads = drive.command_time(), drive.errors.copy(), 0

    def trial(period: Nanos) -> tuple[bool, list[Nanos]]:
        """Whether 99% of reads leave time for a command within their period, and their durations."""
        nonlocal reads
        ticks, late, durations = max(nanos(_TRIAL_S) // period, _TRIAL_TICKS), 0, []
        for lateness, duration in _paced(drive.read, period, ticks):
            durations.append(duration)
            late += lateness + duration + command > period
            if late > max(ticks // 100, 1) and len(durations) >= _TRIAL_TICKS:
                break
        reads += len(durations)
        return late <= max(ticks // 100, 1), durations

    holds, durations = trial(period)
    p50, p99 = checkup.figures.setdefault("round_trip_us", _percentiles(durations)).values()
    checkup.add("round trip", f"p50 {p50 / 1e3:.2f} ms, p99 {p99 / 1e3:.2f} ms; a command adds {command / 1e6:.2f} ms")
    own_hz = 1 / robot.period_s
    possible = [hz for hz in _RATES_HZ if p50 * 1e3 + command < SECOND / hz and (hz > own_hz or not holds)]
    rate_hz = next((hz for hz in possible if trial(SECOND // hz)[0]), own_hz * holds)
    checkup.figures["highest_rate_hz"] = rate_hz
    longer = f'period = "{format_seconds(1 / rate_hz)}"' if rate_hz else "a longer period"
    fix = f"Use {longer}, or a higher baud rate on the robot and in `baud`."
    checkup.add("highest rate", f"{rate_hz:.4g} Hz holds; this file asks for {own_hz:.4g} Hz", fix * (rate_hz < own_hz))
    errors = checkup.figures["errors"] = dict(drive.errors - errors_before)
    listing = ", ".join(f"{name}: {count}" for name, count in errors.items()) or "none"
    fix = "Check the cables, the common ground and the power supply. On a busy machine, raise `reply_timeout`."
    checkup.add("bad replies", f"{listing}, in {reads} readings", fix * (sum(errors.values()) > 0.02 * reads + 2))
