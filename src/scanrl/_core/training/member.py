"""One member's run: its keys, its first state, its epochs and its evaluation.

The runner maps a `Member` over seeds and devices, and `make_train` puts one in a single loop.
"""

from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.algorithm.contract import (
    Mean,
    Metrics,
    State,
    Total,
    accumulate,
    device_index,
    train_one_epoch,
)
from scanrl._core.algorithm.layers import precision
from scanrl._core.env import evaluation
from scanrl._core.env.env import Env, logged_roles, spaces_of, vector_envs_of
from scanrl._core.env.evaluation import Plays
from scanrl._core.errors import InputError
from scanrl._core.options.settings import MAX_INT32, RunConfig
from scanrl._core.replay import padded
from scanrl._core.replay.filling import filled
from scanrl._core.trees import by_path, first_change, is_finite, is_key
from scanrl._speed import loops, scan
from scanrl._speed.tracing import strong

RETURN = "eval_return"
_PACKED = 64  # elements; arrays up to this size pass from epoch to epoch as one
_OUR_COLUMNS = ("member", "epoch", "step", "time", RETURN)
_OUR_PREFIXES = (f"{RETURN}/", "hyper/")


class Stream(IntEnum):
    """What a key derived from a member's seed is for."""

    AGENT = 0
    WORKER = 1
    TRAIN = 2
    EVALUATE = 3
    RESCORE = 4
    FIRST_OPTIONS = 5
    ROUND = 6


def key_for(seed: Any, stream: Any, number: Any = 0) -> jax.Array:
    """`seed` is a number s, or the key `jax.random.key(s)`."""
    key = seed if is_key(seed) else jax.random.key(jnp.asarray(seed, jnp.uint32))
    return jax.random.fold_in(jax.random.fold_in(key, stream), number)


def training_key(seed: Any) -> jax.Array:
    """The key that an algorithm's `train` gets on this device."""
    return key_for(seed, Stream.TRAIN, device_index())


class Evaluation(NamedTuple):
    """Of a member's greedy episodes so far."""

    returns: jax.Array  # [tasks], NaN if it has diverged
    playing: jax.Array
    nan_episodes: jax.Array
    stray_indices: jax.Array
    extras: dict[str, jax.Array]  # further columns to log
    alike: jax.Array | None  # whether each task's episodes were all one, if they were compared


class Member:
    """An algorithm file on some environments. Every method is pure, and acts on one device.

    `with_constants` gives the same environments from `cfg.arguments.tasks`.
    """

    def __init__(
        self, algorithm: Any, env: Env, with_constants: Callable[[Any], Env] | None = None
    ) -> None:
        self.algorithm, self.env, self._with_constants = algorithm, env, with_constants

        def one_epoch(cfg: RunConfig, state: State, key: jax.Array, epoch: jax.Array) -> Any:
            with precision(cfg.train.precision):
                train = partial(algorithm.train, cfg, self.env_of(cfg), state, key)
                state, metrics = train_one_epoch(train, epoch)
            return state, jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), metrics)

        self.one_epoch = jax.jit(one_epoch)  # traced once, however often it is asked for

    def env_of(self, cfg: RunConfig) -> Env:
        if self._with_constants and cfg.arguments:
            return self._with_constants(cfg.arguments.tasks)
        return self.env

    def init(self, cfg: RunConfig, seed: Any, salt: Any = 0) -> State:
        """Another `salt` gives other environments, and the same agent."""
        worker_key = jax.random.fold_in(key_for(seed, Stream.WORKER, device_index()), salt)
        agent_key = key_for(seed, Stream.AGENT)
        with padded.layout_of(spaces_of(self.env).revision):
            agent, worker = self.algorithm.init(cfg, self.env_of(cfg), agent_key, worker_key)
        refuse_non_arrays(State(agent, worker), self.algorithm.__file__)
        if cfg.dataset is not None and cfg.buffer.type == "ReplayBuffer":
            worker = filled(worker, cfg.buffer, self.env.num_envs, cfg.dataset)
        return State(*strong((agent, worker)))

    def no_metrics(self, cfg: RunConfig, seed: Any, state: State) -> Metrics:
        """The metrics of no epochs: all zeros."""
        key = key_for(seed, Stream.TRAIN)
        after, metrics = self.one_epoch.eval_shape(cfg, state, key, jnp.int32(0))
        if change := first_change(State(*state), State(*after)):
            path, was, now = change
            raise InputError(
                f"{self.algorithm.__file__}: state{path} is {was} from init, "
                f"but {now} after an epoch. Make the two the same."
            )
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), metrics)

    def advance(
        self,
        cfg: RunConfig,
        seed: Any,
        state: State,
        so_far: Metrics,
        start: Any,
        stop: Any,
        offset: jax.Array | None = None,
    ) -> tuple[State, Metrics]:
        """Train from epoch `start` to `stop`, adding to the metrics `so_far` epoch by epoch.

        The order of those additions is then the same wherever a chunk ends, so logged values do
        not depend on the machine's speed or on an interrupt, down to the last bit. A traced
        `offset` is added to both bounds: while those are plain integers, the loop has a derivative.
        """
        key = training_key(seed)
        pack, unpack = scan.packed_trees((state, so_far), _PACKED)

        def body(index: jax.Array, packed: Any) -> Any:
            before, metrics = unpack(packed)
            epoch = jnp.asarray(index if offset is None else offset + index, jnp.int32)
            state, new = self.one_epoch(cfg, before, key, epoch)
            return pack((State(*state), accumulate(metrics, new)))

        return unpack(jax.lax.fori_loop(start, stop, loops.recomputed(body), pack((state, so_far))))

    def begin(self, cfg: RunConfig, key: jax.Array, compare: bool = False) -> Plays:
        """The start of an evaluation."""
        episodes = cfg.train.eval_episodes
        return evaluation.begin(self.algorithm, cfg, self.env_of(cfg), key, episodes, compare)

    def play(
        self,
        cfg: RunConfig,
        agent: Any,
        key: jax.Array,
        plays: Plays | None = None,
        until: Any = MAX_INT32,
    ) -> tuple[Plays, Evaluation]:
        """Go on with an evaluation, or begin it, up to about step `until`."""
        plays = plays or self.begin(cfg, key)
        plays = evaluation.proceed(self.algorithm, cfg, self.env_of(cfg), agent, key, plays, until)
        episodes, is_sound = evaluation.episodes_of(plays), is_finite(agent)
        returns = jnp.where(is_sound, episodes.returns.mean(axis=1), jnp.nan)
        nans, strays = jnp.where(
            is_sound, jnp.stack([episodes.nan.sum(), episodes.strays.sum()]), 0
        )
        extras = evaluation.extras(self.env, plays)
        extras = {name: jnp.where(is_sound, x, jnp.nan) for name, x in extras.items()}
        alike = evaluation.were_alike(plays.trained)
        return plays, Evaluation(returns, episodes.playing.any(), nans, strays, extras, alike)


