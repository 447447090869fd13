"""`midstride init`: writes the files that a new experiment starts from. Their text is in templates/."""

import json
import re
import sys
from importlib.resources import files
from pathlib import Path
from string import Template

from midstride.config.load import EXAMPLES, examples
from midstride.config.spelling import advice, word
from midstride.devices.robots.servos.families import FAMILIES
from midstride.runtime.errors import BadInput

_ROBOT_KINDS = ("so101", "arduino", *FAMILIES)
KINDS = (*_ROBOT_KINDS, "gym", "device")


def init(
    kind: str,
    folder: str | Path = ".",
    *,
    emulator: bool = False,
    port: str | None = None,
    calibration: str | Path | None = None,
) -> list[Path]:
    """Write a working experiment, or a copy of a bundled example.

    Returns its files, the experiment file first. Overwrites nothing. `port` and `calibration` are for so101, where
    they are not found by themselves. What was found, and any warning, goes to standard error.
    """
    if (port or calibration) and word(kind) != "so101":
        raise BadInput(f"Only so101 takes a port or a calibration. Leave those options out for {kind}.")
    if port and emulator:
        raise BadInput("Give a port or --emulator, not both.")
    texts = _so101_files(emulator, port, calibration) if word(kind) == "so101" else _contents(word(kind), emulator)
    contents = {Path(folder, name).expanduser(): text for name, text in texts.items()}
    taken = [str(path) for path in contents if path.exists()]
    if taken:
        raise BadInput(f"That would overwrite {', '.join(taken)}. Name another folder: midstride init {kind} FOLDER.")
    try:
        for path, text in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"Cannot write {error.filename}: {error.strerror}. Name another folder.") from None
    return list(contents)


def _contents(kind: str, emulator: bool) -> dict[str, str]:
    """Each file's text, by its name."""
    known = [*KINDS, *examples()]
    if kind not in known:
        raise BadInput(f"There is no template {kind!r}. {advice(kind, known)}")
    if emulator and kind not in _ROBOT_KINDS:
        robots = f"{', '.join(_ROBOT_KINDS[:-1])} and {_ROBOT_KINDS[-1]}"
        raise BadInput(f"Only {robots} have emulators. Leave that option out for {kind}.")
    port = "emulator" if emulator else "auto"
    if kind == "arduino":
        return _templates("arduino", ["robot.toml", "task.py"], port=port) | _sketch()
    if kind in FAMILIES:
        return _servo_files(kind, port)
    if kind == "gym":
        return _templates("gym", ["experiment.toml"])
    if kind == "device":
        return _templates("device", ["experiment.toml", "device.py"])
    return _example(kind)


def _templates(folder: str, names: list[str], **values: object) -> dict[str, str]:
    place = files("midstride.commands") / "templates" / folder
    return {name: Template((place / f"{name}.in").read_text(encoding="utf-8")).substitute(values) for name in names}


def _sketch() -> dict[str, str]:
    library = files("midstride.devices") / "firmware/Midstride"
    return {
        "MotorEncoder/MotorEncoder.ino": (library / "examples/MotorEncoder/MotorEncoder.ino").read_text(),
        "MotorEncoder/Midstride.h": (library / "src/Midstride.h").read_text(),
    }


def _so101_files(emulator: bool, port: str | None, calibration: str | Path | None) -> dict[str, str]:
    from midstride.commands.init_so101 import find_arm
    from midstride.devices.robots.so101.calibration import widest_range

    arm = find_arm(emulator or port == "emulator", port, calibration)
    print(f"The joints' ranges are from {arm.source}.", file=sys.stderr)
    for warning in arm.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    joints = [
        f"{name} = {{ id = {servo_id}, calibration = {list(counts)}, range = {list(widest_range(name, counts))} }}"
        for servo_id, (name, counts) in enumerate(arm.ranges.items(), 1)
    ]
    quoted_port = json.dumps(arm.port, ensure_ascii=False)
    return _templates("so101", ["robot.toml", "task.py"], port=quoted_port, joints="\n".join(joints))


def _servo_files(kind: str, port: str) -> dict[str, str]:
    names = FAMILIES[kind].template_joints
    joints = [f"{name} = {{ id = {servo_id}, range = [-0.5, 0.5] }}" for servo_id, name in enumerate(names, 1)]
    return _templates(
        "servos",
        ["robot.toml", "task.py"],
        kind=kind,
        port=port,
        joints="\n".join(joints),
        speed=FAMILIES[kind].template_speed,
        current=FAMILIES[kind].template_current,
        first_joint=names[0],
        joint_count=len(names),
    )


def _example(name: str) -> dict[str, str]:
    """A bundled experiment file, and the Python files that it names."""
    text = (EXAMPLES / f"{name}.toml").read_text(encoding="utf-8")
    code = {file: (EXAMPLES / file).read_text(encoding="utf-8") for file in re.findall(r'"(\w+\.py):', text)}
    return {f"{name}.toml": text, **code}
