"""The tokenizer, the chat template and the stop tokens of a Hugging Face folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.files import read_text
from mnnconv.llm.source.settings import Settings
from mnnconv.llm.template import ChatTemplate, Rejected

_SPECIAL_TOKENS = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(folder: Path, config: Settings) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    if not path.exists() and (older := [n for n in ("tokenizer.model", "vocab.json") if (folder / n).exists()]):
        raise UnsupportedError(f"a tokenizer in {older[0]} alone; transformers' save_pretrained adds its {path.name}")
    text = read_text(path)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the package raises no narrower class
        raise InvalidModelError(f"{path} is not a tokenizer: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    _add_listed_tokens(tokenizer, config)
    return tokenizer


def _add_listed_tokens(tokenizer: tokenizers.Tokenizer, config: Settings) -> None:
    """`tokenizer_config.json` may list added tokens that `tokenizer.json` lacks."""
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    listed = Settings(config.get("added_tokens_decoder") or {}, "added_tokens_decoder").unread()
    for number in sorted(listed, key=lambda digits: (len(digits), digits)):
        token = Settings(listed[number], f"the added token {number}")
        if (content := str(token.get("content", ""))) not in known:
            tokenizer.add_tokens([tokenizers.AddedToken(content, **{f: bool(token.get(f)) for f in _TOKEN_FLAGS})])


def special_tokens(folder: Path, config: Settings) -> dict[str, str]:
    older = Settings.read(folder / "special_tokens_map.json", required=False)
    found: dict[str, Any] = {name: config.get(name) or older.get(name) for name in _SPECIAL_TOKENS}
    return {name: str(t.get("content", "") if isinstance(t, dict) else t) for name, t in found.items() if t}


def read_template(folder: Path, config: Settings, variables: dict[str, str]) -> ChatTemplate | None:
    if (folder / "chat_template.jinja").exists():
        return ChatTemplate(read_text(folder / "chat_template.jinja"), variables)
    of_processor = Settings.read(folder / "chat_template.json", required=False)
    text = config.get("chat_template") or of_processor.get("chat_template")
    if isinstance(text, list):
        entries = (Settings(entry, "an entry of chat_template") for entry in text)
        if not (text := next((entry.get("template") for entry in entries if entry.get("name") == "default"), None)):
            raise UnsupportedError("several chat templates, of which none is named default")
    return ChatTemplate(str(text), variables) if text else None


def end_of_turn(tokenizer: tokenizers.Tokenizer, template: ChatTemplate | None) -> Sequence[int]:
    """The special token that the template puts after an answer. Some configurations do not list it as a stop token."""
    if template is None:
        return ()
    messages = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
    try:
        _, found, after = template.render(messages, add_generation_prompt=False).rpartition("Answer")
    except Rejected:
        return ()
    ids = tokenizer.encode(after.strip(), add_special_tokens=False).ids[:1] if found else []
    added = tokenizer.get_added_tokens_decoder()
    return [n for n in ids if n in added and added[n].special]
