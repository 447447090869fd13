"""What commands show while the user waits, and the tables of sweeps and studies."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

_LINE_EVERY_S = 5.0
_UNNOTICED_S = 2.5
"""A wait shorter than this needs no explanation."""


@contextmanager
def preparing(quiet: bool) -> Iterator[None]:
    """Explain a long wait before a run. A terminal also gets the time so far, until the wait is over."""
    message = "Preparing. A first run compiles, for up to half a minute."
    console = Console(stderr=True, quiet=quiet, highlight=False)
    columns = (TextColumn(message), BarColumn(10), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4)
    bar.add_task(message, total=None)
    timer = threading.Timer(_UNNOTICED_S, bar.start if console.is_interactive else lambda: console.print(message))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        bar.live.stop()


@contextmanager
def counting(title: str, total: int, done: int, quiet: bool) -> Iterator[Callable[[str], None]]:
    """Show how many of `total` runs are done: as a bar in a terminal, and as occasional lines in a log.

    Yields a function to call after each run, with a line to print or "".
    """
    console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True)
    columns = (TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    console.print(f"{title}: {total} runs" + (f", of which {done} are kept from before" if done else ""))
    with Progress(*columns, TimeRemainingColumn(), console=console, disable=quiet or not console.is_terminal) as bar:
        task = bar.add_task(title, total=total, completed=done)
        shown_s = time.monotonic()

        def advance(news: str) -> None:
            nonlocal done, shown_s
            done += 1
            bar.advance(task)
            if news:
                console.print(news)
            if not console.is_terminal and (done == total or time.monotonic() - shown_s > _LINE_EVERY_S):
                shown_s = time.monotonic()
                console.print(f"{title}: {done} of {total} runs done")

        yield advance


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """In Markdown, padded so that it also reads well in a terminal."""
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)
