"""Latencies as an SVG of bars: a panel for each number of threads, and in it a group for each network."""

from html import escape

from benchmarks.race import number

COLOURS = {
    "mnnconv": "#0b6bcb",
    "OpenVINO": "#3d444d",
    "onnxruntime": "#6e7781",
    "LiteRT": "#939da8",
    "ncnn": "#b4bcc5",
    "stock MNN": "#d5dbe1",
}
MARGIN, TOP, NAMES, BARS, LABELS = 16, 92, 96, 240, 104
BAR = 13
GROUP = BAR * len(COLOURS) + 16


def draw(title, panels):
    """`panels` maps titles to {network: {engine: milliseconds}}. Each network's bars are scaled to its longest."""
    networks = list(next(iter(panels.values())))
    width, height = 2 * MARGIN + NAMES + len(panels) * (BARS + LABELS), TOP + GROUP * len(networks)
    parts = [f"<title>{escape(title)}</title>", _box(0, 0, width, height, "#fff"), _text(MARGIN, 26, title, 14, True)]
    for i, (engine, colour) in enumerate(COLOURS.items()):
        parts += [_box(MARGIN + 110 * i, 40, 11, 11, colour), _text(MARGIN + 110 * i + 16, 50, engine)]
    parts += [_text(MARGIN, TOP + GROUP * i + len(COLOURS) * BAR // 2 + 4, name) for i, name in enumerate(networks)]
    for column, (heading, table) in enumerate(panels.items()):
        left = MARGIN + NAMES + column * (BARS + LABELS)
        parts.append(_text(left, TOP - 10, heading, bold=True))
        for i, name in enumerate(networks):
            longest = max(panel[name][engine] for panel in panels.values() for engine in COLOURS)
            parts += _group(left, TOP + GROUP * i, table[name], BARS / longest)
    size = f'viewBox="0 0 {width} {height}" width="{width}" height="{height}"'
    frame = f'{size} role="img" font-family="sans-serif" fill="#1f2328"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def _group(left, top, times, scale):
    for i, (engine, colour) in enumerate(COLOURS.items()):
        length, y = times[engine] * scale, top + BAR * i
        yield _box(left, y, length, BAR - 2, colour)
        yield _text(left + length + 5, y + BAR - 3, f"{number(times[engine])} ms", 11, bold=i == 0)


def _box(x, y, width, height, colour):
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def _text(x, y, text, size=12, bold=False):
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.0f}" y="{y}" font-size="{size}"{weight}>{escape(text)}</text>'
