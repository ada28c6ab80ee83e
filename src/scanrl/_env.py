"""The one environment interface that algorithms see: batched, time-limited and self-resetting."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanrl import _batch_last
from scanrl._contract import Mean, Metrics, Total, device_count
from scanrl._spaces import plain
from scanrl._task import Moment, Outcome, Task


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


class _Lanes(NamedTuple):
    """The environments of one task. Checkpoints store these fields by name."""

    state: Any
    spare: Moment  # a start that is drawn in advance, for each environment
    spare_used: jax.Array  # [N]
    length: jax.Array  # [N], of the episode in progress
    episode_return: jax.Array  # [N]
    tally: jax.Array  # [N, 4]: episodes ended, their returns, their lengths, how many went NaN


def where(flag: jax.Array, yes: Any, no: Any) -> Any:
    """Choose between two batched pytrees, row by row."""
    return jax.tree.map(
        lambda a, b: jnp.where(flag.reshape(flag.shape + (1,) * (a.ndim - flag.ndim)), a, b),
        yes,
        no,
    )


class Batch:
    """Any number of copies of one task, with steady dtypes and the algorithm's units."""

    def __init__(self, name: str, task: Task, num_envs: int) -> None:
        self.name, self.task, self.num_envs = name, task, num_envs
        spaces, key = task.spaces, jax.eval_shape(jax.random.key, 0)
        self._reset, self._step = jax.jit(task.reset), jax.jit(task.step)
        action = (
            jax.ShapeDtypeStruct((), jnp.int32)
            if spaces.discrete
            else jax.ShapeDtypeStruct(spaces.action_shape, jnp.float32)
        )
        # A reset often writes 0 where a step writes 0.5, and a loop needs one dtype for both.
        first = self._reset.eval_shape(key).state
        strong = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), first)
        second = self._step.eval_shape(strong, action, key).moment.state
        self._like = jax.tree.map(
            lambda a, b: jax.ShapeDtypeStruct(
                a.shape, a.dtype if a.dtype == b.dtype else jnp.result_type(a, b)
            ),
            first,
            second,
        )

    def _steady(self, moment: Moment) -> Moment:
        def cast(like: Any, x: Any) -> jax.Array:
            is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
            return x if is_key else jnp.asarray(x, like.dtype).reshape(like.shape)

        spaces = self.task.spaces
        obs = jax.tree.map(cast, spaces.observation, plain(moment.obs))
        mask = None if moment.mask is None else moment.mask.astype(bool)
        return Moment(jax.tree.map(cast, self._like, moment.state), spaces.encode(obs), mask)

    def reset(self, key: jax.Array, count: int) -> Moment:
        return jax.vmap(lambda key: self._steady(self._reset(key)))(jax.random.split(key, count))

    def step(
        self, now: Moment, action: jax.Array, key: jax.Array
    ) -> tuple[Moment, jax.Array, jax.Array, jax.Array, jax.Array]:
        """Returns the next moment, reward, terminated, truncated, and whether it went NaN."""

        def one(state: Any, action: jax.Array, key: jax.Array) -> Outcome:
            moment, reward, terminated, truncated = self._step(state, action, key)
            return Outcome(
                self._steady(moment),
                jnp.asarray(reward, jnp.float32).reshape(()),
                jnp.asarray(terminated, bool).reshape(()),
                jnp.asarray(truncated, bool).reshape(()),
            )

        count = len(action)
        action = self.task.spaces.scale(action)
        batch_last = self.task.short_vectors and jax.default_backend() == "cpu"
        moment, reward, terminated, truncated = (_batch_last.vmap if batch_last else jax.vmap)(one)(
            now.state, action, jax.random.split(key, count)
        )
        # A step that is not finite is cut out: the episode is truncated where it stood.
        broken = ~jnp.isfinite(reward)
        for x in jax.tree.leaves(moment.obs):
            if jnp.issubdtype(x.dtype, jnp.floating):
                broken |= ~jnp.isfinite(x).reshape(count, -1).all(axis=1)
        obs, mask = where(broken, (now.obs, now.mask), (moment.obs, moment.mask))
        reward = jnp.where(broken, 0.0, reward)
        moment = Moment(moment.state, obs, mask)
        return moment, reward, terminated & ~broken, truncated | broken, broken


