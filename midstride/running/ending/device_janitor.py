"""The janitor of a hardware device: a process that halts it if the world's process ended without doing so.

The world's process writes its pid to a claim file before it opens the device, and marks the claim as released once it
has halted and closed it. The janitor waits until the process that started it dies or wakes it, then reads the claim.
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

import psutil

from midstride.config.settings import WorldSettings
from midstride.config.usercode.imports import pin
from midstride.config.usercode.project import find_project
from midstride.deploy.cleanup import janitor_process
from midstride.deploy.processes import alive, module_command
from midstride.runtime.errors import BadInput, explain
from midstride.runtime.json_types import JsonObject, Parsed
from midstride.runtime.messages import Fields
from midstride.runtime.node import Context, Handler, Handover, Node, Plan
from midstride.runtime.storage import files
from midstride.runtime.transport.packing import pack, unpack

_GRACE_S = 1.0  # for a living world to halt the device itself
_START_TIME_TOLERANCE_S = 2.0
_RETRY_HALT_S = 2.0
_TIMEOUT_S = 15  # for all that the janitor does once it is woken
_NOT_HALTED = "The device could not be halted, so torque may still be on. Cut its power."


@dataclass(frozen=True)
class Claim:
    """A file that says which process has the device open."""

    path: Path

    def take(self) -> None:
        """This process is about to open the device."""
        self._write({"pid": os.getpid(), "started_s": psutil.Process().create_time()})

    def abandon(self) -> None:
        """This process lives on, but has let go of the device without halting it."""
        self._write({})

    def release(self, power: str | None) -> None:
        """The device is halted and closed. `power` is what it said of its torque."""
        self._write({"released": True, "power": power})

    def released(self) -> bool:
        """False also if the file is lost, since a needless halt does no harm."""
        return bool(self._read().get("released"))

    def holder(self) -> psutil.Process | None:
        """The process that has the claim, if it still exists. Its start time tells it from another with its pid."""
        contents = self._read()
        with suppress(KeyError, psutil.NoSuchProcess):
            process = psutil.Process(contents["pid"])
            if abs(process.create_time() - contents["started_s"]) < _START_TIME_TOLERANCE_S:
                return process
        return None

    def power(self) -> str | None:
        """What the device said of its torque when it was last halted and closed."""
        return self._read().get("power")

    def _write(self, contents: JsonObject) -> None:
        with suppress(OSError):  # a full disk must not keep a world from halting its device
            files.replace(self.path, json.dumps(contents).encode(), durable=False)

    def _read(self) -> Parsed:
        with suppress(OSError):
            return dict(json.loads(self.path.read_bytes()))
        return {}


class _ClaimingWorld:
    """The world's node, holding the claim from before it is made until it has closed."""

    def __init__(
        self, claim: Claim, make: Callable[[Context, Handover], Node], context: Context, handover: Handover
    ) -> None:
        claim.take()
        self._claim = claim
        self._world = make(context, handover)
        self.handlers: Mapping[type, Handler] = self._world.handlers

    def gauges(self) -> Fields:
        return self._world.gauges()

    def close(self) -> None:
        self._world.close()
        self._claim.release(self._world.gauges()["power"])


def claiming(plan: Plan, claim: Claim) -> Plan:
    """The plan, with a world that holds the claim while it has the device open."""
    world = plan.nodes["world"]
    return replace(plan, nodes={**plan.nodes, "world": replace(world, make=partial(_ClaimingWorld, claim, world.make))})


@contextmanager
def device_janitor(world: WorldSettings, tell_power: Callable[[str | None], None]) -> Iterator[Claim]:
    """Run a janitor for the device of these staged settings, and give the claim that its world must hold.

    When the block ends the device has been halted, and `tell_power` is given a sentence on its torque.
    """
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
        with janitor_process(module_command(__name__, folder, os.getpid())) as janitor:
            try:
                yield claim
            finally:
                if claim.holder() == psutil.Process():
                    claim.abandon()
                if not claim.released():
                    with suppress(subprocess.TimeoutExpired):
                        janitor.communicate(b"\n", _TIMEOUT_S)  # wakes it, and waits until it has halted the device
                tell_power(claim.power() if claim.released() else _NOT_HALTED)


def _watch(folder: Path, starter_pid: int) -> None:
    """The janitor's own process. It imports all that it needs first, so that the halt comes promptly."""
    module, name, table = unpack((folder / "world").read_bytes())
    world: WorldSettings = getattr(import_module(module), name).model_validate(table)
    pin(find_project({"world": table}, Path.cwd()))  # the user may be editing the files by the time of a kill
    world.load_code()
    claim = Claim(folder / "claim")
    killed = not _await_waking(starter_pid)
    signal.alarm(_TIMEOUT_S)
    _end_holder(claim)
    power = claim.power() if claim.released() else _halt(world)
    claim.release(power)
    if killed and power:
        with suppress(OSError):
            print(f"The run was killed. {power}", file=sys.stderr, flush=True)
    files.sweep_scratch()


def _await_waking(starter_pid: int) -> bool:
    """Wait until the starter sends a byte or dies. True if it sent one."""
    # The pipe alone would not do: a forked child of the starter may hold it open after the starter's death.
    while os.getppid() == starter_pid and not select([sys.stdin], [], [], 0.05)[0]:
        pass
    readable = bool(select([sys.stdin], [], [], 0)[0])
    return readable and os.read(0, 1) != b""


def _end_holder(claim: Claim) -> None:
    """Wait until the claim is released, or its holder is gone and so has let go of the port. Kill a slow holder."""
    deadline_s = time.monotonic() + _GRACE_S
    holder = claim.holder()
    with suppress(psutil.NoSuchProcess):
        while holder and alive(holder) and not claim.released():
            if time.monotonic() > deadline_s:
                holder.kill()
            time.sleep(0.005)


def _halt(world: WorldSettings) -> str | None:
    """Open and halt the device, and return the state of its torque. It is never reset, since that may move it."""
    deadline_s = time.monotonic() + _RETRY_HALT_S
    while True:
        try:
            device = world.device()
            try:
                device.halt()
                return device.power()
            finally:
                device.close()
        except Exception as error:
            if time.monotonic() > deadline_s:
                return f"{_NOT_HALTED} {explain(error)}"
            time.sleep(0.1)


if __name__ == "__main__":
    _watch(Path(sys.argv[1]), int(sys.argv[2]))
