"""What a task's observations and actions look like, in a form that a run directory can record."""

import dataclasses
import math
from dataclasses import asdict, dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.errors import InputError

# How a task nests an action, in the task's own order, which a dict in a pytree would lose:
# ("array", (shape, lowest values)), ("tuple", (form, ...)) or ("dict", ((name, form), ...)).
Form = tuple[str, Any]
MASK_KEY = "action_mask"  # of an observation that carries its mask, as in RLlib and PettingZoo
_KINDS = ("Discrete", "MultiDiscrete", "MultiBinary", "Box", "Tuple", "Dict")


@dataclass(frozen=True)
class Leaf:
    """One array of an observation, as the task gives it."""

    shape: tuple[int, ...]
    dtype: str
    categories: int = 0  # above 0, it is an index, which the algorithm sees one-hot
    binary: bool = False  # only 0 and 1 occur, so the algorithm sees and stores booleans
    start: int = 0  # an index's lowest value
    # Of indices that differ in range, each one's (start, categories). They are shown side by side.
    ranges: tuple[tuple[int, int], ...] = ()

    def __str__(self) -> str:
        index = f" (an index from {self.start} to {self.start + self.categories - 1})"
        if self.ranges:
            index = f" (indices with {[count for _, count in self.ranges]} values)"
        notes = index * bool(self.categories) + " (0 or 1)" * self.binary
        return f"{self.dtype}{list(self.shape)}{notes}"

    def index_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Each index's lowest value, and one more than its highest."""
        ranges = self.ranges or [(self.start, self.categories)] * math.prod(self.shape)
        start, count = np.transpose(ranges).reshape(2, *self.shape)
        return start, start + count

    def encode(self, x: jax.Array) -> jax.Array:
        if self.ranges:
            values = np.concatenate([np.arange(start, start + n) for start, n in self.ranges])
            owners = np.repeat(np.arange(len(self.ranges)), [n for _, n in self.ranges])
            flat = x.reshape(*x.shape[: x.ndim - len(self.shape)], len(self.ranges))
            return flat[..., owners] == values
        if self.categories:
            return x[..., None] == jnp.arange(self.start, self.start + self.categories)
        return x.astype(bool) if self.binary else x

    def decode(self, x: jax.Array) -> jax.Array:
        if self.ranges:
            parts = jnp.split(x, np.cumsum([n for _, n in self.ranges])[:-1], axis=-1)
            x = jnp.stack([part.argmax(axis=-1) for part in parts], axis=-1)
            x = x.reshape(*x.shape[:-1], *self.shape) + self.index_bounds()[0]
        elif self.categories:
            x = x.argmax(axis=-1) + self.start
        return x.astype(self.dtype)


