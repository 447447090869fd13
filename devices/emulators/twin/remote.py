"""Reaches a twin in the emulator's process from any other, through a socket in the private folder of its port."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import TypeAdapter

from midstride.devices.device import DeviceFault
from midstride.devices.emulators.twin.scene import Point, Scene, Twin
from midstride.runtime.errors import BadInput

_SOCKET = "twin"
_LONGEST_MESSAGE = 4096
_REPLY_TIMEOUT_S = 2.0
_SCENE = TypeAdapter(Scene)


@contextmanager
def _address(port: str) -> Iterator[str]:
    """A short name for the socket. Its real path may be longer than an address can be."""
    folder = os.open(Path(port).parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{_SOCKET}"
    finally:
        os.close(folder)


class RemoteTwin:
    """The `Twin` behind an emulator's port. It keeps nothing open. Raises DeviceFault if the emulator is gone."""

    def __init__(self, port: str) -> None:
        self._port = port

    def scene(self) -> Scene:
        return _SCENE.validate_python(self._ask("scene"))

    def new_episode(self, seed: int) -> None:
        self._ask("new_episode", seed)

    def place_cube(self, centre: Point) -> None:
        self._ask("place_cube", [float(value) for value in centre])

    def place_obstacle(self, centre: Point | None, half_size: Point = (0.02, 0.02, 0.02)) -> None:
        place = None if centre is None else [float(value) for value in centre]
        self._ask("place_obstacle", place, [float(value) for value in half_size])

    def _ask(self, method: str, *arguments: object) -> object:
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line, _address(self._port) as address:
                line.settimeout(_REPLY_TIMEOUT_S)
                line.bind("")  # an address for the reply, which the kernel picks
                line.connect(address)
                line.send(json.dumps([method, *arguments]).encode())
                result, error = json.loads(line.recv(_LONGEST_MESSAGE))
        except OSError as failure:
            raise DeviceFault(f"The twin does not answer: {failure}.") from None
        if error:
            raise BadInput(error)
        return result


def find_twin(port: str) -> Twin | None:
    """The twin behind a port, if the port is an emulator's that has one."""
    emulated = port.endswith("-emulator") and Path(port).with_name(_SOCKET).is_socket()
    return RemoteTwin(port) if emulated else None


class TwinServer:
    """The emulator's end. Call `answer` when it is readable."""

    def __init__(self, twin: Twin, port: str) -> None:
        self._twin = twin
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        with _address(port) as address:
            self._socket.bind(address)

    def fileno(self) -> int:
        return self._socket.fileno()

    def answer(self) -> None:
        request, sender = self._socket.recvfrom(_LONGEST_MESSAGE)
        method, *arguments = json.loads(request)
        try:
            reply = json.dumps([getattr(self._twin, method)(*arguments), None])
        except ValueError as error:
            reply = json.dumps([None, str(error)])
        with suppress(OSError):  # it has stopped waiting
            self._socket.sendto(reply.encode(), sender)
