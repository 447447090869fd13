"""Against the maker's published figures, and against a product of rotations about the published axes."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from midstride import DeviceFault
from midstride.devices.emulators.twin.model import load_model, mujoco
from midstride.devices.guard.workspace import Base, Part, Workspace
from midstride.devices.robots.so101 import kinematics

AXES = [
    ((0.0388, 0, 0.0624), (0, 0, -1)),
    ((0.0692, -0.0183, 0.1166), (0, 1, 0)),
    ((0.0972, -0.0183, 0.2292), (0, 1, 0)),
    ((0.2321, -0.0183, 0.2344), (0, 1, 0)),
    ((0.2932, 0, 0.2344), (-1, 0, 0)),
]
POSES = np.random.default_rng(0).uniform([-1.9, -1.7, -1.2, -1.6, -2.7, 0], [1.9, 1.7, 1.6, 1.6, 2.7, 1.9], (100, 6))
WORKSPACE = Workspace(((0.0, 0.3), (-0.2, 0.2), (0.04, 0.2)), Base(0.04, 0.06, 0.14))


def test_the_grasp_point_is_where_the_axes_put_it():
    for pose in POSES:
        point = np.array([0.3914, 0, 0.2265])
        for (origin, axis), angle in reversed(list(zip(AXES, pose, strict=False))):
            point = Rotation.from_rotvec(np.multiply(axis, angle)).apply(point - origin) + origin
        assert kinematics.parts(pose)[0].centre == pytest.approx(point, abs=1e-9)


def test_gravity_takes_what_the_maker_says():
    assert kinematics.gravity_torques([0] * 6) == pytest.approx([0, 0.539, 0.453, 0.117, 0, 0], abs=0.002)


def test_the_inverse_finds_the_pose_again():
    ahead = [pose for pose in POSES if kinematics.parts([0, *pose[1:]])[0].centre[0] > 0.06]
    assert len(ahead) > 50
    for pose in ahead:
        (found,) = kinematics.poses_reaching(kinematics.parts(pose)[0].centre, pose[1:4].sum(keepdims=True), pose)
        assert found == pytest.approx(pose, abs=1e-6)
    assert np.isnan(kinematics.poses_reaching((0.6, 0, 0.1), np.zeros(1), POSES[0])).any()


def arm(grasp, elbow=(0.1, 0, 0.2)):
    return [Part("grasp point", grasp, 0.0, 0.0), Part("elbow", elbow, 0.03, 0.03)]


@pytest.mark.parametrize(
    ("before", "after", "share"),
    [
        (arm((0.2, 0, 0.1)), arm((0.21, 0, 0.09)), 1),
        (arm((0.2, 0, 0.043)), arm((0.2, 0, 0.033)), 0.5),  # 3 mm to the floor, and 2 of slack
        (arm((0.2, 0, 0.118)), arm((0.2, 0, 0.078)), 0.5),  # 8 cm in 0.4 s allows 2 cm in this tenth of a second
        (arm((0.2, 0, 0.02)), arm((0.2, 0, 0.019)), 0),
        (arm((0.2, 0, 0.02)), arm((0.21, 0, 0.03)), 1),
        (arm((0.103, 0, 0.1)), arm((0.093, 0, 0.1)), 0.5),  # the base
        (arm((0.103, 0, 0.16)), arm((0.093, 0, 0.16)), 1),  # over it
        (arm((0.2, 0, 0.1), (0.2, 0, 0.073)), arm((0.2, 0, 0.1), (0.2, 0, 0.063)), 0.5),
    ],
)
def test_a_move_is_cut_short_at_the_bounds(before, after, share):
    assert WORKSPACE.allowed_share(before, after, 0.1) == pytest.approx(share)


def test_a_part_well_outside_halts():
    WORKSPACE.check(arm((0.32, 0, 0.1)))
    with pytest.raises(DeviceFault, match=r"grasp point is 4.0 cm outside"):
        WORKSPACE.check(arm((0.34, 0, 0.1)))
    with pytest.raises(DeviceFault, match=r"elbow is 3.5 cm below"):
        WORKSPACE.check(arm((0.2, 0, 0.1), (0.2, 0, 0.035)))


def test_no_pose_within_the_workspace_comes_near_the_twins_base():
    """Also with the jaw wide open and the hand folded back, where it can strike the base from the side."""
    model = load_model(with_cube=False)
    model.geom("base").margin = 0.005
    data = mujoco.MjData(model)
    workspace = Workspace(((0.17, 0.30), (-0.15, 0.15), (0.04, 0.20)), kinematics.BASE)
    low, high = [-0.8, -1.745, 0.8, 0.3, -2.744, 1.0], [0.8, -0.8, 1.69, 1.658, 2.841, 2.1]
    poses = np.random.default_rng(0).uniform(low, high, (20_000, 6)).tolist()
    within = [pose for pose in poses if workspace.clearance(kinematics.parts(pose)) >= 0]
    assert len(within) > 1000
    for pose in within:
        data.qpos[:] = np.subtract(pose, [0, 0, 0, 0, 0, 0.175])  # the twin's jaw is closed at -0.175
        mujoco.mj_forward(model, data)
        assert model.geom("base").id not in data.contact.geom, pose
