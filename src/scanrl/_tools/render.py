"""`scanrl render`: one greedy episode, as a GIF, a video or a web page."""

import argparse
import io
import itertools
import re
import sys
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax

from scanrl._core.env.adapter import TimeStep
from scanrl._core.env.env import Env, refuse_overflow, vector_envs_of
from scanrl._core.env.evaluation import acted, first_memory
from scanrl._core.env.vector import VectorEnv
from scanrl._core.errors import InputError, import_extra, suggest
from scanrl._core.options.settings import EnvConfig, Settings
from scanrl._runner import guard
from scanrl._runner.store.outputs import check_not_input
from scanrl._tasks.drawing import Canvas, Page, Scene
from scanrl._tasks.python.task import PythonAdapter
from scanrl._tasks.suites import view
from scanrl._tasks.user_tasks import label
from scanrl._tools.analysis.tables import emit, printable, show, write_file
from scanrl._tools.arguments import (
    add_overrides,
    add_policy_arguments,
    changed_settings,
    open_run,
    other_env,
    same_inputs,
    sound_member,
    trained_env,
)
from scanrl._tools.compiling import for_calls

MOST_STEPS = 1000
_SIDES = 48, 4096  # pixels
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
        "--out", type=Path, metavar="FILE",
        help="a .gif or .mp4 (default: policy.gif, or policy.html for a task that has a page)",
    )  # fmt: skip
    parser.add_argument("--task", metavar="NAME", help="an entry of env or eval_env, by its name")
    parser.add_argument("--camera", metavar="NAME", help="of a MuJoCo model (default: its first)")
    parser.add_argument("--size", metavar="WxH", help="in pixels, as in 640x480")


def run(args: argparse.Namespace) -> int:
    saved = open_run(args)
    settings = changed_settings(saved, args.overrides)
    config = _chosen(settings, args)
    if (shown := view(config)) is None:
        raise _no_picture(label(config))
    out, write = _writer(shown, args)
    check_not_input("--out", out, [saved.path])
    index = saved.index(args.member)
    cfg, agent = sound_member(saved, index, args.checkpoint)
    with same_inputs(saved, [config]):
        is_trained = config in settings.env
        env = trained_env(saved, settings) if is_trained else other_env(saved, [config])
    batch = vector_envs_of(env)[settings.env.index(config) if is_trained else 0]
    if isinstance(batch.task, PythonAdapter):
        batch.task.draws = True  # from the live environment, so no frame can be drawn later

    def act(agent: Any, timestep: TimeStep, memory: Any) -> Any:
        return acted(saved.algorithm, cfg, env, agent, timestep, memory, None)

    frames = episode(env, batch, act, agent, first_memory(saved.algorithm, cfg, 1, env.num_agents))
    with guard.unattended(env):
        data, last = write(batch, frames)
    write_file(out, data)
    cut = "" if last.ended else " (cut short there)"
    about = f"Member {index} on {batch.name}: return {show(last.total)} in {last.step} steps{cut}."
    print(printable(about), file=sys.stderr)
    emit(printable(str(out)))
    return 0


def _chosen(settings: Settings, args: argparse.Namespace) -> EnvConfig:
    """The task that is named; or else the first with a picture, held out if those were changed."""
    if args.task is not None:
        named = {label(config): config for config in (*settings.env, *settings.eval_env)}
        if args.task not in named:
            raise InputError(f"--task: the run has no '{args.task}'. {suggest(args.task, named)}")
        return named[args.task]
    keys = (re.match(r"\W*eval_env(?:\.(\d+))?", word) for word in args.overrides)
    places = [int(key[1] or 0) for key in keys if key]
    configs = settings.eval_env[min(places, default=0) :] if places else ()
    configs = configs or settings.env
    return next(filter(view, configs), configs[0])


def _writer(shown: Scene | Page, args: argparse.Namespace) -> tuple[Path, Callable[..., Any]]:
    """The file, and the function that makes its bytes."""
    scene = shown.scene if isinstance(shown, Page) else shown
    suffixes = [".html"] if isinstance(shown, Page) else []
    suffixes += [".gif", ".mp4"] if scene else []
    is_picture = args.camera is not None or args.size is not None
    out = args.out or Path("policy.gif" if scene and is_picture else f"policy{suffixes[0]}")
    out, suffix = out.expanduser(), out.suffix.lower()
    if suffix not in suffixes:
        raise InputError(
            f"--out {out}: for this task the name must end in {' or '.join(suffixes)}."
        )
    if isinstance(shown, Page) and suffix == ".html":
        if is_picture:
            raise InputError("--camera and --size are for a .gif or an .mp4. Change --out.")
        return out, partial(as_html, page=shown)
    assert scene
    if args.camera is not None and not scene.has_cameras:
        raise InputError(
            "--camera: this task has one view. If its constructor takes a camera, give that in "
            "env.env_kwargs."
        )
    if suffix == ".mp4":
        import_extra("av", "video")
    canvas = partial(Canvas, _size(args.size, suffix), args.camera)
    return out, partial(as_film, scene=scene, canvas=canvas, encode=ENCODERS[suffix])


