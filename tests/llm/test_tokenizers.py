"""`tokenizer.mtok` gives the source's ids, in stock's engine and in our reader."""

import json
import random
import shutil
import unicodedata

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.llm import probes
from mnnconv.llm.folder import Folder
from mnnconv.llm.mtok.nfc import nfc_replacements
from mnnconv.llm.mtok.reading import read_tokenizer
from mnnconv.llm.mtok.writing import TokenizerFile
from mnnconv.llm.verification.engines import StockEngine
from tests.support import stock
from tests.support.llm import SPECIAL, tokenizer

FRAGMENTS = [
    *SPECIAL,
    "<|im",
    "<think>",
    "<think> more",
    " ",
    " ",
    "  ",
    "\n",
    "\t",
    "the",
    " water",
    "'s",
    "12",
    "é",
    "▁",
    "你",
]


def changed(kind, **steps):
    result = tokenizer(kind)
    for name, step in steps.items():
        setattr(result, name, step)
    return result


def with_stripping_tokens(kind):
    """Phi-3's take the spaces after them."""
    result = tokenizer(kind)
    result.add_special_tokens([AddedToken("<|im_end|>", rstrip=True, normalized=False, special=True)])
    result.add_tokens(
        [AddedToken("<think>", lstrip=True, normalized=False), AddedToken("<think> more", normalized=False)]
    )
    return result


def with_whole_words():
    """As in Llama 3, no merges lead to these, and one begins with another."""
    described = json.loads(tokenizer("llama3").to_str())
    vocabulary = described["model"]["vocab"]
    for word in "ĠBob", "ĠBobby", "ĠBobbys", "zqx", "Ġ(?)", "ä½ł":
        vocabulary.setdefault(word, len(vocabulary))
    return Tokenizer.from_str(json.dumps(described))


def downloaded(name):
    from huggingface_hub import hf_hub_download

    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


TOKENIZERS = {
    **{kind: lambda kind=kind: tokenizer(kind) for kind in ("smollm", "llama3", "qwen", "llama2", "mistral", "gemma")},
    "phi-3": lambda: with_stripping_tokens("llama2"),
    "phi-3 as transformers 5 saves it": lambda: with_stripping_tokens("mistral"),
    "whole words": with_whole_words,
    "metaspace that splits": lambda: changed("mistral", pre_tokenizer=pre_tokenizers.Metaspace()),
    "a space in front": lambda: changed("smollm", pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "SmolLM2": lambda: downloaded("HuggingFaceTB/SmolLM2-135M-Instruct"),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_ids_are_those_of_the_source(name, exported, tmp_path):
    source, draws = TOKENIZERS[name](), random.Random(0)
    copy = shutil.copytree(exported[1], tmp_path / "copy")
    (copy / "tokenizer.mtok").write_bytes(TokenizerFile(source).encoded([4], source.encode("").ids, {}))
    folder = Folder(copy)
    texts = [*probes.AWKWARD_TEXTS, probes.prose(), "", "a Bob, Bobby Bobbys Bobb Bobs zqx zqxy (?) 你 你好"]
    texts += ["".join(draws.choices(FRAGMENTS, k=6)) for _ in range(60)]
    engine = StockEngine(folder, stock())
    for text in texts:
        expected = source.encode(text).ids
        assert engine.encode(text) == expected, text
        assert folder.tokenizer.encode(text) == expected, text
        assert folder.tokenizer.decode(expected) == source.decode(expected, skip_special_tokens=False), text
    ids = source.encode("<|im_start|> the Bobby water</s>").ids
    pieces = [stock().language_model(folder.config_path, "piece", n) for n in ids]
    assert pieces == [folder.tokenizer.piece(n).decode() for n in ids]


def test_the_replacements_compose_every_character():
    text = " ".join(c for c in map(chr, range(0x30000)) if unicodedata.normalize("NFD", c) != c)
    text = text[:2500] + text[-3000:] + " 한글 값 ê\u0323 e\u0302\u0323"
    for given in text, unicodedata.normalize("NFD", text):
        result = given
        for old, new in nfc_replacements():
            result = result.replace(old, new)
        assert result.split() == unicodedata.normalize("NFC", given).split()


def with_added(kind, token):
    result = tokenizer(kind)
    result.add_tokens([token])
    return result


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: changed("qwen", normalizer=normalizers.NFKC()), "normalizer NFKC"),
        (lambda: changed("qwen", normalizer=normalizers.Replace(Regex(" +"), " ")), "normalizer Replace"),
        (lambda: changed("gemma", pre_tokenizer=pre_tokenizers.Whitespace()), "pre-tokenizer Whitespace"),
        (lambda: changed("gemma", pre_tokenizer=pre_tokenizers.Split(Regex(r"\p{Lu}+"), "isolated")), r"\p{Lu}"),
        (lambda: changed("gemma", pre_tokenizer=pre_tokenizers.Split(Regex(r"a(?=b)"), "isolated")), "(?="),
        (lambda: changed("gemma", pre_tokenizer=pre_tokenizers.Split("a", "contiguous")), "Contiguous"),
        (lambda: Tokenizer(models.Unigram()), "Unigram"),
        (lambda: Tokenizer(models.BPE({"a": 0, "?": 1}, [], unk_token="?")), "byte_fallback"),
        (lambda: Tokenizer(models.BPE({"a": 0}, [], end_of_word_suffix="</w>")), "end_of_word_suffix"),
        (lambda: with_added("qwen", AddedToken("new", single_word=True)), "single_word"),
        (lambda: with_added("llama2", AddedToken("new", normalized=True)), "normalized"),
    ],
)
def test_a_step_that_stock_lacks_is_refused_by_name(make, named):
    with pytest.raises(UnsupportedError) as refusal:
        TokenizerFile(make())
    assert named in str(refusal.value)


@pytest.mark.parametrize("length", [0, 3, 12, 40, 3000, 9000])
def test_a_file_that_is_cut_short_is_invalid(length, exported, tmp_path):
    (tmp_path / "cut.mtok").write_bytes((exported[1] / "tokenizer.mtok").read_bytes()[:length])
    with pytest.raises(InvalidModelError, match=r"cut\.mtok"):
        read_tokenizer(tmp_path / "cut.mtok")
