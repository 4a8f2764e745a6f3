"""How long a network's HTML report takes to open and to answer: `python -m benchmarks.report [NAME]`.

The page is that of `inspect` at open sizes, which has the most layers. Each round starts a new browser.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import mnnconv
from benchmarks import networks
from benchmarks.race import header, row
from tests.report import browser as chromium
from tests.support import commands

ROUNDS = 3
CLICKS = {"sort": "#layers th:nth-child(4) button", "recolour": "#measures button:last-child", "zoom": "#zoom-out"}


def seconds(action, argument):
    start = time.perf_counter()
    action(argument)
    return time.perf_counter() - start


def measure(page):
    with chromium.launched() as browser:
        times = {"open": seconds(browser.open, page)}
        times |= {name: seconds(browser.click, selector) for name, selector in CLICKS.items()}
        return len(browser.each(".box")), times


def main(name="bert_base"):
    with tempfile.TemporaryDirectory() as folder:
        model, page = mnnconv.convert(networks.path(name), Path(folder) / "model.mnn").path, Path(folder) / "page.html"
        assert commands.mnnconv("inspect", model, "--html", page).code == 0
        counts, rounds = zip(*(measure(page) for _ in range(ROUNDS)), strict=True)
        size = page.stat().st_size / 1e3
    header("Network", "Layers", "Page, kB", *(f"To {action}, s" for action in rounds[0]))
    medians = (f"{statistics.median(times[action] for times in rounds):.1f}" for action in rounds[0])
    row(networks.TITLES[name], counts[0], f"{size:.0f}", *medians)


if __name__ == "__main__":
    main(*sys.argv[1:])
