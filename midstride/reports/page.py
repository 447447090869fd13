"""`report`: one HTML file that needs no connection and runs no script."""

import math
from collections.abc import Callable, Iterable, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

from midstride.config.destinations import check_destination
from midstride.reports import sections, timing_sections
from midstride.reports.charts import Markup, paragraph, swatch, table
from midstride.reports.evidence import Evidence, gather
from midstride.reports.verdicts import is_it_learning, was_it_on_time
from midstride.runtime.errors import BadInput
from midstride.runtime.recording.mcap_files import missing_start
from midstride.runtime.storage.files import Folder, replace
from midstride.runtime.storage.run_folder import REPORT

Subject = TypeVar("Subject")
COMPARISON = "comparison.html"
MOST_RUNS = 32
_LONGEST_TEXT = 20_000


def report(*folders: Folder, out: Folder | None = None) -> Path:
    """Write the report of one run, or of several side by side, and return its path.

    `out` defaults to `report.html` in the run's folder, or for several to `comparison.html` in the current one.
    """
    given = [Path(folder).expanduser() for folder in folders]
    paths = list({path.resolve(): path for path in given}.values())  # each folder once
    if not 0 < len(paths) <= MOST_RUNS:
        raise BadInput(f"Give from 1 to {MOST_RUNS} run folders. To compare more, use `midstride sweep`.")
    runs = []
    refusals = []
    for path, name in zip(paths, _names(paths), strict=True):
        try:
            runs.append(gather(path, name))
        except BadInput as refusal:
            refusals.append(str(refusal))
    if not runs:
        raise BadInput("\n".join(refusals))
    default = paths[0] / REPORT if len(paths) == 1 else Path(COMPARISON)
    target = Path(out).expanduser() if out else default
    if target.is_dir():
        target /= REPORT
    check_destination(target, ".html", "A report is HTML")
    try:
        replace(target, _page(runs, refusals).encode(errors="replace"), durable=False)
    except OSError as error:
        raise BadInput(f"Cannot write {target}: {error.strerror}. Give another place with --out.") from None
    return target


def _names(paths: Sequence[Path]) -> list[str]:
    """The shortest endings that tell the folders apart."""
    all_parts = [path.resolve().parts for path in paths]
    depth = 1
    while len({parts[-depth:] for parts in all_parts}) < len(all_parts):
        depth += 1
    return [str(Path(*parts[-depth:])) for parts in all_parts]


def _page(runs: Sequence[Evidence], refusals: Sequence[str]) -> str:
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs compared"
    facts = [sections.facts(run) for run in runs]
    names = dict.fromkeys(name for known in facts for name in known)
    header = ["", *(Markup(swatch(index, run.name)) for index, run in enumerate(runs))] if len(runs) > 1 else []
    body = [
        f"<h1>{escape(title)}</h1>",
        *(paragraph(f"Left out: {refusal}", "trouble") for refusal in refusals),
        _each(runs, _verdicts, "grid2 verdicts"),
        *(
            paragraph(f"{run.name}: {text}" if len(runs) > 1 else text, kind)
            for run in runs
            for text, kind in _remarks(run)
        ),
        table(header, [[name, *(known.get(name, "") for known in facts)] for name in names], "facts"),
    ]
    for heading, content in (
        ("Learning", _grid(sections.learning, runs)),
        ("Reaction time", _grid(timing_sections.reaction, runs)),
        ("Reaction time by stage", _each(runs, timing_sections.stages)),
        ("Timeline", _each(runs, timing_sections.timeline)),
        ("Missed ticks", _each(runs, timing_sections.missed)),
        ("Weights", _grid(sections.weights, runs)),
        ("Faults and restarts", _each(runs, sections.faults)),
        ("The agent", _each(runs, sections.agent)),
        ("Current and temperature", _each(runs, sections.motors)),
        ("The device's errors and counts", _each(runs, sections.device)),
        ("Experiment", _each(runs, _experiment)),
    ):
        if content:
            body.append(f"<section><h2>{escape(heading)}</h2>{content}</section>")
    style = files("midstride.reports").joinpath("style.css").read_text("utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">\n"""
        f"<title>{escape(title)}: midstride</title>\n<style>\n{style}</style></head>\n<body>\n"
        + "\n".join(filter(None, body))
        + "\n</body></html>\n"
    )


def _grid(section: Callable[[Subject], Iterable[str]], subject: Subject, kind: str = "grid2") -> str:
    """The section's pieces side by side, or "" if it has none. Damaged files spoil only their own section."""
    try:
        content = "".join(section(subject))
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        content = paragraph("This part cannot be shown: the run's files are damaged.", "trouble")
    return f'<div class="{kind}">{content}</div>' if content else ""


def _each(runs: Sequence[Evidence], section: Callable[[Evidence], Iterable[str]], kind: str = "grid2") -> str:
    """A column for each run."""
    if len(runs) == 1:
        return _grid(section, runs[0], kind)
    contents = [_grid(section, run, kind) for run in runs]
    columns = "".join(
        f"<div><h3>{swatch(index, run.name)}</h3>{content}</div>"
        for index, (run, content) in enumerate(zip(runs, contents, strict=True))
        if content
    )
    return f'<div class="grid2">{columns}</div>' if columns else ""


def _verdicts(run: Evidence) -> Iterable[str]:
    for question, judge in (("Is it learning?", is_it_learning), ("Was it on time?", was_it_on_time)):
        tone, answer, evidence = judge(run)
        headline = f"<p>{question} <b>{escape(answer)}</b></p>"
        yield f'<div class="verdict {tone}">{headline}{paragraph(evidence, "plain")}</div>'


def _remarks(run: Evidence) -> Iterable[tuple[str, str]]:
    """What to say below the verdicts, each with its CSS class."""
    if cause := run.summary.get("cause"):
        yield f"The run failed. {cause}"[:_LONGEST_TEXT], "trouble"
    if below := run.summary.get("below_best"):
        yield str(below)[:_LONGEST_TEXT], "trouble"
    if math.isinf(run.unrecorded_s):
        yield "The recording was dropped, to leave room for checkpoints on a full disk.", "note"
    elif run.unrecorded_s:
        yield f"{missing_start(run.unrecorded_s)} This report covers the whole run.", "note"
    if run.troubles:
        yield f"{' '.join(run.troubles)} This report shows the rest.", "trouble"
    if notes := run.setting("run", "notes"):
        yield str(notes)[:_LONGEST_TEXT], "notes"


def _experiment(run: Evidence) -> Iterable[str]:
    if run.experiment:
        text = escape(run.experiment[:_LONGEST_TEXT])
        yield f"<details><summary>experiment.toml</summary><pre>{text}</pre></details>"
