"""What a Gymnasium environment asks of its world, and the replies. They are plain data, so they can cross a socket."""

from typing import Literal, Protocol, TypedDict

from midstride.devices.device import SpaceValue
from midstride.runtime.arrays import Action
from midstride.runtime.errors import BadInput, RunFailed
from midstride.runtime.json_types import Parsed

Method = Literal["reset", "step", "arm"]
Argument = Action | None
"""A seed or None for `reset`, an action for `step`, and None for `arm`."""


class WorldReply(TypedDict, total=False):
    """The keys that are present depend on the request."""

    # When the world has been made
    device_spec: Parsed
    period_s: float
    # To `reset` and `step`
    observation: SpaceValue
    # To `step`
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, float | bool | str]
    # In place of all the others: the message of a BadInput or of a RunFailed
    refusal: str
    failure: str


class SteppedWorld(Protocol):
    """A world on either clock."""

    description: WorldReply

    def ask(self, method: Method, argument: Argument = None) -> WorldReply:
        """Wait for the reply to a request."""
        ...

    def close(self) -> None:
        """Halt the device and release it."""
        ...


def raise_if_error(reply: WorldReply) -> WorldReply:
    if "refusal" in reply:
        raise BadInput(reply["refusal"])
    if "failure" in reply:
        raise RunFailed(reply["failure"])
    return reply
