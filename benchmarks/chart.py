"""The README's chart, on a logarithmic scale: a bar for each whole program, then one for each other suite."""

import math
from collections.abc import Sequence
from statistics import geometric_mean, median

from results import Row
from tables import measured_by_suite

ROW, LEFT, TOP, SPAN = 17, 260, 46, 480
Line = tuple[str, float | None]  # A bar's label and ratio, or a heading.


def _lines(rows: Sequence[Row]) -> list[Line]:
    lines: list[Line] = []
    others: list[Line] = []
    for suite, measured in measured_by_suite(rows):
        ratios = [row.run_ratio for row in measured]
        mean = geometric_mean(ratios)
        if suite.has_whole_programs:
            lines.append((f"{suite.title}: geometric mean {mean:.2f}x, median {median(ratios):.2f}x", None))
            lines += sorted(((row.label, row.run_ratio) for row in measured), key=lambda bar: -bar[1])
        else:
            others.append((f"{suite.title} ({len(ratios)})", mean))
    return [*lines, ("Geometric means of the other suites", None), *others] if others else lines


def draw(rows: Sequence[Row]) -> str:
    lines = _lines(rows)
    octaves = [0, 1, *(math.log2(ratio) for _, ratio in lines if ratio)]
    low, high = math.floor(min(octaves)), math.ceil(max(octaves))

    def x(ratio: float) -> float:
        return round(LEFT + SPAN * (math.log2(ratio) - low) / (high - low), 1)

    bottom = TOP + ROW * len(lines)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + SPAN + 50}" height="{bottom + 10}"'
        ' font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="18" font-weight="bold" font-size="14">Run speed of fusel over XLA:CPU</text>',
    ]
    for tick in (2.0**octave for octave in range(low, high + 1)):
        colour = "black" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x(tick)} {TOP - 4}V{bottom}" stroke="{colour}"/>')
        parts.append(f'<text x="{x(tick)}" y="{TOP - 8}" text-anchor="middle">{tick:g}x</text>')
    for number, (label, ratio) in enumerate(lines):
        y = TOP + ROW * number + ROW // 2
        if ratio is None:
            parts.append(f'<path d="M0 {y}H{LEFT + SPAN + 50}" stroke="#eee" stroke-width="{ROW - 1}"/>')
            parts.append(f'<text x="10" y="{y + 4}" font-weight="bold">{label}</text>')
            continue
        colour = "#2a7ab9" if ratio >= 1 else "#d1603d"
        parts.append(f'<text x="{LEFT - 10}" y="{y + 4}" text-anchor="end">{label}</text>')
        parts.append(f'<path d="M{x(1)} {y}H{x(ratio)}" stroke="{colour}" stroke-width="{ROW - 5}"/>')
        parts.append(f'<text x="{max(x(ratio), x(1)) + 4}" y="{y + 4}">{ratio:.2f}</text>')
    return "\n".join([*parts, "</svg>\n"])
