"""JaxMARL's tasks, and users' subclasses of its `MultiAgentEnv`."""

import contextlib
import importlib
import io
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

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
    argument_names,
    as_mask,
    assigned,
    construct,
    import_extra,
    kind_of,
    leaves_of,
    plain,
    spaces_for,
    suggest,
    unpacked,
)

PACKAGES, EXTRA = ("jaxmarl",), "jaxmarl"
_TIME_LIMIT = 10_000  # for a task that has no `max_steps`
_TRIALS = 32  # episodes that are begun to find how a task keeps its limit, as some end at once
_MASK_METHODS = ("get_avail_actions", "get_legal_moves")  # the second is Hanabi's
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
    # It prints about optional packages, after setting both streams back to the process's own.
    out, err = io.StringIO(), sys.stderr
    with assigned(sys, stdout=out, __stdout__=out, stderr=err, __stderr__=err):
        import_extra("jaxmarl", EXTRA)
    return importlib.import_module(f"jaxmarl.{module}".rstrip("."))


def tasks() -> list[str]:
    return _TASKS.split()


def base_class() -> type:
    return _jaxmarl("environments.multi_agent_env").MultiAgentEnv


def make(config: EnvConfig, user_class: type | None) -> Adapter:
    if config.init_params:
        raise InputError("JaxMARL's tasks have no init_params. Use env_kwargs.")
    env = _own_env(user_class, config) if user_class else _named_env(config)
    return (JaxMarlTask if config.revision >= 2 else _Revision1Task)(env, config)


def _own_env(user_class: type, config: EnvConfig) -> Any:
    try:
        return construct(user_class, config.env_kwargs)
    except InputError:
        raise
    except Exception:  # it may hand a map's name on to JaxMARL's constructor
        if not (maps := _maps(user_class, config.env_kwargs)):
            raise
    return construct(user_class, config.env_kwargs | maps)


def _named_env(config: EnvConfig) -> Any:
    """The task's defaults show which arguments it has, and which of them are arrays."""
    usual, kwargs = _jaxmarl().make(config.task), dict(config.env_kwargs)
    if not kwargs:
        return usual
    parts = [usual, *_wrapped(usual).values()]
    known = [name for part in parts for name in argument_names(type(part))[0]]
    for name, value in kwargs.items():
        # MPE reads some arguments from `**kwargs` into attributes, and ignores any others.
        if name not in known and not hasattr(usual, name) and config.revision >= 2:
            raise InputError(f"env_kwargs has no '{name}'. {suggest(name, known)}")
        if isinstance(value, list) and isinstance(getattr(usual, name, None), jax.Array):
            kwargs[name] = jnp.array(value)
    return _jaxmarl().make(config.task, **kwargs | _maps(type(usual), kwargs))


