"""Run a few commands on a pretrained ResNet-18, and draw their terminal for the README: `python -m scripts.picture`.

It needs the packages of `make test`, and downloads the weights.
"""

import os
import pty
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from html import escape
from pathlib import Path

from rich.console import Console
from rich.text import Text

from benchmarks import networks

PICTURE = Path(__file__).parents[1] / "docs" / "run.svg"
COMMANDS = ("mnnconv convert resnet18.onnx --verify --stock", "mnnconv bench resnet18.mnn")
BACKGROUND, FOREGROUND, DIM = "#0d1117", "#e6edf3", "#9198a1"
#: By their ANSI numbers.
COLOURS = {1: "#ff7b72", 2: "#3fb950", 3: "#d29922", 6: "#39c5cf", 8: DIM}
FONT_SIZE, CHARACTER, LINE, MARGIN = 14, 8.45, 19, 18


def results(command, folder):
    """What a command prints on a terminal, less the progress that it would erase."""
    reader, terminal = pty.openpty()
    words, printed = [sys.executable, "-m", *shlex.split(command)], b""
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "", "COLUMNS": "100"}
    with subprocess.Popen(words, cwd=folder, stdout=terminal, env=environment) as process:
        os.close(terminal)
        with suppress(OSError):  # how Linux ends a terminal's output
            while chunk := os.read(reader, 4096):
                printed += chunk
    os.close(reader)
    if process.returncode:
        raise SystemExit(f"{command} ended with exit code {process.returncode}")
    return [Text.from_ansi(line) for line in printed.decode().splitlines()]


def span(text, style):
    colour = COLOURS[style.color.number] if style and style.color else DIM if style and style.dim else FOREGROUND
    weight = ' font-weight="bold"' if style and style.bold else ""
    return f'<tspan fill="{colour}"{weight}>{escape(text)}</tspan>'


def draw(lines):
    width, height = round(2 * MARGIN + CHARACTER * max(map(len, lines))), 2 * MARGIN + LINE * len(lines)
    size = f'viewBox="0 0 {width} {height}" width="{width}" height="{height}"'
    font = f'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="{FONT_SIZE}"'
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img" {font}>']
    parts.append(f'<rect width="{width}" height="{height}" rx="8" fill="{BACKGROUND}"/>')
    for number, line in enumerate(lines):
        spans = "".join(span(segment.text, segment.style) for segment in line.render(Console()))
        parts.append(f'<text x="{MARGIN}" y="{MARGIN + FONT_SIZE + LINE * number}" xml:space="preserve">{spans}</text>')
    return "\n".join([*parts, "</svg>\n"])


def main():
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(networks.path("resnet18_pretrained"), Path(folder, "resnet18.onnx"))
        for command in COMMANDS:
            lines += [Text.assemble(("$ ", "cyan"), (command, "bold")), *results(command, folder), Text()]
    PICTURE.write_text(draw(lines[:-1]), encoding="utf-8")


if __name__ == "__main__":
    main()
