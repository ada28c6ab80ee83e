"""What `scanrl export` writes for a team whose policy depends on an agent's role."""

from dataclasses import replace
from typing import Any

import jax

from scanrl._core.env.roles import UnknownRoles
from scanrl._core.options.settings import RunConfig
from scanrl._runner.policy.policy import Actor, Greedy
from scanrl._runner.policy.roles import agent_names


class TeamGreedy(Greedy):
    """Each input and output is a dict by agent, in the spaces of that agent's role."""

    def __init__(self, actor: Actor, cfg: RunConfig) -> None:
        names = agent_names(actor.env.roles)
        self._each = {name: Greedy(actor.for_role(role), cfg) for name, role in names.items()}
        self.spaces = replace(actor.spaces, action_form=None)
        self.observation = {name: one.observation for name, one in self._each.items()}
        inputs = {
            kind: {name: one.inputs[kind] for name, one in self._each.items() if kind in one.inputs}
            for kind in ("obs", "mask", "memory")
        }
        (batch,) = jax.export.symbolic_shape("batch")  # one for all, as each has made its own
        self.inputs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype), inputs
        )
        self.inputs = {kind: self.inputs[kind] for kind, shapes in inputs.items() if shapes}

    def __call__(self, agent: Any, *arguments: Any) -> tuple[Any, Any]:
        given, actions, memories = dict(zip(self.inputs, arguments, strict=True)), {}, {}
        for name, one in self._each.items():
            actions[name], memories[name] = one(agent, *(given[kind][name] for kind in one.inputs))
        return actions, memories if "memory" in given else None


def greedy_of(actor: Actor, cfg: RunConfig, agent: Any, role: str | None) -> Greedy:
    """One role's policy, or without a role the whole run's."""
    if role is not None:
        return Greedy(actor.for_role(role), cfg)
    if actor.spaces.role_spaces:
        return TeamGreedy(actor, cfg)
    greedy = Greedy(actor, cfg)
    if len(actor.env.roles.names) > 1:
        row = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), [*greedy.inputs.values()]
        )
        try:
            jax.eval_shape(greedy, agent, *row)
        except UnknownRoles:
            return TeamGreedy(actor, cfg)
    return greedy
