"""With `perception.flatten = false`, states are dicts of typed arrays."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import midstride
from midstride import Agent, BadInput, Choice

from support import toys
from support.recorded import record

SIDE = 32
problems, states, loaded = [], [], []


class Camera(toys.Counter):
    """The image is noise whose first pixel is the step. It was captured 4 ms before it is read."""

    observation_space = Dict(
        image=Box(0, 255, (SIDE, SIDE, 3), np.uint8), arm=Tuple([Box(-9, 9, (2,), np.float64), Discrete(3)])
    )

    def reset(self, now, rng):
        super().reset(now, rng)
        self.rng = rng

    def read(self, now):
        sample, image = super().read(now), self.rng.integers(0, 256, (SIDE, SIDE, 3), np.uint8)
        image[0, 0, 0] = self.step
        return sample._replace(
            observation={"image": image, "arm": ([0.5, -2], 1)}, captured_ns={"image": now - 4 * toys.MS}
        )


class Looking:
    def begin_episode(self):
        pass

    def on_weights(self, weights):
        loaded.append(int(weights["seen"][0]))

    def choose(self, weights, state, rng):
        assert state["image"].dtype == np.uint8
        states.append((state, int(weights["seen"][0]), loaded[-1] if loaded else None))
        return Choice([state["image"].flat[0] / 10])


def looking(problem, rng):
    problems.append(problem)
    return Agent(Looking(), toys.Listener())


def cropped(observation):
    assert set(observation) == {"image", "arm"} and len(observation["arm"]) == 2
    return {"image": observation["image"][:4, :4]}


def target(**perception):
    return {
        "world": {"kind": f"{__name__}:Camera", "options": {"length": 5}},
        "agent": {"kind": f"{__name__}:looking"},
        "perception": {"flatten": False} | perception,
    }


def spec_of(state):
    return {name: (array.shape, array.dtype.name) for name, array in state.items()}


def test_the_policy_and_the_learner_get_the_arrays_that_the_problem_describes():
    toys.play(None, target(), episodes=1)
    spec = {"image": ((SIDE, SIDE, 3), "uint8"), "arm.0": ((2,), "float64"), "arm.1": ((), "int64")}
    assert problems[-1].state_spec == spec == spec_of(states[-1][0]) == spec_of(toys.observed[-1].next_state)
    assert [step.next_state["image"][0, 0, 0] for step in toys.observed] == [1, 2, 3, 4, 5]
    assert toys.observed[0].state["arm.0"].tolist() == [0.5, -2]


def test_the_policy_is_told_of_each_set_of_weights_before_it_acts_on_them():
    toys.play(None, target(), episodes=1)
    assert [(used, told) for _, used, told in states[-5:]] == [(0, 0), (0, 0), (1, 1), (2, 2), (3, 3)]


def test_history_actions_and_ages_join_the_state():
    toys.play(None, target(history=3, actions=2, applied=True, age=True), episodes=2)
    first, fourth = toys.observed[5].state, toys.observed[8].state
    assert first["image"][:, 0, 0, 0].tolist() == [0, 0, 0] and first["actions"].tolist() == [[-0.5], [-0.5]]
    assert fourth["image"][:, 0, 0, 0].tolist() == [3, 2, 1]
    np.testing.assert_allclose([*fourth["actions"], fourth["applied"]], [[0.2], [0.1], [0.2]])
    assert (fourth["image.age_s"], fourth["arm.0.age_s"]) == (np.float32(0.004), 0)
    assert spec_of(fourth) == problems[-1].state_spec


def test_the_perception_function_sees_the_devices_form_and_names_the_arrays():
    toys.play(None, target(function=f"{__name__}:cropped"), episodes=1)
    assert spec_of(toys.observed[0].state) == problems[-1].state_spec == {"image": ((4, 4, 3), "uint8")}


def test_an_image_is_recorded_once_with_its_capture_time_and_replays(tmp_path):
    record(tmp_path, None, target(history=2), episodes=40)
    steps = midstride.read(tmp_path).steps
    images = steps["observation"]["image"]
    assert (images.dtype, images.shape) == (np.uint8, (240, SIDE, SIDE, 3))
    assert images.nbytes < sum(path.stat().st_size for path in tmp_path.glob("recording/*")) < 1.15 * images.nbytes
    np.testing.assert_allclose(steps["world_seconds"] - steps["captured_seconds"]["image"], 0.004, atol=1e-9)
    np.testing.assert_allclose(steps["captured_seconds"]["arm.0"], steps["world_seconds"], atol=1e-9)
    assert midstride.replay(tmp_path).complete


def test_a_built_in_agent_refuses_dict_states():
    with pytest.raises(BadInput, match=r"sac.*perception\.flatten"):
        toys.play({"perception.flatten": False}, "Pendulum-v1", steps=1)


def test_dict_states_cross_real_sockets_and_replay(tmp_path):
    tables = toys.tables(toys.Nested) | {"agent": {"kind": "support.recorded:reading_dicts"}}
    result = midstride.run(tables, set={"perception.flatten": False}, steps=100, out=tmp_path, quiet=True)
    assert result.summary["samples"] > 10 and "frames_refused" not in result.summary["counts"]
    assert midstride.replay(tmp_path).complete
