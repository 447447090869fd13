"""The real port code, on ptys that these tests make."""

import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import serial

from midstride.devices.device import DeviceFault
from midstride.devices.emulators.emulator import EmulatorFault
from midstride.devices.emulators.process import emulate
from midstride.devices.robots import port as ports
from midstride.devices.robots.port import SerialPort
from midstride.runtime.errors import BadInput

from support.emulated import KINDS, Paced, settings
from support.processes import WITH_TOYS, wait_for


@pytest.fixture(autouse=True)
def usb(monkeypatch):
    """The adapters that the system lists: by default, none."""
    listed = []
    monkeypatch.setattr(ports.list_ports, "comports", lambda: listed)
    return listed


@pytest.fixture
def pty():
    near, far = os.openpty()
    name = os.ttyname(far)
    os.close(far)
    yield name
    os.close(near)


def adapter(path, serial_number="A1", location="1-2"):
    return SimpleNamespace(device=path, vid=0x1A86, pid=0x55D3, serial_number=serial_number, location=location)


@pytest.mark.parametrize("kind", KINDS)
def test_replugged_under_another_name_it_is_found_by_identity(kind, usb):
    keys = {"reply_timeout": "50ms", "watchdog": "2s"} if kind != "feetech" else {"reply_timeout": "50ms"}
    with emulate(settings(kind).emulator_config()) as emulator:
        link = Path(emulator.port)
        first = str(link.resolve())
        usb.append(adapter(first))
        with Paced(settings(kind, port=first, **keys).build()) as paced:
            paced.arm().until(lambda sample: sample.observation[1] > 0.3, 0.5)
            emulator.inject(EmulatorFault("unplug", lasts_s=0.3))
            with pytest.raises(DeviceFault, match="usb:1a86:55d3:A1 was unplugged"):
                paced.until(lambda sample: False, 0.5)
            usb.clear()
            with pytest.raises(DeviceFault, match="could not be sent"):
                paced.robot.halt()
            with pytest.raises(DeviceFault, match="is not there"):
                paced.arm()
            wait_for(link.exists)
            assert str(link.resolve()) != first
            usb += [adapter("another robot", "B2"), adapter(str(link.resolve()))]
            paced.arm().until(lambda sample: sample.observation[1] < -0.3, -0.5)


HOST = """
import sys
from support.emulated import Paced, settings
paced = Paced(settings(sys.argv[1], port=sys.argv[2], reply_timeout="50ms").build()).arm()
paced.until(lambda sample: sample.observation[1] > 0.3, 0.5)
paced.robot.write(0, paced.robot.action_space.high / 2)
print(paced.robot.watchdog_s, flush=True)
paced.until(lambda sample: False, 0.5)
"""


@pytest.mark.parametrize("kind", ["arduino", "dynamixel"])
def test_the_device_outlives_a_killed_host_and_stops(kind, tmp_path):
    record = tmp_path / "record.jsonl"
    with emulate(settings(kind).emulator_config(), record) as emulator:
        command = [sys.executable, "-c", HOST, kind, emulator.port]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=WITH_TOYS) as host:
            watchdog_s = float(host.stdout.readline())
            host.send_signal(signal.SIGKILL)

        def stop_after_the_last_command():
            entries = [json.loads(line) for line in record.read_text().split("\n")[:-1]]
            return entries[-1][1] == "watchdog" and entries

        entries = wait_for(stop_after_the_last_command)
    last_command = max(entry[0] for entry in entries if entry[1] == "command")
    assert (entries[-1][0] - last_command) / 1e9 >= watchdog_s


def test_the_emulator_ends_with_a_killed_driver():
    code = (
        "import os; from midstride.devices.emulators.process import EmulatorConfig, emulate\n"
        "with emulate(EmulatorConfig('feetech', 1000000)) as it: print(it.port, flush=True); os.kill(os.getpid(), 9)"
    )
    folder = Path(subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True).stdout.strip()).parent
    assert folder.name.startswith("midstride-")
    wait_for(lambda: not folder.exists())


def test_a_wrong_baud_rate_on_a_real_port():
    with (
        settings("feetech", emulator={"baud": 115200}).staged() as staged,
        pytest.raises(BadInput, match="baud = 115200"),
    ):
        staged.build()


def test_a_missing_port_lists_those_that_exist(usb):
    with pytest.raises(BadInput, match=r'no USB serial adapter.*port = "emulator"'):
        settings("arduino", port="auto").build()
    usb += [adapter("one"), adapter("two", None)]
    with pytest.raises(BadInput, match=r'nothing is not there.*"usb:1a86:55d3:A1" at one; "usb:1a86:55d3@1-2" at two'):
        settings("arduino", port="/nowhere/nothing").build()
    with pytest.raises(BadInput, match="fits several"):
        settings("arduino", port="auto").build()


def test_twin_adapters_are_never_taken_for_each_other(usb, pty):
    usb += [adapter(pty), adapter("its twin")]
    assert ports.identify(pty) == pty


def test_a_busy_port_names_its_holder(pty):
    fd = os.open(pty, os.O_RDWR | os.O_NOCTTY)
    with subprocess.Popen(["sleep", "60"], stdin=fd) as holder:
        os.close(fd)
        try:
            with pytest.raises(BadInput, match=rf"in use by sleep \(pid {holder.pid}\)"):
                settings("arduino", port=pty).build()
        finally:
            holder.kill()
    with serial.Serial(pty, exclusive=True), pytest.raises(BadInput, match="in use by another program"):
        settings("arduino", port=pty).build()


def test_a_forbidden_port_gives_the_command_that_allows_it(pty, monkeypatch):
    def refuse(*arguments, **keywords):  # permissions do not bind root, who may be running this
        raise serial.SerialException(errno.EACCES, "could not open port")

    monkeypatch.setattr(serial, "Serial", refuse)
    with pytest.raises(BadInput, match=r"no permission.*`sudo (usermod|chmod)"):
        settings("feetech", port=pty).build()


def test_a_file_is_not_a_port(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(BadInput, match="as a serial port"):
        settings("feetech", port=str(tmp_path / "notes")).build()
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_port_that_takes_no_more_data_is_a_fault_and_not_a_hang(pty):
    port = SerialPort(pty, 115200, 0)
    port.open()
    with pytest.raises(DeviceFault, match="takes no more data"):
        for _ in range(10_000):
            port.write(bytes(1000))
    assert not port.is_open
