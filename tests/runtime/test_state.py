"""State between runs gives what feeding the outputs back by hand gives."""

import tracemalloc

import numpy as np
import pytest

from mnnconv import Interpreter, Session, UsageError, schema
from mnnconv.ir import F32, I32, Graph, Type, Value, build, ops
from tests.runtime.cpu.test_streams import decoder
from tests.support import assert_close, randn

CACHES = {"past_keys": "keys", "past_values": "values"}


def saved(folder, function, inputs, outputs):
    values = [Value(Type(*kind), name) for name, kind in inputs.items()]
    schema.write(Graph(values, dict(zip(outputs, function(*values), strict=True))), folder / "m.mnn", source="ONNX")
    return folder / "m.mnn"


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    inputs = {"x": (F32, (None, None, 32)), **dict.fromkeys(CACHES, (F32, (None, 2, None, 8)))}
    return saved(tmp_path_factory.mktemp("state"), decoder, inputs, ["y", *CACHES.values()])


def follow(path, session, links, feeds, state):
    """Run `session` beside a plain reference that starts from `state`."""
    reference = Session(path, "reference")
    for given in feeds:
        expected = reference.run(state | given)
        state = {name: expected.pop(output) for name, output in links.items()}
        actual = session.run(given)
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_close(actual[name], expected[name], 1e-5)
    for name, array in session.get_state().items():
        assert array.shape == state[name].shape
        assert_close(array, state[name], 1e-5)


def empty_caches(batch=1):
    return {name: np.zeros((batch, 2, 0, 8), F32) for name in CACHES}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_cache_grows_through_prompts_and_single_tokens(language_model, backend):
    session = Session(language_model, backend, state=CACHES)
    assert (list(session.inputs), list(session.outputs)) == (["x"], ["y"])
    lengths = [1, 1, 5, 1, 1, 188, 1, 1, 1, 1, 1, 450, 1, 3]
    follow(
        language_model, session, CACHES, [{"x": randn(1, n, 32, seed=i)} for i, n in enumerate(lengths)], empty_caches()
    )
    session.reset_state()
    follow(language_model, session, CACHES, [{"x": randn(1, n, 32)} for n in (300, 1)], empty_caches())


def test_a_step_copies_no_cache_and_needs_no_new_plan(language_model):
    session, token = Session(language_model, state=CACHES), {"x": randn(1, 1, 32)}
    session.run({"x": randn(1, 150, 32)})
    for _ in range(800):
        session.run(token)
    assert session._state._executor.plans_made == 2
    kernels = [timing.kernel for timing in session.profile(token)]
    assert (kernels.count("append in place"), kernels.count("attention")) == (2, 1)
    assert session.get_state()["past_keys"].shape == (1, 2, 950, 8)
    tracemalloc.start()
    session.run(token)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < session.get_state()["past_keys"].nbytes


def test_passing_the_state_replaces_it_and_shares_no_memory(language_model):
    session, start = Session(language_model, state=CACHES), {name: randn(3, 2, 4, 8) for name in CACHES}
    follow(language_model, session, CACHES, [{"x": randn(3, 2, 32), **start}, {"x": randn(3, 1, 32)}], {})
    np.testing.assert_array_equal(start["past_keys"], randn(3, 2, 4, 8))
    saved_state = session.get_state()
    first = session.run({"x": randn(3, 1, 32)})
    session.run({"x": randn(3, 2, 32)})
    np.testing.assert_array_equal(session.run({"x": randn(3, 1, 32), **saved_state})["y"], first["y"])


def test_a_failed_run_leaves_the_state(tmp_path):
    def model(x, positions, past):
        joined = build.concat([past, x * 2], 0)
        return [build.take(joined, positions), joined]

    inputs = {"x": (F32, (None,)), "positions": (I32, (1,)), "past": (F32, (None,))}
    session = Session(saved(tmp_path, model, inputs, ["y", "present"]), state={"past": "present"})
    assert session.run({"x": [1, 2], "positions": [1]})["y"] == [4]
    with pytest.raises(UsageError, match=r"'x' \[1\], 'positions' \[1\]\) and its state.*out of range"):
        session.run({"x": [7], "positions": [3]})
    assert session.run({"x": [5], "positions": [-1]})["y"] == [10]
    assert session.get_state()["past"].tolist() == [2, 4, 10]


def test_entries_whose_count_depends_on_values_are_appended_though_nothing_reads_them(tmp_path):
    def model(x, past):
        kept = build.take(x, ops.NonZero()(ops.Binary("gt")(build.take(x, 0, 1), 0)).squeeze(1))
        return [build.reduce("sum", past, [0]), build.concat([past, ops.Dense()(kept, randn(3, 3), randn(3))], 0)]

    path = saved(tmp_path, model, {"x": (F32, (None, 3)), "past": (F32, (None, 3))}, ["sum", "present"])
    feeds = [{"x": randn(n, 3, seed=n)} for n in (9, 1, 2, 0, 30, 500, 31, 32)]
    follow(path, Session(path, state={"past": "present"}), {"past": "present"}, feeds, {"past": np.zeros((0, 3), F32)})


@pytest.fixture
def recurrence(tmp_path):
    def model(x, h):
        following = ops.Unary("tanh")(ops.Dense()(h, randn(4, 4), randn(4)) + x)
        return [following * 2, following, x.slice(1, 0, 2)]

    return saved(tmp_path, model, dict.fromkeys("xh", (F32, (None, 4))), ["y", "next", "short"])


def test_a_recurrent_state_starts_from_zeros(recurrence):
    feeds = [{"x": randn(1, 4, seed=seed)} for seed in range(4)]
    follow(recurrence, Session(recurrence, state={"h": "next"}), {"h": "next"}, feeds, {"h": np.zeros((1, 4), F32)})


def test_the_interpreter_takes_a_state(recurrence):
    interpreter, plain = Interpreter(recurrence), Session(recurrence, state={"h": "next"})
    session = interpreter.create_session(state={"h": "next"})
    interpreter.get_session_input(session).copy_from(randn(1, 4))
    for _ in range(2):
        interpreter.run_session(session)
        assert_close(interpreter.get_session_output(session, "y").numpy(), plain.run({"x": randn(1, 4)})["y"], 0)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"hh": "next"}, "no input 'hh'; did you mean 'h'"),
        ({"h": "nest"}, "no output 'nest'"),
        ({"h": "short"}, r"float32\[\?,2\], so it cannot feed input 'h'"),
        ({"h": "next", "x": "next"}, "only one input"),
        (["h", "next"], "must be a dict"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(recurrence, state, message):
    with pytest.raises(UsageError, match=message):
        Session(recurrence, state=state)


def test_a_session_with_a_state_runs_only_as_a_whole(recurrence):
    with pytest.raises(UsageError, match="cannot be used in a session with a state"):
        Session(recurrence, state={"h": "next"}).run({"x": randn(1, 4)}, outputs=["y"])
