"""Checks of a simulator or a user's own device: the protocol, and what stops it."""

from collections.abc import Callable, Mapping

from midstride.commands.doctor.checkup import AGENT_LATE, HALTED, HOST_LOST, PROCESSES_KILLED, Checkup
from midstride.commands.doctor.kill_trial import try_after_kill
from midstride.config.settings import WorldSettings
from midstride.config.worlds.guarded import GuardedSettings
from midstride.config.worlds.gym import GymSettings
from midstride.devices.conformance import Check, adapt, conformance
from midstride.devices.device import Device, MinimalDevice
from midstride.devices.guard.from_spaces import guarded, unchecked_limits
from midstride.devices.guard.reach import Range
from midstride.devices.guard.wrapper import Guarded
from midstride.running.first_copy import FirstCopy
from midstride.running.setup import blaming
from midstride.runtime.durations import format_seconds, parse_seconds
from midstride.runtime.errors import BadInput


def check_device(
    make: Callable[[], MinimalDevice],
    *,
    period: str | None = None,
    limits: Mapping[str, Range] | None = None,
    arm: bool = False,
) -> Checkup:
    """Check that a class, or a function that makes a device, keeps the protocol. Raises BadInput if it does not.

    Hardware's calls are checked only with `arm` and `limits`. It is then reset, and sent only its safe action.
    """
    period_s = parse_seconds(period) if period else None

    def make_device() -> Device:
        device = adapt(make())
        if arm or limits:
            return guarded(device, limits or {}, safe_action=None, period_s=period_s, ramp_s=None)
        return device

    checkup = Checkup(conformance(make_device, period_s, arm=arm))
    if not checkup.ok:
        raise BadInput(f"The device does not keep the protocol.\n{checkup}")
    return checkup


def check_own_or_simulated(checkup: Checkup, world: WorldSettings, arm: bool) -> float | None:
    """Returns the world's period, if it has one."""
    with world.staged() as staged:
        with blaming("Making the device"):
            first_copy = FirstCopy(staged)
            first_copy.release()
        device = first_copy.device
        period_s = world.period or device.period_s
        only_declarations = isinstance(world, GymSettings) and world.hardware and not arm
        make = (lambda: device) if only_declarations else staged.build
        checkup.checks += conformance(make, period_s, world.safe_action, arm)
        checkup.checks += [Check("observation", notice, warning=True) for notice in device.notices]
        if isinstance(device, Guarded) and isinstance(world, GuardedSettings):
            checkup.warn_of_unchecked_limits(unchecked_limits(device, world.limits))
        if device.hardware:
            checkup.add_stop_guarantees(_stop_guarantees(staged, device.watchdog_s, arm))
    return period_s


def _stop_guarantees(world: WorldSettings, watchdog_s: float | None, arm: bool) -> list[Check]:
    stops = [Check(AGENT_LATE, "the safe action is written"), Check(HALTED, "halt() is called")]
    if watchdog_s:
        declared = f"the device declares that it stops itself after {format_seconds(watchdog_s)}"
        return [*stops, Check(PROCESSES_KILLED, declared), Check(HOST_LOST, declared)]
    unstoppable = "NO WATCHDOG: the last action stays in force, and no software on this host can stop it"
    return [*stops, _check_janitor_halt(world, arm), Check(HOST_LOST, unstoppable, warning=True)]


def _check_janitor_halt(world: WorldSettings, arm: bool) -> Check:
    trouble = try_after_kill(world, halt=arm)
    if trouble:
        fix = (
            "The janitor process makes the device anew, and calls only halt() and close(). Make that work, or give "
            "the hardware a watchdog and set `watchdog_s`."
        )
        return Check(PROCESSES_KILLED, f"the last action stays in force, since {trouble}", fix)
    found = "the last action stands for a few seconds, until the janitor process makes the device anew and calls halt()"
    if arm:
        return Check(PROCESSES_KILLED, f"{found}; both worked in a trial")
    return Check(PROCESSES_KILLED, f"{found}; making it worked in a trial, but only --arm tries halt()", warning=True)
