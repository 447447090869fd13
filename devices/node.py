"""The world's node. It reads the device once a period, runs its episodes, and measures time on its own clock."""

from collections.abc import Mapping
from contextlib import suppress

from midstride.devices.control import Control, WorldConfig
from midstride.devices.device import Device, DeviceFault, Sample
from midstride.devices.halts import Halts
from midstride.devices.pacing import Pacing
from midstride.devices.slow_calls import SlowDeviceCalls
from midstride.devices.spaces import observation_copier
from midstride.devices.totals import DeviceCounts, Peaks, Rewards
from midstride.runtime.arrays import Array, finite, free_of_nan
from midstride.runtime.durations import NEVER, SECOND, Nanos
from midstride.runtime.experience import PERSON
from midstride.runtime.messages import (
    GOES_ON,
    INCARNATION_BITS,
    TERMINATED,
    TRUNCATED,
    Command,
    Episode,
    Fields,
    Notice,
    Observation,
    Orders,
    build,
)
from midstride.runtime.node import Context, Handler
from midstride.runtime.readings import Captured
from midstride.runtime.slow_calls import CallInterrupted

_HALTED, _RESETTING, _ACTING, _ENDING, _PARKING, _DONE = range(6)
"""The phases. In _ENDING, the world resends an episode's last observation until the actor acknowledges it."""
_RETRY_NS = SECOND
TENDING_NS = 10 * SECOND
"""The longest that an ending run waits for a device that `needs_tending`."""
_LONGEST_EVALUATION = 10_000  # periods: a greedy policy can walk in a circle for ever


def _capture_times(sample: Sample) -> Captured:
    """In a form that a message can hold, and copied, since a device may reuse its dict."""
    given = sample.captured_ns
    if isinstance(given, Mapping):
        return {str(key): int(time_ns) for key, time_ns in given.items()}
    return None if given is None else int(given)


