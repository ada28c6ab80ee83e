"""Playing whole episodes with a policy, at once or a stretch at a time."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanrl._core.env.adapter import TimeStep
from scanrl._core.env.env import (
    OVERFLOWS,
    Env,
    agents_rewards,
    has_stray_index,
    held_out_of,
    logged_roles,
    no_role_returns,
    spaces_of,
    vector_envs_of,
)
from scanrl._core.env.info import EpisodeInfo
from scanrl._core.env.spaces import best_choices
from scanrl._core.env.team import on_rows
from scanrl._core.env.vector import Stepped, VectorEnv
from scanrl._core.options.settings import MAX_INT32
from scanrl._core.trees import where
from scanrl._speed import cpu
from scanrl._speed.loops import while_loop
from scanrl._speed.scan import scan

LONG_EPISODE = 10_000  # steps; with a longer time limit, evaluation is run a stretch at a time
_BLOCK = 20  # steps that an accelerator takes before the host is asked whether to go on


class Episodes(NamedTuple):
    """Each is [episodes] for one task, or [tasks, episodes]."""

    returns: jax.Array
    lengths: jax.Array
    playing: jax.Array
    nan: jax.Array  # whether it was cut short by a value that is not finite
    strays: jax.Array  # how many of its observations had an index out of range
    role_returns: jax.Array | None = None  # with a last axis of roles, if a team has several


class Turn(NamedTuple):
    """One instance that plays the episodes in turn, as an environment that remembers them must."""

    timestep: TimeStep
    memory: Any
    episode: jax.Array  # -1 before the first, and their number if none is left


class Play(NamedTuple):
    """The episodes of one task, in progress."""

    timestep: TimeStep
    memory: Any
    time: jax.Array
    episodes: Episodes
    info: EpisodeInfo | None
    alike: jax.Array | None  # whether all have gone as the first, if they are being compared
    turn: Turn | None = None
    overflows: jax.Array | None = None  # steps for which the simulator had no room


class Plays(NamedTuple):
    trained: list[Play]
    held_out: list[Play]


def has_memory(algorithm: Any, cfg: Any) -> bool:
    """A file's `initial_memory` may return None, for options under which it has none."""
    return jax.eval_shape(lambda: first_memory(algorithm, cfg, 1)) is not None


def first_memory(algorithm: Any, cfg: Any, count: int, agents: int = 0) -> Any:
    """A recurrent policy's memory at the start of `count` episodes; None for any other."""
    if not hasattr(algorithm, "initial_memory"):
        return None
    memory, lead = algorithm.initial_memory(cfg), (count, agents) if agents else (count,)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (*lead, *jnp.shape(x))), memory)


def acted(algorithm: Any, cfg: Any, env: Env, agent: Any, now: Any, memory: Any, key: Any) -> Any:
    """The actions and the next memory, in environments whose `obs` and `mask` are `now`'s."""

    def act(*rows: Any) -> Any:
        return algorithm.act(cfg, env, agent, *rows, key)

    return on_rows(act, spaces_of(env), now.obs, now.mask, memory)


def evaluate(
    algorithm: Any, cfg: Any, env: Env, agent: Any, key: jax.Array, count: int, greedy: bool = True
) -> Episodes:
    """Play `count` episodes of each task.

    Each runs to its end. Taking the first episodes to finish would favour short ones.
    """
    plays = begin(algorithm, cfg, env, key, count)
    return episodes_of(proceed(algorithm, cfg, env, agent, key, plays, greedy=greedy))


def time_limit(env: Env) -> int:
    """The most steps that an evaluation can take."""
    return max(vector.task.max_episode_steps for vector in _all_tasks(env))


def _all_tasks(env: Env) -> tuple[VectorEnv, ...]:
    """Held-out tasks come last, so that they change no other task's keys."""
    trained, held_out = vector_envs_of(env), held_out_of(env)
    if trained[0].spaces.self_play and held_out:  # which has no opponent of its own to be scored by
        trained = held_out[:1]
    return tuple(vector.scored for vector in (*trained, *held_out))


def _split(env: Env, plays: list[Play]) -> Plays:
    count = len(vector_envs_of(env))
    return Plays(plays[:count], plays[count:])


def episodes_of(plays: Plays) -> Episodes:
    """Held-out tasks have no rows in `returns` and `lengths`, as they never count in a score."""
    every = [play.episodes for play in (*plays.trained, *plays.held_out)]
    stacked, count = jax.tree.map(lambda *xs: jnp.stack(xs), *every), len(plays.trained)
    return stacked._replace(returns=stacked.returns[:count], lengths=stacked.lengths[:count])


