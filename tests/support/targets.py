"""The builds of stock MNN that users run, each in one process for all tests. `make stock` sets them up."""

import atexit
import functools

import pytest

from mnnconv.schema.compatibility import oldest_release
from mnnconv.schema.releases import Release
from mnnconv.stock.client import Stock
from mnnconv.stock.settings import StockSettings
from scripts.setup_stock import CORES, OLDER_RELEASES, launcher

__all__ = ["CORES", "EVERY_TARGET", "OLDER_RELEASES", "USUAL_TARGETS", "active", "can_run", "settings", "stock"]

#: (build, precision). The cores differ only in their int8 kernels, which have tests of their own.
USUAL_TARGETS = (("neoverse-n1", "high"), ("neoverse-n1", "low"), ("3.0.0", "high"))
EVERY_TARGET = (*USUAL_TARGETS, ("max", "high"), ("max", "low"), ("cortex-a53", "high"), ("3.2.0", "high"))

#: The targets on which `check_file` runs this test's files, besides the installed wheel. `conftest.py` sets them.
active = []


def settings(build=None, precision="high", **others):
    """`build` is an Arm core or an older release; by default it is the installed wheel. Skips if it is not set up."""
    if build is None:
        return StockSettings(precision=precision, **others)
    if not launcher(build).exists():
        pytest.skip(f"stock MNN for {build} is not set up; run `make stock`")
    return StockSettings(python=(str(launcher(build)),), precision=precision, **others)


def can_run(build, model):
    """False for a release that is older than the one which a file, as `schema.read` gives it, says it needs."""
    return build not in OLDER_RELEASES or Release(*map(int, build.split("."))) >= oldest_release(model.requirements)


def stock(build=None, precision="high", **others):
    """The process for a target, such as `stock()`, `stock("3.0.0")` or `stock("neoverse-n1", "low")`."""
    return _process(settings(build, precision, **others))


@functools.cache
def _process(settings):
    process = Stock(settings)
    atexit.register(process.close)
    return process
