"""JaxMARL's tasks, and users' subclasses of its `MultiAgentEnv`."""

import contextlib
import importlib
import io
import sys
from typing import Any

import jax
import jax.numpy as jnp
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
    kind_of,
    leaves_of,
    spaces_for,
)

PACKAGES, EXTRA = ("jaxmarl",), "jaxmarl"
_TIME_LIMIT = 10_000  # for a task that has no `max_steps`
# Listed here because importing JaxMARL starts JAX.
_TASKS = (
    "HeuristicEnemySMAX MPE_simple_adversary_v3 MPE_simple_crypto_v3 MPE_simple_facmac_3a_v1 "
    "MPE_simple_facmac_6a_v1 MPE_simple_facmac_9a_v1 MPE_simple_facmac_v1 MPE_simple_push_v3 "
    "MPE_simple_reference_v3 MPE_simple_speaker_listener_v4 MPE_simple_spread_v3 MPE_simple_tag_v3 "
    "MPE_simple_v3 MPE_simple_world_comm_v3 SMAX hanabi jaxnav overcooked overcooked_v2 "
    "switch_riddle"
)
_RESTARTING = (
    "ant_4x2 halfcheetah_6x1 hopper_3x1 humanoid_9|8 walker2d_2x3 coin_game storm storm_2p storm_np"
)
REFUSED = {
    name: f"{name} restarts inside its own step, so an episode's last observation is lost."
    for name in _RESTARTING.split()
}


def _jaxmarl(module: str = "") -> Any:
    from unittest import mock

    # It prints about optional packages, after setting both streams back to the process's own.
    out, err = io.StringIO(), sys.stderr
    with mock.patch.multiple(sys, stdout=out, __stdout__=out, stderr=err, __stderr__=err):
        import_extra("jaxmarl", EXTRA)
    return importlib.import_module(f"jaxmarl.{module}".rstrip("."))


def tasks() -> list[str]:
    return _TASKS.split()


def base_class() -> type:
    return _jaxmarl("environments.multi_agent_env").MultiAgentEnv


def make(config: EnvConfig, user_class: type | None) -> Adapter:
    if config.init_params:
        raise InputError("JaxMARL's tasks have no init_params. Use env_kwargs.")
    factory = user_class or (lambda **kwargs: _jaxmarl().make(config.task, **kwargs))
    return JaxMarlTask(construct(factory, config.env_kwargs), config)


class JaxMarlTask(Adapter):
    """Its state is JaxMARL's, and the number of steps taken."""

    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.env, self.is_own = env, not type(env).__module__.startswith("jaxmarl.")
        self.methods, self.num_agents = {"step": "step_env"}, len(env.agents)
        own = getattr(env, "max_steps", None)
        self.max_episode_steps = config.max_episode_steps or int(own or _TIME_LIMIT)
        self._limit = own and max(own, self.max_episode_steps)
        if own:
            getattr(env, "_env", env).max_steps = self._limit
        # A dead unit of SMAX still shares its team's rewards, so its return has not ended.
        self._ends_together = "SMAX" in type(env).__name__
        self._require_alike("actions", [_described(env.action_space(x)) for x in env.agents])

    def _require_alike(self, what: str, each: list[str]) -> None:
        if (other := next((i for i, x in enumerate(each) if x != each[0]), None)) is not None:
            raise InputError(
                f"its agents share one policy, but their {what} differ: {self.env.agents[0]} has "
                f"{each[0]}, and {self.env.agents[other]} has {each[other]}. Pad them to one "
                "space, in a subclass."
            )

    def _rows(self, by_agent: Any) -> Any:
        return jax.tree.map(lambda *xs: jnp.stack(xs), *(by_agent[x] for x in self.env.agents))

    def _snapshot(self, state: Any, obs: Any, time: Any) -> TimeStep:
        shapes = [str(jax.tree.map(jnp.shape, obs[x])) for x in self.env.agents]
        self._require_alike("observations", shapes)
        mask = None
        if kind_of(self.env.action_space(self.env.agents[0])) == "Discrete":
            with contextlib.suppress(NotImplementedError):
                mask = self._rows(self.env.get_avail_actions(state)) != 0
        return TimeStep((state, time), self._rows(obs), mask)

    def find_spaces(self, first: TimeStep) -> Spaces:
        space = self.env.action_space(self.env.agents[0])
        if kind_of(space) == "MultiDiscrete" and not hasattr(space, "nvec"):
            space = importlib.import_module("gymnasium.spaces").MultiDiscrete(space.num_categories)
        return spaces_for(leaves_of(first.obs), space, first.mask is not None)

    def reset(self, key: jax.Array) -> TimeStep:
        obs, state = self.env.reset(key)
        return self._snapshot(state, obs, 0)

    def step(self, state: Any, action: Any, key: jax.Array) -> Outcome:
        agents, time = self.env.agents, state[1] + 1
        actions = {x: jax.tree.map(lambda y, i=i: y[i], action) for i, x in enumerate(agents)}
        obs, after, rewards, dones, info = self.env.step_env(key, state[0], actions)
        done = dones["__all__"] | (False if self._ends_together else self._rows(dones))
        is_up = time >= self._limit if self._limit else jnp.bool(False)  # which it calls `done` too
        timestep = self._snapshot(after, obs, time)
        return Outcome(timestep, self._rows(rewards), done & ~is_up, is_up, info)


def _described(space: Any) -> str:
    names = ("n", "num_categories", "shape", "low", "high")
    known = (f"{x}={np.asarray(vars(space)[x]).tolist()}" for x in names if x in vars(space))
    return f"{type(space).__name__}({', '.join(known)})"


def view(config: EnvConfig) -> Scene | None:
    return Scene(_particles, 100) if config.task.startswith("MPE_") else None


def _particles(canvas: Any, timestep: TimeStep, task: JaxMarlTask) -> None:
    canvas.frame((-1.5, -1.5), (1.5, 1.5), 260)
    places = np.asarray(timestep.state[0].p_pos)
    for index in reversed(range(len(places))):
        colour = "blue" if index < task.num_agents else "grey"
        canvas.disc(tuple(places[index]), float(task.env.rad[index]), colour)
