"""pgx's one-player games."""

import importlib
from typing import Any

import jax
import numpy as np

from scanrl.suite import (
    Adapter,
    EnvConfig,
    InputError,
    Outcome,
    Scene,
    Spaces,
    TimeStep,
    construct,
    import_extra,
    leaves_of,
)

PACKAGES, EXTRA, KIND = ("pgx",), "pgx", "one-player game"
_TIME_LIMIT = 10_000  # pgx has none, and a good Breakout policy would play for ever
_GAMES = {
    "2048": ("play2048", "Play2048"),
    "minatar-asterix": ("minatar.asterix", "MinAtarAsterix"),
    "minatar-breakout": ("minatar.breakout", "MinAtarBreakout"),
    "minatar-freeway": ("minatar.freeway", "MinAtarFreeway"),
    "minatar-seaquest": ("minatar.seaquest", "MinAtarSeaquest"),
    "minatar-space_invaders": ("minatar.space_invaders", "MinAtarSpaceInvaders"),
}
_TILES = (
    "#CDC1B4", "#EEE4DA", "#EDE0C8", "#F2B179", "#F59563", "#F67C5F",
    "#F65E3B", "#EDCF72", "#EDCC61", "#EDC850", "#EDC53F", "#EDC22E",
)  # fmt: skip


def tasks() -> list[str]:
    return list(_GAMES)


def base_class() -> type:
    return import_extra("pgx", "pgx").Env


def make(config: EnvConfig, user_class: type | None) -> Adapter:
    if config.init_params:
        raise InputError("pgx games have no init_params. Use env_kwargs.")
    import_extra("pgx", "pgx")
    if user_class is None:
        module, name = _GAMES[config.task]
        user_class = getattr(importlib.import_module(f"pgx.{module}"), name)
    return PgxTask(construct(user_class, config.env_kwargs), config)


class PgxTask(Adapter):
    def __init__(self, env: Any, config: EnvConfig) -> None:
        if env.num_players != 1:
            raise InputError(f"it has {env.num_players} players. Only one-player games can be run.")
        self.env, self.methods = env, {"reset": "_init", "step": "_step"}
        self.is_own = not type(env).__module__.startswith("pgx.")
        self.max_episode_steps = config.max_episode_steps or _TIME_LIMIT

    def find_spaces(self, first: TimeStep) -> Spaces:
        return Spaces(leaves_of(first.obs), first.mask.size, True)  # type: ignore[union-attr]

    def reset(self, key: jax.Array) -> TimeStep:
        state = self.env.init(key)
        return TimeStep(state, state.observation, state.legal_action_mask)

    def step(self, state: Any, action: jax.Array, key: jax.Array) -> Outcome:
        state = self.env.step(state, action, key)
        timestep = TimeStep(state, state.observation, state.legal_action_mask)
        return Outcome(timestep, state.rewards, state.terminated, state.truncated, state)


def view(config: EnvConfig) -> Scene | None:
    if config.task.startswith("minatar-"):
        return Scene(lambda canvas, timestep, task: canvas.planes(timestep.obs), 100)
    return Scene(_tiles, 150) if config.task == "2048" else None


def _tiles(canvas: Any, timestep: TimeStep, task: Adapter) -> None:
    canvas.frame((-0.55, -3.55), (3.55, 0.55), 260)
    canvas.box((1.5, -1.5), 4.1, 4.1, "#BBADA0")
    for (row, column), power in np.ndenumerate(np.asarray(timestep.obs).argmax(axis=2)):
        canvas.box((column, -row), 0.9, 0.9, _TILES[min(power, len(_TILES) - 1)])
        if power:
            canvas.text((column, -row), str(2**power), 24 if power < 10 else 17)
