"""pgx's one-player games."""

import importlib
from typing import Any

import jax

from scanrl._core.adapting import construct
from scanrl._core.errors import InputError, import_extra
from scanrl._core.settings import EnvConfig
from scanrl._core.spaces import Spaces, leaves_of
from scanrl._core.task import Outcome, Snapshot, Task

_TIME_LIMIT = 10_000  # pgx has none, and a good Breakout policy would play for ever
_GAMES = {
    "2048": ("play2048", "Play2048"),
    "minatar-asterix": ("minatar.asterix", "MinAtarAsterix"),
    "minatar-breakout": ("minatar.breakout", "MinAtarBreakout"),
    "minatar-freeway": ("minatar.freeway", "MinAtarFreeway"),
    "minatar-seaquest": ("minatar.seaquest", "MinAtarSeaquest"),
    "minatar-space_invaders": ("minatar.space_invaders", "MinAtarSpaceInvaders"),
}


def tasks() -> list[str]:
    return list(_GAMES)


def base_class() -> type:
    return import_extra("pgx", "pgx").Env


def make(config: EnvConfig, user_class: type | None) -> Task:
    if config.init_params:
        raise InputError("pgx games have no init_params. Use env_kwargs.")
    import_extra("pgx", "pgx")
    if user_class is None:
        module, name = _GAMES[config.task]
        user_class = getattr(importlib.import_module(f"pgx.{module}"), name)
    return PgxTask(construct(user_class, config.env_kwargs), config)


class PgxTask(Task):
    def __init__(self, env: Any, config: EnvConfig) -> None:
        if env.num_players != 1:
            raise InputError(f"it has {env.num_players} players. Only one-player games can be run.")
        self.env = env
        self.max_episode_steps = config.max_episode_steps or _TIME_LIMIT
        first = jax.eval_shape(env.init, jax.eval_shape(jax.random.key, 0))
        self.spaces = Spaces(leaves_of(first.observation), len(first.legal_action_mask), True)

    def reset(self, key: jax.Array) -> Snapshot:
        state = self.env.init(key)
        return Snapshot(state, state.observation, state.legal_action_mask)

    def step(self, state: Any, action: jax.Array, key: jax.Array) -> Outcome:
        state = self.env.step(state, action, key)
        moment = Snapshot(state, state.observation, state.legal_action_mask)
        return Outcome(moment, state.rewards[0], state.terminated, state.truncated)
