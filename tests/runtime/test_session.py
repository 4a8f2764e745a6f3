import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mnnconv import Session, UnsupportedError, UsageError, schema
from mnnconv.ir import F32, I64, Graph, Type, Value, build, ops
from tests.support import assert_close, randn


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    image, ids = Value(Type(F32, (None, 3, None, None)), "image"), Value(Type(I64, (2,)), "ids")
    y = ops.Conv(strides=(1, 1), dilations=(1, 1), pads=((0, 0), (0, 0)))(image, randn(32, 3, 3, 3), randn(32))
    path = tmp_path_factory.mktemp("session") / "model.mnn"
    schema.write(Graph([image, ids], {"y": build.take(y, ids, axis=1), "next": ids + 1}), path, source="ONNX")
    return path


def feeds(seed=0, **changes):
    return {"image": randn(1, 3, 20 + seed % 3, 24, seed=seed), "ids": np.array([5, 0])} | changes


def test_it_describes_the_sources_interface(path):
    session = Session(path)
    assert [(name, x.dtype, x.shape) for name, x in session.inputs.items()] == [
        ("image", F32, (None, 3, None, None)),
        ("ids", I64, (2,)),
    ]
    assert [(name, y.dtype) for name, y in session.outputs.items()] == [("y", F32), ("next", I64)]


def test_lists_doubles_and_strided_arrays_are_taken(path):
    session, image = Session(path), feeds()["image"]
    results = session.run({"ids": [5, 0], "image": np.asfortranarray(image, np.float64)})
    np.testing.assert_array_equal(results["y"], session.run(feeds())["y"])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (randn(3), "must be a dict"),
        ({"ids": [0, 1]}, "no value was given for input 'image'"),
        (feeds(img=0), "no input 'img'; it takes 'image', 'ids'"),
        (feeds(image=randn(1, 8, 8, 3)), r"transpose it by \(0, 3, 1, 2\)"),
        (feeds(image=randn(3, 8, 8)), "add a batch axis"),
        (feeds(image=randn(1, 3, 2, 8)), "a window of 3 does not fit"),
        (feeds(ids=[0.5, 1]), "must be int64, not float64"),
        (feeds(ids=[0, 2**32]), "4294967296, which does not fit"),
        (feeds(ids=[0, 32]), "cannot run on these inputs"),
    ],
)
def test_wrong_inputs_are_explained(path, inputs, message):
    with pytest.raises(UsageError, match=message):
        Session(path).run(inputs)


@pytest.mark.parametrize("options", [{"backend": "gpu"}, {"threads": 0}])
def test_wrong_options_are_refused(path, options):
    with pytest.raises(UsageError):
        Session(path, **options)


def test_threads_may_share_a_session(path):
    session, reference = Session(path, threads=2), Session(path, backend="reference")
    with ThreadPoolExecutor(4) as pool:
        for seed, results in enumerate(pool.map(lambda seed: session.run(feeds(seed)), range(24))):
            assert_close(results["y"], reference.run(feeds(seed))["y"])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_session_works_after_a_fork(path):
    session = Session(path, threads=2)
    expected = session.run(feeds())["y"]
    if not (child := os.fork()):
        try:
            os._exit(0 if np.array_equal(session.run(feeds())["y"], expected) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def _no_memory(*_, **__):
    raise MemoryError("cannot allocate 12 bytes")


@pytest.mark.parametrize("allocator", ["cpu.memory.allocate", "cpu.builder.allocate"])
def test_running_out_of_memory_is_our_error_and_the_session_survives(path, monkeypatch, allocator):
    session = Session(path)
    with monkeypatch.context() as patch:
        patch.setattr(f"mnnconv.runtime.{allocator}", _no_memory)
        message = r"not enough memory to run the model on these inputs \('image' \[1,3,20,24\].*12 bytes"
        with pytest.raises(UnsupportedError, match=message):
            session.run(feeds())
    assert_close(session.run(feeds())["y"], Session(path, "reference").run(feeds())["y"])


def test_running_out_of_memory_while_loading_does_not_blame_the_file(path, monkeypatch):
    monkeypatch.setattr(ops.Conv, "infer", _no_memory)
    with pytest.raises(UnsupportedError, match=r"not enough memory to load .*model\.mnn"):
        Session(path)
