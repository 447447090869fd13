"""`replay`: compute a run again from its recording, with no device, and compare."""

import json
import sys
import tomllib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from midstride.commands.read import recorded
from midstride.config.load import draft
from midstride.devices.spec import SpecDevice
from midstride.running.plan import PlanBuilder
from midstride.running.prepare import Setup, set_up
from midstride.running.saved_runs.reopening import with_stored_code
from midstride.runtime.durations import NEVER, SECOND, nanos
from midstride.runtime.errors import BadInput
from midstride.runtime.recording.mcap_files import END, RUN, TAPES, Records
from midstride.runtime.recording.packing import unpack
from midstride.runtime.recording.replayer import Difference, Findings, Replayer
from midstride.runtime.recording.trace import KINDS
from midstride.runtime.storage.files import Folder
from midstride.runtime.storage.store import read_summary


@dataclass(frozen=True)
class Replay:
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

    def as_json(self) -> dict[str, Any]:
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
    findings, gaps, notices = Findings(), list[str](), set[str]()

    def notice_once(text: str) -> None:
        if text not in notices:
            notices.add(text)
            print(text, file=sys.stderr)

    with ExitStack() as stack:

        def set_up_stretch(run: dict[str, Any], world_ns: int) -> Setup:
            stack.close()
            drafted = with_stored_code(path, draft(tomllib.loads(run["experiment"])), notice_once, world_ns / SECOND)
            return stack.enter_context(set_up(drafted, SpecDevice(run["device"])))

        difference = _play(records, set_up_stretch, findings, gaps)
    gaps += [f"{name} is damaged." for name in records.damaged]
    if summary.get("counts", {}).get("records_lost"):
        gaps.append("Parts of the recording were lost, as the disk did not take them or they were too large.")
    wanted, whole = summary.get("weights_sha256"), findings.commands == findings.recorded
    weights_match: bool | None = True if wanted in findings.weights and not difference else None
    if whole and wanted and not (weights_match or difference or gaps) and summary["status"] != "failed":
        weights_match, difference = False, f"No checkpoint of the replay has the weights in summary.json, {wanted}."
    complete = bool(whole and weights_match and not gaps)
    limits = list(dict.fromkeys(gaps + findings.no_keyframes)) or ["The recording ends before the run did."]
    return Replay(
        ok=not (difference or records.damaged) and findings.commands > 0,
        complete=complete,
        commands=findings.commands,
        recorded_commands=findings.recorded,
        verified_seconds=[[round(time_ns / SECOND, 3) for time_ns in span] for span in findings.spans_ns],
        weights_match=weights_match,
        weights_sha256=wanted,
        difference=difference,
        limits=[] if complete or difference else limits,
    )


def _play(
    records: Records, set_up_stretch: Callable[[dict[str, Any], int], Setup], findings: Findings, gaps: list[str]
) -> str | None:
    """The first difference, if any. What keeps parts from being verified is added to `gaps`."""
    stream, replayer, stretch, clock, poisoned_ns, ended = iter(records), None, None, None, NEVER, True
    if records.paths[0].stem != "000001":
        gaps.append("The disk bound has trimmed the recording, so the replay starts from a keyframe.")
    try:
        for topic, world_ns, data in stream:
            if topic == RUN and (run := json.loads(data))["stretch"] != stretch:
                if replayer:
                    replayer.finish()
                gaps += ["The run was killed, and then resumed."] * (not ended)
                replayer, poisoned_ns = _replayer(run, set_up_stretch(run, world_ns), findings)
                stretch, clock, ended = run["stretch"], None, False
            elif topic == "/clock":
                clock = data
            elif topic == END:
                ended = True
            elif topic == TAPES and replayer:
                tape = unpack(data)
                gaps += [gap for gap in _gaps(tape) if gap not in gaps]
                replayer.add(tape, world_ns)
        if replayer:
            replayer.finish()
        gaps += ["The run was killed, or is still going."] * (not ended and not records.damaged)
    except Difference as found:
        clock = clock or next((data for topic, _, data in stream if topic == "/clock"), None)
        at_ns, about = found.world_ns, "about "
        if clock and found.tick_ns is not None:
            at_ns, about = found.tick_ns - json.loads(clock)["origin_ns"], ""
        if at_ns + SECOND < poisoned_ns:
            return f"At {about}{at_ns / SECOND:.3f} s of world time, {found}."
        gaps.append("An injected `nan` fault changed messages on their way, which is not recorded.")
    return None


def _replayer(run: dict[str, Any], setup: Setup, findings: Findings) -> tuple[Replayer, int]:
    """With the world time from which messages may have been poisoned on purpose."""
    if run["kinds"] != [kind.__name__ for kind in KINDS]:
        raise BadInput(
            f"This run was made by midstride {run['midstride']}, whose messages differ. Replay it with that."
        )
    experiment = setup.experiment
    plan = replace(PlanBuilder(setup).plan(0), seed=tuple(map(int, run["seed"])))
    poisoned_ns = min((nanos(fault.at) for fault in experiment.faults if fault.kind == "nan"), default=NEVER)
    return Replayer(plan, experiment.run.clock == "wall", findings), poisoned_ns


def _gaps(tape: dict[str, Any]) -> list[str]:
    if tape["incarnation"] and not tape["batch"]:
        return [f"The {tape['worker']} was replaced, and what it did just before was lost with it."]
    if tape.get("steps_only"):
        return ["On the virtual clock, only a run's start is recorded call by call. For all of it, set run.replayable."]
    return []
