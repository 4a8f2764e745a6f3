"""The project's Markdown, parsed."""

import functools
import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ALL = sorted({*MANUAL, *ROOT.glob("*.md"), ROOT / "examples" / "README.md"})


def name(page):
    return page.relative_to(ROOT).as_posix()


@functools.cache
def tokens(page):
    """In the order of the text, with each inline token's children after it."""
    blocks = MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def blocks(page):
    """The language and the text of each fenced block."""
    return [(token.info, token.content) for token in tokens(page) if token.type == "fence"]


def spans(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def links(page):
    return [
        token.attrGet("href") or token.attrGet("src") for token in tokens(page) if token.type in ("link_open", "image")
    ]


def sections(page):
    """The text under each heading, by the anchor that GitHub gives it."""
    lines, parsed = page.read_text(encoding="utf-8").splitlines(), tokens(page)
    headings = [parsed[i + 1] for i, token in enumerate(parsed) if token.type == "heading_open"]
    ends = [heading.map[0] for heading in headings[1:]] + [len(lines)]
    found = {}
    for heading, end in zip(headings, ends, strict=True):
        title = "".join(child.content for child in heading.children)
        found.setdefault(
            re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"), "\n".join(lines[heading.map[1] : end])
        )
    return found


def command_lines(block):
    """Without comments, and with continued lines joined."""
    lines = (re.sub(r"(^|\s+)#.*", "", line) for line in re.sub(r"\\\n\s*", "", block).splitlines())
    return [line for line in lines if line]
