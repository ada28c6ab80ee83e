"""An algorithm's `collect` and `learn`, and which arrays of its state each one needs."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanrl._core.algorithm.contract import Metrics, State
from scanrl._core.algorithm.layers import precision
from scanrl._core.env.env import Env, EnvState
from scanrl._core.errors import InputError
from scanrl._core.options.settings import RunConfig
from scanrl._core.replay.buffer import BufferState
from scanrl._core.trees import by_name, first_change
from scanrl._runner.async_rollouts.joining import left_out
from scanrl._speed.tracing import strong, uses

Arrays = dict[str, Any]  # some of a state's arrays, by their paths
_RESULTS = {"collect": ("state", "rollout", "metrics"), "learn": ("state", "metrics")}


class Handoff(NamedTuple):
    """What `collect` hands to `learn`."""

    rollout: Any
    metrics: Metrics
    arrays: Arrays  # its own that `learn` reads, as it left them


class Use(NamedTuple):
    """What one half does with a state's arrays."""

    reads: set[str]
    changes: set[str]
    result: Any  # its shapes


class Roles(NamedTuple):
    """Where a state's arrays live, and which of them cross."""

    acting: list[str]  # live where the member acts; all others live where it learns
    weights: list[str]  # the learner's that `collect` reads
    sent: list[str]  # of `acting`, those that `learn` reads


def picked(arrays: Arrays, names: Iterable[str]) -> Arrays:
    return {name: arrays[name] for name in names}


def filled(like: State, arrays: Arrays) -> State:
    """A state of these arrays. Zeros stand for the others, which the compiler drops if unread."""
    leaves = [
        arrays[name] if name in arrays else jnp.zeros(x.shape, x.dtype)
        for name, x in by_name(like).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


class ActorLearner:
    """For one member, on one device. Each half is traced once, however often it is asked for."""

    def __init__(
        self, algorithm: Any, env: Env, env_of: Callable[[RunConfig], Env] | None = None
    ) -> None:
        """`env_of` is a `Member`'s, where the task's constants are arguments."""
        self._algorithm, self._env, self._env_of = algorithm, env, env_of or (lambda cfg: env)
        self.collect = jax.jit(partial(self._half, "collect"))  # (cfg, state, key, index)
        self.learn = jax.jit(partial(self._half, "learn"))  # (cfg, state, key, index, rollout)

    def _half(
        self, name: str, cfg: RunConfig, state: State, key: Any, index: Any, *more: Any
    ) -> Any:
        key = jax.random.split(jax.random.fold_in(key, index))[int(name == "learn")]
        with precision(cfg.train.precision):
            half = getattr(self._algorithm, name)
            result = half(cfg, self._env_of(cfg), state, *more, key, index)
        parts = _RESULTS[name]
        is_whole = isinstance(result, tuple) and len(result) == len(parts)
        if not (is_whole and isinstance(result[0], State) and isinstance(result[-1], dict)):
            raise self._refusal(f"{name} must return ({', '.join(parts)}), with a scanrl.State")
        if change := first_change(state, strong(result[0])):
            path, was, now = change
            raise self._refusal(f"state{path} is {was}, but {now} after {name}. Keep its form")
        metrics = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), result[-1])
        return *strong(result[:-1]), metrics

    def use(self, cfg: RunConfig, state: State, key: Any, *rollout: Any) -> Use:
        """Trace `collect`; or, given a rollout's shapes, `learn`."""
        rollout = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), rollout)
        half = self.learn if rollout else self.collect
        traced = half.trace(cfg, state, key, jnp.int32(0), *rollout)
        names, first = list(by_name(state)), len(jax.tree.leaves(cfg))
        reads, kept = uses(traced.jaxpr.jaxpr)
        return Use(
            {name for i, name in enumerate(names) if first + i in reads},
            {name for i, name in enumerate(names) if kept.get(i) != first + i},
            traced.out_info,
        )

    def roles(self, state: State, collect: Use, learn: Use) -> Roles:
        """Refuses halves that could not run at once."""
        names = list(by_name(state))
        agent = set(by_name(State(state.agent, None)))
        envs, buffers = _inside(state, EnvState), _inside(state, BufferState)
        faults = {
            "collect changes state.{}. Only learn may change the agent": collect.changes & agent,
            "collect uses state.{}. Return the steps as the rollout, and add them to the replay "
            "buffer in learn": (collect.reads | collect.changes) & buffers,
            "learn uses state.{}. Step the environments and call env.episode_metrics in collect, "
            "and put what learn needs in the rollout": (learn.reads | learn.changes) & envs,
            "collect and learn both change state.{}. Leave it to one of them": collect.changes
            & learn.changes,
        }
        for fault, found in faults.items():
            if found:
                raise self._refusal(fault.format(min(found, key=names.index)))
        acting = envs | collect.changes | (collect.reads - agent - learn.reads - learn.changes)
        parts = acting, collect.reads - acting, learn.reads & acting
        return Roles(*([name for name in names if name in part] for part in parts))

    def refuse_more(self, cfg: RunConfig, state: State, key: Any) -> None:
        """Refuses a `train` that does more than call the halves. Call this under a trace."""
        if more := left_out(self._algorithm, cfg, self._env, state, key):
            raise self._refusal(
                f"only collect and then learn are called, but train {more}. Move that into one "
                "of the two, and give scanrl.run_epochs an epoch that only calls them"
            )

    def in_turn(
        self, cfg: RunConfig, state: State, weights: Arrays, key: Any, index: Any
    ) -> tuple[State, Metrics]:
        """An async epoch with no overlap. It acts with `weights` in place of the state's own."""
        now = picked(by_name(state), weights)
        state, rollout, metrics = self.collect(
            cfg, filled(state, by_name(state) | weights), key, index
        )
        state, stats = self.learn(cfg, filled(state, by_name(state) | now), key, index, rollout)
        return state, metrics | stats

    def _refusal(self, why: str) -> InputError:
        return InputError(f"{self._algorithm.__file__}: with policy.rollout_mode=async, {why}.")


def _inside(state: State, kind: type) -> set[str]:
    """The arrays that belong to a node of this kind."""

    def is_kind(node: Any) -> bool:
        return isinstance(node, kind)

    return set(by_name(jax.tree.map(lambda x: x if is_kind(x) else None, state, is_leaf=is_kind)))
