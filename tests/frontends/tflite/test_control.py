import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from mnnconv.errors import InvalidModelError
from tests.frontends.tflite.nets import Net, T, check, fed, kinds, options, x
from tests.support import randn


def one_op_subgraph(parent, kind):
    inner = Net(parent)
    return inner.gives(inner.op(kind, x(2, 3))).number


def test_if():
    net = Net()
    opts = options("If", thenSubgraphIndex=one_op_subgraph(net, "EXP"), elseSubgraphIndex=one_op_subgraph(net, "NEG"))
    net.gives(net.op("IF", fed([True], name="flag"), x(2, 3), opts=opts))
    check(net, {"flag": np.array([False])})


def counting_loop(step, rows=(2, 3)):
    """`step` changes a matrix `count` times, given weights that go round the loop untouched."""
    net = Net()
    cond, body = Net(net), Net(net)

    def variables(graph):
        return [graph.add(spec) for spec in (fed(0), x(2, 3, signature=rows), x(3, 3))]

    cond.gives(cond.op("GREATER", variables(cond)[0], 0, out="bool"))
    count, state, w = variables(body)
    body.gives(body.op("SUB", count, 1, opts=options("Sub"), out="int32"), step(body, state, w), w)
    opts = options("While", condSubgraphIndex=cond.number, bodySubgraphIndex=body.number)
    out = ["int32", T(shape=(2, 3), signature=rows), T(shape=(3, 3))]
    return net.gives(net.op("WHILE", fed(3, name="count"), x(2, 3), randn(3, 3), opts=opts, out=out)[1])


def test_while_keeps_its_weights_constant():
    net = counting_loop(
        lambda body, state, w: body.op("FULLY_CONNECTED", state, w, None, opts=options("FullyConnected"))
    )
    assert "Dense" in kinds(net.load())
    check(net, {"count": np.array(0, np.int32)})


def test_while_with_a_growing_variable():
    net = counting_loop(
        lambda body, state, w: body.op("CONCATENATION", state, w, opts=options("Concatenation")), (-1, 3)
    )
    check(net, {"count": np.array(1, np.int32)})


def composite(net, number):
    opts = schema.StableHLOCompositeOptionsT(
        name="example.op", compositeAttributes=flexbuffers.Dumps({}), decompositionSubgraphIndex=number
    )
    return net.gives(net.op("STABLEHLO_COMPOSITE", x(2, 3), opts=opts))


def test_composite():
    net = Net()
    check(composite(net, one_op_subgraph(net, "TANH")))


@pytest.mark.parametrize(("number", "message"), [(0, "calls itself"), (5, "no subgraph 5")])
def test_bad_subgraph(number, message):
    with pytest.raises(InvalidModelError, match=message):
        composite(Net(), number).load()
