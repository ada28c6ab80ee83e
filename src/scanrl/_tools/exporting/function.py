"""The function that an exported file computes, whatever its format."""

from typing import Any

import jax
import jax.numpy as jnp

from scanrl._config.guesses import needs_of
from scanrl._core.evaluation import first_memory
from scanrl._core.settings import RunConfig
from scanrl._store.policy import SavedRun
from scanrl._store.policy_inputs import only


class Greedy:
    """From an agent and a batch of `inputs` to the action and the next memory, which may be None.

    Its memory is the difference from the algorithm's first one, so that it starts as zeros.
    """

    def __init__(self, saved: SavedRun, cfg: RunConfig) -> None:
        self._saved, self._cfg, self.spaces = saved, cfg, saved.spaces
        self._first = first_memory(saved.algorithm, cfg, 1)
        self.observation = only(saved.spaces.observation, needs_of(saved.algorithm, cfg).actor_obs)
        (batch,) = jax.export.symbolic_shape("batch")

        def batched(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((batch, *shape), dtype)

        # The shapes of its arguments, by name and in order.
        self.inputs = {"obs": jax.tree.map(lambda x: batched(x.shape, x.dtype), self.observation)}
        if saved.spaces.masked:
            self.inputs["mask"] = batched((saved.spaces.num_actions,), bool)
        if self._first is not None:
            memory = jax.tree.map(lambda x: batched(x.shape[1:], x.dtype), self._first)
            self.inputs["memory"] = _arrays(memory)

    def __call__(self, agent: Any, *arguments: Any) -> tuple[Any, Any]:
        given, first = dict(zip(self.inputs, arguments, strict=True)), self._first
        memory = jax.tree.unflatten(jax.tree.structure(first), jax.tree.leaves(given.get("memory")))
        memory = _shifted(jnp.add, memory, first)
        action, memory = self._saved.act(self._cfg, agent, given["obs"], given.get("mask"), memory)
        return action, None if first is None else _arrays(_shifted(jnp.subtract, memory, first))


def _shifted(shift: Any, memory: Any, by: Any) -> Any:
    return jax.tree.map(lambda x, y: x ^ y if y.dtype == bool else shift(x, y), memory, by)


def _arrays(memory: Any) -> Any:
    """One array or a tuple of them: an algorithm's own classes are unknown to the file's reader."""
    leaves = jax.tree.leaves(memory)
    return leaves[0] if len(leaves) == 1 else tuple(leaves)
