"""The one environment interface that algorithms see: batched, time-limited and self-resetting."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanrl._core.contract import Mean, Metrics, Total, device_count
from scanrl._core.copies import Copies, Hosted
from scanrl._core.info import Log
from scanrl._core.spaces import Spaces
from scanrl._core.task import Snapshot
from scanrl._core.trees import where
from scanrl._cpu import switch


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


class _Running(NamedTuple):
    """The environments of one task. Checkpoints store these fields by name."""

    state: Any
    spare: Snapshot | None  # a start drawn in advance, which only a CPU uses
    spare_used: jax.Array  # [N]
    length: jax.Array  # [N], of the episode in progress
    episode_return: jax.Array  # [N]
    tally: jax.Array  # [N, 4]: episodes ended, their returns, their lengths, how many went NaN
    strays: jax.Array | None  # [N], indices out of range; None if no observation is an index
    info: Log | None = None


class Env:
    """A batch of environments of one task or several. Build one with `scanrl.build`.

    Continuous actions are in [-1, 1]; they are scaled and clipped to the task's bounds here.

    Attributes:
        discrete: Whether an action is an integer choice.
        num_actions: The number of choices, or the size of a continuous action.
        choices: Where an action is several choices at once, [N, K], the count of each; else ().
        info_names: The names that `info` gives: in a mix, those that every task has.
    """

    def __init__(self, tasks: Sequence[Copies], held_out: Sequence[Copies] = ()) -> None:
        self._tasks, self._held_out = tuple(tasks), tuple(held_out)
        spaces = spaces_of(self)
        self.discrete, self.num_actions = spaces.discrete, spaces.num_actions
        self.choices = spaces.choices
        self.info_names = tuple(x for x in tasks[0].info if all(x in each.info for each in tasks))

    @property
    def num_envs(self) -> int:
        """The environments on this device: a member's whole number, outside a mesh."""
        return sum(copies.num_envs for copies in self._tasks) // device_count()

    def reset(self, key: jax.Array) -> EnvState:
        """Start an episode in every environment."""
        parts = []
        for index, copies in enumerate(self._tasks):
            count = copies.num_envs // device_count()
            if isinstance(copies, Hosted):
                first, spare = copies.open(jax.random.fold_in(key, index), count), None
            else:
                both = copies.reset(jax.random.fold_in(key, index), 2 * count)
                first, spare = _rows(both, 0, count), _rows(both, count, 2 * count)
            stray = has_stray_index(copies, first.obs)
            running = _Running(
                state=first.state,
                spare=spare,
                spare_used=jnp.zeros(count, bool),
                length=jnp.zeros(count, jnp.int32),
                episode_return=jnp.zeros(count, jnp.float32),
                tally=jnp.zeros((count, 4), jnp.float32),
                strays=None if stray is None else jnp.zeros(count, jnp.float32),
                info=Log.empty(copies.info, count) if copies.info else None,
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
        for index, (copies, running) in enumerate(zip(self._tasks, state.hidden, strict=True)):
            stop = start + len(running.length)
            obs, mask, chosen = _rows((state.obs, state.mask, action), start, stop)
            parts.append(_advance(copies, running, obs, mask, chosen, key, index))
            start = stop
        seen, hidden, transitions = zip(*parts, strict=True)
        obs, mask = _join(seen)
        return EnvState(obs, mask, hidden), _join(transitions)

    def info(self, state: EnvState) -> dict[str, jax.Array]:
        """The values [N] that the config's `env.info` names, from the step that led to `state`.

        That step may have ended an episode. They are 0 after `reset`, and where not finite.
        """
        return {
            name: jnp.concatenate([running.info.latest[name] for running in state.hidden])
            for name in self.info_names
        }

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
            for copies, tally in zip(self._tasks, tallies, strict=True):
                metrics[f"episode_return/{copies.name}"] = Mean(tally[1], tally[0])
        metrics |= _info_metrics(self._tasks, state.hidden)
        hidden = tuple(
            x._replace(
                tally=jnp.zeros_like(x.tally),
                strays=jax.tree.map(jnp.zeros_like, x.strays),
                info=x.info and x.info.taken(),
            )
            for x in state.hidden
        )
        return state._replace(hidden=hidden), metrics


def _info_metrics(tasks: Sequence[Copies], hidden: Sequence[_Running]) -> Metrics:
    metrics: Metrics = {}

    def add(name: str, part: Mean | Total) -> None:
        metrics[name] = jax.tree.map(jnp.add, metrics[name], part) if name in metrics else part

    for copies, log in zip(tasks, (running.info for running in hidden), strict=True):
        if log is None:
            continue
        for name in copies.info:
            mean = Mean(log.total[name].sum(), log.episodes[name].sum())
            add(f"episode_info/{name}", mean)
            if len(tasks) > 1:
                add(f"episode_info/{name}/{copies.name}", mean)
        add("nan_info", Total(log.books.skipped.sum()))
    return metrics


def copies_of(env: Env) -> tuple[Copies, ...]:
    """The environments of each task in the mix."""
    return env._tasks


def held_out_of(env: Env) -> tuple[Copies, ...]:
    """The tasks that are only evaluated on."""
    return env._held_out


def is_hosted(env: Env) -> bool:
    """Whether Python steps any of them, which must then be asked for no step that is not used."""
    return any(isinstance(copies, Hosted) for copies in (*env._tasks, *env._held_out))


def spaces_of(env: Env) -> Spaces:
    return env._tasks[0].task.spaces


def has_stray_index(copies: Copies, obs: Any) -> jax.Array | None:
    """Whether each observation [N] has an index out of range. None if it has no index."""
    leaves = zip(*map(jax.tree.leaves, (copies.task.spaces.observation, obs)), strict=True)
    unset = [
        ~x.any(axis=-1).reshape(len(x), -1).all(axis=1) for leaf, x in leaves if leaf.categories
    ]
    return functools.reduce(jnp.logical_or, unset) if unset else None


def _advance(
    copies: Copies,
    running: _Running,
    obs: Any,
    mask: Any,
    action: jax.Array,
    key: jax.Array,
    index: int,
) -> tuple[Any, _Running, Transition]:
    """One step of one task's environments: the time limit, the books and the restarts."""
    now, step_key = Snapshot(running.state, obs, mask), jax.random.fold_in(key, 2 * index)
    if isinstance(copies, Hosted):
        stepped, following = copies.advance(now, action, step_key)
    else:
        stepped = copies.step(now, action, step_key)
    moment, reward, terminated, truncated, broken, info, lost = stepped
    length, episode_return = running.length + 1, running.episode_return + reward
    truncated = (truncated | (length >= copies.task.max_episode_steps)) & ~terminated
    done = terminated | truncated

    reset_key = jax.random.fold_in(key, 2 * index + 1)
    if isinstance(copies, Hosted):
        pass  # they have restarted themselves
    elif switch.is_on():
        spare, used = _unused_spares(copies, running, done, reset_key)
        following = where(done, spare, moment)
        running = running._replace(spare=spare, spare_used=used | done)
    else:  # a branch would make an accelerator wait for the host at every step
        following = where(done, copies.reset(reset_key, len(done)), moment)

    ended = jnp.stack([jnp.ones_like(reward), episode_return, length, broken], axis=1)
    counts = done if lost is None else done & ~lost
    if running.info:
        is_real = ~broken if lost is None else ~(broken | lost)
        running = running._replace(info=running.info.add(copies.info, info, is_real, done, counts))
    running = running._replace(
        state=following.state,
        length=jnp.where(done, 0, length),
        episode_return=jnp.where(done, 0.0, episode_return),
        tally=running.tally + jnp.where(counts[:, None], ended, 0.0),
        strays=jax.tree.map(jnp.add, running.strays, has_stray_index(copies, obs)),
    )
    transition = Transition(
        obs, mask, action, reward, terminated, truncated, moment.obs, moment.mask
    )
    return (following.obs, following.mask), running, transition


def _unused_spares(
    copies: Copies, running: _Running, done: jax.Array, key: jax.Array
) -> tuple[Snapshot, jax.Array]:
    """Resets are dear on a CPU, so each environment holds a spare start.

    All are drawn again only when an environment needs one that it has used: none serves twice.
    """

    def redraw(held: tuple[Snapshot, jax.Array]) -> tuple[Snapshot, jax.Array]:
        # The key depends on the carry only so that XLA cannot lift the reset out of the loop.
        fresh = copies.reset(jax.random.fold_in(key, held[1].sum()), len(done))
        return fresh, jnp.zeros_like(held[1])

    held: Any = running.spare, running.spare_used  # unlike a cond, a while stays one under vmap
    return jax.lax.while_loop(lambda held: (done & held[1]).any(), redraw, held)


def _rows(tree: Any, start: int, stop: int) -> Any:
    return jax.tree.map(lambda x: x[start:stop], tree)


def _join(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *xs: jnp.concatenate(xs), *trees)
