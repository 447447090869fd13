import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from midstride import BadInput, Choice, Transition
from midstride.runtime.messages import Command, Observation
from midstride.runtime.topics import TOPICS
from midstride.runtime.transport.codec import Codec, Malformed

COMMAND = ("actor", 2, 7, 1234, TOPICS["commands"], Command(1, 10, 11, np.array([0.5], np.float32), True))
DTYPES = st.sampled_from(["?", "i1", "i4", "i8", "u1", "u8", "f2", "f4", "f8"])


def round_trip(message):
    codec = Codec()
    topic = next(topic for topic in TOPICS.values() if type(message) in topic.kinds)
    return codec.decode(codec.encode(("world", 0, 1, 2, topic, message)), topic)[-1]


def test_a_frame_is_plain_msgpack_with_its_header_first():
    parts = msgpack.unpackb(Codec().encode(COMMAND))
    assert parts[1:8] == ["actor", 2, 7, 1234, 1, 10, 11]
    assert parts[8].data == b"\x00\x00\x00\x3f"


@settings(derandomize=True, max_examples=60, deadline=None)
@given(arrays(DTYPES, array_shapes(min_dims=0, max_dims=3, min_side=0)))
def test_arrays_come_back_the_same_and_writable(array):
    value = round_trip(Observation(0, 0, 0, 0.0, 0, 0, False, 0, {"a": array.T})).value["a"]
    np.testing.assert_array_equal(value, array.T, strict=True)
    assert value.flags.writeable


def test_a_transition_keeps_its_choices():
    state = np.ones(2, np.float32)
    back = round_trip(Transition(state, Choice(3, -0.5, 4, 1, {"n": [1, 2]}), 1.5, 0.01, state, None, True, False))
    assert (back.choice, back.next_choice, back.choice.hold) == (Choice(3, -0.5, 4, 1, {"n": [1, 2]}), None, 4)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.data())
def test_a_damaged_frame_is_refused_or_still_a_command(data):
    frame = bytearray(Codec().encode(COMMAND))
    at = data.draw(st.integers(0, len(frame) - 1))
    frame[at : at + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=3))
    try:
        message = Codec().decode(bytes(frame), TOPICS["commands"])[-1]
    except Malformed:
        return
    assert [type(field) for field in message[:3]] == [int] * 3
    assert type(message) is Command


def test_a_frame_on_another_topic_is_refused():
    with pytest.raises(Malformed):
        Codec().decode(Codec().encode(COMMAND), TOPICS["observations"])


@pytest.mark.parametrize(("action", "words"), [(object(), "cannot carry"), (np.zeros(2**20), "over the limit")])
def test_the_sender_refuses_what_cannot_travel(action, words):
    with pytest.raises(BadInput, match=words):
        round_trip(Command(0, 0, 0, action, True))
