"""Trained policies, loaded from a run directory without building its environment."""

import copy
import inspect
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._config.checks import needs_of
from scanrl._config.experiment import Experiment
from scanrl._core.env.adapter import StubTask
from scanrl._core.env.env import Env, spaces_of
from scanrl._core.env.evaluation import first_memory, has_memory, with_random_data
from scanrl._core.env.spaces import MASK_KEY, Spaces
from scanrl._core.errors import InputError, brief, describe
from scanrl._core.options.settings import RunConfig, Which, options_of, with_options
from scanrl._core.trees import is_key
from scanrl._runner.policy.calls import Call, Caller, Programs, form_of, only_converts
from scanrl._runner.policy.history import with_history
from scanrl._runner.policy.observations import (
    as_jax,
    filled,
    legal_actions,
    only,
    read_mask,
    read_obs,
)
from scanrl._runner.policy.roles import (
    by_role,
    for_one_role,
    in_own_spaces,
    require_one_space,
    roles_in,
)
from scanrl._runner.store import arrays, upgrade
from scanrl._runner.store.directory import StoredAgents
from scanrl._runner.store.resume import load_experiment
from scanrl._runner.store.stored_project import StoredProject
from scanrl._speed.jax_internals import inputs_read
from scanrl._tasks.checked import CheckedVectorEnv
from scanrl._tasks.project.loading import entry_of
from scanrl._tasks.shown import StubEnv
from scanrl._tasks.suites import is_python_suite
from scanrl._tasks.user_tasks import is_own, label

_MOST_FORMS = 64  # that a policy remembers, as lists can mix integers and floats in many ways


def in_its_project(algorithm: Any) -> Any:
    """An algorithm whose functions find its files whenever they come to be traced."""
    project = entry_of(Path(algorithm.__file__)).project
    if not (project.cwd or project.tops):
        return algorithm
    functions = inspect.getmembers(algorithm, inspect.isfunction)
    return SimpleNamespace(**vars(algorithm) | {k: project.entered()(f) for k, f in functions})


def require_sampling(algorithm: Any, act: Callable[[jax.Array], Any], key: jax.Array) -> None:
    """Refuse to sample from a file whose actions, `act(key)`, do not depend on the key."""
    if not inputs_read(jax.make_jaxpr(act)(key).jaxpr)[-1]:
        raise InputError(
            f"{algorithm.__file__} makes no use of a key when it acts, so this policy cannot be "
            "sampled. Let it play greedily."
        )


class Actor:
    """What an algorithm needs to act on a task's own observations, apart from an agent."""

    def __init__(self, experiment: Experiment, cfg: RunConfig, env: Env, spaces: Spaces) -> None:
        self.experiment, self.env, self.spaces = experiment, env, spaces
        self._cfg = cfg.replace(dataset=None)
        self.algorithm: Any = in_its_project(experiment.algorithm)
        unpadded = in_own_spaces(self.algorithm, spaces_of(env), spaces)
        self.standalone = with_history(unpadded, spaces)  # for use without `Env`
        self._of_roles: dict[str, Actor] = {}
        # All policies of a run share these, so that a new agent compiles nothing.
        self.programs = {
            (name, is_batch): Programs(partial(self._answer, method, is_batch))
            for name, method in (("act", self.act), ("value", self.value))
            for is_batch in (False, True)
        }

    def for_role(self, role: str) -> "Actor":
        if role not in self._of_roles:
            self._of_roles[role] = Actor(self.experiment, self._cfg, *for_one_role(self.env, role))
        return self._of_roles[role]

    def _answer(self, method: Callable[..., Any], is_batch: bool, weights: Any, inputs: Any) -> Any:
        """`act` or `value`, of what `read_obs` and `read_mask` give, a memory and a key."""
        options, agent = weights
        cfg = with_options(self._cfg, options)
        *rows, key = inputs
        obs, mask, memory = rows if is_batch else jax.tree.map(lambda x: x[None], rows)
        method = method if key is None else partial(method, key=key)
        count = len(jax.tree.leaves(obs)[0])
        if memory is None:
            memory = first_memory(self.standalone, cfg, count)
        result = method(cfg, agent, obs, legal_actions(self.spaces, mask, count), memory)
        return result if is_batch else jax.tree.map(lambda x: x[0], result)

    def act(
        self, cfg: RunConfig, agent: Any, obs: Any, mask: Any, memory: Any, key: Any = None
    ) -> tuple[Any, Any]:
        """A batch's actions and the next memory, from and to the task's own form.

        They are greedy without a key.
        """
        act = partial(self.standalone.act, cfg, self.env, agent, *self.seen(obs, mask), memory)
        if key is not None:
            require_sampling(self.algorithm, lambda key: act(key)[0], key)
        action, memory = act(key)
        return self.spaces.scale(action), memory

    def value(self, cfg: RunConfig, agent: Any, obs: Any, mask: Any, memory: Any) -> jax.Array:
        return self.standalone.value(cfg, self.env, agent, *self.seen(obs, mask), memory)

    def seen(self, obs: Any, mask: Any) -> tuple[Any, Any]:
        """A batch's observations and masks as the algorithm takes them."""
        if self.spaces.mask_in_obs and MASK_KEY in obs:
            shown = jax.vmap(self.spaces.mask_of)(obs)
            mask = shown if mask is None else mask & shown
        return self.spaces.encode(filled(self.spaces.observation, obs)), mask

    def keys_read(self, keys: Collection[str] | None) -> Collection[str] | None:
        """Some keys of the observation, and its mask. None stands for all."""
        return sorted({*keys, MASK_KEY}) if keys and self.spaces.mask_in_obs else keys


