"""`mnnconv llm chat` and `mnnconv llm bench`."""

import io

import pytest

from mnnconv import LanguageModel
from tests.support.commands import mnnconv


def test_a_prompt_gets_the_models_answer(exported):
    ran = mnnconv(
        "llm", "chat", exported[1], "--prompt", "Hi", "--max-tokens", 6, "--temperature", 1, "--seed", 4, "--json"
    )
    question = {"role": "user", "content": "Hi"}
    answer = "".join(LanguageModel(exported[1]).chat([question], 6, temperature=1, seed=4))
    assert ran.json["messages"] == [question, {"role": "assistant", "content": answer}]
    assert ran.json["notices"] == ["the answer was cut off after 6 tokens"]


def test_each_line_is_a_turn_and_the_answer_stays_text(exported, monkeypatch):
    asked, pieces = [], ["a\x1b[2J\r\u202e\tb\n:", ":error::c #", "#[d] 👩\u200d👧"]

    def chat(self, messages, max_tokens):
        asked.append([message["content"] for message in messages])
        return iter(pieces)

    monkeypatch.setattr(LanguageModel, "chat", chat)
    monkeypatch.setattr("sys.stdin", io.StringIO("one\r\n\ntwo"))
    ran = mnnconv("llm", "chat", exported[1], "--system", "Be brief")
    assert ran.out == "a\\x1b[2J\\r\\u202e\tb\n:\\x3aerror::c ##\\x5bd] 👩\u200d👧\n" * 2
    assert asked == [["Be brief", "one"], ["Be brief", "one", "".join(pieces), "two"]]


@pytest.mark.parametrize("stock", [False, True])
def test_bench_times_the_prompt_and_the_decoding(exported, stock):
    flags = ["--prompt-tokens", 20, "--new-tokens", 4, "--runs", 1, "-t", 1, *["--stock"] * stock]
    result = mnnconv("llm", "bench", exported[1], *flags, "--json").json
    assert (result["prompt_tokens"], result["new_tokens"], bool(result["stock"])) == (20, 4, stock)
    assert min(result["prompt_tokens_per_second"], result["decoding_tokens_per_second"]) > 0


def test_wrong_use_is_named(exported, monkeypatch):
    source, folder = exported
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\n"), "utf-8"))
    assert mnnconv("llm", "chat", folder).failed(2, "not utf-8")
    assert mnnconv("llm", "chat", folder, "--top-p", 2).failed(2, "top_p")
    assert mnnconv("llm", "chat", source, "--prompt", "Hi").failed(3, "Hugging Face")
    assert mnnconv("llm", "bench", folder, "--prompt-tokens", 4090).failed(2, "context of 4096")
    assert mnnconv("llm", "bench", folder, "--stock", "--activations", "int8").failed(2, "--stock-memory")
