"""The one environment interface that algorithms see: batched, time-limited and self-resetting."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.algorithm.contract import Mean, Metrics, Total, device_count
from scanrl._core.env.adapter import TimeStep
from scanrl._core.env.advice import Advice
from scanrl._core.env.info import Log
from scanrl._core.env.restarts import Stock, empty_stock, restarted
from scanrl._core.env.roles import Roles
from scanrl._core.env.spaces import Spaces
from scanrl._core.env.team import TRUNCATED
from scanrl._core.env.vector import PythonVectorEnv, Stepped, VectorEnv, own_state
from scanrl._core.errors import InputError, ScanrlError
from scanrl._core.options.settings import MAX_INT32, EnvConfig
from scanrl._core.trees import where

OVERFLOWS = "overflows"  # the metric that counts the steps for which a simulator had no room


class EnvState(NamedTuple):
    obs: Any  # [N, ...], or a dict of such arrays
    mask: jax.Array | None  # [N, num_actions], true where legal; None if the task has no mask
    hidden: Any  # the harness's own


class Transition(NamedTuple):
    obs: Any  # [N, ...]
    mask: jax.Array | None  # [N, num_actions]
    action: jax.Array  # [N] or [N, num_actions], as the algorithm gave it
    reward: jax.Array  # [N]
    terminated: jax.Array  # [N]: the episode really ended, so nothing follows
    truncated: jax.Array  # [N]: it was cut short, so next_obs still has a value
    next_obs: Any  # the true next observation, also when the episode ended
    next_mask: jax.Array | None


class Move(NamedTuple):
    position: TimeStep  # that it leads to
    reward: jax.Array  # [N], for the player who moved
    terminated: jax.Array  # [N]
    passes: jax.Array  # [N]: whether the other player moves next


class _Running(NamedTuple):
    """The environments of one task. Checkpoints store these fields by name."""

    state: Any
    stock: Stock | None
    length: jax.Array  # [N], of the episode in progress
    episode_return: jax.Array  # [N]
    tally: jax.Array  # [N, 4]: episodes ended, their returns, their lengths, how many went NaN
    strays: jax.Array | None  # [N], indices out of range; None if no observation is an index
    info: Log | None = None
    clock: jax.Array | None = None  # with a schedule: the steps that each environment has taken
    overflows: jax.Array | None = None  # [N], if the simulator can run out of room
    role_return: jax.Array | None = None  # [N, roles], if there are several: as `episode_return`
    role_tally: jax.Array | None = None  # [N, roles]: the returns of the episodes that have ended
    advice: Advice | None = None  # with a teacher


class Env:
    """A batch of environments of one task or several. Build one with `scanrl.build`.

    Continuous actions are in [-1, 1]; they are scaled and clipped to the task's bounds here.

    Attributes:
        discrete: Whether an action is an integer choice.
        num_actions: The number of choices, or the size of a continuous action.
        choices: Where an action is several choices at once, [N, K], the count of each; else ().
        num_agents: For a team, the size of the axis after N in every array; else 0.
        roles: For a team, its `Roles`. Agents without any all have the role `agent`.
        history: With `env.history`, the size of the axis that it adds to an observation; else 0.
        info_names: The names that `info` gives: in a mix, those that every task has.
        max_episode_steps: The time limit, in calls of `step`: in a mix, the longest.
        action_repeat: The task's steps in one call of `step`: in a mix, the most.
        is_noisy: Whether `env.obs_noise` adds noise to an observation.
    """

    def __init__(self, tasks: Sequence[VectorEnv], held_out: Sequence[VectorEnv] = ()) -> None:
        self._tasks, self._held_out = tuple(tasks), tuple(held_out)
        spaces = spaces_of(self)
        self.discrete, self.num_actions = spaces.discrete, spaces.num_actions
        self.choices, self.num_agents = spaces.choices, spaces.num_agents
        self.history = spaces.history
        self.roles = _roles_of([vector.spaces for vector in (*tasks, *held_out)])
        self.info_names = tuple(x for x in tasks[0].info if all(x in each.info for each in tasks))
        self.max_episode_steps = max(vector.task.max_episode_steps for vector in tasks)
        self._read_settings([vector.config for vector in tasks if vector.config])

    def _read_settings(self, configs: Sequence[EnvConfig]) -> None:
        self.action_repeat = max((config.action_repeat for config in configs), default=1)
        self.is_noisy = any(jax.tree.leaves([config.obs_noise for config in configs]))

    @functools.cached_property
    def task(self) -> Any:
        """The user's `Task`, for its pure functions. None for any other kind of environment."""
        first, *others = (vector.shown_task() for vector in self._tasks)
        if others and any(x is not None for x in (first, *others)):
            raise InputError("env.task: a mix has several tasks, so none is given. Train on one.")
        return first

    @property
    def num_envs(self) -> int:
        """The environments on this device: a member's whole number, outside a mesh."""
        return sum(vector.num_envs for vector in self._tasks) // device_count()

    def reset(self, key: jax.Array) -> EnvState:
        """Start an episode in every environment."""
        parts = []
        for index, vector in enumerate(self._tasks):
            count, own_key = vector.num_envs // device_count(), jax.random.fold_in(key, index)
            clock = jnp.zeros((), jnp.int32) if vector.schedule else None
            if isinstance(vector, PythonVectorEnv):
                first, stock = vector.open(own_key, count), None
            else:
                keys = jax.random.split(own_key, count + 1)
                first = vector.reset_each(keys[:-1], *self._scheduled(vector, clock))
                stock = empty_stock(vector, first, keys[-1])
            advice = vector.teacher and vector.teacher.at_start(first, count)
            first = vector.wrapper.begun(first, own_key)
            stray = has_stray_index(vector, first.obs)
            running = _Running(
                state=first.state,
                stock=stock,
                length=jnp.zeros(count, jnp.int32),
                episode_return=jnp.zeros(count, jnp.float32),
                tally=jnp.zeros((count, 4), jnp.float32),
                strays=None if stray is None else jnp.zeros(count, jnp.float32),
                info=Log.empty(vector.info, count) if vector.info else None,
                clock=clock,
                overflows=jnp.zeros(count, jnp.float32) if vector.task.overflow else None,
                role_return=no_role_returns(self, count),
                role_tally=no_role_returns(self, count),
                advice=advice,
            )
            parts.append(((first.obs, first.mask), running))
        seen, hidden = zip(*parts, strict=True)
        obs, mask = _join(seen)
        return EnvState(obs, mask, hidden)

    def step(
        self, state: EnvState, action: jax.Array, key: jax.Array
    ) -> tuple[EnvState, Transition]:
        """Take one action in each environment. An episode that ends restarts afresh."""
        parts, start = [], 0
        for index, (vector, running) in enumerate(zip(self._tasks, state.hidden, strict=True)):
            stop = start + len(running.length)
            obs, mask, chosen = _rows((state.obs, state.mask, action), start, stop)
            parts.append(self._advance(vector, running, obs, mask, chosen, key, index))
            start = stop
        seen, hidden, transitions = zip(*parts, strict=True)
        obs, mask = _join(seen)
        return EnvState(obs, mask, hidden), _join(transitions)

    def info(self, state: EnvState) -> dict[str, jax.Array]:
        """The values [N] that the config's `env.info` names, from the step that led to `state`.

        That step may have ended an episode. They are 0 after `reset`, and where not finite.
        """
        return {
            name: jnp.concatenate([x.info.latest[name] for x in self._running(state)])
            for name in self.info_names
        }

    def teacher_action(self, state: EnvState) -> jax.Array:
        """The greedy actions of `policy.teacher` in `state`, in the form that `step` takes."""
        if not self._tasks[0].teacher:
            raise InputError(
                "env.teacher_action: there is no teacher. Give Config the option "
                "`teacher: str | scanrl.Teacher | None`, and call this only while training."
            )
        return jnp.concatenate([x.advice.action for x in self._running(state)])

    def active(self, state: EnvState) -> jax.Array:
        """For a team: whether each agent [N, agents] has yet to finish in its episode."""
        return jnp.concatenate([~own_state(x.state).finished for x in self._running(state)])

    def position(self, state: EnvState) -> TimeStep:
        """For self-play: where each game stands, to `simulate` from. It has `obs` and `mask`."""
        return TimeStep(self._running(state)[0].state, state.obs, state.mask)

    def simulate(self, position: TimeStep, action: jax.Array, key: jax.Array | None = None) -> Move:
        """Try a move in each game, which has no time limit here and does not restart.

        With a key, chance falls as it does in `step` with that key.
        """
        vector = self._tasks[0]
        step_key = jax.random.key(0) if key is None else jax.random.fold_in(key, 0)
        stepped = vector.step(position, action, step_key)
        before, after = (
            jax.vmap(vector.task.player)(x.state) for x in (position, stepped.timestep)
        )
        return Move(stepped.timestep, stepped.reward, stepped.terminated, before != after)

    def _running(self, state: EnvState) -> Sequence[Any]:
        return state.hidden

    def episode_metrics(self, state: EnvState) -> tuple[EnvState, Metrics]:
        """Take out the returns, lengths and info of the episodes that ended since the last call."""
        tallies = [running.tally.sum(axis=0) for running in state.hidden]
        episodes, returns, lengths, broken = functools.reduce(jnp.add, tallies)
        metrics = {
            "episode_return": Mean(returns, episodes),
            "episode_length": Mean(lengths, episodes),
            "nan_episodes": Total(broken),
        }
        if strays := [x.strays.sum() for x in state.hidden if x.strays is not None]:
            metrics["stray_indices"] = Total(functools.reduce(jnp.add, strays))
        if len(tallies) > 1:
            for vector, tally in zip(self._tasks, tallies, strict=True):
                metrics[f"episode_return/{vector.name}"] = Mean(tally[1], tally[0])
        for i, role in enumerate(logged_roles(self)):
            total = sum(running.role_tally[:, i].sum() for running in state.hidden)
            metrics[f"episode_return/{role}"] = Mean(total, episodes)
        if overflows := [x.overflows.sum() for x in state.hidden if x.overflows is not None]:
            metrics[OVERFLOWS] = Total(functools.reduce(jnp.add, overflows))
        metrics |= _info_metrics(self._tasks, state.hidden) | self._schedule_metrics(state.hidden)
        hidden = tuple(
            x._replace(
                tally=jnp.zeros_like(x.tally),
                strays=jax.tree.map(jnp.zeros_like, x.strays),
                role_tally=jax.tree.map(jnp.zeros_like, x.role_tally),
                info=x.info and x.info.taken(),
            )
            for x in state.hidden
        )
        return state._replace(hidden=hidden), metrics

    def _scheduled(self, vector: VectorEnv, clock: jax.Array | None) -> list[dict[str, jax.Array]]:
        """In a list, the values of a task's scheduled parameters; or nothing if it has none."""
        per_tick = float(sum(each.num_envs for each in self._tasks))
        return [] if clock is None else [vector.scheduled(clock * per_tick)]

    def _schedule_metrics(self, hidden: Sequence[_Running]) -> Metrics:
        metrics: dict[str, Any] = {}
        for vector, running in zip(self._tasks, hidden, strict=True):
            task = f"/{vector.name}" if len(hidden) > 1 else ""
            for values in self._scheduled(vector, running.clock):
                for name, x in values.items():
                    parts = {f"/{i}": x.ravel()[i] for i in range(x.size)} if x.ndim else {"": x}
                    metrics |= {f"schedule/{name}{i}{task}": part for i, part in parts.items()}
        return metrics

    def _advance(
        self,
        vector: VectorEnv,
        running: _Running,
        obs: Any,
        mask: Any,
        action: jax.Array,
        key: jax.Array,
        index: int,
    ) -> tuple[Any, _Running, Transition]:
        """One step of one task's environments: the time limit, the statistics and the restarts."""
        now, step_key = TimeStep(running.state, obs, mask), jax.random.fold_in(key, 2 * index)
        inner, applied = vector.wrapper.inner(now), vector.wrapper.applied(now, action)
        for values in self._scheduled(vector, running.clock):
            inner = inner._replace(state=vector.with_scheduled(inner.state, values))
            clock: Any = running.clock
            running = running._replace(clock=clock + (clock < MAX_INT32))
        if isinstance(vector, PythonVectorEnv):
            stepped, following = vector.advance(inner, applied, step_key)
        else:
            stepped = vector.step(inner, applied, step_key)
        ended, reward, terminated, truncated, broken, info, lost, overflowed = stepped
        length, episode_return = running.length + 1, running.episode_return + reward
        truncated = (truncated | (length >= vector.task.max_episode_steps)) & ~terminated
        done = terminated | truncated

        if not isinstance(vector, PythonVectorEnv):  # which have restarted themselves
            start_key = jax.random.fold_in(key, 2 * index + 1)
            due = self._scheduled(vector, running.clock)
            following, stock = restarted(vector, running.stock, ended, done, start_key, *due)
            running = running._replace(stock=stock)
            if vector.task.restarts:
                last = where(broken, inner.state, ended.state)
                following = where(done, vector.restart(last, following.state), following)
        if vector.teacher and running.advice:
            running = running._replace(advice=vector.teacher.after(running.advice, following, done))
        timestep = vector.wrapper.after(now, action, stepped, step_key).timestep
        following = vector.wrapper.following(timestep, following, done, step_key)

        totals = jnp.stack([jnp.ones_like(reward), episode_return, length, broken], axis=1)
        counts = done if lost is None else done & ~lost
        if running.info:
            is_real = ~broken if lost is None else ~(broken | lost)
            log = running.info.add(vector.info, info, is_real, done, counts)
            running = running._replace(info=log)
        running = running._replace(
            state=following.state,
            length=jnp.where(done, 0, length),
            episode_return=jnp.where(done, 0.0, episode_return),
            tally=running.tally + jnp.where(counts[:, None], totals, 0.0),
            strays=jax.tree.map(jnp.add, running.strays, has_stray_index(vector, obs)),
            overflows=jax.tree.map(jnp.add, running.overflows, overflowed),
        )
        if self.num_agents:
            before, after = own_state(inner.state), own_state(ended.state)
            reward = agents_rewards(stepped)
            terminated = where(broken, before.finished, after.finished & ~info[TRUNCATED])
            truncated = (truncated[:, None] | info[TRUNCATED]) & ~terminated
        if running.role_return is not None and running.role_tally is not None:
            so_far = running.role_return + self.roles.means(reward)
            running = running._replace(
                role_return=jnp.where(done[:, None], 0.0, so_far),
                role_tally=running.role_tally + jnp.where(counts[:, None], so_far, 0.0),
            )
        transition = Transition(
            obs, mask, action, reward, terminated, truncated, timestep.obs, timestep.mask
        )
        return (following.obs, following.mask), running, transition


