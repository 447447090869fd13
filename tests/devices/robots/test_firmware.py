"""The real sketch, compiled and run on simavr, under the real interface. Times are the simulated board's."""

import shutil
import signal
import struct
import subprocess
from importlib.resources import files
from pathlib import Path
from random import Random

import pytest

from midstride.devices.device import DeviceFault
from midstride.devices.robots import arduino_protocol as protocol
from midstride.devices.robots.arduino import ArduinoInterface
from midstride.runtime.errors import BadInput

from support.emulated import Paced, Rig, settings

ARDUINO = Path("/usr/share/arduino/hardware/arduino/avr")
SIMAVR = Path("/usr/include/simavr")
pytestmark = pytest.mark.skipif(
    not (shutil.which("avr-g++") and shutil.which("cc") and ARDUINO.is_dir() and SIMAVR.is_dir()),
    reason="needs the AVR toolchain: apt-get install arduino-core-avr gcc-avr avr-libc libsimavr-dev libelf-dev gcc",
)


def compile_sketch(folder, mcu, variant):
    core = ARDUINO / "cores/arduino"
    library = Path(str(files("midstride.devices"))) / "firmware/Midstride"
    flags = f"-mmcu={mcu} -DF_CPU=16000000L -DDECIMAL_DIG=__DECIMAL_DIG__ -Os -ffunction-sections -fdata-sections"
    avr = ["avr-gcc", *flags.split(), "-I", core, "-I", ARDUINO / "variants" / variant]
    c_sources = [core / f"{name}.c" for name in ("wiring", "wiring_analog", "wiring_digital", "WInterrupts", "hooks")]
    cpp_sources = [core / f"{name}.cpp" for name in ("main", "HardwareSerial", "HardwareSerial0", "Print", "abi")]
    cpp, sketch = ["-std=gnu++11", "-fno-exceptions", "-fno-threadsafe-statics"], library / "examples/MotorEncoder"
    for command in (
        [*avr, "-c", *c_sources],
        [*avr, *cpp, "-c", *cpp_sources],
        [*avr, *cpp, "-Wall", "-Wextra", "-Werror", "-I", library / "src", "-xc++", "-c", sketch / "MotorEncoder.ino"],
    ):
        subprocess.run(command, cwd=folder, check=True)
    subprocess.run([*avr, "-Wl,--gc-sections", *folder.glob("*.o"), "-lm", "-o", "sketch.elf"], cwd=folder, check=True)
    return folder / "sketch.elf"


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    program = tmp_path_factory.mktemp("simavr") / "board"
    source = Path(__file__).with_name("board.c")
    subprocess.run(["cc", "-O2", "-I", SIMAVR, source, "-o", program, "-lsimavr", "-lm"], check=True)
    return program


@pytest.fixture(scope="module")
def uno_sketch(tmp_path_factory):
    return compile_sketch(tmp_path_factory.mktemp("uno"), "atmega328p", "standard")


@pytest.fixture(scope="module")
def mega_sketch(tmp_path_factory):
    return compile_sketch(tmp_path_factory.mktemp("mega"), "atmega2560", "mega")


class Board:
    def __init__(self, process):
        self.process, self.port = process, process.stdout.readline().strip()

    def connect(self, **keys):
        return Paced(settings("arduino", port=self.port, reply_timeout="100ms", **keys).build())

    def pins(self):
        """What the motor's pins do, as (ms, ms since the last frame arrived, state, duty)."""
        heard = 0.0
        for line in self.process.stdout:
            at, what, duty = line.split()
            if what == "delimiter":
                heard = float(at)
            else:
                yield float(at), float(at) - heard, what, float(duty)


@pytest.fixture
def uno(simulator, uno_sketch):
    with subprocess.Popen([simulator, uno_sketch], stdout=subprocess.PIPE, text=True) as process:
        yield Board(process)
        process.kill()


@pytest.fixture
def mega(simulator, mega_sketch):
    bootloader = ARDUINO / "bootloaders/stk500v2/stk500boot_v2_mega2560.hex"
    with subprocess.Popen([simulator, mega_sketch, bootloader], stdout=subprocess.PIPE, text=True) as process:
        yield Board(process)
        process.kill()


