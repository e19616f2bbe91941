"""A bar chart as SVG. It has no background, and its colours suit light and dark pages."""

from collections.abc import Mapping
from html import escape

WIDTH, LEFT, RIGHT, TOP, ROW = 640, 176, 56, 30, 22
TEXT, OURS, OTHERS = "#767f89", "#e8590c", "#8c959f"


def bars(title: str, values: Mapping[str, float], highlight: str) -> str:
    height, scale = TOP + ROW * len(values), (WIDTH - LEFT - RIGHT) / max(values.values())
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" role="img" font-family="sans-serif" font-size="13" '
        f'fill="{TEXT}">',
        f"<title>{escape(title)}</title>",
        f'<text x="{LEFT}" y="16">{escape(title)}</text>',
    ]
    for number, name in enumerate(sorted(values, key=values.__getitem__, reverse=True)):
        top, length = TOP + ROW * number, max(values[name] * scale, 1)
        colour = OURS if name == highlight else OTHERS
        style = f' fill="{OURS}" font-weight="bold"' if name == highlight else ""
        lines += [
            f'<text x="{LEFT - 8}" y="{top + 12}" text-anchor="end"{style}>{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length:.1f}" height="15" fill="{colour}"/>',
            f'<text x="{LEFT + length + 6:.1f}" y="{top + 12}"{style}>{values[name]:,.0f}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])
