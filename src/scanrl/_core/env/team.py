"""A task with several agents, as one with a single agent who makes all their choices.

Parameters, restarts, time limits and statistics then need to know nothing of agents. `Env` and
`ObsActionWrapper` give an algorithm the axis of agents again.
"""

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanrl._core.env.adapter import Adapter, Outcome, TimeStep
from scanrl._core.env.padding import own_action, padded_mask, padded_obs, padded_spaces
from scanrl._core.env.roles import Roles
from scanrl._core.env.spaces import MASK_KEY, Leaf, Spaces, box_spaces, leaves_of, legal, plain
from scanrl._core.errors import InputError
from scanrl._core.trees import where

_SHARED = ("env", "is_own", "methods", "replaced", "restarts", "max_episode_steps", "num_agents")
TRUNCATED = "\0truncated"  # beside a step's info: the agents [agents] that the task itself has cut


class TeamState(NamedTuple):
    """Checkpoints store these fields by name."""

    state: Any
    reward: jax.Array  # [agents], of the last step
    finished: jax.Array  # [agents]: terminated or truncated


class Team(Adapter):
    """Its reward is the agents' mean, and its episode ends when they have all finished."""

    inner: Adapter
    _one: Spaces | None = None  # one agent's spaces, once a first observation has shown them

    def __init__(self, inner: Adapter, revision: int) -> None:
        self._revision = revision
        vars(self).update({name: getattr(inner, name) for name in _SHARED}, inner=inner)

    @property
    def agent_spaces(self) -> Spaces:
        """One agent's, with the dtypes that validation has settled."""

        def settled(own: Any, whole: Any) -> Any:
            return own if own.categories or own.binary else replace(own, dtype=whole.dtype)

        assert self._one
        seen = jax.tree.map(settled, self._one.observation, self.spaces.observation)
        known: Any = {"checked": self.spaces.checked, "revision": self.spaces.revision}
        if self.inner.declares_roles or self.inner.by_role:
            known["distinct_roles"] = self.inner.roles
        known["roles"] = self.inner.roles
        return replace(self._one, observation=seen, num_agents=self.num_agents, **known)

    def find_spaces(self, first: TimeStep) -> Spaces:
        one, count, leaves = self._one, self.num_agents, leaves_of(first.obs)
        assert one
        self.warnings, self.refusals = self.inner.warnings, self.inner.refusals
        if not one.discrete:
            return box_spaces(leaves, -1, 1, (count, one.num_actions))
        choices = (one.choices or (one.num_actions,)) * count
        return Spaces(leaves, sum(choices), one.masked, choices=choices)

    def _require_rows(self, name: str, tree: Any, method: str) -> None:
        for path, x in jax.tree.leaves_with_path(tree):
            if jnp.shape(x)[:1] != (self.num_agents,):
                raise InputError(
                    f"{self.origin(method)} gives {name}{jax.tree_util.keystr(path)} the shape "
                    f"{jnp.shape(x)}. With num_agents = {self.num_agents}, give it a row for each "
                    "agent. If their spaces differ, declare roles, and an action_space for each."
                )

    def _rows(self, timestep: TimeStep, method: str) -> tuple[Any, Any]:
        """The observations and masks, with a row for each agent. The first show the spaces."""
        obs, mask = jax.tree.map(jnp.asarray, (plain(timestep.obs), timestep.mask))
        self._require_rows("observation", obs, method)
        self._require_rows("mask", mask, "action_mask")
        if self._one is None:
            self.inner.spaces = self.inner.find_spaces(_first_row(obs, mask))
            self._one = _with_mask_key(self.inner.spaces, obs, mask)
        return obs, mask

    def _own_actions(self, action: jax.Array) -> Any:
        """The agents' actions [agents, ...] in the task's own form."""
        assert self._one
        return self._one.scale(action)

    def _seen(
        self, timestep: TimeStep, method: str, *last: jax.Array, is_gone: jax.Array | None = None
    ) -> TimeStep:
        obs, mask = self._rows(timestep, method)
        assert self._one
        if is_gone is not None and self._revision >= 2:  # or its NaN would cut the team's episode
            obs = where(is_gone, jax.tree.map(_finite, obs), obs)
        mask = _flat_masks(self._one, obs, mask)
        last = last or (jnp.zeros(self.num_agents), jnp.zeros(self.num_agents, bool))
        mask = None if mask is None else mask.ravel()
        return TimeStep(TeamState(timestep.state, *last), self._one.encode(obs), mask)

    def reset(self, key: jax.Array) -> TimeStep:
        return self._seen(self.inner.reset(key), "reset")

    def restart(self, ended: TeamState, start: TeamState) -> TimeStep:
        return self._seen(self.inner.restart(ended.state, start.state), "restart")

    def step(self, state: TeamState, action: jax.Array, key: jax.Array) -> Outcome:
        assert self._one
        count, is_single = self.num_agents, self._one.discrete and not self._one.choices
        action = self._own_actions(action if is_single else action.reshape(count, -1))
        timestep, reward, terminated, truncated, info = self.inner.step(state.state, action, key)
        if isinstance(reward, Mapping):
            raise InputError(
                f"{self.origin('step')} gives its reward as a dict. Give one array, with an entry "
                f"for each of its {count} agents."
            )
        reward = jnp.asarray(reward, jnp.float32)
        if reward.size != count:
            raise InputError(
                f"{self.origin('step')} gives a reward of shape {reward.shape}. Give a reward for "
                f"each of its {count} agents."
            )
        reward = jnp.where(state.finished, 0.0, reward.ravel())
        is_shared = jnp.asarray(truncated).size == 1
        ends_alone = jnp.asarray(terminated).size > 1
        terminated = self._flags("terminated", terminated)
        truncated = self._flags("truncated", truncated) & ~terminated
        finished = state.finished | terminated | truncated
        if is_shared:  # which does not cut an agent that had finished
            truncated &= ~state.finished
        is_gone = state.finished | (terminated & ends_alone)  # so no value is read from its row
        timestep = self._seen(timestep, "step", reward, finished, is_gone=is_gone)
        is_over, is_cut = finished.all(), truncated.any()
        return Outcome(
            timestep=timestep,
            reward=reward.mean(),
            terminated=is_over & ~is_cut,
            truncated=is_over & is_cut,
            info=(info, truncated),
        )

    def _flags(self, name: str, given: Any) -> jax.Array:
        """[agents], from one flag or one for each."""
        flags = jnp.asarray(given, bool)
        if flags.size not in (1, self.num_agents):
            raise InputError(
                f"{self.origin('step')} gives a {name} of shape {flags.shape}. Give one flag, or "
                f"one for each of its {self.num_agents} agents."
            )
        return jnp.broadcast_to(flags.ravel(), self.num_agents)

    def kept_info(self, info: Any, names: Collection[str]) -> dict[str, jax.Array]:
        own_info, truncated = info
        return super().kept_info(own_info, names) | {TRUNCATED: truncated}

    def parameters(self) -> Mapping[str, Any]:
        return self.inner.parameters()

    def derived(self, drawn: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        return self.inner.derived(drawn)

    def with_parameters(self, drawn: Mapping[str, jax.Array]) -> Adapter:
        team = copy.copy(self)
        team.inner = self.inner.with_parameters(drawn)
        return team


class PaddedTeam(Team):
    """For a task that is `by_role`. Its agents' spaces are padded to one."""

    def __init__(self, inner: Adapter, revision: int) -> None:
        super().__init__(inner, revision)
        self._roles = Roles(tuple(dict.fromkeys(inner.roles)), inner.roles)
        self._own: dict[str, Spaces] = {}

    def _rows(self, timestep: TimeStep, method: str) -> tuple[Any, Any]:
        given = {role: self._role_rows(role, timestep, method) for role in self._roles.names}
        if self._one is None:
            self._own = {role: self._own_spaces(role, *rows) for role, rows in given.items()}
            self._one = self.inner.spaces = padded_spaces(self._own)
        padded = {}
        for role, (obs, mask) in given.items():
            own, count = self._own[role], len(self._roles.agents(role))
            first = jax.tree.map(lambda leaf: leaf.shape, own.observation)
            if (shapes := jax.tree.map(lambda x: x.shape[1:], obs)) != first:
                raise InputError(
                    f"the observation of {role} has shape {first} from {self.origin('reset')}, "
                    f"but {shapes} from {self.origin(method)}. Give it one shape."
                )
            mask = _flat_masks(own, obs, mask)
            if mask is not None and not (own.discrete and mask.shape == (count, own.num_actions)):
                raise InputError(
                    f"{self.origin('action_mask')} gives {role} a mask of shape {mask.shape}. Give "
                    f"{(count, own.num_actions) if own.discrete else 'none, as it has a Box'}."
                )
            obs = padded_obs(self._one, own.encode(obs))
            padded[role] = obs, padded_mask(self._one, own, mask, count)
        return self._roles.join(padded)

    def _role_rows(self, role: str, timestep: TimeStep, method: str) -> tuple[Any, Any]:
        count = len(self._roles.agents(role))
        masks: Any = {} if timestep.mask is None else timestep.mask
        if not (isinstance(timestep.obs, Mapping) and role in timestep.obs):
            raise InputError(
                f"{self.origin(method)} gives no observation for {role}. Give a dict by role, as "
                "action_space is."
            )
        if not (isinstance(masks, Mapping) and set(masks) <= set(self._roles.names)):
            raise InputError(f"{self.origin('action_mask')} must give a dict by role.")
        rows = jax.tree.map(jnp.asarray, (plain(timestep.obs[role]), masks.get(role)))
        if wrong := [x.shape for x in jax.tree.leaves(rows) if x.shape[:1] != (count,)]:
            raise InputError(
                f"the observation or mask of {role} has shape {wrong[0]} after "
                f"{self.origin(method)}. Give it a row for each of that role's {count} agent(s)."
            )
        return rows

    def _own_spaces(self, role: str, obs: Any, mask: Any) -> Spaces:
        def as_floats(leaf: Leaf) -> Leaf:  # a reset often writes 0 where a step writes 0.5
            return leaf if leaf.categories else replace(leaf, dtype="float32")

        own = _with_mask_key(self.inner.find_role_spaces(role, _first_row(obs, mask)), obs, mask)
        return replace(own, observation=jax.tree.map(as_floats, own.observation))

    def _own_actions(self, action: jax.Array) -> Any:
        assert self._one
        return {
            role: own.scale(own_action(self._one, own, self._roles.take(role, action)))
            for role, own in self._own.items()
        }


def as_team(task: Adapter, revision: int) -> Team:
    return (PaddedTeam if task.by_role else Team)(task, revision)


def _first_row(obs: Any, mask: Any) -> TimeStep:
    return TimeStep(None, *jax.tree.map(lambda x: x[0], (obs, mask)))


def _with_mask_key(spaces: Spaces, obs: Any, mask: Any) -> Spaces:
    if mask is None and spaces.discrete and isinstance(obs, dict) and MASK_KEY in obs:
        return replace(spaces, masked=True, mask_in_obs=True)
    return spaces


def _flat_masks(spaces: Spaces, obs: Any, mask: Any) -> Any:
    """Some agents' masks as booleans [agents, actions], or None."""
    if spaces.mask_in_obs:
        return jax.vmap(spaces.mask_of)(obs)
    return None if mask is None else jax.vmap(lambda x: legal(spaces.flat_mask(x)))(mask)


def _finite(x: jax.Array) -> jax.Array:
    return jnp.nan_to_num(x, nan=0, posinf=0, neginf=0)


def on_rows(function: Any, spaces: Spaces, *arrays: Any) -> Any:
    """Call a function of batches with each of a team's agents as a row: [N · agents, ...]."""
    if not (count := spaces.num_agents):
        return function(*arrays)
    results = function(*jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), arrays))
    return jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]), results)
