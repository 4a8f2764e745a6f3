"""The texts and conversations on which an export is checked."""

# ruff: noqa: RUF001
from __future__ import annotations

from contextlib import suppress
from importlib import resources

from mnnconv.llm.template import ChatTemplate, Messages, Rejected

#: Texts on which tokenizers go wrong.
AWKWARD_TEXTS = (
    "Hello, world!",
    " leading space, trailing space ",
    "two  spaces,   three,\ttab\t\ttabs \n mixed\n\n\nlines\r\nand a return\r",
    "\n",
    "I'm sure they've said it's Bob's; DON'T, we'LL see ''quoted''",
    "3.14159 1,000,000 007 x86_64 12345678901 ½ ² ٣٤ ５６",
    "naïve café Ångström straße İstanbul Œuvre việc nhiều",
    "nai\u0308ve cafe\u0301 Vie\u0323\u0302t \u1112\u1161\u11ab\u1100\u1173\u11af \u212b \u0628\u0651\u064e",
    "你好，世界。日本語のテキスト 한국어 Привет, мир! مرحبا שלום नमस्ते สวัสดี",
    "👩\u200d👩\u200d👧 🇫🇷 ❤️ 🙂🙂 a\u200cb \ufeffmark \u00a0wide\u3000space",
    "def f(x):\n    return {'a': x ** 2}  # <tag> </tag> https://example.org/a?b=c&d=%20",
    "▁marked▁ words ▁▁ and Ġbyte Ċ <0x41>",
)

_SYSTEM = {"role": "system", "content": "Answer briefly."}
_QUESTION = {"role": "user", "content": "What is the capital of France?"}
_ANSWER = {"role": "assistant", "content": "Paris."}
_UNTIDY = {"role": "user", "content": ' It\'s "quoted" \\ {{ not }} {% code %},\n\ncafé 你好 \n'}
_CONVERSATIONS = (
    [_QUESTION],
    [_SYSTEM, _QUESTION],
    [_QUESTION, _ANSWER, _UNTIDY],
    [_SYSTEM, _UNTIDY, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}, _QUESTION, _ANSWER, _UNTIDY],
)


def renderings(template: ChatTemplate | None) -> list[tuple[Messages, str]]:
    """Each conversation that the template takes, with its text. Some take no system message."""
    if template is None:
        return []
    found: list[tuple[Messages, str]] = []
    for messages in _CONVERSATIONS:
        with suppress(Rejected):
            found.append((messages, template.render(messages)))
    return found


def prose() -> str:
    """Varied text, on which a model's predictions are compared."""
    return resources.files(__package__).joinpath("probe_text.txt").read_text("utf-8")
