"""Draws the accuracy table's dynamic rows as an SVG bar chart."""

from html import escape
from pathlib import Path

Row = dict[str, str]

WIDTH, LABEL_WIDTH, BAR_ROOM, LINE = 720, 330, 340, 22
OURS, THEIRS, INK = "#1f6fb2", "#a0a8b0", "#222"
TITLE = "KL divergence from the source, W8A8 (thousandths of a nat per token; lower is better)"


def dynamic_bars(rows: list[Row]) -> list[tuple[str, float]]:
    """Each recipe and its KL over both languages, the worst first."""
    bars = [
        (row["Recipe"].replace("`", ""), float(row["KL"].split(" / ")[-1]))
        for row in rows
        if row["Projections"].endswith("dynamic") and "," not in row["Projections"]
    ]
    return sorted(bars, key=lambda bar: -bar[1])


def text(x: float, line: int, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{line * LINE}" fill="{INK}"{style}>{escape(words)}</text>'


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
    size = f'width="{WIDTH}" height="{(line + 1) * LINE}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    path.write_text("\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"]))
