"""The world's node, driven one request at a time."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.random import Generator

from midstride.actors.policy import Problem
from midstride.config.load import Draft
from midstride.devices.device import Device, Sample
from midstride.learners.learner import Agent
from midstride.running.plan import PlanBuilder
from midstride.running.prepare import Setup, set_up
from midstride.runtime.arrays import Array, Arrays
from midstride.runtime.clocks.in_process import start_in_process
from midstride.runtime.durations import NEVER, SECOND, Nanos, nanos
from midstride.runtime.errors import RunFailed
from midstride.runtime.experience import Choice, Transition
from midstride.runtime.messages import TERMINATED, TRUNCATED, Beat, Command, Notice, Observation, Orders
from midstride.runtime.node import DRIVER, Context, Handler, Handover, NodeSpec
from midstride.runtime.rewards import restarted

_MOST_IDLE_PERIODS = 10**6


class _Absent:
    """Stands for the agent, which is the caller's, while the world is checked."""

    def begin_episode(self) -> None: ...
    def choose(self, weights: Arrays, state: Array, rng: Generator) -> Choice:
        return Choice(0)

    def observe(self, step: Transition) -> None: ...
    def train(self, rng: Generator) -> bool:
        return False

    def weights(self) -> Arrays:
        return {}

    save = weights

    def restore(self, saved: Arrays) -> None: ...


def absent(problem: Problem, rng: Generator) -> Agent:
    return Agent(_Absent(), _Absent())


def blind(observation: Any) -> float:
    return 0.0


def world_only(drafted: Draft) -> Draft:
    run = {key: value for key, value in drafted.tables.get("run", {}).items() if key == "clock"}
    others = {"agent": {"kind": f"{__name__}:absent"}, "perception": {"function": f"{__name__}:blind"}, "run": run}
    return Draft(drafted.name, {"world": drafted.tables.get("world", {})} | others, drafted.folder)


class _Cuttable:
    """A device whose episode the caller can end."""

    def __init__(self, device: Device) -> None:
        self._device, self.cut = device, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def reset(self, now: Nanos, rng: Generator) -> None:
        self.cut = False
        self._device.reset(now, rng)

    def read(self, now: Nanos) -> Sample | None:
        sample = self._device.read(now)
        return sample._replace(truncated=True) if sample and self.cut else sample


