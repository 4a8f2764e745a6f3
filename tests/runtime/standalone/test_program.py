"""One project with every kind of input and output, built with the sanitizers."""

import re

import numpy as np
import pytest

import mnnconv
from mnnconv.ir import BOOL, F32, I64, U8, Const, Graph, Type, Value, build, named, ops
from tests.runtime.cpu.int8.graphs import conv, rounded
from tests.runtime.cpu.remote import SANITIZERS
from tests.runtime.standalone.projects import AWKWARD, Built, require
from tests.support import assert_close, randn

FEEDS = {
    "picture": np.random.default_rng(0).integers(0, 256, (1, 40, 41, 3), U8),
    AWKWARD: np.array([[0, 9, -1, 4, 2]]),
    "mask": np.array([[True, True, False, True, False]]),
    "limit": np.float32(3),
    "nothing": np.zeros((0, 2), F32),
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    require("cc")
    picture, ids, mask, limit, nothing = inputs = [Value(Type.of(x), name) for name, x in FEEDS.items()]
    features = rounded(conv(rounded(picture.astype(F32).transpose((0, 3, 1, 2)) / 64), 20, (3, 3)))
    with named(f"{AWKWARD} lookup"):
        rows = ops.Gather(0)(Const(randn(10, 24)), ids)
    scores = ops.Dense()(
        ops.Assert("the limit must be positive")(rows, ops.Binary("gt")(limit, 0)), randn(7, 24), randn(7)
    )
    outputs = {
        "features": features.transpose((0, 2, 3, 1)),
        f"{AWKWARD} scores": scores,
        "kept": ops.Select()(mask, ids, Const(np.int64(-5))),
        "count": build.reduce("sum", mask.astype(I64)),
        "above": ops.Binary("gt")(scores, limit),
        "rounded": (limit * 10).astype(I64),
        "constant": Const(np.arange(3)),
        "empty": nothing * 2,
    }
    flags = f"-DCMAKE_C_FLAGS={SANITIZERS} -Wall -Wextra -ffast-math"
    return Built.of(Graph(inputs, outputs), tmp_path_factory.mktemp("all"), flags, "-DMNN_OPTIMIZATION=-O1", threads=3)


def test_it_gives_what_a_session_does(built):
    actual, expected = built.run(FEEDS), mnnconv.Session(built.model).run(FEEDS)
    assert [(name, y.dtype, y.shape) for name, y in actual.items()] == [
        (name, y.dtype, y.shape) for name, y in expected.items()
    ]
    for name, y in expected.items():
        assert_close(actual[name], y, 1e-6)
    assert (actual["count"], actual["kept"].dtype, actual["above"].dtype) == (3, I64, BOOL)
    assert {"int8_convolve", "convolve"} <= set(built.project.kernels)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({AWKWARD: [[0, 1, 10, 2, 3]]}, "an index is out of range"),
        ({AWKWARD: [[0, 1, -11, 2, 3]]}, "an index is out of range"),
        ({AWKWARD: [[0, 1, 2**32, 2, 3]]}, "holds 4294967296, which does not fit"),
        ({AWKWARD: [[0, 1, -(2**63), 2, 3]]}, "which does not fit in the model's int32"),
        ({"limit": -1.0}, "the limit must be positive"),
        ({"limit": 1e9}, "does not fit in the 32 bits"),
    ],
)
def test_a_bad_value_is_reported_in_the_words_of_a_session(built, change, cause):
    with pytest.raises(mnnconv.UsageError, match=cause) as raised:
        mnnconv.Session(built.model).run(FEEDS | change)
    paths = built.files(FEEDS | change)
    done = built.start(*paths)
    assert done.returncode == 2
    assert cause in done.stderr
    assert (
        str(raised.value)
        .replace("result 10000000000", "result")
        .endswith(done.stderr.removeprefix("error: ").removesuffix("\n"))
    )
    assert not any(path.exists() for path in paths[len(FEEDS) :])


@pytest.mark.parametrize(
    ("index", "contents", "words"),
    [
        (0, b"\0" * 7, "has 7 bytes, but is for input 'picture': uint8[1,40,41,3], 4920 bytes"),
        (3, b"\0" * 5, "has more than 4 bytes"),
        (4, b"\0", "has more than 0 bytes"),
        (2, b"\0\1\2\1\0", "holds 2, but is for input 'mask'"),
    ],
)
def test_a_file_must_hold_its_tensor(built, index, contents, words):
    paths = built.files(FEEDS)
    paths[index].write_bytes(contents)
    done = built.start(*paths)
    assert (done.returncode, words in done.stderr) == (3, True), done.stderr


def test_wrong_arguments(built):
    first, *middle, last = built.files(FEEDS)
    before = first.read_bytes()
    for arguments, code, words in [
        ([], 2, "takes 13 files, not 0"),
        ([first, *middle, last, last], 2, "takes 13 files, not 14"),
        ([first, *middle, last, "--fast"], 2, "unknown option --fast"),
        ([first, *middle, last, "--time"], 2, "--time takes"),
        (["--time", "0", first, *middle, last], 2, "--time takes"),
        (["--time", "3x", first, *middle, last], 2, "--time takes"),
        ([first, *middle, f"{first.parent}/./{first.name}"], 2, "would replace"),
        ([first.with_name("absent"), *middle, last], 3, "cannot read"),
        ([first.parent, *middle, last], 3, "cannot read"),
        ([first, *middle, last / "absent" / "y"], 3, "cannot write"),
    ]:
        done = built.start(*arguments)
        assert (done.returncode, done.stdout, words in done.stderr) == (code, "", True), done.stderr
    assert first.read_bytes() == before


def test_it_times_itself(built):
    done = built.start("--time", "3", *built.files(FEEDS))
    found = re.fullmatch(r"median (\S+) ms, min (\S+) ms, max (\S+) ms, runs 3, threads 3\n", done.stdout)
    median, least, most = map(float, found.groups())
    assert 0 < least <= median <= most


def test_names_stay_text(built):
    assert f"  input {AWKWARD!r}: int64[1,5], 40 bytes\n" in built.start("--help").stdout
    assert f"\n    input {AWKWARD!r}: int64[1,5], 40 bytes\n" in (built.project.path / "README.md").read_text("utf-8")
    assert "#error" not in (built.project.path / "CMakeLists.txt").read_text()
