"""`scanrl render`: one greedy episode, as a GIF or a web page."""

import argparse
import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from scanrl._analysis.tables import emit, printable, show, write_file
from scanrl._env.adapter import TimeStep
from scanrl._env.drawing import Canvas, Page, Scene
from scanrl._env.env import vector_envs_of
from scanrl._env.evaluation import first_memory
from scanrl._env.python.task import PythonAdapter
from scanrl._env.suites import view
from scanrl._env.vector import VectorEnv
from scanrl._errors import InputError
from scanrl._policy.arguments import (
    add_overrides,
    add_policy_arguments,
    changed_settings,
    open_run,
    same_inputs,
    sound_member,
    trained_env,
)
from scanrl._run import guard

MOST_STEPS = 1000
_SHORTEST = 20  # milliseconds: browsers play a GIF slowly if its frames are shorter


class Frame(NamedTuple):
    timestep: TimeStep  # of one environment, with no batch axis
    step: int
    total: float  # the return so far
    ended: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_policy_arguments(parser)
    add_overrides(parser)
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="default: policy.gif, or policy.html for a page"
    )


def run(args: argparse.Namespace) -> int:
    saved = open_run(args)
    settings = changed_settings(saved, args.overrides)
    views = map(view, settings.env)
    place, shown = next(((i, shown) for i, shown in enumerate(views) if shown), (0, None))
    if shown is None:
        raise _no_picture(saved.summary["task"])
    suffix = ".html" if isinstance(shown, Page) else ".gif"
    out = (args.out or Path(f"policy{suffix}")).expanduser()
    if out.suffix.lower() != suffix:
        raise InputError(f"--out {out}: for this task the name must end in {suffix}.")
    index = saved.index(args.member)
    cfg, agent = sound_member(saved, index, args.checkpoint)
    with same_inputs(saved, settings.env):
        env = trained_env(saved, settings)
    batch = vector_envs_of(env)[place]
    if isinstance(batch.task, PythonAdapter):
        batch.task.draws = True  # from the live environment, so no frame can be drawn later

    def act(agent: Any, timestep: TimeStep, memory: Any) -> Any:
        return saved.algorithm.act(cfg, env, agent, timestep.obs, timestep.mask, memory, None)

    frames = episode(batch, act, agent, first_memory(saved.algorithm, cfg, 1))
    with guard.unattended(env):
        if isinstance(shown, Page):
            data, last = as_html(batch, frames, shown)
            print(shown.note, file=sys.stderr)
        else:
            data, last = as_gif(batch, frames, shown)
    write_file(out, data)
    cut = "" if last.ended else " (cut short there)"
    about = f"Member {index} on {batch.name}: return {show(last.total)} in {last.step} steps{cut}."
    print(printable(about), file=sys.stderr)
    emit(printable(str(out)))
    return 0


def _no_picture(name: str) -> InputError:
    return InputError(
        f"{printable(name)} has no picture, as its suite does not draw it. "
        "Step it with scanrl.load_policy, and draw that."
    )


def episode(batch: VectorEnv, act: Callable[..., Any], agent: Any, memory: Any) -> Iterator[Frame]:
    """The start, and each step after it. `act(agent, moment, memory)` gives action and memory."""

    @jax.jit
    def start() -> tuple[TimeStep, TimeStep]:
        timestep = batch.reset(jax.random.key(0), 1)
        return timestep, jax.tree.map(lambda x: x[0], timestep)

    @jax.jit
    def advance(agent: Any, timestep: TimeStep, memory: Any, step: Any) -> Any:
        action, memory = act(agent, timestep, memory)
        key = jax.random.fold_in(jax.random.key(1), step)
        timestep, reward, terminated, truncated, broken, *_ = batch.step(timestep, action, key)
        seen = (timestep, reward, terminated | truncated, broken)
        return timestep, memory, jax.tree.map(lambda x: x[0], seen)

    (timestep, shown), total, limit = start(), 0.0, batch.task.max_episode_steps
    yield Frame(shown, 0, total, False)
    for step in range(1, min(limit, MOST_STEPS) + 1):
        timestep, memory, (shown, reward, done, broken) = advance(agent, timestep, memory, step)
        if broken:  # a state that is not finite cannot be drawn
            return
        total += float(reward)
        yield Frame(shown, step, total, bool(done) or step == limit)
        if done:
            return


def as_gif(batch: VectorEnv, frames: Iterator[Frame], scene: Scene) -> tuple[bytes, Frame]:
    """The file, and the last frame."""

    def drawn(frame: Frame) -> Any:
        canvas = Canvas()
        try:
            scene.draw(canvas, frame.timestep, batch.task)
        except NotImplementedError:  # a user's class, in a suite that draws its own tasks
            raise _no_picture(batch.name) from None
        return canvas.finish(f"step {frame.step}    return {show(frame.total)}")

    pace: Any = scene.milliseconds
    pace = pace(batch.task) if callable(pace) else pace
    every, pictures = 1 if pace >= _SHORTEST else round(2 * _SHORTEST / pace), []
    for frame in frames:
        if frame.step % every == 0:
            pictures.append(drawn(frame))
    if frame.step % every:
        pictures.append(drawn(frame))
    file, waits = io.BytesIO(), [round(pace * every)] * (len(pictures) - 1) + [1000]
    pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], duration=waits, loop=0)
    return file.getvalue(), frame


def as_html(batch: VectorEnv, frames: Iterator[Frame], page: Page) -> tuple[bytes, Frame]:
    """The page, and the last frame."""
    last: list[Frame] = []

    def moments() -> Iterator[TimeStep]:
        for frame in frames:
            last[:] = [frame]
            yield frame.timestep

    text = page.write(moments(), batch.task)
    if text is None:
        raise _no_picture(batch.name)
    return text.encode(), last[0]
