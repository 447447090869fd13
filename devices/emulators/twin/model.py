"""Loads the twin's MuJoCo model."""

from pathlib import Path

from midstride.devices.emulators.twin.scene import CUBE_SIDE_M
from midstride.runtime.errors import BadInput

try:
    import mujoco as mujoco
except ImportError:
    raise BadInput("The SO-101's twin needs MuJoCo. Run `pip install 'midstride[mujoco]'`.") from None

_CUBE_KG = 0.015


def load_model(with_cube: bool) -> mujoco.MjModel:
    """Its first six joints are the arm's. The cube's, if it has one, follows."""
    spec = mujoco.MjSpec.from_string(Path(__file__).with_name("so101.xml").read_text(encoding="utf-8"))
    if with_cube:
        cube = spec.worldbody.add_body(name="cube")
        cube.add_freejoint()
        size = [CUBE_SIDE_M / 2] * 3
        cube.add_geom(name="cube", size=size, mass=_CUBE_KG, contype=4, conaffinity=3, rgba=[0.85, 0.1, 0.1, 1])
    return spec.compile()
