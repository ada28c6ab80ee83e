"""Trained policies, loaded from a run directory without building its environment."""

import contextlib
import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._config.code.entries import entry_of
from scanrl._config.experiment import Experiment
from scanrl._config.guesses import needs_of
from scanrl._config.own_tasks import label, user_task
from scanrl._config.suites import adapter, make_env
from scanrl._core.copies import Copies, Hosted
from scanrl._core.env import Env, copies_of
from scanrl._core.errors import InputError, describe
from scanrl._core.evaluation import first_memory
from scanrl._core.settings import RunConfig
from scanrl._core.spaces import Spaces
from scanrl._core.task import Blank
from scanrl._core.trees import is_finite
from scanrl._core.tunable import options_of, with_options
from scanrl._store import arrays, checkpoints, records
from scanrl._store.directory import checkpoint_folder
from scanrl._store.loading import load_experiment
from scanrl._store.policy_inputs import filled, read_mask, read_obs
from scanrl._store.stored_project import StoredProject

Which = Literal["last", "best"]


def env_of(experiment: Experiment, summary: Mapping[str, Any] | None = None) -> Env:
    """The environment, for use outside training. A user's task runs inside its own project."""
    files = (user_task(config.task) for config in experiment.settings.env)
    projects = [entry_of(own[0]).project if own and own[0].is_file() else None for own in files]
    with contextlib.ExitStack() as inside:
        for each in filter(None, projects):
            inside.enter_context(each.entered())
        env = make_env(experiment.settings.env, summary)
    for project, copies in zip(projects, copies_of(env), strict=True):
        if project and (project.cwd or project.tops) and not isinstance(copies, Hosted):
            copies.reset_one = project.entered()(copies.reset_one)
            copies.step_one = project.entered()(copies.step_one)
    return env


def _in_its_project(algorithm: Any) -> Any:
    """An algorithm whose functions find its files whenever they come to be traced."""
    project = entry_of(Path(algorithm.__file__)).project
    if not (project.cwd or project.tops):
        return algorithm
    functions = inspect.getmembers(algorithm, inspect.isfunction)
    return SimpleNamespace(**vars(algorithm) | {k: project.entered()(f) for k, f in functions})


class SavedRun:
    """A run's algorithm, config and agents. `env` has the task's spaces but no dynamics."""

    def __init__(self, run: str | Path, checkpoint: Which = "last") -> None:
        if checkpoint not in ("last", "best"):
            raise InputError(f"checkpoint is {checkpoint!r}. Use 'last' or 'best'.")
        self.path = Path(run).expanduser().resolve()
        self.summary = records.read_summary(self.path)
        self.experiment = load_experiment(self.path / "config.yaml", check_tasks=False)
        self.algorithm: Any = _in_its_project(self.experiment.algorithm)
        self.spaces = Spaces.from_json(self.summary["spaces"])
        tasks = zip(self.experiment.settings.env, self.summary["max_episode_steps"], strict=True)
        self.env = Env(
            [
                Copies(label(e), Blank(self.spaces, n, e.info), e.num_envs, info=e.info)
                for e, n in tasks
            ]
        )
        self._cfg = self.experiment.run_config(self.env)

        folder = checkpoint_folder(self.path, self.summary)
        newest, _ = next(checkpoints.whole_ones(folder), (None, None))
        if newest is None:
            raise InputError(
                f"{folder} holds no whole checkpoint. Train, or resume, until one is saved."
            )
        try:
            self._like = self._agent_shapes()
        except (ImportError, OSError) as error:
            file = Path(self.algorithm.__file__)
            raise self.explained(f"{file}: init() failed. {describe(error, file)}") from error
        options = dict.fromkeys(options_of(self._cfg), np.float32(0))
        like = {"agent": self._like, "options": options}
        if checkpoint == "last":
            self._stored = arrays.read(newest, like)
        else:
            self._stored = arrays.read(newest, {"best": like | {"score": np.float32(0)}})["best"]

    def explained(self, failure: str) -> InputError:
        """A failure of the run's own code, with what the run lacks."""
        return InputError(failure + StoredProject(self.path).advice(failure))

    def _agent_shapes(self) -> Any:
        # With a small buffer, as the run's own may not fit on the machine that loads its policy.
        cfg, key = self._cfg, jax.eval_shape(jax.random.key, 0)
        enough = max(
            cfg.steps_per_epoch, self.env.num_envs * max(self.summary["max_episode_steps"])
        )
        cfg = cfg.replace(buffer=cfg.buffer.replace(capacity=min(cfg.buffer.capacity or 1, enough)))
        return jax.eval_shape(partial(self.algorithm.init, cfg, self.env), key, key).agent

    def index(self, member: int | None) -> int:
        """`member`, checked; or for None, the best one."""
        count = len(self.summary["members"])
        if member is None:
            return records.winner_of(self.summary) or 0
        if (
            isinstance(member, bool)
            or not isinstance(member, int | np.integer)
            or not 0 <= member < count
        ):
            raise InputError(f"{self.path} has no member {member!r}. Choose from 0 to {count - 1}.")
        return int(member)

    def member(self, member: int | None, or_earlier: bool = True) -> tuple[RunConfig, Any]:
        """One member's `cfg` and `agent`.

        Without `or_earlier`, one that diverged is refused even if it was sound when this was saved.
        """
        index = self.index(member)
        if "score" in self._stored and self._stored["score"][index, 0] == -np.inf:
            raise InputError(
                f"{self.path}: member {index} has not been evaluated, so it has no best."
            )
        options = {name: float(x[index].flat[0]) for name, x in self._stored["options"].items()}
        agent = jax.tree.map(
            lambda x, like: arrays.typed(jnp.asarray(x[index, 0]), like),
            self._stored["agent"],
            self._like,
        )
        if self.summary["members"][index]["status"] == "diverged" and not (
            or_earlier and is_finite(agent)  # NaN weights would still pick actions
        ):
            raise InputError(
                f"{self.path}: member {index} diverged. Choose another, or its best agent, with "
                '--checkpoint best or checkpoint="best".'
            )
        return with_options(self._cfg, options), agent

    def act(self, cfg: RunConfig, agent: Any, obs: Any, mask: Any, memory: Any) -> tuple[Any, Any]:
        """The greedy actions for a batch and the next memory, from and to the task's own form."""
        obs = self.spaces.encode(filled(self.spaces.observation, obs))
        action, memory = self.algorithm.act(cfg, self.env, agent, obs, mask, memory, None)
        return self.spaces.scale(action), memory


