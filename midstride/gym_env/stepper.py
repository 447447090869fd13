"""Drives the world's node one request at a time, in place of both the agent and the supervisor."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from midstride.devices.device import Device, Sample
from midstride.devices.wrappers import DeviceWrapper
from midstride.gym_env.requests import Argument, Method, WorldReply
from midstride.running.plan import PlanBuilder
from midstride.running.prepare import Setup
from midstride.runtime.arrays import Action
from midstride.runtime.clocks.in_process import start_in_process
from midstride.runtime.durations import NEVER, SECOND, Nanos
from midstride.runtime.messages import TERMINATED, TRUNCATED, Beat, Command, Fields, Notice, Observation, Orders
from midstride.runtime.node import DRIVER, Context, Handler, Handover, Node, NodeSpec
from midstride.runtime.rewards import restarted
from midstride.runtime.worker import Worker


class _TruncatableDevice(DeviceWrapper):
    """Ends its episode at the next reading once `truncate` is set."""

    truncate = False

    def reset(self, now: Nanos, rng: Generator) -> None:
        self.truncate = False
        self.wrapped.reset(now, rng)

    def read(self, now: Nanos) -> Sample | None:
        sample = self.wrapped.read(now)
        if sample is not None and self.truncate:
            return sample._replace(truncated=True)
        return sample


@dataclass
class _CallerNode:
    """The node through which a stepper receives the world's messages."""

    handlers: Mapping[type, Handler]

    def gauges(self) -> Fields:
        return {}

    def close(self) -> None:
        pass


class _StepReward:
    """Turns the running total of an episode's reward into the reward since the caller's last observation."""

    def __init__(self, total: float = 0.0) -> None:
        self._total_before = total
        self._carried = 0.0

    def carry_over(self, total: float) -> None:
        """The total had reached this, and has now restarted from 0, as it does after a huge reward."""
        self._carried += total - self._total_before
        self._total_before = 0.0

    def up_to(self, total: float) -> float:
        return self._carried + (total - self._total_before)