@dataclass(frozen=True)
class Bounds:
    """What a task declares of one array of an observation. Both broadcast to its shape."""

    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class Spaces:
    observation: Any  # a Leaf, or dicts and tuples of them
    num_actions: int  # the choices of a discrete action, or the size of a continuous one
    masked: bool = False
    action_shape: tuple[int, ...] = ()  # continuous only, like the flat bounds below
    low: tuple[float, ...] | None = None
    high: tuple[float, ...] | None = None
    action_dtype: str = "float32"  # continuous only; for any other, actions are rounded
    action_start: int = 0  # discrete only: the task's number for the first choice
    choices: tuple[int, ...] = ()  # of each of several discrete actions; `num_actions` is their sum
    action_form: Form | None = None  # how the task nests the parts of an action, if it does
    checked: bool = field(default=False, compare=False)  # false in runs of the first release
    revision: int = field(default=0, compare=False)
    mask_in_obs: bool = False  # whether the mask is the observation's MASK_KEY
    box_dtype: str | None = field(default=None, compare=False)  # of a Python task's action Box
    history: int = 0  # above 0, the algorithm sees so many observations, on an axis of their own
    num_agents: int = 0  # above 0, these are one agent's, and arrays have an axis of so many
    self_play: bool = field(
        default=False, compare=False
    )  # whether the agent makes both sides' moves
    roles: tuple[str, ...] = field(default=(), compare=False)  # each agent's, if they have any
    distinct_roles: tuple[str, ...] = ()  # the same, if the task declares them or they are padded
    role_spaces: tuple["Spaces", ...] = ()  # if these are padded: each role's own, in their order

    @property
    def discrete(self) -> bool:
        return self.low is None

    @property
    def stacked(self) -> Any:
        """`observation`, with the axis of its `history`."""

        def stack(leaf: Leaf) -> Leaf:
            return dataclasses.replace(leaf, shape=(self.history, *leaf.shape))

        return jax.tree.map(stack, self.observation) if self.history else self.observation

    def encode(self, obs: Any) -> Any:
        """From the task's observations to the algorithm's."""
        return jax.tree.map(Leaf.encode, self.observation, obs)

    def decode(self, obs: Any) -> Any:
        return jax.tree.map(Leaf.decode, self.observation, obs)

    def scale(self, action: jax.Array) -> Any:
        """From the algorithm's actions, such as [..., num_actions] in [-1, 1], to the task's."""
        return self.nested(self.scale_flat(action))

    def nested(self, action: Any) -> Any:
        """Scaled actions [..., parts] in the task's own form."""
        return action if self.action_form is None else _nest(self.action_form, action, 0)[0]

    def scale_flat(self, action: jax.Array) -> jax.Array:
        if self.discrete:
            return action + self.action_start if self.action_start else action
        low, high = self.action_bounds()
        if self.action_dtype == "float32":
            scaled = (high + low) / 2 + action * ((high - low) / 2)
            # A bound that float32 cannot hold may have been rounded outward.
            low = np.where(low < np.array(self.low), np.nextafter(low, high), low)
            high = np.where(high > np.array(self.high), np.nextafter(high, low), high)
            scaled = jnp.clip(scaled, low, high)
        else:  # each whole number gets an equal share of [-1, 1]
            steps = jnp.floor((action + 1) * ((high - low + 1) / 2))
            scaled = jnp.clip(low + steps, low, high).astype(self.action_dtype)
        return scaled.reshape(*action.shape[:-1], *self.action_shape)

    def flat_mask(self, mask: Any) -> Any:
        """One environment's mask for several choices as [num_actions].

        The task may give it so, or as one array for each choice, nested like its action.
        """
        if mask is None or not self.choices:
            return mask
        parts = _mask_parts(self.action_form, mask)
        sizes = [n for x in parts for n in [x.shape[-1]] * math.prod(x.shape[:-1])]
        ends, allowed = np.cumsum(sizes).tolist(), np.cumsum(self.choices).tolist()
        if ends[-1:] != allowed[-1:] or not set(ends) <= set(allowed):
            raise InputError(
                f"its action mask has parts of sizes {sizes}, and its choices have "
                f"{list(self.choices)}. Give one boolean for each option of each choice."
            )
        join = jnp if any(isinstance(x, jax.Array) for x in parts) else np
        return join.concatenate([x.ravel() for x in parts])

    def mask_of(self, obs: Any) -> jax.Array:
        """One environment's mask, from an observation that carries it."""
        return legal(jnp.ravel(self.flat_mask(obs[MASK_KEY])))

    def action_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest continuous action, flat."""
        low, high = np.array(self.low, np.float32), np.array(self.high, np.float32)
        return (low, high) if self.action_dtype == "float32" else (np.ceil(low), np.floor(high))

    def difference(self, other: "Spaces") -> str:
        """The first part in which they differ, with both values."""
        compared = (x.name for x in dataclasses.fields(self) if x.compare)
        part = next(name for name in compared if getattr(self, name) != getattr(other, name))
        ours, theirs = getattr(self, part), getattr(other, part)
        if part == "observation":
            ours, theirs = jax.tree.map(str, (ours, theirs))
        return f"{part}: {ours} and {theirs}"

    def to_json(self) -> dict[str, Any]:
        observation = _observation_to_json(self.observation)
        own = [spaces.to_json() for spaces in self.role_spaces]
        return {**vars(self), "observation": observation, "role_spaces": own}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Spaces":
        observation = _observation_from_json(data["observation"])
        own = tuple(map(cls.from_json, data.get("role_spaces", ())))
        return cls(**{**_tuples(data), "observation": observation, "role_spaces": own})


def legal(mask: Any) -> Any:
    """A mask as booleans. One of floats may be meant to be added to logits: 0 or -inf."""
    if not jnp.issubdtype(mask.dtype, jnp.floating):
        return mask != 0
    is_positive = mask > 0
    return is_positive | ((mask == 0) & ~is_positive.any())


def box_spaces(
    observation: Any, low: Any, high: Any, shape: tuple[int, ...], dtype: str = "float32"
) -> Spaces:
    """The spaces of a task with continuous actions."""
    low, high = (np.broadcast_to(np.asarray(x, float), shape).ravel() for x in (low, high))
    if not np.all(np.abs(high - low) < 1e30):
        raise InputError(
            "its actions are unbounded, so [-1, 1] cannot be scaled to them. "
            "Give its action space finite bounds."
        )
    bounds = tuple(low.tolist()), tuple(high.tolist())
    return Spaces(observation, math.prod(shape), False, shape, *bounds, dtype)


def plain(obs: Any) -> Any:
    """An observation with its containers as plain dicts and tuples, less parts that are None."""
    if hasattr(obs, "items"):
        return {str(name): plain(value) for name, value in obs.items() if _is_data(value)}
    if isinstance(obs, tuple | list):
        return tuple(plain(value) for value in obs if _is_data(value))
    if hasattr(obs, "__dataclass_fields__") and not hasattr(obs, "shape"):
        return plain(vars(obs))
    if obs is not None and not jax.tree_util.all_leaves([obs]):  # a pytree class of the user's
        return tuple(jax.tree.leaves(obs))
    return obs


def _is_data(part: Any) -> bool:
    return not (part is None or isinstance(part, str))


def leaves_of(obs: Any) -> Any:
    """Describe an observation, or the shapes of one."""
    return jax.tree.map(lambda x: Leaf(tuple(x.shape), x.dtype.name), plain(obs))


def _nest(form: Form, flat: Any, first: int) -> tuple[Any, int]:
    """The part that begins at column `first`, and the column after it."""
    kind, inside = form
    if kind == "array":
        shape, lowest = inside
        part = flat[..., first : first + math.prod(shape)]
        part = part + np.array(lowest, np.int32) if any(lowest) else part
        return part.reshape((*flat.shape[:-1], *shape)), first + math.prod(shape)
    parts = {}
    for name, child in inside if kind == "dict" else enumerate(inside):
        parts[name], first = _nest(child, flat, first)
    return parts if kind == "dict" else tuple(parts.values()), first


def _mask_parts(form: Form | None, mask: Any) -> list[Any]:
    kind, inside = form or ("array", ())
    if hasattr(mask, "items"):
        names = [name for name, _ in inside] if kind == "dict" else []
        if sorted(names) != sorted(mask):
            raise InputError(f"its action mask has the keys {list(mask)}. Give {names or 'none'}.")
        return [x for name, child in inside for x in _mask_parts(child, mask[name])]
    if isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        is_alike = kind == "tuple" and len(inside) == len(mask)
        forms = inside if is_alike else [None] * len(mask)
        return [x for pair in zip(forms, mask, strict=True) for x in _mask_parts(*pair)]
    return [mask if isinstance(mask, jax.Array) and mask.ndim else np.atleast_1d(mask)]


def _tuples(data: Any) -> Any:
    if isinstance(data, dict):
        return {name: _tuples(x) for name, x in data.items()}
    return tuple(map(_tuples, data)) if isinstance(data, list) else data


def _observation_to_json(node: Any) -> dict[str, Any]:
    if isinstance(node, Leaf):
        return asdict(node)
    if isinstance(node, dict):
        return {"dict": {name: _observation_to_json(child) for name, child in node.items()}}
    return {"tuple": [_observation_to_json(child) for child in node]}


def _observation_from_json(data: dict[str, Any]) -> Any:
    if "dict" in data:
        return {name: _observation_from_json(child) for name, child in data["dict"].items()}
    if "tuple" in data:
        return tuple(_observation_from_json(child) for child in data["tuple"])
    return Leaf(**_tuples(data))


def kind_of(space: Any) -> str | None:
    return next((cls.__name__ for cls in type(space).__mro__ if cls.__name__ in _KINDS), None)


def spaces_for(observation: Any, space: Any, masked: bool = False) -> Spaces:
    """A task's `Spaces`, from its observation's `Leaf`s and its action space."""
    if kind_of(space) == "Discrete":
        return Spaces(observation, int(space.n), masked, action_start=_starts(space)[0])
    parts: list[Any] = []
    form = _form(space, parts)
    boxes = [part for part in parts if kind_of(part) == "Box"]
    if not boxes:
        choices = tuple(count for part in parts for count in _counts(part))
        if not choices or min(choices) < 1:
            raise InputError("a part of its action space is empty. Give each one choice or more.")
        return Spaces(observation, sum(choices), masked, choices=choices, action_form=form)
    is_whole = {np.dtype(box.dtype or float).kind in "iub" for box in boxes}
    if len(boxes) < len(parts) or len(is_whole) > 1:
        raise InputError(
            "its actions are partly discrete and partly continuous, which no algorithm here "
            "handles. Make every part a choice, or every part a Box of floats."
        )
    dtype = "int32" if is_whole.pop() else "float32"
    if kind_of(space) == "Box":
        return box_spaces(observation, space.low, space.high, _shape(space), dtype)
    low, high = (
        np.concatenate([np.broadcast_to(getattr(box, end), _shape(box)).ravel() for box in boxes])
        for end in ("low", "high")
    )
    flat = box_spaces(observation, low, high, low.shape, dtype)
    return dataclasses.replace(flat, action_form=form)


def _form(space: Any, parts: list[Any]) -> Form:
    """How a space nests its arrays, whose own spaces are added to `parts` in order."""
    kind = kind_of(space)
    if kind == "Dict":
        return "dict", tuple((str(name), _form(x, parts)) for name, x in space.spaces.items())
    if kind == "Tuple":
        return "tuple", tuple(_form(x, parts) for x in space.spaces)
    if kind is None:
        raise InputError(
            f"its action space has {'None' if space is None else f'a {type(space).__name__}'}. "
            f"Use {', '.join(_KINDS[:4])}, or a Tuple or Dict of them."
        )
    parts.append(space)
    return "array", (_shape(space), () if kind == "Box" else _starts(space))


def _shape(space: Any) -> tuple[int, ...]:
    return tuple(int(n) for n in np.atleast_1d(space.shape))


def _counts(space: Any) -> list[int]:
    if kind_of(space) == "MultiBinary":
        return [2] * math.prod(_shape(space))
    return np.ravel(space.nvec if kind_of(space) == "MultiDiscrete" else space.n).tolist()


def _starts(space: Any) -> tuple[int, ...]:
    return tuple(np.broadcast_to(getattr(space, "start", 0), _shape(space)).ravel().tolist())


def best_choices(spaces: Spaces, scores: Any) -> Any:
    """The discrete actions with the highest scores [..., num_actions], in NumPy or JAX."""
    if not spaces.choices:
        return scores.argmax(axis=-1)
    xp = jnp if isinstance(scores, jax.Array) else np
    parts = xp.split(scores, np.cumsum(spaces.choices)[:-1].tolist(), axis=-1)
    return xp.stack([x.argmax(axis=-1) for x in parts], axis=-1)