class Policy:
    """A greedy policy. Its methods take one observation or a batch, in the environment's units."""

    def __init__(self, saved: SavedRun, member: int | None) -> None:
        self._algorithm, self._env, self._spaces = saved.algorithm, saved.env, saved.spaces
        self._cfg, self._agent = saved.member(member)
        self._recurrent = hasattr(saved.algorithm, "initial_memory")
        act = partial(saved.act, self._cfg)
        self._compiled = {"act": jax.jit(act), "value": jax.jit(self._value)}
        needs = needs_of(saved.algorithm, self._cfg)
        both = needs.actor_obs and needs.critic_obs and (*needs.actor_obs, *needs.critic_obs)
        self._needed = {"act": needs.actor_obs, "value": both}  # observation keys; None is all
        self._is_hosted = any(_is_hosted(env.backend) for env in saved.experiment.settings.env)

    @property
    def agent(self) -> Any:
        """The algorithm's `Agent` for this member: its weights and normalisers."""
        return self._agent

    def __call__(self, obs: Any, mask: Any = None) -> Any:
        """The greedy action. Without a mask, every action counts as legal."""
        if self._recurrent:
            raise InputError(
                "this policy is recurrent. Use: action, memory = policy.step(obs, mask, memory)"
            )
        return self.step(obs, mask)[0]

    def step(self, obs: Any, mask: Any = None, memory: Any = None) -> tuple[Any, Any]:
        """The greedy action and the next memory. Start each episode with `memory=None`."""
        action, memory = self._apply("act", obs, mask, memory)
        return jax.tree.map(_for_python, action) if self._is_hosted else action, memory

    def value(self, obs: Any, mask: Any = None, memory: Any = None) -> jax.Array:
        """The critic's estimate of the discounted return, in the environment's reward."""
        return self._apply("value", obs, mask, memory)

    def _value(self, agent: Any, obs: Any, mask: Any, memory: Any) -> jax.Array:
        obs = self._spaces.encode(filled(self._spaces.observation, obs))
        return self._algorithm.value(self._cfg, self._env, agent, obs, mask, memory)

    def _apply(self, name: str, obs: Any, mask: Any, memory: Any) -> Any:
        reader = "value()" if name == "value" else "the policy"
        obs, lead = read_obs(self._spaces.observation, obs, self._needed[name], reader)
        mask, count = read_mask(self._spaces, mask, lead), lead[0] if lead else 1
        if not lead:
            obs, mask, memory = jax.tree.map(lambda x: jnp.asarray(x)[None], (obs, mask, memory))
        if memory is None:
            memory = first_memory(self._algorithm, self._cfg, count)
        result = self._compiled[name](self._agent, obs, mask, memory)
        return result if lead else jax.tree.map(lambda x: x[0], result)


def _is_hosted(suite: str) -> bool:
    with contextlib.suppress(InputError):  # a policy loads even where its suite does not
        return getattr(adapter(suite), "HOSTED", False)
    return False


def _for_python(action: jax.Array) -> Any:
    """In NumPy, as an environment that is written in Python may refuse JAX's arrays."""
    return action if isinstance(action, jax.core.Tracer) else np.array(action)[()]


def load_policy(
    run: str | Path, member: int | None = None, *, checkpoint: Which = "last"
) -> Policy:
    """Load a run's greedy policy. This runs Python files in the run directory.

    Args:
        member: Which member; None for the best.
        checkpoint: `last`, or `best` for the agent with the member's highest evaluation.
    """
    return Policy(SavedRun(run, checkpoint), member)