class SavedRun(StoredAgents, Actor):
    """A run's algorithm, config and agents. `env` has the task's spaces but no dynamics."""

    def __init__(self, run: str | Path, checkpoint: Which = "last") -> None:
        StoredAgents.__init__(self, run, checkpoint)
        experiment = load_experiment(self.path / "config.yaml", check_tasks=False)
        spaces = Spaces.from_json(self.summary["spaces"])
        configs = experiment.settings.env
        rules = self.summary.get("info") or [config.info for config in configs]
        tasks = zip(configs, self.summary["max_episode_steps"], rules, strict=True)
        stubs = [
            CheckedVectorEnv(
                label(config), StubTask(spaces, limit, info), config.num_envs, info=info
            )
            for config, limit, info in tasks
        ]
        has_own = any(is_own(e.task) and not is_python_suite(e.backend) for e in configs)
        real = partial(upgrade.stored_env, configs, self.summary) if has_own else lambda: None
        env = StubEnv(stubs, configs, real)
        Actor.__init__(self, experiment, experiment.run_config(env), env, spaces)

        holder, _ = self.holder_of(checkpoint)
        try:
            self._like = self._agent_shapes()
        except (ImportError, OSError) as error:
            file = Path(self.algorithm.__file__)
            raise self.explained(
                f"{file}: init() failed. {describe(error, file)}", error
            ) from error
        self._checkpoint, self._stored = checkpoint, self._read(holder, checkpoint)

    def at(self, checkpoint: Which) -> "SavedRun":
        """The run with the agents of another checkpoint. Its code is not loaded again."""
        if checkpoint == self._checkpoint:
            return self
        other = copy.copy(self)
        other._checkpoint = checkpoint
        other._stored = self._read(self.holder_of(checkpoint)[0], checkpoint)
        return other

    def _read(self, holder: Path, checkpoint: Which) -> dict[str, Any]:
        options = {name: np.zeros_like(x, np.float32) for name, x in options_of(self._cfg).items()}
        like = {"agent": self._like, "options": options}
        if checkpoint == "best":
            return arrays.read(holder, {"best": like | {"score": np.float32(0)}})["best"]
        return arrays.read(holder, like)

    def explained(self, failure: str, error: BaseException) -> InputError:
        """A failure of the run's own code, with what the run lacks."""
        return InputError(failure + StoredProject(self.path).advice(error))

    def _agent_shapes(self) -> Any:
        # With a small buffer, as the run's own may not fit on the machine that loads its policy.
        cfg, key = self._cfg, jax.eval_shape(jax.random.key, 0)
        enough = max(
            cfg.steps_per_epoch, self.env.num_envs * max(self.summary["max_episode_steps"])
        )
        cfg = cfg.replace(buffer=cfg.buffer.replace(capacity=min(cfg.buffer.capacity or 1, enough)))

        def init(key: jax.Array) -> Any:
            return self.algorithm.init(with_random_data(cfg, self.env, key), self.env, key, key)

        return jax.eval_shape(init, key).agent

    def member(self, member: int | None, or_earlier: bool = True) -> tuple[RunConfig, Any]:
        """One member's `cfg` and `agent`.

        Without `or_earlier`, one that diverged is refused even if it was sound when this was saved.
        """
        index = self.index(member)
        place = (index, 0) if "score" in self._stored else index  # the best has each device's
        stored = {name: x[place] for name, x in self._stored["options"].items()}
        options = {name: x if x.ndim else float(x) for name, x in stored.items()}
        own = jax.tree.map(lambda x: x[index, 0], self._stored["agent"])
        floats = (x for x in jax.tree.leaves(own) if jnp.issubdtype(x.dtype, jnp.floating))
        is_sound = all(np.isfinite(x).all() for x in floats)  # in NumPy, which compiles nothing
        score = self._stored["score"][index, 0] if "score" in self._stored else None
        self.check_member(index, score, or_earlier and is_sound)  # NaNs act too
        agent = jax.tree.map(arrays.typed, jax.device_put(own), self._like)
        return with_options(self._cfg, options), agent


