"""Checks that an algorithm file keeps the contract, whatever it learns."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from scanrl._config.acting import halves_problem
from scanrl._config.checks import needs_of
from scanrl._config.sizes import split_problems
from scanrl._core.algorithm.contract import DATA, MEMBER, State
from scanrl._core.env.env import Env, vector_envs_of
from scanrl._core.errors import InputError
from scanrl._core.options.settings import options_of
from scanrl._core.training.member import Stream, is_reserved
from scanrl._core.trees import by_path, first_change
from scanrl._runner.async_rollouts.actor_learner import ActorLearner
from scanrl._runner.executor import Executor
from scanrl._speed.tracing import strong
from scanrl._tools.check.subject import EPOCHS, Subject, ledger
from scanrl._tools.check.verdicts import Failure, Skip
from scanrl._tools.compiling import at_level

_FEW = 4  # epochs
_ACTIONS = 128  # so many that two keys will not give the same ones by chance


def shapes(subject: Subject) -> None:
    """Each function returns the structure, shapes and dtypes that the harness relies on."""
    _shapes(subject, (subject.init, subject.train, subject.look))
    if subject.discrete and subject.has_probes:
        _shapes(subject, [jax.jit(function) for function in subject.functions(masked=False)])


def _shapes(subject: Subject, programs: Sequence[Any]) -> None:
    arguments = _arguments(subject, programs[0])
    state = arguments[1][2]
    after, metrics = _pair("train", "(state, metrics)", programs[1].eval_shape(*arguments[1]))
    _alike("the state from train", state, after, "train must return the state as init made it.")
    _metrics({"episode_return": None} | metrics if subject.is_offline else metrics)

    *acted, value = programs[2].eval_shape(*arguments[2])
    env, count = subject.env(subject.table), subject.copies
    size = len(env.choices) if env.discrete else env.num_actions
    shape, kind = (count, size) if size else (count,), jnp.integer if env.discrete else jnp.floating
    for result in acted:
        action, memory = _pair("act", "(action, memory)", result)
        _batched("act", action, shape, kind)
        cause = "act must return memory like the one it was given, even if that is None."
        _alike("the memory from act", subject.memory(), memory, cause)
    _batched("value", value, (count,), jnp.floating)


def _arguments(subject: Subject, init: Any) -> list[tuple[Any, ...]]:
    """What to trace `init`, `train` and `look` with."""
    given, key = (subject.cfg, subject.table), subject.key(Stream.TRAIN)
    state = init.eval_shape(*given, key, key)
    if not isinstance(state, State):
        cause = "init must return scanrl.State(agent, worker)."
        raise Failure("a State from init", f"a {type(state).__name__}", cause)
    return [
        (*given, key, key),
        (*given, state, key, jnp.int32(0), jnp.int32(1)),
        (*given, state.agent, key, 0, subject.memory()),
    ]


def _pair(name: str, wanted: str, result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2 or isinstance(result, State):
        raise Failure(f"{wanted} from {name}", _show(result), "a return value is missing or extra.")
    return result[0], result[1]


def _show(x: Any) -> str:
    if hasattr(x, "dtype"):
        return f"{x.dtype}{list(x.shape)}"
    return "nothing" if x is None else f"a {type(x).__name__}"


def _alike(what: str, wanted: Any, got: Any, cause: str) -> None:
    if change := first_change(wanted, got, _show):
        path, was, now = change
        raise Failure(f"{was} at {path or 'the top'} of {what}", now, cause)


def _batched(name: str, x: Any, shape: tuple[int, ...], kind: Any) -> None:
    if getattr(x, "shape", None) != shape or not jnp.issubdtype(x.dtype, kind):
        raise Failure(
            f"{kind.__name__}{list(shape)} from {name}, for {shape[0]} observations",
            _show(x),
            "an axis is left over or missing, a cast is wrong, or the batch's size is assumed.",
        )


def _metrics(metrics: Any) -> None:
    if not isinstance(metrics, dict) or "episode_return" not in metrics:
        got = (
            f"only {', '.join(map(str, metrics))}" if metrics and isinstance(metrics, dict) else ""
        )
        cause = "the metrics from env.episode_metrics(envs) are not passed on."
        raise Failure("a dict of metrics that has episode_return", got or _show(metrics), cause)
    for name in filter(is_reserved, metrics):
        cause = f"scanrl writes that column itself, so training refuses it. Name it 'my_{name}'."
        raise Failure("metrics with names of their own", f"one named '{name}'", cause)
    for name, x in by_path(metrics).items():
        if x.shape:
            raise Failure(f"a scalar at metrics{name}", _show(x), "a mean or a sum is missing.")


def purity(subject: Subject) -> None:
    """Nothing calls back to the host, and tracing twice gives the same program."""
    arguments, file = _arguments(subject, subject.init), subject.algorithm.__file__
    programs = (subject.init, subject.train, subject.look)
    names = ("init", "train", "act and value")
    for name, old, new, given in zip(names, programs, subject.functions(), arguments, strict=True):
        first, second = (list(_steps(f.trace(*given).jaxpr)) for f in (old, jax.jit(new)))
        for equation, _ in first:
            if "callback" in equation.primitive.name or equation.primitive.name == "debug_print":
                raise Failure(
                    f"no call to the host in {name}",
                    f"{equation.primitive.name}{_line(equation, file)}",
                    "a print or callback is left in. It stalls the device and keeps the program "
                    "out of the compilation cache. Return a metric instead.",
                )
        for a, b in zip_longest(first, second, fillvalue=(None, None)):
            if a[1] != b[1]:
                raise Failure(
                    f"the same program each time that {name} is traced",
                    f"a different one{_line(a[0] or b[0], file)}",
                    "Python-side randomness (numpy.random, random), the clock or a changing "
                    "global. Its value is frozen into the program. Use the key and the state.",
                )


def _steps(jaxpr: Any) -> Iterator[tuple[Any, Any]]:
    """Each equation in and below a jaxpr, with its operation and the constants that it reads."""
    names = getattr(jaxpr, "jaxpr", jaxpr).constvars
    constants = dict(zip(map(id, names), getattr(jaxpr, "consts", ()), strict=False))
    for equation in jaxpr.eqns:
        read = [getattr(x, "val", constants.get(id(x))) for x in equation.invars]
        known = [_bytes(x) for x in read if x is not None]
        yield equation, (equation.primitive.name, known)
        for inner in jax.tree.leaves(dict(equation.params)):
            if hasattr(inner, "eqns"):
                yield from _steps(inner)


def _bytes(x: Any) -> bytes:
    is_key = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x).tobytes()


def _line(equation: Any, file: str) -> str:
    frames = getattr(equation.source_info.traceback, "frames", ())
    return next((f", at line {f.line_num}" for f in frames if f.file_name == file), "")


def _differences(a: Any, b: Any) -> list[str]:
    """The names of the arrays that are not equal bit for bit."""
    ours, theirs = by_path(a), by_path(b)
    return [name for name in ours if _bytes(ours[name]) != _bytes(theirs[name])]


def _some(names: list[str], prefix: str) -> str:
    return f"{prefix}{names[0]} differs" + (f", and {len(names) - 1} more" if names[1:] else "")


@functools.cache
def _follows_rate(subject: Subject, epochs: int) -> bool:
    cfg, table = subject.cfg, subject.table
    state, slower = subject.start(table), cfg.replace(train=cfg.train.replace(lr=cfg.train.lr / 2))
    agents = [subject.advance(table, state, 0, epochs, cfg=c).agent for c in (cfg, slower)]
    return bool(_differences(*agents))


def _warm_up(subject: Subject) -> int:
    """A number of epochs in which some update is made. A config's is found by training."""
    epochs = EPOCHS
    while epochs < subject.longest_warm_up and not _follows_rate(subject, epochs):
        epochs *= 2
    return epochs


