"""What an agent's arrays compute under a config: which of them its policy reads, and how."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from scanrl._config.dump import plain
from scanrl._core.copies import Copies
from scanrl._core.env import Env
from scanrl._core.evaluation import first_memory
from scanrl._core.options.hints import default_of, options
from scanrl._core.settings import RunConfig
from scanrl._core.spaces import Spaces
from scanrl._core.task import Blank

Role = Literal["act", "value"]
_PROBES = 64  # observations


class Reading:
    """An algorithm's greedy `act` and its `value`, for agents of the shapes `like`."""

    def __init__(self, algorithm: Any, cfg: RunConfig, spaces: Spaces, like: Any) -> None:
        self._algorithm, self._cfg, self._like = algorithm, cfg, like
        self._env = Env([Copies("", Blank(spaces, 1), _PROBES)])
        first = jax.eval_shape(self._env.reset, jax.eval_shape(jax.random.key, 0))
        self._seen = first.obs, first.mask
        self._program = functools.cache(lambda role: self._text(role, cfg))

    def _call(self, role: Role, cfg: RunConfig, agent: Any, seen: Any) -> Any:
        given = (cfg, self._env, agent, *seen, first_memory(self._algorithm, cfg, _PROBES))
        return self._algorithm.act(*given, None) if role == "act" else self._algorithm.value(*given)

    def _trace(self, role: Role, cfg: RunConfig) -> Any:
        function = jax.jit(lambda *given: self._call(role, cfg, *given), keep_unused=True)
        with jax.disable_jit(False):
            return function.trace(self._like, self._seen)

    def _text(self, role: Role, cfg: RunConfig) -> str:
        return self._trace(role, cfg).lower().as_text()

    def reads(self, role: Role) -> list[bool]:
        """For each of an agent's arrays, whether the result depends on it."""
        jaxpr = self._trace(role, self._cfg).jaxpr.jaxpr
        return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][: len(jax.tree.leaves(self._like))]

    def depends_on(self, role: Role, change: "Change") -> bool:
        """Whether the option's earlier value would make another program of it."""
        now = self._program(role)
        try:
            cfg = self._cfg.replace(policy=_with(self._cfg.policy, change.path, change.then))
            return self._text(role, cfg) != now
        except Exception:  # from the user's code: with that value, the arrays do not even fit
            return True

    def outputs(self, agent: Any) -> list[np.ndarray]:
        """Actions and values for observations that depend only on their shapes."""
        rng, (obs, mask) = np.random.default_rng(0), self._seen

        def draw(like: Any) -> np.ndarray:
            if jnp.issubdtype(like.dtype, jnp.floating):
                return rng.normal(size=like.shape).astype(like.dtype)
            return rng.integers(2, size=like.shape).astype(like.dtype)

        def both(agent: Any, seen: Any) -> Any:
            action, _ = self._call("act", self._cfg, agent, seen)
            return action, self._call("value", self._cfg, agent, seen)

        seen = jax.tree.map(draw, obs), jax.tree.map(lambda x: np.ones(x.shape, bool), mask)
        return jax.tree.leaves(jax.device_get(jax.jit(both)(agent, seen)))


class Change(NamedTuple):
    path: tuple[str, ...]  # below `policy`
    then: Any
    now: Any


def changes(then: Any, now: Any, path: tuple[str, ...] = ()) -> Iterator[Change]:
    """The options that differ. One that the earlier config lacks counts as at its default."""
    for name, field in options(type(now)).items():
        before, after = getattr(then, name, default_of(field)), getattr(now, name)
        if dataclasses.is_dataclass(after) and type(before).__name__ == type(after).__name__:
            yield from changes(before, after, (*path, name))
        elif before is not dataclasses.MISSING and plain(before) != plain(after):
            yield Change((*path, name), before, after)


def _with(config: Any, path: tuple[str, ...], value: Any) -> Any:
    inner = _with(getattr(config, path[0]), path[1:], value) if path[1:] else value
    changed = copy.copy(config)  # unchecked, as the value may go only with another that changed
    object.__setattr__(changed, path[0], inner)
    return changed
