"""A team's policy, for one role at a time and in that role's own spaces."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import jax

from scanrl._core.env.env import Env, spaces_of
from scanrl._core.env.padding import own_action, padded_mask, padded_obs
from scanrl._core.env.roles import Roles
from scanrl._core.env.spaces import Spaces
from scanrl._core.errors import InputError, suggest


def for_one_role(env: Env, role: str) -> tuple[Env, Spaces]:
    """The team as an algorithm sees it when every row is of one role, and that role's spaces."""
    names, team = env.roles.names, spaces_of(env)
    if role not in names:
        fix = suggest(str(role), names) if names else "It has one agent."
        raise InputError(f"this run's task has no role {role!r}. {fix}")
    alone = copy.copy(env)
    alone.roles = replace(env.roles, of_agents=(role,))
    own = team.role_spaces[names.index(role)] if team.role_spaces else team
    return alone, replace(own, history=team.history, num_agents=0, roles=(), distinct_roles=())


def in_own_spaces(algorithm: Any, padded: Spaces, own: Spaces) -> Any:
    """The `act`, `value` and `initial_memory` of an algorithm that trained on `padded`."""
    if own.role_spaces == padded.role_spaces:
        return algorithm

    def seen(obs: Any, mask: Any) -> tuple[Any, Any]:
        rows = jax.tree.leaves(obs)[0].shape[0]
        obs = padded_obs(padded, obs, batch_axes=2 if own.history else 1)
        return obs, padded_mask(padded, own, mask, rows)

    def act(cfg: Any, env: Env, agent: Any, obs: Any, mask: Any, memory: Any, key: Any) -> Any:
        action, memory = algorithm.act(cfg, env, agent, *seen(obs, mask), memory, key)
        return own_action(padded, own, action), memory

    def value(cfg: Any, env: Env, agent: Any, obs: Any, mask: Any, memory: Any) -> Any:
        return algorithm.value(cfg, env, agent, *seen(obs, mask), memory)

    first = getattr(algorithm, "initial_memory", None)
    return SimpleNamespace(act=act, value=value, **({"initial_memory": first} if first else {}))


def agent_names(roles: Roles) -> dict[str, str]:
    """Each agent's role, by a name such as `hunter_0`."""
    names: dict[str, str] = {}
    for role in roles.names:
        count = len(roles.agents(role))
        is_named = count == 1 and _without_number(role) != role
        names |= {role if is_named else f"{role}_{number}": role for number in range(count)}
    return names


def _without_number(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def roles_in(obs: Any, env: Env, spaces: Spaces) -> dict[Any, str]:
    """If `obs` is a dict by role or by agent, the role of each key. Other keys are left out."""
    if not (spaces.num_agents and isinstance(obs, Mapping)):
        return {}
    parts = spaces.observation if isinstance(spaces.observation, dict) else ()
    names = env.roles.names
    found = {key: key if key in names else _without_number(str(key)) for key in obs}
    found = {key: role for key, role in found.items() if role in names}
    return {} if all(key in parts for key in found) else found


def by_role(
    call: Callable[..., Any], roles: Mapping[Any, str], obs: Any, mask: Any, memory: Any, key: Any
) -> dict[Any, Any]:
    """`call(role, obs, mask, memory, key)` for each of `roles_in(obs)`."""
    for name, given in (("mask", mask), ("memory", memory)):
        if given is not None and not (isinstance(given, Mapping) and given.keys() & roles.keys()):
            raise InputError(f"obs is a dict by role, so give {name} as one with the same keys.")
    masks, memories = mask or {}, memory or {}
    keys = [None] * len(roles) if key is None else jax.random.split(key, len(roles))
    return {
        name: call(role, obs[name], masks.get(name), memories.get(name), own_key)
        for (name, role), own_key in zip(roles.items(), keys, strict=True)
    }


def require_one_space(env: Env, spaces: Spaces) -> None:
    if spaces.role_spaces:
        raise InputError(
            f"the roles of this team ({', '.join(env.roles.names)}) have spaces of their own. Give "
            "obs as a dict by role, or use policy.for_role(ROLE)."
        )
