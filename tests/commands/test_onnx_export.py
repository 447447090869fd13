"""`export --out policy.onnx`, against `load_policy`."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from onnxruntime import InferenceSession

import midstride
from midstride import BadInput, Sample
from midstride.runtime.readings import named_arrays

from support import toys
from support.recorded import EVERY_AGENT, SMALL

OBSERVATIONS = {
    "box": Box(np.float32([-1, 100, 5]), np.float32([1, 900, 5])),
    "range": Box(0, np.inf, (1,)),
    "discrete": Discrete(30, start=-2),
    "nested": Dict(
        speed=Box(-9, 9, (2, 2), np.float64),
        parts=Tuple([Discrete(3, start=1), Box(0, 255, (2,), np.uint8)]),
        gears=MultiDiscrete([2, 3], start=[0, 4]),
        switches=MultiBinary(2),
    ),
}
ACTIONS = {
    "box": (Box(np.float32([-2, 10, 3]), np.float32([1, 50, 3])), [0, 10, 3]),
    "doubles": (Box(-0.1, 0.3, (2, 1), np.float64), 0.0),
    "integers": (Box(-900, 900, (2,), np.int16), 7),
    "discrete": (Discrete(5, start=-1), 2),
    "gears": (MultiDiscrete([2, 3], start=[1, -1]), [2, 0]),
    "keys": (Dict(fire=MultiBinary(2), move=Discrete(3, start=-1)), None),
    "mixed": (Dict(grip=Discrete(2), move=Box(-1, 1, (2,))), None),
}


class Dice(toys.Counter):
    """Its readings and rewards are random."""

    def __init__(self, observations, actions):
        self.observation_space = OBSERVATIONS[observations]
        self.action_space, self.safe_action = ACTIONS[actions]

    def reset(self, now, rng):
        self.rng = rng
        self.observation_space.seed(1)

    def write(self, now, action):
        pass

    def read(self, now):
        return Sample(self.observation_space.sample(), self.rng.normal())


def train(folder, observations, actions, changes=None):
    world = {"kind": f"{__file__}:Dice", "options": {"observations": observations, "actions": actions}}
    toys.play(SMALL | {"agent.hidden": [16, 8]} | (changes or {}), {"world": world}, steps=200, out=folder)


def wild(value, rng):
    """With some of its floats far out of range, or not finite."""
    if isinstance(value, dict):
        return {key: wild(part, rng) for key, part in value.items()}
    if not (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
        return value
    factors = rng.choice(
        [1, -30, 1e6, 1e30, np.inf, -np.inf, np.nan], value.shape, p=[0.64, 0.1, 0.1, 0.1] + [0.02] * 3
    )
    return (value * factors).astype(value.dtype)


@pytest.mark.parametrize(
    ("observations", "actions", "changes"),
    [
        ("box", "box", {}),
        ("nested", "doubles", {}),
        ("discrete", "integers", {}),
        ("box", "discrete", {}),
        ("nested", "discrete", {"agent.layer_norm": False}),
        ("discrete", "gears", {"perception.normalise": False}),
        ("nested", "keys", {}),
    ],
)
def test_the_model_gives_the_actions_of_load_policy(tmp_path, observations, actions, changes):
    train(tmp_path, observations, actions, changes)
    policy = midstride.load_policy(midstride.export(tmp_path))
    model = InferenceSession(midstride.export(tmp_path, out=tmp_path / "policy.onnx"))
    space, rng = OBSERVATIONS[observations], np.random.default_rng(0)
    space.seed(0)
    readings = [space.sample() for _ in range(300)] + [wild(space.sample(), rng) for _ in range(300)]
    expected = []
    for reading in readings:
        policy.reset()
        expected.append(named_arrays(policy(reading), "action"))

    arrays = [named_arrays(reading) for reading in readings]
    outputs = model.run(list(expected[0]), {name: np.stack([row[name] for row in arrays]) for name in arrays[0]})
    for name, output in zip(expected[0], outputs, strict=True):
        wanted = np.stack([row[name] for row in expected])
        assert (output.dtype, output.shape) == (wanted.dtype, wanted.shape)
        assert len(np.unique(wanted)) > 1
        np.testing.assert_allclose(output, wanted, rtol=1e-5, atol=1e-5)
    if len(outputs) == 1:
        assert all(action in policy.action_space for action in outputs[0])
    assert model.get_modelmeta().custom_metadata_map["period_s"] == "0.01"


@pytest.mark.parametrize(("observations", "readings"), [("discrete", [-3, 28]), ("range", [[np.inf], [np.nan]])])
def test_a_reading_that_cannot_be_used_gives_the_safe_action(tmp_path, observations, readings):
    train(tmp_path, observations, "box")
    model = InferenceSession(midstride.export(tmp_path, out=tmp_path / "policy.onnx"))
    assert (
        model.run(None, {"observation": np.array(readings, OBSERVATIONS[observations].dtype)})[0].tolist()
        == [[0, 10, 3]] * 2
    )


@pytest.mark.parametrize(
    ("agent", "changes", "named"),
    [
        ("sac", {"perception.history": 2}, "perception.history"),
        ("sac", {"perception.actions": 1}, "perception.actions"),
        ("sac", {"perception.applied": True}, "perception.applied"),
        ("sac", {"perception.age": True}, "perception.age"),
        ("sac", {"perception.function": "numpy:tanh"}, "perception.function"),
        ("pipeline", {}, "agent.pipeline"),
        ("planner", {}, "mcts to ONNX: it searches"),
        ("deep-temporl", {}, "temporl to ONNX: it holds"),
        ("table", {}, "only sac and dqn"),
    ],
)
def test_what_a_model_cannot_hold_is_refused_by_name(tmp_path, agent, changes, named):
    target, own = EVERY_AGENT[agent]
    toys.play(own | changes, target, steps=5, out=tmp_path)
    with pytest.raises(BadInput, match=named):
        midstride.export(tmp_path, out=tmp_path / "policy.onnx")
    assert not list(tmp_path.glob("*.onnx"))


def test_continuous_actions_in_several_parts_are_refused(tmp_path):
    train(tmp_path, "box", "mixed")
    with pytest.raises(BadInput, match="sac with actions of Dict"):
        midstride.export(tmp_path, out=tmp_path / "policy.onnx")
