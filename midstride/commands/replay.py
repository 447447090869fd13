"""`replay`: compute a run again from its recording, with no device, and compare."""

import sys
import tomllib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from midstride.commands.read import recorded
from midstride.config.load import draft
from midstride.devices.spec import SpecDevice
from midstride.running.plan import PlanBuilder
from midstride.running.prepare import Setup, set_up
from midstride.running.saved_runs.reopening import with_stored_code
from midstride.runtime.durations import NEVER, SECOND, Nanos, nanos
from midstride.runtime.json_types import Parsed
from midstride.runtime.recording.mcap_files import END, FORMAT, RUN, TRACES, Records
from midstride.runtime.recording.reading.records import decoded
from midstride.runtime.recording.replay.findings import Difference, Findings
from midstride.runtime.recording.replayer import Replayer
from midstride.runtime.recording.trace_format import BatchContents, Names
from midstride.runtime.storage.files import Folder
from midstride.runtime.storage.run_folder import read_summary


@dataclass(frozen=True)
class Replay:
    """What `replay` found."""

    ok: bool
    """No difference and no damage was found, and something was verified."""
    complete: bool
    """Every command of the run, and its final weights, were verified."""
    commands: int
    """That were computed again and matched to the bit."""
    recorded_commands: int
    verified_seconds: list[list[float]]
    """The spans of world time that they cover, to within a beat."""
    weights_match: bool | None
    """None if the replay did not reach the final weights."""
    weights_sha256: str | None
    """The run's."""
    difference: str | None
    """The first."""
    limits: list[str]
    """Why no more could be verified."""

    def as_json(self) -> dict[str, object]:
        return asdict(self)

    def __str__(self) -> str:
        spans = ", ".join(f"{start:.1f} s to {end:.1f} s" for start, end in self.verified_seconds)
        if self.difference:
            return (
                f"The replay differs, after {self.commands:,} commands that matched. {self.difference}\n"
                "A replay needs the same code and libraries, and an agent that draws only on the `rng` it is given."
            )
        if self.complete:
            return f"The replay matches: all {self.commands:,} commands, and the final weights ({self.weights_sha256})."
        weights = "The final weights match." if self.weights_match else "The final weights were not reached."
        verdict = (
            f"The replay matches as far as it can verify: {self.commands:,} of {self.recorded_commands:,} recorded "
            f"commands, from {spans} of world time. {weights}"
        )
        return "\n".join([verdict if self.commands else "Nothing could be verified.", *self.limits])


def replay(folder: Folder) -> Replay:
    """It runs the user's code that the folder keeps, and is exact on the machine and libraries that made the run."""
    path = Path(folder).expanduser()
    records, summary = recorded(path), read_summary(path)
    records.paths = [file.absolute() for file in records.paths]  # the stored code may need another working folder
    notices: set[str] = set()

    def notice_once(text: str) -> None:
        if text not in notices:
            notices.add(text)
            print(text, file=sys.stderr)

    with ExitStack() as stack:

        def set_up_stretch(run: Parsed, world_ns: Nanos) -> Setup:
            stack.close()
            drafted = with_stored_code(path, draft(tomllib.loads(run["experiment"])), notice_once, world_ns / SECOND)
            return stack.enter_context(set_up(drafted, SpecDevice(run["device"])))

        playback = _Playback(records, set_up_stretch)
        difference = playback.play()
    return _verdict(playback.findings, difference, playback.gaps, records.damaged, dict(summary))


def _verdict(
    findings: Findings, difference: str | None, gaps: list[str], damaged: list[str], summary: Parsed
) -> Replay:
    gaps = gaps + [f"{name} is damaged." for name in damaged]
    if summary.get("counts", {}).get("records_lost"):
        gaps.append("Parts of the recording were lost, as the disk did not take them or they were too large.")
    wanted = summary.get("weights_sha256")
    weights_match = True if wanted in findings.weights and not difference else None
    whole = findings.commands == findings.recorded and not (gaps or findings.limits or difference)
    if whole and wanted and not weights_match and summary["status"] != "failed":
        weights_match = False
        difference = f"No checkpoint of the replay has the weights in summary.json, {wanted}."
    complete = whole and bool(weights_match)
    limits = list(dict.fromkeys(gaps + findings.limits)) or ["The recording ends before the run did."]
    return Replay(
        ok=not (difference or damaged) and findings.commands > 0,
        complete=complete,
        commands=findings.commands,
        recorded_commands=findings.recorded,
        verified_seconds=[[round(time_ns / SECOND, 3) for time_ns in span] for span in findings.spans_ns],
        weights_match=weights_match,
        weights_sha256=wanted,
        difference=difference,
        limits=[] if complete or difference else limits,
    )


