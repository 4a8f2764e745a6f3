"""Choosing the build of stock MNN that checks a file."""

import shlex
import sys
from pathlib import Path

import pytest

import mnnconv as library
from mnnconv.errors import UsageError
from mnnconv.pipeline import manifest
from mnnconv.pipeline.options.stock import StockOptions
from mnnconv.stock.settings import StockSettings
from tests.support.commands import mnnconv
from tests.support.targets import settings

SMALL = ["--inputShape", "1,3,8,8"]


def python(build):
    return settings(build).python[0]


def stock_errors(ran):
    return [output["rel_l2"] for output in ran.json["outputs"] if output["runtime"].startswith("stock")]


def test_low_precision_on_arm_has_its_own_limit(model, source):
    flags = ["verify", model, "--against", source, *SMALL, "--stock-python", python("neoverse-n1"), "--json"]
    high, low = mnnconv(*flags), mnnconv(*flags, "--stock-precision", "low")
    assert (high.code, low.code) == (0, 0)
    assert max(stock_errors(high)) < 1e-4 < max(stock_errors(low))
    assert mnnconv(*flags, "--stock-precision", "low", "--max-rel-l2", "1e-4").code == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--stock-backend", "metal"], "has no metal backend"),
        (["--stock-precision", "half"], "not one of high, normal, low"),
        (["--stock-python", "no-such-python"], "is not a program"),
        (["--stock-python", "'open"], "is not a command"),
        (["--stock-python", ""], "must be a command"),
        (["--stock-python", shlex.join([sys.executable, "-I", "-S"])], "No module named"),
    ],
)
def test_a_target_that_cannot_be_had_is_a_usage_error(model, source, flags, message):
    ran = mnnconv("verify", model, "--against", source, *SMALL, *flags)
    assert ran.code == 2
    assert message in " ".join(ran.err.split())


def test_the_flags_need_something_to_compare_with(source):
    ran = mnnconv("convert", source, "-o", "other.mnn", "--stock-precision", "low")
    assert (ran.code, Path("other.mnn").exists()) == (2, False)


def test_an_older_release_from_python(model, source):
    options = {"input_shape": (1, 3, 8, 8), "stock_python": Path(python("3.0.0"))}
    report = library.verify(model, source, **options)
    assert [run.runtime for run in report.runs] == ["mnnconv", "stock module", "stock session"]
    with pytest.raises(UsageError, match=r"stock MNN 3\.0\.0 .* has no metal backend"):
        library.verify(model, source, stock_backend="metal", **options)


def test_a_program_with_a_space_in_its_path_is_one_word(tmp_path):
    (program := tmp_path / "my python").touch()
    assert StockOptions(stock_python=str(program)).stock_python == (str(program),)
    assert StockOptions(stock_python=f"'{program}' -s").stock_python == (str(program), "-s")


def test_in_a_manifest(tmp_path):
    (tmp_path / "models.toml").write_text("""
        [defaults]
        stock_python = ["tools/python", "-s"]
        stock_precision = "low"
        [[model]]
        source = "a.onnx"
        [[model]]
        source = "b.onnx"
        stock_python = "python3.12"
        [[model]]
        source = "c.onnx"
        stock = false
    """)
    assert [job.checks[0].stock for job in manifest.load(tmp_path / "models.toml").values()] == [
        StockSettings(python=(str(tmp_path / "tools/python"), "-s"), precision="low"),
        StockSettings(python=("python3.12",), precision="low"),
        None,
    ]
