"""What a workflow such as PBT can do with the members of a run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanrl._core.algorithm.contract import Metrics, State
from scanrl._core.algorithm.population import Options, Population, Round
from scanrl._core.env.env import Env, held_out_of, is_python, vector_envs_of, with_clocks_of
from scanrl._core.errors import InputError, suggest
from scanrl._core.options.settings import LONGEST_EVALUATED, MAX_INT32, RunConfig
from scanrl._core.replay.buffer import BufferState
from scanrl._core.training.member import RETURN, over_devices, ranked_role, return_columns
from scanrl._runner.executor import Executor
from scanrl._runner.memory import take_members, where_members
from scanrl._speed.jax_internals import trace_state

UNFINISHED = "\0unfinished"  # among a round's columns: whether an episode was still being played
_AXIS = "population"


def longest_round(env: Env) -> int:
    """The steps that a round's evaluation may take. It cannot be interrupted, so it must end.

    Python environments, which may play their episodes in turn, count each one's steps themselves.
    """
    tasks = (*vector_envs_of(env), *held_out_of(env))
    return MAX_INT32 if any(vector.may_remember for vector in tasks) else LONGEST_EVALUATED


class MeshPopulation(Population):
    """A population whose members an `Executor` holds."""

    def __init__(self, executor: Executor, count: int = 1) -> None:
        """A run's `count` populations are mapped over, but share one `state` and train as one."""
        self._executor, self._count = executor, count
        self._columns: dict[str, jax.Array] = {}
        self._scored_by: str | None = None
        self._trace = trace_state()

    def train(self, state: State, options: Options, start: Any, stop: Any) -> tuple[State, Metrics]:
        state, metrics = self._executor.advance(state, None, self._all(options), start, stop)
        return state, self._own(metrics) if self._count > 1 else metrics

    def score(
        self,
        state: State,
        options: Options,
        key: jax.Array,
        by: str = RETURN,
        metrics: Metrics | None = None,
    ) -> jax.Array:
        role = ranked_role(self._executor.cfg, self._executor.env)
        if role and by.removeprefix("-") in (RETURN, "episode_return"):
            by = f"{by}/{role}"
        name, metrics, options = by.removeprefix("-"), metrics or {}, self._all(options)
        is_finite = self._own(self._executor.finite(state.agent, options)).all(axis=1)
        if name in metrics:
            columns, value = {}, over_devices(metrics[name])[: len(is_finite)]
        else:
            columns = self._evaluate(state, options, key)
            self._check_scored(name, {k: x for k, x in columns.items() if k != UNFINISHED}, metrics)
            value = columns[name]
        if self._scored_by is None and trace_state() == self._trace:  # not in a loop
            self._scored_by, self._columns = by, columns
        if by == RETURN:
            return value
        value = jnp.where(jnp.isfinite(value), value if by == name else -value, -jnp.inf)
        return jnp.where(is_finite, value, jnp.nan)

    def copy(self, state: State, parent: jax.Array, buffers: bool = False) -> State:
        if self._count > 1:
            parent = self._all(parent + len(parent) * jax.lax.axis_index(_AXIS))

        def take(tree: Any) -> Any:
            return take_members(tree, self._executor.padded(parent), self._executor.spread)

        def is_buffer(node: Any) -> bool:
            return isinstance(node, BufferState)

        worker = state.worker
        if buffers:
            worker = jax.tree.map(
                lambda x: take(x) if is_buffer(x) else x, worker, is_leaf=is_buffer
            )
        return State(take(state.agent), worker)

    def restart_workers(
        self, state: State, options: Options, which: jax.Array, key: jax.Array
    ) -> State:
        options, which = self._all((options, which))
        salt = self._all(jax.random.bits(key)[None])[0]

        def restart(worker: Any) -> Any:
            fresh = with_clocks_of(worker, self._executor.init(options, salt).worker)
            flag = self._executor.padded(which)
            return where_members(flag, fresh, worker, self._executor.spread)

        return state._replace(worker=jax.lax.cond(which.any(), restart, lambda w: w, state.worker))

    def _all(self, tree: Any) -> Any:
        """From this population's [P, ...] to the whole run's."""
        return jax.lax.all_gather(tree, _AXIS, tiled=True) if self._count > 1 else tree

    def _own(self, tree: Any) -> Any:
        """From the run's [slots, ...] to this population's."""
        number = jax.lax.axis_index(_AXIS) if self._count > 1 else 0
        size = self._executor.size
        return jax.tree.map(lambda x: x[:size].reshape(self._count, -1, *x.shape[1:])[number], tree)

    def _evaluate(self, state: State, options: Options, key: jax.Array) -> dict[str, jax.Array]:
        executor, keys = self._executor, self._all(jax.random.key_data(key)[None])

        def play(cfg: RunConfig, seed: jax.Array, agent: Any, keys: jax.Array, first: Any) -> Any:
            # Under vmap, members with one key would share one reset, and so its live environments.
            is_own = self._count > 1 or is_python(executor.env)
            number = (seed - first) // (executor.size // self._count) if is_own else 0
            key = jax.random.wrap_key_data(keys[number])
            outcome = executor.member.play(cfg, agent, key, None, longest_round(executor.env))[1]
            columns = return_columns(executor.env, outcome.returns) | outcome.extras
            return columns | {UNFINISHED: outcome.playing}

        columns = executor.over(play, options, state.agent, keys, executor.seeds[0])
        return {name: x[:, 0] for name, x in self._own(columns).items()}

    def _check_scored(self, name: str, columns: Metrics, metrics: Metrics) -> None:
        held_out = {f"/{task.name}" for task in held_out_of(self._executor.env)}
        info = {f"eval_info/{x}" for x in self._executor.env.info_names}
        usable = [x for x in columns if x in info or not x.endswith(tuple(held_out))]
        if name in columns and name not in usable:
            raise InputError(
                f"score_by: {name} is of a held-out task, which selection must never see. "
                "Use another metric, or move the task to env."
            )
        if name not in usable:
            hint = suggest(name, [*usable, *metrics])
            raise InputError(f"score_by: this run logs no metric named {name[:100]!r}. {hint}")


