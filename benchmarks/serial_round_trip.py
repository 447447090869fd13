"""A robot interface's round trip against bare pyserial moving the same bytes, on the same emulator and baud rate.

Our side is all of a control step: Device.read (with the guard and the task) and Device.write.

    python benchmarks/serial_round_trip.py
"""

import tempfile
import time
import tomllib
from pathlib import Path

import numpy as np
import serial

from midstride.commands.init import init
from midstride.config.worlds import KINDS

CASES = [("arduino", 115200), ("arduino", 1000000), ("feetech", 1000000), ("dynamixel", 57600), ("dynamixel", 1000000)]
STEPS = 200
PAUSE_S = 0.003


def exchanges(port, step):
    """What one step writes, each with the number of bytes that come back."""
    seen = []
    write = port.write
    read = port.read

    def noting_write(data):
        seen.append([data, 0])
        write(data)

    def noting_read(deadline):
        data = read(deadline)
        if seen:
            seen[-1][1] += len(data)
        return data

    port.write = noting_write
    port.read = noting_read
    step()
    port.write = write
    port.read = read
    return seen


def timed_us(step, pause_s):
    time.sleep(pause_s)
    began = time.perf_counter()
    step()
    return (time.perf_counter() - began) * 1e6


def compare(robot, path, baud):
    robot.reset(time.monotonic_ns(), np.random.default_rng(0))
    while robot.read(time.monotonic_ns()) is None:
        time.sleep(PAUSE_S)
    action = robot.action_space.high / 1000
    pause_s = PAUSE_S + robot.interface.command_time() / 1e9

    def ours():
        assert robot.read(time.monotonic_ns())
        robot.write(time.monotonic_ns(), action)

    timed_us(ours, pause_s)
    time.sleep(pause_s)
    script = exchanges(robot.interface.port, ours)
    with serial.Serial(path, baud, timeout=1) as port:

        def bare():
            for request, size in script:
                port.write(request)
                assert not size or len(port.read(size)) == size

        times = np.array([(timed_us(bare, pause_s), timed_us(ours, pause_s)) for _ in range(STEPS)])
    return sum(len(request) + size for request, size in script), *np.median(times, axis=0)


def main():
    print("robot        baud  bytes  pyserial µs    ours µs  added")
    for kind, baud in CASES:
        with tempfile.TemporaryDirectory() as folder:
            world = tomllib.loads(init(kind, folder, emulator=True)[0].read_text())["world"]
            settings = KINDS[kind].model_validate(world | {"baud": baud}, context={"folder": Path(folder)})
            with settings.staged() as staged:
                robot = staged.build()
                size, bare_us, ours_us = compare(robot, staged.port, baud)
                robot.close()
        print(f"{kind:9} {baud:7} {size:6} {bare_us:12.0f} {ours_us:10.0f} {ours_us / bare_us - 1:6.1%}")


if __name__ == "__main__":
    main()
