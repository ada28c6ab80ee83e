"""Tiny tasks whose values and best actions are known, for `scanrl check`.

Every probe is the same task with another `Table`. The table may be traced, so one compiled
program trains on all of them.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl.suite import Adapter, Leaf, Outcome, Spaces, TimeStep, box_spaces

STATES, CHOICES = 4, 3
LOW, HIGH = np.array([2.0, -1.0]), np.array([6.0, 0.0])
END = -1


class Row(NamedTuple):
    """One state. Actions change its reward, but never where it leads."""

    start: bool = True  # whether an episode may start here
    reward: float = 0.0
    to: int = END  # the next state
    cut: float = 0.0  # the chance that the episode is truncated on leaving
    legal: tuple[bool, ...] = (True,) * CHOICES
    best: tuple[int, tuple[float, float]] | None = None  # a choice, and a point within the bounds
    looks_like: int | None = None  # another state, whose observation it shows
    player: int = 0  # in self-play, who moves
    quits: bool = False  # in a team, whether the second agent finishes on leaving


class Table(NamedTuple):
    """Rows as arrays, each [STATES, ...]."""

    start: Any
    reward: Any
    to: Any
    cut: Any
    legal: Any
    stake: Any  # 1 where the action matters
    choice: Any
    point: Any
    obs: Any
    player: Any
    quits: Any


# Cuts come at random, so that a recurrent critic also trains on the histories that it is asked
# to bootstrap from.
PROBES = {
    # Rewards vary a little, or an algorithm that normalises them would divide by 0.
    "constant": [Row(reward=0.8), Row(reward=1.2, looks_like=0)],
    "observation": [Row(reward=-1), Row(reward=2)],
    "discount": [Row(to=1), Row(False, to=2), Row(False, to=3), Row(False, reward=2)],
    "action": [Row(best=(0, (3.2, -0.7))), Row(best=(2, (4.8, -0.3)))],
    "time-limit": [Row(reward=1, to=0, cut=0.2)],
    "last-observation": [Row(to=1, cut=0.5), Row(False, reward=2), Row(reward=-2)],
    "masks": [
        Row(to=1, legal=(True, True, False)),
        Row(False, reward=-5, legal=(False, False, True)),
    ],
    "bounds": [Row(best=(0, (2.3, -0.075))), Row(best=(0, (5.7, -0.925)))],
    "turns": [Row(to=1), Row(False, to=2, player=1), Row(False, reward=2, player=1)],
    "finished": [Row(to=1, quits=True), Row(False, reward=2)],
    "memory": [
        Row(to=2),
        Row(to=3),
        Row(False, best=(0, (3.0, -0.75))),
        Row(False, best=(2, (5.0, -0.25)), looks_like=2),
    ],
}


def table(name: str) -> Table:
    rows = (PROBES[name] + [Row(start=False)] * STATES)[:STATES]
    best = [row.best or (0, (0.0, 0.0)) for row in rows]
    shown = [i if row.looks_like is None else row.looks_like for i, row in enumerate(rows)]
    return Table(
        start=np.array([row.start for row in rows]),
        reward=np.array([row.reward for row in rows], np.float32),
        to=np.array([row.to for row in rows], np.int32),
        cut=np.array([row.cut for row in rows], np.float32),
        legal=np.array([row.legal for row in rows]),
        stake=np.array([row.best is not None for row in rows], np.float32),
        choice=np.array([choice for choice, _ in best], np.int32),
        point=np.array([point for _, point in best], np.float32),
        obs=np.eye(STATES, dtype=np.float32)[shown],
        player=np.array([row.player for row in rows], np.int32),
        quits=np.array([row.quits for row in rows]),
    )


class Probe(Adapter):
    """The task that a table describes. A wrong choice costs 1, and a point its squared distance."""

    max_episode_steps = 32

    def __init__(self, table: Table, discrete: bool, masked: bool, agents: str = "one") -> None:
        self._table, seen = table, Leaf((STATES,), "float32")
        self.spaces = (
            Spaces(seen, CHOICES, masked) if discrete else box_spaces(seen, LOW, HIGH, LOW.shape)
        )
        self.spaces = replace(self.spaces, self_play=agents == "self_play")
        self.num_agents = 2 if agents == "team" else 0

    def player(self, state: jax.Array) -> jax.Array:
        return self._row(state).player

    def best_action(self, state: jax.Array) -> jax.Array:
        """What a teacher does: a legal choice, or a point in units of [-1, 1]."""
        row = self._row(state)
        if self.spaces.discrete:
            return jnp.where(row.legal[row.choice], row.choice, row.legal.argmax())
        return row.stake * (2 * row.point - (HIGH + LOW)) / (HIGH - LOW)

    def _row(self, state: jax.Array) -> Table:
        return jax.tree.map(lambda column: jnp.asarray(column)[state], self._table)

    def _moment(self, state: jax.Array) -> TimeStep:
        row = self._row(state)
        seen = row.obs, row.legal if self.spaces.masked else None
        if self.num_agents:
            seen = jax.tree.map(lambda x: jnp.stack([x, x]), seen)
        return TimeStep(state, *seen)

    def reset(self, key: jax.Array) -> TimeStep:
        counted = jnp.cumsum(self._table.start)
        return self._moment((counted > jax.random.uniform(key) * counted[-1]).argmax())

    def step(self, state: Any, action: jax.Array, key: jax.Array) -> Outcome:
        row = self._row(state)
        if self.spaces.discrete:
            cost = action != row.choice
        else:
            cost = jnp.sum((2 * (action - row.point) / (HIGH - LOW)) ** 2, axis=-1)
        timestep = self._moment(jnp.where(row.to == END, state, row.to))
        cut = jax.random.uniform(key) < row.cut
        ends = (row.to == END) | (jnp.array([False, row.quits]) if self.num_agents else False)
        return Outcome(timestep, row.reward - row.stake * cost, ends, cut)