class WorldNode:
    """`so_far` are the run's counts before this incarnation."""

    inputs = ("commands", "orders")
    outputs = ("observations",)

    def __init__(self, context: Context, device: Device, config: WorldConfig, so_far: Mapping[str, float]) -> None:
        self.handlers: dict[type, Handler] = {Command: self._on_command, Orders: self._on_orders}
        self._context = context
        self._now = context.now
        self._counts = context.counts
        self._device = device
        self._config = config
        self._control = Control(context, device, config, self._on_expiry_timer)
        self._halts = Halts(context, device, config.rearms_itself)
        self._calls = SlowDeviceCalls(context, device, config, self._extend_lease)
        self._pacing = Pacing(self._control, config)
        self._copy = observation_copier(device.observation_space)
        self._rewards = Rewards(context.counts, self._control)
        self._phase = _HALTED
        self._steps = so_far.get("steps", 0)
        self._episodes = so_far.get("episodes", 0)
        self._world_ns = int(so_far.get("world_ns", 0))
        """As last counted."""
        self._origin_ns: Nanos | None = None
        """When world time was 0, on this clock."""
        self._ordered_ns = self._retry_ns = self._pause = 0
        self._lease_over = self._closed = False
        self._told_of_rising = False
        self._over = False
        """True once the run has reached its length, or was stopped. World time then stands still."""
        self._tend_until_ns: Nanos | None = None
        self._power: str | None = None
        self._device_counts = DeviceCounts(context.counts)
        self._peaks = Peaks(device.raw_channels)
        self._episode = context.incarnation << INCARNATION_BITS
        self._greedy = False
        self._last: Observation | None = None
        self._ends_ns = self._episode_steps = 0
        if context.incarnation:
            self._halt("The world's worker was replaced.", is_fault=not config.rearms_itself)

    def gauges(self) -> Fields:
        self._count_time()
        if not self._closed:
            self._ask_device()
        return self._halts.gauges() | {
            "done": self._phase == _DONE and self._tend_until_ns is None,
            "awaited": self._command_awaited(),
            "incarnation": self._context.incarnation,
            "origin_ns": self._origin_ns,
            "halted": self._halts.reason if self._phase == _HALTED else "",
            "pause": self._pause,
            "power": self._power,
            "device": self._device_counts.latest,
            "peaks": self._peaks.take(),
        }

    def close(self) -> None:
        self._closed = True
        try:
            if self._phase not in (_HALTED, _DONE):
                self._halt("")
            with suppress(Exception):  # it may be this very call that ended the run
                self._ask_device()
        finally:
            self._calls.close()

    def _ask_device(self) -> None:
        self._power = self._device.power()
        self._device_counts.update(self._device.counts())

    def _on_orders(self, orders: Orders) -> None:
        now = self._ordered_ns = self._now()
        self._lease_over = False
        if orders.stop:
            self._finish()
            return
        if orders.pause > self._pause:
            self._pause = orders.pause
            self._hold("The run was paused.")
        else:
            self._halts.arm(orders.armed)
        if orders.go and self._origin_ns is None:
            self._origin_ns = now - self._world_ns
            self._control.first_tick_ns = self._control.next_tick_ns = now
            self._context.at(now, self._tick)

    def _extend_lease(self, duration_ns: Nanos) -> None:
        self._ordered_ns += duration_ns

    def _on_command(self, command: Command) -> None:
        try:
            if self._phase == _ACTING and command.episode == self._episode:
                self._control.obey(command)
            elif self._phase == _ENDING and command.episode == self._episode + 1 and command.acted_by != PERSON:
                self._reset()
        except DeviceFault as fault:
            self._halt(str(fault))
        except CallInterrupted:  # the order to stop or to pause comes next
            self._halt("")
        if self._pacing.earliest_ns is not None and self._last and command.tick_ns == self._last.tick_ns:
            self._context.at(self._pacing.bring_tick_forward(self._now()), self._tick)

    def _on_expiry_timer(self, _: Nanos) -> None:
        try:
            if self._phase == _ACTING:
                self._control.watch_expiry(self._now())
        except DeviceFault as fault:
            self._halt(str(fault))

    def _tick(self, due: Nanos) -> None:
        config, control = self._config, self._control
        if self._phase == _DONE or due != control.next_tick_ns:  # or the tick was brought forward
            return
        now = self._now()
        self._pacing.earliest_ns = None
        period_ns = config.period_ns
        control.next_tick_ns = due + ((now - due + period_ns // 2) // period_ns + 1) * period_ns  # never a burst
        try:
            if now - self._ordered_ns > config.lease_ns:
                self._on_lease_over(now)
            elif self._phase == _ACTING:
                if control.expires_ns < control.next_tick_ns:
                    control.watch_expiry(now)
                self._step(now)
            elif not self._over:
                self._tick_between_episodes(due, now)
        except DeviceFault as fault:
            self._halt(str(fault))
        except CallInterrupted:
            self._halt("")
        overrun_ns = self._now() - control.next_tick_ns
        if overrun_ns >= 0:  # a slow device must leave the agent some time
            control.next_tick_ns += (overrun_ns // period_ns + 1) * period_ns
        self._context.at(control.next_tick_ns, self._tick)
        skipped = (control.next_tick_ns - due) // period_ns - 1
        if skipped and self._phase == _ACTING and due > self._calls.ended_ns and self._pacing.earliest_ns is None:
            self._counts["ticks_skipped"] += skipped
            self._counts["scheduled"] += (skipped + config.stride - 1) // config.stride
        if self._over or self._steps >= config.until_steps or now - (self._origin_ns or 0) >= config.until_ns:
            self._park()

    def _on_lease_over(self, now: Nanos) -> None:
        if self._lease_over:
            self._halts.tend(now)
        elif self._device.hardware:
            self._hold("The supervisor fell silent.")
        elif self._phase != _HALTED:
            self._halt("The supervisor fell silent.", is_fault=False)
        self._lease_over = True

    def _tick_between_episodes(self, due: Nanos, now: Nanos) -> None:
        if self._phase == _ENDING and self._last:
            self._context.send(self._last)
            return
        if self._phase == _HALTED:
            if self._halts.needs_arming or now < self._retry_ns:
                self._halts.tend(now)
                return
            self._reset()
        if due < self._calls.ended_ns:  # after a long reset, new orders are read and the episode begins on a tick
            return
        sample = self._calls.read(self._now())
        if sample is None:
            self._note_rising()
            return
        read_ns = self._now()
        value = self._copy(sample.observation)
        if free_of_nan(value):
            self._begin_episode(now)
            self._publish(now, read_ns, GOES_ON, value, _capture_times(sample), sample.raw)
            return
        self._counts["readings_not_finite"] += 1
        self._control.write_safe()  # the next read may be a step, which needs an action
        if sample.terminated or sample.truncated:
            self._device.episode_ended()
            self._reset()

    def _note_rising(self) -> None:
        if self._device.rising:
            self._counts["rising_ns"] += self._config.period_ns
            if not self._told_of_rising:
                self._told_of_rising = True
                self._context.send(Notice("Rising to the start."))

    def _reset(self) -> None:
        self._phase = _RESETTING
        self._told_of_rising = False
        self._episode += 1
        self._calls.reset(int(self._episodes))

    def _begin_episode(self, now: Nanos) -> None:
        self._halts.on_running()
        self._phase = _ACTING
        limit_ns = self._config.time_limit_ns
        if self._greedy and limit_ns == NEVER:
            limit_ns = _LONGEST_EVALUATION * self._config.period_ns
        self._ends_ns = now + limit_ns - self._config.period_ns // 2
        self._episode_steps = 0
        self._rewards.begin_episode()
        self._control.begin_episode(now)

    def _step(self, now: Nanos) -> None:
        """All that follows the read delays the agent, so it is kept short."""
        ending = TRUNCATED if now > self._ends_ns else GOES_ON
        sample = self._calls.read(now)
        read_ns = self._now()
        pacing = self._pacing
        if pacing.long_reads or read_ns - now >= pacing.long_read_ns:
            pacing.after_read(now, read_ns)
        if sample is not None:
            value = self._take_sample(sample)
            if sample.terminated:
                ending = TERMINATED
            elif sample.truncated:
                ending = TRUNCATED
        elif ending or self._config.reuse_readings:
            value = None
        else:
            self._counts["ticks_without_reading"] += 1
            return
        self._episode_steps += 1
        if not self._greedy:
            self._steps += 1
            self._counts["steps"] += 1
        if sample is not None and value is not None:
            captured_ns = None if sample.captured_ns is None else _capture_times(sample)
            self._publish(now, read_ns, ending, value, captured_ns, sample.raw)
        elif self._last and (ending or sample is None):
            self._publish(now, self._last.read_ns, ending, self._last.value, self._last.captured_ns, self._last.raw)
        if ending:
            self._end_episode(now)

    def _take_sample(self, sample: Sample) -> object:
        """Add its reward, and give a copy of its observation, or None if that holds NaN or the reward is not finite."""
        value, reward = self._copy(sample.observation), float(sample.reward)
        if sample.applied is not None:
            self._control.note_applied(sample.applied)
        if self._rewards.add(reward) and (finite(value) or free_of_nan(value)):  # `finite` is the quicker
            return value
        self._counts["readings_not_finite"] += 1
        self._control.gaps += 1
        return None

    def _publish(
        self, now: Nanos, read_ns: Nanos, ending: int, value: object, captured_ns: Captured, raw: Array | None
    ) -> None:
        control, config = self._control, self._config
        fields = (
            self._episode,
            now,
            read_ns,
            self._rewards.total,
            ending,
            control.gaps,
            self._greedy,
            control.applied,
            value,
            control.acted_by,
            captured_ns,
            raw,
        )
        self._last = build(Observation, fields)
        self._context.send(self._last)
        if raw is not None:
            self._peaks.readings.append(raw)
        steps = self._episode_steps - config.filling
        command_due = not ending and steps >= 0 and steps % config.stride == 0
        self._counts["scheduled"] += 1 if command_due else 0

    def _end_episode(self, now: Nanos) -> None:
        world_ns = now - (self._origin_ns or 0)
        reward = self._rewards.episode_return()
        self._context.send(Episode(world_ns, self._episode_steps, self._control.decisions, reward, self._greedy))
        self._phase = _ENDING
        if self._greedy:
            self._greedy = False
        else:
            self._episodes += 1
            every = self._config.evaluate_every
            self._greedy = every > 0 and self._episodes % every == 0
        self._control.write_safe()
        self._device.episode_ended()
        if self._episodes >= self._config.until_episodes and not self._greedy:
            self._stop_counting()  # and this tick goes on to park

    def _hold(self, reason: str) -> None:
        """Halt until armed. A fault that is not yet cleared stays the reason that the user sees."""
        if self._phase != _DONE:
            self._halts.held = True
            self._halt(self._halts.fault or reason, is_fault=False)

    def _halt(self, reason: str, is_fault: bool = True) -> None:
        self._phase = _HALTED
        self._retry_ns = self._now() + (0 if self._origin_ns is None else _RETRY_NS)
        self._halts.halt(reason, is_fault)

    def _park(self) -> None:
        """Once a period after the run has reached its length. A device that is halted stays where it is."""
        self._stop_counting()
        try:
            if self._phase in (_HALTED, _DONE) or self._device.park_step(self._now()):
                self._finish()
            elif self._phase != _PARKING:
                self._phase = _PARKING
                self._context.send(Notice("The run has reached its length. Parking."))
        except DeviceFault as fault:
            self._halt(str(fault))
            self._finish()

    def _stop_counting(self) -> None:
        if not self._over:
            self._counts["scheduled"] -= 1 if self._command_awaited() else 0
            self._count_time()
            self._over = True

    def _finish(self) -> None:
        if self._phase != _DONE:
            self._stop_counting()
            self._halt("")
            self._phase = _DONE
            self._tend_until_ns = self._now() + TENDING_NS
            self._tend_before_closing(self._now())

    def _tend_before_closing(self, _: Nanos) -> None:
        now = self._now()
        if self._device.needs_tending and now < (self._tend_until_ns or 0):
            self._halts.tend(now)
            self._context.at(now + self._config.period_ns, self._tend_before_closing)
        else:
            self._tend_until_ns = None
            self._context.beat()

    def _command_awaited(self) -> bool:
        """Whether a decision is scheduled whose command is neither here nor late."""
        if self._phase != _ACTING or self._last is None:
            return False
        if self._last.tick_ns <= self._control.answered_ns:
            return False
        return self._pacing.earliest_ns is not None or self._last.tick_ns > self._now() - self._config.period_ns

    def _count_time(self) -> None:
        if self._origin_ns is not None and not self._over:
            world_ns = self._now() - self._origin_ns
            self._counts["world_ns"] += world_ns - self._world_ns
            self._world_ns = world_ns
