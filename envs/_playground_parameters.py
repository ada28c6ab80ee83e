"""The parameters of a Playground task's model: their names, and what changing one changes."""

import copy
import dataclasses
import functools
import importlib
import re
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanrl.envs import _mjx
from scanrl.suite import InputError

# By the first word of a field, the kind of thing that has rows in it.
_KINDS = {x: x for x in ("body", "geom", "site", "actuator", "tendon", "pair", "eq")}
_KINDS |= dict.fromkeys(("jnt", "dof", "qpos", "qpos0"), "joint")
# Fields that follow from others, or are only for show.
_NOT_FREE = re.compile(r".*_(subtreemass|invweight0|M0|acc0|length0|rbound|aabb|rgba|lengthrange)")
_FIRST_COLUMN = ("geom_friction", "actuator_gear", "actuator_gainprm")  # sliding; along a joint
_UNIT = ("body_quat", "body_iquat", "geom_quat", "site_quat", "jnt_axis")
# Those whose effect shows in a few steps. That of others may wait for a contact or a limit.
_SOON_FELT = re.compile(
    r"body_(mass|inertia|ipos)|jnt_stiffness|dof_(damping|armature|frictionloss)|"
    r"actuator_(gear|gainprm|biasprm)|opt\.(gravity|density|viscosity|wind)"
)
_TRIED_STEPS = 20


