"""Draws ratios over message size as an SVG, with both axes logarithmic and 1.0 always in view."""

from collections.abc import Mapping
from math import ceil, floor, log2

from tables import size_text

WIDTH, HEIGHT = 820, 440
LEFT, RIGHT, TOP, BOTTOM = 70, 785, 50, 385
# Told apart with any kind of colour vision.
COLOURS = ("#0072b2", "#56b4e9", "#d55e00", "#e69f00")


def line(x1: float, y1: float, x2: float, y2: float, colour: str, width: float = 1) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" {stroke(colour, width)}/>'


def stroke(colour: str, width: float) -> str:
    return f'fill="none" stroke="{colour}" stroke-width="{width}"'


def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{words}</text>'


def draw(curves: Mapping[str, Mapping[int, float]]) -> str:
    """`curves` has, for each name in the legend, the ratio at each size."""
    sizes = [log2(size) for curve in curves.values() for size in curve]
    ratios = [log2(ratio) for curve in curves.values() for ratio in curve.values()]
    first = floor(min(sizes))
    last = max(ceil(max(sizes)), first + 1)
    low, high = min(floor(min(ratios)), -1), max(ceil(max(ratios)), 1)

    def x(power: float) -> float:
        return LEFT + (RIGHT - LEFT) * (power - first) / (last - first)

    def y(power: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (power - low) / (high - low)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}"'
        ' font-family="sans-serif" font-size="13">',
        "<title>Speed of rucx relative to UCX, by message size</title>",
        '<rect width="100%" height="100%" fill="white"/>',
        text((LEFT + RIGHT) / 2, HEIGHT - 12, "Message size"),
        '<g transform="rotate(-90)">',
        text(-(TOP + BOTTOM) / 2, 20, "UCX's time / rucx's time (higher is better)"),
        "</g>",
    ]
    for power in range(first, last + 1, 2 if last - first > 12 else 1):
        parts.append(line(x(power), TOP, x(power), BOTTOM, "#ddd"))
        parts.append(text(x(power), BOTTOM + 18, size_text(2**power)))
    for power in range(low, high + 1):
        parts.append(line(LEFT, y(power), RIGHT, y(power), "#ddd"))
        parts.append(text(LEFT - 8, y(power) + 4, f"{2.0**power:g}&#215;", "end"))
    parts.append(f'<path d="M{LEFT} {TOP}V{BOTTOM}H{RIGHT}" {stroke("#555", 1)}/>')
    parts.append(line(LEFT, y(0), RIGHT, y(0), "black", 1.5))
    for place, (name, curve) in enumerate(curves.items()):
        points = " ".join(f"{x(log2(size)):.1f},{y(log2(curve[size])):.1f}" for size in curve)
        parts.append(f'<polyline points="{points}" {stroke(COLOURS[place], 2)}/>')
        left = LEFT + 180 * place
        parts.append(line(left, 25, left + 26, 25, COLOURS[place], 3))
        parts.append(text(left + 32, 29, name, "start"))
    return "\n".join([*parts, "</svg>\n"])
