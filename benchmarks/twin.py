"""What the SO-101's twin costs in processor time, under the real driver and random actions, with no agent.

python benchmarks/twin.py [SECONDS]
"""

import sys
import tempfile
import time
from contextlib import closing

import psutil

import midstride
from midstride.config.load import draft
from midstride.devices.emulators.twin.cameras import CAMERAS, TwinCamera
from midstride.running.prepare import check_world

SCENE = {"world.emulator.cube": "random", "world.emulator.vary": True}
PERIODS = ("100ms", "25ms")
FRAME_SIZES = ((64, 64), (640, 480))
FRAMES = 50


def drive(env, seconds):
    """Returns the world time that passed."""
    elapsed_s = 0.0
    while elapsed_s < seconds:
        *_, terminated, truncated, info = env.step(env.action_space.sample())
        elapsed_s += info["elapsed_s"]
        assert not info.get("halted"), info
        if terminated or truncated:
            env.reset()
    return elapsed_s


def start(file, clock, period):
    env = midstride.make_env(file, clock=clock, period=period, arm=True, set=SCENE)
    env.action_space.seed(0)
    env.reset(seed=0)
    return env


def share_of_a_core(file, period, seconds):
    """Of the emulator's process: the physics, the six servos and the serial line."""
    with start(file, "wall", period) as env:
        children = psutil.Process().children(recursive=True)
        (twin,) = [child for child in children if "midstride.devices.emulators.process" in child.cmdline()]
        used_s, began_s = sum(twin.cpu_times()[:2]), time.monotonic()
        drive(env, seconds)
        return (sum(twin.cpu_times()[:2]) - used_s) / (time.monotonic() - began_s)


def times_real_time(file, period, seconds):
    """This includes the driver, the guard and the task."""
    with start(file, "virtual", period) as env:
        began_s = time.process_time()
        return drive(env, seconds) / (time.process_time() - began_s)


def frame_ms(scene, name, size):
    with closing(TwinCamera(name, *size)) as camera:
        camera.draw(scene)
        began_s = time.process_time()
        for _ in range(FRAMES):
            camera.draw(scene)
        return (time.process_time() - began_s) / FRAMES * 1e3


def main(seconds=30):
    with tempfile.TemporaryDirectory() as folder:
        file = midstride.init("so101", folder, emulator=True)[0]
        for period in PERIODS:
            share, speed = share_of_a_core(file, period, seconds), times_real_time(file, period, seconds)
            print(f"every {period}: {share:.1%} of a core on the wall clock, {speed:.0f}x real time on the virtual")
        with check_world(draft(file, SCENE)).staged() as staged:
            scene = staged.twin().scene()
    for size in FRAME_SIZES:
        print(f"{size[0]}x{size[1]}:", ", ".join(f"{name} {frame_ms(scene, name, size):.1f} ms" for name in CAMERAS))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
