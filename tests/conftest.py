import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests import support
from tests.support import targets

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--targets",
        choices=["schema", "usual", "every"],
        default="schema",
        help="what runs on emulated Arm and in older releases of stock MNN: the files of tests/schema, "
        "those of all tests on the usual targets, or those of all tests on every target",
    )
    parser.addoption(
        "--gpus",
        default="usual",
        help="the APIs that tests/runtime/gpu runs on: every, some names with commas between them, "
        "or usual, which runs one case of each test on Vulkan, and a few tests on OpenGL",
    )


@pytest.fixture(autouse=True)
def _active_targets(request):
    chosen = request.config.getoption("--targets")
    if chosen == "every":
        targets.active[:] = targets.EVERY_TARGET
    elif chosen == "usual" or request.path.is_relative_to(Path(__file__).parent / "schema"):
        targets.active[:] = targets.USUAL_TARGETS
    yield
    targets.active.clear()


@pytest.fixture(scope="session")
def shared():
    """The folder of real models and images."""
    if not (support.SHARED / "models").is_dir():
        pytest.skip(f"the real models and images are not at {support.SHARED}; set MNNCONV_SHARED")
    return support.SHARED


@pytest.fixture
def without_pairs(monkeypatch):
    """The CPU multiplies as it does where no adders are to spare: with no scales of its own, and no room for them."""
    monkeypatch.setattr("mnnconv.runtime.cpu.paired.suits", lambda b, rows, w: False)


def _fail_if_skipped_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"a skip fails in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))
