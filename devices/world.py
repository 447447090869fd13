"""The node that drives a device: it keeps the period, expires commands, and measures reaction on its own clock."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf, isfinite
from typing import Any

from midstride.devices.device import Device, DeviceFault, close_device
from midstride.devices.spaces import Actions, observation_copier
from midstride.runtime.arrays import finite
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

_HALTED, _RESETTING, _ACTING, _ENDING, _DONE = range(5)
_RETRY_NS = SECOND
_LONGEST_EVALUATION = 10_000  # periods: a greedy policy can walk in a circle for ever


@dataclass(frozen=True)
class Rules:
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


class World:
    inputs, outputs = (Command, Orders), (Observation, Episode, Notice)

    def __init__(self, context: Context, device: Device, rules: Rules, so_far: dict[str, float]) -> None:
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
        self._armed = 0
        self._trouble = ""
        self._needs_arming = False
        self._episode = context.incarnation << 40
        self._greedy = False
        self._gaps = 0
        self._applied, self._safe = self._actions.safe, True
        self._expires_ns = self._expiry_timer_ns = NEVER
        self._commanded_ns = -1
        """The tick behind the newest command applied."""
        self._last: Observation | None = None
        self._ends_ns = self._episode_steps = self._decisions = 0
        self._reward = 0.0
        if context.incarnation:
            self._halt("The world's worker was replaced.")

    def gauges(self) -> dict[str, Any]:
        self._count_time()
        return {
            "done": self._phase == _DONE,
            "awaited": self._awaited(),
            "incarnation": self._context.incarnation,
            "origin_ns": self._origin_ns,
            "halted": self._trouble if self._phase == _HALTED else "",
            "needs_arming": self._needs_arming,
            "device": dict(getattr(self._device, "counts", dict)()),
        }

    def close(self) -> None:
        try:
            if self._phase not in (_HALTED, _DONE):
                self._halt("")
        finally:
            close_device(self._device)

    def _on_orders(self, orders: Orders) -> None:
        now = self._ordered_ns = self._now()
        if orders.armed > self._armed and self._origin_ns is not None:
            self._needs_arming = False
        self._armed = orders.armed
        if orders.stop:
            self._finish()
        elif orders.go and self._origin_ns is None:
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
                if self._phase != _HALTED:
                    self._halt("The supervisor fell silent.")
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

    def _tick_between_episodes(self, now: Nanos) -> None:
        if self._phase == _ENDING:
            self._context.send(self._last)
            return
        if self._phase == _HALTED:
            if self._needs_arming or now < self._retry_ns:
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
        self._phase, self._trouble = _ACTING, ""
        limit_ns = self._rules.time_limit_ns
        if self._greedy and limit_ns == NEVER:
            limit_ns = _LONGEST_EVALUATION * self._rules.period_ns
        self._ends_ns = now + limit_ns - self._rules.period_ns // 2
        self._episode_steps, self._decisions, self._reward = 0, 0, 0.0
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
            if isfinite(reward):
                self._reward += reward
                self._counts["reward"] += reward
            if not (isfinite(reward) and finite(value)):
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
        self._context.send(Episode(world_ns, self._episode_steps, self._decisions, self._reward, self._greedy))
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
            self._device.write(now, device_action)
        except DeviceFault as fault:
            self._halt(str(fault))
            return
        now = self._now()
        self._context.timings_ns["reaction"].append(now - read_ns)
        scheduled_ns = tick_ns - (tick_ns - self._first_tick_ns) % rules.period_ns
        counts["on_time"] += now - scheduled_ns <= rules.period_ns + rules.latency_ns
        self._decisions += decided
        self._applied, self._safe, self._commanded_ns = action, False, tick_ns  # type: ignore[assignment]
        self._expires_ns = expires_ns
        if self._expires_ns < self._next_tick_ns:
            self._on_expiry_timer(now)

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
        self._device.write(self._now(), self._actions.for_device(self._actions.safe))

    def _safely(self, call: Callable[[], None]) -> None:
        try:
            call()
        except DeviceFault as fault:
            self._halt(str(fault))

    def _halt(self, trouble: str) -> None:
        """With no trouble it is the end of the run."""
        repeated, self._phase = trouble == self._trouble, _HALTED
        self._trouble, self._retry_ns = trouble, self._now() + _RETRY_NS * bool(self._origin_ns is not None)
        self._needs_arming = bool(trouble) and not self._rules.rearms_itself
        try:
            self._device.halt()
        except DeviceFault as fault:
            trouble = f"{trouble} While stopping: {fault}".strip()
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
