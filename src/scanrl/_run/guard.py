"""Keeping a run safe from environments that Python steps, which can raise, die or hang."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from scanrl._core.env import Env, copies_of, held_out_of
from scanrl._core.hosting.copies import HostCopies
from scanrl._core.hosting.stable import TIMEOUT_S
from scanrl._run import hosts

_COPIED = 2**26  # bytes; a larger state is too slow to copy each time, and has its last checkpoint


class Guard:
    """After a failure a program runs on with empty steps, so whatever it returns is void."""

    def __init__(self, env: Env) -> None:
        every = (*copies_of(env), *held_out_of(env))
        self._hosted = [copies for copies in every if isinstance(copies, HostCopies)]

    @contextlib.contextmanager
    def watching(self, members: int, devices: int, timeout_s: float) -> Iterator["Guard"]:
        """`devices` share each member's environments. On leaving, every worker has ended."""
        with contextlib.ExitStack() as undo:
            for copies in self._hosted:
                undo.enter_context(copies.stable.watched(members, devices, timeout_s))
            yield self

    def spare(self, carry: Any) -> Any:
        """A copy to go back to, as a program consumes its own; or None."""
        leaves, structure = jax.tree.flatten(carry)
        if not self._hosted or sum(x.nbytes for x in leaves) > _COPIED:
            return None
        places: dict[Any, dict[int, Any]] = {}  # a program for each, as the halves' can differ
        for index, x in enumerate(leaves):
            places.setdefault(x.sharding.mesh, {})[index] = x
        copies = {index: x for part in places.values() for index, x in _copy(part).items()}
        return jax.tree.unflatten(structure, [copies[index] for index in range(len(leaves))])

    def check(self, results: Any = None) -> None:
        """Wait for a program, and raise `ScanrlError` if an environment failed in it."""
        if self._hosted:
            jax.block_until_ready(results)
            hosts.together(self._raise)

    def _raise(self) -> None:
        for copies in self._hosted:
            if copies.stable.failure:
                raise copies.stable.failure


@jax.jit
def _copy(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)


@contextlib.contextmanager
def unattended(env: Env) -> Iterator[None]:
    """For a tool that plays one policy. What it finds within is void if this raises on leaving."""
    with Guard(env).watching(1, 1, TIMEOUT_S) as guard:
        try:
            yield
        finally:
            guard.check()
