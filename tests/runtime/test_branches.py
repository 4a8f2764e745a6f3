import numpy as np
import pytest

import mnnconv
from mnnconv import Interpreter, Session, UsageError, schema
from mnnconv.ir import F32, Graph, Type, Value, named, ops
from mnnconv.passes import optimize
from tests.support import assert_close, randn
from tests.support.commands import save_onnx

FEEDS = {"x": randn(2, 4), "shift": randn(3)}
HIDDEN = FEEDS["x"] @ randn(4, 3)
EXPECTED = {"early": np.tanh(HIDDEN), "late": np.exp(HIDDEN + FEEDS["shift"])}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("branches")
    text = """net (float[N,4] x, float[3] shift) => (float[N,3] early, float[N,3] late) {
        hidden = MatMul(x, w)
        early = Tanh(hidden)
        moved = Add(hidden, shift)
        late = Exp(moved)
    }"""
    return mnnconv.convert(save_onnx(folder / "net.onnx", text, w=randn(4, 3)), folder / "net.mnn").path


def test_chosen_outputs_run_their_branch_and_need_only_its_inputs(path):
    session, ran = Session(path), []
    for feeds in FEEDS, {"x": FEEDS["x"]}:
        results = session.run(feeds, outputs=["early", "hidden"])
        assert list(results) == ["early", "hidden"]
        assert_close(results["early"], EXPECTED["early"])
        assert_close(results["hidden"], HIDDEN)
    session.run(FEEDS, outputs=["early"], before=lambda step: ran.append(step.name))
    assert ran == ["hidden", "early"]


@pytest.mark.parametrize(
    ("feeds", "outputs", "message"),
    [
        (FEEDS, ["hiden"], "did you mean 'hidden'"),
        (FEEDS, [], "at least one"),
        ({"x": FEEDS["x"]}, ["late"], "no value was given for input 'shift'"),
        (FEEDS | {"other": 0}, ["early"], "no input 'other'"),
    ],
)
def test_a_wrong_branch_is_explained(path, feeds, outputs, message):
    with pytest.raises(UsageError, match=message):
        Session(path).run(feeds, outputs=outputs)


def test_callbacks_see_each_op_and_cannot_change_its_tensors(path):
    before, after = [], []
    results = Session(path).run(FEEDS, before=before.append, after=after.append)
    assert [step.name for step in before] == [step.name for step in after] == ["hidden", "early", "moved", "late"]
    assert not any(step.outputs for step in before)
    assert_close(before[1].inputs["hidden"], HIDDEN)
    assert_close(after[2].outputs["moved"], HIDDEN + FEEDS["shift"])
    for name, array in EXPECTED.items():
        assert_close(results[name], array)
    with pytest.raises(ValueError, match="read-only"):
        after[0].outputs["hidden"][0] = 0


@pytest.mark.parametrize(("when", "computed"), [("before", []), ("after", ["early"])])
@pytest.mark.parametrize("answer", [bool, np.bool_])
def test_a_callback_stops_the_run(path, when, computed, answer):
    assert list(Session(path).run(FEEDS, **{when: lambda step: answer(step.name != "early")})) == computed


def test_a_callback_may_use_its_session_and_may_raise(path):
    session = Session(path)

    def nested(_):
        raise KeyError(*session.run(FEEDS))

    with pytest.raises(KeyError, match="late"):
        session.run(FEEDS, after=nested)
    assert_close(session.run(FEEDS)["late"], EXPECTED["late"])


def test_inner_tensors_have_the_sources_layout(tmp_path):
    def conv(x, name):
        with named(name):
            op = ops.Conv(strides=(1, 1), dilations=(1, 1), pads=((0, 0), (0, 0)))
            y = op(x.transpose((0, 3, 1, 2)), randn(3, 3, 2, 2), randn(3)).transpose((0, 2, 3, 1))
        y.name = name
        return y

    x, image = Value(Type(F32, (1, 6, 7, 3)), "x"), randn(1, 6, 7, 3)
    inner = conv(x, "inner")
    (expected,) = Graph([x], {"inner": inner}).eval([image])
    schema.write(optimize(Graph([x], {"y": conv(inner, "y")})), tmp_path / "m.mnn", source="TF")
    session, seen = Session(tmp_path / "m.mnn"), {}
    session.run({"x": image}, after=lambda step: seen.update(step.outputs))
    assert_close(seen["inner"], expected)
    assert_close(session.run({"x": image}, outputs=["inner"])["inner"], expected)


def test_the_interpreter_keeps_each_sessions_tensors_apart(path):
    interpreter = Interpreter(path)
    session, other = interpreter.create_session(), interpreter.create_session(threads=2)
    late = interpreter.get_session_output(session, "late")
    assert late.shape == (None, 3)
    for name, array in FEEDS.items():
        given = array.copy()
        interpreter.get_session_input(session, name).copy_from(given)
        given[...] = 0
    interpreter.run_session(session)
    assert late.shape == (2, 3)
    assert_close(late.numpy(), EXPECTED["late"])
    assert_close(np.asarray(late), EXPECTED["late"])
    with pytest.raises(UsageError, match="holds nothing yet"):
        interpreter.get_session_output(other, "late").numpy()
    with pytest.raises(UsageError, match="no value was given"):
        interpreter.run_session(other)


def test_the_interpreter_explains_misuse(path):
    with pytest.raises(mnnconv.InvalidModelError, match="cannot read"):
        Interpreter(path.with_name("absent.mnn"))
    interpreter = Interpreter(path)
    session = interpreter.create_session()
    with pytest.raises(UsageError, match="say which input; the model has 'x', 'shift'"):
        interpreter.get_session_input(session)
    with pytest.raises(UsageError, match="no output 'y'"):
        interpreter.get_session_output(session, "y")
    with pytest.raises(UsageError, match=r"must be \[3\]"):
        interpreter.get_session_input(session, "shift").copy_from(randn(4))
