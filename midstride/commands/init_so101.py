"""What `midstride init so101` must find out: which port has the follower arm, and how that is calibrated."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from midstride.devices.device import DeviceFault
from midstride.devices.emulators.twin.calibration import CALIBRATION
from midstride.devices.robots import port as ports
from midstride.devices.robots.servos.families import FAMILIES
from midstride.devices.robots.so101.calibration import (
    FOLLOWERS,
    LEADERS,
    Ranges,
    calibration_files,
    calibration_folder,
    check_ranges,
    has_follower_settings,
    ranges_of,
    read_file,
    read_servos,
)
from midstride.devices.robots.so101.kinematics import JOINTS
from midstride.runtime.durations import MILLISECOND
from midstride.runtime.errors import BadInput

_BUS_BOARD = "usb:1a86:55d3"  # the CH343 on the kit's board. Opening another adapter may reset what is behind it
_REPLY_TIMEOUT_NS = 50 * MILLISECOND


class FoundArm(NamedTuple):
    port: str
    ranges: Ranges
    source: str
    """Of the ranges, as a phrase."""
    warnings: list[str]


class _Answer(NamedTuple):
    """What the servos on one port said."""

    port: str
    ranges: Ranges
    leader_sign: str
    """Why it may be the leader. Empty for a follower."""


def find_arm(emulator: bool, port: str | None, calibration: str | Path | None) -> FoundArm:
    """`calibration` is a file, or the id that LeRobot knows the arm by. Nothing is written to a servo.

    Raises BadInput.
    """
    followers = _readable(FOLLOWERS) if calibration is None else _named(calibration)
    arm = _emulated(followers) if emulator else _real(port, followers, named=calibration is not None)
    try:
        return arm._replace(warnings=arm.warnings + check_ranges(arm.ranges))
    except ValueError as error:
        raise BadInput(f"By {arm.source}, {error}") from None


def _emulated(followers: dict[Path, Ranges]) -> FoundArm:
    if len(followers) == 1:
        ((path, ranges),) = followers.items()
        return FoundArm("emulator", ranges, str(path), [])
    own = {name: (low, high) for name, (_, low, high) in zip(JOINTS, CALIBRATION.values(), strict=True)}
    return FoundArm("emulator", own, "the twin's own calibration", [])


def _real(port: str | None, followers: dict[Path, Ranges], named: bool) -> FoundArm:
    answers, problems = _ask_ports(port)
    known = [answer for answer in answers if answer.ranges in followers.values()]
    likely = known or ([] if named else [answer for answer in answers if not answer.leader_sign])
    if len(likely) > 1:
        raise BadInput(f"There are followers on {' and '.join(answer.port for answer in likely)}. Choose with --port.")
    if likely:
        return _from_servos(likely[0], followers)
    for answer in answers:
        problems.append(_leader_warning(answer) or f"The arm on {answer.port} has another calibration.")
    if len(followers) == 1:
        ((path, ranges),) = followers.items()
        unchecked = f"{' '.join(problems)} So the calibration was not checked against the arm. `doctor` will do that."
        return FoundArm(port or "auto", ranges, str(path), [unchecked])
    if followers:
        listing = ", ".join(map(str, followers))
        raise BadInput(f"{' '.join(problems)} Plug the follower in, or choose with --calibration among {listing}.")
    if len(answers) == 1:
        return _from_servos(answers[0], followers)
    raise BadInput(
        f"There is no SO-101's calibration in {calibration_folder()}. {' '.join(problems)} Run `lerobot-calibrate`, "
        "name its file with --calibration, or try the twin with --emulator."
    )


def _from_servos(answer: _Answer, followers: dict[Path, Ranges]) -> FoundArm:
    warnings = [_leader_warning(answer)] if answer.leader_sign else []
    files = [path for path, ranges in followers.items() if ranges == answer.ranges]
    if followers and not files:
        warnings.append(f"The servos' ranges differ from those in {', '.join(map(str, followers))}. Theirs are used.")
    return FoundArm(answer.port, answer.ranges, str(files[0]) if files else f"the servos on {answer.port}", warnings)


def _leader_warning(answer: _Answer) -> str:
    return answer.leader_sign and f"The arm on {answer.port} may be the leader: {answer.leader_sign}."


def _ask_ports(port: str | None) -> tuple[list[_Answer], list[str]]:
    """The arms that answered, and a sentence for each port on which none did."""
    present = ports.adapters()
    boards = [path for path, identity in present.items() if identity.startswith(_BUS_BOARD)]
    leaders = _readable(LEADERS)
    answers = []
    problems = []
    for name in [port] if port else boards or ["auto"]:
        serial = ports.SerialPort(name, FAMILIES["feetech"].default_baud, _REPLY_TIMEOUT_NS)
        try:
            models = read_servos(serial)
        except DeviceFault as fault:
            problems.append("No arm is plugged in." if name == "auto" and not present else str(fault))
            continue
        ranges = ranges_of(models)
        signs = [f"it has the ranges of {path}" for path, of_leader in leaders.items() if of_leader == ranges]
        if not has_follower_settings(models):
            signs.append("its gripper lacks the torque limit that LeRobot gives a follower's")
        answers.append(_Answer(serial.name, ranges, ", and ".join(signs)))
    return answers, problems


def _readable(kinds: tuple[str, ...]) -> dict[Path, Ranges]:
    """Raises BadInput only if there are followers' files, and none can be read."""
    found: dict[Path, Ranges] = {}
    paths = calibration_files(kinds)
    for path in paths:
        with suppress(BadInput):
            ranges = read_file(path)
            if ranges not in found.values():  # a newer LeRobot has its own copy
                found[path] = ranges
    if paths and not found and kinds == FOLLOWERS:
        read_file(paths[0])
    return found


def _named(calibration: str | Path) -> dict[Path, Ranges]:
    path = Path(calibration).expanduser()
    files = calibration_files(FOLLOWERS)
    matches = [path] if path.is_file() else [file for file in files if str(calibration) in (file.stem, file.name)]
    if not matches:
        known = ", ".join(file.stem for file in files) or "none"
        raise BadInput(f"There is no calibration {calibration}. Give a file, or a follower's id. LeRobot has: {known}.")
    if any(matches[0].resolve().parent.match(kind) for kind in LEADERS):
        raise BadInput(f"{matches[0]} is a leader's calibration. Give the follower's, which is under robots/.")
    return {matches[0]: read_file(matches[0])}