def extras(env: Env, plays: Plays) -> dict[str, jax.Array]:
    """An evaluation's further columns, by name: roles' and held-out tasks' returns, and info."""
    columns, shared, skipped = {}, defaultdict(list), []
    for index, play in enumerate((*plays.trained, *plays.held_out)):
        vector, is_held_out = _all_tasks(env)[index], index >= len(plays.trained)
        if is_held_out:
            columns[f"eval_return/{vector.name}"] = play.episodes.returns.mean()
        for i, role in enumerate(logged_roles(env)):
            mean = play.episodes.role_returns[:, i].mean()  # type: ignore[index]
            if is_held_out or len(plays.trained) > 1:
                columns[f"eval_return/{role}/{vector.name}"] = mean
            if not is_held_out:
                shared[f"eval_return/{role}"].append(mean)
        if play.info is None:
            continue
        skipped.append(play.info.skipped.sum())
        for name, values in play.info.reduced(vector.info).items():
            if is_held_out or len(plays.trained) > 1:
                columns[f"eval_info/{name}/{vector.name}"] = jnp.nanmean(values)
            if not is_held_out:
                shared[f"eval_info/{name}"].append(jnp.nanmean(values))
    if (count := overflows_in(plays)) is not None:
        columns[f"eval_{OVERFLOWS}"] = count
    if skipped:
        columns["eval_nan_info"] = jnp.stack(skipped).sum()
    return columns | {name: jnp.stack(means).mean() for name, means in shared.items()}


def overflows_in(plays: Plays) -> jax.Array | None:
    counts = [x.overflows for x in (*plays.trained, *plays.held_out) if x.overflows is not None]
    return jnp.stack(counts).sum() if counts else None


def were_alike(plays: list[Play]) -> jax.Array | None:
    """Whether each task's episodes were all one episode. None if they were not compared."""
    flags = [play.alike for play in plays if play.alike is not None]
    return jnp.stack(flags).all() if flags else None


def _as_the_first(tree: Any) -> jax.Array:
    return jnp.stack([(x == x[:1]).all() for x in jax.tree.leaves(tree)]).all()


def begin(
    algorithm: Any, cfg: Any, env: Env, key: jax.Array, count: int, compare: bool = False
) -> Plays:
    plays = []
    for index, vector in enumerate(_all_tasks(env)):
        timestep = vector.begin(jax.random.fold_in(jax.random.fold_in(key, index), 0), count)
        memory, turn = first_memory(algorithm, cfg, count, env.num_agents), None
        if vector.may_remember and count > 1:
            one, its_memory = jax.tree.map(lambda x: x[:1], (timestep, memory))
            turn = Turn(one, its_memory, jnp.int32(count))
        alike = jnp.array(count > 1) if compare else None
        rest: Any = alike, turn, jnp.float32(0) if vector.task.overflow else None
        plays.append(Play(timestep, memory, jnp.int32(0), *_unplayed(env, vector, count), *rest))
    return _split(env, plays)


def _unplayed(env: Env, vector: VectorEnv, count: int) -> tuple[Episodes, EpisodeInfo | None]:
    zeros, no = jnp.zeros(count, jnp.int32), jnp.zeros(count, bool)
    episodes = Episodes(
        jnp.zeros(count, jnp.float32), zeros, ~no, no, zeros, no_role_returns(env, count)
    )
    return episodes, EpisodeInfo.empty(vector.info, count) if vector.info else None


def _counted(
    env: Env, vector: VectorEnv, so_far: Any, obs: Any, stepped: Stepped
) -> tuple[Episodes, Any]:
    """Some episodes and their info, with one more step of those that are playing."""
    (returns, lengths, playing, nan, strays, role_returns), info = so_far
    if role_returns is not None:
        role_returns += jnp.where(playing[:, None], env.roles.means(agents_rewards(stepped)), 0.0)
    is_stray = has_stray_index(vector, obs)
    has_ended = stepped.terminated | stepped.truncated
    episodes = Episodes(
        returns + jnp.where(playing, stepped.reward, 0.0),
        lengths + playing,
        playing & ~has_ended & (lengths + 1 < vector.task.max_episode_steps),
        nan | (playing & stepped.broken),
        strays if is_stray is None else strays + (playing & is_stray),
        role_returns,
    )
    return episodes, info and info.add(vector.info, stepped.info, playing & ~stepped.broken)