def _size(text: str | None, suffix: str) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9})[xX×]([0-9]{1,9})", text.strip())
    width, height = map(int, match.groups()) if match else (0, 0)
    if not all(_SIDES[0] <= side <= _SIDES[1] for side in (width, height)):
        raise InputError(
            f"--size is {text!r}. Give a width and a height from {_SIDES[0]} to {_SIDES[1]}, as "
            "in 640x480."
        )
    if suffix == ".mp4" and (width % 2 or height % 2):
        raise InputError(f"--size is {text}, and a video's sides must be even. Round them.")
    return width, height


def _no_picture(name: str) -> InputError:
    return InputError(
        f"{printable(name)} has no picture, as its suite does not draw it. "
        "Step it with scanrl.load_policy, and draw that."
    )


def episode(
    env: Env, batch: VectorEnv, act: Callable[..., Any], agent: Any, memory: Any
) -> Iterator[Frame]:
    """The start, and each step after it. `act(agent, moment, memory)` gives action and memory."""

    def start() -> tuple[TimeStep, TimeStep]:
        timestep = batch.begin(jax.random.key(0), 1)
        return timestep, jax.tree.map(lambda x: x[0], batch.wrapper.inner(timestep))

    def advance(agent: Any, timestep: TimeStep, memory: Any, step: Any) -> Any:
        action, memory = act(agent, timestep, memory)
        key = jax.random.fold_in(jax.random.key(1), step)
        stepped = batch.play(timestep, action, key)
        shown, done = batch.wrapper.inner(stepped.timestep), stepped.terminated | stepped.truncated
        seen = (shown, stepped.reward, done, stepped.broken, stepped.overflowed)
        return stepped.timestep, memory, jax.tree.map(lambda x: x[0], seen)

    (timestep, shown), total, limit = for_calls(start, 1)(), 0.0, batch.task.max_episode_steps
    play = for_calls(advance, steps := min(limit, MOST_STEPS))
    yield Frame(shown, 0, total, False)
    for step in range(1, steps + 1):
        timestep, memory, (shown, reward, done, broken, full) = play(agent, timestep, memory, step)
        refuse_overflow(env, bool(full))
        if broken:  # a state that is not finite cannot be drawn
            return
        total += float(reward)
        yield Frame(shown, step, total, bool(done) or step == limit)
        if done:
            return


def as_film(
    batch: VectorEnv,
    frames: Iterator[Frame],
    scene: Scene,
    canvas: Callable[[], Canvas],
    encode: Callable[[Iterator[Any], float], bytes],
) -> tuple[bytes, Frame]:
    """The file, and the last frame."""

    def drawn(frame: Frame) -> Any:
        try:
            scene.draw(picture := canvas(), frame.timestep, batch.task)
        except NotImplementedError:  # a user's class, in a suite that draws its own tasks
            raise _no_picture(batch.name) from None
        return picture.finish(f"step {frame.step}    return {show(frame.total)}")

    def pictures() -> Iterator[Any]:
        for frame in frames:
            last[:] = [frame]
            if frame.step % every == 0:
                yield drawn(frame)
        if frame.step % every:
            yield drawn(frame)

    pace: Any = scene.milliseconds
    pace = float(pace(batch.task) if callable(pace) else pace)
    every, last = 1 if pace >= _SHORTEST else round(2 * _SHORTEST / pace), list[Frame]()
    return encode(pictures(), pace * every), last[0]


def _gif(pictures: Iterator[Any], milliseconds: float) -> bytes:
    from PIL import Image

    first, *rest = (x.quantize(128, Image.Quantize.FASTOCTREE) for x in pictures)
    file, waits = io.BytesIO(), [round(milliseconds)] * len(rest) + [1000]
    first.save(file, "GIF", save_all=True, append_images=rest, duration=waits, loop=0)
    return file.getvalue()


def _mp4(pictures: Iterator[Any], milliseconds: float) -> bytes:
    """H.264 in the colour format that browsers play, which needs even sides."""
    av, file, first = import_extra("av", "video"), io.BytesIO(), next(pictures)
    with av.open(file, "w", "mp4") as video:
        rate = Fraction(1000 / milliseconds).limit_denominator(1000)
        width, height = (side + side % 2 for side in first.size)
        stream = video.add_stream("libx264", rate, width=width, height=height, pix_fmt="yuv420p")
        for picture in itertools.chain([first], pictures):
            video.mux(stream.encode(av.VideoFrame.from_image(picture)))
        video.mux(stream.encode())
    return file.getvalue()


ENCODERS = {".gif": _gif, ".mp4": _mp4}


def as_html(batch: VectorEnv, frames: Iterator[Frame], page: Page) -> tuple[bytes, Frame]:
    """The page, and the last frame."""
    last: list[Frame] = []

    def timesteps() -> Iterator[TimeStep]:
        for frame in frames:
            last[:] = [frame]
            yield frame.timestep

    text = page.write(timesteps(), batch.task)
    if text is None:
        raise _no_picture(batch.name)
    print(page.note, file=sys.stderr)
    return text.encode(), last[0]
