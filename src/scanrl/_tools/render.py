"""`scanrl render`: one greedy episode, as a GIF or in brax's viewer."""

import argparse
import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax

from scanrl._core.copies import Copies
from scanrl._core.env import copies_of
from scanrl._core.errors import InputError
from scanrl._core.evaluation import first_memory
from scanrl._core.settings import EnvConfig
from scanrl._core.task import Snapshot
from scanrl._tools import drawing
from scanrl._tools.formats import emit, printable, show, write_file
from scanrl._tools.saved import add_policy_arguments, live_env, open_run, sound_member

MOST_STEPS = 1000


class Frame(NamedTuple):
    moment: Snapshot  # of one environment, with no batch axis
    step: int
    total: float  # the return so far
    ended: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_policy_arguments(parser)
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="default: policy.gif, or policy.html for brax"
    )


def run(args: argparse.Namespace) -> int:
    saved = open_run(args)
    configs = saved.experiment.settings.env
    place = next((i for i, config in enumerate(configs) if _suffix(config)), None)
    if place is None:
        raise _no_picture(saved.summary["task"])
    suffix = _suffix(configs[place])
    out = (args.out or Path(f"policy{suffix}")).expanduser()
    if out.suffix.lower() != suffix:
        raise InputError(f"--out {out}: for this task the name must end in {suffix}.")
    index = saved.index(args.member)
    cfg, agent = sound_member(saved, index, args.checkpoint)
    env = live_env(saved)
    batch = copies_of(env)[place]

    def act(agent: Any, moment: Snapshot, memory: Any) -> Any:
        return saved.algorithm.act(cfg, env, agent, moment.obs, moment.mask, memory, None)

    frames = episode(batch, act, agent, first_memory(saved.algorithm, cfg, 1))
    if suffix == ".html":
        data, last = as_html(batch, frames)
        print("The page loads brax's viewer from a CDN, so it needs a network.", file=sys.stderr)
    else:
        data, last = as_gif(batch, frames, drawing.SCENES[configs[place].task])
    write_file(out, data)
    cut = "" if last.ended else " (cut short there)"
    about = f"Member {index} on {batch.name}: return {show(last.total)} in {last.step} steps{cut}."
    print(printable(about), file=sys.stderr)
    emit(printable(str(out)))
    return 0


def _suffix(config: EnvConfig) -> str | None:
    if config.backend == "brax":
        return ".html"
    return ".gif" if config.task in drawing.SCENES else None


def _no_picture(name: str) -> InputError:
    return InputError(
        f"{printable(name)} has no picture. scanrl draws gymnax's classic control, MinAtar, 2048 "
        "and brax's physics tasks. For any other, step it with scanrl.load_policy and draw that."
    )


def episode(batch: Copies, act: Callable[..., Any], agent: Any, memory: Any) -> Iterator[Frame]:
    """The start, and each step after it. `act(agent, moment, memory)` gives action and memory."""

    @jax.jit
    def start() -> tuple[Snapshot, Snapshot]:
        moment = batch.reset(jax.random.key(0), 1)
        return moment, jax.tree.map(lambda x: x[0], moment)

    @jax.jit
    def advance(agent: Any, moment: Snapshot, memory: Any, step: Any) -> Any:
        action, memory = act(agent, moment, memory)
        key = jax.random.fold_in(jax.random.key(1), step)
        moment, reward, terminated, truncated, broken = batch.step(moment, action, key)
        seen = (moment, reward, terminated | truncated, broken)
        return moment, memory, jax.tree.map(lambda x: x[0], seen)

    (moment, shown), total, limit = start(), 0.0, batch.task.max_episode_steps
    yield Frame(shown, 0, total, False)
    for step in range(1, min(limit, MOST_STEPS) + 1):
        moment, memory, (shown, reward, done, broken) = advance(agent, moment, memory, step)
        if broken:  # a state that is not finite cannot be drawn
            return
        total += float(reward)
        yield Frame(shown, step, total, bool(done) or step == limit)
        if done:
            return


def as_gif(batch: Copies, frames: Iterator[Frame], scene: drawing.Scene) -> tuple[bytes, Frame]:
    """The file, and the last frame."""
    pictures, params = [], getattr(batch.task, "params", None)
    for frame in frames:
        caption = f"step {frame.step}    return {show(frame.total)}"
        pictures.append(drawing.picture(scene, frame.moment, params, caption))
    file, waits = io.BytesIO(), [scene.milliseconds] * (len(pictures) - 1) + [1000]
    pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], duration=waits, loop=0)
    return file.getvalue(), frame


def as_html(batch: Copies, frames: Iterator[Frame]) -> tuple[bytes, Frame]:
    """The page, and the last frame."""
    task: Any = batch.task
    if not hasattr(task.env, "sys"):
        raise _no_picture(batch.name)
    from brax.io import html

    poses = []
    for frame in frames:  # the viewer reads only the links' places
        poses.append(SimpleNamespace(x=jax.device_get(frame.moment.state.pipeline_state.x)))
    system = task.env.sys.tree_replace({"opt.timestep": task.env.dt})  # so it plays in real time
    return html.render(system, poses, height="100vh", colab=False).encode(), frame
