"""A team's roles. A row is one agent's, and a team's K agents have consecutive rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.errors import InputError


class UnknownRoles(InputError):
    """Some rows are not whole teams, so their places do not show their roles."""


@dataclass(frozen=True)
class Roles:
    """What an algorithm gets as `env.roles`.

    Attributes:
        names: Each role once, in the order of the agents.
        of_agents: Each agent's role. A policy that serves one role has a team of one such agent.
        are_distinct: Whether the task declares them, or their spaces differ. Otherwise they are
            only the names of agents who are alike.
        action_sizes: By role, where continuous actions are padded: the dimensions that are real.
    """

    names: tuple[str, ...]
    of_agents: tuple[str, ...]
    are_distinct: bool = False
    action_sizes: tuple[int, ...] = ()

    @property
    def present(self) -> tuple[str, ...]:
        """The roles that have rows."""
        return tuple(dict.fromkeys(self.of_agents))

    def agents(self, role: str) -> list[int]:
        return [agent for agent, own in enumerate(self.of_agents) if own == role]

    def one_hot(self, rows: int) -> jax.Array:
        """The role of each of so many rows: [rows, roles]."""
        return self._for_rows(np.eye(len(self.names), dtype=np.float32), rows)

    def action_mask(self, rows: int) -> jax.Array | None:
        """Which dimensions of a continuous action are not padding: [rows, A]. None if all."""
        if len(set(sizes := self.action_sizes)) < 2:
            return None
        return self._for_rows(np.arange(max(sizes)) < np.array(sizes)[:, None], rows)

    def take(self, role: str, tree: Any) -> Any:
        """From the rows of whole teams, those of one role."""

        def take(x: jax.Array) -> jax.Array:
            teams = x.reshape(self._teams(x.shape[0]), len(self.of_agents), *x.shape[1:])
            own = jnp.stack([teams[:, agent] for agent in self.agents(role)], axis=1)
            return own.reshape(-1, *x.shape[1:])

        return jax.tree.map(take, tree) if len(self.present) > 1 else tree

    def join(self, by_role: Mapping[str, Any]) -> Any:
        """From the rows of each role, those of whole teams."""

        def join(*parts: jax.Array) -> jax.Array:
            columns: dict[int, jax.Array] = {}
            for role, x in zip(self.present, parts, strict=True):
                teams = x.reshape(-1, len(self.agents(role)), *x.shape[1:])
                columns |= {agent: teams[:, i] for i, agent in enumerate(self.agents(role))}
            whole = jnp.stack([columns[agent] for agent in sorted(columns)], axis=1)
            return whole.reshape(-1, *whole.shape[2:])

        first, *rest = (by_role[role] for role in self.present)
        return jax.tree.map(join, first, *rest) if rest else first

    def apart(self, function: Callable[..., Any], *rows: Any) -> Any:
        """Call a function of rows on each role's in turn, and join its results."""
        return self.join({role: function(*self.take(role, rows)) for role in self.present})

    def means(self, values: jax.Array) -> jax.Array:
        """From [N, agents] to each role's mean, [N, roles]."""
        return jnp.stack([values[:, self.agents(role)].mean(axis=1) for role in self.names], axis=1)

    def _for_rows(self, by_role: np.ndarray, rows: int) -> jax.Array:
        team = by_role[[self.names.index(role) for role in self.of_agents]]
        return jnp.broadcast_to(team, (self._teams(rows), *team.shape)).reshape(rows, -1)

    def _teams(self, rows: int) -> int:
        if rows % len(self.of_agents):
            raise UnknownRoles(
                f"this policy depends on an agent's role, which {rows} row(s) do not show. Give a "
                f"row for each of the {len(self.of_agents)} agents, or a dict by role; or use "
                f"policy.for_role(ROLE), with one of {', '.join(self.names)}."
            )
        return rows // len(self.of_agents)