class Policy:
    """Its methods take one observation or a batch, in the environment's units.

    Actions are greedy, unless a JAX `key` is given to sample them with. A team's policy takes a row
    for each agent, or a dict by role or by agent, for which it returns dicts.
    """

    def __init__(self, actor: Actor, cfg: RunConfig, agent: Any) -> None:
        self._actor, self._cfg, self._spaces, self._agent = actor, cfg, actor.spaces, agent
        self._of_roles: dict[str, Policy] = {}
        options = {name: jnp.asarray(x, jnp.float32) for name, x in options_of(cfg).items()}
        weights = options, jax.tree.map(jnp.asarray, agent)
        self._callers = {key: Caller(x, weights) for key, x in actor.programs.items()}
        self._known: dict[Any, Call] = {}
        self._recurrent = has_memory(actor.standalone, cfg)
        needs = needs_of(actor.algorithm, cfg)
        both = needs.actor_obs and needs.critic_obs and (*needs.actor_obs, *needs.critic_obs)
        self._needed = {"act": actor.keys_read(needs.actor_obs), "value": actor.keys_read(both)}
        self._is_python = any(is_python_suite(env.backend) for env in actor.experiment.settings.env)

    @property
    def agent(self) -> Any:
        """The algorithm's `Agent` for this member: its weights and normalisers."""
        return self._agent

    def for_role(self, role: str) -> "Policy":
        """The policy of a team's agents in one role, in that role's own spaces."""
        if role not in self._of_roles:
            self._of_roles[role] = Policy(self._actor.for_role(role), self._cfg, self._agent)
        return self._of_roles[role]

    def __call__(self, obs: Any, mask: Any = None, *, key: Any = None) -> Any:
        """The action. Without a mask, every action is legal that `obs` allows."""
        if self._recurrent:
            raise InputError(
                f"this policy {'keeps a history' if self._spaces.history else 'is recurrent'}. "
                "Use: action, memory = policy.step(obs, mask, memory)"
            )
        return self.step(obs, mask, key=key)[0]

    def step(
        self, obs: Any, mask: Any = None, memory: Any = None, *, key: Any = None
    ) -> tuple[Any, Any]:
        """The action and the next memory. Start each episode with `memory=None`."""
        if roles := roles_in(obs, self._actor.env, self._spaces):
            each = by_role(partial(self._as_role, "act"), roles, obs, mask, memory, _read_key(key))
            actions, memories = ({name: x[i] for name, x in each.items()} for i in (0, 1))
            return actions, memories if self._recurrent else None
        require_one_space(self._actor.env, self._spaces)
        action, memory = self._apply("act", obs, mask, memory, key)
        if self._is_python:
            action = _for_python(action, self._spaces.box_dtype)
        return action, memory

    def value(self, obs: Any, mask: Any = None, memory: Any = None) -> Any:
        """The critic's estimate of the discounted return, in the environment's reward."""
        if roles := roles_in(obs, self._actor.env, self._spaces):
            return by_role(partial(self._as_role, "value"), roles, obs, mask, memory, None)
        return self._apply("value", obs, mask, memory, None)

    def _as_role(self, name: str, role: str, *given: Any) -> Any:
        return self.for_role(role)._apply(name, *given)

    def _apply(self, name: str, *given: Any) -> Any:
        """What the checks find depends on no value, so a form that has passed is not read again."""
        try:
            call = self._known.get(form := (name, form_of(given)))
        except (TypeError, ValueError):  # as for a dict whose keys cannot be sorted
            call = form = None
        if call:
            try:
                return call(given)
            except (OverflowError, ValueError):  # a number that its dtype cannot hold
                pass

        obs, mask, memory, key = given
        reader = "value()" if name == "value" else "the policy"
        obs, lead = read_obs(self._spaces.observation, obs, self._needed[name], reader)
        rows = obs, self._read_mask(mask, memory, lead), self._read_memory(memory, lead)
        inputs = *rows, _read_key(key)
        caller, count = self._callers[name, bool(lead)], lead[0] if lead else 1
        together = self._spaces.num_agents or 1
        if not count:
            return caller.for_no_rows((*rows, None), together)
        if lead and not caller.takes_whole(inputs, count):
            return caller.in_pieces(inputs, count, together)
        call = caller.call_for(inputs)
        if form and len(self._known) < _MOST_FORMS and only_converts(given, inputs):
            self._known[form] = call
        return call(inputs)

    def _read_mask(self, mask: Any, memory: Any, lead: tuple[int, ...]) -> Any:
        try:
            return read_mask(self._spaces, mask, lead)
        except InputError as error:
            if self._recurrent and memory is None:
                raise InputError(f"{error} If that is the memory, give it as memory=.") from None
            raise

    def _read_memory(self, memory: Any, lead: tuple[int, ...]) -> Any:
        if memory is None:
            return None
        if not self._recurrent:
            raise InputError("a memory was given, but this policy has none.")
        first = jax.eval_shape(partial(self._actor.standalone.initial_memory, self._cfg))
        wanted = [(*lead, *x.shape) for x in jax.tree.leaves(first)]
        memory = jax.tree.map(as_jax, memory)
        found = [jnp.shape(x) for x in jax.tree.leaves(memory)]
        structures = {jax.tree.structure(memory), jax.tree.structure(first)}
        if found != wanted or len(structures) > 1:
            raise InputError(
                f"memory has shapes {brief(str(found))}, where these observations need {wanted}. "
                "Give the memory that this policy's last step returned, or None to begin."
            )
        return memory


