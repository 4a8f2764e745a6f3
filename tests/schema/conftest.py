import pytest

from mnnconv import schema
from mnnconv.inspection.files import graphs
from tests.schema.cases import graph_of


@pytest.fixture
def written(tmp_path):
    """The ops of a file by their type, subgraphs included. Each has the ops that make its inputs as `sources`."""

    def write(function, *arrays, unknown=False):
        schema.write(graph_of(function, *arrays, unknown=unknown), tmp_path / "model.mnn", source="ONNX")
        by_type = {}
        for graph in graphs(schema.load(tmp_path / "model.mnn")):
            makers = {index: op for op in graph.nodes for index in op.outputIndexes}
            for op in graph.nodes:
                op.sources = [makers[index] for index in op.inputIndexes]
                by_type.setdefault(op.type, []).append(op)
        return by_type

    return write


@pytest.fixture
def read_back(tmp_path):
    """The IR ops that a file is read as."""

    def read(function, *arrays, unknown=False):
        schema.write(graph_of(function, *arrays, unknown=unknown), tmp_path / "model.mnn", source="ONNX")
        return [node.op for node in schema.read(tmp_path / "model.mnn").graph.nodes]

    return read