def _roles_of(each: Sequence[Spaces]) -> Roles:
    """Tasks that name their agents differently have no roles in common."""
    first = each[0]
    is_shared = first.roles and all(spaces.roles == first.roles for spaces in each)
    of_agents = first.roles if is_shared else ("agent",) * first.num_agents
    sizes = () if first.discrete else tuple(own.num_actions for own in first.role_spaces)
    return Roles(tuple(dict.fromkeys(of_agents)), of_agents, bool(first.distinct_roles), sizes)


def logged_roles(env: Env) -> tuple[str, ...]:
    """The roles whose returns are logged. A lone role's return is the team's."""
    return env.roles.names if len(env.roles.names) > 1 else ()


def no_role_returns(env: Env, count: int) -> jax.Array | None:
    roles = logged_roles(env)
    return jnp.zeros((count, len(roles)), jnp.float32) if roles else None


def agents_rewards(stepped: Stepped) -> jax.Array:
    """For a team: each agent's reward, [N, agents]."""
    reward = own_state(stepped.timestep.state).reward
    return where(stepped.broken, jnp.zeros_like(reward), reward)


def _info_metrics(tasks: Sequence[VectorEnv], hidden: Sequence[_Running]) -> Metrics:
    metrics: Metrics = {}

    def add(name: str, part: Mean | Total) -> None:
        metrics[name] = jax.tree.map(jnp.add, metrics[name], part) if name in metrics else part

    for vector, log in zip(tasks, (running.info for running in hidden), strict=True):
        if log is None:
            continue
        for name in vector.info:
            mean = Mean(log.total[name].sum(), log.episodes[name].sum())
            add(f"episode_info/{name}", mean)
            if len(tasks) > 1:
                add(f"episode_info/{name}/{vector.name}", mean)
        add("nan_info", Total(log.books.skipped.sum()))
    return metrics