class _Playback:
    """Feeds a recording to one Replayer for each stretch: the run itself, and each resumption."""

    def __init__(self, records: Records, set_up_stretch: Callable[[Parsed, Nanos], Setup]) -> None:
        self.findings = Findings()
        self.gaps: list[str] = []
        """What the recording lacks."""
        self._records = records
        self._set_up_stretch = set_up_stretch
        self._run: Parsed = {}
        self._replayer: Replayer | None = None
        self._clock: Parsed | None = None
        self._poisoned_ns = NEVER
        """The world time from which an injected fault may have put NaN into messages."""
        self._ended = True

    def play(self) -> str | None:
        """Gives the first difference, if there is any."""
        if self._records.paths[0].stem != "000001":
            self.gaps.append("The disk bound has trimmed the recording, so the replay starts from a keyframe.")
        stream = decoded(self._records)
        try:
            for topic, world_ns, value in stream:
                if topic == RUN and value["stretch"] != self._run.get("stretch"):
                    self._begin_stretch(value, world_ns)
                elif topic == "/clock":
                    self._clock = value
                elif topic == END:
                    self._ended = True
                elif topic == TRACES and self._replayer:
                    self._note_gap(value)
                    self._replayer.add(value, world_ns)
            if self._replayer:
                self._replayer.finish()
        except Difference as difference:
            return self._describe(difference, stream)
        if not self._ended and not self._records.damaged:
            self.gaps.append("The run was killed, or is still going.")
        return None

    def _begin_stretch(self, run: Parsed, world_ns: Nanos) -> None:
        if self._replayer:
            self._replayer.finish()
        if not self._ended:
            self.gaps.append("The run was killed, and then resumed.")
        setup = self._set_up_stretch(run, world_ns)
        plan = replace(PlanBuilder(setup).plan(0), seed=tuple(map(int, run["seed"])))
        faults = setup.experiment.faults
        self._poisoned_ns = min((nanos(fault.at) for fault in faults if fault.kind == "nan"), default=NEVER)
        self._replayer = Replayer(plan, Names.stored_in(run), setup.experiment.run.clock == "wall", self.findings)
        self._run = run
        self._clock = None
        self._ended = False

    def _note_gap(self, batch: BatchContents) -> None:
        if batch["incarnation"] and not batch["batch"]:
            gap = f"The {batch['worker']} was replaced, and what it did just before was lost with it."
        elif batch.get("steps_only"):
            gap = (
                "On the virtual clock, only a run's start is recorded call by call. For all of it, set run.replayable."
            )
        else:
            return
        if gap not in self.gaps:
            self.gaps.append(gap)

    def _describe(self, difference: Difference, rest: Iterator[tuple[str, Nanos, Any]]) -> str | None:
        clock = self._clock or next((value for topic, _, value in rest if topic == "/clock"), None)
        if clock and difference.tick_ns is not None:
            at_ns = difference.tick_ns - clock["origin_ns"]
            text = f"At {at_ns / SECOND:.3f} s of world time, {difference}."
        else:
            at_ns = difference.world_ns
            text = f"At about {at_ns / SECOND:.3f} s of world time, {difference}."
        if at_ns + SECOND >= self._poisoned_ns:
            self.gaps.append("An injected `nan` fault changed messages on their way, which is not recorded.")
            return None
        if self._run["format"] < FORMAT or self._run["midstride"] != version("midstride"):
            text += f" Midstride {self._run['midstride']} made this run. If its agent has changed, replay it with that."
        if self.findings.from_keyframe:
            text += (
                " The replay began at a keyframe, which holds only what the policy's `save` and the learner's `save`"
                " and `save_transient` gave. An agent that keeps more between episodes replays only from the"
                " run's start."
            )
        return text
