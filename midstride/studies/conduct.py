"""`study`: runs one of the studies, and writes its table and plot."""

import json
from importlib import import_module
from pathlib import Path

from midstride.config.spelling import word
from midstride.deploy.cluster.connect import joined
from midstride.runtime.errors import BadInput
from midstride.runtime.storage.files import Folder
from midstride.studies import NAMES
from midstride.studies.lab import Lab, Study


def study(
    name: str,
    *,
    quick: bool = False,
    full: bool = False,
    wall: bool = True,
    out: Folder | None = None,
    jobs: int | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> Study:
    """Write `table.md`, `study.json` and `plot.png`, by default in `runs/study-NAME-SIZE`. Finished runs are reused.

    `quick` only shows that the study works, and `full` is the paper's size. `wall=False` leaves out the confirmations
    on the wall clock. Raises BadInput or RunFailed; a finding that does not appear is reported in the result.
    """
    name = word(name)
    if name not in NAMES:
        raise BadInput(f"There is no study {name!r}. Use one of: {', '.join(NAMES)}.")
    if quick and full:
        raise BadInput("Give --quick or --full, not both.")
    size = "full" if full else "default"
    if quick:
        size = "quick"
        if jobs is None:
            jobs = 1  # starting Ray would take longer than the runs
    module = import_module(f"midstride.studies.{name.replace('-', '_')}")
    folder = Path(out).expanduser() if out else Path("runs", f"study-{name}-{size}")
    lab = Lab(name, (module.__doc__ or name).splitlines()[0], size, folder, wall, jobs, quiet)
    with joined(address):
        module.conduct(lab)
    (folder / "table.md").write_text(lab.study.markdown() + "\n", encoding="utf-8")
    (folder / "study.json").write_text(json.dumps(lab.study.as_json(), indent=2))
    lab.figure.savefig(folder / "plot.png", dpi=90)
    return lab.study
