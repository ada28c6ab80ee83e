"""Many copies of one task, stepped together."""

from typing import Any

import jax
import jax.numpy as jnp

from scanrl._core.spaces import plain
from scanrl._core.task import Outcome, Snapshot, Task
from scanrl._core.trees import where
from scanrl._cpu import batch_last, switch


class Copies:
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

    def _steady(self, moment: Snapshot) -> Snapshot:
        def cast(like: Any, x: Any) -> jax.Array:
            is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
            return x if is_key else jnp.asarray(x, like.dtype).reshape(like.shape)

        spaces = self.task.spaces
        obs = jax.tree.map(cast, spaces.observation, plain(moment.obs))
        mask = None if moment.mask is None else moment.mask.astype(bool)
        return Snapshot(jax.tree.map(cast, self._like, moment.state), spaces.encode(obs), mask)

    def reset(self, key: jax.Array, count: int) -> Snapshot:
        return jax.vmap(lambda key: self._steady(self._reset(key)))(jax.random.split(key, count))

    def step(
        self, now: Snapshot, action: jax.Array, key: jax.Array
    ) -> tuple[Snapshot, jax.Array, jax.Array, jax.Array, jax.Array]:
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
        vmap = batch_last.vmap if self.task.short_vectors and switch.is_on() else jax.vmap
        moment, reward, terminated, truncated = vmap(one)(
            now.state, action, jax.random.split(key, count)
        )
        # A step that is not finite is cut out: the episode is truncated where it stood.
        broken = ~jnp.isfinite(reward)
        for x in jax.tree.leaves(moment.obs):
            if jnp.issubdtype(x.dtype, jnp.floating):
                broken |= ~jnp.isfinite(x).reshape(count, -1).all(axis=1)
        obs, mask = where(broken, (now.obs, now.mask), (moment.obs, moment.mask))
        reward = jnp.where(broken, 0.0, reward)
        moment = Snapshot(moment.state, obs, mask)
        return moment, reward, terminated & ~broken, truncated | broken, broken
