"""Whether an algorithm's `train` does anything but join its halves, as async would leave it out."""

from functools import partial
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp

from scanrl._algorithm.contract import State, train_one_epoch
from scanrl._env.env import Env
from scanrl._options.settings import RunConfig


def left_out(
    algorithm: Any, cfg: RunConfig, env: Env, state: State, key: jax.Array, results: dict[str, Any]
) -> str | None:
    """What else it does. Call this under a trace; `results` has each half's shapes, by its name.

    One epoch is traced with stand-ins for the halves, which note the very arrays that they get.
    """
    calls: list[tuple[str, Any, Any]] = []

    def stand_in(name: str, cfg: RunConfig, env: Env, *given: Any, **named: Any) -> Any:
        made = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), results[name])
        taken = (*given, *(named[x] for x in ("state", "rollout") if x in named))
        calls.append((name, (cfg, env, *taken[: 1 if name == "collect" else 2]), made))
        return made

    names = _with_globals(algorithm, {name: partial(stand_in, name) for name in results})
    after, metrics = train_one_epoch(partial(names["train"], cfg, env, state, key), jnp.int32(0))
    if not calls:  # it reaches them by other names
        return None
    is_direct = any(_same(state, calls[0][1][2]))  # and not from inside a loop of its own
    order = [name for name, _, _ in calls]
    if order != ["collect", "learn"] * (1 if is_direct else len(order) // 2):
        return f"calls {', then '.join(order)}"
    (_, first, collected), (_, second, learned) = calls[-2:]
    if not all(_same((*first[:2], *collected[:2]), second)):
        return "changes something between collect and learn"
    if is_direct and not all(_same((cfg, env, state), first)):
        return "changes something before collect"
    if is_direct and not all(_same(learned[0], after)):
        return "changes the state after learn"
    added = [name for name in metrics if name not in collected[2] | learned[1]]
    return f"adds the metric '{added[0]}'" if added else None


def _same(a: Any, b: Any) -> list[bool]:
    ours, theirs = jax.tree.leaves(a), jax.tree.leaves(b)
    return (
        [x is y for x, y in zip(ours, theirs, strict=True)] if len(ours) == len(theirs) else [False]
    )


def _with_globals(module: Any, changes: dict[str, Any]) -> dict[str, Any]:
    """A copy of a module's names, whose functions see that copy. Other threads use the module."""
    names = dict(vars(module))
    for name, x in vars(module).items():
        if isinstance(x, FunctionType) and x.__globals__ is vars(module):
            names[name] = FunctionType(x.__code__, names, name, x.__defaults__, x.__closure__)
            names[name].__kwdefaults__ = x.__kwdefaults__
    names.update(changes)
    return names
