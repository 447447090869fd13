"""The node that drives a device: it keeps the period, expires commands, and measures reaction on its own clock."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import inf, isfinite
from numbers import Real
from typing import Any

import numpy as np

from midstride.devices.device import Device, DeviceFault, close_device
from midstride.devices.spaces import Actions, observation_copier
from midstride.runtime.arrays import Action, finite
from midstride.runtime.durations import NEVER, SECOND, Nanos
from midstride.runtime.messages import (
    GOES_ON,
    TERMINATED,
    TRUNCATED,
    Command,
    Episode,
    Notice,
    Observation,
    Orders,
    build,
)
from midstride.runtime.node import Context, Handler
from midstride.runtime.rewards import LARGE, HugeRewards, swamps

_HALTED, _RESETTING, _ACTING, _ENDING, _DONE = range(5)
_RETRY_NS = SECOND
TENDING_NS = 10 * SECOND
"""The longest that an ending run waits for a device that `needs_tending`."""
DEVICE_COUNT = "device."
"""Begins the name of each of the device's own totals among the run's counts."""
_LONGEST_EVALUATION = 10_000  # periods: a greedy policy can walk in a circle for ever


@dataclass(frozen=True)
class WorldConfig:
    period_ns: Nanos
    expiry_ns: Nanos
    latency_ns: Nanos = 0
    """The agent's, as declared."""
    stride: int = 1
    """Readings for each decision, as declared."""
    filling: int = 0
    """Readings of each episode before a pipeline's first command is due."""
    safe_action: Any = None
    time_limit_ns: Nanos = NEVER
    reuse_readings: bool = False
    rearms_itself: bool = True
    evaluate_every: int = 0
    lease_ns: Nanos = 3 * SECOND
    """The device halts when the supervisor has been silent for this long."""
    until_ns: Nanos = NEVER
    until_steps: float = inf
    until_episodes: float = inf
    """The run's totals at which it is finished."""


def power_of(device: Device) -> str | None:
    """One sentence on whether torque is on. None for a simulator that does not say."""
    power = getattr(device, "power", None)
    with suppress(TypeError):  # a device may have a `power` of its own meaning, such as `power(watts)`
        if isinstance(said := power() if callable(power) else power, str):
            return said
    return "Torque may still be on: the device has no power() that says." if device.hardware else None


