import json
import random

import numpy as np
import pytest

from mnnconv import schema
from mnnconv.errors import InvalidModelError, MnnconvError, UnsupportedError
from mnnconv.ir import F32, I64, Const, Graph, Type, Value, branch, build, loop, named, ops
from mnnconv.schema import tables as t
from mnnconv.schema.json import from_json, to_json
from mnnconv.schema.tables.base import Array, Scalar, Union, Vector, fields
from mnnconv.stock.client import Stock
from tests.schema.cases import graph_of, round_trip
from tests.support import check_file, randn

X = randn(1, 40, 3, 3)


def network(x, seed=0, channels=40):
    """It has every kind of table that can hold weights, in the main graph and in a subgraph."""
    conv = ops.Conv(strides=(1, 1), dilations=(1, 1), pads=((1, 0), (0, 1)), act=ops.RELU)
    y = conv(x, randn(channels, x.shape[1], 2, 2, seed=seed), randn(channels))
    rows = ops.Tile()(y.reshape(1, -1), [1, 3])
    size = rows.shape[1]
    rows = ops.LayerNorm(1, 1e-5)(rows, randn(size), randn(size, seed=1)) + randn(size, seed=2)
    return ops.ChannelAffine()(rows.unsqueeze(2, 3), randn(size, seed=3), randn(size, seed=4)).reshape(1, -1)


def with_control(x, channels=40):
    def body(i, y):
        return (
            True,
            [ops.Unary("tanh")(ops.Dense()(y, randn(channels, channels), randn(channels))) + randn(30, channels)],
            [i],
        )

    y = network(x, channels=channels).slice(1, 0, channels) + randn(30, 1)
    return [
        *loop(2, True, [y], body),
        *branch(ops.Binary("gt")(build.reduce("sum", x), 0.0), lambda: [x], lambda: [-x]),
    ]


def expected(graph):
    return dict(zip(graph.outputs, graph.eval([X]), strict=True))


def sample(kind, depth):
    if isinstance(kind, Scalar):
        return list(kind.numbers)[-1] if kind.names else kind.dtype.type(3).item()
    if isinstance(kind, Array):
        return np.arange(3).astype(kind.dtype)
    if isinstance(kind, Vector):
        return [item] * 2 if (item := sample(kind.element, depth)) is not None else None
    if kind is str:
        return '名 "x"'
    cls = t.Axis if isinstance(kind, Union) else kind
    return cls(**{field.name: sample(field.kind, depth - 1) for field in fields(cls)}) if depth else None


def plain(value):
    if isinstance(value, t.Table):
        return {field.name: plain(getattr(value, field.name)) for field in fields(type(value))}
    return (
        None
        if value is None
        else [plain(v) for v in value] or None
        if isinstance(value, list | tuple | np.ndarray)
        else value
    )


def test_every_parameter_table_survives_encoding():
    tags = next(field.kind.tag.numbers for field in fields(t.Op) if field.name == "main")
    net = t.Net(oplists=[t.Op(main=sample(t.Table.named[tag], 3)) for tag in tags if tag in t.Table.named])
    assert len(net.oplists) > 75
    assert plain(schema.decode(bytes(schema.encode(net)))) == plain(net)


def test_the_tables_agree_with_the_format_notes(shared):
    sections = (shared / "mnn-format" / "fields.md").read_text().split("\n### ")[1:]
    for section in sections:
        name, *lines = section.split("\n## ")[0].splitlines()
        rows = [[cell.strip() for cell in line.split("|")[1:3]] for line in lines if line[2:3].isdigit()]
        declared = [[str(field.slot), field.name] for field in fields(t.Table.named[name])]
        assert declared == [row for row in rows if row[1] != "main_type"]