def _read_key(key: Any) -> jax.Array | None:
    """One of `jax.random.key`'s, also from one of `PRNGKey`'s."""
    if getattr(key, "dtype", None) == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(key)
    if key is None or (is_key(key) and not key.shape):
        return key
    given = f"{key.dtype}{list(key.shape)}" if hasattr(key, "shape") else f"a {type(key).__name__}"
    raise InputError(f"key is {given}. Give one key, also for a batch, as in jax.random.key(0).")


def _for_python(action: Any, dtype: str | None) -> Any:
    """In NumPy, as an environment that is written in Python may refuse JAX's arrays."""
    if isinstance(action, dict | tuple):
        return jax.tree.map(lambda x: _for_python(x, dtype), action)
    return action if isinstance(action, jax.core.Tracer) else np.array(action, dtype)[()]


def load_policy(
    run: str | Path, member: int | None = None, *, checkpoint: Which = "last"
) -> Policy:
    """Load a run's policy. This runs Python files in the run directory.

    Args:
        member: Which member; None for the best.
        checkpoint: `last`; `best`, for the agent with the member's highest evaluation; or an epoch
            that `train.keep_interval` kept.
    """
    saved = SavedRun(run, checkpoint)
    return Policy(saved, *saved.member(member))


class Greedy:
    """From an agent and a batch of `inputs` to the action and the next memory, which may be None.

    Its memory is the difference from the algorithm's first one, so that it starts as zeros.
    """

    def __init__(self, saved: Actor, cfg: RunConfig) -> None:
        self._saved, self._cfg, self.spaces = saved, cfg, saved.spaces
        self._first = first_memory(saved.standalone, cfg, 1)
        keys = saved.keys_read(needs_of(saved.algorithm, cfg).actor_obs)
        self.observation = only(saved.spaces.observation, keys)
        (batch,) = jax.export.symbolic_shape("batch")

        def batched(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((batch, *shape), dtype)

        # The shapes of its arguments, by name and in order.
        self.inputs = {"obs": jax.tree.map(lambda x: batched(x.shape, x.dtype), self.observation)}
        if saved.spaces.masked and not saved.spaces.mask_in_obs:
            self.inputs["mask"] = batched((saved.spaces.num_actions,), bool)
        if self._first is not None:
            memory = jax.tree.map(lambda x: batched(x.shape[1:], x.dtype), self._first)
            self.inputs["memory"] = _arrays(memory)

    def __call__(self, agent: Any, *arguments: Any) -> tuple[Any, Any]:
        given, first = dict(zip(self.inputs, arguments, strict=True)), self._first
        memory = jax.tree.unflatten(jax.tree.structure(first), jax.tree.leaves(given.get("memory")))
        memory = _shifted(jnp.add, memory, first)
        action, memory = self._saved.act(self._cfg, agent, given["obs"], given.get("mask"), memory)
        return action, None if first is None else _arrays(_shifted(jnp.subtract, memory, first))


def _shifted(shift: Any, memory: Any, by: Any) -> Any:
    return jax.tree.map(lambda x, y: x ^ y if y.dtype == bool else shift(x, y), memory, by)


def _arrays(memory: Any) -> Any:
    """One array or a tuple of them: an algorithm's own classes are unknown to the file's reader."""
    leaves = jax.tree.leaves(memory)
    return leaves[0] if len(leaves) == 1 else tuple(leaves)
