"""Playing whole episodes with a policy, at once or a stretch at a time."""

from collections import defaultdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanrl._core.copies import Copies
from scanrl._core.env import Env, copies_of, has_stray_index, held_out_of
from scanrl._core.info import Books
from scanrl._core.scan import scan
from scanrl._core.settings import MAX_INT32
from scanrl._core.task import Snapshot
from scanrl._cpu import switch

_BLOCK = 20  # steps that an accelerator takes before the host is asked whether to go on


class Episodes(NamedTuple):
    """Each is [episodes] for one task, or [tasks, episodes]."""

    returns: jax.Array
    lengths: jax.Array
    playing: jax.Array
    nan: jax.Array  # whether it was cut short by a value that is not finite
    strays: jax.Array  # how many of its observations had an index out of range


class Play(NamedTuple):
    """The episodes of one task, in progress."""

    snapshot: Snapshot
    memory: Any
    time: jax.Array
    episodes: Episodes
    info: Books | None
    alike: jax.Array | None  # whether all have gone as the first, if they are being compared


class Plays(NamedTuple):
    trained: list[Play]
    held_out: list[Play]


def first_memory(algorithm: Any, cfg: Any, count: int) -> Any:
    """A recurrent policy's memory at the start of `count` episodes; None for any other."""
    if not hasattr(algorithm, "initial_memory"):
        return None
    memory = algorithm.initial_memory(cfg)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *jnp.shape(x))), memory)


def evaluate(
    algorithm: Any, cfg: Any, env: Env, agent: Any, key: jax.Array, count: int, greedy: bool = True
) -> Episodes:
    """Play `count` episodes of each task.

    Each has an environment to itself and runs to its end. Taking the first episodes to finish
    would favour short ones.
    """
    plays = begin(algorithm, cfg, env, key, count)
    return episodes_of(proceed(algorithm, cfg, env, agent, key, plays, greedy=greedy))


def time_limit(env: Env) -> int:
    """The most steps that an evaluation can take."""
    return max(copies.task.max_episode_steps for copies in _all_tasks(env))


def _all_tasks(env: Env) -> tuple[Copies, ...]:
    """Held-out tasks come last, so that they change no other task's keys."""
    return (*copies_of(env), *held_out_of(env))


def _split(env: Env, plays: list[Play]) -> Plays:
    count = len(copies_of(env))
    return Plays(plays[:count], plays[count:])


def episodes_of(plays: Plays) -> Episodes:
    """Held-out tasks have no rows in `returns` and `lengths`, as they never count in a score."""
    every = [play.episodes for play in (*plays.trained, *plays.held_out)]
    stacked, count = jax.tree.map(lambda *xs: jnp.stack(xs), *every), len(plays.trained)
    return stacked._replace(returns=stacked.returns[:count], lengths=stacked.lengths[:count])


def extras(env: Env, plays: Plays) -> dict[str, jax.Array]:
    """An evaluation's further columns, by name: `eval_info/...`, and held-out tasks' returns."""
    columns, shared, skipped = {}, defaultdict(list), []
    for index, play in enumerate((*plays.trained, *plays.held_out)):
        copies, is_held_out = _all_tasks(env)[index], index >= len(plays.trained)
        if is_held_out:
            columns[f"eval_return/{copies.name}"] = play.episodes.returns.mean()
        if play.info is None:
            continue
        skipped.append(play.info.skipped.sum())
        for name, values in play.info.reduced(copies.info).items():
            if is_held_out or len(plays.trained) > 1:
                columns[f"eval_info/{name}/{copies.name}"] = jnp.nanmean(values)
            if not is_held_out:
                shared[f"eval_info/{name}"].append(jnp.nanmean(values))
    if skipped:
        columns["eval_nan_info"] = jnp.stack(skipped).sum()
    return columns | {name: jnp.stack(means).mean() for name, means in shared.items()}


def were_alike(plays: list[Play]) -> jax.Array | None:
    """Whether each task's episodes were all one episode. None if they were not compared."""
    flags = [play.alike for play in plays if play.alike is not None]
    return jnp.stack(flags).all() if flags else None


def _as_the_first(tree: Any) -> jax.Array:
    return jnp.stack([(x == x[:1]).all() for x in jax.tree.leaves(tree)]).all()


def begin(
    algorithm: Any, cfg: Any, env: Env, key: jax.Array, count: int, compare: bool = False
) -> Plays:
    zeros, no = jnp.zeros(count, jnp.int32), jnp.zeros(count, bool)
    plays = [
        Play(
            copies.reset(jax.random.fold_in(jax.random.fold_in(key, index), 0), count),
            first_memory(algorithm, cfg, count),
            jnp.zeros((), jnp.int32),
            Episodes(jnp.zeros(count, jnp.float32), zeros, ~no, no, zeros),
            Books.empty(copies.info, count) if copies.info else None,
            jnp.array(count > 1) if compare else None,
        )
        for index, copies in enumerate(_all_tasks(env))
    ]
    return _split(env, plays)


def proceed(
    algorithm: Any,
    cfg: Any,
    env: Env,
    agent: Any,
    key: jax.Array,
    plays: Plays,
    until: Any = MAX_INT32,
    greedy: bool = True,
) -> Plays:
    """Play on until the episodes have ended, or have had about `until` steps."""

    def play(copies: Copies, key: jax.Array, first: Play) -> Play:
        def key_at(time: jax.Array) -> jax.Array:
            return jax.random.fold_in(key, time + 1)

        def step(now: Play, key: jax.Array) -> tuple[Play, None]:
            act_key, step_key = jax.random.split(key)
            (_, obs, mask), (returns, lengths, playing, nan, strays) = now.snapshot, now.episodes
            action, memory = algorithm.act(
                cfg, env, agent, obs, mask, now.memory, None if greedy else act_key
            )
            snapshot, reward, terminated, truncated, broken, info, _ = copies.step(
                now.snapshot, action, step_key
            )
            is_stray = has_stray_index(copies, obs)
            episodes = Episodes(
                returns + jnp.where(playing, reward, 0.0),
                lengths + playing,
                playing
                & ~(terminated | truncated)
                & (now.time + 1 < copies.task.max_episode_steps),
                nan | (playing & broken),
                strays if is_stray is None else strays + (playing & is_stray),
            )
            books = now.info and now.info.add(copies.info, info, playing & ~broken)
            alike = now.alike
            if alike is not None:
                alike &= ~playing.any() | _as_the_first((obs, action, reward, episodes.playing))
            return Play(snapshot, memory, now.time + 1, episodes, books, alike), None

        def stretch(now: Play) -> Play:
            if switch.is_on():
                return step(now, key_at(now.time))[0]
            return scan(step, now, jax.vmap(key_at)(now.time + jnp.arange(_BLOCK)))[0]

        def goes_on(now: Play) -> jax.Array:
            return now.episodes.playing.any() & (now.time < until)

        return jax.lax.while_loop(goes_on, stretch, first)

    tasks = enumerate(zip(_all_tasks(env), (*plays.trained, *plays.held_out), strict=True))
    return _split(env, [play(task, jax.random.fold_in(key, i), x) for i, (task, x) in tasks])
