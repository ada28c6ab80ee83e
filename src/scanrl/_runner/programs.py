"""The few compiled programs of a run, and the arrays that pass between them."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._config.experiment import Experiment
from scanrl._core.algorithm.contract import Metrics, State
from scanrl._core.algorithm.population import Options, Population, Round
from scanrl._core.env.env import is_python, vector_envs_of
from scanrl._core.env.evaluation import LONG_EPISODE
from scanrl._core.errors import InputError
from scanrl._core.options.settings import RunConfig, options_of
from scanrl._core.replay import offload
from scanrl._core.replay.frames import size_of
from scanrl._core.training.member import RETURN, Evaluation, Stream, cleared, key_for, ranked_return
from scanrl._core.trees import where
from scanrl._runner import reuse
from scanrl._runner.executor import Executor
from scanrl._runner.memory import results_of, sharding_for
from scanrl._runner.population import play_round
from scanrl._runner.reuse import Program
from scanrl._runner.store import checkpoints
from scanrl._speed import cpu
from scanrl._speed.tracing import form, strong

INT = jax.ShapeDtypeStruct((), jnp.int32)
_EVALUATING = ("begin", "evaluate")


class Best(NamedTuple):
    """Each member's best agent so far, by evaluation. All are [slots, data, ...]."""

    agent: Any
    options: Options
    score: jax.Array
    epoch: jax.Array


class Carry(NamedTuple):
    """Every array that a run needs to go on. A checkpoint stores these by their paths."""

    agent: Any
    worker: Any
    options: Options  # [members]
    best: Best
    metrics: Metrics  # since the last logged row
    memory: Any  # a workflow's own, [populations, ...]; None unless it has `first_memory`
    flight: Any = None  # with async rollouts, what is under way