def test_labels_names_and_determinism(tmp_path):
    def write(name):
        x = Value(Type(F32, (None, 3)), "输入")
        with named("first"):
            hidden = ops.Dense()(x, randn(3, 3), randn(3))
        hidden.name = "hidden"
        graph = Graph([x], {"out": ops.Unary("tanh")(hidden)})
        schema.write(graph, tmp_path / name, source="TF", biz_code='{"a": 1}', metadata={"k": "v"}, auth_code="key")
        return (tmp_path / name).read_bytes()

    assert write("a.mnn") == write("b.mnn")
    model, net = schema.read(tmp_path / "a.mnn"), schema.load(tmp_path / "a.mnn")
    assert (model.source, model.biz_code, model.version, model.metadata) == ("TF", '{"a": 1}', "3.6.1", {"k": "v"})
    assert [(x.name, x.shape) for x in model.graph.inputs] == [("输入", (None, 3))]
    assert (model.graph.nodes[0].name, model.graph.nodes[0].output.name) == ("first", "hidden")
    assert len(set(net.tensorName)) == len(net.tensorName)
    assert net.extraInfo.name == "key"


@pytest.mark.parametrize("function", [network, with_control])
def test_external_weights(function, tmp_path):
    graph, path = graph_of(function, X), tmp_path / "m.mnn"
    assert schema.write(graph, path, source="ONNX", external_weights=True).external_weights
    assert path.stat().st_size < 12_000 < (tmp_path / "m.mnn.weight").stat().st_size
    check_file(path, {"x0": X}, expected(graph))
    assert schema.read(path).metadata == {}


def test_weights_that_do_not_belong_are_refused(tmp_path):
    for seed in (0, 1):
        graph = graph_of(lambda x, seed=seed: network(x, seed), X)
        schema.write(graph, tmp_path / f"{seed}.mnn", source="ONNX", external_weights=True)
    (tmp_path / "1.mnn.weight").replace(tmp_path / "0.mnn.weight")
    with pytest.raises(InvalidModelError, match="not the weight file that was written with"):
        schema.read(tmp_path / "0.mnn")
    with pytest.raises(InvalidModelError, match=r"cannot read .*1\.mnn\.weight"):
        schema.read(tmp_path / "1.mnn")


def test_a_weight_path_cannot_leave_the_folder(tmp_path):
    path = tmp_path / "models" / "m.mnn"
    schema.write(graph_of(network, X), path, source="ONNX", external_weights=True)
    (tmp_path / "models" / "m.mnn.weight").replace(tmp_path / "outside")
    net = schema.load(path, weights=False)
    for op in net.oplists:
        op.externalPath = "../outside"
    schema.save(net, path)
    with pytest.raises(InvalidModelError, match="outside the model's folder"):
        schema.read(path)


def test_weights_go_outside_by_themselves_when_the_file_would_be_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr(schema.codec, "MAX_BYTES", 30_000)
    assert schema.write(graph_of(network, X), tmp_path / "m.mnn", source="ONNX").external_weights
    with pytest.raises(UnsupportedError, match="at most 2 GiB"):
        schema.write(graph_of(network, X), tmp_path / "m.mnn", source="ONNX", external_weights=False)


def test_widely_shared_weights_are_stored_once():
    def unrolled(x):
        w, bias = Const(randn(3, 3)), Const(randn(3))
        for _ in range(5):
            x = ops.Dense()(x, w, bias)
        return x

    graph = graph_of(unrolled, randn(2, 3))
    assert round_trip(graph)[0]["MatMul"] == round_trip(graph, weight_copies=5)[0]["Convolution"] == 5


