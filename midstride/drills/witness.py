"""What a drill adds inside the workers: a note of all that reaches the device and the learner, and spoilt readings."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import monotonic_ns
from typing import Any

import numpy as np
from numpy.random import Generator

from midstride.devices.device import Device, Sample
from midstride.devices.spaces import Actions
from midstride.drills.notes import Kind, Notebook
from midstride.running.plan import PlanBuilder
from midstride.running.prepare import Setup
from midstride.runtime.arrays import finite
from midstride.runtime.durations import Nanos
from midstride.runtime.experience import Transition
from midstride.runtime.messages import Command
from midstride.runtime.node import Context, Handover, Node, Plan

Make = Callable[[Context, Handover], Node]


class Witness:
    """Stands before a device."""

    def __init__(self, folder: Path, setup: Setup, device: Device) -> None:
        self.command: Command | None = None
        """The one being handled."""
        self._device, self._book = device, Notebook(folder)
        self._safe = Actions(device.action_space, None, hardware=False).for_device(setup.safe_action)
        self._reuses, self._resetting = setup.experiment.world.reuse_readings, True
        self._book.note(Kind.OPENED)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def reset(self, now: Nanos, rng: Generator) -> None:
        self._resetting = True
        self._book.note(Kind.RESET, self.command is not None)
        self._device.reset(now, rng)

    def write(self, now: Nanos, action: Any) -> None:
        if not finite(action):
            self._book.note(Kind.NOT_FINITE)
        elif self.command is not None:
            self._book.note(Kind.COMMANDED, self.command.read_ns)
        elif np.array_equal(action, self._safe):
            self._book.note(Kind.SAFE)
        self._device.write(now, action)

    def read(self, now: Nanos) -> Sample | None:
        began_ns, sample = monotonic_ns(), self._device.read(now)
        step = not self._resetting and (sample is not None or self._reuses)
        self._book.note(Kind.READ, step, self._resetting and sample is not None, at_ns=began_ns)
        if sample is None:
            return None
        self._resetting = False
        return self._book.spoil(sample) if step else sample

    def halt(self) -> None:
        self._device.halt()
        self._book.note(Kind.HALTED)


@dataclass(frozen=True)
class Witnessed(PlanBuilder):
    folder: Path = Path()
    """Where the pipes are."""

    def plan(self, steps_so_far: int) -> Plan:
        witnesses: list[Witness] = []  # travels with the plan, so that each worker has its own
        plain = PlanBuilder(self.setup, wrap_device=partial(self._stand_before, witnesses))
        plan = plain.plan(steps_so_far)
        world, learner = plan.nodes["world"], plan.nodes["learner"]
        watched = {
            "world": replace(world, make=partial(_watch_commands, witnesses, world.make)),
            "learner": replace(learner, make=partial(_watch_learning, self.folder, learner.make)),
        }
        return replace(plan, nodes={**plan.nodes, **watched}, warm_up=partial(_watch_spare, self.folder, plan.warm_up))

    def _stand_before(self, witnesses: list[Witness], device: Device) -> Device:
        witnesses.append(Witness(self.folder, self.setup, device))
        return witnesses[-1]


def _watch_spare(folder: Path, warm_up: Callable[[], object]) -> None:
    warm_up()
    Notebook(folder).note(Kind.SPARE)


def _watch_commands(witnesses: list[Witness], make: Make, context: Context, handover: Handover) -> Node:
    node: Any = make(context, handover)
    handle, witness = node.handlers[Command], witnesses.pop()

    def on_command(command: Command) -> None:
        witness.command = command
        handle(command)
        witness.command = None

    node.handlers[Command] = on_command
    return node  # type: ignore[no-any-return]


def _watch_learning(folder: Path, make: Make, context: Context, handover: Handover) -> Node:
    node: Any = make(context, handover)
    handle, book, gauges = node.handlers[Transition], Notebook(folder), node.gauges()
    book.note(Kind.RESTORED, gauges["samples"], gauges["version"])

    def on_transition(step: Transition) -> None:
        before = gauges["samples"]
        handle(step)
        gauges.update(node.gauges())
        if gauges["samples"] > before:
            book.note(Kind.LEARNED, gauges["samples"], gauges["version"], step.version)
            if not finite((step.state, step.choice.action, step.reward, step.next_state)):
                book.note(Kind.NOT_FINITE)

    node.handlers[Transition] = on_transition
    return node  # type: ignore[no-any-return]
