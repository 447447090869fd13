"""What a drill adds inside the workers: probes that report all that reaches the device and the learner."""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import monotonic_ns

import numpy as np
from numpy.random import Generator

from midstride.devices.device import Device, Sample, SpaceValue
from midstride.devices.spaces import Actions
from midstride.devices.wrappers import DeviceWrapper
from midstride.drills.events import Event, EventKind, WorkerPipes
from midstride.running.plan import PlanBuilder
from midstride.running.prepare import Setup
from midstride.runtime.arrays import finite
from midstride.runtime.durations import Nanos
from midstride.runtime.experience import Transition
from midstride.runtime.messages import Command
from midstride.runtime.node import Context, Handler, Handover, Node, Plan

MakeNode = Callable[[Context, Handover], Node]


class ProbedDevice(DeviceWrapper):
    """Sends an event for each call of a device, and corrupts a sample when the drill orders it."""

    def __init__(self, device: Device, setup: Setup, folder: Path) -> None:
        super().__init__(device)
        self.command: Command | None = None
        """The command that the world is handling now."""
        self._pipes = WorkerPipes(folder)
        self._safe_value = Actions(device.action_space, None, hardware=False).for_device(setup.safe_action)
        self._reuses_readings = setup.experiment.world.reuse_readings
        self._resetting = True
        self._pipes.send(Event(EventKind.OPENED, monotonic_ns()))

    def reset(self, now: Nanos, rng: Generator) -> None:
        self._resetting = True
        self._pipes.send(Event(EventKind.RESET, monotonic_ns(), by_command=self.command is not None))
        self.wrapped.reset(now, rng)

    def write(self, now: Nanos, action: SpaceValue) -> object:
        if not finite(action):
            self._pipes.send(Event(EventKind.NOT_FINITE, monotonic_ns()))
        elif self.command is not None:
            self._pipes.send(Event(EventKind.COMMANDED, monotonic_ns(), reading_ns=self.command.read_ns))
        elif np.array_equal(action, self._safe_value):
            self._pipes.send(Event(EventKind.SAFE, monotonic_ns()))
        return self.wrapped.write(now, action)

    def read(self, now: Nanos) -> Sample | None:
        began_ns = monotonic_ns()
        sample = self.wrapped.read(now)
        is_step = not self._resetting and (sample is not None or self._reuses_readings)
        ends_reset = self._resetting and sample is not None
        self._pipes.send(Event(EventKind.READ, began_ns, is_step=is_step, ends_reset=ends_reset))
        if sample is None:
            return None
        self._resetting = False
        return self._pipes.corrupt_if_ordered(sample) if is_step else sample

    def halt(self) -> None:
        self.wrapped.halt()
        self._pipes.send(Event(EventKind.HALTED, monotonic_ns()))


@dataclass(frozen=True)
class ProbedPlanBuilder(PlanBuilder):
    """Builds the usual plan, with probes on the world, the learner and the spare process."""

    folder: Path = Path()
    """Where the pipes are."""

    def plan(self, steps_so_far: int) -> Plan:
        world_probe = _WorldProbe(self.setup, self.folder)  # each worker gets a copy of its own, with the plan
        plan = PlanBuilder(self.setup, wrap_device=world_probe.wrap_device).plan(steps_so_far)
        world, learner = plan.nodes["world"], plan.nodes["learner"]
        probed = {
            "world": replace(world, make=partial(world_probe.make_node, world.make)),
            "learner": replace(learner, make=partial(_make_probed_learner, self.folder, learner.make)),
        }
        warm_up = partial(_warm_up_and_report, self.folder, plan.warm_up)
        return replace(plan, nodes={**plan.nodes, **probed}, warm_up=warm_up)


class _WorldProbe:
    """Wraps the world's device, and tells it which command, if any, is behind each call."""

    def __init__(self, setup: Setup, folder: Path) -> None:
        self._setup = setup
        self._folder = folder

    def wrap_device(self, device: Device) -> Device:
        self._device = ProbedDevice(device, self._setup, self._folder)
        return self._device

    def make_node(self, make: MakeNode, context: Context, handover: Handover) -> Node:
        node = make(context, handover)  # which calls `wrap_device`
        handle = node.handlers[Command]

        def on_command(command: Command) -> None:
            self._device.command = command
            handle(command)
            self._device.command = None

        _replace_handler(node, Command, on_command)
        return node


def _make_probed_learner(folder: Path, make: MakeNode, context: Context, handover: Handover) -> Node:
    node = make(context, handover)
    handle = node.handlers[Transition]
    pipes = WorkerPipes(folder)
    gauges = dict(node.gauges())
    pipes.send(Event(EventKind.RESTORED, monotonic_ns(), samples=gauges["samples"], version=gauges["version"]))

    def on_transition(step: Transition) -> None:
        samples_before = gauges["samples"]
        handle(step)
        gauges.update(node.gauges())
        samples, version = gauges["samples"], gauges["version"]
        if samples == samples_before:  # the learner has refused it
            return
        pipes.send(
            Event(EventKind.LEARNED, monotonic_ns(), samples=samples, version=version, actor_version=step.version)
        )
        if not finite((step.state, step.choice.action, step.reward, step.next_state)):
            pipes.send(Event(EventKind.NOT_FINITE, monotonic_ns()))

    _replace_handler(node, Transition, on_transition)
    return node


def _replace_handler(node: Node, kind: type, handler: Handler) -> None:
    """The worker reads a node's handlers only once the node has been made."""
    handlers = node.handlers
    assert isinstance(handlers, MutableMapping)
    handlers[kind] = handler


def _warm_up_and_report(folder: Path, warm_up: Callable[[], object]) -> None:
    warm_up()
    WorkerPipes(folder).send(Event(EventKind.SPARE, monotonic_ns()))
