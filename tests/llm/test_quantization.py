import itertools
from dataclasses import replace

import numpy as np
import pytest

from mnnconv.ir import F32, Graph, Value
from mnnconv.llm import probes, reference
from mnnconv.llm.export import write_folder
from mnnconv.llm.quantization import generation, quantize
from mnnconv.llm.quantization.calibration import Calibration
from mnnconv.llm.source import open_source
from mnnconv.llm.weights import Linear, Model
from mnnconv.pipeline import llm
from mnnconv.pipeline.options.llm import LlmExportOptions
from mnnconv.quantize.gradients import gradients
from mnnconv.quantize.rounding import to_blocks
from tests.support import randn
from tests.support.llm import tokenizer, write_source

#: Between them they have every part that a factor is folded into, or that a gradient passes.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    "gemma3_text": {"sliding_window": 8, "tie_word_embeddings": True, "final_logit_softcapping": 5.0},
    "phi3": {"partial_rotary_factor": 0.5},
}
IDS = np.random.default_rng(0).integers(680, size=(4, 32))


def opened(folder, family="llama", **config):
    return open_source(write_source(folder, family, **config))


def parts_of(source, model=None, *, bits=4, block=None, text=None, progress=lambda *_: None):
    return list(
        quantize(source, model or source.model, bits=bits, block=block, text=text, threads=1, progress=progress)
    )


def error(model, parts):
    exact = reference.logits(model, IDS)
    rounded = Model(model.architecture, lambda index: parts[index][1], lambda: parts[-1])
    return np.linalg.norm(reference.logits(rounded, IDS) - exact) / np.linalg.norm(exact)


def nearest(model, bits):
    return list(model.converted(lambda w: to_blocks(w, (1, 64), bits, asymmetric=True), lambda *_: None))


def formats(parts):
    linears = {(index, name): linear for index, layer in parts[:-1] for name, linear in layer.linears().items()}
    return {place: (x.weights.bits, x.weights.block[1]) for place, x in (linears | {"head": parts[-1].head}).items()}


def with_uneven_channels(model):
    """Trained models have channels that are far stronger than the others."""

    def uneven(norm):
        return replace(norm, gamma=norm.gamma * np.where(np.arange(64) % 16, 0.3, 4).astype(F32))

    def layer(index):
        given = model.layer(index)
        return replace(given, attention_norm=uneven(given.attention_norm), mlp_norm=uneven(given.mlp_norm))

    return Model(model.architecture, layer, lambda: replace(model.ends(), norm=uneven(model.ends().norm)))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_squared_error_is_under_half_that_of_nearest_rounding(tmp_path, family, bits):
    source = opened(tmp_path, family, **FAMILIES[family])
    model = with_uneven_channels(source.model)
    assert error(model, parts_of(source, model, bits=bits, block=64)) < 0.5**0.5 * error(model, nearest(model, bits))


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_match_differences(tmp_path, family):
    model, shape = opened(tmp_path, family, **FAMILIES[family]).model, (2, 12, 64)
    x, block = reference.whole_block(model.architecture, 0, model.layer(0), shape)
    states, outer, direction = (randn(*shape, seed=seed) for seed in range(3))
    seed = Value(x.type)
    (found,) = reference.run(Graph.positional([x, seed], [gradients(block.output, seed, [x])[x]]), [states, outer])
    for token in (0, 5, 11):
        step = direction * (np.arange(12) == token)[:, None] / F32.type(256)
        above, below = (Graph.positional([x], [block.output]).eval([states + side])[0] for side in (step, -step))
        assert np.vdot(found, step) == pytest.approx(np.vdot(above - below, outer) / 2, abs=2e-4)


def test_a_sensitive_matrix_gets_more_bits_and_the_files_stay_within_five(tmp_path):
    source = opened(tmp_path / "source", hidden_size=256, intermediate_size=256, vocab_size=2048)

    def layer(index):
        """The first layer's values dominate the stream."""
        given = source.model.layer(index)
        return replace(given, value=Linear(given.value.weights * 30)) if index == 0 else given

    parts = parts_of(source, replace(source.model, layer=layer))
    chosen = formats(parts)
    assert chosen[0, "value"] == (8, 64)
    assert chosen[1, "value"] == chosen[1, "down"] == (4, 64)
    write_folder(tmp_path, source, iter(parts))
    size = sum(path.stat().st_size for pattern in ("llm.mnn*", "embeddings*") for path in tmp_path.glob(pattern))
    assert 4.5 < 8 * size / source.model.architecture.weight_count <= 5


@pytest.mark.parametrize(("block", "expected"), [(None, (64, 32, 80)), (32, (32, 32, 80)), (96, (32, 96, 80))])
def test_a_block_that_does_not_divide_a_row_gives_way(tmp_path, block, expected):
    chosen = formats(parts_of(opened(tmp_path, intermediate_size=80, num_attention_heads=6), bits=8, block=block))
    assert tuple(chosen[0, name][1] for name in ("query", "output", "down")) == expected


