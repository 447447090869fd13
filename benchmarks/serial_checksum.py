"""How many corrupted Feetech replies get past the checksum, then the range checks, then the jump checks.

Each trial changes random bytes of a true reply from an emulated servo, and gives it to the real parser.

    python benchmarks/serial_checksum.py
"""

from math import sin
from random import Random

from midstride.devices.emulators.feetech import Sts3215
from midstride.devices.emulators.servo_bus import ServoSetup
from midstride.devices.robots.servos.bus import SdkPort
from midstride.devices.robots.servos.feetech import FAMILY
from midstride.devices.robots.servos.reading_filter import JumpFilter, possible
from midstride.runtime.durations import MILLISECOND

TRIALS = 1_000_000
PER_READING = 500
PERIOD_MS = 50


class OneReplyPort:
    """A port that holds one reply."""

    baud = 1_000_000
    data = b""

    def read(self, deadline):
        data = self.data
        self.data = b""
        return data

    def now(self):
        return 0


def main():
    rng = Random(0)
    port = OneReplyPort()
    servo = Sts3215(1, lambda *entry: None, ServoSetup())
    line = SdkPort(port)
    jumps = JumpFilter(speed_limit=1.0)
    model = FAMILY.model(servo.read(*FAMILY.identity))
    packets = FAMILY.packets(line)
    checksum = in_range = believed = wrong = 0
    worst = [0.0] * 5
    for step in range(TRIALS // PER_READING):
        now = step * PERIOD_MS * MILLISECOND
        servo.write(now, 42, round(2048 + 600 * sin(now / 1e9)).to_bytes(2, "little"))
        for _ in range(PERIOD_MS):
            servo.step(now, 0.001)
            servo.controller.motor.turn(0.001)
        state = servo.read(*FAMILY.state)
        truth = FAMILY.reading(model, state)
        whole = servo.wire.status(1, 0, state)
        before = jumps.believed
        for _ in range(PER_READING):
            damaged = bytearray(whole)
            for at in rng.sample(range(len(whole)), rng.randint(1, 3)):
                damaged[at] ^= rng.randrange(1, 256)
            line.clearPort()
            port.data = bytes(damaged)
            reply = packets.receive()
            if isinstance(reply, int) or reply.servo != 1 or len(reply.data) != len(state):
                continue
            checksum += 1
            if not possible(reading := FAMILY.reading(model, reply.data)):
                continue
            in_range += 1
            trial = JumpFilter(speed_limit=1.0)
            trial.believed = before
            if trial.believe(now, reading, reply.status):
                believed += 1
                wrong += reading != truth
                worst = [max(most, abs(got - true)) for most, got, true in zip(worst, reading, truth, strict=True)]
        while not jumps.believe(now, truth, 0):
            pass
    print(
        f"Of {TRIALS:,} replies with 1 to 3 bytes changed, {checksum} pass the checksum, {in_range} the range checks,"
    )
    print(f"and {believed} the jump checks. {wrong} of those differ in a value that is used. The largest errors:")
    print(", ".join(f"{name} {error:.3g}" for name, error in zip(truth._fields, worst, strict=True)))


if __name__ == "__main__":
    main()
