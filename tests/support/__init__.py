"""What tests share: seeded data, the real models, and one check that runs a file everywhere it must run."""

import pytest

pytest.register_assert_rewrite("tests.support.checks")

from tests.support.checks import (  # noqa: E402
    assert_close,
    assert_same_distribution,
    check_file,
    check_graph,
    check_model,
)
from tests.support.data import SHARED, manifest, manifest_inputs, placeholders, randn  # noqa: E402
from tests.support.targets import stock  # noqa: E402

__all__ = [
    "SHARED",
    "assert_close",
    "assert_same_distribution",
    "check_file",
    "check_graph",
    "check_model",
    "manifest",
    "manifest_inputs",
    "placeholders",
    "randn",
    "stock",
]