class Played(NamedTuple):
    """A round of all the run's populations."""

    round: Round  # over all the run's members
    memory: Any  # [populations, ...]
    columns: dict[str, jax.Array]  # of the first `score`, if it played episodes
    scored_by: str


def play_round(
    executor: Executor,
    iterate: Callable[..., tuple[Round, Any]],
    state: State,
    options: Options,
    keys: jax.Array,
    memory: Any,
) -> Played:
    """Call `iterate(population, state, options, key, memory)` for each population's key."""
    count, scored_by = len(keys), []

    def one(options: Options, key: jax.Array, memory: Any) -> Any:
        population = MeshPopulation(executor, count)
        result, memory = iterate(population, state, options, key, memory)
        scored_by.append(population._scored_by or RETURN)
        return result.state, (tuple(result[1:]), population._columns), memory

    if count == 1:
        state, (rest, columns), memory = one(options, keys[0], jax.tree.map(lambda x: x[0], memory))
        memory = jax.tree.map(lambda x: x[None], memory)
        return Played(Round(state, *rest), memory, columns, scored_by[0])
    apart = jax.tree.map(lambda x: x.reshape(count, -1), options)
    try:
        mapped = jax.vmap(one, out_axes=(None, 0, 0), axis_name=_AXIS)
        state, results, memory = mapped(apart, keys, memory)
    except ValueError:
        # With a state for each population, any other error is raised again here.
        jax.eval_shape(jax.vmap(one, axis_name=_AXIS), apart, keys, memory)
        raise InputError(
            "num_seeds: the workflow changes `state` in a way that differs between populations, "
            "and they share it. Change it only through Population's methods, outside any branch "
            "on scores; or use num_seeds=1 and sweep seed."
        ) from None
    rest, columns = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)
    options, metrics, scores, parent = rest
    size = executor.size // count
    parent += jnp.arange(executor.size) // size * size
    metrics = jax.tree.map(executor.padded, metrics)
    return Played(Round(state, options, metrics, scores, parent), memory, columns, scored_by[0])
