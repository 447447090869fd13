"""A user's class gets the protocol's defaults, and its own optional members reach the world through every wrapper."""

import numpy as np
import pytest

from midstride.devices.sim.delay import Delayed, Lag
from midstride.devices.wrappers import UserDevice, innermost

from support.own_hardware import Motor, guard, variant


def test_what_a_class_lacks_has_its_default_and_what_it_has_is_bound_directly():
    motor = Motor()
    device = UserDevice(motor)
    assert (device.read, device.write) == (motor.read, motor.write)
    assert (device.delay_s, device.watchdog_s, device.needs_tending) == (0, None, False)
    assert (device.counts(), device.tend(0), device.episodes_completed(3), device.close()) == ({}, None, None, None)


@pytest.mark.parametrize(
    ("power", "said"),
    [("Off.", "Off."), (lambda self: "On.", "On."), (lambda self, watts: "Set.", "Whether"), (40, "Whether")],
)
def test_power_may_be_a_method_an_attribute_or_something_else(power, said):
    assert UserDevice(variant(power=power)()).power().startswith(said)


def test_optional_members_pass_through_a_guard_and_a_delay():
    calls = []
    motor = variant(
        hardware=False,
        delay_s=0.5,
        watchdog_s=0.1,
        counts=lambda self: {"slips": 2},
        tend=lambda self, now: f"tended at {now}",
        episodes_completed=lambda self, count: calls.append(count),
        close=lambda self: calls.append("closed"),
    )()
    device = Delayed(guard(motor, heat=(0, 5)), np.zeros(1), Lag(250_000_000), Lag(), Lag())
    motor.needs_tending = True
    motor.power = "Cooling."
    device.episodes_completed(7)
    device.close()
    assert calls == [7, "closed"]
    assert (device.delay_s, device.watchdog_s, device.needs_tending) == (0.75, 0.1, True)
    assert (device.counts(), device.tend(9), device.power()) == ({"slips": 2}, "tended at 9", "Cooling.")
    assert innermost(device) is motor


def test_a_delayed_sample_says_when_it_was_captured():
    device = Delayed(UserDevice(variant(hardware=False)()), np.zeros(1), Lag(30), Lag(), Lag())
    device.reset(100, np.random.default_rng(0))
    assert device.read(120) is None
    assert device.read(150).captured_ns == 120