class WorldNode:
    inputs, outputs = (Command, Orders), (Observation, Episode, Notice)

    def __init__(self, context: Context, device: Device, rules: WorldConfig, so_far: dict[str, float]) -> None:
        self.handlers: dict[type, Handler] = {Command: self._on_command, Orders: self._on_orders}
        self._context, self._device, self._rules = context, device, rules
        self._now, self._counts = context.now, context.counts
        self._actions = Actions.of(device, rules.safe_action)
        self._copy = observation_copier(device.observation_space)
        self._phase, self._unpaced = _HALTED, rules.stride == 1 and not rules.filling
        self._steps, self._episodes = so_far.get("steps", 0), so_far.get("episodes", 0)
        self._world_ns = int(so_far.get("world_ns", 0))
        """As last counted."""
        self._origin_ns: Nanos | None = None
        """When world time was 0, on this clock. Ticks fall whole periods after `_first_tick_ns`."""
        self._first_tick_ns = self._next_tick_ns = self._ordered_ns = self._retry_ns = 0
        self._trouble = ""
        """Why the device was halted, until it is running again."""
        self._fault = ""
        """The trip or fault that has yet to be cleared. A pause is none."""
        self._needs_arming = False
        self._held = False
        """Whether it waits to be armed even if it re-arms itself after faults."""
        self._halt_number = context.incarnation << 40
        self._pause = 0
        self._lease_over = self._closed = False
        self._tend_until_ns: Nanos | None = None
        self._power: str | None = None
        self._device_counts: dict[str, float] = {}
        self._episode = context.incarnation << 40
        self._greedy = False
        self._gaps = 0
        self._applied, self._safe = self._actions.safe, True
        self._expires_ns = self._expiry_timer_ns = NEVER
        self._commanded_ns = -1
        """The tick behind the newest command applied."""
        self._last: Observation | None = None
        self._ends_ns = self._episode_steps = self._decisions = 0
        self._reward = self._earlier_reward = 0.0
        """The episode's return is their sum. The second is what the first held when it restarted."""
        self._is_huge = HugeRewards().is_huge
        if context.incarnation:
            self._halt("The world's worker was replaced.", is_fault=not rules.rearms_itself)

    def gauges(self) -> dict[str, Any]:
        self._count_time()
        if not self._closed:
            self._ask_device()
        return {
            "done": self._phase == _DONE and self._tend_until_ns is None,
            "awaited": self._awaited(),
            "incarnation": self._context.incarnation,
            "origin_ns": self._origin_ns,
            "halted": self._trouble if self._phase == _HALTED else "",
            "needs_arming": self._needs_arming,
            "held": self._held,
            "halt_number": self._halt_number,
            "pause": self._pause,
            "fault": self._fault,
            "power": self._power,
            "device": self._device_counts,
        }

    def close(self) -> None:
        self._closed = True
        try:
            if self._phase not in (_HALTED, _DONE):
                self._halt("")
            with suppress(Exception):  # it may be this very call that ended the run
                self._ask_device()
        finally:
            close_device(self._device)

    def _ask_device(self) -> None:
        """The device's totals start at 0 each time it is made, so the run's counts get their growth."""
        self._power = power_of(self._device)
        before, self._device_counts = self._device_counts, dict(getattr(self._device, "counts", dict)())
        for name, total in self._device_counts.items():
            if isinstance(total, Real):
                self._counts[f"{DEVICE_COUNT}{name}"] += total - before.get(name, 0)
        self._device_counts = before | self._device_counts

    def _on_orders(self, orders: Orders) -> None:
        now = self._ordered_ns = self._now()
        self._lease_over = False
        if orders.stop:
            self._finish()
            return
        if orders.pause > self._pause:
            self._pause = orders.pause
            self._hold("The run was paused.")
        elif self._needs_arming and orders.armed == self._halt_number:
            self._needs_arming = self._held = False
            self._context.beat()
        if orders.go and self._origin_ns is None:
            self._origin_ns = now - self._world_ns
            self._first_tick_ns = now
            self._context.at(now, self._tick)

    def _tick(self, due: Nanos) -> None:
        if self._phase == _DONE:
            return
        now, rules = self._now(), self._rules
        period_ns = rules.period_ns
        self._next_tick_ns = due + ((now - due + period_ns // 2) // period_ns + 1) * period_ns  # never a burst
        try:
            if now - self._ordered_ns > rules.lease_ns:
                self._on_lease_over(now)
            elif self._phase == _ACTING:
                if self._expires_ns < self._next_tick_ns:
                    self._watch_expiry(now)
                self._step(now)
            else:
                self._tick_between_episodes(now)
        except DeviceFault as fault:
            self._halt(str(fault))
        if (overrun_ns := self._now() - self._next_tick_ns) >= 0:  # a slow device must leave the agent some time
            self._next_tick_ns += (overrun_ns // period_ns + 1) * period_ns
        self._context.at(self._next_tick_ns, self._tick)
        if (skipped := (self._next_tick_ns - due) // period_ns - 1) and self._phase == _ACTING:
            self._counts["ticks_skipped"] += skipped
            self._counts["scheduled"] += -(-skipped // rules.stride)
        if self._steps >= rules.until_steps or now - (self._origin_ns or 0) >= rules.until_ns:
            self._finish()

    def _on_lease_over(self, now: Nanos) -> None:
        if self._lease_over:
            self._tend(now)
        elif self._device.hardware:
            self._hold("The supervisor fell silent.")
        elif self._phase != _HALTED:
            self._halt("The supervisor fell silent.", is_fault=False)
        self._lease_over = True

    def _tick_between_episodes(self, now: Nanos) -> None:
        if self._phase == _ENDING:
            self._context.send(self._last)
            return
        if self._phase == _HALTED:
            if self._needs_arming or now < self._retry_ns:
                self._tend(now)
                return
            self._reset()
        sample = self._device.read(self._now())
        if sample is None:
            return
        read_ns, value = self._now(), self._copy(sample.observation)
        if not finite(value):
            self._counts["readings_not_finite"] += 1
            return
        if self._trouble:
            self._context.send(Notice("The device is running again."))
        self._phase = _ACTING
        self._trouble = self._fault = ""
        limit_ns = self._rules.time_limit_ns
        if self._greedy and limit_ns == NEVER:
            limit_ns = _LONGEST_EVALUATION * self._rules.period_ns
        self._ends_ns = now + limit_ns - self._rules.period_ns // 2
        self._episode_steps = self._decisions = 0
        self._reward = self._earlier_reward = 0.0
        self._write_safe()
        self._expires_ns = now + self._rules.expiry_ns
        self._publish(now, read_ns, GOES_ON, value)

    def _step(self, now: Nanos) -> None:
        """All that follows the read delays the agent, so it is kept short."""
        ending = TRUNCATED if now > self._ends_ns else GOES_ON
        sample = self._device.read(now)
        read_ns = self._now()
        if sample is None:
            if not (ending or self._rules.reuse_readings):
                self._counts["ticks_without_reading"] += 1
                return
            value = None
        else:
            value, reward = self._copy(sample.observation), float(sample.reward)
            ending = TERMINATED if sample.terminated else TRUNCATED if sample.truncated else ending
            if sample.applied is not None:
                self._note_applied(sample.applied)
            if usable := isfinite(self._reward + reward):
                self._add_reward(reward)
            if not (usable and finite(value)):
                self._counts["readings_not_finite"] += 1
                self._gaps += 1
                value = None
        self._episode_steps += 1
        if not self._greedy:
            self._steps += 1
            self._counts["steps"] += 1
        if value is not None:
            self._publish(now, read_ns, ending, value)
        elif self._last and (ending or sample is None):
            self._publish(now, self._last.read_ns, ending, self._last.value)
        if ending:
            self._end_episode(now)

    def _add_reward(self, reward: float) -> None:
        if abs(self._reward) > LARGE and swamps(self._reward, reward):
            self._earlier_reward += self._reward
            self._reward = 0.0
            self._gaps += 1
        self._reward += reward
        if self._is_huge(reward):
            self._counts["huge_rewards"] += 1
        else:
            self._counts["reward"] += reward

    def _publish(self, now: Nanos, read_ns: Nanos, ending: int, value: Any) -> None:
        fields = (self._episode, now, read_ns, self._reward, ending, self._gaps, self._greedy, self._applied, value)
        self._last = observation = build(Observation, fields)
        self._context.send(observation)
        self._counts["scheduled"] += not ending and (self._unpaced or self._command_due())

    def _command_due(self) -> bool:
        steps = self._episode_steps - self._rules.filling
        return steps >= 0 and not steps % self._rules.stride

    def _end_episode(self, now: Nanos) -> None:
        world_ns, every = now - (self._origin_ns or 0), self._rules.evaluate_every
        reward = self._earlier_reward + self._reward
        self._context.send(Episode(world_ns, self._episode_steps, self._decisions, reward, self._greedy))
        self._phase = _ENDING
        self._episodes += not self._greedy
        self._greedy = bool(every) and not self._greedy and self._episodes % every == 0
        self._write_safe()
        if self._episodes >= self._rules.until_episodes and not self._greedy:
            self._finish()

    def _reset(self) -> None:
        self._phase = _RESETTING
        self._episode += 1
        getattr(self._device, "episodes_completed", bool)(self._episodes)
        self._device.reset(self._now(), self._context.rng)

    def _on_command(self, command: Command) -> None:
        episode, tick_ns, read_ns, action, decided = command
        if self._phase != _ACTING or episode != self._episode:
            if self._phase == _ENDING and episode == self._episode + 1:
                self._safely(self._reset)
            return
        now, rules, counts = self._now(), self._rules, self._counts
        if tick_ns <= self._commanded_ns:
            return
        # From before the read began: a pause in the middle of one must not make an old reading look new.
        expires_ns = (tick_ns if tick_ns < read_ns else read_ns) + rules.expiry_ns
        if now >= expires_ns:
            counts["commands_expired"] += 1
            self._context.timings_ns["reaction"].append(now - read_ns)
            return
        if (device_action := self._actions.for_device(action)) is None:
            counts["commands_refused"] += 1
            self._gaps += 1
            return
        try:
            applied = self._device.write(now, device_action)
        except DeviceFault as fault:
            self._halt(str(fault))
            return
        now = self._now()
        self._context.timings_ns["reaction"].append(now - read_ns)
        scheduled_ns = tick_ns - (tick_ns - self._first_tick_ns) % rules.period_ns
        counts["on_time"] += now - scheduled_ns <= rules.period_ns + rules.latency_ns
        self._decisions += decided
        self._safe, self._commanded_ns = False, tick_ns
        if applied is None or not self._note_applied(applied):
            self._applied = self._clipped(action, device_action)
        self._expires_ns = expires_ns
        if self._expires_ns < self._next_tick_ns:
            self._on_expiry_timer(now)

    def _note_applied(self, reported: object) -> bool:
        """Take the device's word for the action in force, if what it gave is an action."""
        if (applied := self._actions.from_device(reported)) is not None:
            self._applied = applied
        return applied is not None

    def _clipped(self, action: Any, device_action: Any) -> Action:
        """A command as the device got it, in the agent's form."""
        clipped: Action = action
        if type(action) is not int and action.tobytes() != device_action.tobytes():
            # Clipped anew, since a device may change the array that it is given.
            clipped = self._actions.for_device(action).astype(np.float32).ravel()
        return clipped

    def _watch_expiry(self, now: Nanos) -> None:
        """Called only when the command in force will not last until the next tick, so a healthy run sets no timer."""
        if now >= self._expires_ns:
            self._gaps += 1
            if not self._safe:
                self._counts["safe_stops"] += 1
                self._write_safe()
        elif self._expiry_timer_ns != self._expires_ns:
            self._expiry_timer_ns = self._expires_ns
            self._context.at(self._expires_ns, self._on_expiry_timer)

    def _on_expiry_timer(self, _: Nanos) -> None:
        if self._phase == _ACTING and self._expires_ns < self._next_tick_ns:
            self._safely(lambda: self._watch_expiry(self._now()))

    def _write_safe(self) -> None:
        self._applied, self._safe = self._actions.safe, True
        self._note_applied(self._device.write(self._now(), self._actions.for_device(self._actions.safe)))

    def _safely(self, call: Callable[[], None]) -> None:
        try:
            call()
        except DeviceFault as fault:
            self._halt(str(fault))

    def _hold(self, reason: str) -> None:
        """Halt until armed. A fault that is not yet cleared stays the reason that the user sees."""
        if self._phase != _DONE:
            self._held = True
            self._halt(self._fault or reason, is_fault=False)

    def _halt(self, trouble: str, is_fault: bool = True) -> None:
        """With no trouble it is the end of the run."""
        repeated, self._phase = trouble == self._trouble, _HALTED
        self._trouble, self._retry_ns = trouble, self._now() + _RETRY_NS * bool(self._origin_ns is not None)
        self._needs_arming = bool(trouble) and (self._held or not self._rules.rearms_itself)
        self._halt_number += 1
        if trouble and is_fault:
            self._fault = trouble
        try:
            self._device.halt()
        except DeviceFault as fault:
            trouble = f"{trouble} While stopping: {fault}".strip()
            self._fault = self._fault or trouble
        if trouble and (self._needs_arming or not repeated):
            self._counts["halts"] += 1
            self._context.send(Notice(f"The device is halted. {trouble}"))
            self._context.beat()

    def _finish(self) -> None:
        if self._phase != _DONE:
            self._counts["scheduled"] -= self._awaited()
            self._count_time()
            self._halt("")
            self._phase = _DONE
            self._tend_until_ns = self._now() + TENDING_NS
            self._tend_before_closing(self._now())

    def _tend_before_closing(self, _: Nanos) -> None:
        now = self._now()
        if getattr(self._device, "needs_tending", False) and now < (self._tend_until_ns or 0):
            self._tend(now)
            self._context.at(now + self._rules.period_ns, self._tend_before_closing)
        else:
            self._tend_until_ns = None
            self._context.beat()

    def _tend(self, now: Nanos) -> None:
        if callable(tend := getattr(self._device, "tend", None)):
            with suppress(DeviceFault):  # it is halted already, and `reset` will report what is still wrong
                if notice := tend(now):
                    self._context.send(Notice(str(notice)))
                    self._context.beat()

    def _awaited(self) -> bool:
        """Whether a decision is scheduled whose command is neither here nor late."""
        if self._phase != _ACTING or self._last is None:
            return False
        return self._commanded_ns < self._last.tick_ns > self._now() - self._rules.period_ns

    def _count_time(self) -> None:
        if self._origin_ns is not None and self._phase != _DONE:
            before, self._world_ns = self._world_ns, self._now() - self._origin_ns
            self._counts["world_ns"] += self._world_ns - before
