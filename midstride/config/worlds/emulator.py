"""`[world.emulator]`: the emulated robot that `port = "emulator"` stands for."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, ValidationInfo

from midstride.config.settings import PositiveDuration, Share, Table, Word, folder_of
from midstride.config.worlds.fields import Baud, ServoId, Wait
from midstride.devices.emulators.config import EmulatorConfig, EmulatorFault, Preset, TwinConfig
from midstride.devices.emulators.twin.calibration import CALIBRATION, ServoCalibration
from midstride.runtime.errors import BadInput

_Byte = Annotated[int, Field(ge=0, le=255)]


def _beside_the_file(path: str, info: ValidationInfo) -> str:
    return str(folder_of(info) / Path(path).expanduser())


class EmulatorFaultSettings(Table):
    kind: Annotated[Literal["unplug", "reboot", "silence", "jam", "push", "overheat"], Word]
    at: Wait
    lasts: PositiveDuration = math.inf
    id: ServoId | None = None


class RegisterSettings(Table):
    address: _Byte
    bytes: list[_Byte] = Field(min_length=1)
    id: ServoId | None = None


class EmulatorSettings(Table):
    """Used only when `port = "emulator"`."""

    baud: Baud | None = None
    ids: list[ServoId] | None = None
    boot_time: Wait = 0.3
    lose: Share = 0.0
    corrupt: Share = 0.0
    slip: Share = 0.0
    seed: int = 0
    faults: list[EmulatorFaultSettings] = Field(default_factory=list)
    record: Annotated[str, AfterValidator(_beside_the_file)] | None = None
    volts: Annotated[float, Field(ge=1, le=25)] | None = None
    gain: Annotated[int, Field(ge=1, le=16383)] | None = None
    loads: list[Annotated[float, Field(ge=-100, le=100)]] | None = None
    registers: list[RegisterSettings] = Field(default_factory=list)
    twin: bool | None = None
    cube: Annotated[Literal["none", "fixed", "random"], Word] = "none"
    vary: bool = False

    def config(
        self,
        kind: str,
        baud: int,
        ids: Sequence[int],
        mode: str,
        twin_by_default: bool,
        calibration: Mapping[int, ServoCalibration] | None,
    ) -> EmulatorConfig:
        """The arguments are what the robot's own keys imply. Raises BadInput."""
        twin = twin_by_default if self.twin is None else self.twin
        self._check_fit(kind, twin)
        if twin:
            ids = list(CALIBRATION)  # the whole arm is there, also if only some joints are used
        elif self.ids is not None:
            ids = self.ids
        named = [fault.id for fault in self.faults] + [register.id for register in self.registers]
        for servo_id in named:
            if servo_id is not None and servo_id not in ids:
                raise BadInput(f"[world.emulator] names id {servo_id}, but its ids are {list(ids)}.")
        if self.loads and len(self.loads) != len(ids):
            raise BadInput(f"[world.emulator] has {len(self.loads)} loads. Give one for each of ids {list(ids)}.")
        return EmulatorConfig(
            kind=kind,
            baud=self.baud or baud,
            ids=tuple(ids),
            mode=mode,
            boot_s=self.boot_time,
            lose=self.lose,
            corrupt=self.corrupt,
            slip=self.slip,
            seed=self.seed,
            faults=tuple(EmulatorFault(fault.kind, fault.at, fault.lasts, fault.id) for fault in self.faults),
            volts=self.volts,
            gain=self.gain,
            loads=None if self.loads is None else tuple(self.loads),
            presets=tuple(Preset(each.address, tuple(each.bytes), each.id) for each in self.registers),
            twin=TwinConfig(CALIBRATION | dict(calibration or {}), self.cube, self.vary) if twin else None,
        )

    def _check_fit(self, kind: str, twin: bool) -> None:
        if kind == "arduino" and (self.volts or self.gain or self.loads or self.registers):
            raise BadInput(
                "`volts`, `gain`, `loads` and `registers` are for servos. Remove them from [world.emulator]."
            )
        if kind == "feetech" and (self.gain or 0) > 254:
            raise BadInput(f"A Feetech servo's P is at most 254, not {self.gain}. Lower world.emulator.gain.")
        if twin and kind != "feetech":
            raise BadInput("The twin is an SO-101, which has Feetech servos. Remove world.emulator.twin.")
        if twin and (self.loads is not None or self.ids is not None):
            raise BadInput(
                "The twin has ids 1 to 6, and its own weight. Remove `ids` and `loads` from [world.emulator]."
            )
        if not twin and (self.vary or self.cube != "none"):
            raise BadInput("Only the twin has a `cube`, and can `vary`. Set twin = true in [world.emulator].")