def test_a_layer_of_zeros_is_rounded(tmp_path):
    source = opened(tmp_path)

    def layer(index):
        given = source.model.layer(index)
        return given.with_linears({name: Linear(index * x.weights) for name, x in given.linears().items()})

    model = replace(source.model, layer=layer)
    assert error(model, parts_of(source, model, bits=8)) < 0.02


def test_two_runs_agree_and_progress_only_grows(tmp_path):
    source, told = opened(tmp_path), []
    first, second = parts_of(source, progress=lambda *news: told.append(news)), parts_of(source)
    assert np.array_equal(first[1][1].down.weights.integers, second[1][1].down.weights.integers)
    shares = [done / total for _, done, total in told]
    assert shares == sorted(shares)
    assert 0.5 < shares[-1] < 1


@pytest.mark.parametrize("resident", [0, 10**9])
def test_written_tokens_follow_the_float_model(tmp_path, monkeypatch, resident):
    monkeypatch.setattr(generation, "_RESIDENT_WEIGHTS", resident)
    model = opened(tmp_path, "qwen3").model
    decisive = replace(model.ends(), head=Linear(model.ends().head.weights * 200))
    model = replace(model, ends=lambda: decisive)
    ids = np.stack(list(generation.write(model, [[5, 6], [7, 8], [9, 10]], (), (3, 24), 1)), 1)
    assert ids[:, :2].tolist() == [[5, 6], [7, 8], [9, 10]]
    assert (reference.logits(model, ids).argmax(2)[:, 1:-1] == ids[:, 2:]).mean() > 0.85


def test_a_passage_goes_on_after_a_stop_token_and_beyond_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "_CACHE_BYTES", 0)
    (ids,) = np.stack(list(generation.write(opened(tmp_path).model, [[5, 6], [7]], range(704), (1, 40), 1)), 1)
    assert ids.reshape(8, 5)[:, [0, 1, 3]].tolist() == [[5, 6, 7]] * 8


def test_sampling_follows_the_probabilities():
    logits = np.tile(np.array([0, -np.inf, np.log(3)], F32), (2000, 1))
    shares = np.bincount(generation.sample(logits, np.random.default_rng(0))) / 2000
    assert shares == pytest.approx([0.25, 0, 0.75], abs=0.03)


def test_a_long_text_is_sampled_throughout_and_nothing_is_written(tmp_path):
    source = opened(tmp_path, words=tokenizer("llama3"))
    calibration = Calibration(source, source.model, "".join(f"{letter}," * 20_000 for letter in "qxz"))
    sequences = calibration.sequences(1, lambda _: pytest.fail("it wrote a token"))
    assert {source.tokenizer.token_to_id(letter) for letter in "qxz"} < set(sequences.flat)
    first_tokens = {ids[0] for ids in itertools.chain(*calibration.batches(sequences))}
    assert set(map(source.tokenizer.id_to_token, first_tokens)) == {"<s>", "<|im_start|>"}


@pytest.mark.parametrize("text", ["a", probes.prose()[:400]], ids=["letter", "paragraph"])
def test_a_short_text_is_completed(tmp_path, caplog, text):
    source, counts = opened(tmp_path, template=None), []
    sequences = Calibration(source, source.model, text).sequences(1, counts.append)
    assert source.tokenizer.decode(sequences[0].tolist()).startswith(text[:40])
    assert sequences.size == 1024
    assert f"the model writes {sum(counts)} more tokens" in caplog.text


@pytest.mark.parametrize(("bits", "tied"), [(4, True), (4, False), (8, True)])
def test_an_export_passes_its_check_in_stock(tmp_path, bits, tied):
    sizes = {"hidden_size": 128, "vocab_size": 4096, "tie_word_embeddings": tied}
    source = write_source(tmp_path / "source", "qwen2", **sizes)
    (tmp_path / "text.txt").write_text(probes.prose() * 2)
    data = {"data": tmp_path / "text.txt"} if tied else {}
    report = llm.export(LlmExportOptions(source=source, output=tmp_path / "out", bits=bits, stock=True, **data))
    assert bits < report.bits_per_weight <= bits + 1
    assert [run.kl < {4: 0.03, 8: 3e-4}[bits] for run in report.engines] == [True, True]


def test_stock_runs_uncommon_blocks_and_whole_rows(tmp_path):
    source = write_source(tmp_path / "source", hidden_size=96, intermediate_size=80)
    report = llm.export(LlmExportOptions(source=source, output=tmp_path / "out", bits=4, block=96, stock=True))
    own, in_stock = report.engines
    assert in_stock.kl == pytest.approx(own.kl, rel=0.1)
