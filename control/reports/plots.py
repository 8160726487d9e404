"""Line plots as SVG, with nothing to install and no script."""

import itertools
import math
from collections.abc import Mapping, Sequence
from html import escape

Series = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT = 680, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 530, 40, 290
_MOST_DOTS = 30
_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#555555",
    "#56b4e9",
    "#000000",
)  # safe for the colour-blind


class _Axis:
    def __init__(self, values: list[float], start: int, end: int) -> None:
        low, high = min(values), max(values)
        rough = (high - low or abs(high) or 1) / 5
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * each for each in (1, 2, 5, 10) if power * each >= rough)
        first = math.floor(low / step)
        self.ticks: list[float] = [
            index * step for index in range(first, max(first + 1, math.ceil(high / step)) + 1)
        ]
        self._start, self._end = start, end

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self._start + share * (self._end - self._start), 1)


def line_plot(title: str, x_label: str, y_label: str, lines: Mapping[str, Series]) -> str:
    points = [point for line in lines.values() for point in line]
    if not points:
        return ""
    across = _Axis([x for x, _ in points], _LEFT, _RIGHT)
    up = _Axis([y for _, y in points], _BOTTOM, _TOP)
    parts = [
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        _text(_LEFT, 22, title, 'font-size="14" font-weight="bold"'),
        _text((_LEFT + _RIGHT) / 2, _HEIGHT - 12, x_label, 'text-anchor="middle"'),
        _text(-(_TOP + _BOTTOM) / 2, 16, y_label, 'text-anchor="middle" transform="rotate(-90)"'),
    ]
    for tick in across.ticks:
        parts.append(_text(across.place(tick), _BOTTOM + 18, f"{tick:g}", 'text-anchor="middle"'))
    for tick in up.ticks:
        parts.append(f'<path d="M{_LEFT} {up.place(tick)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 8, up.place(tick) + 4, f"{tick:g}", 'text-anchor="end"'))
    for index, ((name, line), colour) in enumerate(zip(lines.items(), itertools.cycle(_COLOURS))):
        placed = [(across.place(x), up.place(y)) for x, y in line]
        dots = placed if len(placed) <= _MOST_DOTS else []
        path = " ".join(f"{x},{y}" for x, y in placed)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in dots]
        parts.append(_text(_RIGHT + 16, _TOP + 10 + 20 * index, name, f'fill="{colour}"'))
    size = (
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" font-family="sans-serif" font-size="12"'
    )
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'