class Env:
    """A batch of environments of one task or several. Build one with `scanrl.build`.

    Continuous actions are in [-1, 1]; they are scaled and clipped to the task's bounds here.

    Attributes:
        discrete: Whether an action is an integer choice.
        num_actions: The number of choices, or the size of a continuous action.
    """

    def __init__(self, batches: Sequence[Batch]) -> None:
        self._batches = tuple(batches)
        self._spaces = batches[0].task.spaces
        self.discrete = self._spaces.discrete
        self.num_actions = self._spaces.num_actions

    @property
    def num_envs(self) -> int:
        """The environments on this device: a member's whole number, outside a mesh."""
        return sum(batch.num_envs for batch in self._batches) // device_count()

    def reset(self, key: jax.Array) -> EnvState:
        """Start an episode in every environment."""
        parts = []
        for index, batch in enumerate(self._batches):
            count = batch.num_envs // device_count()
            both = batch.reset(jax.random.fold_in(key, index), 2 * count)
            first, spare = _rows(both, 0, count), _rows(both, count, 2 * count)
            lanes = _Lanes(
                state=first.state,
                spare=spare,
                spare_used=jnp.zeros(count, bool),
                length=jnp.zeros(count, jnp.int32),
                episode_return=jnp.zeros(count, jnp.float32),
                tally=jnp.zeros((count, 4), jnp.float32),
            )
            parts.append(((first.obs, first.mask), lanes))
        seen, hidden = zip(*parts, strict=True)
        obs, mask = _join(seen)
        return EnvState(obs, mask, hidden)

    def step(
        self, state: EnvState, action: jax.Array, key: jax.Array
    ) -> tuple[EnvState, Transition]:
        """Take one action in each environment. An episode that ends restarts afresh."""
        parts, start = [], 0
        for index, (batch, lanes) in enumerate(zip(self._batches, state.hidden, strict=True)):
            stop = start + len(lanes.length)
            obs, mask, chosen = _rows((state.obs, state.mask, action), start, stop)
            parts.append(_advance(batch, lanes, obs, mask, chosen, key, index))
            start = stop
        seen, hidden, transitions = zip(*parts, strict=True)
        obs, mask = _join(seen)
        return EnvState(obs, mask, hidden), _join(transitions)

    def episode_metrics(self, state: EnvState) -> tuple[EnvState, Metrics]:
        """Take out the returns and lengths of the episodes that ended since the last call."""
        tallies = [lanes.tally.sum(axis=0) for lanes in state.hidden]
        episodes, returns, lengths, broken = functools.reduce(jnp.add, tallies)
        metrics = {
            "episode_return": Mean(returns, episodes),
            "episode_length": Mean(lengths, episodes),
            "nan_episodes": Total(broken),
        }
        if len(tallies) > 1:
            for batch, tally in zip(self._batches, tallies, strict=True):
                metrics[f"episode_return/{batch.name}"] = Mean(tally[1], tally[0])
        hidden = tuple(lanes._replace(tally=jnp.zeros_like(lanes.tally)) for lanes in state.hidden)
        return state._replace(hidden=hidden), metrics


def _advance(
    batch: Batch, lanes: _Lanes, obs: Any, mask: Any, action: jax.Array, key: jax.Array, index: int
) -> tuple[Any, _Lanes, Transition]:
    """One step of one task's environments: the time limit, the books and the restarts."""
    moment, reward, terminated, truncated, broken = batch.step(
        Moment(lanes.state, obs, mask), action, jax.random.fold_in(key, 2 * index)
    )
    length, episode_return = lanes.length + 1, lanes.episode_return + reward
    truncated = (truncated | (length >= batch.task.max_episode_steps)) & ~terminated
    done = terminated | truncated

    # Resets are dear, so each environment holds a spare start. All spares are drawn again only
    # when an environment needs one that it has already used: no start ever serves twice.
    def redraw(carry: tuple[Moment, jax.Array]) -> tuple[Moment, jax.Array]:
        # The key depends on the carry only so that XLA cannot lift the reset out of the loop.
        reset_key = jax.random.fold_in(jax.random.fold_in(key, 2 * index + 1), carry[1].sum())
        return batch.reset(reset_key, len(done)), jnp.zeros_like(carry[1])

    def exhausted(carry: tuple[Moment, jax.Array]) -> jax.Array:
        return (done & carry[1]).any()

    held = (lanes.spare, lanes.spare_used)
    if jax.default_backend() == "cpu":  # unlike a cond, a while stays a branch under vmap
        spare, used = jax.lax.while_loop(exhausted, redraw, held)
    else:  # a branch would make an accelerator wait for the host at every step
        spare, used = where(exhausted(held), redraw(held), held)

    ended = jnp.stack([jnp.ones_like(reward), episode_return, length, broken], axis=1)
    following = where(done, spare, moment)
    lanes = _Lanes(
        state=following.state,
        spare=spare,
        spare_used=used | done,
        length=jnp.where(done, 0, length),
        episode_return=jnp.where(done, 0.0, episode_return),
        tally=lanes.tally + jnp.where(done[:, None], ended, 0.0),
    )
    transition = Transition(
        obs, mask, action, reward, terminated, truncated, moment.obs, moment.mask
    )
    return (following.obs, following.mask), lanes, transition


def _rows(tree: Any, start: int, stop: int) -> Any:
    return jax.tree.map(lambda x: x[start:stop], tree)


def _join(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *xs: jnp.concatenate(xs), *trees)