def test_every_problem_is_named_and_the_old_file_stays(tmp_path):
    x = Value(Type(I64, (2,)), "x")
    with named("wide"):
        wide = x + np.int64(2**40)
    with named("deep"):
        deep = x.unsqueeze(*range(10))
    (path := tmp_path / "m.mnn").write_bytes(b"old")
    with pytest.raises(UnsupportedError, match=r"(?s)does not fit in int32 \(node 'wide'\).*axes.*'deep'"):
        schema.write(Graph([x], {"a": wide, "b": deep}), path, source="ONNX")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_every_unreadable_op_is_named(tmp_path):
    kinds = ["Svd", "ReLU", "Det", "307"]
    chain = [t.Op(type=kind, name=kind, inputIndexes=[i], outputIndexes=[i + 1]) for i, kind in enumerate(kinds)]
    net = t.Net(
        oplists=[t.Op(type="Input", main=t.Input(dims=[2]), outputIndexes=[0]), *chain], tensorName=list("abcde")
    )
    schema.save(net, tmp_path / "m.mnn")
    with pytest.raises(UnsupportedError) as caught:
        schema.read(tmp_path / "m.mnn")
    assert [problem.node for problem in caught.value.problems] == ["Svd", "Det", "307"]


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(1500):
            x = ops.Unary("sin")(x)
        return x

    assert len(round_trip(graph_of(chain, randn(1)))[1]) == 1500


def test_a_subgraph_that_contains_itself(tmp_path):
    schema.write(graph_of(with_control, X), path := tmp_path / "m.mnn", source="ONNX")
    net = schema.load(path)
    call = next(op for op in net.oplists if op.type == "If" and len(op.inputIndexes) == 2)
    then = next(graph for graph in net.subgraphs if graph.name == call.main.then_graph)
    then.nodes[-1] = t.Op(type="If", main=call.main, inputIndexes=[0, 0], outputIndexes=then.outputs)
    call.main.aliases_inputs[0].data = []
    schema.save(net, path)
    with pytest.raises(InvalidModelError):
        schema.read(path)


def test_damaged_files_give_one_of_our_errors(tmp_path):
    path = tmp_path / "m.mnn"
    schema.write(graph_of(lambda x: with_control(x, 2), randn(1, 2, 2, 2)), path, source="ONNX")
    data, rng = path.read_bytes(), random.Random(0)
    for size in range(0, len(data) - 4, 97):
        path.write_bytes(data[:size])
        with pytest.raises(InvalidModelError):
            schema.read(path)
    refused = 0
    for _ in range(300):
        mutant = bytearray(data)
        for _ in range(3):
            mutant[rng.randrange(len(data))] = rng.choice([0, 1, 2, 127, 128, 255])
        path.write_bytes(mutant)
        try:
            schema.read(path)
        except MnnconvError:
            refused += 1
    assert refused > 100


def test_json_round_trips_here_and_through_stock(tmp_path):
    graph = graph_of(lambda x: [*with_control(x), ops.Binary("max")(x, np.array([-np.inf, 1e-9, 3e38], F32))], X)
    ours, text, again = tmp_path / "ours.mnn", tmp_path / "m.json", tmp_path / "again.mnn"
    schema.write(graph, ours, source="ONNX", metadata={"k": "v"})
    to_json(ours, text)
    from_json(text, again)
    assert plain(schema.load(again)) == plain(schema.load(ours))
    Stock().tool("mnnconvert", ["-f", "JSON", "--modelFile", text, "--MNNModel", tmp_path / "theirs.mnn"])
    check_file(tmp_path / "theirs.mnn", {"x0": X}, expected(graph))
    Stock().tool("mnnconvert", ["-f", "MNN", "--modelFile", ours, "--JsonFile", tmp_path / "theirs.json"])
    from_json(tmp_path / "theirs.json", again)
    check_file(again, {"x0": X}, expected(graph), 1e-3)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], "must be an object"),
        ({"oplist": []}, "no field 'oplist'"),
        ({"oplists": [{"type": "Conv"}]}, "cannot be 'Conv'"),
        ({"tensorNumber": 2**40}, "int32"),
        ({"oplists": [{"inputIndexes": [1]}], "tensorName": ["x"]}, "does not have"),
    ],
)
def test_bad_json(document, message, tmp_path):
    (tmp_path / "m.json").write_text(json.dumps(document))
    with pytest.raises(InvalidModelError, match=message):
        from_json(tmp_path / "m.json", tmp_path / "m.mnn")
