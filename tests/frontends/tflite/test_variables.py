"""State that LiteRT keeps between calls, and signatures: a stream of calls gives the same results in both."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import mnnconv
from mnnconv.errors import UsageError
from tests.frontends.tflite.nets import NONE, RELU, TANH, Net, T, fed, integers, options, variable, x
from tests.support import assert_close, check_file, randn, stock

ADD = options("Add")


def check_stream(net, folder, calls, tolerance=1e-4):
    """Feeds each state from the last run, by hand in stock and through `state` here. `verify` sets the states."""
    source = net.save(folder)
    path = mnnconv.convert(source, folder / "m.mnn").path
    litert = Interpreter(str(source), experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    litert.allocate_tensors()
    links = {name: f"{name}/next" for name in mnnconv.Session(path).inputs if name not in net.feeds}
    session = mnnconv.Session(path, state=links)
    states = session.get_state()
    for feeds in calls:
        for detail in litert.get_input_details():
            litert.set_tensor(detail["index"], feeds[detail["name"]])
        litert.invoke()
        ours, theirs = session.run(feeds), stock().run(path, feeds | states)
        states = {name: theirs[output] for name, output in links.items()}
        for detail in litert.get_output_details():
            for results in (ours, theirs):
                assert_close(results[detail["name"]], litert.get_tensor(detail["index"]), tolerance)
    assert mnnconv.verify(path, source).passed
    return mnnconv.Session(path)


def frames(*shape, count=4):
    return [{"x": randn(*shape, seed=i)} for i in range(count)]


def handle(graph, name):
    return graph.op("VAR_HANDLE", opts=options("VarHandle", container="", sharedName=name), out="resource")


def initialized(**values):
    net = Net()
    init = Net(net)
    for name, value in values.items():
        init.op("ASSIGN_VARIABLE", handle(init, name), value, out=[])
    net.op("CALL_ONCE", opts=options("CallOnce", initSubgraphIndex=init.number), out=[])
    return net


def accumulate(graph, name, value):
    held = graph.op("READ_VARIABLE", handle(graph, name), out=T(shape=(3,)))
    total = graph.op("ADD", held, value, opts=ADD, out=T(shape=(3,), name=f"new {name}"))
    graph.op("ASSIGN_VARIABLE", handle(graph, name), total, out=[])
    return total


def test_variables_that_change(tmp_path):
    net = initialized(first=np.zeros(3, np.float32), second=randn(3), weights=randn(3, seed=1))
    weights = net.op("READ_VARIABLE", handle(net, "weights"), out=T(shape=(3,)))
    first = accumulate(net, "first", net.op("MUL", x(3, name="x"), weights, opts=options("Mul"), out=T(shape=(3,))))
    session = check_stream(net.gives(accumulate(net, "second", first)), tmp_path, frames(3))
    assert list(session.inputs) == ["x", "first", "second"]
    assert list(session.outputs) == ["new second", "first/next", "second/next", "second/initial"]
    assert [x.name for x in net.load(outputs=["new first"]).inputs] == ["x", "first"]


def test_a_quantized_ring_buffer(tmp_path):
    def bytes_(*shape, **fields):
        return T(type="int8", shape=shape, scale=0.1, zero=-20, **fields)

    net = initialized(ring=T(np.full((1, 2), -20, np.int8), scale=0.1, zero=-20))
    past = net.op("READ_VARIABLE", handle(net, "ring"), out=bytes_(1, 2))
    frame = net.op("QUANTIZE", x(1, 1, name="x"), out=bytes_(1, 1))
    window = net.op("CONCATENATION", past, frame, opts=options("Concatenation", axis=1), out=bytes_(1, 3))
    net.op("ASSIGN_VARIABLE", handle(net, "ring"), net.op("SLICE", window, [0, 1], [1, 2], out=bytes_(1, 2)), out=[])
    session = check_stream(net.gives(window), tmp_path, frames(1, 1))
    assert session.inputs["ring"].dtype == np.float32
    assert "ring/initial" not in session.outputs


def test_assignments_in_a_branch_and_in_a_loop(tmp_path):
    net = initialized(total=randn(3))
    then, otherwise, cond, body = (Net(net) for _ in range(4))
    then.gives(accumulate(then, "total", then.add(x(3))))
    otherwise.gives(otherwise.op("NEG", x(3), out=T(shape=(3,))))
    cond.gives(cond.op("GREATER", fed(0), 0, out="bool"))
    accumulate(body, "total", randn(3, seed=1))
    body.gives(body.op("SUB", fed(0), 1, opts=options("Sub"), out="int32"))
    branches = options("If", thenSubgraphIndex=then.number, elseSubgraphIndex=otherwise.number)
    y = net.op("IF", fed(True, name="c"), x(3, name="x"), opts=branches, out=T(shape=(3,)))
    loop = options("While", condSubgraphIndex=cond.number, bodySubgraphIndex=body.number)
    net.op("WHILE", fed(2, name="n"), opts=loop, out="int32")
    calls = [each | {"c": np.array(i != 1), "n": np.array(i, np.int32)} for i, each in enumerate(frames(3))]
    check_stream(net.gives(y), tmp_path, calls)


@pytest.mark.parametrize(("rank", "activation", "bias"), [(1, NONE, None), (2, RELU, randn(3)), (3, TANH, randn(2))])
def test_svdf(rank, activation, bias, tmp_path):
    net, settings = Net(), options("SVDF", rank=rank, fusedActivationFunction=activation)
    y = net.op("SVDF", x(2, 5, name="x"), randn(6, 5), randn(6, 4), bias, variable(2, 24), opts=settings)
    check_stream(net.gives(y), tmp_path, frames(2, 5, count=6))


def test_integer_svdf(tmp_path):
    net = Net()
    frame = net.op("QUANTIZE", x(1, 5, name="x"), out=T(type="int8", shape=(1, 5), scale=0.03, zero=3))
    features = T(integers(8, 5, low=-127, high=127, dtype=np.int8), scale=0.01)
    times = T(integers(8, 4, low=-900, high=900, dtype=np.int16), scale=0.001)
    bias, memory = (
        T(integers(4) * 10**5, scale=1e-7),
        T(type="int16", shape=(1, 32), scale=1e-4, extra={"isVariable": True}),
    )
    settings, result = options("SVDF", rank=2, fusedActivationFunction=RELU), T(type="int8", scale=0.05, zero=-10)
    y = net.op("SVDF", frame, features, times, bias, memory, opts=settings, out=result)
    check_stream(net.gives(y), tmp_path, frames(1, 5, count=6), tolerance=2e-2)


def test_the_choice_of_a_signature(tmp_path, caplog):
    net = initialized(total=randn(3))
    other = Net(net)
    other.op("CALL_ONCE", opts=options("CallOnce", initSubgraphIndex=1), out=[])
    net.gives(accumulate(net, "total", net.add(x(3, name="x"))))
    held = other.op("READ_VARIABLE", handle(other, "total"), out=T(shape=(3,)))
    other.gives(other.op("MUL", x(3, name="gain"), held, opts=options("Mul"), out=T(shape=(3,), name="scaled")))
    net.model.signatureDefs = [
        schema.SignatureDefT([], [], "add", 0),
        schema.SignatureDefT([], [], "peek", other.number),
    ]
    source, path, gain = net.save(tmp_path), tmp_path / "m.mnn", randn(3, seed=5)
    mnnconv.convert(source, path)
    assert "--signature chooses 'peek'" in caplog.text
    mnnconv.convert(source, path, signature="peek")
    assert "'total', which another signature assigns" in caplog.text
    check_file(path, {"gain": gain}, {"scaled": gain * randn(3)})
    assert mnnconv.verify(path, source).passed
    mnnconv.convert(source, path, signature="peek", inputs=["total"], verify=True)
    assert list(mnnconv.Session(path).inputs) == ["gain", "total"]
    with pytest.raises(UsageError, match="no signature 'poke'; it has 'add', 'peek'"):
        mnnconv.convert(source, path, signature="poke")
