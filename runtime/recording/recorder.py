"""The store's side of recording. The supervisor's thread only queues what arrives; `write` does the rest."""

import json
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from math import isfinite
from pathlib import Path

import numpy as np

from midstride.runtime.durations import MICROSECOND, SECOND, Nanos
from midstride.runtime.messages import Beat, Episode, Fields, TraceBatch
from midstride.runtime.node import Handler, Plan
from midstride.runtime.recording.mcap_files import END, SHARE, TRACES, RecordingFiles
from midstride.runtime.recording.overview import Overview
from midstride.runtime.recording.plot_channels import PlotChannels
from midstride.runtime.recording.timing import TimingAnalysis
from midstride.runtime.recording.trace_format import Names
from midstride.runtime.storage.files import Damaged, replace
from midstride.runtime.storage.run_folder import OVERVIEW, RECORDING
from midstride.runtime.storage.store import Store
from midstride.runtime.topics import MEGABYTE
from midstride.runtime.transport.packing import pack, unpack

Sink = Callable[[str, int, Fields], None]
"""Gets each JSON message's topic, the steps so far, and its fields."""
_Item = Beat | Episode | TraceBatch | str
"""What waits to be written. Text is a notice."""
_MOST_WAITING_BYTES = 64 * MEGABYTE
_BUILT_IN = {"origin_ns", "incarnation", "version", "samples", "updates", "weights_age_s", "halt_number", "pause"}
_SUMMED = ("steps", "reward", "scheduled", "on_time", "ticks_skipped", "commands_expired", "world_ns")


