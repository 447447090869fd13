"""The `servos` extra and LeRobot's Feetech SDK share an environment, whichever is installed first."""

import pytest

from support.installing import call, install, uv_python

pytestmark = pytest.mark.slow

# The calls that LeRobot's FeetechMotorsBus makes. The maker's package of the same name has no PacketHandler.
BOTH = """
import scservo_sdk
from midstride.devices.robots.servos.family import load_family

scservo_sdk.GroupSyncRead(scservo_sdk.PortHandler("none"), scservo_sdk.PacketHandler(0), 0, 0)
print(load_family("feetech").name, load_family("dynamixel").name)
"""


@pytest.mark.parametrize("order", [1, -1], ids=["midstride first", "LeRobot first"])
def test_both_work(wheel, tmp_path, order):
    python = uv_python("3.12", tmp_path / "env")
    for requirement in [f"{wheel}[servos]", "feetech-servo-sdk"][::order]:
        install(python, requirement)
    assert call(python, "-c", BOTH).split() == ["Feetech", "Dynamixel"]
