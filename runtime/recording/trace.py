"""The protocol between a worker's scheduler and whatever traces it. The scheduler knows nothing else of recording."""

from collections.abc import Callable, Mapping
from typing import Protocol

from midstride.runtime.durations import Nanos
from midstride.runtime.messages import Message, Orders
from midstride.runtime.node import DRIVER, Context, Handler, Node, Plan
from midstride.runtime.topics import Envelope

TAG_BITS = 44
"""Each timer or deferred call has a tag: its node's index above these bits, and a count of the node's calls below."""
OWN_TAG = 0
"""Index 0 stands for the worker's own calls."""


def node_names(plan: Plan) -> list[str]:
    """In the order of their indices."""
    return ["worker", *(name for name, spec in plan.nodes.items() if spec.worker != DRIVER)]


def first_tag(plan: Plan, node: str) -> int:
    names = node_names(plan)
    return names.index(node) << TAG_BITS if node in names else OWN_TAG


class Scheduling(Protocol):
    """What a tracer may use of its worker."""

    name: str
    incarnation: int
    plan: Plan
    now: Callable[[], Nanos]
    sequence: int
    """The number of the last message sent. A tracer may raise it."""
    next_tags: dict[str, int]

    def own_context(self) -> Context: ...

    def pending_calls(self) -> list[tuple[int, Handler, Nanos | None]]: ...

    def unsent(self) -> list[Message]: ...


class Tracer:
    """This one keeps nothing. The scheduler calls a tracer like this:

        context = tracer.adapt(name, context)         # for each node, before making it
        tracer.on_start(nodes, restored)
        for each round:
            for each call:
                tracer.calls += handler, source, began_ns, ended_ns, len(tracer.times)
                tracer.sent += the envelopes that it sent
            tracer.between_cycles()
        tracer.flush(None)                            # if a handler has raised

    The scheduler appends to the lists itself, since a method call for each would slow the control path.
    """

    def __init__(self) -> None:
        self.calls: list[object] | None = None
        self.sent: list[Envelope] | None = None
        """With None in either, nothing is appended to it."""
        self.times: list[Nanos] = []
        """Those that the nodes were told."""
        self.works_between_cycles = False

    def adapt(self, node: str, context: Context) -> Context:
        return context

    def on_start(self, nodes: Mapping[str, Node], restored: bool) -> None:
        """`restored`: the nodes were made from a checkpoint."""

    def on_orders(self, orders: Orders) -> None:
        pass

    def on_beat(self) -> None:
        pass

    def between_cycles(self) -> bool:
        """Do a little work now that no answer is awaited, and say whether that sent anything."""
        return False

    def flush(self, _: object) -> None:
        """Send all that is kept."""