class Stepper:
    """Holds the world, and answers requests about it. It has no loop of its own:

    stepper.request("step", action)
    while stepper.reply is None:
        sleep_until(stepper.work())
    """

    def __init__(self, setup: Setup, now: Callable[[], Nanos], before_opening: Callable[[], None] | None = None):
        """`before_opening` is called each time the device is about to be made. The first `reset` makes it."""
        self.reply: WorldReply | None = None
        self.notices: deque[str] = deque(maxlen=20)
        self.description: WorldReply = {"device_spec": setup.device_spec, "period_s": setup.problem.period_s}
        self._setup = setup
        self._now = now
        self._before_opening = before_opening
        self._worker: Worker | None = None
        self._world: Node | None = None
        self._armed_halt_number = 0
        self._pause_number = 0
        self._stopping = False
        self._reward = _StepReward()
        self._reaction_s = 0.0
        self._newest: Observation | None = None
        self._returned: Observation | None = None
        """The last observation that the caller got."""
        self._wanted_episode: int | None = None
        """During a reset, the first episode that will do."""
        self._commanded_ns: Nanos | None = None
        """During a step, when its command was given."""

    def request(self, method: Method, argument: Argument) -> None:
        """Begin on a request, in place of any that has not been answered."""
        if method == "reset":
            assert argument is None or isinstance(argument, int)
            self._reset(argument)
        elif method == "step":
            assert argument is not None
            self._step(argument)
        else:
            self._arm()

    def work(self) -> Nanos:
        """Do what is due, and return when more will be."""
        return self._worker.work() if self._worker else NEVER

    def pause(self) -> None:
        """Halt the device until it is armed."""
        if self._worker:
            self._pause_number += 1
            self._context.at(0, self._send_orders)

    def stop(self) -> None:
        """Halt the device for good. Call `work` until it is `done`, and then `close`."""
        self._stopping = True
        if self._worker:
            self._context.at(0, self._send_orders)

    @property
    def done(self) -> bool:
        return self._worker is None or self._world_gauges()["done"]

    @property
    def power(self) -> str | None:
        """What the device last said of its torque."""
        return self._world_gauges()["power"] if self._world else None

    def close(self) -> None:
        worker = self._worker
        self._worker = None
        if worker:
            worker.close()

    def _reset(self, seed: int | None) -> None:
        """A seed makes a simulator anew, so that nothing of earlier episodes is left."""
        if self._worker is None or (seed is not None and not self._setup.moves_hardware):
            self._start()
        if seed is not None:
            self._world_rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        self.reply = None
        self._returned = None
        self._commanded_ns = None
        self._wanted_episode = self._newest.episode + 1 if self._newest else 0
        self._context.idle(self._try_to_reply)

    def _step(self, action: Action) -> None:
        seen = self._returned
        assert seen is not None
        self.reply = None
        self._commanded_ns = self._now()
        self._reaction_s = (self._commanded_ns - seen.read_ns) / SECOND
        command = Command(seen.episode, seen.tick_ns, seen.read_ns, action, decided=True)
        self._context.at(0, lambda _: self._context.send(command))
        self._context.idle(self._try_to_reply)

    def _arm(self) -> None:
        self.reply = {}
        if self._worker:
            self._armed_halt_number = self._world_gauges()["halt_number"]
            self._context.at(0, self._send_orders)

    def _start(self) -> None:
        """Make the world's node and its device, in place of any earlier ones."""
        self.close()
        self._newest = None
        self._armed_halt_number = 0
        self._pause_number = 0
        if self._before_opening:
            self._before_opening()
        plan = PlanBuilder(self._setup, wrap_device=self._wrap_device).plan(0)
        self._beat_ns = plan.beat_ns
        world_spec = plan.nodes["world"]

        def make_world(context: Context, handover: Handover) -> Node:
            self._world_rng = context.rng
            self._world = world_spec.make(context, handover)
            return self._world

        nodes = {
            "world": replace(world_spec, make=make_world),
            "caller": NodeSpec(DRIVER, ("observations", "reports"), ("commands", "orders"), self._make_caller, NEVER),
        }
        self._worker = start_in_process(plan, nodes, self._now, spend=lambda _: None)
        self._context.at(0, self._keep_sending_orders)

    def _wrap_device(self, device: Device) -> Device:
        self._device = _TruncatableDevice(device)
        return self._device

    def _make_caller(self, context: Context, _: Handover) -> Node:
        self._context = context
        return _CallerNode({Observation: self._on_observation, Beat: self._try_to_reply, Notice: self._on_notice})

    def _world_gauges(self) -> Fields:
        assert self._world is not None
        return self._world.gauges()

    def _send_orders(self, _: object) -> None:
        orders = Orders(
            roster={DRIVER: 0},
            go=True,
            stop=self._stopping,
            leave=False,
            armed=self._armed_halt_number,
            save=0,
            saved_rows=0,
            faults=[],
            pause=self._pause_number,
        )
        self._context.send(orders)
        self._context.beat()  # which also empties the world's counts and timings

    def _keep_sending_orders(self, _: object) -> None:
        """Without orders, the world would take its supervisor for dead, and halt."""
        self._context.at(self._now() + self._beat_ns, self._keep_sending_orders)
        self._send_orders(None)

    def _on_notice(self, notice: Notice) -> None:
        self.notices.append(notice.text)

    def _on_observation(self, observation: Observation) -> None:
        last = self._newest
        self._newest = observation
        same_episode = last is not None and last.episode == observation.episode
        if (
            last
            and same_episode
            and restarted(last.reward_total, observation.reward_total, last.gaps, observation.gaps)
        ):
            self._reward.carry_over(last.reward_total)
        self._try_to_reply(None)

    def _try_to_reply(self, _: object) -> None:
        if self._wanted_episode is not None:
            self._advance_reset(self._wanted_episode)
        elif self._commanded_ns is not None:
            self._advance_step(self._commanded_ns)

    def _advance_reset(self, wanted_episode: int) -> None:
        """End the present episode, acknowledge its end, and reply with the first observation of the next."""
        newest = self._newest
        gauges = self._world_gauges()
        if gauges["needs_arming"]:
            advice = "Once it is clear to move, call env.unwrapped.arm()."
            self._wanted_episode = None
            self.reply = {"failure": f"The device is halted. {gauges['halted']} {advice}"}
        elif newest is None or gauges["halted"]:
            return
        elif newest.ending:
            self._wanted_episode = newest.episode + 1
            self._context.send(Command(newest.episode + 1, newest.tick_ns, newest.read_ns, None, decided=False))
        elif newest.episode < wanted_episode:
            self._device.truncate = True
        else:
            self._wanted_episode = None
            self._returned = newest
            self._reward = _StepReward(newest.reward_total)
            self.reply = {"observation": newest.value}

    def _advance_step(self, commanded_ns: Nanos) -> None:
        """Reply with the first observation since the command, or with a truncation if the device has been halted."""
        before, newest = self._returned, self._newest
        if before is None or newest is None:
            return
        if newest.episode != before.episode:
            halted = "The device was halted, and has been reset."
            self._finish_step(before, before._replace(ending=TRUNCATED), halted)
        elif newest.ending or (newest is not before and newest.tick_ns >= commanded_ns):
            self._finish_step(before, newest, halted="")
        elif halted := self._world_gauges()["halted"]:
            self._finish_step(before, newest._replace(ending=TRUNCATED), halted)

    def _finish_step(self, before: Observation, after: Observation, halted: str) -> None:
        self.reply = {
            "observation": after.value,
            "reward": self._reward.up_to(after.reward_total),
            "terminated": after.ending == TERMINATED,
            "truncated": after.ending == TRUNCATED,
            "info": {
                "elapsed_s": (after.tick_ns - before.tick_ns) / SECOND,
                "reaction_s": self._reaction_s,
                "expired": self._reaction_s >= (self._setup.experiment.world.expiry or 0),
                "halted": halted,
            },
        }
        self._returned = after
        self._commanded_ns = None
        self._reward = _StepReward(after.reward_total)
