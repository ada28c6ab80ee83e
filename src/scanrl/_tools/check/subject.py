"""An algorithm file, set up on the probes of one kind of action: what every check works on."""

import importlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanrl._config.checks import about
from scanrl._config.experiment import Experiment
from scanrl._config.load import load
from scanrl._config.teacher import takes_teacher, teacher_of
from scanrl._core.algorithm.contract import Metrics, State, run_epochs
from scanrl._core.algorithm.layers import precision
from scanrl._core.env.advice import Adviser
from scanrl._core.env.env import Env, EnvState, Transition
from scanrl._core.env.evaluation import first_memory, with_random_data
from scanrl._core.errors import InputError
from scanrl._core.training.member import Stream, key_for
from scanrl._core.trees import by_name
from scanrl._runner.async_rollouts.actor_learner import ActorLearner
from scanrl._speed.tracing import strong
from scanrl._tasks import suites
from scanrl._tasks.checked import CheckedVectorEnv
from scanrl._tools.check.verdicts import Skip
from scanrl._tools.compiling import at_level

probes: Any = importlib.import_module("scanrl.envs.probes")
GAMMA = 0.9
COPIES = 200  # of an observation, in a call of `act`; no other axis has this size
EPOCHS = 8  # enough to pass the warm-up on a probe
_NUM_ENVS = 16
_LOGGED = 512  # steps of each, as a data set
_FIXED = [
    "env.task=probe",  # a config must name a task, but this one is never built
    f"env.num_envs={_NUM_ENVS}",
    "train.max_rollout_steps=8",
    "train.batch_size=64",
    "train.max_epochs=200",
    "train.lr=5e-3",
]


class Ledger(NamedTuple):
    """What an algorithm did to its environments, kept across episodes."""

    hidden: Any
    illegal: jax.Array  # [N]: how many illegal actions were taken
    actions: jax.Array  # [N]: a digest of all actions
    draws: jax.Array  # [N, 2]: a number from each of the last two keys, of `reset` or `step`


class WatchedEnv(Env):
    """An `Env` that keeps a `Ledger` in its state."""

    def reset(self, key: jax.Array) -> EnvState:
        state, zeros = super().reset(key), jnp.zeros(self.num_envs)
        draws = jnp.full((self.num_envs, 2), jax.random.key_data(key)[-1])
        return state._replace(hidden=Ledger(state.hidden, zeros, zeros, draws))

    def step(
        self, state: EnvState, action: jax.Array, key: jax.Array
    ) -> tuple[EnvState, Transition]:
        before, count = state.hidden, self.num_envs
        state, step = super().step(state._replace(hidden=before.hidden), action, key)
        illegal = before.illegal
        if step.mask is not None and not self.choices:
            is_legal = (step.mask & (action[..., None] == jnp.arange(self.num_actions))).any(
                axis=-1
            )
            illegal += ~is_legal.reshape(count, -1).all(axis=1)
        actions = 0.9 * before.actions + action.reshape(count, -1).sum(axis=1)
        draws = jnp.stack([before.draws[:, 1], jnp.full(count, jax.random.key_data(key)[-1])], 1)
        return state._replace(hidden=Ledger(state.hidden, illegal, actions, draws)), step

    def _running(self, state: EnvState) -> Any:
        return state.hidden.hidden

    def episode_metrics(self, state: EnvState) -> tuple[EnvState, Metrics]:
        inner, metrics = super().episode_metrics(state._replace(hidden=state.hidden.hidden))
        return state._replace(hidden=state.hidden._replace(hidden=inner.hidden)), metrics


def ledger(state: State) -> Ledger:
    for node in jax.tree.leaves(state.worker, is_leaf=lambda node: isinstance(node, Ledger)):
        if isinstance(node, Ledger):
            return node
    raise Skip("the worker holds no EnvState")


def configure(algorithm: ModuleType, overrides: Sequence[str]) -> Experiment:
    """The file's defaults, then our settings, then its `check_overrides`, then `overrides`."""
    file, ours = Path(str(algorithm.__file__)), [f"env.backend={suites.names()[0]}", *_FIXED]
    if about(algorithm).buffer == "ReplayBuffer":
        ours += ["buffer.capacity=8192", "train.max_epochs=400"]
    if about(algorithm).buffer == "Dataset":
        ours += ["env.num_envs=1", "train.max_epochs=400"]
    if "transition" not in about(algorithm).units:
        ours += ["buffer.storage.unit=episode", "buffer.auto_truncate_episode=true"]

    def attempt(*more: str) -> Experiment:
        return load(os.devnull, [*ours, *more], file, check_tasks=False)

    def offer(*settings: str) -> bool:
        """Keep these if the file accepts them along with the user's."""
        try:
            attempt(*settings, *overrides)
        except InputError:
            return False
        ours.extend(settings)
        return True

    offer(f"policy.gamma={GAMMA}")
    declared = about(algorithm).check_overrides or ()
    if callable(declared):
        declared = declared(attempt(*overrides).settings.policy)
    _refuse_wrong(declared, attempt, file)
    if not offer(*declared):  # the user's may leave some of them without an effect
        for setting in declared:
            offer(setting)
    experiment = attempt(*overrides)
    if experiment.settings.policy.get("gamma", GAMMA) != GAMMA:
        raise InputError(f"policy.gamma: the probes' answers are for {GAMMA}. Let it be that.")
    if teacher_of(experiment.settings.policy):
        raise InputError("policy.teacher: the probes have their own. Remove it, or give --config.")
    return experiment