def refuse_non_arrays(state: State, file: str) -> None:
    for path, leaf in by_path(state).items():
        try:
            jax.typeof(leaf)
        except TypeError:
            raise InputError(
                f"{file}: state{path} is a {type(leaf).__name__}, and a state can hold only "
                "arrays. Keep the network's arrays in it, as eqx.partition or nnx.split gives "
                "them, and build the rest where it is used."
            ) from None


def cleared(metrics: Metrics, ends_row: Any) -> Metrics:
    """What the next epochs add to."""
    return jax.tree.map(lambda x: jnp.where(ends_row, 0.0, x), metrics)


def over_devices(metric: Any) -> Any:
    """From [rows, devices] to the value [rows] that is logged, in JAX or in numpy."""
    if not isinstance(metric, Mean):
        return metric.value.sum(axis=1) if isinstance(metric, Total) else metric.mean(axis=1)
    total, weight = metric.total.sum(axis=1), metric.weight.sum(axis=1)
    where: Any = np.where if isinstance(total, np.ndarray) else jnp.where
    # A mean of nothing is NaN, which 0 / 0 would also make of every gradient.
    return where(weight == 0, np.nan, total / where(weight == 0, 1, weight))


def return_columns(env: Env, returns: Any) -> dict[str, Any]:
    """The columns for an evaluation's mean returns [..., tasks]."""
    columns, tasks = {RETURN: returns.mean(axis=-1)}, vector_envs_of(env)
    if len(tasks) > 1:
        columns |= {f"{RETURN}/{task.name}": returns[..., i] for i, task in enumerate(tasks)}
    return columns


def ranked_role(cfg: RunConfig, env: Env) -> str | None:
    """The role whose return chooses the best member and checkpoint, where a team has several."""
    return cfg.train.rank_by if logged_roles(env) else None


def ranked_return(cfg: RunConfig, env: Env, outcome: Evaluation) -> Any:
    """What an evaluation scores, in JAX or in numpy."""
    role = ranked_role(cfg, env)
    return outcome.extras[f"{RETURN}/{role}"] if role else outcome.returns.mean(axis=-1)


def is_reserved(name: object) -> bool:
    """Whether the harness itself fills the column of this name."""
    return name in _OUR_COLUMNS or str(name).startswith(_OUR_PREFIXES)


def refuse_reserved(names: Iterable[str], file: object) -> None:
    """Refuse metrics that would replace a real column. Not for a run that is being resumed."""
    if taken := [name for name in names if is_reserved(name)]:
        ours = ", ".join([*_OUR_COLUMNS, *(f"{prefix}..." for prefix in _OUR_PREFIXES)])
        raise InputError(
            f"{file}: train returns a metric named {', '.join(map(repr, taken))}, which would "
            f"replace one of scanrl's own columns ({ours}). Rename it, as in 'my_{taken[0]}'."
        )


def require_scalar(name: str, values: Any) -> None:
    """`values` are a metric's, [rows, ...]."""
    if values.ndim > 1:
        raise InputError(
            f"the metric {name!r} has shape {values.shape[1:]}, and must be a scalar. "
            "In the algorithm file, take its mean or its sum."
        )
