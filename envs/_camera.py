"""Pictures of a MuJoCo model, through MuJoCo's renderer or, with no OpenGL, by casting rays."""

import atexit
import copy
import functools
import importlib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from scanrl.suite import Canvas, InputError, log, suggest

_SIZE = 320, 240
_SHAPE = ("qpos0", "body_pos", "body_quat", "geom_pos", "geom_quat", "geom_size", "site_pos")


def draw(canvas: Canvas, named: Any, model: Any, pose: Mapping[str, Any]) -> None:
    """`named` is MuJoCo's own model, and `model` MJX's, whose shape may have been drawn."""
    camera = _Camera(named, canvas.camera, *canvas.room or _SIZE)
    for name in _SHAPE if model is not None else ():
        getattr(camera.model, name)[:] = getattr(model, name)
    canvas.picture(camera.shoot(pose))


@functools.lru_cache(maxsize=1)
class _Camera:
    def __init__(self, named: Any, name: str | None, width: int, height: int) -> None:
        """With no `name`, the model's first camera."""
        self.mujoco = mujoco = importlib.import_module("mujoco")
        self.model = model = copy.copy(named)
        self.data, self.view, self.size = mujoco.MjData(model), mujoco.MjvCamera(), (height, width)
        model.vis.global_.offwidth, model.vis.global_.offheight = width, height
        names = [model.camera(index).name for index in range(model.ncam)]
        if name is not None and name not in names:
            hint = suggest(name, filter(None, names)) if any(names) else "It has no named cameras."
            raise InputError(f"--camera: the model has no '{name}'. {hint}")
        mujoco.mjv_defaultFreeCamera(model, self.view)
        if names:
            self.view.type = mujoco.mjtCamera.mjCAMERA_FIXED
            self.view.fixedcamid = names.index(name) if name else 0
        try:
            with warnings.catch_warnings(action="ignore"):
                self.renderer = mujoco.Renderer(model, height, width)
            atexit.register(self.renderer.close)  # before the OpenGL library shuts down
        except Exception:  # each OpenGL library fails in its own way
            self.renderer, self.scene = None, mujoco.MjvScene(model, model.ngeom + 10_000)
            log.info("OpenGL did not start, so the picture is plainer. Try MUJOCO_GL=egl.")

    def shoot(self, pose: Mapping[str, Any]) -> np.ndarray:
        for name, value in pose.items():
            getattr(self.data, name)[:] = value
        self.mujoco.mj_forward(self.model, self.data)
        if self.renderer is None:
            return self._cast_rays()
        self.renderer.update_scene(self.data, self.view)
        return self.renderer.render()

    def _cast_rays(self) -> np.ndarray:
        mujoco, model, scene, shown = self.mujoco, self.model, self.scene, self.mujoco.MjvOption()
        height, width = self.size
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(model, self.data, shown, None, self.view, everything, scene)
        lens = mujoco.mjv_averageCamera(*scene.camera)
        eye, half = lens.pos.astype(float), lens.frustum_top / lens.frustum_near
        down, across = np.indices((height, width)).reshape(2, -1, 1) * (2 * half / height)
        rays = lens.forward + (half - down) * lens.up
        rays += (across - half * width / height) * np.cross(lens.forward, lens.up)
        rays /= np.linalg.norm(rays, axis=1, keepdims=True)

        hit, far, normal = np.empty(len(rays), np.int32), np.empty(len(rays)), np.empty(rays.shape)
        found = hit, far, normal.ravel(), len(rays), mujoco.mjMAXVAL
        mujoco.mj_multiRay(model, self.data, eye, rays.ravel(), shown.geomgroup, True, -1, *found)
        colours = np.full((model.ngeom + 1, 3), 0.1)  # the last is the sky's
        for geom in scene.geoms[: scene.ngeom]:
            if geom.objtype == mujoco.mjtObj.mjOBJ_GEOM:
                colours[geom.objid] = geom.rgba[:3]
        light = np.where(hit < 0, 1, 0.45 + 0.55 * np.abs((normal * rays).sum(axis=1)))
        # A chequered ground shows motion when the camera follows the body.
        squares = np.floor((eye + far[:, None] * rays)[:, :2] * 4 / model.stat.extent).sum(axis=1)
        is_ground = (hit >= 0) & (model.geom_type[hit] == mujoco.mjtGeom.mjGEOM_PLANE)
        light = np.where(is_ground, 0.25 + 0.08 * (squares % 2), light)
        pixels = colours[hit] * light[:, None]
        for site in scene.geoms[: scene.ngeom]:  # rays pass through sites, which mark targets
            if (
                site.objtype == mujoco.mjtObj.mjOBJ_SITE
                and site.type == mujoco.mjtGeom.mjGEOM_SPHERE
            ):
                along = rays @ (site.pos - eye)
                is_on = (along > 0) & (((site.pos - eye) ** 2).sum() - along**2 < site.size[0] ** 2)
                pixels[is_on] += site.rgba[3] * (site.rgba[:3] - pixels[is_on])
        return 255 * pixels.reshape(height, width, 3)
