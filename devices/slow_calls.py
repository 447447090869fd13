"""The device's calls that may take long: each reset, the first reads, which may compile or connect, and `close`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from midstride.devices.control import WorldConfig
from midstride.devices.device import Device, Sample
from midstride.runtime.durations import Nanos
from midstride.runtime.messages import SlowCall
from midstride.runtime.node import Context

_COLD_READS = 4  # an episode's first reading, and three steps: a compiler may need more than one
_COLD_READS_OF_HARDWARE = 2  # a hang must be found quickly once something moves


class SlowDeviceCalls:
    """Announces each, and keeps account of the time that they took."""

    def __init__(self, context: Context, device: Device, config: WorldConfig, excuse: Callable[[Nanos], None]) -> None:
        """`excuse` is given the length of each call, during which the world could hear nothing."""
        self.read: Callable[[Nanos], Sample | None] = self._read_cold
        """After the first few it is the device's own, so it costs nothing."""
        self.ended_ns: Nanos = -1
        """When the last call ended that took a good part of a period. Ticks due before then are not missed."""
        self._context = context
        self._device = device
        self._config = config
        self._excuse = excuse
        self._cold_reads = _COLD_READS_OF_HARDWARE if device.hardware else _COLD_READS

    def reset(self, episodes: int) -> None:
        with self._timed("reset"):
            self._device.episodes_completed(episodes)
            self._device.reset(self._context.now(), self._context.rng)

    def close(self) -> None:
        with self._context.slow_call(SlowCall("close", self._config.close_ns)):
            self._device.close()

    def _read_cold(self, now: Nanos) -> Sample | None:
        with self._timed("first step"):
            sample = self._device.read(now)
        if sample is not None or self._device.hardware:
            self._cold_reads -= 1
        if not self._cold_reads:
            self.read = self._device.read
        return sample

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        context = self._context
        began_ns = context.now()
        try:
            with context.slow_call(SlowCall(name, self._config.slow_call_ns, interruptible=True)):
                yield
        finally:
            took_ns = context.now() - began_ns
            self._excuse(took_ns)
            if took_ns > self._config.period_ns // 4:
                self.ended_ns = began_ns + took_ns
                context.counts["slow_calls_ns"] += took_ns