def test_a_mega_connects_through_its_bootloader_also_after_a_reboot_in_mid_run(mega):
    with mega.connect(watchdog="2s", boot_time="30s") as paced:
        paced.arm()
        mega.process.send_signal(signal.SIGUSR1)
        with pytest.raises(DeviceFault, match="stopped answering"):  # our own reads hold it in the bootloader
            paced.until(lambda sample: False, 0.0)
        with pytest.raises(DeviceFault, match="did not confirm"):
            paced.robot.halt()
        paced.arm()
        assert paced.robot.power().startswith("Torque is on")


@pytest.mark.slow
def test_hellos_alone_would_hold_a_mega_in_its_bootloader(mega, monkeypatch):
    monkeypatch.setattr(ArduinoInterface, "_leave_bootloader", lambda self: None)
    with pytest.raises(BadInput, match="No board answered"):
        mega.connect()


def test_it_describes_itself_as_the_emulator_does_and_drives_its_motor(uno):
    with uno.connect(watchdog="2s") as paced:
        emulated = Rig("arduino").build().robot.interface
        assert paced.robot.interface._description == emulated._description
        sample = paced.arm().until(lambda sample: sample.observation[0] > 6, 0.5)
        assert sample.observation[1] == pytest.approx(0.5 * 30 / 1.1, rel=0.06)  # the steady state of board.c's motor
        paced.until(lambda sample: sample.observation[1] < -10, -0.5)
        paced.robot.halt()
    uno.process.kill()
    *_, last = pins = list(uno.pins())
    assert max(duty for *_, duty in pins) == pytest.approx(0.5, abs=0.005)
    assert last[1] < 2 and last[2] == "brake"


@pytest.mark.parametrize("state", ["brake", "coast"])
def test_it_halts_within_its_lease_and_ignores_late_commands(uno, state):
    paced = uno.connect(safe_state=state, ramp="0s").arm()
    interface = paced.robot.interface
    paced.until(lambda sample: sample.observation[1] > 5, 0.5)
    # Armed afresh in the same write, in case a busy machine let the lease run out just now.
    arm = protocol.encode(protocol.ARM, 0, protocol.ARM_BODY.pack(interface._boot_id, 100, protocol.STOPS.index(state)))
    interface.port.write(arm + protocol.encode(protocol.COMMAND, 0, struct.pack("<f", 0.75)))
    pins = uno.pins()
    next(pin for pin in pins if pin[3] > 0.7)
    _, silence_ms, *_ = next(pin for pin in pins if pin[2] == state)
    print(f"halted {silence_ms:.1f} ms after the last command")
    assert 100 <= silence_ms <= 120
    interface.command([0.75])
    interface.port.latency = 10**10
    assert not interface._state(protocol.READ).armed
    interface.port.close()
    uno.process.kill()
    assert not any(pin[3] for pin in pins)


def test_a_reboot_is_noticed_and_leaves_the_motor_off(uno):
    with uno.connect(watchdog="2s") as paced:
        paced.arm().until(lambda sample: sample.observation[1] > 5, 0.5)
        uno.process.send_signal(signal.SIGUSR1)
        with pytest.raises(DeviceFault, match="rebooted"):
            paced.until(lambda sample: False, 0.5)
        paced.robot.interface.port.latency = 10**10
        assert not paced.robot.interface._state(protocol.READ).armed
        paced.robot.halt()
        paced.arm().until(lambda sample: sample.observation[1] < -5, -0.5)


def test_its_parser_drops_damage_and_stays_in_step(uno):
    rng, command = Random(0), protocol.encode(protocol.COMMAND, 1, struct.pack("<f", 1.0))
    inside = range(2, len(command) - 1)
    damaged = [command[:at] + command[at + 1 :] for at in inside]
    damaged += [command[:at] + rng.randbytes(1) + command[at:] for at in inside]
    damaged += [rng.randbytes(rng.randrange(100)) for _ in range(40)] + [b"\xff" * 300]
    damaged += [
        protocol.encode(protocol.COMMAND, 1, struct.pack("<f", value)) for value in (float("nan"), float("inf"))
    ]
    damaged += [protocol.encode(kind, 1, rng.randbytes(size)) for kind in b"ACDR" for size in (2, 7, 60)]
    with uno.connect(watchdog="2s") as paced:
        interface = paced.arm().robot.interface
        interface.port.latency = 10**10
        for noise in damaged:
            list(interface.engage())
            interface.port.write(noise)
            assert interface.read() is not None  # the very next frame
    uno.process.kill()
    assert not any(pin[3] for pin in uno.pins())
