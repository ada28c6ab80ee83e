"""What MuJoCo works out from a model's masses, as `mj_setConst` does, but for traced values too."""

import importlib
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

SOURCES = ("body_mass", "body_inertia", "dof_armature", "actuator_gear")
_PREFIX = "derived "  # in a task's parameters, before the name of a field that follows from them
_FREE, _BALL = 0, 1  # kinds of joint
_SLIDES = 2  # in `body_simple`: a body that only slides along the axes


def split(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A task's parameters, and the fields that `Constants.of` added to them."""
    fields = {k.removeprefix(_PREFIX): x for k, x in values.items() if k.startswith(_PREFIX)}
    return {k: x for k, x in values.items() if not k.startswith(_PREFIX)}, fields


class Constants:
    """They are all measured in the model's first pose, where no mass moves any Jacobian."""

    def __init__(self, model: Any) -> None:
        mujoco = importlib.import_module("mujoco")
        self._model, self._data = model, (data := mujoco.MjData(model))
        mujoco.mj_fwdPosition(model, data)
        self._moves, self._turns = np.zeros((2, model.nbody, 3, model.nv))
        self._below = np.eye(model.nbody)  # [b, c]: whether c is in the subtree of b
        for body in range(model.nbody - 1, 0, -1):
            mujoco.mj_jacBodyCom(model, data, self._moves[body], self._turns[body], body)
            self._below[model.body_parentid[body]] += self._below[body]
        self._turns = np.einsum("bij,biv->bjv", data.ximat.reshape(-1, 3, 3), self._turns)

        # How fast each tendon and actuator lengthens, and the force of inertia, for each velocity.
        self._tendons, moments = np.zeros((model.ntendon, model.nv)), np.zeros((model.nu, model.nv))
        whole = np.zeros((model.nv, model.nv))
        for dof, unit in enumerate(np.eye(model.nv)):
            data.qvel[:] = unit
            mujoco.mj_fwdVelocity(model, data)
            mujoco.mj_mulM(model, data, whole[dof], unit)
            self._tendons[:, dof], moments[:, dof] = data.ten_velocity, data.actuator_velocity
        self._rest = whole - self._inertia(np, *(getattr(model, name) for name in SOURCES[:3]))
        self._moments = moments

        # A free joint's moves share their mean, as do its turns and a ball joint's.
        joints, dofs = model.dof_jntid, np.arange(model.nv)
        is_whole = np.isin(model.jnt_type[joints], (_FREE, _BALL))
        group = np.where(is_whole, dofs - (dofs - model.jnt_dofadr[joints]) % 3, dofs)
        self._shared = (group[:, None] == group) / np.where(is_whole, 3, 1)

    def _inertia(self, xp: Any, mass: Any, inertia: Any, armature: Any) -> Any:
        moving = xp.einsum("b,biv,biw->vw", mass, self._moves, self._moves)
        turning = xp.einsum("bi,biv,biw->vw", inertia, self._turns, self._turns)
        return moving + turning + xp.diag(armature)

    def of(self, changed: Any) -> dict[str, Any]:
        """The derived fields of an MJX model, as further parameters of its task."""
        sources = [getattr(changed, name) for name in SOURCES]
        if any(isinstance(x, jax.core.Tracer) for x in sources):
            with jax.default_matmul_precision("highest"):
                fields = self._fields(jnp, *sources)
        else:
            fields = self._fields(np, *(np.asarray(x, float) for x in sources))
        present = {name: _field(changed, name) for name in fields}
        return {
            _PREFIX + name: jnp.asarray(x, present[name].dtype)
            for name, x in fields.items()
            if isinstance(present[name], jax.Array) and present[name].size
        }

    def _fields(self, xp: Any, mass: Any, inertia: Any, armature: Any, gear: Any) -> dict[str, Any]:
        model, data = self._model, self._data
        matrix = self._rest + self._inertia(xp, mass, inertia, armature)
        inverse, subtree = xp.linalg.inv(matrix), self._below @ mass

        moves, turns = (
            xp.einsum("biv,vw,biw->b", x, inverse, x) / 3 for x in (self._moves, self._turns)
        )
        bodies = xp.stack([xp.where(moves > 1e-15, moves, turns), turns], axis=1)
        bodies = xp.where(bodies > 1e-15, bodies, moves[:, None])
        sliding = 1 / xp.maximum(mass, 1e-15)
        slides = model.body_simple == _SLIDES
        bodies = xp.where(slides[:, None], sliding[:, None] * np.array([1, 0]), bodies)
        own = model.actuator_gear[:, 0]
        moments = self._moments * xp.where(own != 0, gear[:, 0] / np.where(own, own, 1), 1)[:, None]
        centres = (self._below * mass) @ data.xipos / xp.maximum(subtree, 1e-15)[:, None]
        centres = xp.where(subtree[:, None] > 1e-15, centres, data.xipos)
        watched = np.where(model.cam_targetbodyid < 0, model.cam_bodyid, model.cam_targetbodyid)
        return {
            "body_subtreemass": subtree,
            "body_invweight0": bodies,
            "dof_invweight0": xp.where(
                slides[model.dof_bodyid], sliding[model.dof_bodyid], self._shared @ xp.diag(inverse)
            ),
            "dof_M0": xp.diag(matrix),
            "tendon_invweight0": xp.einsum("tv,vw,tw->t", self._tendons, inverse, self._tendons),
            "actuator_acc0": xp.linalg.norm(moments @ inverse, axis=1),
            "cam_poscom0": data.cam_xpos - centres[watched],
        }


def _field(model: Any, name: str) -> Any:
    try:
        return attrgetter(name)(model)
    except AttributeError:  # MJX keeps only those that it reads
        return None
