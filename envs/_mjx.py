"""What MuJoCo works out from a model, as `mj_setConst` does, but for traced values too."""

import importlib
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

SOURCES = ("body_mass", "body_inertia", "dof_armature", "actuator_gear")
GEOMETRY = ("body_pos", "body_quat", "body_ipos", "body_iquat", "jnt_pos", "jnt_axis")
WHOLE = "derived "  # in a task's parameters, before the name of a field that is replaced whole
_FREE, _BALL, _SLIDE, _HINGE = range(4)  # kinds of joint
_SPHERE, _CAPSULE, _ELLIPSOID, _CYLINDER, _BOX = PRIMITIVES = range(2, 7)  # kinds of geom
_SLIDES = 2  # in `body_simple`: a body that only slides along the axes


def split(values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A task's parameters, and the whole fields that have been added to them."""
    fields = {k.removeprefix(WHOLE): x for k, x in values.items() if k.startswith(WHOLE)}
    return {k: x for k, x in values.items() if not k.startswith(WHOLE)}, fields


def as_parameters(changed: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Derived fields of an MJX model, as further parameters of its task."""
    present = {name: _field(changed, name) for name in fields}
    return {
        WHOLE + name: jnp.asarray(x, present[name].dtype).reshape(present[name].shape)
        for name, x in fields.items()
        if isinstance(present[name], jax.Array) and present[name].size
    }


class Constants:
    """They are all measured in the model's first pose.

    The arms of tendons and actuators stay the model's own, wherever its bodies are moved.
    """

    def __init__(self, model: Any) -> None:
        mujoco = importlib.import_module("mujoco")
        self._model, self._data = model, (data := mujoco.MjData(model))
        mujoco.mj_fwdPosition(model, data)
        self._below = np.eye(model.nbody)  # [b, c]: whether c is in the subtree of b
        for body in range(model.nbody - 1, 0, -1):
            self._below[model.body_parentid[body]] += self._below[body]

        # How fast each tendon and actuator lengthens, and the force of inertia, for each velocity.
        self._tendons, moments = np.zeros((model.ntendon, model.nv)), np.zeros((model.nu, model.nv))
        whole = np.zeros((model.nv, model.nv))
        for dof, unit in enumerate(np.eye(model.nv)):
            data.qvel[:] = unit
            mujoco.mj_fwdVelocity(model, data)
            mujoco.mj_mulM(model, data, whole[dof], unit)
            self._tendons[:, dof], moments[:, dof] = data.ten_velocity, data.actuator_velocity
        self._pose = self._jacobians(np, *(getattr(model, name) for name in GEOMETRY))
        own = (getattr(model, name) for name in SOURCES[:3])
        self._rest, self._moments = whole - _inertia(np, *self._pose[:2], *own), moments

        # A free joint's moves share their mean, as do its turns and a ball joint's.
        joints, dofs = model.dof_jntid, np.arange(model.nv)
        is_whole = np.isin(model.jnt_type[joints], (_FREE, _BALL))
        group = np.where(is_whole, dofs - (dofs - model.jnt_dofadr[joints]) % 3, dofs)
        self._shared = (group[:, None] == group) / np.where(is_whole, 3, 1)

    def _jacobians(
        self, xp: Any, pos: Any, quat: Any, ipos: Any, iquat: Any, jnt_pos: Any, jnt_axis: Any
    ) -> tuple[Any, Any, Any]:
        """How each centre of mass moves, and turns in its own axes, [b, 3, v]; and where it is."""
        model, local = self._model, _rotations(xp, quat)
        places, frames = [np.zeros(3)], [np.eye(3)]
        for body, parent in list(enumerate(model.body_parentid))[1:]:
            places.append(places[parent] + frames[parent] @ pos[body])
            frames.append(frames[parent] @ local[body])
        place, frame = xp.stack(places), xp.stack(frames)
        centres = place + xp.einsum("bij,bj->bi", frame, ipos)

        joints, bodies = model.dof_jntid, model.dof_bodyid
        kind, rank = model.jnt_type[joints], np.arange(model.nv) - model.jnt_dofadr[joints]
        axes = xp.where((kind >= _SLIDE)[:, None], jnt_axis[joints], np.eye(3)[rank % 3])
        shifts = ((kind == _FREE) & (rank < 3))[:, None]  # along the world's axes
        axes = xp.where(shifts, axes, xp.einsum("vij,vj->vi", frame[bodies], axes))
        anchors = place[bodies] + xp.einsum("vij,vj->vi", frame[bodies], jnt_pos[joints])
        slides, carries = shifts | (kind == _SLIDE)[:, None], self._below[bodies].T[:, :, None]
        moves = carries * xp.where(slides, axes, xp.cross(axes, centres[:, None] - anchors))
        turns = xp.einsum("bij,bvi->bjv", frame @ _rotations(xp, iquat), carries * ~slides * axes)
        return moves.swapaxes(1, 2), turns, centres

    def of(self, changed: Any, is_moved: bool = False) -> dict[str, Any]:
        """For a model whose `SOURCES` have changed, and with `is_moved` its `GEOMETRY` too."""
        sources = [getattr(changed, name) for name in (SOURCES + GEOMETRY if is_moved else SOURCES)]
        xp = jnp if any(isinstance(x, jax.core.Tracer) for x in sources) else np
        sources = sources if xp is jnp else [np.asarray(x, float) for x in sources]
        with jax.default_matmul_precision("highest"):
            pose = self._jacobians(xp, *sources[4:]) if is_moved else self._pose
            return as_parameters(changed, self._fields(xp, pose, *sources[:4]))

    def _fields(
        self, xp: Any, pose: Any, mass: Any, inertia: Any, armature: Any, gear: Any
    ) -> dict[str, Any]:
        model, data = self._model, self._data
        matrix = self._rest + _inertia(xp, pose[0], pose[1], mass, inertia, armature)
        inverse, subtree = xp.linalg.inv(matrix), self._below @ mass

        moves, turns = (xp.einsum("biv,vw,biw->b", x, inverse, x) / 3 for x in pose[:2])
        bodies = xp.stack([xp.where(moves > 1e-15, moves, turns), turns], axis=1)
        bodies = xp.where(bodies > 1e-15, bodies, moves[:, None])
        sliding = 1 / xp.maximum(mass, 1e-15)
        slides = model.body_simple == _SLIDES
        bodies = xp.where(slides[:, None], sliding[:, None] * np.array([1, 0]), bodies)
        own = model.actuator_gear[:, 0]
        moments = self._moments * xp.where(own != 0, gear[:, 0] / np.where(own, own, 1), 1)[:, None]
        centres = (self._below * mass) @ pose[2] / xp.maximum(subtree, 1e-15)[:, None]
        centres = xp.where(subtree[:, None] > 1e-15, centres, pose[2])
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

    def of_first_pose(self, changed: Any) -> dict[str, Any]:
        """For a changed `qpos0`, which lengthens the tendons that are sums of joints."""
        model = self._model
        is_fixed = model.wrap_type[model.tendon_adr] == 1
        shift = (changed.qpos0 - model.qpos0)[model.jnt_qposadr[model.dof_jntid]]
        length = model.tendon_length0 + (is_fixed[:, None] * self._tendons * shift).sum(axis=1)
        return as_parameters(changed, {"tendon_length0": length})

    def of_sizes(self, changed: Any) -> dict[str, Any]:
        """For a changed `geom_size`: the bounds within which contacts are looked for."""
        kind, size = self._model.geom_type[:, None], changed.geom_size
        r, h, _ = size.T
        halves = [(r, r, r), (r, r, r + h), size.T, (r, r, h), size.T]
        radii = [r, r + h, size.max(axis=1), jnp.hypot(r, h), jnp.linalg.norm(size, axis=1)]
        box, is_each = changed.geom_aabb.reshape(-1, 2, 3), [kind == x for x in PRIMITIVES]
        half = jnp.select(is_each, [jnp.stack(x, axis=1) for x in halves], box[:, 1])
        radius = jnp.select([x[:, 0] for x in is_each], radii, changed.geom_rbound)
        return as_parameters(changed, {"geom_aabb": box.at[:, 1].set(half), "geom_rbound": radius})


def _inertia(xp: Any, moves: Any, turns: Any, mass: Any, inertia: Any, armature: Any) -> Any:
    moving = xp.einsum("b,biv,biw->vw", mass, moves, moves)
    turning = xp.einsum("bi,biv,biw->vw", inertia, turns, turns)
    return moving + turning + xp.diag(armature)


def _rotations(xp: Any, quats: Any) -> Any:
    """Unit quaternions [n, 4] as matrices, by Rodrigues' formula."""
    cross = xp.cross(np.eye(3), quats[:, None, 1:])
    return np.eye(3) + 2 * quats[:, :1, None] * cross + 2 * cross @ cross


def _field(model: Any, name: str) -> Any:
    try:
        return attrgetter(name)(model)
    except AttributeError:  # MJX keeps only those that it reads
        return None