def _maps(kind: type, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """SMAX's `scenario` or Overcooked's `layout`, where the config gives it by name."""
    library = _jaxmarl("environments")
    if _is_smax(kind):
        argument, by_name = "scenario", library.smax.smax_env.MAP_NAME_TO_SCENARIO
    elif issubclass(kind, library.Overcooked):
        argument, by_name = "layout", library.overcooked_layouts
    else:
        return {}
    if not isinstance(name := kwargs.get(argument), str):
        return {}
    if name not in by_name:
        raise InputError(f"env_kwargs.{argument}: there is no '{name}'. {suggest(name, by_name)}")
    return {argument: by_name[name]}


def _is_smax(kind: type) -> bool:
    library = _jaxmarl("environments")
    return issubclass(kind, library.SMAX | library.smax.heuristic_enemy_smax_env.EnemySMAX)


def _has_won(env: Any, state: Any) -> jax.Array:
    """In SMAX: whether the allies have destroyed every enemy. If none is left, it is a draw."""
    while not hasattr(state, "unit_alive"):  # a scripted enemy's state holds the battle's
        state = state.state
    return state.unit_alive[: env.num_allies].any() & ~state.unit_alive[env.num_allies :].any()


def _wrapped(env: Any) -> dict[str, Any]:
    """The environments that `env` holds, bare or in JaxMARL's wrappers, by attribute."""
    objects = {name: x for name, x in vars(env).items() if not isinstance(x, type)}
    return {name: x for name, x in objects.items() if hasattr(x, "step_env") and x is not env}


def _with_limit(env: Any, max_steps: int) -> Any:
    """A copy with another `max_steps`, as `jax.jit` would not notice a change to the original."""
    other = object.__new__(type(env))  # `copy.copy` recurses for ever in a wrapper's `__getattr__`
    inner = {name: _with_limit(x, max_steps) for name, x in _wrapped(env).items()}
    vars(other).update(vars(env) | inner | {"max_steps": max_steps})
    return other


class _Clock(NamedTuple):
    """How a task keeps its time limit."""

    extra_steps: int  # 1 if it tests its limit before it counts the step, as MPE and SMAX do
    reads_limit: bool  # whether each step reads `max_steps`, and not a countdown or a constant


class JaxMarlTask(Adapter):
    """Its state is JaxMARL's, and the number of steps taken.

    Its agents end together, as one that is flagged done may come back, or still be paid.
    """

    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.env, self.is_own = env, not type(env).__module__.startswith("jaxmarl.")
        self.methods, self.num_agents = {"step": "step_env"}, len(env.agents)
        self._actions = {x: spaces_for(None, _action_space(env, x)) for x in env.agents}
        if config.revision >= 3:
            self._find_roles()
        self._gives_wins = "won" in config.info and _is_smax(type(env))
        self._later: Any = None  # the same task with a later limit, which shows its real ends
        self._limit: int | None = None  # or else, the step from which an end is the time limit
        self.max_episode_steps = config.max_episode_steps or _TIME_LIMIT
        if max_steps := getattr(env, "max_steps", None):
            self._set_limit(int(max_steps), config.max_episode_steps)
        self._has_mask = self._actions[env.agents[0]].discrete and not self._has_stub_mask()

    def _find_roles(self) -> None:
        """An agent's name without the final `_N`; or with it, if those agents' spaces differ."""
        agents = self.env.agents
        try:
            obs, _ = jax.eval_shape(self.env.reset, jax.random.PRNGKey(0))
            shapes = {x: jax.tree.map(jnp.shape, plain(obs[x])) for x in agents}
        except Exception:  # a fault that validation explains
            shapes = dict.fromkeys(agents)
        names = {x: re.sub(r"(?<=.)_\d+$", "", str(x)) for x in agents}

        def are_alike(some: list[Any]) -> bool:
            spaces = [(self._actions[x], shapes[x]) for x in some]
            return all(x == spaces[0] for x in spaces)

        self.by_role = not are_alike(agents)
        self.roles = tuple(
            names[x] if are_alike([y for y in agents if names[y] == names[x]]) else str(x)
            for x in agents
        )

    def _agents(self, role: str) -> list[Any]:
        return [x for x, own in zip(self.env.agents, self.roles, strict=True) if own == role]

    def _set_limit(self, max_steps: int, asked: int | None) -> None:
        clock = self._clock(max_steps)
        self.max_episode_steps = asked or max_steps + clock.extra_steps
        if self.max_episode_steps > max_steps + clock.extra_steps:
            max_steps = self.max_episode_steps - clock.extra_steps
            self.env = _with_limit(self.env, max_steps)
        if clock.reads_limit:
            self._later = _with_limit(self.env, max_steps + 1)
        else:
            self._limit = max_steps + clock.extra_steps

    def _clock(self, max_steps: int) -> _Clock:
        """Found by playing the first two steps with a `max_steps` of 1, and with a later one."""
        short, later = _with_limit(self.env, 1), _with_limit(self.env, max_steps + 2)

        def step(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
            action = self._random_actions(jax.random.fold_in(key, 1))
            *_, short_dones, _ = self._step_env(short, key, state, action)
            _, state, _, later_dones, _ = self._step_env(later, key, state, action)
            return state, jnp.array([short_dones["__all__"], later_dones["__all__"]], bool)

        def trial(key: jax.Array) -> jax.Array:
            reset_key, first_key, second_key = jax.random.split(key, 3)
            _, state = self.env.reset(reset_key)
            state, first = step(state, first_key)
            _, second = step(state, second_key)
            return jnp.stack([first, second], axis=1)

        keys = jax.random.split(jax.random.PRNGKey(0), _TRIALS)
        try:
            ends = np.asarray(jax.jit(jax.vmap(trial))(keys))  # [trials, limits, steps]
        except Exception:  # it works with no other limit, or has a fault that validation explains
            return _Clock(extra_steps=0, reads_limit=False)
        short_ends, real_ends = ends[:, 0], ends[:, 1]
        cuts_first, cuts_second = (short_ends & ~real_ends).any(axis=0)
        if cuts_first or real_ends[:, 0].all():
            return _Clock(extra_steps=0, reads_limit=True)
        return _Clock(extra_steps=int(cuts_second), reads_limit=bool(cuts_second))

    def _random_actions(self, key: jax.Array) -> Any:
        def draw(spaces: Spaces, count: int) -> Any:
            if not spaces.discrete:
                shape = (count, spaces.num_actions)
                return spaces.scale(jax.random.uniform(key, shape, minval=-1, maxval=1))
            options = np.array(spaces.choices or spaces.num_actions)
            return spaces.scale(jax.random.randint(key, (count, *options.shape), 0, options))

        if not self.by_role:
            return draw(self._actions[self.env.agents[0]], self.num_agents)
        groups = {role: self._agents(role) for role in self.roles}
        return {role: draw(self._actions[x[0]], len(x)) for role, x in groups.items()}

    def _rows(self, by_agent: Any) -> Any:
        """Observations or masks, from JaxMARL's dict."""
        if self.by_role:
            return {role: _stacked(by_agent, self._agents(role)) for role in self.roles}
        return _stacked(by_agent, self.env.agents)

    def _by_agent(self, action: Any) -> dict[Any, Any]:
        """JaxMARL's dict of actions."""
        if self.by_role:
            parts = [_unstacked(rows, self._agents(role)) for role, rows in action.items()]
            return {x: next(part[x] for part in parts if x in part) for x in self.env.agents}
        return _unstacked(action, self.env.agents)

    def _mask(self, state: Any) -> Any:
        for name in _MASK_METHODS:
            with contextlib.suppress(NotImplementedError):
                if hasattr(self.env, name):
                    by_agent = getattr(self.env, name)(state)
                    rows = self._rows({x: as_mask(by_agent[x]) for x in self.env.agents})
                    return jax.tree.map(lambda x: x != 0, rows)
        return None

    def _has_stub_mask(self) -> bool:
        """Whether its mask reads no state, forbids nothing and fits no action, as JaxNav's does."""
        try:
            allowed = np.concatenate([x[0].ravel() for x in jax.tree.leaves(self._mask(None))])
        except Exception:  # it reads the state, or there is none
            return False
        firsts = {self._agents(x)[0] for x in self.roles} if self.by_role else self.env.agents[:1]
        actions = sum(self._actions[x].num_actions for x in firsts)
        return bool(allowed.all()) and allowed.size != actions

    def _snapshot(self, state: Any, obs: Any, time: Any) -> TimeStep:
        mask = self._mask(state) if self._has_mask else None
        return TimeStep((state, time), self._rows(obs), mask)

    def find_spaces(self, first: TimeStep) -> Spaces:
        return self._spaces_of(self.env.agents[0], first)

    def find_role_spaces(self, role: str, first: TimeStep) -> Spaces:
        return self._spaces_of(self._agents(role)[0], first)

    def _spaces_of(self, agent: Any, first: TimeStep) -> Spaces:
        space = _action_space(self.env, agent)
        return spaces_for(leaves_of(first.obs), space, first.mask is not None)

    def reset(self, key: jax.Array) -> TimeStep:
        obs, state = unpacked(self.env.reset(key), self.origin("reset"), "obs", "state")
        return self._snapshot(state, obs, 0)

    def _step_env(self, env: Any, key: jax.Array, state: Any, action: Any) -> Any:
        state = jax.tree.map(lambda x: x, state)  # a step may change the state it is given
        with contextlib.redirect_stdout(sys.stdout if self.is_own else None):  # JaxNav prints
            result = env.step_env(key, state, self._by_agent(action))
        return unpacked(result, self.origin("step"), "obs", "state", "rewards", "dones", "info")

    def step(self, state: Any, action: Any, key: jax.Array) -> Outcome:
        before, time = state[0], state[1] + 1
        obs, after, rewards, dones, info = self._step_env(self.env, key, before, action)
        done = jnp.asarray(dones["__all__"], bool)
        # JaxMARL flags its time limit as an end. A real end also comes with a later limit.
        if self._later is not None:  # XLA merges what the two steps share
            *_, later_dones, _ = self._step_env(self._later, key, before, action)
            terminated = done & jnp.asarray(later_dones["__all__"], bool)
        else:
            terminated = done if self._limit is None else done & (time < self._limit)
        timestep = self._snapshot(after, obs, time)
        if self._gives_wins:
            info = {"won": _has_won(self.env, after), **info}
        rewards = _stacked(rewards, self.env.agents)
        return Outcome(timestep, rewards, terminated, done & ~terminated, info)


class _Revision1Task(JaxMarlTask):
    """With the limits, masks and ends that the runs of release 0.3 trained with."""

    def _set_limit(self, max_steps: int, asked: int | None) -> None:
        self.max_episode_steps = asked or max_steps
        self._limit = max(max_steps, self.max_episode_steps)
        getattr(self.env, "_env", self.env).max_steps = self._limit

    def _mask(self, state: Any) -> Any:
        if kind_of(self.env.action_space(self.env.agents[0])) == "Discrete":
            with contextlib.suppress(NotImplementedError):
                return self._rows(self.env.get_avail_actions(state)) != 0
        return None

    def step(self, state: Any, action: Any, key: jax.Array) -> Outcome:
        before, time = state[0], state[1] + 1
        obs, after, rewards, dones, info = self._step_env(self.env, key, before, action)
        ends_together = "SMAX" in type(self.env).__name__
        done = dones["__all__"] | (False if ends_together else self._rows(dones))
        is_up = time >= self._limit if self._limit else jnp.bool(False)
        timestep = self._snapshot(after, obs, time)
        return Outcome(timestep, self._rows(rewards), done & ~is_up, is_up, info)


def _action_space(env: Any, agent: Any) -> Any:
    space = env.action_space(agent)
    if kind_of(space) == "MultiDiscrete" and not hasattr(space, "nvec"):
        return importlib.import_module("gymnasium.spaces").MultiDiscrete(space.num_categories)
    return space


def _stacked(by_agent: Any, agents: list[Any]) -> Any:
    return jax.tree.map(lambda *xs: jnp.stack(xs), *(by_agent[x] for x in agents))


def _unstacked(rows: Any, agents: list[Any]) -> dict[Any, Any]:
    return {x: jax.tree.map(lambda y, i=i: y[i], rows) for i, x in enumerate(agents)}


def view(config: EnvConfig) -> Scene | None:
    return Scene(_particles, 100) if config.task.startswith("MPE_") else None


def _particles(canvas: Any, timestep: TimeStep, task: JaxMarlTask) -> None:
    canvas.frame((-1.5, -1.5), (1.5, 1.5), 260)
    places = np.asarray(timestep.state[0].p_pos)
    for index in reversed(range(len(places))):
        is_first_role = task.roles[index : index + 1] == task.roles[:1]
        colour = "grey" if index >= task.num_agents else "blue" if is_first_role else "orange"
        canvas.disc(tuple(places[index]), float(task.env.rad[index]), colour)