def vector_envs_of(env: Env) -> tuple[VectorEnv, ...]:
    """The environments of each task in the mix."""
    return env._tasks


def held_out_of(env: Env) -> tuple[VectorEnv, ...]:
    """The tasks that are only evaluated on."""
    return env._held_out


def is_python(env: Env) -> bool:
    """Whether Python steps any of them, which must then be asked for no step that is not used."""
    return any(isinstance(vector, PythonVectorEnv) for vector in (*env._tasks, *env._held_out))


def spaces_of(env: Env) -> Spaces:
    return env._tasks[0].spaces


def refuse_overflow(env: Env, counts: Any) -> None:
    """Stop if a simulator has run out of room. `counts` are those of `OVERFLOWS`."""
    for vector in (*env._tasks, *env._held_out):
        if vector.task.overflow and np.nansum(counts):
            raise ScanrlError(vector.task.overflow)


def with_clocks_of(old: Any, new: Any) -> Any:
    """A worker whose environments are `new`, but are as far along their schedules as the `old`."""

    def is_running(node: Any) -> bool:
        return isinstance(node, _Running)

    def keep(ours: Any, theirs: Any) -> Any:
        return ours._replace(clock=theirs.clock) if is_running(ours) else ours

    return jax.tree.map(keep, new, old, is_leaf=is_running)


def has_stray_index(vector: VectorEnv, obs: Any) -> jax.Array | None:
    """Whether each observation [N] has an index out of range. None if it has no index."""
    leaves = zip(*map(jax.tree.leaves, (vector.spaces.stacked, obs)), strict=True)
    unset = [
        x.reshape(len(x), -1).sum(axis=1) < math.prod(leaf.shape) * (vector.spaces.num_agents or 1)
        for leaf, x in leaves
        if leaf.categories
    ]
    return functools.reduce(jnp.logical_or, unset) if unset else None


def _rows(tree: Any, start: int, stop: int) -> Any:
    return jax.tree.map(lambda x: x[start:stop], tree)


def _join(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *xs: jnp.concatenate(xs), *trees)
