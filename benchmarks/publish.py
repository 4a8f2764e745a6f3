"""Measure the named records, then write docs/benchmarks.md and its chart from all of them.

`page.md` is the page's text. A line `{{NAME: COMMAND}}` in it stands for the record `results/NAME.md`, which holds the
command, the machine that ran it, and the Markdown that it printed.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks import chart
from benchmarks.race import machine

ROOT = Path(__file__).parents[1]
TEMPLATE, RESULTS = ROOT / "benchmarks" / "page.md", ROOT / "benchmarks" / "results"
RECORD = re.compile(r"^\{\{([\w-]+): (python .+)\}\}$", re.MULTILINE)
HEADER = "<!-- Written by `python -m benchmarks.publish` from benchmarks/page.md and benchmarks/results. -->\n\n"


def commands():
    return dict(RECORD.findall(TEMPLATE.read_text(encoding="utf-8")))


def record(name):
    return (RESULTS / f"{name}.md").read_text(encoding="utf-8").strip()


def measure(name, command):
    """A command that fails leaves its old record."""
    words = [sys.executable, *shlex.split(command)[1:]]
    done = subprocess.run(words, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8")
    print(done.stdout, flush=True)
    if done.returncode:
        raise SystemExit(f"{command} ended with exit code {done.returncode}, so {name} was not recorded")
    printed = done.stdout.strip("\n")
    body = printed if tables(printed) else f"```text\n{printed}\n```"
    (RESULTS / f"{name}.md").write_text(f"`{command}` on {machine()}:\n\n{body}\n", encoding="utf-8")


def tables(markdown):
    """Each table as {the title of its first column: {row: {column: cell}}}."""
    found = {}
    for table in re.findall(r"(?:^\|.*\n?)+", markdown, re.MULTILINE):
        (title, *columns), _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        found[title] = {name: dict(zip(columns, cells, strict=True)) for name, *cells in rows}
    return found


def latency_chart():
    panels = {
        title: {
            network: {engine: float(cells[engine]) for engine in chart.COLOURS}
            for network, cells in rows.items()
            if cells["mnnconv"]
        }
        for title, rows in tables(record("latency")).items()
        if re.fullmatch(r"\d+ threads?", title)
    }
    processor = re.match(r"`.+` on (.+):", record("latency"))[1]
    return chart.draw(f"Float latency on {processor}; shorter is better", panels)


def rendered():
    """The text of each generated file."""
    page = RECORD.sub(lambda line: record(line[1]), TEMPLATE.read_text(encoding="utf-8"))
    return {ROOT / "docs" / "benchmarks.md": HEADER + page, ROOT / "docs" / "latency.svg": latency_chart()}


def main(arguments=None):
    known = commands()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(known)}")
    names = parser.parse_args(arguments).names
    if unknown := [name for name in names if name not in known]:
        parser.error(f"{TEMPLATE.name} has no record named {', '.join(unknown)}")
    for name in names:
        measure(name, known[name])
    for path, text in rendered().items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