def _epochs(subject: Subject) -> int:
    """So many that updates are made before the last few."""
    return EPOCHS if subject.has_probes else _warm_up(subject) + _FEW


def members(subject: Subject) -> None:
    """The functions map over configs and keys, and a new learning rate takes effect."""
    programs: Sequence[Callable[..., Any]] = (subject.init, subject.train, subject.look)
    axes = [(0, None, 0, 0), (0, None, 0, 0, None, None), (0, None, 0, 0, None, 0)]

    def two(tree: Any) -> Any:
        like = jax.eval_shape(lambda x: x, tree)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), like)

    for program, mapped, given in zip(
        programs, axes, _arguments(subject, subject.init), strict=True
    ):
        batched = [x if axis is None else two(x) for x, axis in zip(given, mapped, strict=True)]
        jax.eval_shape(jax.vmap(program, mapped), *batched)

    if not _follows_rate(subject, epochs := _warm_up(subject)):
        raise Failure(
            "another agent when train is given half the learning rate",
            f"the same agent after {epochs} epochs",
            "cfg.train.lr is ignored, or read only in init, so PBT would change it in vain. "
            "Or no update is made by then.",
        )


def chunks(subject: Subject) -> None:
    """Training in one span or in several ends in the same state."""
    table, epochs = subject.table, _epochs(subject)
    state = subject.start(table)
    whole = subject.advance(table, state, 0, epochs)
    for start, stop in ((0, 1), (1, epochs - _FEW), (epochs - _FEW, epochs)):
        state = subject.advance(table, state, start, stop)
    if names := _differences(whole, state):
        raise Failure(
            f"the same state from {epochs} epochs in one call of train, or in three",
            _some(names, "state"),
            "a key or a schedule follows the place in the call, not the epoch's number, or "
            "something is reset at each call. Logging or a resume would change the result.",
        )


