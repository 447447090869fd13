"""The process of the run that is drilled. It is apart from the drill's, so that its driver can be killed too.

It takes orders on standard input, and gives its summary on standard output, a line of JSON each. An order is "arm", or
the fields of a Fault. It stops in good order when its input ends, so it never outlives the drill.
"""

import json
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

from midstride.config.load import draft
from midstride.drills.events import Event, EventKind, WorkerPipes
from midstride.drills.probes import ProbedPlanBuilder
from midstride.running.api import resume
from midstride.running.dry_run import dry_run
from midstride.running.launch import launch
from midstride.running.prepare import set_up
from midstride.running.session import Session
from midstride.runtime.errors import BadInput, RunFailed
from midstride.runtime.faults import Fault
from midstride.runtime.storage.run_folder import EXPERIMENT
from midstride.runtime.storage.store import Store


class _DrillConnection:
    """Sends the run's summary to the drill, and carries out its orders."""

    def __init__(self, folder: Path, output: IO[bytes]) -> None:
        self._pipes = WorkerPipes(folder)
        self._output = output
        self._order_thread: threading.Thread | None = None

    def watch(self, session: Session) -> None:
        """The summary gains `saved`: the learner's gauges at its newest checkpoint."""
        if self._order_thread is None:
            self._order_thread = threading.Thread(target=self._follow_orders, args=(session,), daemon=True)
            self._order_thread.start()
        details = session.store.checkpoints.details
        self.send({**session.summary(), "saved": details["gauges"] if details else None})

    def send(self, summary: Mapping[str, object]) -> None:
        with suppress(BrokenPipeError):
            self._output.write(json.dumps(summary).encode() + b"\n")

    def _follow_orders(self, session: Session) -> None:
        with open(0, "rb", buffering=0, closefd=False) as orders:  # a buffer's lock would be held at exit
            for order in map(json.loads, orders):
                if order == "arm":
                    session.arm()
                else:
                    session.inject(Fault(*order), lambda now_ns: self._pipes.send(Event(EventKind.INJECTED, now_ns)))
        session.stop()


def _main(folder: Path, out: Path) -> None:
    """Run the experiment in `folder`, with probes. If `out` holds a run already, resume that as a user would.

    Only a drill that the user has armed starts this.
    """
    drill = _DrillConnection(folder, os.fdopen(os.dup(1), "wb", buffering=0))
    os.dup2(2, 1)  # what the user's own code prints goes to standard error
    try:
        if out.exists():
            resume(out, arm=True, quiet=True, watch=drill.watch)
        else:
            with set_up(draft(folder / EXPERIMENT)) as setup, closing(Store(out)) as store:
                builder = ProbedPlanBuilder(dry_run(setup, acting=True, learning=False), folder=folder)
                launch(builder, store, "drill", quiet=True, watch=drill.watch)
    except (BadInput, RunFailed) as error:
        drill.send({"status": "failed", "cause": str(error)})
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    _main(Path(sys.argv[1]), Path(sys.argv[2]))
