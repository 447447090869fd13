"""The errors that reach users as a short message, without a traceback."""

import sysconfig
import traceback
from pathlib import Path


class BadInput(ValueError):
    """Something the user gave cannot work. The message names the cause and the fix. Exit status 2."""


class RunFailed(RuntimeError):
    """A run could not go on. What it had learned is saved. Exit status 1."""


class NeedsRestart(Exception):
    """Raised by a handler whose state is spoilt, to be replaced from its checkpoint. Other exceptions end the run."""


def check_format(what: object, found: object, known: int) -> None:
    """A stored file of a later format is refused, never guessed at."""
    if found not in range(1, known + 1):
        raise BadInput(f"{what} has format {found!r}; this midstride reads up to {known}. Upgrade midstride.")


def explain(error: BaseException) -> str:
    """One line: the exception, and the innermost place in the user's own code that it passed through."""
    if isinstance(error, BadInput | NeedsRestart | RunFailed):
        return str(error)
    libraries = (str(Path(__file__).parent.parent), sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries) and Path(frame.filename).is_file()]
    places = [f" ({frame.filename}, line {frame.lineno}, in {frame.name})" for frame in own or frames]
    what = f"{type(error).__name__}: {error}"
    if isinstance(error, SystemExit):
        what = f"sys.exit({'' if error.code is None else repr(error.code)}) was called"
    return f"{what}{places[-1] if places else ''}"