def keys(subject: Subject) -> None:
    """Each seed, epoch and step draws its own random numbers."""
    table = subject.table
    state = subject.start(table)
    if not _differences(state.agent, subject.start(table, agent=1).agent):
        cause = "init uses a fixed key, or worker_key, for the weights."
        raise Failure("another agent from another agent_key", "the same agent", cause)
    if subject.is_offline:
        ours, theirs = (subject.advance(table, state, 0, 1, key=key).agent for key in range(2))
        if not _differences(ours, theirs):
            cause = "batches are drawn with a fixed key."
            raise Failure("another agent from training with another key", "the same agent", cause)
        return
    if not _differences(state.worker, subject.start(table, worker=1).worker):
        cause = "init does not give worker_key to env.reset."
        raise Failure("other starts from another worker_key", "the same starts", cause)

    cfg = subject.cfg
    span = math.ceil(max(_ACTIONS / cfg.steps_per_epoch, 2 / cfg.train.max_rollout_steps))
    first = ledger(subject.advance(table, state, 0, span))
    others = {
        "with another key": ledger(subject.advance(table, state, 0, span, key=1)),
        "in another epoch": ledger(subject.advance(table, state, span, 2 * span)),
    }
    cause = "a fixed key is used, or one that is not folded with the epoch's number."
    for when, other in others.items():
        if np.array_equal(first.draws, other.draws):
            raise Failure(f"other keys for env.step {when}", "the same keys", cause)
        if np.array_equal(first.actions, other.actions):
            raise Failure(f"other exploring actions {when}", "the same actions", cause)
    if first.draws[0, 0] == first.draws[0, 1]:
        cause = "the rollout's key is not split for each step."
        raise Failure("a new key for each env.step", "the same key twice running", cause)


def halves(subject: Subject) -> None:
    """`collect` and `learn` can run at once, and an epoch of `train` is nothing more."""
    algorithm, env = subject.experiment.algorithm, subject.env(subject.table)
    expected = "a collect and a learn that can run at once"
    cause = "the file's epoch was split in the wrong place. Mend that, or remove halves=True."
    if lack := halves_problem(subject.experiment):
        raise Failure(expected, lack, cause)

    def trace(cfg: Any, key: jax.Array) -> None:
        both = ActorLearner(algorithm, env)
        state = State(*strong(algorithm.init(cfg, env, key, key)))
        collect = both.use(cfg, state, key)
        learn = both.use(cfg, state, key, collect.result[1])
        both.roles(state, collect, learn)
        both.refuse_more(cfg, state, key)

    try:
        jax.eval_shape(trace, subject.cfg, subject.key(Stream.TRAIN))
    except InputError as error:
        raise Failure(expected, str(error).removeprefix(f"{algorithm.__file__}: "), cause) from None


def replicas(subject: Subject) -> None:
    """Two members, each split over two devices, keep one agent each."""
    devices = jax.devices()[:2]
    if len(devices) < 2:
        raise Skip("JAX had already started with one device")
    cfg, experiment = subject.cfg, subject.experiment
    if uneven := split_problems(experiment.settings, 2):
        raise Skip(f"{next(iter(uneven))} is odd, so a member cannot be split in two")
    if cfg.train.batch_size // needs_of(experiment.algorithm, cfg).sequence % 2:
        raise Skip("train.batch_size is an odd number of sequences, which cannot be split in two")
    mesh = Mesh(np.array([devices]), (MEMBER, DATA))
    seeds = [subject.seed, subject.seed ^ 1]
    env = Env(vector_envs_of(subject.env(subject.table)))
    data, epochs = subject.with_data(cfg, subject.table).dataset, _epochs(subject)
    executor = Executor(subject.algorithm, cfg, env, mesh, seeds, dataset=data)
    options = {name: np.float32([x, x]) for name, x in options_of(cfg).items()}

    state = at_level(executor.init, 0)(options)
    _agree(state, "init", "the agent depends on worker_key, or on this device's environments.")
    _agree(
        at_level(executor.advance, 0)(state, None, options, 0, epochs)[0],
        f"{epochs} epochs",
        "a gradient or a statistic reaches the agent without scanrl.device_mean.",
    )


def _agree(state: State, when: str, cause: str) -> None:
    ours, theirs = (jax.tree.map(lambda x, i=i: _on(x, i), state.agent) for i in range(2))
    if names := _differences(ours, theirs):
        raise Failure(f"the same agent on two devices after {when}", _some(names, "agent"), cause)


def _on(x: jax.Array, device: int) -> jax.Array:
    return x.addressable_shards[device].data
