"""Pictures of tasks, drawn with Pillow so that they need no display."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from scanrl._core.task import Snapshot

Point = tuple[float, float]

INK, GREY, BLUE, ORANGE, GREEN = "#222222", "#B0B0B0", "#0072B2", "#E69F00", "#009E73"
CHANNELS = (
    "#56B4E9", "#E69F00", "#009E73", "#CC79A7", "#F0E442",
    "#D55E00", "#0072B2", "#FFFFFF", "#9467BD", "#999999",
)  # fmt: skip
TILES = (
    "#CDC1B4", "#EEE4DA", "#EDE0C8", "#F2B179", "#F59563", "#F67C5F",
    "#F65E3B", "#EDCF72", "#EDCC61", "#EDC850", "#EDC53F", "#EDC22E",
)  # fmt: skip
_FINE = 2  # pictures are drawn this much larger and shrunk, to smooth their edges
_CAPTION = 22  # pixels


@functools.cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size * _FINE)


class Canvas:
    """A picture in the task's units, with y upwards, and a strip for the caption below it."""

    def __init__(self, low: Point, high: Point, width: int) -> None:
        self._left, self._top = low[0], high[1]
        self._scale = width * _FINE / (high[0] - low[0])
        height = round(width * (high[1] - low[1]) / (high[0] - low[0])) + _CAPTION
        self._image = Image.new("RGB", (width * _FINE, height * _FINE), "white")
        self._draw = ImageDraw.Draw(self._image)

    def _pixel(self, point: Point) -> Point:
        return (point[0] - self._left) * self._scale, (self._top - point[1]) * self._scale

    def line(self, points: Sequence[Point], colour: str, width: float) -> None:
        pixels = [self._pixel(point) for point in points]
        self._draw.line(pixels, colour, round(width * self._scale), joint="curve")

    def disc(self, centre: Point, radius: float, colour: str) -> None:
        (x, y), r = self._pixel(centre), radius * self._scale
        self._draw.ellipse((x - r, y - r, x + r, y + r), colour)

    def box(self, centre: Point, width: float, height: float, colour: str) -> None:
        (x, y), w, h = self._pixel(centre), width * self._scale / 2, height * self._scale / 2
        self._draw.rectangle((x - w, y - h, x + w, y + h), colour)

    def text(self, centre: Point, text: str, size: int) -> None:
        self._draw.text(self._pixel(centre), text, INK, _font(size), anchor="mm")

    def rod(self, start: Point, angle: float, length: float, width: float, colour: str) -> Point:
        """A hinged rod, at an angle clockwise from upright. Returns its far end."""
        end = (start[0] + length * math.sin(angle), start[1] + length * math.cos(angle))
        self.line([start, end], colour, width)
        self.disc(end, width / 2, colour)
        self.disc(start, width / 2, INK)
        return end

    def finish(self, caption: str) -> Image.Image:
        corner = (6 * _FINE, self._image.height - _CAPTION * _FINE / 2)
        self._draw.text(corner, caption, INK, _font(13), anchor="lm")
        return self._image.reduce(_FINE).quantize(128, Image.Quantize.FASTOCTREE)


def _cartpole(moment: Snapshot, params: Any) -> Canvas:
    edge, pole, x = params.x_threshold, 2 * params.length, float(moment.state.x)
    canvas = Canvas((-edge - 0.5, -0.4), (edge + 0.5, pole + 0.6), 480)
    canvas.line([(-edge, 0), (edge, 0)], GREY, 0.03)
    canvas.box((x, 0), 0.55, 0.3, BLUE)
    canvas.rod((x, 0.1), float(moment.state.theta), pole, 0.1, ORANGE)
    return canvas


def _pendulum(moment: Snapshot, params: Any) -> Canvas:
    canvas = Canvas((-1.3, -1.3), (1.3, 1.3), 260)
    canvas.rod((0, 0), -float(moment.state.theta), 1.0, 0.16, ORANGE)
    return canvas


def _acrobot(moment: Snapshot, params: Any) -> Canvas:
    upper, lower = params.link_length_1, params.link_length_2
    reach, angle = 1.1 * (upper + lower), math.pi - float(moment.state.joint_angle1)
    canvas = Canvas((-reach, -reach), (reach, reach), 260)
    canvas.line([(-reach, 1), (reach, 1)], GREEN, 0.03)  # the height to reach
    elbow = canvas.rod((0, 0), angle, upper, 0.16, BLUE)
    canvas.rod(elbow, angle - float(moment.state.joint_angle2), lower, 0.16, ORANGE)
    return canvas


def _mountain_car(moment: Snapshot, params: Any) -> Canvas:
    def ground(x: float, above: float = 0.0) -> Point:
        slope = math.atan(1.35 * math.cos(3 * x))
        return x - above * math.sin(slope), 0.45 * math.sin(3 * x) + above * math.cos(slope)

    left, right = params.min_position, params.max_position
    canvas = Canvas((left - 0.1, -0.5), (right + 0.1, 0.68), 360)
    canvas.line([ground(x) for x in np.linspace(left, right, 60)], GREY, 0.012)
    x, y = ground(params.goal_position)
    canvas.line([(x, y), (x, y + 0.18)], INK, 0.008)
    canvas.box((x + 0.04, y + 0.15), 0.08, 0.06, GREEN)
    canvas.disc(ground(float(moment.state.position), 0.056), 0.05, BLUE)
    return canvas


def _minatar(moment: Snapshot, params: Any) -> Canvas:
    grid = np.asarray(moment.obs)  # [rows, columns, channels]
    rows, columns, _ = grid.shape
    canvas = Canvas((-0.5, 0.5 - rows), (columns - 0.5, 0.5), 260)
    canvas.box(((columns - 1) / 2, (1 - rows) / 2), columns, rows, INK)
    for row, column in np.argwhere(grid.any(axis=2)):
        channel = grid[row, column].argmax()  # the first, so that the player is never hidden
        canvas.box((column, -row), 0.92, 0.92, CHANNELS[channel % len(CHANNELS)])
    return canvas


def _tiles(moment: Snapshot, params: Any) -> Canvas:
    canvas = Canvas((-0.55, -3.55), (3.55, 0.55), 260)
    canvas.box((1.5, -1.5), 4.1, 4.1, "#BBADA0")
    for (row, column), power in np.ndenumerate(np.asarray(moment.obs).argmax(axis=2)):
        canvas.box((column, -row), 0.9, 0.9, TILES[min(power, len(TILES) - 1)])
        if power:
            canvas.text((column, -row), str(2**power), 24 if power < 10 else 17)
    return canvas


class Scene(NamedTuple):
    draw: Callable[[Snapshot, Any], Canvas]  # from a moment and the task's parameters
    milliseconds: int  # for each frame


_GYMNAX_GAMES = ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")
_PGX_GAMES = ("asterix", "breakout", "freeway", "seaquest", "space_invaders")
SCENES = {
    "CartPole-v1": Scene(_cartpole, 20),
    "Pendulum-v1": Scene(_pendulum, 50),
    "Acrobot-v1": Scene(_acrobot, 70),
    "MountainCar-v0": Scene(_mountain_car, 30),
    "MountainCarContinuous-v0": Scene(_mountain_car, 30),
    "2048": Scene(_tiles, 150),
    **{f"{game}-MinAtar": Scene(_minatar, 100) for game in _GYMNAX_GAMES},
    **{f"minatar-{game}": Scene(_minatar, 100) for game in _PGX_GAMES},
}


def picture(scene: Scene, moment: Snapshot, params: Any, caption: str) -> Image.Image:
    return scene.draw(moment, params).finish(caption)
