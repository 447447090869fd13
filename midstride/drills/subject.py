"""The run under a drill. It has a process of its own, so that its driver can be killed too.

It takes orders on standard input, and gives its summary on standard output, a line of JSON each. It stops in good
order when its input ends, so it never outlives the drill.
"""

import json
import os
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

from midstride.config.load import draft
from midstride.drills.notes import Kind, Notebook
from midstride.drills.witness import Witnessed
from midstride.running.api import resume
from midstride.running.dry_run import dry_run
from midstride.running.launch import launch
from midstride.running.prepare import set_up
from midstride.running.session import Session
from midstride.runtime.errors import BadInput, RunFailed
from midstride.runtime.faults import Fault
from midstride.runtime.storage.run_folder import EXPERIMENT
from midstride.runtime.storage.store import Store


class _Liaison:
    def __init__(self, folder: Path, summaries: IO[bytes]) -> None:
        self._book, self._summaries = Notebook(folder), summaries
        self._obeying: threading.Thread | None = None

    def __call__(self, session: Session) -> None:
        if self._obeying is None:
            self._obeying = threading.Thread(target=self._obey, args=(session,), daemon=True)
            self._obeying.start()
        saved = session.store.checkpoints.details
        self.tell(session.summary() | {"saved": saved["gauges"] if saved else None})

    def tell(self, summary: dict[str, object]) -> None:
        with suppress(BrokenPipeError):
            self._summaries.write(json.dumps(summary).encode() + b"\n")

    def _obey(self, session: Session) -> None:
        with open(0, "rb", buffering=0, closefd=False) as orders:  # a buffer's lock would be held at exit
            for order in map(json.loads, orders):
                if order == "arm":
                    session.arm()
                else:
                    session.inject(Fault(*order), lambda now: self._book.note(Kind.INJECTED, at_ns=now))
        session.stop()


def _main(folder: Path, out: Path) -> None:
    """Only a drill that the user has armed starts this. A folder that holds a run is resumed as a user would."""
    liaison = _Liaison(folder, os.fdopen(os.dup(1), "wb", buffering=0))
    os.dup2(2, 1)  # the user's own code may print
    try:
        if out.exists():
            resume(out, arm=True, quiet=True, watch=liaison)
        else:
            with set_up(draft(folder / EXPERIMENT)) as setup, closing(Store(out)) as store:
                builder = Witnessed(dry_run(setup, acting=True, learning=False), folder=folder)
                launch(builder, store, "drill", quiet=True, watch=liaison)
    except (BadInput, RunFailed) as error:
        liaison.tell({"status": "failed", "cause": str(error)})
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
