"""The parameters of a Playground task's model: their names, and what changing one changes."""

import copy
import functools
import importlib
from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

import jax.numpy as jnp
import numpy as np

from scanrl.envs import _mjx

# The model's fields that can be changed, each with the kind of thing that has a row in it.
_FIELDS = {
    "body_mass": "body",
    "body_inertia": "body",
    "geom_friction": "geom",
    "jnt_stiffness": "joint",
    "dof_damping": "joint",
    "dof_armature": "joint",
    "dof_frictionloss": "joint",
    "actuator_gear": "actuator",
    "actuator_gainprm": "actuator",
}
_FIRST_COLUMN = ("geom_friction", "actuator_gear", "actuator_gainprm")  # sliding; along a joint
_TRIED_STEPS = 20


class Parameters:
    """`named` is MuJoCo's own model. Unless `follows`, nothing changes but the named number."""

    def __init__(self, named: Any, follows: bool) -> None:
        self._named, self._follows = named, follows

    @functools.cached_property
    def _places(self) -> dict[str, tuple[str, Any]]:
        """Each parameter's field in the model, and its index there."""
        named = self._named
        places: dict[str, tuple[str, Any]] = {"opt.gravity": ("opt.gravity", ...)}
        places["gravity"] = ("opt.gravity", ...)
        if named.opt.density or named.opt.viscosity:  # or MJX leaves the fluid out
            places |= {f"opt.{x}": (f"opt.{x}", ...) for x in ("density", "viscosity", "wind")}
        counts = {"body": named.nbody, "geom": named.ngeom, "joint": named.njnt}
        for field, kind in _FIELDS.items():
            for row in range(kind == "body", counts.get(kind, named.nu)):  # body 0 is the world
                index: Any = (row, 0) if field in _FIRST_COLUMN else row
                if field.startswith("dof_"):  # a ball joint has three rows, and a free one six
                    rows = np.flatnonzero(named.dof_jntid == row)
                    index = rows if len(rows) > 1 else rows[0]
                if field != "dof_frictionloss" or named.dof_frictionloss[index].all():
                    places[f"{field}.{getattr(named, kind)(row).name or row}"] = field, index
        return places

    @functools.cached_property
    def _constants(self) -> _mjx.Constants:
        return _mjx.Constants(self._named)

    def values(self, model: Any) -> dict[str, Any]:
        places = self._places.items()
        return {name: np.asarray(attrgetter(x)(model))[index] for name, (x, index) in places}

    def derived(self, model: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        if self._follows and any(self._places[name][0] in _mjx.SOURCES for name in values):
            return self._constants.of(self.changed(model, values))
        return {}

    def changed(self, model: Any, values: Mapping[str, Any]) -> Any:
        """`values` may hold what `derived` gave."""
        values, fields = _mjx.split(values)
        for field, index, value in self._writes(values):
            present = fields.get(field, attrgetter(field)(model))
            fields[field] = jnp.asarray(present).at[index].set(value)
        return model.tree_replace(fields)

    def _writes(self, values: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
        named, pairs = self._named, {}  # type: ignore[var-annotated]
        for name, value in values.items():
            field, index = self._places[name]
            yield field, index, value
            if field == "actuator_gainprm":  # a servo also pulls back by its gain
                (columns,) = np.nonzero(named.actuator_biasprm[index[0], 1:3])
                place = index[0], 1 + columns[:1]
                if (named.actuator_biasprm[place] == -named.actuator_gainprm[index]).all():
                    yield "actuator_biasprm", place, -value
            if field == "geom_friction" and self._follows:
                for pair in self._pairs(index[0]):
                    pairs[pair] = jnp.maximum(value, pairs.get(pair, 0))
        yield from (("pair_friction", (pair, slice(2)), x) for pair, x in pairs.items())

    def _pairs(self, geom: int) -> list[int]:
        """The explicit contacts that a geom is in, which have a friction of their own."""
        named = self._named
        return np.flatnonzero((named.pair_geom1 == geom) | (named.pair_geom2 == geom)).tolist()

    def idle(self, usual: Mapping[str, Any], name: str, other: Any) -> str | None:
        """Why giving one of the `usual` values as `other` would change nothing, if so."""
        models = [self._in_mujoco(values) for values in (usual, {**usual, name: other})]
        field, index = self._places[name]
        if field == "geom_friction":
            return self._idle_friction(index[0], *models)
        if np.array_equal(_stepped(models[0]), _stepped(models[1])):
            return "the robot moves just the same with it. Name a part that moves."
        return None

    def _in_mujoco(self, values: Mapping[str, Any]) -> Any:
        model = copy.copy(self._named)
        for field, index, value in self._writes(values):
            if np.ndim(attrgetter(field)(model)):
                attrgetter(field)(model)[index] = value
            else:
                setattr(model.opt, field.removeprefix("opt."), value)
        return model

    def _idle_friction(self, geom: int, first: Any, second: Any) -> str | None:
        """By MuJoCo's rule, as a few steps would miss most contacts."""
        meets = first.geom_contype[geom] & first.geom_conaffinity
        meets |= first.geom_conaffinity[geom] & first.geom_contype
        bodies = first.body_weldid[first.geom_bodyid]
        others = np.flatnonzero((meets != 0) & (bodies != bodies[geom]))
        rank = np.sign(first.geom_priority[geom] - first.geom_priority[others])
        theirs = first.geom_friction[others, 0]
        greatest = max(x.geom_friction[geom, 0] for x in (first, second))
        if self._pairs(geom) or ((rank > 0) | ((rank == 0) & (greatest > theirs))).any():
            return None
        if not len(others):
            return "that geom touches nothing. Name one that does."
        names = [f"geom_friction.{first.geom(int(x)).name or x}" for x in others[:3]]
        return (
            "a contact has the friction of the geom with the higher priority, or else the greater "
            f"of the two, and that is the other's. Set {' or '.join(names)}."
        )


def _stepped(model: Any) -> np.ndarray:
    """Where it comes to from a moving start, under random controls."""
    mujoco, rng = importlib.import_module("mujoco"), np.random.default_rng(0)
    mujoco.mj_setConst(model, data := mujoco.MjData(model))
    data.qvel[:] = rng.normal(size=model.nv)
    for _ in range(_TRIED_STEPS):
        data.ctrl[:] = rng.uniform(-1, 1, model.nu)
        mujoco.mj_step(model, data)
    return np.concatenate([data.qpos, data.qvel])
