"""The mean reward at each step of an episode, in total and by term.

Every published run has this picture, and Matplotlib would add half a second to each. It has only
labelled boxes and no scale, so Pillow draws it.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from importlib.metadata import distribution

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rollbook.records.frame import Floats
from rollbook.text import one_line, plural

_MAX_COLUMNS, _MAX_TERMS = 12, 24
_GAIN, _LOSS, _RULE = (0, 114, 178), (213, 94, 0), "#BBBBBB"
_GRID_WIDTH, _ROW_HEIGHT, _BARS_TOP, _BARS_HEIGHT, _GRID_TOP, _MARGIN = 960, 36, 90, 240, 370, 16
_LAST_DRAWABLE = "\u052f"
"""The font has Latin, Greek and Cyrillic letters. Other characters are escaped."""


def reward_by_step(
    title: str,
    episode_count: int,
    rewards: Mapping[int, float],
    terms: Mapping[tuple[str, int | None], float],
) -> Image.Image:
    """Bars of reward by step, above a heatmap by term. Inputs are sums over episodes."""
    step_count = max(rewards, default=-1) + 1
    width = max(math.ceil(step_count / _MAX_COLUMNS), 1)
    ticks = [
        _range_name(start, min(start + width, step_count)) for start in range(0, step_count, width)
    ]
    has_stepless_terms = any(step is None for _, step in terms)
    if has_stepless_terms:
        ticks.append("episode")

    totals = np.zeros(len(ticks))
    rows: dict[str, Floats] = defaultdict(lambda: np.zeros(len(ticks)))
    for step, reward in rewards.items():
        totals[step // width] += reward / episode_count
    for (term, at), value in terms.items():
        rows[term][-1 if at is None else at // width] += value / episode_count
    if has_stepless_terms:
        totals[-1] = sum(row[-1] for row in rows.values())
    heading = f"{_drawable(title, 40)}: reward by step, mean of {plural(episode_count, 'episode')}"
    return _draw(heading, ticks, totals, _largest(rows))


def _range_name(start: int, stop: int) -> str:
    return str(start) if stop - start == 1 else f"{start}-{stop - 1}"


def _largest(rows: Mapping[str, Floats]) -> list[tuple[str, Floats]]:
    """The largest terms, from the most positive to the most negative."""
    by_size = sorted(rows.items(), key=lambda row: (-np.abs(row[1]).sum(), row[0]))
    shown = sorted(by_size[:_MAX_TERMS], key=lambda row: -row[1].sum())
    if rest := by_size[_MAX_TERMS:]:
        shown.append((plural(len(rest), "other term"), np.sum([row for _, row in rest], axis=0)))
    return [(_drawable(name, 40), row) for name, row in shown]


def _draw(
    heading: str, ticks: list[str], totals: Floats, terms: list[tuple[str, Floats]]
) -> Image.Image:
    left = 2 * _MARGIN + max(_font().getlength(name) for name in ["reward", *dict(terms)])
    right, ticks_y = left + _GRID_WIDTH, _GRID_TOP + _ROW_HEIGHT * (len(terms) + 0.5)
    image = Image.new("RGB", (int(right) + _MARGIN, int(ticks_y) + _ROW_HEIGHT), "white")
    pen, width = ImageDraw.Draw(image), _GRID_WIDTH / len(ticks)
    centres = (left + width * (np.arange(len(ticks)) + 0.5)).tolist()
    pen.text((image.width / 2, 28), heading, "black", _font(20), "mm")

    low, high = min(totals.min(), 0), max(totals.max(), 0)
    zero, *ends = _BARS_TOP + _BARS_HEIGHT * ((high - np.append(0, totals)) / (high - low or 1))
    for x, end, value, tick in zip(centres, ends, totals, ticks, strict=True):
        box = (x - 0.4 * width, min(zero, end), x + 0.4 * width, max(zero, end))
        pen.rectangle(box, _LOSS if value < 0 else _GAIN)
        pen.text((x, end + (14 if value < 0 else -14)), _short(value), "black", _font(), "mm")
        pen.text((x, ticks_y), tick, "black", _font(), "mm")
    pen.line((left, zero, right, zero), _RULE)
    for name, y in (("reward", zero), ("step", ticks_y)):
        pen.text((left - _MARGIN, y), name, "black", _font(), "rm")

    reach = max((np.abs(row).max() for _, row in terms), default=0) or 1.0
    for index, (name, row) in enumerate(terms):
        top = _GRID_TOP + index * _ROW_HEIGHT
        pen.text((left - _MARGIN, top + _ROW_HEIGHT / 2), name, "black", _font(), "rm")
        for x, value in zip(centres, row, strict=True):
            depth, hue = abs(value) / reach, _LOSS if value < 0 else _GAIN
            shade = tuple(round(255 - depth * (255 - channel)) for channel in hue)
            pen.rectangle((x - width / 2, top, x + width / 2, top + _ROW_HEIGHT), shade, _RULE)
            if value:
                ink = "white" if depth > 0.65 else "black"
                pen.text((x, top + _ROW_HEIGHT / 2), _short(value), ink, _font(), "mm")
    return image


@cache
def _font(size: int = 15) -> ImageFont.FreeTypeFont:
    """Matplotlib's own font, found without importing it."""
    path = distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(str(path), size)


def _drawable(text: str, limit: int) -> str:
    characters = (one if one <= _LAST_DRAWABLE else ascii(one)[1:-1] for one in text[: limit + 1])
    return one_line("".join(characters), limit)


def _short(value: float) -> str:
    if not value:
        return "0"
    return f"{value:+.3f}" if 5e-4 <= abs(value) < 10 else f"{value:+.3g}"
