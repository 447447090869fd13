"""Nodes in the caller's own thread, with no supervisor and no links."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from midstride.runtime.durations import Nanos
from midstride.runtime.node import DRIVER, Handover, NodeSpec, Plan
from midstride.runtime.worker import Worker


def start_in_process(
    plan: Plan, nodes: Mapping[str, NodeSpec], now: Callable[[], Nanos], spend: Callable[[Nanos], None]
) -> Worker:
    """A started worker that holds all of `nodes`, wherever they were placed. Their exceptions reach the caller."""
    together = replace(plan, nodes={name: replace(placed, worker=DRIVER) for name, placed in nodes.items()})
    worker = Worker(DRIVER, together, {DRIVER: 0}, now, spend, lambda *_: None)
    worker.start(Handover())
    return worker
