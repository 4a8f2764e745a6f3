"""`LanguageModel`, on tiny random models."""

import itertools
import json
import re
import shutil
import sys

import numpy as np
import pytest

import mnnconv
from mnnconv.extras import install_extra
from mnnconv.ir.packed import PackedWeights
from mnnconv.llm import reference, runner
from mnnconv.llm.export import write_folder
from mnnconv.llm.folder import Folder
from mnnconv.llm.runner import Runner
from mnnconv.llm.source import open_source
from mnnconv.runtime.options import SessionOptions
from tests.support import assert_close
from tests.support.llm import CHAT_ML, tokenizer, write_source, write_unrounded

IDS = np.random.default_rng(0).integers(5, 680, 90).tolist()
HELLO = [{"role": "user", "content": "Hello"}]


def float_logits(source, ids):
    return reference.logits(open_source(source).model, np.array([ids]))[0]


def configured(folder, copy, name="config.json", **changes):
    shutil.copytree(folder, copy)
    (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | changes))
    return copy


@pytest.fixture(scope="module")
def model(exported):
    return mnnconv.LanguageModel(exported[1], threads=2)


@pytest.fixture
def fed(model, monkeypatch):
    """How many tokens each run of the model was given."""
    counts, embed = [], model._folder.embed
    monkeypatch.setattr(model._folder, "embed", lambda ids: counts.append(len(ids)) or embed(ids))
    return counts


def script(model, monkeypatch, ids):
    """Make the model say `ids`."""
    rows = iter(np.eye(704, dtype=np.float32)[ids])
    monkeypatch.setattr(model._runner, "logits", lambda tokens: next(rows))


def test_greedy_decoding_follows_the_float_model(exported, model):
    tokens = list(model.generate(IDS[:20], max_tokens=12, temperature=0, stop_ids=()))
    assert tokens == float_logits(exported[0], IDS[:20] + tokens[:-1])[19:].argmax(-1).tolist()
    assert {type(token) for token in tokens} == {int}


@pytest.mark.parametrize("window", [None, 11])
def test_chunks_growth_and_rewinding_give_the_logits_of_one_pass(tmp_path, monkeypatch, window):
    source = write_source(tmp_path / "source", "mistral", sliding_window=window)
    monkeypatch.setattr(runner, "CHUNK", 7)
    monkeypatch.setattr(runner, "MIN_CAPACITY", 16)
    cached = Runner(Folder(write_unrounded(source, tmp_path)), SessionOptions(threads=2))
    expected = float_logits(source, IDS)
    for length in 1, 2, 10, 11, 12, 13, 40, 41, 90, 90, 25, 3:
        assert_close(cached.logits(IDS[:length]), expected[length - 1], 1e-3, str(length))
    other = [*IDS[:2], *IDS[50:70]]
    assert_close(cached.logits(other), float_logits(source, other)[-1], 1e-3)


def test_longrope_turns_the_whole_text_as_one_pass_does(tmp_path, monkeypatch):
    scaling = {"rope_type": "longrope", "short_factor": [1] * 8, "long_factor": [3] * 8}
    source = write_source(tmp_path / "source", "phi3", rope_scaling=scaling, original_max_position_embeddings=20)
    monkeypatch.setattr(runner, "CHUNK", 7)
    cached = Runner(Folder(write_unrounded(source, tmp_path)), SessionOptions())
    for length in 19, 20, 21, 22, 10, 60:
        assert_close(cached.logits(IDS[:length]), float_logits(source, IDS[:length])[-1], 1e-3, str(length))


def test_the_plans_made_at_load_serve_prompts_and_decoding_of_any_length(exported):
    model = mnnconv.LanguageModel(exported[1], threads=1)
    planned = model._runner._executor.plans_made
    for length in 2, 30, 200, 1100:
        list(model.generate([7] * length, 3, stop_ids=()))
    assert model._runner._executor.plans_made == planned


def test_generate_starts_from_an_empty_cache_and_chat_does_not(model, fed):
    for _ in range(2):
        list(model.generate(IDS[:9], 2, stop_ids=()))
    assert fed == [9, 1, 9, 1]
    first = "".join(model.chat(HELLO, 1))
    longer = [*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO]
    answer = "".join(model.chat(longer, 4))
    whole = len(model.encode(model._template.render(longer)))
    assert fed[5] == whole - fed[4]
    model._runner.clear()
    assert ("".join(model.chat(longer, 4)), "".join(model.chat(HELLO, 1))) == (answer, first)


def test_answers_may_be_read_in_turns(model):
    apart = [list(model.generate(IDS[start:][:6], 5, stop_ids=())) for start in (0, 30)]
    together = zip(*(model.generate(IDS[start:][:6], 5, stop_ids=()) for start in (0, 30)), strict=True)
    assert list(map(list, zip(*together, strict=True))) == apart


