"""`scanrl collect`: a policy's transitions, in the task's own form, for `train.dataset`."""

import argparse
import io
import math
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from scanrl._core.env.env import OVERFLOWS, Env, refuse_overflow, vector_envs_of
from scanrl._core.env.evaluation import acted, first_memory
from scanrl._core.errors import InputError
from scanrl._core.trees import by_name, where
from scanrl._runner.guard import unattended
from scanrl._runner.store import records
from scanrl._runner.store.outputs import check_not_input
from scanrl._tools.analysis.tables import emit, printable, show, write_file
from scanrl._tools.arguments import (
    add_overrides,
    add_policy_arguments,
    changed_settings,
    check_seed,
    open_run,
    same_inputs,
    sound_member,
    trained_env,
)
from scanrl._tools.compiling import for_calls

_MOST_ENVS = 64
_LEAST_STEPS = 2000  # for each environment, as its last episode is cut short
_CHUNK = 1000  # steps between calls, so that a signal is answered
_COPIES = 3  # of the data that are held while it is written
_STREAM = 2**31 + 1  # neither training's nor evaluation's


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_policy_arguments(parser)
    add_overrides(parser)
    parser.add_argument("--steps", type=int, required=True, metavar="N", help="how many to save")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    parser.add_argument("--sample", action="store_true", help="sample actions; default: greedy")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="of the episodes")


def run(args: argparse.Namespace) -> int:
    if args.steps < 1:
        raise InputError(f"--steps is {args.steps}. Give 1 or more.")
    check_seed(args.seed)
    if (out := args.out.expanduser()).suffix.lower() != ".npz":
        raise InputError(f"--out {out}: the name must end in .npz.")
    if held_out := [word for word in args.overrides if word.lstrip("+~").startswith("eval_env")]:
        raise InputError(f"{held_out[0].partition('=')[0]}: only env is played. Change its keys.")
    saved = open_run(args)
    check_not_input("--out", out, [saved.path])
    if saved.spaces.num_agents:
        raise InputError(f"{saved.path} has several agents, and a data set holds one's steps.")
    settings, index = changed_settings(saved, args.overrides), saved.index(args.member)
    cfg, agent = sound_member(saved, index, args.checkpoint)
    with same_inputs(saved, settings.env):
        vectors = vector_envs_of(trained_env(saved, settings))
    longest = max(_LEAST_STEPS, *(4 * vector.task.max_episode_steps for vector in vectors))
    for vector in vectors:
        count = min(_MOST_ENVS, args.steps // (longest * len(vectors)))
        vector.num_envs = 1 if vector.may_remember else max(1, count)
        vector.schedule = {}  # so that its parameters keep their last values, as in evaluation
    with unattended(env := Env(vectors)):
        arrays, metrics = _play(saved, cfg, agent, env, args)
    refuse_overflow(env, metrics[OVERFLOWS].value if OVERFLOWS in metrics else 0)
    faults = {name: int(metrics[name].value) for name in records.FAULTS if name in metrics}
    for line in records.describe_faults({f"eval_{name}": x for name, x in faults.items()}):
        print(f"warning: {line}", file=sys.stderr)
    np.savez(file := io.BytesIO(), **arrays)
    write_file(out, file.getbuffer())  # type: ignore[arg-type]
    total, episodes = metrics["episode_return"]
    mean = f", with a mean return of {show(float(total / episodes))}" if episodes else ""
    print(f"Member {index}: {args.steps:,} steps, {episodes:,.0f} episodes{mean}.", file=sys.stderr)
    emit(printable(str(out)))
    return 0


def _play(saved: Any, cfg: Any, agent: Any, env: Env, args: argparse.Namespace) -> tuple[Any, Any]:
    """One environment's steps follow another's, and the last of each is truncated."""
    spaces, wrapper = saved.spaces, vector_envs_of(env)[0].wrapper
    first = first_memory(saved.algorithm, cfg, env.num_envs)
    length = math.ceil(args.steps / env.num_envs)
    chunks = math.ceil(length / _CHUNK)

    def step(carry: Any, key: jax.Array) -> tuple[Any, dict[str, jax.Array]]:
        (envs, memory), (sample_key, step_key) = carry, jax.random.split(key)
        act_key = sample_key if args.sample else None
        action, memory = acted(saved.algorithm, cfg, env, agent, envs, memory, act_key)
        envs, now = env.step(envs, action, step_key)
        memory = where(now.terminated | now.truncated, first, memory)
        obs, next_obs = (spaces.decode(wrapper.latest(x)) for x in (now.obs, now.next_obs))
        now = now._replace(obs=obs, next_obs=next_obs, action=spaces.scale(action))
        return (envs, memory), by_name(now)

    def chunk(carry: Any, key: jax.Array) -> Any:
        return jax.lax.scan(step, carry, jax.random.split(key, math.ceil(length / chunks)))

    key = jax.random.fold_in(jax.random.key(np.uint32(args.seed)), _STREAM)
    carry, parts = (for_calls(env.reset, 1)(jax.random.fold_in(key, 0)), first), []
    _require_memory(jax.jit(chunk).eval_shape(carry, key)[1], chunks)
    play_chunk = for_calls(chunk, chunks)
    for number in range(chunks):
        carry, part = play_chunk(carry, jax.random.fold_in(key, number + 1))
        parts.append(jax.device_get(part))
    arrays = {}
    for name in list(parts[0]):
        x = np.concatenate([part.pop(name) for part in parts])[:length].swapaxes(0, 1)
        arrays[name] = x.reshape(-1, *x.shape[2:])[: args.steps]
    lasts = np.minimum(length * np.arange(1, env.num_envs + 1), args.steps) - 1
    arrays["truncated"][lasts] = ~arrays["terminated"][lasts]
    return arrays, jax.device_get(for_calls(env.episode_metrics, 1)(carry[0])[1])


def _require_memory(chunk: Any, count: int) -> None:
    import psutil

    size = count * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(chunk))
    if _COPIES * size > (free := psutil.virtual_memory().available):
        raise InputError(
            f"--steps: they make a file of {size / 2**30:,.1f} GiB, which takes {_COPIES} times "
            f"that to write, and {free / 2**30:,.1f} GiB of memory is free. Ask for fewer."
        )
