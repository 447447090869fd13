"""The user's own code. This module loads what a reference such as "world.py:Arm" or "rig.world:Arm" names.

`project` finds all the files behind an experiment's references, and `watching` adds those that only running it shows.
`imports` keeps a run on the sources that it began with, and `upload` packs them for the other hosts of a cluster.
"""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from midstride.config.usercode.imports import FILE_MODULE, source_of
from midstride.deploy.cluster.code_upload import mirrored
from midstride.runtime.errors import BadInput, explain

importing: ContextVar[Path | None] = ContextVar("importing", default=None)
"""The user's file whose top level is running now."""


def anchor(reference: str, folder: Path) -> str:
    """Make the file in `file.py:name` absolute, so that the reference holds in workers."""
    source, _, name = map(str.strip, reference.rpartition(":"))
    if not source or not name.isidentifier():
        raise BadInput(f'{reference!r} does not name code. Write "my_file.py:name" or "my_module:name".')
    return f"{locate(source, folder)}:{name}"


def locate(source: str, folder: Path) -> str:
    """A file's absolute path, or a module's name as it is."""
    return str((folder / Path(source).expanduser()).resolve()) if source.endswith(".py") else source


def refer_to(code: Callable[..., object]) -> str:
    """The reference by which a worker finds a class or function."""
    module = sys.modules[code.__module__]
    if code.__qualname__.isidentifier() and getattr(module, "__file__", None):
        source = module.__name__ if module.__package__ else inspect.getfile(module)
        return f"{source}:{code.__name__}"
    raise BadInput(f"Workers cannot import {code.__qualname__}. Define it at the top level of a .py file.")


def load(reference: str) -> Any:
    """The class, function or other object that a reference names. Raises BadInput."""
    source, _, name = reference.rpartition(":")
    module = import_source(source)
    if not hasattr(module, name):
        raise BadInput(f"{source} defines no {name!r}. Check the name after the colon.")
    return getattr(module, name)


def import_source(source: str) -> ModuleType:
    """Import a file, or a module that is installed or in the working folder."""
    try:
        if source.endswith(".py"):
            return _import_file(Path(source))
        _add_to_search_path(Path.cwd())
        return importlib.import_module(source)
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"Cannot import {source}: {explain(error)}") from error


def _add_to_search_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_file(original: Path) -> ModuleType:
    path = mirrored(original)
    if not path.is_file():
        raise BadInput(f"There is no file {path}. Paths in an experiment file are relative to that file.")
    # The name follows the contents, so that a long-lived process sees edits between runs.
    source = source_of(path)
    name = f"{FILE_MODULE}{path.stem}_{hashlib.sha256(source).hexdigest()[:12]}"
    if name not in sys.modules or sys.modules[name].__file__ != str(path):
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        _add_to_search_path(path.parent)
        token = importing.set(path)
        try:
            exec(compile(source, path, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            importing.reset(token)
    return sys.modules[name]
