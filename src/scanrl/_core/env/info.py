"""The numbers that `env.info` names: picking them from a step, and reducing an episode's to one."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.errors import InputError, nearest
from scanrl._core.trees import flatten_dict

Rules = Mapping[str, str]  # by name: last, sum, mean or max
Values = dict[str, jax.Array]
STEPS = "\0steps"  # beside a repeated action's values: how many of the task's steps they cover


def flat(info: Any) -> dict[str, Any]:
    """A task's info by name, with `outer/inner` for a nested one, and None for what is no array."""
    leaves = flatten_dict(info, separator="/", parts_of=_parts)
    return {name: x if _is_real(x) else None for name, x in leaves.items()}


def _parts(node: Any) -> Mapping[Any, Any] | None:
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    if hasattr(node, "_asdict"):
        return node._asdict()
    return node if isinstance(node, Mapping) else None


def _is_real(x: Any) -> bool:
    if not isinstance(x, jax.Array | np.ndarray | np.generic | int | float):
        return False
    kinds = (jnp.bool, jnp.integer, jnp.floating)
    return any(jnp.issubdtype(getattr(x, "dtype", type(x)), kind) for kind in kinds)


def matches(pattern: str, names: Iterable[str]) -> list[str]:
    """`*` stands for any text. No other character is special."""
    rule = re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern))))
    return [name for name in names if rule.fullmatch(name)]


def expanded(rules: Rules, numbers: Iterable[str]) -> dict[str, str]:
    """With the `numbers` that each wildcard matches. A whole name wins, then the last wildcard."""
    found: dict[str, str] = {}
    for pattern, rule in rules.items():
        for name in matches(pattern, numbers) if "*" in pattern else [pattern]:
            found[name] = rules.get(name, rule)
    return found


def picked(info: Any, names: Iterable[str], origin: str) -> Values:
    """Each name's value as one float, or for a wildcard each match's. `origin` gave the info."""
    given = flat(info)
    numbers = [name for name, x in given.items() if x is not None and jnp.size(x) == 1]
    arrays = [name for name, x in given.items() if x is not None and name not in numbers]
    listed = {"numbers": numbers, "arrays": arrays}
    known = " ".join(f"Its {kind} are: {', '.join(x)}." for kind, x in listed.items() if x)
    known = known or "It has no numbers."
    chosen = []
    for name in names:
        if "*" in name:
            if not (found := matches(name, numbers)):
                raise InputError(f"info.{name}: no number from {origin} matches this. {known}")
            chosen += found
            continue
        chosen.append(name)
        if name not in given:
            close = nearest(name, numbers + arrays)
            hint = f"Did you mean '{close}'? " if close else ""
            raise InputError(f"info.{name}: the info of {origin} has no '{name}'. {hint}{known}")
        if name in arrays:
            raise InputError(
                f"info.{name}: from {origin}, it has shape {jnp.shape(given[name])}, and it must "
                "be one number, also for a team. Return its mean or its sum, or each element "
                "under a name of its own."
            )
        if name not in numbers:
            raise InputError(f"info.{name}: from {origin}, it is not a number. {known}")
    return {name: jnp.asarray(given[name], jnp.float32).reshape(()) for name in chosen}


def joined(rule: str, so_far: jax.Array, x: jax.Array) -> jax.Array:
    """Two spans' values as one. For a mean, these are totals."""
    if rule == "last":
        return x
    return jnp.maximum(so_far, x) if rule == "max" else so_far + x


class EpisodeInfo(NamedTuple):
    """The info of N episodes so far. Checkpoints store these fields by name."""

    value: Values  # for a mean, the total
    steps: Values  # that gave a finite value
    skipped: jax.Array  # how many values were not finite

    @classmethod
    def empty(cls, rules: Rules, count: int) -> "EpisodeInfo":
        def zeros() -> Values:
            return {name: jnp.zeros(count, jnp.float32) for name in rules}

        return cls(zeros(), zeros(), jnp.zeros(count, jnp.float32))

    def add(self, rules: Rules, info: Values, counts: jax.Array) -> "EpisodeInfo":
        """With one more step of the episodes where `counts`."""
        value, steps, skipped = {}, {}, self.skipped
        for name, rule in rules.items():
            x, weight = info[name], info.get(STEPS, 1.0)
            is_sound = counts & jnp.isfinite(x)
            x = x * weight if rule == "mean" else x
            x = jnp.where(self.steps[name] > 0, joined(rule, self.value[name], x), x)
            value[name] = jnp.where(is_sound, x, self.value[name])
            steps[name] = self.steps[name] + jnp.where(is_sound, weight, 0.0)
            skipped += counts & ~is_sound
        return EpisodeInfo(value, steps, skipped)

    def reduced(self, rules: Rules, missing: float = np.nan) -> Values:
        """Each episode's one value, or `missing` if no step gave any."""
        found = {}
        for name, rule in rules.items():
            value, steps = self.value[name], self.steps[name]
            value = value / jnp.maximum(steps, 1.0) if rule == "mean" else value
            found[name] = jnp.where(steps > 0, value, missing)
        return found


class Log(NamedTuple):
    """The info of N environments that restart. Checkpoints store these fields by name."""

    latest: Values  # of the step just taken
    books: EpisodeInfo  # of the episodes in progress; `skipped` counts since the last `taken`
    total: Values  # of the episodes that have ended since then
    episodes: Values  # how many of those had a value

    @classmethod
    def empty(cls, rules: Rules, count: int) -> "Log":
        latest, total, episodes = (EpisodeInfo.empty(rules, count).value for _ in range(3))
        return cls(latest, EpisodeInfo.empty(rules, count), total, episodes)

    def add(
        self, rules: Rules, info: Values, is_real: jax.Array, done: jax.Array, counts: jax.Array
    ) -> "Log":
        """With one more step. Of the episodes that are `done`, those that `counts` are logged."""
        books = self.books.add(rules, info, is_real)
        latest, total, episodes = {}, {}, {}
        for name, x in books.reduced(rules, 0.0).items():
            latest[name] = jnp.where(is_real & jnp.isfinite(info[name]), info[name], 0.0)
            has_value = counts & (books.steps[name] > 0)
            total[name] = self.total[name] + jnp.where(has_value, x, 0.0)
            episodes[name] = self.episodes[name] + has_value
        steps = {name: jnp.where(done, 0.0, x) for name, x in books.steps.items()}
        return Log(latest, books._replace(steps=steps), total, episodes)

    def taken(self) -> "Log":
        """Without the episodes that have ended."""
        total, episodes, skipped = jax.tree.map(
            jnp.zeros_like, (self.total, self.episodes, self.books.skipped)
        )
        return Log(self.latest, self.books._replace(skipped=skipped), total, episodes)
