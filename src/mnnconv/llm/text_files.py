"""The tokenizer and the chat template for stock's engine, which must give the source's ids for a chat."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from mnnconv.errors import UnsupportedError
from mnnconv.llm.mtok.writing import TokenizerFile
from mnnconv.llm.portable_template import portable
from mnnconv.llm.probes import renderings
from mnnconv.llm.source import Source
from mnnconv.llm.template import ChatTemplate, Rejected

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextFiles:
    tokenizer: bytes
    template: ChatTemplate | None


def text_files(source: Source) -> TextFiles:
    file, prefix_ids = TokenizerFile(source.tokenizer), engine_prefix(source)
    if prefix_ids != source.prefix_ids:
        log.warning("the chat template leaves out the tokenizer's first token, so the exported tokenizer does too")
    if source.template is None and source.tokenizer.encode("a").sequence_ids[-1] is None:
        raise UnsupportedError("a tokenizer whose post-processor appends a token")
    template = source.template and _template(source.template, _spelled(source, prefix_ids), file.boundary)
    return TextFiles(file.encoded(source.stop_ids, prefix_ids, source.special_tokens), template)


def engine_prefix(source: Source) -> tuple[int, ...]:
    """The engine puts its prefix before every text, a chat included. So it has one only if chats start with that."""
    start = _spelled(source, source.prefix_ids)
    return source.prefix_ids if all(text.startswith(start) for _, text in renderings(source.template)) else ()


def _spelled(source: Source, ids: tuple[int, ...]) -> str:
    return "".join(source.tokenizer.id_to_token(n) or "" for n in ids)


def _template(original: ChatTemplate, prefix: str, boundary: str) -> ChatTemplate:
    """It leaves out the prefix, which the engine would double."""
    template = portable(original, prefix, boundary)
    if not (chats := renderings(original)):
        raise UnsupportedError("a chat template that takes no conversation of plain messages")
    for messages, expected in chats:
        try:
            rendered = template.render(messages)
        except Rejected as error:
            raise UnsupportedError(f"a chat template that needs more than stock MNN has; {error}") from None
        if rendered != (boundary if prefix else "") + expected.removeprefix(prefix):
            raise UnsupportedError("a chat template that stock MNN's Jinja would render differently")
    return template
