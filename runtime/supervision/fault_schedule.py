"""The supervisor's side of fault injection: it begins each fault when it is due, and ends it."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count

from midstride.runtime.durations import Nanos
from midstride.runtime.faults import Fault
from midstride.runtime.node import Context
from midstride.runtime.storage.store import Store
from midstride.runtime.supervision.liveness import Host


class FaultSchedule:
    """Other threads may append to `requested`: a fault, and a function to tell when it was injected."""

    def __init__(self, faults: Sequence[Fault], store: Store, roster: Mapping[str, int]) -> None:
        self.requested: deque[tuple[Fault, Callable[[Nanos], None]]] = deque()
        self.ordered: dict[int, tuple[int, str, int, str, Nanos, float]] = {}
        """By number, the faults that workers inflict on themselves, as `Orders.faults` lists them."""
        self.closed = False
        """Set it once the run is ending."""
        self._faults = faults
        self._store = store
        self._roster = roster
        self._numbers = count()

    def attach(self, context: Context, host: Host, send_orders: Callable[[], None]) -> None:
        self._context = context
        self._host = host
        self._send_orders = send_orders

    def begin(self) -> None:
        """Call it when the world starts."""
        now = self._context.now()
        for fault in self._faults:
            self._context.at(now + fault.at_ns, partial(self._inject, fault))

    def inject_requested(self) -> None:
        while self.requested:
            fault, tell = self.requested.popleft()
            tell(self._context.now())
            self._inject(fault, None)

    def _inject(self, fault: Fault, _: object) -> None:
        if self.closed:
            return
        end_ns = self._context.now() + fault.duration_ns
        self._store.notice(f"Injected fault: {fault.kind} {fault.worker}".rstrip() + ".")
        if fault.kind == "kill":
            self._host.kill(fault.worker)
        elif fault.kind == "freeze":
            self._host.freeze(fault.worker, fault.duration_ns)
        elif fault.kind.startswith("disk"):
            self._store.injected.append(fault.kind)
            self._context.at(end_ns, lambda _: self._store.injected.remove(fault.kind))
        else:
            number, incarnation = next(self._numbers), self._roster[fault.worker]
            self.ordered[number] = (number, fault.worker, incarnation, fault.kind, fault.duration_ns, fault.amount)
            self._context.at(end_ns, partial(self._withdraw, number))
            self._send_orders()

    def _withdraw(self, number: int, _: Nanos) -> None:
        del self.ordered[number]
