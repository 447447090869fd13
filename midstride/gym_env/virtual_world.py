"""A stepped world on the virtual clock, in the caller's own process."""

from contextlib import ExitStack

from midstride.config.load import Draft
from midstride.gym_env.requests import Argument, Method, WorldReply
from midstride.gym_env.stepper import Stepper
from midstride.running.prepare import set_up
from midstride.runtime.durations import nanos
from midstride.runtime.errors import RunFailed

_MOST_IDLE_PERIODS = 10**6


class VirtualWorld:
    """A `SteppedWorld` whose time passes only while it answers a request."""

    def __init__(self, drafted: Draft) -> None:
        self._stack = ExitStack()
        self._now_ns = 0
        setup = self._stack.enter_context(set_up(drafted))
        self._stepper = Stepper(setup, lambda: self._now_ns)
        self._timeout_ns = _MOST_IDLE_PERIODS * nanos(setup.problem.period_s)
        self.description = self._stepper.description

    def ask(self, method: Method, argument: Argument = None) -> WorldReply:
        stepper = self._stepper
        if method == "reset" and argument is not None:
            self._now_ns = 0  # a seeded episode must not depend on the time that has passed
        stepper.request(method, argument)
        deadline_ns = self._now_ns + self._timeout_ns
        while True:
            due_ns = stepper.work()
            if stepper.reply is not None:
                return stepper.reply
            if due_ns >= deadline_ns:
                raise RunFailed(f"The device gave no reading in {_MOST_IDLE_PERIODS:,} periods.")
            self._now_ns = max(due_ns, self._now_ns)

    def close(self) -> None:
        with self._stack:
            self._stepper.close()
