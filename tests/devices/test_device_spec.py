"""A device's spec, as stored in `device.json` and in exports."""

import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from midstride.devices.spec import SpecDevice, describe_device
from midstride.devices.wrappers import UserDevice

from support import toys


@pytest.mark.parametrize(
    "space",
    [
        Box(-np.inf, np.array([[0.1, np.inf]], np.float32)),
        Box(0, 255, (4, 4, 3), np.uint8),
        Box(-1, 1, (), np.float64),
        Dict([("z", Discrete(3, start=-1)), ("a", Tuple([MultiBinary([2, 2]), MultiDiscrete([2, 5], start=[1, 0])]))]),
    ],
    ids=str,
)
def test_a_spec_keeps_any_space(space):
    device = toys.Counter()
    device.observation_space = space
    rebuilt = SpecDevice(json.loads(json.dumps(describe_device(UserDevice(device)), allow_nan=False))).observation_space
    assert rebuilt == space and str(rebuilt) == str(space)
