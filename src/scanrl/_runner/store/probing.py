"""Which arrays and options an algorithm's `act` and `value` depend on, found by running them."""

import copy
import dataclasses
import enum
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._config import dump
from scanrl._core.env.adapter import StubTask
from scanrl._core.env.env import Env, spaces_of, vector_envs_of
from scanrl._core.env.evaluation import first_memory
from scanrl._core.env.team import on_rows
from scanrl._core.options.declare import default_of, options
from scanrl._core.options.settings import RunConfig
from scanrl._core.trees import is_key
from scanrl._runner.store import arrays
from scanrl._speed.jax_internals import inputs_read
from scanrl._tasks.checked import CheckedVectorEnv
from scanrl._tasks.shown import StubEnv

Role = Literal["act", "sample", "value"]  # `act` without a key and with one, and `value`
_OBSERVATIONS = 256


class Change(NamedTuple):
    path: tuple[str, ...]  # below `policy`
    then: Any
    now: Any


class Outcome(NamedTuple):
    reads: list[bool]  # for each of the agent's arrays, whether the results depend on it
    results: list[np.ndarray]


class Probe:
    """An algorithm with an agent of the shapes `like`, whose arrays are near those of `stored`."""

    def __init__(
        self, algorithm: Any, cfg: RunConfig, env: Env, like: Any, stored: Mapping[str, Any]
    ) -> None:
        self._algorithm, self._cfg = algorithm, cfg.replace(dataset=None)
        stub = StubTask(spaces_of(env), env.max_episode_steps)
        configs = [vector.config for vector in vector_envs_of(env) if vector.config]
        self._env = StubEnv([CheckedVectorEnv("", stub, _OBSERVATIONS)], configs, lambda: env)
        first = jax.eval_shape(self._env.reset, jax.eval_shape(jax.random.key, 0))
        rng = np.random.default_rng(0)
        agent = jax.tree.map_with_path(
            lambda path, x: _near(stored.get(arrays.name_of(path)), x, rng), like
        )
        obs = jax.tree.map(lambda x: _observations(x, rng), first.obs)
        mask = jax.tree.map(lambda x: np.ones(x.shape, bool), first.mask)
        self._inputs = agent, obs, mask
        self._outcome = functools.cache(lambda role: self._run(role, self._cfg))

    def reads(self, role: Role) -> list[bool]:
        """For each of an agent's arrays, whether the result depends on it."""
        return self._arrays_read(self._trace(role, self._cfg))

    def fits(self, role: Role, change: Change) -> bool:
        """Whether the arrays have the shapes that the option's earlier value needs."""
        try:
            self._trace(role, self._before(change))
        except Exception:  # from the user's code
            return False
        return True

    def depends_on(self, role: Role, change: Change) -> bool:
        """Whether the option's earlier value gives other results, or reads other arrays."""
        if not self.fits(role, change):
            return True
        now, then = self._outcome(role), self._run(role, self._before(change))
        return now.reads != then.reads or not all(map(_is_close, now.results, then.results))

    def _before(self, change: Change) -> RunConfig:
        return self._cfg.replace(policy=_with(self._cfg.policy, change.path, change.then))

    def _trace(self, role: Role, cfg: RunConfig) -> Any:
        def on_batch(agent: Any, *rows: Any) -> Any:
            if role == "value":
                return self._algorithm.value(cfg, self._env, agent, *rows)
            key = jax.random.key(0) if role == "sample" else None
            return self._algorithm.act(cfg, self._env, agent, *rows, key)

        def call(agent: Any, obs: Any, mask: Any) -> Any:
            memory = first_memory(self._algorithm, cfg, _OBSERVATIONS, self._env.num_agents)
            return on_rows(
                functools.partial(on_batch, agent), spaces_of(self._env), obs, mask, memory
            )

        with jax.disable_jit(False):
            return jax.jit(call).trace(*self._inputs)

    def _arrays_read(self, traced: Any) -> list[bool]:
        return inputs_read(traced.jaxpr.jaxpr)[: len(jax.tree.leaves(self._inputs[0]))]

    def _run(self, role: Role, cfg: RunConfig) -> Outcome:
        traced = self._trace(role, cfg)
        results = jax.tree.leaves(traced.lower().compile()(*self._inputs))
        numbers = [np.asarray(x, float) for x in results if not is_key(x)]
        return Outcome(self._arrays_read(traced), numbers)


def _near(stored: Any, like: Any, rng: np.random.Generator) -> Any:
    """`stored` with noise that keeps its signs, so that no 0 or 1 hides what an option does."""
    if is_key(like):
        return jax.random.split(jax.random.key(0), like.shape)
    if stored is None or stored.shape != like.shape:
        stored = np.zeros(like.shape)
    if jnp.issubdtype(like.dtype, jnp.floating):
        start = stored if stored.any() else 0.05
        stored = start * rng.uniform(0.5, 1.5, like.shape)
    return np.asarray(stored).astype(like.dtype)


def _observations(like: Any, rng: np.random.Generator) -> np.ndarray:
    """Random ones. Floats are of many sizes, as the task's own are not known."""
    if not jnp.issubdtype(like.dtype, jnp.floating):
        return rng.integers(256 if like.dtype == np.uint8 else 2, size=like.shape, dtype=like.dtype)
    sizes = np.geomspace(0.01, 100, like.shape[0]).reshape(-1, *[1] * (like.ndim - 1))
    return (sizes * rng.normal(size=like.shape)).astype(like.dtype)


def _is_close(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-5, atol=1e-6, equal_nan=True)


def changes(then: Mapping[str, Any], now: Any, path: tuple[str, ...] = ()) -> Iterator[Change]:
    """How `now` differs from a stored config. An option that this lacks is at its default."""
    for name, field in options(type(now)).items():
        before: Any = then.get(name, default_of(field))
        after = getattr(now, name)
        before = before if before is dataclasses.MISSING else dump.plain(before)
        is_group = dataclasses.is_dataclass(after) and isinstance(before, dict)
        if is_group and before.get("_target_", "") == getattr(after, "_target_", ""):
            yield from changes(before, after, (*path, name))
        elif before is not dataclasses.MISSING and before != dump.plain(after):
            yield Change((*path, name), _like(before, after), after)


def _like(value: Any, other: Any) -> Any:
    if isinstance(other, enum.Enum):
        return getattr(type(other), str(value), value)
    return tuple(value) if isinstance(value, list) and not isinstance(other, list) else value


def _with(config: Any, path: tuple[str, ...], value: Any) -> Any:
    inner = _with(getattr(config, path[0]), path[1:], value) if path[1:] else value
    changed = copy.copy(config)  # unchecked, as the value may go only with another that changed
    object.__setattr__(changed, path[0], inner)
    return changed
