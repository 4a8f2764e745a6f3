"""What stock's exporter writes and ours does not. Stock's engine is the oracle for reading it."""

import json
import shutil

import numpy as np
import pytest

from mnnconv import schema
from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.ir import F32, Graph, Type, Value, ops
from mnnconv.llm.folder import Folder
from mnnconv.llm.verification.engines import OwnEngine, StockEngine
from mnnconv.schema import tables as t
from tests.support import assert_close, randn, stock

IDS = np.arange(5, 700, 41)


def edit_model_config(folder, **changes):
    path = folder / "llm_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_stock_exports(net):
    """One token is declared, biases are left out, and each sum is part of the norm after it."""
    net.oplists[0].main.dims = [1, 1, 64]
    makers = {op.outputIndexes[0]: op for op in net.oplists}
    for op in list(net.oplists):
        if op.type == "Convolution":
            op.main.external = [*op.main.external[:3], 0, 0]
        if op.type == "LayerNorm" and (addition := makers[op.inputIndexes[0]]).type == "BinaryOp":
            op.inputIndexes, op.outputIndexes = addition.inputIndexes, [*addition.outputIndexes, *op.outputIndexes]
            net.oplists.remove(addition)


def test_the_forms_of_stocks_exporter(exported, tmp_path):
    copy = shutil.copytree(exported[1], tmp_path / "copy")
    net = schema.load(copy / "llm.mnn", weights=False)
    as_stock_exports(net)
    assert sum(len(op.outputIndexes) == 2 for op in net.oplists if op.type == "LayerNorm") == 3
    schema.save(net, copy / "llm.mnn", external_weights=False)
    codes = np.random.default_rng(0).integers(0, 256, (704, 32), np.uint8)
    (copy / "embeddings_int4.bin").write_bytes(codes.tobytes() + (randn(704, 2, 2) / 10).tobytes())
    layout = [0, codes.size, 704 * 16, 4, 32]
    edit_model_config(copy, attn_scale=0.4, tie_embeddings=layout, embedding_file="embeddings_int4.bin")
    folder = Folder(copy / "config.json")
    assert_close(OwnEngine(folder).logits(IDS, 2), StockEngine(folder, stock()).logits(IDS, 2))


@pytest.mark.parametrize(
    ("changes", "error", "named"),
    [
        ({"is_visual": True}, UnsupportedError, "pictures"),
        ({"attention_mask": "glm"}, UnsupportedError, "attention_mask"),
        ({"llm_model": "../source/config.json"}, InvalidModelError, "outside"),
        ({"tokenizer_file": "absent.mtok"}, InvalidModelError, "absent.mtok"),
        ({"tie_embeddings": [9, 5, 1, 4, 32]}, InvalidModelError, "embeddings"),
        ({"tie_embeddings": "yes"}, InvalidModelError, "tie_embeddings"),
        ({"hidden_size": 32}, InvalidModelError, "hidden_size"),
        ({"attn_scale": "high"}, InvalidModelError, "attn_scale"),
    ],
)
def test_a_folder_that_cannot_be_run_is_explained(changes, error, named, exported, tmp_path):
    shutil.copytree(exported[0], tmp_path / "source")
    edit_model_config(copy := shutil.copytree(exported[1], tmp_path / "copy"), **changes)
    with pytest.raises(error, match=named):
        OwnEngine(Folder(copy)).logits(IDS)


def test_attention_keeps_its_cache_when_a_file_is_written_again(tmp_path):
    arrays = {"q": randn(1, 5, 4, 16), "k": randn(1, 5, 2, 16, seed=1), "v": randn(1, 5, 2, 16, seed=2)}
    inputs = [Value(Type(F32, array.shape), name) for name, array in arrays.items()]
    graph = Graph(inputs, {"y": ops.CachedAttention(3)(*inputs)})
    schema.write(graph, tmp_path / "first.mnn", source="TORCH")
    schema.write(schema.read(tmp_path / "first.mnn").graph, tmp_path / "second.mnn", source="TORCH")
    (table,) = (op.main for op in schema.load(tmp_path / "second.mnn").oplists if isinstance(op.main, t.AttentionParam))
    assert (table.kv_cache, table.layer_index) == (True, 3)
    assert_close(stock().run(tmp_path / "second.mnn", arrays)["y"], graph.eval(list(arrays.values()))[0])
