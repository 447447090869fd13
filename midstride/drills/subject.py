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

from midstride.drills.notes import Kind, Notebook
from midstride.drills.witness import Witnessed
from midstride.driving import Drive
from midstride.launching import launch
from midstride.preparation import set_up
from midstride.rehearsal import rehearse
from midstride.runs import resume
from midstride.runtime.errors import BadInput, RunFailed
from midstride.runtime.faults import Fault
from midstride.runtime.store import EXPERIMENT, Store
from midstride.targets import draft


class _Liaison:
    def __init__(self, folder: Path, summaries: IO[bytes]) -> None:
        self._book, self._summaries = Notebook(folder), summaries
        self._obeying: threading.Thread | None = None

    def __call__(self, drive: Drive) -> None:
        if self._obeying is None:
            self._obeying = threading.Thread(target=self._obey, args=(drive,), daemon=True)
            self._obeying.start()
        saved = drive.store.checkpoints.details
        self.tell(drive.summary() | {"saved": saved["gauges"] if saved else None})

    def tell(self, summary: dict[str, object]) -> None:
        with suppress(BrokenPipeError):
            self._summaries.write(json.dumps(summary).encode() + b"\n")

    def _obey(self, drive: Drive) -> None:
        with open(0, "rb", buffering=0, closefd=False) as orders:  # a buffer's lock would be held at exit
            for order in map(json.loads, orders):
                if order == "arm":
                    drive.arm()
                else:
                    drive.inject(Fault(*order), lambda now: self._book.note(Kind.INJECTED, at_ns=now))
        drive.stop()


def _main(folder: Path, out: Path) -> None:
    """Only a drill that the user has armed starts this. A folder that holds a run is resumed as a user would."""
    liaison = _Liaison(folder, os.fdopen(os.dup(1), "wb", buffering=0))
    os.dup2(2, 1)  # the user's own code may print
    try:
        if out.exists():
            resume(out, arm=True, quiet=True, watch=liaison)
        else:
            with set_up(draft(folder / EXPERIMENT)) as setup, closing(Store(out)) as store:
                wiring = Witnessed(rehearse(setup, acting=True, learning=False), folder=folder)
                launch(wiring, store, "drill", quiet=True, watch=liaison)
    except (BadInput, RunFailed) as error:
        liaison.tell({"status": "failed", "cause": str(error)})
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    _main(*map(Path, sys.argv[1:]))
