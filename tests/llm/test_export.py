"""`mnnconv llm export` and `mnnconv llm verify`, and the folder that they write and read."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mnnconv import Session, staging
from mnnconv.ir.packed import PackedWeights
from mnnconv.llm import reference
from mnnconv.llm.blocks import causal_attention
from mnnconv.llm.export import write_folder
from mnnconv.llm.folder import Folder
from mnnconv.llm.mtok.writing import TokenizerFile
from mnnconv.llm.source import open_source
from mnnconv.llm.verification.engines import OwnEngine, StockEngine
from mnnconv.llm.weights import Model
from tests.support import assert_close, stock
from tests.support.commands import mnnconv
from tests.support.llm import edit_tensors, tokenizer, write_source

QUICK = ("--tokens", 32, "-t", 1)
IDS = np.arange(5, 700, 41)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def failed_checks(ran):
    assert (ran.code, ran.json["passed"]) == (1, False), ran
    return {check["name"] for run in ran.json["engines"] for check in run["checks"] if not check["passed"]}


def test_verify_reports_the_figures_in_both_engines(exported):
    source, folder = exported
    ran = mnnconv("llm", "verify", folder, "--against", source, "--stock", "--json", *QUICK)
    assert (ran.code, ran.json["passed"]) == (0, True), ran
    assert 16 <= ran.json["bits_per_weight"] < 17
    assert [run["engine"].split()[0] for run in ran.json["engines"]] == ["mnnconv", "stock"]
    for run in ran.json["engines"]:
        assert (run["tokens"], run["top1"]) == (31, 1)
        assert run["kl"] < 1e-8
        assert run["perplexity"] == pytest.approx(run["float_perplexity"], rel=1e-4)
    assert "Top-1 agreement  100.0%" in mnnconv("llm", "verify", folder, "--against", source, *QUICK).out


def test_verify_fails_for_other_weights_tokens_and_templates(exported, tmp_path):
    def against(**changes):
        source = write_source(tmp_path / "other", tie_word_embeddings=True, **changes)
        return failed_checks(mnnconv("llm", "verify", exported[1], "--against", source, "--json", *QUICK))

    assert against(seed=1) == {"predictions"}
    assert against(template="{{ messages[0].content }}") == {"chat template"}
    assert against(eos_token_id=[2, 4]) == {"stop tokens"}
    assert against(words=tokenizer("qwen")) == {"token ids", "chat template"}


def test_verify_finds_a_doubled_first_token(exported, tmp_path):
    copy = shutil.copytree(exported[1], tmp_path / "copy")
    (copy / "tokenizer.mtok").write_bytes(TokenizerFile(tokenizer()).encoded([4], [3], {}))
    assert "chat template" in failed_checks(mnnconv("llm", "verify", copy, "--against", exported[0], "--json", *QUICK))


def test_verify_finds_a_cache_that_is_not_kept(exported, monkeypatch):
    def forgetful(q, k, v, *settings):
        return causal_attention(q, k.slice(1, -q.dim(-2)), v.slice(1, -q.dim(-2)), *settings)

    monkeypatch.setattr("mnnconv.llm.decoding.causal_attention", forgetful)
    assert failed_checks(mnnconv("llm", "verify", exported[1], "--against", exported[0], "--json", *QUICK)) == {
        "cached decoding"
    }


def test_an_export_that_fails_its_check_writes_nothing(exported, tmp_path):
    earlier = shutil.copytree(exported[1], tmp_path / "earlier")
    before = contents(tmp_path)
    source = write_source(tmp_path / "source")
    with edit_tensors(source) as tensors:
        tensors |= {name: array.astype(np.float32) * 1.001 for name, array in tensors.items()}
    for output in tmp_path / "new", earlier:
        ran = mnnconv("llm", "export", source, "-o", output, "--bits", 16, "--max-kl", 0, "--json", *QUICK)
        assert failed_checks(ran) == {"predictions"}
        assert "nothing was written" in ran.err
    shutil.rmtree(source)
    assert contents(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == ["earlier"]


def test_an_export_replaces_an_earlier_one_and_keeps_other_files(exported, tmp_path):
    earlier = shutil.copytree(exported[1], tmp_path / "out")
    for name in "embeddings_bf16.bin", "notes.txt", "llm.mnn":
        (earlier / name).write_text("old")
    assert mnnconv("llm", "export", exported[0], "-o", earlier, "--bits", 16, *QUICK).code == 0
    assert contents(earlier) == contents(exported[1]) | {Path("notes.txt"): b"old"}


@pytest.mark.parametrize("moves", range(5))
def test_a_replacement_that_stops_half_way_leaves_the_old_files(moves, tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).write_text("old")
    before, replace, count = contents(tmp_path), Path.replace, iter(range(99))

    def failing(origin, target):
        if next(count) == moves:
            raise RuntimeError("stopped")
        return replace(origin, target)

    def publish():
        with staging.staged_folder(tmp_path, "abc") as draft:
            for name in "abc":
                (draft / name).write_text("new")

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(RuntimeError, match="stopped"):
        publish()
    assert contents(tmp_path) == before


def test_wrong_usage_is_found_before_any_work(exported, tmp_path):
    source, folder = exported
    (tmp_path / "file").write_text("text")
    (tmp_path / "empty.txt").touch()
    export = ("llm", "export", source, "-o")
    assert mnnconv(*export, source).failed(2, "config.json")
    assert mnnconv(*export, tmp_path / "file").failed(2, "is a file")
    assert mnnconv(*export, tmp_path / "out", "--bits", 5).failed(2, "4, 8 or 16")
    assert mnnconv(*export, tmp_path / "out", "--bits", 16, "--block", 64).failed(2, "--block")
    assert mnnconv(*export, tmp_path / "out", "--data", tmp_path / "empty.txt").failed(2, "no text")
    assert mnnconv("llm", "export", tmp_path / "absent", "-o", tmp_path / "out").failed(3, "not a folder")
    assert mnnconv("llm", "verify", source, "--against", folder).failed(3, "Hugging Face")
    assert mnnconv("llm", "exprot").failed(2, "'export'")
    assert not (tmp_path / "out").exists()


def test_an_export_imports_no_framework(exported, tmp_path):
    script = "import sys; from mnnconv import cli; code = cli.main(sys.argv[1:]); "
    script += "sys.exit(code or ' '.join({'torch', 'transformers', 'MNN'} & sys.modules.keys()) or 0)"
    arguments = ["llm", "export", exported[0], "-o", tmp_path / "out", "--bits", 16, *QUICK]
    done = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    ("bits", "half_scales", "symmetric"), [(4, True, False), (8, True, False), (4, False, False), (8, False, True)]
)
def test_packed_weights_and_embeddings_are_read_as_they_were_written(tied, bits, half_scales, symmetric, tmp_path):
    source, random = open_source(write_source(tmp_path / "source", tie_word_embeddings=tied)), np.random.default_rng(0)

    def packed(matrix):
        half, grid = 1 << (bits - 1), (len(matrix), matrix.shape[1] // 32)
        scale, offset = (random.uniform(0.1, 0.2, grid) / n for n in (half, np.inf if symmetric else 8))
        scale, offset = (
            p.astype(np.float16 if half_scales else np.float32).astype(np.float32) for p in (scale, offset)
        )
        integers = random.integers(-half, half, matrix.shape).astype(np.int8)
        return PackedWeights(integers, scale, offset, (1, 32), bits, half_scales)

    *layers, ends = parts = list(source.model.converted(packed, lambda *_: None))
    write_folder(tmp_path / "out", source, parts[::-1])
    folder = Folder(tmp_path / "out")
    assert (tmp_path / "out" / "embeddings.bin").exists() != (tied and (half_scales or symmetric))
    expected = reference.logits(Model(source.model.architecture, dict(layers).get, lambda: ends), IDS[None])[0]
    for engine in OwnEngine(folder), StockEngine(folder, stock()):
        np.testing.assert_allclose(engine.logits(IDS, 2), expected, atol=1e-4, err_msg=engine.name)


def test_the_graph_is_an_ordinary_file_too(exported):
    """It runs from an empty cache."""
    folder = Folder(exported[1])
    count = len(IDS)
    mask = np.triu(np.full((1, 1, count, count), -1e30, np.float32), 1)
    feeds = {"input_ids": folder.embed(IDS)[:, None], "attention_mask": mask, "logits_index": np.array([-2], np.int32)}
    logits = Session(folder.model_path).run(feeds | {"position_ids": np.arange(count, dtype=np.int32)[None]})["logits"]
    assert_close(logits[0], OwnEngine(folder).logits(IDS)[-2:])
    assert mnnconv("inspect", folder.model_path).code == 0


def test_the_sampling_of_the_source_is_the_default(exported, tmp_path):
    assert Folder(exported[1]).config["sampler_type"] == "greedy"
    source = write_source(tmp_path / "source")
    (source / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.6, "top_p": 0.9}))
    assert mnnconv("llm", "export", source, "-o", tmp_path / "out", "--bits", 16, *QUICK).code == 0
    config = Folder(tmp_path / "out").config
    assert [config[key] for key in ("sampler_type", "temperature", "top_p", "top_k")] == ["mixed", 0.6, 0.9, 50]
