"""The geometry of the plots, in percent of their width and height, so that they fit any screen."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from piecework.node.dashboard.formats import compact

_FILL = 0.74
_FEWEST_SLOTS = 10


class Column(NamedTuple):
    title: str
    values: Mapping[str, float]
    """By series, from the bottom up."""


class Block(NamedTuple):
    series: str
    y: float
    height: float


class Bar(NamedTuple):
    title: str
    x: float
    blocks: list[Block]


@dataclass(frozen=True)
class Plot:
    bars: list[Bar]
    bar_width: float
    ticks: list[str]
    """From the top down."""
    labels: Sequence[str]

    @property
    def empty(self) -> bool:
        return not any(bar.blocks for bar in self.bars)


def stacked(columns: Sequence[Column], labels: Sequence[str], *, least_step: float = 1) -> Plot:
    """Lay out a stacked bar chart. A few columns keep their width, and align right."""
    tallest = max((sum(column.values.values()) for column in columns), default=0)
    step = _round_up(max(tallest / 2, least_step))
    slot = 100 / max(len(columns), _FEWEST_SLOTS)
    bars = []
    for from_the_right, column in enumerate(reversed(columns)):
        blocks, y = [], 100.0
        for series, value in column.values.items():
            if value > 0:
                height = 50 * value / step
                y -= height
                blocks.append(Block(series, round(y, 2), round(height, 2)))
        x = 100 - slot * (from_the_right + (1 + _FILL) / 2)
        bars.append(Bar(column.title, round(x, 2), blocks))
    return Plot(bars[::-1], round(slot * _FILL, 2), [compact(2 * step), compact(step), "0"], labels)


def trace(values: Sequence[int]) -> list[tuple[float, float]]:
    """Return the points of a line in a box of 100 by 100. Small values stay small."""
    points = list(values) if len(values) > 1 else [*values, *values]
    top = max([10, *points])
    return [
        (round(100 * index / (len(points) - 1), 1), round(88 - 84 * value / top, 1))
        for index, value in enumerate(points)
    ]


def share(part: int, whole: int) -> float:
    return round(100 * min(part, whole) / whole, 2) if whole > 0 else 0


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    steps = (1, 2, 3, 4, 5, 10) if power == 1 else (1, 1.5, 2, 2.5, 3, 4, 5, 7.5, 10)
    return next(step * power for step in steps if step * power >= value)
