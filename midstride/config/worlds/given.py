"""`[world]` for a Gymnasium environment that a Python program gives as an object, a class or a factory."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Self

import gymnasium
from pydantic import Field, InstanceOf

from midstride.config.settings import Code
from midstride.config.usercode import load, refer_to
from midstride.config.usercode.portable import carrying, hash_of
from midstride.config.worlds.gym import GymSettings
from midstride.devices.sim.gym import GymEnv
from midstride.runtime.errors import BadInput, explain
from midstride.runtime.json_types import Tables

KIND = "object"
EnvironmentSource = GymEnv | Callable[..., GymEnv]
"""An environment, its class, or a function that makes one."""
MISSING = (
    "This experiment's environment was a Python object, which a run's folder does not keep. "
    "Give it again from Python, as in midstride.eval(folder, env=...) or midstride.resume(folder, env=...)."
)
_HARDWARE_NEEDS_A_FACTORY = (
    "If the run is killed, another process must make this environment anew to halt it. So with world.hardware, "
    "give a class or a function that is defined at the top level of a .py file."
)


class GivenEnvironment:
    """Makes copies of an environment as it was when it was given. The user's own is never stepped or closed."""

    def __init__(self, source: EnvironmentSource) -> None:
        self.name = _name_of(source)
        self._factory = None
        self._snapshot = None
        if not isinstance(source, gymnasium.Env) and not callable(source):
            raise BadInput(f"{source!r:.80} is no gymnasium.Env. Give one, its class, or a function that makes one.")
        if not isinstance(source, gymnasium.Env) and not _holds_an_environment(source):
            self._factory = source
            return
        from midstride.deploy.snapshots import Snapshot

        try:
            self._snapshot = Snapshot(source)
        except Exception as error:
            raise BadInput(self._cannot_copy(error)) from error

    def make(self, options: Tables) -> GymEnv:
        return _make(self._source(), options, self.name)

    def content_hash(self) -> str:
        """It changes with the environment's state, and with the user's code behind it."""
        return hash_of(self._source())

    def reference(self) -> str:
        """The `file.py:name` by which any process can make the environment, as hardware needs. Raises BadInput."""
        if inspect.isclass(self._factory) or inspect.isfunction(self._factory):
            try:
                return refer_to(self._factory)
            except BadInput:
                pass
        raise BadInput(_HARDWARE_NEEDS_A_FACTORY)

    def _source(self) -> object:
        if self._snapshot is None:
            return self._factory
        try:
            return self._snapshot.restore()
        except Exception as error:
            raise BadInput(self._cannot_copy(error)) from error

    def _cannot_copy(self, error: Exception) -> str:
        return (
            f"Each run needs its own copy of {self.name}, which cannot be copied ({type(error).__name__}: {error}). "
            "Close yours, and give a factory that makes a new one at each call, such as its class or `lambda: MyEnv()`."
        )


class GivenSettings(GymSettings):
    id: str
    """Only a name, for people."""
    given: InstanceOf[GivenEnvironment] | None = Field(default=None, exclude=True)
    """It is never stored."""
    factory: Code | None = None
    """In place of `given`, for hardware."""

    @contextmanager
    def staged(self) -> Iterator[Self]:
        if self.given and self.hardware:
            raise BadInput(_HARDWARE_NEEDS_A_FACTORY)
        yield self

    def load_code(self) -> None:
        if self.factory:
            load(self.factory)

    def make_environment(self) -> GymEnv:
        if self.given:
            with carrying(self._registrations):
                return self.given.make(self.options)
        if self.factory:
            return _make(load(self.factory), self.options, self.id)
        raise BadInput(f"{MISSING} To export or replay an mcts agent, which plans with it, train with agent.model.")


def world_table(source: EnvironmentSource | GivenEnvironment) -> Tables:
    """The keys of `[world]` that stand for the source."""
    given = source if isinstance(source, GivenEnvironment) else GivenEnvironment(source)
    return {"kind": KIND, "id": given.name, "given": given}


def given_in(tables: Tables) -> GivenEnvironment | None:
    given = tables.get("world", {}).get("given")
    return given if isinstance(given, GivenEnvironment) else None


def refer_to_hardware(tables: Tables) -> None:
    """Replace a given environment that is hardware by a reference to its factory. Raises BadInput."""
    given = given_in(tables)
    if given and tables["world"].get("hardware") is True:
        tables["world"]["factory"] = given.reference()
        del tables["world"]["given"]


def _make(source: object, options: Tables, name: str) -> GymEnv:
    if isinstance(source, gymnasium.Env):
        if options:
            raise BadInput(f"world.options are a factory's arguments, and {name} is already made. Give its class.")
        return source
    assert callable(source)
    try:
        made = source(**options)
    except Exception as error:
        raise BadInput(f"Cannot make {name}: {explain(error)}") from error
    if not isinstance(made, gymnasium.Env):
        raise BadInput(
            f"{name} gave {made!r:.80}, which is no gymnasium.Env. Return a single environment. "
            'A Device goes in an experiment, as in {"world": {"kind": MyDevice}}.'
        )
    return made


def _holds_an_environment(factory: object) -> bool:
    """Whether a factory may give out, or wrap, an environment that exists already, as `lambda: env` does."""
    held: list[object] = []
    if isinstance(factory, partial):
        held = [*factory.args, *factory.keywords.values()]
    elif inspect.isfunction(factory):
        variables = inspect.getclosurevars(factory)
        held = [*variables.nonlocals.values(), *variables.globals.values(), *(factory.__defaults__ or ())]
    return any(isinstance(value, gymnasium.Env) for value in held)


def _name_of(source: object) -> str:
    """Fit for a folder's name."""
    if isinstance(source, gymnasium.Env):
        source = type(source.unwrapped)
    name = getattr(source.func if isinstance(source, partial) else source, "__name__", "")
    return name if name.isidentifier() else "environment"
