"""The janitor of a hardware device: a process that halts it if the world's process ended without doing so.

The world's process writes its pid to a claim file before it opens the device, and signs off there once it has halted
and closed it. The janitor waits until the process that started it ends or lets it go, and then reads that file.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from select import select
from typing import Any

import psutil

from midstride.config.imports import pin
from midstride.config.project import find_project
from midstride.config.settings import WorldSettings
from midstride.config.usercode import load
from midstride.config.worlds.custom import CustomWorldSettings
from midstride.deploy.processes import alive
from midstride.devices.device import close_device
from midstride.devices.node import power_of
from midstride.runtime.errors import BadInput, explain
from midstride.runtime.node import Context, Handler, Handover, Node, Plan
from midstride.runtime.recording.packing import pack, unpack
from midstride.runtime.storage import files

_GRACE_S = 1.0  # for a living world to halt the device itself
_SAME_START_S = 2.0
_RETRYING_S, _LONGEST_S = 2.0, 15
_NOT_HALTED = "The device could not be halted, so torque may still be on. Cut its power."


@dataclass(frozen=True)
class Claim:
    """Says which process has the device open."""

    path: Path

    def take(self) -> None:
        self._write({"pid": os.getpid(), "started_s": psutil.Process().create_time()})

    def abandon(self) -> None:
        """This process lives on, but has let go of the device without halting it."""
        self._write({})

    def release(self, power: str | None) -> None:
        self._write({"released": True, "power": power})

    def released(self) -> bool:
        """False also if the file is lost, since a needless halt does no harm."""
        return bool(self._read().get("released"))

    def holder(self) -> psutil.Process | None:
        contents = self._read()
        with suppress(KeyError, psutil.NoSuchProcess):
            process = psutil.Process(contents["pid"])
            if abs(process.create_time() - contents["started_s"]) < _SAME_START_S:  # or the pid has been reused
                return process
        return None

    def power(self) -> str | None:
        """What the device said of its torque when it was last halted and closed."""
        return self._read().get("power")

    def _write(self, contents: dict[str, Any]) -> None:
        with suppress(OSError):  # a full disk must not keep a world from halting its device
            files.replace(self.path, json.dumps(contents).encode(), durable=False)

    def _read(self) -> dict[str, Any]:
        with suppress(OSError):
            return dict(json.loads(self.path.read_bytes()))
        return {}


class _ClaimingWorld:
    """The world's node, holding the claim from before it is made until it has closed."""

    def __init__(
        self, claim: Claim, make: Callable[[Context, Handover], Node], context: Context, handover: Handover
    ) -> None:
        claim.take()
        self._claim, self._world = claim, make(context, handover)
        self.handlers: Mapping[type, Handler] = self._world.handlers

    def gauges(self) -> dict[str, Any]:
        return self._world.gauges()

    def close(self) -> None:
        self._world.close()
        self._claim.release(self._world.gauges()["power"])


def claiming(plan: Plan, claim: Claim) -> Plan:
    world = plan.nodes["world"]
    return replace(plan, nodes={**plan.nodes, "world": replace(world, make=partial(_ClaimingWorld, claim, world.make))})


@contextmanager
def device_janitor(world: WorldSettings, tell_power: Callable[[str | None], None]) -> Iterator[Claim]:
    """`world` is as staged. At the end of the block the device is halted, and `tell_power` gets its last state."""
    try:
        settings = pack([type(world).__module__, type(world).__name__, world.model_dump(exclude_none=True)])
    except TypeError as error:
        raise BadInput(
            f"[world] cannot be described to the process that halts it after a kill: {error}. "
            "Use numbers, text, lists and tables."
        ) from None
    with files.scratch_folder() as folder:
        (folder / "world").write_bytes(settings)
        claim = Claim(folder / "claim")
        claim.release(None)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)}
        command = [sys.executable, "-P", "-m", __name__, str(folder), str(os.getpid())]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=environment, start_new_session=True
        ) as janitor:
            try:
                yield claim
            finally:
                if claim.holder() == psutil.Process():
                    claim.abandon()
                if not claim.released():
                    with suppress(subprocess.TimeoutExpired):
                        janitor.communicate(b"\n", _LONGEST_S)
                janitor.kill()
                tell_power(claim.power() if claim.released() else _NOT_HALTED)


def _watch(folder: Path, starter_pid: int) -> None:
    """The janitor's own process. It imports all that it needs first, so that the halt comes promptly."""
    module, name, table = unpack((folder / "world").read_bytes())
    world: WorldSettings = getattr(import_module(module), name).model_validate(table)
    pin(find_project({"world": table}, Path.cwd()))  # the user may be editing the files by the time of a kill
    if isinstance(world, CustomWorldSettings):
        load(world.kind)
    claim = Claim(folder / "claim")
    # A forked child of the starter may hold the pipe open after the starter's death.
    while os.getppid() == starter_pid and not select([sys.stdin], [], [], 0.05)[0]:
        pass
    killed = not (select([sys.stdin], [], [], 0)[0] and os.read(0, 1))
    signal.alarm(_LONGEST_S)
    _end_holder(claim)
    power = claim.power() if claim.released() else _halt(world)
    claim.release(power)
    if killed and power:
        with suppress(OSError):
            print(f"The run was killed. {power}", file=sys.stderr, flush=True)
    files.sweep_scratch()


def _end_holder(claim: Claim) -> None:
    """Return once the world has signed off, or its process is gone and so has let go of the port."""
    deadline_s = time.monotonic() + _GRACE_S
    holder = claim.holder()
    with suppress(psutil.NoSuchProcess):
        while holder and alive(holder) and not claim.released():
            if time.monotonic() > deadline_s:
                holder.kill()
            time.sleep(0.005)


def _halt(world: WorldSettings) -> str | None:
    """Gives the state of its torque. The device is never reset, since that may move it."""
    deadline_s = time.monotonic() + _RETRYING_S
    while True:
        try:
            device = world.device()
            try:
                device.halt()
                return power_of(device)
            finally:
                close_device(device)
        except Exception as error:
            if time.monotonic() > deadline_s:
                return f"{_NOT_HALTED} {explain(error)}"
            time.sleep(0.1)


if __name__ == "__main__":
    _watch(Path(sys.argv[1]), int(sys.argv[2]))
