"""Leaves out the parts of an observation space that no agent can use, such as text, graphs and sequences."""

from typing import NamedTuple

from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

from midstride.devices.device import AnySpace
from midstride.runtime.errors import BadInput


class AnyText(Text):
    """Text for a perception function. Random letters would be nonsense to that, so the sample is a real example."""

    def __init__(self, example: str) -> None:
        super().__init__(max(len(example), 1), min_length=0)
        self.example = example

    def sample(self, mask: object = None, probability: object = None) -> str:
        return self.example

    def contains(self, x: object) -> bool:
        return isinstance(x, str)


class UsableParts(NamedTuple):
    space: AnySpace
    notices: list[str]
    """One for each part that is left out."""


def usable_parts(space: AnySpace, keep_text: bool) -> UsableParts:
    """`observation_copier` of the result takes a whole observation, and copies only what is usable.

    A Dict loses the key. A Tuple gets an empty Box in the item's place, so that the others keep their indices.
    """
    notices: list[str] = []

    def usable(part: AnySpace, place: str) -> AnySpace | None:
        if isinstance(part, Box | Discrete | MultiBinary | MultiDiscrete):
            return part
        if isinstance(part, Dict):
            named = [(key, usable(inner, f"{place}[{key!r}]")) for key, inner in part.items()]
            kept = [(key, inner) for key, inner in named if inner is not None]
            return Dict(kept) if kept else None
        if isinstance(part, Tuple):
            items = [usable(inner, f"{place}[{index}]") for index, inner in enumerate(part)]
            if all(item is None for item in items):
                return None
            return Tuple([Box(0, 0, (0,)) if item is None else item for item in items])
        is_text = isinstance(part, Text) or (part.dtype is not None and part.dtype.kind == "U")
        if is_text and keep_text:
            part.seed(0)
            return AnyText(str(part.sample()))
        if is_text:
            reason = "agents cannot use text. A perception.function is given it, and can turn it into numbers"
        else:
            reason = f"agents cannot use a {type(part).__name__}. An ObservationWrapper can turn it into a Box"
        notices.append(f"{place} is left out, since {reason}.")
        return None

    remaining = usable(space, "observation")
    if remaining is None:
        raise BadInput(" ".join(["There is nothing to learn from:", *notices]))
    return UsableParts(remaining, notices)
