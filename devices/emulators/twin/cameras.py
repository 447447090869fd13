"""Draws what the twin's cameras see, in any process, with no GPU and no screen."""

import os
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from midstride.devices.emulators.twin.model import load_model, mujoco
from midstride.devices.emulators.twin.scene import Scene
from midstride.runtime.errors import BadInput

CAMERAS = ("top", "wrist")
_MOST_GEOMS = 100
_NO_CUBE = (0.0, 0.0, -10.0, 1.0, 0.0, 0.0, 0.0)


class TwinCamera:
    """It has a model of its own, so drawing costs the emulator nothing:

    with closing(TwinCamera("wrist", 64, 64)) as camera:
        frame = camera.draw(twin.scene())
    """

    def __init__(self, name: str, width: int, height: int) -> None:
        if name not in CAMERAS:
            raise BadInput(f"The twin has no camera {name!r}. It has {' and '.join(CAMERAS)}.")
        self._model = model = load_model(with_cube=True)
        self._data = mujoco.MjData(model)
        model.vis.global_.offwidth = width
        model.vis.global_.offheight = height
        self._lamp = model.light("lamp").diffuse.copy()
        self._ambient = model.vis.headlight.ambient.copy()
        self._viewport = mujoco.MjrRect(0, 0, width, height)
        self._options = mujoco.MjvOption()
        self._shapes = mujoco.MjvScene(model, _MOST_GEOMS)
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self._camera.fixedcamid = model.camera(name).id
        self._stack = ExitStack()
        self._open_context(width, height)

    def draw(self, scene: Scene) -> NDArray[np.uint8]:
        """RGB, with the shape (height, width, 3)."""
        model, data = self._model, self._data
        cube = (*scene.cube, *scene.cube_quaternion) if scene.cube and scene.cube_quaternion else _NO_CUBE
        data.qpos[:] = (*scene.angles, *cube)
        model.light("lamp").diffuse = self._lamp * scene.brightness
        model.light("lamp").dir = np.divide(scene.light_direction, np.linalg.norm(scene.light_direction))
        model.vis.headlight.ambient = self._ambient * scene.brightness
        mujoco.mj_kinematics(model, data)
        mujoco.mj_camlight(model, data)
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(model, data, self._options, None, self._camera, everything, self._shapes)
        self._gl.make_current()
        mujoco.mjr_render(self._viewport, self._shapes, self._context)
        upside_down = np.empty((self._viewport.height, self._viewport.width, 3), np.uint8)
        mujoco.mjr_readPixels(upside_down, None, self._viewport, self._context)
        return upside_down[::-1].copy()

    def close(self) -> None:
        self._stack.close()

    def _open_context(self, width: int, height: int) -> None:
        os.environ.setdefault("LP_NUM_THREADS", "0")  # Mesa's threads cost more than they save on so few triangles
        try:
            from mujoco.egl import GLContext

            self._gl = GLContext(width, height)
            self._gl.make_current()
        except (ImportError, AttributeError, RuntimeError) as error:  # which one depends on the library that is missing
            raise BadInput(
                f"The twin's cameras need EGL ({error}). On Debian or Ubuntu, install libegl1 and libgl1-mesa-dri."
            ) from None
        self._context = mujoco.MjrContext(self._model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._stack.callback(self._gl.free)
        self._stack.callback(self._context.free)
        self._stack.callback(self._gl.make_current)  # or another camera's buffers would be freed
