"""What is recorded, and that it can be read after anything."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from mcap.reader import make_reader

import midstride
from midstride import BadInput
from midstride.runtime.recording import mcap_files as segments
from midstride.runtime.storage.run_folder import read_summary
from midstride.runtime.transport.packing import column, pack, unpack

from support import toys
from support.processes import WITH_TOYS, wait_for
from support.recorded import record, record_agent, wanderer


def test_the_reader_gives_the_steps_that_the_device_saw(tmp_path):
    result = toys.play(episodes=2, out=tmp_path)
    steps = midstride.read(tmp_path).steps
    assert steps["observation"][:, 0].tolist() == [0, 1, 2, 3, 4, 5] * 2
    assert steps["reward"].tolist() == [0, 1, 2, 3, 4, 5] * 2
    assert steps["episode"].tolist() == [1] * 6 + [2] * 6
    assert steps["terminated"].tolist() == ([False] * 5 + [True]) * 2 and not steps["truncated"].any()
    assert steps["answered"].tolist() == ([True] * 5 + [False]) * 2
    np.testing.assert_allclose(steps["action"][:5, 0], [0, 0.1, 0.2, 0.3, 0.4], atol=1e-6)
    np.testing.assert_allclose(steps["applied"][:5, 0], [-0.5, 0, 0.1, 0.2, 0.3], atol=1e-6)
    np.testing.assert_allclose(steps["world_seconds"], np.arange(12) * 0.01, atol=1e-9)
    assert steps["world_seconds"][-1] == pytest.approx(result.episodes[-1].world_seconds)


def test_the_reader_gives_nested_observations_metrics_and_calls(tmp_path):
    result = toys.play(None, toys.tables(toys.Nested), steps=300, out=tmp_path)
    recording = midstride.read(tmp_path)
    seen = recording.steps["observation"]
    assert seen["speed"].shape[1:] == (2,) and seen["parts"][1][:3].ravel().tolist() == [0, 1, 2]
    assert recording.metrics["steps"][-1] == 300 and (recording.metrics["on_time"] == 1).all()
    assert len(recording.reactions_us) == result.summary["counts"]["on_time"]
    assert set(recording.reactions_us) == {105.0}  # three links, perception and the policy
    actor = recording.calls["actor"]
    assert set((actor["ended_ns"] - actor["began_ns"])[actor["kind"] == "State"]) == {0, 10_000}


def test_a_resumed_run_reads_as_one(tmp_path):
    toys.play(episodes=2, out=tmp_path)
    midstride.resume(tmp_path, episodes=3, quiet=True)
    steps = midstride.read(tmp_path).steps
    assert steps["episode"][-1] == 5 and (np.diff(steps["world_seconds"]) >= 0).all()


def test_recording_changes_nothing_and_no_folder_records_nothing(tmp_path, monkeypatch):
    recorded = record_agent("sac", tmp_path, steps=250).summary
    monkeypatch.setattr("midstride.runtime.recording.trace_writer.TraceWriter", None)
    assert record_agent("sac", False, steps=250).summary["weights_sha256"] == recorded["weights_sha256"]


def test_the_reference_reader_finds_json_metrics_with_their_schema(tmp_path):
    toys.play(steps=300, out=tmp_path)
    with (tmp_path / "recording" / "000001.mcap").open("rb") as file:
        reader = make_reader(file, validate_crcs=True)
        assert reader.get_summary().chunk_indexes
        messages = list(reader.iter_messages(["/metrics", "/episodes"]))
    assert {channel.topic for _, channel, _ in messages} == {"/metrics", "/episodes"}
    for schema, channel, message in messages:
        assert (channel.message_encoding, schema.encoding) == ("json", "jsonschema")
        properties = json.loads(schema.data)["properties"]
        assert all(properties[name] == {"type": "number"} for name in json.loads(message.data))
    returns = [json.loads(message.data)["return"] for _, channel, message in messages if channel.topic == "/episodes"]
    assert returns == [15.0] * 60


def test_an_unfinished_file_opens_in_the_reference_reader_and_any_prefix_in_ours(tmp_path):
    segment = segments.Segment(tmp_path / "000001.mcap", {}, 0)
    for number in range(3):
        segment.add("/count", number, {"value": number})
        segment.seal()
        segment.flush()
    with segment.path.open("rb") as file:
        assert [message.log_time for _, _, message in make_reader(file).iter_messages("/count")] == [0, 1, 2]
    whole, counts = segment.path.read_bytes(), []
    for length in range(len(whole) + 1):
        segment.path.write_bytes(whole[:length])
        records = segments.Records(tmp_path)
        counts.append(len(list(records)))
        assert not records.damaged, length
    assert counts == sorted(counts) and set(counts) == {0, 2, 3, 4}


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "FORMAT", 4)
    toys.play(steps=20, out=tmp_path)
    monkeypatch.undo()
    for command in (midstride.read, midstride.replay):
        with pytest.raises(BadInput, match=r"format 4.*Upgrade"):
            command(tmp_path)


def test_the_stored_form_of_arrays_is_fixed():
    flat, shaped = (bytes.fromhex(text) for text in ("d61201000200", "c70e0193a33c6932920102c40401000200"))
    assert (pack(np.int16([1, 2])), pack(np.int16([[1, 2]]))) == (flat, shaped)
    assert (unpack(flat).tolist(), unpack(shaped).tolist()) == ([1, 2], [[1, 2]])
    assert unpack(bytes.fromhex("81a161c70d0193a33c69329102c40401000200"))["a"].tolist() == [1, 2]  # formats 1 and 2


def test_a_recording_outlasts_a_release_with_more_kinds_topics_and_fields(tmp_path):
    record(tmp_path / "run", None, wanderer(), steps=120)
    midstride.resume(tmp_path / "run", steps=120, quiet=True)
    later = tmp_path / "later" / "midstride"
    shutil.copytree(Path(midstride.__file__).parent, later, ignore=shutil.ignore_patterns("__pycache__"))

    def change(path, old, new):
        text = (later / path).read_text()
        assert old in text
        (later / path).write_text(text.replace(old, new, 1))

    change("runtime/topics.py", "TOPICS = {", "class Frame(NamedTuple):\n    pixels: int\n\n\nTOPICS = {")
    frames = 'Topic("frames", NEWEST, 99, kinds=(Frame,), recorded="whole"), '
    change("runtime/topics.py", 'Topic("commands"', f'{frames}Topic("commands"')
    change("actors/perception/node.py", 'outputs = ("states",)', 'outputs = ("frames", "states")')
    change("runtime/messages.py", "    keyframe: int = 0", "    volume: int = 7\n    keyframe: int = 0")
    change("runtime/messages.py", "    captured_ns: Captured", "    success: bool = False\n    captured_ns: Captured")
    change(
        "actors/perception/node.py",
        "acted_by, captured_ns, _ = observation",
        "acted_by, _, captured_ns, _ = observation",
    )
    script = "import midstride as m; print(m.__file__, m.replay('run').complete, len(m.read('run').steps['reward']))"
    environment = WITH_TOYS | {"PYTHONPATH": f"{later.parent}:{WITH_TOYS['PYTHONPATH']}"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    rows = len(midstride.read(tmp_path / "run").steps["reward"])
    assert printed.split() == [str(later / "__init__.py"), "True", str(rows)]


def test_a_full_disk_loses_nothing_once_it_is_freed(tmp_path, monkeypatch):
    monkeypatch.setattr("midstride.running.session._WRITE_EVERY_S", 0.0)
    flush, attempts = segments.Segment.flush, []

    def flush_by_halves(segment):
        attempts.append(segment)
        if 10 < len(attempts) < 20:
            with segment.path.open("ab") as file:
                file.write(b"half a chunk")
            raise OSError(28, "No space left on device")
        flush(segment)

    monkeypatch.setattr(segments.Segment, "flush", flush_by_halves)
    result = record(tmp_path, None, wanderer(), steps=1000)
    assert len(attempts) > 20 and result.summary["notices"] == ["Cannot write the recording: No space left on device."]
    assert midstride.replay(tmp_path).complete


@pytest.mark.parametrize("size", ["5", "10kB", "0.5MB", "-1GB", "lots"])
def test_a_bound_that_is_no_size_is_refused(size):
    with pytest.raises(BadInput, match=r"run.recording.*is no size"):
        toys.play({"run.recording": size}, steps=1)


def test_tensorboard_reads_the_scalars(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    toys.play(steps=300, out=tmp_path, tensorboard=True)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    returns = board.Scalars("episodes/return")
    assert [(event.step, event.value) for event in returns] == [(5 * n, 15.0) for n in range(1, 61)]
    assert board.Scalars("metrics/on_time")[-1].value == 1


def test_a_live_run_that_is_killed_leaves_a_recording_that_replays(tmp_path):
    script = f"import midstride, support.recorded as r; midstride.run(r.wanderer(), out={str(tmp_path)!r}, quiet=True)"
    process = subprocess.Popen([sys.executable, "-c", script], env=WITH_TOYS)
    try:
        wait_for(lambda: read_summary(tmp_path).get("steps", 0) >= 300 or process.poll() is not None)
        assert process.poll() is None
    finally:
        process.send_signal(signal.SIGKILL)
        process.wait()
    seconds = midstride.read(tmp_path).steps["world_seconds"]
    assert np.nanmax(seconds) > read_summary(tmp_path)["world_seconds"] - 1
    replayed = midstride.replay(tmp_path)
    assert replayed.ok and not replayed.complete and replayed.commands > 150 and "killed" in str(replayed)
    assert "unfinished" in midstride.report(tmp_path).read_text()


def test_a_live_run_replays_exactly_and_lends_its_timing(tmp_path):
    live = midstride.run(wanderer(), duration=3, out=tmp_path, quiet=True).summary
    replayed = midstride.replay(tmp_path)
    assert replayed.complete and replayed.weights_sha256 == live["weights_sha256"], replayed
    simulated = toys.play({"virtual.tail": ["0s"] * 5}, wanderer(), duration=3, timing_from=tmp_path).summary
    assert simulated["reaction_us"]["p50"] == pytest.approx(live["reaction_us"]["p50"], rel=0.03)


def test_a_simulation_that_outruns_the_schedule_of_writes_loses_no_reading(tmp_path, monkeypatch):
    monkeypatch.setattr("midstride.running.session._WRITE_EVERY_S", 1000)
    monkeypatch.setattr("midstride.running.recording._BEHIND_BYTES", 100_000)
    monkeypatch.setattr("midstride.runtime.recording.recorder._MOST_WAITING_BYTES", 500_000)
    result = toys.play(None, wanderer("support.recorded:Noisy"), steps=1000, out=tmp_path)  # 1 kB a step
    assert "records_lost" not in result.summary["counts"]
    assert len(midstride.read(tmp_path).steps["observation"]) >= 1000


@pytest.mark.parametrize("gaps", [(0,), (1, 2), (4,), (0, 1), range(5)])
def test_a_column_keeps_its_gaps(gaps):
    values = [None if place in gaps else np.full(2, place, np.float32) for place in range(5)]
    assert repr(unpack(pack(column(values)))) == repr(values)
