"""A stored run's limits against those in the file as it is now."""

from copy import deepcopy

import pytest

from midstride import BadInput
from midstride.config.worlds.limits import tighter_limits

BOARD = {
    "kind": "arduino",
    "period": "20ms",
    "expiry": "100ms",
    "rearm": "manual",
    "ramp": "100ms",
    "reset_timeout": "60s",
    "limits": {"duty": [-0.8, 0.8], "speed": [-28.0, 28.0]},
}
TYPED = {"kind": "arduino", "limits": {"duty": 0.8, "speed": 28}}
ARM = {
    "kind": "feetech",
    "period": "25ms",
    "limits": {"speed": 1.0, "current": 1.2},
    "joints": {"pan": {"id": 1, "range": [-0.5, 0.5]}, "tilt": {"id": 2, "range": [-1.0, 1.0], "speed": 2.0}},
}


def test_an_unchanged_file_changes_nothing():
    assert tighter_limits(BOARD, TYPED) == (BOARD, [])
    assert tighter_limits(ARM, ARM) == (ARM, [])
    assert tighter_limits({"kind": "gym", "expiry": "inf"}, {}) == ({"kind": "gym", "expiry": "inf"}, [])


def test_each_side_of_a_limit_is_the_tighter_and_one_set_only_once_holds():
    before = deepcopy(BOARD)
    merged, sentences = tighter_limits(BOARD, {"limits": {"duty": [-1, 0.1], "position": 3}})
    assert merged == BOARD | {"limits": {"duty": [-0.8, 0.1], "speed": [-28, 28], "position": [-3, 3]}}
    assert sentences == [
        "world.limits.duty was 0.8 in the run and is [-1, 0.1] now: the tighter, [-0.8, 0.1], is obeyed.",
        "world.limits.speed was 28 in the run and is not set now: the tighter, 28, is obeyed.",
        "world.limits.position was not set in the run and is 3 now: the tighter, 3, is obeyed.",
    ]
    assert before == BOARD


@pytest.mark.parametrize(
    ("key", "stored", "present", "obeyed"),
    [
        ("ramp", "100ms", "0.5 s", "500ms"),
        ("ramp", "100ms", "0s", "100ms"),
        ("ramp", "0s", None, "100ms"),
        ("expiry", "100ms", "60ms", "60ms"),
        ("expiry", "100ms", "1s", "100ms"),
        ("watchdog", None, "2s", None),  # the default is 100 ms
        ("watchdog", None, "60ms", "60ms"),
        ("reset_timeout", "60s", "5s", "5s"),
        ("rearm", "auto", None, "manual"),
        ("rearm", "manual", "Auto", "manual"),
        ("safe_state", "brake", "coast", "brake"),
    ],
)
def test_the_other_bounds_on_motion(key, stored, present, obeyed):
    merged, (sentence,) = tighter_limits(
        BOARD | ({key: stored} if stored else {}), TYPED | ({key: present} if present else {})
    )
    assert merged.get(key) == obeyed and sentence.startswith(f"world.{key} was")


def test_a_joint_gets_the_tighter_of_what_each_table_gave_it():
    joints = {"renamed": {"ID": 1, "range": [-0.2, 0.9], "Speed": 3, "step": 0.4}, "tilt": {"id": 2, "range": 1}}
    merged, sentences = tighter_limits(ARM, {"limits": {"speed": 0.5, "current": 2, "step": 0.3}, "joints": joints})
    assert merged["limits"] == {"speed": 0.5, "current": 1.2, "step": 0.3}
    assert merged["joints"] == {
        "pan": {"id": 1, "range": [-0.2, 0.5], "speed": 1.0, "step": 0.4},
        "tilt": {"id": 2, "range": [-1, 1], "speed": 0.5},
    }
    assert len(sentences) == 7


@pytest.mark.parametrize(
    ("stored", "present", "message"),
    [
        (BOARD, {"limits": {"speed": [30, 40]}}, "limits.speed was 28 .* no value keeps to both"),
        (ARM, {"joints": {"pan": {"id": 1, "range": [0.5, 1]}}}, "joints.pan.range .* no value keeps to both"),
        (BOARD, {"limits": {"duty": "low"}}, "world.limits.duty is 'low'"),
        (BOARD, {"limits": {"duty": float("nan")}}, "world.limits.duty .* finite"),
        (BOARD, {"limits": {"duty": -0.1}}, "positive"),
        (BOARD, {"limits": 3}, "world.limits is 3"),
        (BOARD, {"ramp": 100}, "world.ramp .* not a duration"),
        (BOARD, {"rearm": "never"}, "world.rearm"),
        (ARM, {"limits": {"sped": 0.1}}, "world.limits.sped"),
    ],
)
def test_disjoint_and_malformed_limits_are_refused(stored, present, message):
    with pytest.raises(BadInput, match=message):
        tighter_limits(stored, present)