class Parameters:
    """`named` is MuJoCo's own model. Unless `follows`, nothing changes but the named number."""

    def __init__(self, named: Any, model: Any, follows: bool) -> None:
        self._named, self._model, self._follows = named, model, follows

    @functools.cached_property
    def _places(self) -> dict[str, tuple[str, Any]]:
        """Each parameter's field in the model, and its index there."""
        named, options = self._named, ["gravity", "magnetic", "timestep"]
        if named.opt.density or named.opt.viscosity:  # or MJX leaves the fluid out
            options += ["density", "viscosity", "wind"]
        if self._model.impl.value == "jax":
            options += ["impratio", "tolerance", "ls_tolerance"]
        places: dict[str, tuple[str, Any]] = {f"opt.{x}": (f"opt.{x}", ...) for x in options}
        places["gravity"] = ("opt.gravity", ...)
        for field in (x.name for x in dataclasses.fields(self._model)):
            value, kind = getattr(self._model, field), _KINDS.get(field.partition("_")[0])
            is_float = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
            if not (kind and is_float and value.size) or _NOT_FREE.fullmatch(field):
                continue
            rows = dict(self._rows(field, kind))
            usable = {name: x for name, x in rows.items() if not self._is_compiled_in(field, x)}
            places |= {name: (field, index) for name, index in usable.items()}
            if len(usable) == len(rows):
                places[field] = field, ...
        return places

    def _rows(self, field: str, kind: str) -> Iterator[tuple[str, Any]]:
        named, owners = self._named, np.arange(len(getattr(self._model, field)))
        if field.startswith("dof_"):  # a ball joint has three rows, and a free one six
            owners = named.dof_jntid
        elif field.startswith("qpos"):
            owners = np.searchsorted(named.jnt_qposadr, owners, "right") - 1
        for owner in np.unique(owners)[int(kind == "body") :].tolist():  # body 0 is the world
            rows = np.flatnonzero(owners == owner)
            index = (owner, 0) if field in _FIRST_COLUMN else rows if len(rows) > 1 else rows[0]
            yield f"{field}.{getattr(named, kind)(owner).name or owner}", index

    def _is_compiled_in(self, field: str, row: Any) -> bool:
        """Whether the simulator has taken a shortcut that holds only for the present value."""
        named = self._named
        if field.endswith("_frictionloss"):
            return not getattr(named, field)[row].all()
        if field == "geom_size":
            return named.geom_type[row] not in _mjx.PRIMITIVES
        if self._model.impl.value == "jax" or not field.startswith(("body_", "geom_", "jnt_")):
            return False
        # Warp places fixed geoms once, and takes a simple body's inertia to be diagonal.
        kind, _, what = field.partition("_")
        body = row if kind == "body" else getattr(named, f"{kind}_bodyid")[np.ravel(row)[0]]
        if field in ("body_ipos", "body_iquat", "jnt_pos", "jnt_axis"):
            return bool(named.body_simple[body] and named.body_dofnum[body])
        return what in ("pos", "quat") and not named.body_weldid[body]

    @functools.cached_property
    def _constants(self) -> _mjx.Constants:
        return _mjx.Constants(self._named)

    def values(self, model: Any) -> dict[str, Any]:
        arrays = functools.cache(lambda field: np.asarray(attrgetter(field)(model)))
        return {name: arrays(field)[index] for name, (field, index) in self._places.items()}

    def derived(self, model: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        if not self._follows:
            return {}
        named, whole = _mjx.split(values)
        fields = {*whole, *(self._places[name][0] for name in named)}
        found: dict[str, Any] = {}
        changed = self.changed(model, values)
        if fields & {*_mjx.SOURCES, *_mjx.GEOMETRY}:
            pairs = ((getattr(model, x), getattr(self._model, x)) for x in _mjx.GEOMETRY)
            is_moved = bool(fields & {*_mjx.GEOMETRY}) or any(a is not b for a, b in pairs)
            found |= self._constants.of(changed, is_moved)
        if "qpos0" in fields:
            found |= self._constants.of_first_pose(changed)
        if "geom_size" in fields:
            found |= self._constants.of_sizes(changed)
        return found

    def changed(self, model: Any, values: Mapping[str, Any]) -> Any:
        """`values` may hold what `derived` gave."""
        values, fields = _mjx.split(values)
        for field, index, value in self._writes(values):
            present = fields.get(field, attrgetter(field)(model))
            fields[field] = jnp.asarray(present).at[index].set(value)
        for field in fields.keys() & _UNIT:
            fields[field] /= jnp.linalg.norm(fields[field], axis=1, keepdims=True)
        return model.tree_replace(fields)

    def _writes(self, values: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
        """What follows from a value is written first, so that one which is named overrules it."""
        named, pairs = self._named, {}  # type: ignore[var-annotated]
        writes = [(*self._places[name], values[name]) for name in sorted(values)]
        for field, index, value in (x for x in writes if x[0] in _FIRST_COLUMN):
            for row, x in enumerate(value[:, 0]) if index is ... else [(index[0], value)]:
                if field == "actuator_gainprm":  # a servo also pulls back by its gain
                    (columns,) = np.nonzero(named.actuator_biasprm[row, 1:3])
                    place = row, 1 + columns[:1]
                    if (named.actuator_biasprm[place] == -named.actuator_gainprm[row, 0]).all():
                        yield "actuator_biasprm", place, -x
                if field == "geom_friction" and self._follows:
                    for pair in self._pairs(row):
                        pairs[pair] = jnp.maximum(x, pairs.get(pair, 0))
        yield from (("pair_friction", (pair, slice(2)), x) for pair, x in pairs.items())
        yield from writes

    def _pairs(self, geom: int) -> list[int]:
        """The explicit contacts that a geom is in, which have a friction of their own."""
        named = self._named
        return np.flatnonzero((named.pair_geom1 == geom) | (named.pair_geom2 == geom)).tolist()

    def idle(self, usual: Mapping[str, Any], name: str, other: Any) -> str | None:
        """Why giving one of the `usual` values as `other` would change nothing, if so."""
        field, index = self._places[name]
        is_friction = field == "geom_friction" and index is not ...
        if not (is_friction or _SOON_FELT.fullmatch(field)):
            return None
        models = [self._in_mujoco(values) for values in (usual, {**usual, name: other})]
        if is_friction:
            return self._idle_friction(index[0], *models)
        if np.array_equal(_stepped(models[0]), _stepped(models[1])):
            return "the robot moves just the same with it. Name a part that moves."
        return None

    def is_tried(self, name: str) -> bool:
        """Whether `idle` can tell."""
        field = self._places[name][0]
        return field == "geom_friction" or bool(_SOON_FELT.fullmatch(field))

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


def randomizer(function: Callable[..., Any], model: Any) -> Callable[[jax.Array], dict[str, Any]]:
    """One episode's fields, from a function with Playground's signature, which draws a batch."""
    own = dict(jax.tree.leaves_with_path(model))

    def draw(key: jax.Array) -> dict[str, Any]:
        result = function(model, jax.random.key_data(key)[None])
        if not (isinstance(result, tuple) and len(result) == 2 and type(result[0]) is type(model)):
            raise InputError(
                "randomizer: it must take model and rng, [N, 2], and return the model with "
                "[N, ...] in each drawn field, and its in_axes. Only float arrays can be drawn."
            )
        fields = {}
        for path, x in jax.tree.leaves_with_path(result[0]):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            if x is own[path]:
                continue
            if _NOT_FREE.fullmatch(name) and "rgba" not in name:
                continue  # it is worked out again
            if jnp.shape(x) not in (own[path].shape, (1, *own[path].shape)):
                raise InputError(
                    f"randomizer: for one key, it gives {name} the shape {jnp.shape(x)}. "
                    f"Give {(1, *own[path].shape)}: a row for each key."
                )
            fields[_mjx.WHOLE + name] = jnp.asarray(x, own[path].dtype).reshape(own[path].shape)
        if not fields:
            raise InputError("randomizer: it returns the model unchanged. Use tree_replace.")
        return fields

    return draw


def _stepped(model: Any) -> np.ndarray:
    """Where it comes to from a moving start, under random controls."""
    mujoco, rng = importlib.import_module("mujoco"), np.random.default_rng(0)
    mujoco.mj_setConst(model, data := mujoco.MjData(model))
    data.qvel[:] = rng.normal(size=model.nv)
    for _ in range(_TRIED_STEPS):
        data.ctrl[:] = rng.uniform(-1, 1, model.nu)
        mujoco.mj_step(model, data)
    return np.concatenate([data.qpos, data.qvel])