class Programs:
    """Traced on this thread and compiled on others, so that the two overlap.

    Programs that return a `Carry` donate the one passed in.
    """

    def __init__(self, experiment: Experiment, executor: Executor) -> None:
        self._workflow: Any = experiment.workflow
        self._pbt, self._executor = experiment.pbt, executor
        self.scored_by = RETURN  # what ranks a workflow's round; known once that is traced
        self._is_debugging, members = experiment.settings.debug, experiment.members()
        is_deterministic = experiment.settings.cluster.deterministic
        self._required = {"xla_gpu_deterministic_ops": True} if is_deterministic else {}
        self._seeds = np.array([seed for seed, _ in members], np.uint32)
        self._options = {
            name: np.array([swept.get(name, value) for _, swept in members], np.float32)
            for name, value in options_of(executor.cfg).items()
        }
        spread, everywhere = executor.spread, executor.everywhere
        self._layout = Carry(spread, spread, everywhere, spread, spread, everywhere)  # type: ignore[arg-type]
        # Processes tune a GPU's kernels together, so they must all compile in the same order.
        self._compilers = ThreadPoolExecutor(2 if jax.process_count() == 1 else 1)
        self._compiled: dict[str, Future[Program]] = {}
        self._foreign: dict[str, Any] = {}  # for an earlier run's programs, our results' treedefs
        self._hosts: dict[str, Executor] = {}  # on whose devices each program runs
        self._common: dict[Executor, Any] = {}  # on each one's devices
        self._put_off: list[Callable[[], None]] = []
        self._eager: dict[str, Callable[..., Any]] = {}
        self.time_limit = max(
            vector.task.max_episode_steps for vector in vector_envs_of(executor.env)
        )
        self.shapes = self._describe()

    def _describe(self) -> Carry:
        """Trace `init`, and return the shapes and places of what it makes."""
        executor = self._executor
        first = self._start("init", self._init, self._layout, self._options)
        with jax.disable_jit(False):
            metrics = jax.eval_shape(executor.no_metrics, State(*first[:2]), first.options)
        return Carry(*map(placed, first._replace(metrics=metrics), self._layout))

    def compile(
        self, meanwhile: Callable[[], None] = lambda: None, evaluation: bool = True
    ) -> None:
        """Returns when training can start. Evaluation may still be compiling.

        Training goes first, as after an edit it is all that is not in the cache.
        """
        self._start_training()
        for submit in self._put_off:
            submit()
        if evaluation:
            self._start_evaluation()
        self._compilers.shutdown(wait=jax.process_count() > 1)
        checkpoints.preload()  # this thread has nothing else to do
        meanwhile()
        for name in self._training_names:
            self.compiled(name)

    def _start_evaluation(self) -> None:
        spread, carry, plays = self._executor.spread, _evaluated(self.shapes), None
        if self.time_limit > LONG_EPISODE:
            plays = self._start("begin", self._begin, spread, carry.options, INT, INT)
        out = (self._layout, spread, spread)
        self._start("evaluate", self._evaluate, out, carry, placed(plays, spread), *[INT] * 3)

    def _start_training(self) -> None:
        spread, everywhere, carry = self._executor.spread, self._executor.everywhere, self.shapes
        if self._workflow:
            self._start("train", self._round, (self._layout, everywhere), carry, INT)
        else:
            self._start("train", self._train, (self._layout, spread), carry, *[INT] * 3)

    def _start(
        self,
        name: str,
        program: Callable[..., Any],
        out: Any,
        *args: Any,
        on: Executor | None = None,
        consumes: bool = False,
    ) -> Any:
        """Trace a program and start to compile it. Returns the shapes of its results.

        It runs `on` an executor's devices, by default the run's own, and with `consumes`
        donates `args[0]`.
        """
        executor = on or self._executor

        def run(given: tuple[jax.Array, Any], *args: Any) -> Any:
            return program(executor.with_traced(seeds=given[0], **given[1]), *args)

        given = self._seeds, placed(executor.common, executor.everywhere)
        self._hosts[name] = executor
        run.__name__ = name
        donated = (1,) if consumes or isinstance(args[0], Carry) else ()
        results = None
        if offload.is_wanted(executor.cfg.buffer, executor.devices[0].platform):
            results = results_of(run, out, given, *args)
            out = jax.tree.map(lambda x: x.sharding, results)
        jitted = jax.jit(run, out_shardings=out, donate_argnums=donated)
        with jax.disable_jit(False):
            traced = jitted.trace(given, *args)
        platform, once = executor.mesh.devices.flat[0].platform, name in ("init", "open")

        def compile(lowered: jax.stages.Lowered) -> Program:
            program = Program(cpu.compile(lowered, platform, once, **self._required))
            if name not in _EVALUATING:
                _ = program.memory  # which takes long enough to be worth this thread
            return program

        def anew() -> Future[Program]:
            return self._compilers.submit(compile, traced.lower())

        def submit() -> None:
            if not reuse.is_wanted() or is_python(executor.env):  # those belong to one run
                self._compiled[name] = anew()
                return
            options = name, cpu.options(platform, once), self._required
            key = reuse.key_of(traced, (given, *args), out, options)
            if kept := reuse.kept(key):
                self._foreign[name] = jax.tree.structure(traced.out_info)
            self._compiled[name] = kept or reuse.keep(key, anew())

        if jax.config.values["jax_disable_jit"]:
            self._eager[name] = lambda *args: jax.device_put(run(*args), out)
        elif once:
            self._put_off.append(submit)
        else:
            submit()
        return results or traced.out_info

    @property
    def names(self) -> list[str]:
        return list(self._compiled)

    @property
    def _training_names(self) -> list[str]:
        return [name for name in self.names if name not in _EVALUATING]

    def compiled(self, name: str) -> Any:
        return self._eager.get(name) or self._compiled[name].result().compiled

    def call(self, name: str, *args: Any) -> Any:
        host = self._hosts[name]

        def put(x: np.ndarray) -> jax.Array:
            return jax.make_array_from_callback(x.shape, host.everywhere, x.__getitem__)

        if host not in self._common:
            self._common[host] = jax.tree.map(put, host.common)
        given = (self._seeds, self._common[host]), *args
        if name in self._foreign:
            return self._compiled[name].result().call_as(self._foreign[name], *given)
        return self.compiled(name)(*given)

    def scratch_bytes(self, on_host: bool = False) -> int:
        """The most that a program needs on one device, beyond the state."""
        # Evaluation is waited for only if it has so many episodes that it may need the most.
        cfg = self._executor.cfg
        is_large = cfg.train.eval_episodes > max(cfg.steps_per_epoch, cfg.train.batch_size)
        names = self.names if is_large else self._training_names
        analyses = [self._compiled[name].result().memory for name in names]
        sizes = (
            a.host_temp_size_in_bytes if on_host else a.temp_size_in_bytes for a in analyses if a
        )
        data = 0 if on_host else size_of(self._executor.dataset)
        return max(sizes, default=0) + data

    def init(self) -> Carry:
        carry = self.call("init", self._options)
        return carry._replace(metrics=jax.tree.map(_filled, self.shapes.metrics))

    def train(
        self, carry: Carry, start: int, stop: int, ends_row: bool
    ) -> tuple[Carry, tuple[Metrics, jax.Array]]:
        """Also returns the row's metrics so far and whether each agent is finite: [slots, data]."""
        return self.call("train", carry, *map(np.int32, (start, stop, ends_row)))

    def with_values(self, carry: Carry, values: dict[str, float]) -> Carry:
        """With these options the same in every member."""
        new = {name: _filled(self.shapes.options[name], x) for name, x in values.items()}
        return carry._replace(options=carry.options | new)

    def round(self, carry: Carry, index: int) -> tuple[Carry, tuple[Any, ...]]:
        """One round of a workflow. Also returns each member's score, parent and further columns."""
        return self.call("train", carry, np.int32(index))

    def evaluate(
        self, carry: Carry, plays: Any, stream: Stream, epoch: int, until: int
    ) -> tuple[Carry, Any, Evaluation]:
        """Play from the start, or from `plays`. The outcome's arrays are [slots, data, ...].

        Where episodes can be long, this stops near step `until`, and returns where to go on from.
        """
        when = np.int32(stream), np.int32(epoch)
        if self.time_limit > LONG_EPISODE and plays is None:
            plays = self.call("begin", carry.options, *when)
        given = _evaluated(carry), plays, *when, np.int32(until)
        own, plays, outcome = self.call("evaluate", *given)
        return carry._replace(agent=own.agent, options=own.options, best=own.best), plays, outcome

    def _init(self, executor: Executor, options: Options) -> Carry:
        def first(seed: jax.Array) -> tuple[Options, Any]:
            key, memory = partial(key_for, seed, Stream.FIRST_OPTIONS), None
            if hasattr(self._workflow, "first_memory"):
                memory = strong(self._workflow.first_memory(self._pbt, key(1)))
            return self._workflow.first_options(self._pbt, key(0)), memory

        memory = None
        if self._workflow:
            drawn, memory = jax.vmap(first)(self._first_seeds(executor))
            options = options | jax.tree.map(jnp.ravel, drawn)
        agent, worker = executor.init(options)
        lowest = jnp.full(executor.size, -jnp.inf, jnp.float32)
        best = Best(
            agent, *_per_slot(executor, (options, lowest, jnp.zeros_like(lowest, jnp.int32)))
        )
        return Carry(agent, worker, options, best, {}, memory)

    def _first_seeds(self, executor: Executor) -> jax.Array:
        """Of each population."""
        return executor.seeds[:: self._pbt.pop_size]

    def _evaluating(self, executor: Executor) -> Executor:
        """A population's members play the same episodes, so that they can be compared."""
        if not self._workflow:
            return executor
        return executor.with_traced(seeds=self._first_seeds(executor).repeat(self._pbt.pop_size))

    def _train(self, executor: Executor, carry: Carry, start: Any, stop: Any, ends_row: Any) -> Any:
        state = State(carry.agent, carry.worker)
        state, metrics = executor.advance(state, carry.metrics, carry.options, start, stop)
        carry = carry._replace(agent=state.agent, worker=state.worker, metrics=metrics)
        return self._ended(executor, carry, ends_row)

    def _ended(self, executor: Executor, carry: Carry, ends_row: Any) -> Any:
        row = carry.metrics, executor.finite(carry.agent, carry.options)
        return carry._replace(metrics=cleared(carry.metrics, ends_row)), row

    def _round(self, executor: Executor, carry: Carry, index: jax.Array) -> Any:
        def iterate(population: Population, *rest: Any) -> tuple[Round, Any]:
            *given, before = rest
            if not hasattr(self._workflow, "first_memory"):
                return self._workflow.iterate(self._pbt, population, *given, index), None
            result, memory = self._workflow.iterate(self._pbt, population, *given, index, before)
            if form(memory := strong(memory)) != form(before):
                raise InputError(
                    f"{self._workflow.__file__}: iterate must return its memory with the "
                    "structure, shapes and dtypes that first_memory gave it."
                )
            return result, memory

        keys = jax.vmap(lambda x: key_for(x, Stream.ROUND, index))(self._first_seeds(executor))
        given = State(carry.agent, carry.worker), carry.options, keys, carry.memory
        result, memory, columns, self.scored_by = play_round(executor, iterate, *given)
        carry = Carry(*result.state, result.options, carry.best, result.metrics, memory)
        scores = _per_slot(executor, result.scores[result.parent])
        epoch = (index + 1) * self._pbt.workflow_steps_per_iter
        return _keep_best(executor, carry, scores, epoch), (result.scores, result.parent, columns)

    def _begin(self, executor: Executor, options: Options, stream: Any, epoch: Any) -> Any:
        def begin(cfg: RunConfig, seed: jax.Array, _: None, stream: Any, epoch: Any) -> Any:
            return executor.member.begin(cfg, key_for(seed, stream, epoch), bool(self._workflow))

        return self._evaluating(executor).over(begin, options, None, stream, epoch)

    def _evaluate(
        self, executor: Executor, carry: Carry, plays: Any, stream: Any, epoch: Any, until: Any
    ) -> Any:
        def play(
            cfg: RunConfig, seed: jax.Array, own: Any, stream: Any, epoch: Any, until: Any
        ) -> Any:
            key = key_for(seed, stream, epoch)
            first = own[1] or executor.member.begin(cfg, key, bool(self._workflow))
            later, outcome = executor.member.play(cfg, own[0], key, first, until)
            return plays and later, outcome

        own, executor = (carry.agent, plays), self._evaluating(executor)
        later, outcome = executor.over(play, carry.options, own, stream, epoch, until)
        counts = (stream == Stream.EVALUATE) & ~outcome.playing
        scores = jnp.where(counts, ranked_return(executor.cfg, executor.env, outcome), jnp.nan)
        return _keep_best(executor, carry, scores, epoch), later, outcome


def _evaluated(carry: Carry) -> Carry:
    """The part that evaluation is given. Its program then outlasts changes to the rest."""
    return Carry(carry.agent, None, carry.options, carry.best, {}, None)


def _keep_best(executor: Executor, carry: Carry, scores: jax.Array, epoch: Any) -> Carry:
    options = _per_slot(executor, carry.options)
    now = Best(
        carry.agent, options, scores.astype(jnp.float32), jnp.full(scores.shape, epoch, jnp.int32)
    )
    return carry._replace(best=where(scores >= carry.best.score, now, carry.best))


def _per_slot(executor: Executor, tree: Any) -> Any:
    shape = (executor.slots, executor.mesh.devices.shape[1])

    def spread(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(executor.padded(x)[:, None], shape + x.shape[1:])

    return jax.tree.map(spread, tree)


def placed(tree: Any, sharding: Any) -> Any:
    def place(x: Any) -> Any:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding_for(x, sharding))

    return jax.tree.map(place, tree)


def _filled(like: Any, value: float = 0) -> jax.Array:
    whole = np.full(like.shape, value, like.dtype)
    return jax.make_array_from_callback(like.shape, like.sharding, whole.__getitem__)