class Stepper:
    """After `reset` or `step`, call `work` when it is due, until `reply` is set."""

    def __init__(self, setup: Setup, now: Callable[[], Nanos]) -> None:
        self.reply: dict[str, Any] | None = None
        self._setup, self._now = setup, now
        self._worker: Any = None
        self._world: Any = None
        self._armed = self._pauses = 0
        self._stopping = False
        self.on_opening: Callable[[], None] = lambda: None
        """Called before the device is made."""
        self.notices: deque[str] = deque(maxlen=20)
        self._reward_base = self._reward_carried = 0.0
        """The next step's reward is the second, plus the growth of the total since it was the first."""
        self._context: Context
        self._reaction_s = 0.0
        self._newest: Observation | None = None
        self._given: Observation | None = None
        self._wanted: int | None = None
        """While resetting, the first episode that will do."""
        self._after_ns: Nanos | None = None
        """While stepping, when the command was given."""

    def reset(self, seed: int | None) -> None:
        """A seed makes a simulator anew, so that nothing of earlier episodes is left."""
        if self._worker is None or (seed is not None and not self._setup.problem.hardware):
            self._start()
        if seed is not None:
            self._rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        self.reply = self._given = self._after_ns = None
        self._wanted = self._newest.episode + 1 if self._newest else 0
        self._context.idle(self._look)

    def step(self, action: Any) -> None:
        given = self._given
        assert given is not None
        self.reply, self._after_ns = None, self._now()
        self._reaction_s = (self._after_ns - given.read_ns) / SECOND
        command = Command(given.episode, given.tick_ns, given.read_ns, action, True)
        self._context.at(0, lambda _: self._context.send(command))
        self._context.idle(self._look)

    def arm(self) -> None:
        self.reply = {}
        if self._worker:
            self._armed = self._world.gauges()["halt_number"]
            self._context.at(0, self._order)

    def pause(self) -> None:
        """Halt the device until `arm`."""
        if self._worker:
            self._pauses += 1
            self._context.at(0, self._order)

    def stop(self) -> None:
        """Halt the device for good. Call `work` until it is `done`, and then `close`."""
        self._stopping = True
        if self._worker:
            self._context.at(0, self._order)

    @property
    def done(self) -> bool:
        return self._worker is None or self._world.gauges()["done"]

    @property
    def power(self) -> str | None:
        return self._world.gauges()["power"] if self._world else None

    def work(self) -> Nanos:
        return self._worker.work() if self._worker else NEVER

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()

    def _start(self) -> None:
        self.close()
        self._newest = None
        self._armed = self._pauses = 0
        self.on_opening()
        plan = PlanBuilder(self._setup, wrap_device=self._wrap).plan(0)
        self._beat_ns, world = plan.beat_ns, plan.nodes["world"]

        def make_world(context: Context, handover: Handover) -> Any:
            self._rng, self._world = context.rng, world.make(context, handover)
            return self._world

        nodes = {
            "world": NodeSpec(DRIVER, world.inputs, world.outputs, make_world, NEVER),
            "caller": NodeSpec(
                DRIVER, (Observation, Beat, Notice), (Command, Orders), lambda context, _: _Caller(self, context), NEVER
            ),
        }
        self._worker = start_in_process(plan, nodes, self._now, lambda _: None)
        self._context.at(0, self._keep_ordering)

    def _wrap(self, device: Device) -> Any:
        self._device = _Cuttable(device)
        return self._device

    def _order(self, _: object) -> None:
        self._context.send(Orders({DRIVER: 0}, True, self._stopping, False, self._armed, 0, 0, [], pause=self._pauses))
        self._context.beat()  # which also empties the world's counts and timings

    def _keep_ordering(self, _: object) -> None:
        self._context.at(self._now() + self._beat_ns, self._keep_ordering)
        self._order(None)

    def _on_observation(self, observation: Observation) -> None:
        last, self._newest = self._newest, observation
        if (
            last
            and last.episode == observation.episode
            and restarted(last.reward_total, observation.reward_total, last.gaps, observation.gaps)
        ):
            self._reward_carried += last.reward_total - self._reward_base
            self._reward_base = 0.0
        self._look(None)

    def _look(self, _: object) -> None:
        """Reply, if the request can be answered."""
        newest, given = self._newest, self._given
        if self._wanted is not None:
            gauges = self._world.gauges()
            if gauges["needs_arming"]:
                advice = "Once it is clear to move, call env.unwrapped.arm()."
                self._wanted, self.reply = None, {"failure": f"The device is halted. {gauges['halted']} {advice}"}
                return
            if newest is None or gauges["halted"]:
                return
            if newest.ending:
                self._wanted = newest.episode + 1
                self._context.send(Command(newest.episode + 1, newest.tick_ns, newest.read_ns, None, False))
            elif newest.episode < self._wanted:
                self._device.cut = True
            else:
                self._wanted, self._given, self.reply = None, newest, {"observation": newest.value}
                self._reward_base, self._reward_carried = newest.reward_total, 0.0
        elif self._after_ns is not None and given and newest:
            if newest.episode == given.episode and (
                newest.ending or (newest is not given and newest.tick_ns >= self._after_ns)
            ):
                self._answer(given, newest, "")
            elif newest.episode != given.episode:
                self._answer(given, given._replace(ending=TRUNCATED), "The device was halted, and has been reset.")
            elif halted := self._world.gauges()["halted"]:
                self._answer(given, newest._replace(ending=TRUNCATED), halted)

    def _answer(self, before: Observation, after: Observation, halted: str) -> None:
        self._given, self._after_ns = after, None
        reward = self._reward_carried + (after.reward_total - self._reward_base)
        self._reward_base, self._reward_carried = after.reward_total, 0.0
        self.reply = {
            "observation": after.value,
            "reward": reward,
            "terminated": after.ending == TERMINATED,
            "truncated": after.ending == TRUNCATED,
            "info": {
                "elapsed_s": (after.tick_ns - before.tick_ns) / SECOND,
                "reaction_s": self._reaction_s,
                "expired": self._reaction_s >= (self._setup.experiment.world.expiry or 0),
                "halted": halted,
            },
        }


class _Caller:
    """The node through which a stepper hears and sends."""

    def __init__(self, stepper: Stepper, context: Context) -> None:
        stepper._context = context
        self.handlers: dict[type, Handler] = {
            Observation: stepper._on_observation,
            Beat: stepper._look,
            Notice: lambda notice: stepper.notices.append(notice.text),
        }

    def gauges(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        pass


def greeting(setup: Setup) -> dict[str, Any]:
    return {"device": setup.device_spec, "period_s": setup.problem.period_s}


class OnVirtualClock:
    """Time passes only within requests."""

    def __init__(self, drafted: Draft) -> None:
        self._stack, self._now_ns = ExitStack(), 0
        setup = self._stack.enter_context(set_up(drafted))
        self.greeting, self._stepper = greeting(setup), Stepper(setup, lambda: self._now_ns)
        self._patience_ns = _MOST_IDLE_PERIODS * nanos(setup.problem.period_s)

    def ask(self, request: str, *arguments: Any) -> dict[str, Any]:
        stepper = self._stepper
        if request == "reset" and arguments[0] is not None:
            self._now_ns = 0
        getattr(stepper, request)(*arguments)
        end_ns = self._now_ns + self._patience_ns
        while (due_ns := stepper.work()) < end_ns and stepper.reply is None:
            self._now_ns = max(due_ns, self._now_ns)
        if stepper.reply is None:
            raise RunFailed(f"The device gave no reading in {_MOST_IDLE_PERIODS:,} periods.")
        return stepper.reply

    def close(self) -> None:
        with self._stack:
            self._stepper.close()