def test_a_stop_token_ends_the_ids_and_is_no_part_of_the_text(model, monkeypatch):
    words = tokenizer().encode("é<s> 你好🙂<|im_end|>more").ids
    script(model, monkeypatch, words)
    assert list(model.generate([5])) == words[: words.index(4) + 1]
    script(model, monkeypatch, words)
    assert list(model.chat(HELLO)) in (["é", " ", "你", "好", "🙂"], ["é", " ", "你好", "🙂"])


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_begins_with_one_prefix_token(tmp_path, monkeypatch, start):
    """Stock's exporter keeps the token in both the template and the tokenizer."""
    source = write_source(tmp_path / "source", words=tokenizer("llama3"), template="{{ bos_token }}" + CHAT_ML)
    (tmp_path / "out").mkdir()
    folder = write_unrounded(source, tmp_path / "out")
    jinja = {"chat_template": start + CHAT_ML}
    model, given = mnnconv.LanguageModel(configured(folder, tmp_path / "copy", "llm_config.json", jinja=jinja)), []
    monkeypatch.setattr(model._runner, "logits", lambda tokens: given.extend(tokens) or np.eye(5)[4])
    assert list(model.chat(HELLO)) == []
    assert given == tokenizer("llama3").encode("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n").ids


def test_a_missing_package_names_the_extra(exported, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(mnnconv.UsageError, match=re.escape(f"tokenizers; install with: {install_extra('llm')}")):
        mnnconv.LanguageModel(exported[1])


def test_an_answer_that_is_cut_off_says_so(model, monkeypatch, caplog):
    script(model, monkeypatch, tokenizer().encode("a b c d").ids)
    assert "".join(model.chat(HELLO, max_tokens=1)) == "a"
    assert "cut off after 1 tokens" in caplog.text


def test_sampling_follows_the_seed_and_the_folder(exported, model, tmp_path):
    def sample(model, **options):
        return list(model.generate(IDS[:5], 12, stop_ids=(), **options))

    assert sample(model, temperature=1, seed=1) == sample(model, temperature=1, seed=1)
    assert sample(model, temperature=1, seed=1) != sample(model, temperature=1, seed=2)
    assert sample(model, temperature=5, top_k=1) == sample(model, temperature=0) == sample(model)
    folder = configured(exported[1], tmp_path / "copy", sampler_type="mixed", temperature=2, top_k=9, max_new_tokens=12)
    tokens = mnnconv.LanguageModel(folder, 2).generate(IDS[:5], stop_ids=(), seed=3)
    assert list(tokens) == sample(model, temperature=2, top_k=9, seed=3)


def test_the_end_of_the_context_is_an_error(exported, tmp_path):
    model = mnnconv.LanguageModel(
        configured(exported[1], tmp_path / "copy", "llm_config.json", max_position_embeddings=8)
    )
    with pytest.raises(mnnconv.UsageError, match="the prompt has 9 tokens, and the model's context holds 8"):
        model.generate(IDS[:9])
    assert len(list(model.generate(IDS[:6], 3, stop_ids=()))) == 3
    with pytest.raises(mnnconv.UsageError, match="end of the model's context of 8"):
        list(model.generate(IDS[:6], 4, stop_ids=()))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: model.generate([]), "no tokens"),
        (lambda model: model.generate("Hello"), "list of integers"),
        (lambda model: model.generate([[1, 2]]), "list of integers"),
        (lambda model: model.generate([704]), "from 0 to 703"),
        (lambda model: model.generate([1], -1), "max_tokens"),
        (lambda model: model.generate([1], temperature=-1), "temperature"),
        (lambda model: model.generate([1], top_p=0), "top_p"),
        (lambda model: model.generate([1], top_k=1.5), "top_k"),
        (lambda model: model.chat("Hello"), "messages must be"),
        (lambda model: model.chat([]), "messages must be"),
        (lambda model: model.chat([{"role": "user", "content": "\udc80"}]), "not valid Unicode"),
    ],
)
def test_wrong_arguments_are_refused_before_the_first_token(model, call, words):
    with pytest.raises(mnnconv.UsageError, match=words):
        call(model)


def test_packed_weights_are_multiplied_as_integers(tmp_path):
    source = open_source(write_source(tmp_path / "source", "qwen2", tie_word_embeddings=True))
    widths = itertools.cycle([4, 8, 4])

    def rounded(matrix):
        bits = next(widths)
        scale = (np.abs(matrix).reshape(len(matrix), -1, 32).max(-1) / (2 ** (bits - 1) - 1)).astype(np.float32)
        integers = np.rint(matrix / scale.repeat(32, 1)).astype(np.int8)
        return PackedWeights(integers, scale, np.zeros_like(scale), (1, 32), bits)

    write_folder(tmp_path, source, source.model.converted(rounded, lambda *_: None))
    packed, expanded = (mnnconv.LanguageModel(tmp_path, 2, activations=kind)._runner for kind in (None, "float"))
    assert packed.weight_bytes < expanded.weight_bytes / 4
    for length in 30, 31:
        assert_close(packed.logits(IDS[:length]), expanded.logits(IDS[:length]), 3e-2)