def proceed(
    algorithm: Any,
    cfg: Any,
    env: Env,
    agent: Any,
    key: jax.Array,
    plays: Plays,
    until: Any = MAX_INT32,
    greedy: bool = True,
    choose: Callable[[VectorEnv, TimeStep, Any, jax.Array], Any] | None = None,
) -> Plays:
    """Play on until the episodes have ended, or about `until` steps have been taken.

    `choose` stands in for the algorithm's `act`, and is given a task's whole `TimeStep`.
    """

    def play(vector: Any, key: jax.Array, first: Play) -> Play:
        def key_at(time: jax.Array) -> jax.Array:
            return jax.random.fold_in(key, time + 1)

        def act(timestep: TimeStep, memory: Any, key: jax.Array) -> Any:
            if choose:
                return choose(vector, timestep, memory, key)
            return acted(algorithm, cfg, env, agent, timestep, memory, None if greedy else key)

        def step(now: Play, key: jax.Array) -> tuple[Play, None]:
            act_key, step_key = jax.random.split(key)
            action, memory = act(now.timestep, now.memory, act_key)
            stepped, obs = vector.play(now.timestep, action, step_key), now.timestep.obs
            episodes, info = _counted(env, vector, (now.episodes, now.info), obs, stepped)
            alike, turn = now.alike, now.turn
            if alike is not None:
                seen = obs, action, stepped.reward, episodes.playing
                alike &= ~now.episodes.playing.any() | _as_the_first(seen)
            if turn:
                turn = turn._replace(episode=jnp.where(stepped.lost.any(), -1, turn.episode))
            if (overflows := now.overflows) is not None:
                overflows += (stepped.overflowed & now.episodes.playing).sum()
            rest = episodes, info, alike, turn, overflows
            return Play(stepped.timestep, memory, now.time + 1, *rest), None

        def stretch(now: Play) -> Play:
            if cpu.use_cpu_path():
                return step(now, key_at(now.time))[0]
            return scan(step, now, jax.vmap(key_at)(now.time + jnp.arange(_BLOCK)))[0]

        def goes_on(now: Play) -> jax.Array:
            is_together = now.turn.episode == count if now.turn else True
            return now.episodes.playing.any() & (now.time < until) & is_together

        def has_turn(carry: Any) -> jax.Array:
            return (carry[0].episode < count) & (carry[1] < until)

        def step_in_turn(carry: Any) -> Any:
            (timestep, memory, index), time, every = carry
            action, memory = act(timestep, memory, key_at(time))
            wrapper, step_key = vector.wrapper, jax.random.fold_in(key_at(time), 1)
            given = (
                *map(wrapper.inner, (together.timestep, timestep)),
                wrapper.applied(timestep, action),
            )
            stepped, following = vector.step_in_turn(*given, index, ~has_turn(carry))
            stepped = wrapper.after(timestep, action, stepped, step_key)
            place = jnp.where(index < 0, count, index)[None]  # past the end, nothing is written
            own = jax.tree.map(lambda x: x[place], every)
            own = _counted(env, vector, own, timestep.obs, stepped)
            every = jax.tree.map(lambda x, new: x.at[place].set(new, mode="drop"), every, own)
            has_ended = stepped.terminated | stepped.truncated
            memory = where(has_ended, first_memory(algorithm, cfg, 1), memory)
            following = wrapper.following(stepped.timestep, following, has_ended, step_key)
            return Turn(following, memory, index + has_ended[0]), time + 1, every

        count = len(first.episodes.returns)
        limit, per_stretch = vector.task.max_episode_steps, 1 if cpu.use_cpu_path() else _BLOCK
        most = math.ceil(limit / per_stretch) if limit <= LONG_EPISODE else None
        together = while_loop(goes_on, stretch, first, most)
        if together.turn is None:
            return together
        is_void, so_far = together.turn.episode < 0, (together.episodes, together.info)
        so_far = jax.tree.map(partial(jnp.where, is_void), _unplayed(env, vector, count), so_far)
        carry = together.turn, together.time, so_far
        turn, time, (episodes, info) = jax.lax.while_loop(has_turn, step_in_turn, carry)
        alike = None if together.alike is None else together.alike & ~is_void
        return Play(*together[:2], time, episodes, info, alike, turn)

    tasks = enumerate(zip(_all_tasks(env), (*plays.trained, *plays.held_out), strict=True))
    return _split(env, [play(task, jax.random.fold_in(key, i), x) for i, (task, x) in tasks])


def with_random_data(cfg: Any, env: Env, key: jax.Array, steps: int = 1) -> Any:
    """The `cfg` of an algorithm that needs a data set, with one of random play."""
    if cfg.buffer.type != "Dataset":
        return cfg

    def step(envs: Any, keys: jax.Array) -> Any:
        action = jax.random.uniform(keys[0], (env.num_envs, env.num_actions), minval=-1)
        if env.discrete:
            scores = action if envs.mask is None else jnp.where(envs.mask, action, -2)
            action = best_choices(spaces_of(env), scores)
        return env.step(envs, action, keys[1])

    first_key, key = jax.random.split(key)
    _, data = jax.lax.scan(step, env.reset(first_key), jax.random.split(key, (steps, 2)))
    return cfg.replace(dataset=jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), data))
