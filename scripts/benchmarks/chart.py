"""SVG charts: the accuracy table's dynamic rows as bars, and KL against size as points."""

import math
from html import escape
from pathlib import Path
from typing import NamedTuple

Row = dict[str, str]

WIDTH, LABEL_WIDTH, BAR_ROOM, LINE = 720, 330, 340, 22
OURS, THEIRS, INK = "#1f6fb2", "#a0a8b0", "#222"
TITLE = "KL from the source, dynamic W8A8 (thousandths of a nat per token; lower is better)"


def dynamic_bars(rows: list[Row]) -> list[tuple[str, float]]:
    """Each recipe and its KL over both languages, the worst first."""
    bars = [
        (row["Recipe"].replace("`", ""), float(row["KL"].split(" / ")[-1]))
        for row in rows
        if row["Projections"].endswith("dynamic") and "," not in row["Projections"]
    ]
    return sorted(bars, key=lambda bar: -bar[1])


def text(x: float, line: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{line * LINE:.0f}" fill="{INK}"{style}>{escape(words)}</text>'


def bar(line: int, label: str, value: float, most: float) -> list[str]:
    length = BAR_ROOM * value / most
    colour = OURS if label.startswith("requant") else THEIRS
    place = f'x="{LABEL_WIDTH}" y="{line * LINE - 13}" width="{length:.0f}" height="16"'
    return [
        text(LABEL_WIDTH - 8, line, label, ' text-anchor="end"'),
        f'<rect {place} fill="{colour}"/>',
        text(LABEL_WIDTH + length + 6, line, f"{value:.1f}"),
    ]


def write_chart(path: Path, tables: dict[str, list[Row]]) -> None:
    groups = {model: dynamic_bars(rows) for model, rows in tables.items()}
    most = max(value for bars in groups.values() for _, value in bars)
    parts, line = [text(12, 1, TITLE)], 1
    for model, bars in groups.items():
        line += 2
        parts.append(text(12, line, model, ' font-weight="bold"'))
        for label, value in bars:
            line += 1
            parts += bar(line, label, value, most)
    write_svg(path, parts, line + 1)


def write_svg(path: Path, parts: list[str], lines: int) -> None:
    size = f'width="{WIDTH}" height="{lines * LINE}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    path.write_text("\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"]))


class Point(NamedTuple):
    name: str
    x: float
    y: float


PLOT_LINES, PLOT_LEFT, PLOT_WIDTH = 14, 60, 400


def plot(top: int, points: list[Point]) -> list[str]:
    """The points of `--max-size` are joined. KL is on a logarithmic scale."""

    def place(size: float, kl: float) -> tuple[float, float]:
        height = math.log(kl / low) / math.log(high / low)
        x = PLOT_LEFT + PLOT_WIDTH * (size - left) / (right - left)
        return x, top + (PLOT_LINES - 3) * (1 - height)

    left, right = 0.95 * min(p.x for p in points), max(p.x for p in points)
    low, high = min(p.y for p in points) / 1.3, max(p.y for p in points) * 1.3
    parts = []
    for kl in (step * 10**power for power in range(4) for step in (1, 2, 5)):
        if low < kl < high:
            x, line = place(left, kl)
            parts.append(f'<path d="M{x:.0f} {line * LINE:.0f}h{PLOT_WIDTH}" stroke="#ddd"/>')
            parts.append(text(x - 6, line + 0.2, str(kl), ' text-anchor="end"'))
    for size in (left + (right - left) * step / 4 for step in range(5)):
        x, line = place(size, low)
        parts.append(text(x, line + 1, f"{size:.0f} MB", ' text-anchor="middle"'))
    curve = [point for point in points if "max-size" in point.name]
    corners = " ".join(f"{x:.0f},{line * LINE:.0f}" for x, line in (place(*p[1:]) for p in curve))
    parts.append(f'<polyline points="{corners}" fill="none" stroke="{OURS}" stroke-width="2"/>')
    for point in points:
        x, line = place(point.x, point.y)
        colour = OURS if point.name.startswith("requant") else THEIRS
        parts.append(f'<circle cx="{x:.0f}" cy="{line * LINE:.0f}" r="4" fill="{colour}"/>')
        if point not in curve[:-1]:
            parts.append(text(x + 8, line - 0.1, point.name.replace("`", ""), ' font-size="11"'))
    return parts


def write_plot(path: Path, plots: dict[str, list[Point]]) -> None:
    parts = [text(12, 1, "KL divergence from the source (thousandths of a nat) against size")]
    for number, (model, points) in enumerate(plots.items()):
        top = 3 + number * PLOT_LINES
        parts += [text(12, top - 0.5, model, ' font-weight="bold"'), *plot(top, points)]
    write_svg(path, parts, 2 + len(plots) * PLOT_LINES)
