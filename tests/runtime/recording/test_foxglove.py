"""The JSON channels keep to what Foxglove's parser takes, and hold readings and actions to plot."""

import json
from collections import defaultdict

import numpy as np
import pytest
from mcap.reader import make_reader

import midstride
from midstride.runtime.messages import INCARNATION_BITS
from midstride.runtime.recording.json_schema import encode_message
from midstride.runtime.recording.plot_channels import PlotChannels

from support import toys

MS = toys.MS
PLAIN_TYPES = ("boolean", "string", "number", "integer")


def check_schema(schema):
    """The rules of parseJsonSchema.ts, in Foxglove's mcap-support."""
    assert schema["type"] == "object"
    for field in schema["properties"].values():
        inner = field["items"] if field["type"] == "array" else field
        if inner["type"] not in PLAIN_TYPES:
            check_schema(inner)


def json_channels(folder):
    """By topic, each message's world time and value. Like JavaScript, it takes no NaN or Infinity."""
    channels = defaultdict(list)
    with (folder / "recording/000001.mcap").open("rb") as file:
        for schema, channel, message in make_reader(file).iter_messages():
            if channel.message_encoding == "json":
                check_schema(json.loads(schema.data))
                channels[channel.topic].append((message.log_time, json.loads(message.data, parse_constant=pytest.fail)))
    return channels


def test_readings_and_actions_are_those_of_the_steps_at_their_world_times(tmp_path):
    toys.play(None, "own-agent", steps=3000, out=tmp_path)
    channels, steps = json_channels(tmp_path), midstride.read(tmp_path).steps
    times_ns = np.round(steps["world_seconds"] * 1e9).astype(int).tolist()
    rows = [times_ns.index(world_ns) for world_ns, _ in channels["/readings"]]
    assert rows[:500] == list(range(500))
    assert 520 < len(rows) < 540  # then one step in a hundred
    readings = [fields["observation"] for _, fields in channels["/readings"]]
    np.testing.assert_allclose(readings, steps["observation"][rows], rtol=1e-6)
    assert [fields["applied"] for _, fields in channels["/actions"]] == steps["applied"][rows].tolist()


def test_a_nested_reading_has_a_field_for_each_array(tmp_path):
    toys.play({"world.kind": "support.toys:Nested"}, steps=20, out=tmp_path)
    assert json_channels(tmp_path)["/readings"][0][1] == {"speed": [0.5, -2], "parts_0": 2, "parts_1": [0]}


def batch(incarnation, ticks_ms, value):
    columns = {"episode": [incarnation << INCARNATION_BITS], "applied": [1] * len(ticks_ms)}
    columns |= {"tick_ns": [tick * MS for tick in ticks_ms], "value": [value] * len(ticks_ms)}
    return {"sent": {"world": {"observations": columns}}}


def test_a_fast_world_is_thinned_and_each_incarnation_has_its_own_clock():
    plots = PlotChannels(MS, virtual=False)
    reading = {"image": np.zeros((9, 9)), "mission": "go", "range": np.array([np.inf, 2])}
    plots.add(batch(0, range(1000, 1030), reading))
    plots.add(batch(0, range(1030, 1050), reading))
    assert list(plots.take()) == []
    plots.add_clock(0, 1000 * MS)
    plots.add(batch(1, [500], reading))
    plots.add_clock(1, 400 * MS)
    readings = [(world_ns // MS, encode_message(fields)) for topic, world_ns, fields in plots.take() if "read" in topic]
    assert readings == [(time_ms, b'{"range":[null,2.0]}') for time_ms in (0, 20, 40, 100)]
