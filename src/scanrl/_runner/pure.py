"""What `scanrl.make_train` returns: a run as a function of a key and some options."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._config.experiment import Experiment
from scanrl._config.sizes import split_problems
from scanrl._config.traced import TracedOptions
from scanrl._core.algorithm.contract import DATA, device_count, device_gather, device_index
from scanrl._core.env import evaluation
from scanrl._core.env.env import Env, is_python, spaces_of
from scanrl._core.errors import InputError
from scanrl._core.options.settings import RunConfig
from scanrl._core.replay import offload
from scanrl._core.training.loop import Columns, train_member, without_returns
from scanrl._core.training.member import Member
from scanrl._core.training.timetable import Timetable
from scanrl._core.trees import first_change, is_finite, is_key
from scanrl._runner.policy.policy import Actor, Policy, in_its_project
from scanrl._runner.store import warm_start
from scanrl._speed.loops import differentiable
from scanrl._speed.tracing import varies

Options = Mapping[str, Any] | None
_USE_TRAIN = "Use scanrl.train."


def refuse_impure(experiment: Experiment, env: Env | None) -> None:
    """Refuse what only the runner can do. `env` is None until it has been built."""
    settings = experiment.settings
    if experiment.workflow:
        why = f"PBT trains a population, and this function trains one member. {_USE_TRAIN}"
    elif experiment.acting.rollout_mode == "async":
        why = f"policy.rollout_mode=async overlaps two programs, and this is one. {_USE_TRAIN}"
    elif settings.sweep:
        why = (
            "this config has a sweep, and the function trains one member. Set sweep=null, and map "
            "it over options with jax.vmap."
        )
    elif len(experiment.members()) > 1:
        why = (
            "this config has several seeds, and the function trains one. Set num_seeds=1, and map "
            "it over keys with jax.vmap."
        )
    elif settings.cluster.coordinator_address:
        why = (
            "cluster.coordinator_address: call jax.distributed.initialize yourself, and remove it."
        )
    elif env and is_python(env):
        why = (
            f"Python steps the environments of {settings.env[0].backend}, so training on them is "
            f"not a pure function. {_USE_TRAIN}"
        )
    elif env and offload.is_wanted(settings.buffer):
        why = f"buffer.storage.device=cpu keeps replay outside the device. {_USE_TRAIN}"
    else:
        return
    raise InputError(f"make_train: {why}")


class Train:
    """`agent, metrics = train(key, options)`, for use under `jit`, `vmap`, `grad` and `shard_map`.

    `options` gives values for tunable options, named as in `sweep`, and for `env.init_params.NAME`.
    """

    def __init__(
        self, experiment: Experiment, cfg: RunConfig, env: Env, options: TracedOptions
    ) -> None:
        self._experiment, self._cfg, self._env, self._options = experiment, cfg, env, options
        self._algorithm = in_its_project(experiment.algorithm)
        self._timetable, self._source = Timetable(cfg), None
        if origin := warm_start.wanted(experiment):
            given = cfg, env, self._agent_shapes
            self._source = warm_start.load_source(origin, experiment, *given)

        self._whole_run = differentiable(jax.jit(self._train))
        self._episodes = functools.cache(self._player)

    def __call__(self, key: jax.Array, options: Options = None) -> tuple[Any, Columns]:
        """The trained agent, and each column of `metrics.jsonl` with NaN for null.

        `jax.random.key(s)` follows the command's `seed=s`.
        """
        given = _one_key(key), self._options.read(options)
        if any(map(varies, jax.tree.leaves((given, device_index())))):
            raise InputError("train: give jax.shard_map the argument check_vma=False.")
        self._check_split()
        return self._whole_run(*given)

    def evaluate(
        self, agent: Any, key: jax.Array, episodes: int, options: Options = None
    ) -> jax.Array:
        """Each greedy episode's return: [episodes], or for a mix of tasks [tasks, episodes]."""
        if isinstance(episodes, bool) or not isinstance(episodes, int | np.integer) or episodes < 1:
            raise InputError(
                f"evaluate: episodes is {episodes!r:.60}. Give a Python integer of 1 or more; "
                "under jax.jit, make it static."
            )
        self._require_one(agent, "evaluate", "Map evaluate over several with jax.vmap")
        return self._episodes(int(episodes))(agent, _one_key(key), self._options.read(options))

    def policy(self, agent: Any, options: Options = None) -> Policy:
        """The greedy policy of one agent, as `load_policy` gives it."""
        self._require_one(agent, "policy", "Take one, as in jax.tree.map(lambda x: x[0], agents)")
        values = self._last_scheduled | self._options.read(options, has_task=False)
        return Policy(self._actor, self._options.config(values), agent)

    def _train(self, key: jax.Array, values: dict[str, jax.Array]) -> tuple[Any, Columns]:
        key, values = _of_one_member(key, values)
        member = Member(self._algorithm, self._options.env(values))
        first_agent = self._source.put_in if self._source else lambda fresh: fresh
        cfg = self._options.config(values)
        agent, columns = train_member(member, cfg, self._timetable, key, first_agent)
        return agent, without_returns(columns, ~is_finite(values))

    def _player(self, episodes: int) -> Callable[..., jax.Array]:
        @jax.jit
        def play(agent: Any, key: jax.Array, values: dict[str, jax.Array]) -> jax.Array:
            cfg, env = (
                self._options.config(self._last_scheduled | values),
                self._options.env(values),
            )
            returns = evaluation.evaluate(self._algorithm, cfg, env, agent, key, episodes).returns
            returns = jnp.where(is_finite((agent, values)), returns, jnp.nan)
            return returns[0] if len(returns) == 1 else returns

        return differentiable(play)

    @property
    def _last_scheduled(self) -> dict[str, Any]:
        return self._timetable.scheduled(self._timetable.last - 1)

    @functools.cached_property
    def _actor(self) -> Actor:
        return Actor(self._experiment, self._cfg, self._env, spaces_of(self._env))

    @functools.cached_property
    def _agent_shapes(self) -> Any:
        return jax.eval_shape(Member(self._algorithm, self._env).init, self._cfg, 0).agent

    def _require_one(self, agent: Any, method: str, fix: str) -> None:
        def shape(x: Any) -> str:
            return "missing" if x is None else f"of shape {list(np.shape(x))}"

        if change := first_change(self._agent_shapes, agent, shape):
            path, wanted, found = change
            if "missing" in (wanted, found):
                fix = "Give the first of the two values that train returns"
            raise InputError(
                f"{method}: agent{path} is {found}, where one agent's is {wanted}. {fix}."
            )

    def _check_split(self) -> None:
        settings, count = self._experiment.settings, device_count()
        if (wanted := settings.cluster.train_worker_num) not in (1, "auto", count):
            raise InputError(
                f"cluster.train_worker_num is {wanted}. Call train under a jax.shard_map whose "
                f"axis {DATA!r} has that many devices, or remove the key."
            )
        for key, why in split_problems(settings, count).items():
            raise InputError(f"{key}: {why} Here the mesh's axis {DATA!r} sets their number.")


def _of_one_member(key: jax.Array, values: dict[str, jax.Array]) -> tuple[jax.Array, Any]:
    """The devices along `data` take the first one's key. An option in which they differ is NaN."""
    if device_count() == 1:
        return key, values
    bits, each = device_gather(jax.tree.map(lambda x: x[None], (jax.random.key_data(key), values)))
    values = {name: jnp.where((x == x[0]).all(), x[0], jnp.nan) for name, x in each.items()}
    return jax.random.wrap_key_data(bits[0], impl=jax.random.key_impl(key)), values


def _one_key(key: Any) -> jax.Array:
    """A typed key, also from the pair of integers that `jax.random.PRNGKey` gives."""
    shape, dtype = getattr(key, "shape", ()), getattr(key, "dtype", None)
    if dtype == jnp.uint32 and shape == (2,):
        return jax.random.wrap_key_data(key)
    if shape or not is_key(key):
        found = f"{dtype}{list(shape)}" if dtype else f"a {type(key).__name__}"
        raise InputError(
            f"key is {found}. Give one, such as jax.random.key(0), and use jax.vmap for several."
        )
    return key