class Recorder:
    """A node in the driver's worker. With a bound of 0 it keeps only the overview."""

    def __init__(
        self,
        folder: Path,
        plan: Plan,
        period_ns: Nanos,
        bound_bytes: int,
        store: Store,
        about: Fields,
        virtual: bool = False,
    ) -> None:
        self.handlers: dict[type, Handler] = dict.fromkeys((Beat, Episode, TraceBatch), self._queue)
        self.sinks: list[Sink] = []
        self._restarts = 0
        self._folder = folder
        self._bound_bytes = bound_bytes
        self._store = store
        self._metrics = metrics = store.metrics
        self._totals = Counter({name: metrics.counts[name] for name in ("world_ns", "steps", "episodes")})
        self._episodes_end = self._totals["steps"]
        self._waiting: deque[tuple[int, _Item]] = deque()
        self._queued_bytes = self._taken_bytes = 0
        self._overview = Overview()
        with suppress(FileNotFoundError, Damaged):
            self._overview = Overview.read(folder)
        self._timing = TimingAnalysis(self._overview, plan, period_ns)
        self._plots = PlotChannels(period_ns, virtual)
        self._gauges: dict[str, Fields] = {}
        self._updates: int | None = None
        self._incarnations: dict[str, int] = {}
        about = about | {
            "midstride": version("midstride"),
            "seed": [str(int(part)) for part in plan.seed],
            **Names.of(plan)._asdict(),
        }
        self._files = RecordingFiles(folder / RECORDING, bound_bytes, about, store.room_bytes, self._tell_of_dropping)
        store.expendable.append(self._files.remove_oldest)
        self._began_s = time.monotonic()
        self._overview_due_s = 0.0
        self._warned = False

    def gauges(self) -> Fields:
        return {}

    def close(self) -> None:
        pass

    @property
    def keyframe(self) -> int:
        """The workers are to make a keyframe whenever this goes up."""
        return self._restarts + self._files.filled

    @property
    def waiting_bytes(self) -> int:
        return self._queued_bytes - self._taken_bytes

    def note(self, text: str) -> None:
        self._queue(text)

    def write(self, last: bool, notice: Callable[[str], None]) -> None:
        """Raises OSError, after which it may be called again."""
        self._files.flush()
        for _ in range(len(self._waiting)):
            size, message = self._waiting.popleft()
            self._taken_bytes += size
            if isinstance(message, TraceBatch):
                self._take_batch(message, notice)
            elif isinstance(message, Beat):
                self._take_beat(message)
            elif isinstance(message, Episode):
                self._take_episode(message)
            else:
                self._add("/events", {"text": message})
            for plotted in self._plots.take():
                self._files.add(*plotted)
            self._files.flush_if_much_waits()
        if last:
            self._add(END, {"stretch": self._files.stretch})
        self._files.flush(last)
        now_s = time.monotonic()
        if last or now_s >= self._overview_due_s:
            self._timing.draw_timeline()
            replace(self._folder / OVERVIEW, json.dumps(self._overview.save()).encode(), durable=False)
            self._overview_due_s = 0.0 if last else now_s + min((now_s - self._began_s) / 4, 30)

    def _tell_of_dropping(self, for_disk: bool) -> None:
        self._metrics.count("recording_trims")
        self._store.notice_once(
            "The disk is nearly full, so the recording drops its start to leave room for checkpoints."
            if for_disk
            else f"The recording has reached its {self._bound_bytes // 10**6} MB (run.recording), and drops its start."
        )

    def _queue(self, message: _Item) -> None:
        """While the disk is away, the newest is dropped: a replay can go as far as the gap."""
        size = len(message.contents) if type(message) is TraceBatch else 500
        if type(message) is Beat:
            size += 40 * sum(map(len, message.timings_ns.values()))
        most_bytes = _MOST_WAITING_BYTES
        if size > MEGABYTE:  # a keyframe, which a later replay needs most
            most_bytes += self._bound_bytes // SHARE
        if self.waiting_bytes > most_bytes:
            self._metrics.count("records_lost")
            return
        self._queued_bytes += size
        self._waiting.append((size, message))

    def _take_batch(self, message: TraceBatch, notice: Callable[[str], None]) -> None:
        batch = unpack(message.contents)
        self._timing.add(batch)
        self._plots.add(batch)
        if batch["incarnation"] > self._incarnations.get(message.worker, 0):  # so that a replay can go on after it
            self._incarnations[message.worker] = batch["incarnation"]
            self._restarts += 1
        if "no_keyframe" in batch and not self._warned:
            self._warned = True
            notice(
                f"A replay cannot start from here: the {message.worker} has no keyframe, since {batch['no_keyframe']}."
            )
        if len(message.contents) > self._files.allowed_bytes // 2:
            self._metrics.count("records_lost")
            return
        if "keyframe" in batch:
            self._files.add_keyframe(int(self._totals["world_ns"]), message.contents)
        else:
            self._add(TRACES, message.contents)

    def _take_episode(self, episode: Episode) -> None:
        """It is reported at once, so it is ahead of the beats' totals."""
        if not episode.greedy:
            self._totals["episodes"] += 1
            self._episodes_end += episode.steps
        self._episodes_end = max(self._episodes_end, self._totals["steps"])
        row = {"episode": self._totals["episodes"], "steps": episode.steps, "return": episode.reward}
        self._add("/evaluations" if episode.greedy else "/episodes", row, (episode.world_ns, self._episodes_end))

    def _take_beat(self, beat: Beat) -> None:
        totals, overview = self._totals, self._overview
        counts = {name: beat.counts.get(name, 0) for name in _SUMMED}
        middle_ns = int(totals["world_ns"] + counts["world_ns"] // 2)
        totals.update({name: counts[name] for name in ("world_ns", "steps")})
        self._gauges |= beat.gauges
        values = {f"count.{name}": count for name, count in beat.counts.items()}
        values |= self._take_gauges(beat)
        for name, durations_ns in beat.timings_ns.items():
            overview.timings[name].add(durations_ns)
        if counts["world_ns"]:
            values |= self._take_world_beat(beat, counts)
        if totals["world_ns"]:
            overview.add(middle_ns, {name: value for name, value in values.items() if isfinite(value)})

    def _take_gauges(self, beat: Beat) -> dict[str, float]:
        """Record the nodes' own numbers, and give the values for the overview."""
        values: dict[str, float] = {}
        for node, gauges in beat.gauges.items():
            named = {f"{node}.{name}": value for name, value in gauges.items() if name not in _BUILT_IN}
            named |= {f"device.{name}": value for name, value in gauges.get("device", {}).items()}
            named |= {f"peak.{name}": value for name, value in gauges.get("peaks", {}).items()}
            for name, value in named.items():
                if isinstance(value, int | float) and not isinstance(value, bool) and isfinite(value):
                    values[name] = value
                    self._add(f"/gauges/{name}", {"value": value})
        updates = beat.gauges.get("learner", {}).get("updates")
        if updates is not None:
            values["count.updates"] = 0 if self._updates is None else max(updates - self._updates, 0)
            self._updates = updates
        age_s = beat.gauges.get("actor", {}).get("weights_age_s")
        if age_s is not None and self._updates:
            values["weights_age_s"] = age_s
        return values

    def _take_world_beat(self, beat: Beat, counts: dict[str, float]) -> dict[str, float]:
        """Record the run's metrics, and give the values for the overview."""
        reactions_ns = beat.timings_ns.get("reaction", [])
        row = self._metrics_row(counts, sorted(reactions_ns))
        self._add("/metrics", row)
        if "world" in beat.gauges:
            clock = {name: beat.gauges["world"][name] for name in ("incarnation", "origin_ns")}
            self._add("/clock", clock)
            self._plots.add_clock(**clock)
        if not reactions_ns:
            return {}
        self._add("/reactions", pack(np.array(reactions_ns)))
        return {name: row[name] for name in ("reaction_p50_us", "reaction_max_us")}

    def _metrics_row(self, counts: dict[str, float], sorted_ns: list[Nanos]) -> Fields:
        rate = counts["reward"] / counts["world_ns"] * SECOND
        row: Fields = {
            "world_seconds": self._totals["world_ns"] / SECOND,
            "steps": self._totals["steps"],
            "updates": self._gauges.get("learner", {}).get("updates"),
            "reward_per_s": rate if isfinite(rate) else None,
            "on_time": min(counts["on_time"] / counts["scheduled"], 1.0) if counts["scheduled"] > 0 else None,
            "ticks_skipped": counts["ticks_skipped"],
            "commands_expired": counts["commands_expired"],
            "weights_age_s": self._gauges.get("actor", {}).get("weights_age_s"),
        }
        for name, share in (("p50", 0.5), ("p99", 0.99), ("max", 1.0)):
            place = int(share * (len(sorted_ns) - 1))
            row[f"reaction_{name}_us"] = sorted_ns[place] / MICROSECOND if sorted_ns else None
        return row

    def _add(self, topic: str, value: Fields | bytes, when: tuple[Nanos, int] | None = None) -> None:
        world_ns, steps = when or (int(self._totals["world_ns"]), self._totals["steps"])
        if isinstance(value, dict):
            for sink in self.sinks:
                sink(topic, steps, value)
        self._files.add(topic, world_ns, value)
