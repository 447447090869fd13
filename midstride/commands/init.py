"""`midstride init`: writes the files that a new experiment starts from. Their text is in templates/."""

import re
from importlib.resources import files
from pathlib import Path
from string import Template

from midstride.config.load import EXAMPLES, examples
from midstride.config.spelling import advice, word
from midstride.devices.robots.servos.families import FAMILIES
from midstride.runtime.errors import BadInput

_ROBOT_KINDS = ("arduino", *FAMILIES)
KINDS = (*_ROBOT_KINDS, "gym", "device")


def init(kind: str, folder: str | Path = ".", *, emulator: bool = False) -> list[Path]:
    """Write a working experiment, or a copy of a bundled example.

    Returns its files, the experiment file first. Overwrites nothing.
    """
    contents = {Path(folder, name).expanduser(): text for name, text in _contents(word(kind), emulator).items()}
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


def _servo_files(kind: str, port: str) -> dict[str, str]:
    """The template's `stall_current` suits an SO-101 on 5 V, which draws 0.74 A jammed and 0.45 A held out level."""
    names = FAMILIES[kind].template_joints
    joints = [f"{name} = {{ id = {servo_id}, range = [-0.5, 0.5] }}" for servo_id, name in enumerate(names, 1)]
    return _templates(
        "servos",
        ["robot.toml", "task.py"],
        kind=kind,
        port=port,
        joints="\n".join(joints),
        first_joint=names[0],
        joint_count=len(names),
    )


def _example(name: str) -> dict[str, str]:
    """A bundled experiment file, and the Python files that it names."""
    text = (EXAMPLES / f"{name}.toml").read_text(encoding="utf-8")
    code = {file: (EXAMPLES / file).read_text(encoding="utf-8") for file in re.findall(r'"(\w+\.py):', text)}
    return {f"{name}.toml": text, **code}