def _refuse_wrong(declared: Any, attempt: Callable[..., Experiment], file: Path) -> None:
    where, groups = f"{file}: ABOUT.check_overrides", ("policy", "train", "buffer")
    is_sequence = isinstance(declared, tuple | list)
    if not (is_sequence and all(isinstance(x, str) and x.startswith(groups) for x in declared)):
        raise InputError(
            f"{where} is {declared!r}. Give a tuple that sets policy.*, train.* or buffer.*, "
            'such as ("policy.model_cfg.hidden_sizes=[32]",).'
        )
    try:
        attempt(*declared)
    except InputError as error:
        try:
            attempt()
        except InputError:
            return  # they are not the cause, and the user's overrides may yet mend it
        raise InputError(f"{where} does not fit its Config. Mend or remove:\n{error}") from None


class Subject:
    """`init`, `train` and `look` take the probe's table as data, so each compiles once."""

    has_probes = True
    longest_warm_up = EPOCHS

    def __init__(self, experiment: Experiment, kind: str, title: str) -> None:
        self.experiment, self.seed = experiment, experiment.settings.seed
        self.is_async = experiment.acting.rollout_mode == "async"
        self.algorithm = lagging(experiment.algorithm) if self.is_async else experiment.algorithm
        self.title = f"{title}, async" if self.is_async else title
        self.kind, self.discrete = kind, kind == "discrete"
        self.is_offline = about(experiment.algorithm).buffer == "Dataset"
        # For checks to which any probe will do.
        self.table: Any = probes.table("observation") if self.has_probes else None
        env = self.env(self.table)
        self.cfg = experiment.run_config(env)
        self.copies = COPIES - COPIES % max(env.num_agents, 1) or env.num_agents
        self.init, self.train, self.look = map(jax.jit, self.functions())
        self._init, self._train = at_level(self.init, 0), at_level(self.train, 1)
        self.answers = at_level(self.look, 0)

    def env(self, table: Any, masked: bool = True) -> Env:
        probe = probes.Probe(table, self.discrete, masked, about(self.experiment.algorithm).agents)
        vector = CheckedVectorEnv("probe", probe, _NUM_ENVS)
        if takes_teacher(self.experiment.algorithm.Config):
            vector.teacher = Adviser(lambda now, _: (jax.vmap(probe.best_action)(now.state), None))
        return WatchedEnv([vector])

    def observed(self, table: Any, place: Any, masked: bool) -> tuple[Any, Any]:
        """Copies of the observation and the mask of the state `place`."""
        obs, mask = (jnp.tile(x[place], (self.copies, 1)) for x in (table.obs, table.legal))
        return obs, mask if masked and self.discrete else None

    def with_data(self, cfg: Any, table: Any, masked: bool = True) -> Any:
        return with_random_data(cfg, self.env(table, masked), jax.random.key(self.seed), _LOGGED)

    def functions(self, masked: bool = True) -> tuple[Callable[..., Any], ...]:
        """New function objects, which JAX has to trace afresh."""
        algorithm = self.algorithm

        def init(cfg: Any, table: Any, agent_key: jax.Array, worker_key: jax.Array) -> Any:
            cfg = self.with_data(cfg, table, masked)
            return strong(algorithm.init(cfg, self.env(table, masked), agent_key, worker_key))

        def train(cfg: Any, table: Any, state: State, key: jax.Array, start: Any, stop: Any) -> Any:
            with precision(cfg.train.precision):
                cfg, env = self.with_data(cfg, table, masked), self.env(table, masked)
                return strong(algorithm.train(cfg, env, state, key, start, stop))

        def look(cfg: Any, table: Any, agent: Any, key: jax.Array, place: Any, memory: Any) -> Any:
            """`act` without a key, `act` with one, and `value`, in the state `place`."""
            obs, mask = self.observed(table, place, masked)
            given = (cfg, self.env(table, masked), agent, obs, mask, memory)
            acted = [algorithm.act(*given, k) for k in (None, key)]
            return *acted, algorithm.value(*given)

        return init, train, look

    def key(self, stream: Stream, number: int = 0) -> jax.Array:
        return key_for(self.seed, stream, number)

    def memory(self) -> Any:
        return strong(first_memory(self.algorithm, self.cfg, self.copies))

    def start(self, table: Any, agent: int = 0, worker: int = 0) -> State:
        keys = self.key(Stream.AGENT, agent), self.key(Stream.WORKER, worker)
        return self._init(self.cfg, table, *keys)

    def advance(
        self, table: Any, state: State, start: int, stop: int, key: int = 0, cfg: Any = None
    ) -> State:
        span = jnp.int32(start), jnp.int32(stop)
        return State(
            *self._train(cfg or self.cfg, table, state, self.key(Stream.TRAIN, key), *span)[0]
        )


def lagging(algorithm: Any) -> Any:
    """The file, with a `train` that acts with the agent of one epoch before, kept in the worker."""

    def init(cfg: Any, env: Env, agent_key: jax.Array, worker_key: jax.Array) -> State:
        agent, worker = algorithm.init(cfg, env, agent_key, worker_key)
        return State(agent, (worker, agent))

    def train(cfg: Any, env: Env, state: State, key: jax.Array, start: Any, stop: Any) -> Any:
        both = ActorLearner(algorithm, env)

        def epoch(state: State, key: jax.Array, index: jax.Array) -> tuple[State, Metrics]:
            agent, (worker, older) = state
            weights = by_name(State(older, None))
            state, metrics = both.in_turn(cfg, State(agent, worker), weights, key, index)
            return State(state.agent, (state.worker, agent)), metrics

        return run_epochs(epoch, state, key, start, stop)

    return SimpleNamespace(**vars(algorithm) | {"init": init, "train": train})
