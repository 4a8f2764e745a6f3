"""What the docs and the source point to exists."""

import importlib
import re
from urllib.parse import urlsplit

import pytest

from mnnconv.cli.commands import COMMANDS
from mnnconv.cli.commands.llm import SUBCOMMANDS
from tests.docs import pages


def broken(link, folder, page=None):
    address = urlsplit(link)
    if address.scheme:
        return False
    target = (folder / address.path).resolve() if address.path else page
    return not target.exists() or bool(address.fragment and address.fragment not in pages.sections(target))


@pytest.mark.parametrize("page", pages.ALL, ids=pages.name)
def test_the_links_of_a_page(page):
    assert [link for link in pages.links(page) if broken(link, page.parent, page)] == []


def test_the_pages_that_the_source_names():
    folders = ("src", "benchmarks", "examples", "fuzzing", "scripts")
    kinds = {".py", ".pyx", ".c", ".h", ".cl", ".wgsl", ".js", ".txt", ".cmake"}
    files = [path for folder in folders for path in (pages.ROOT / folder).rglob("*") if path.suffix in kinds]
    text = "\n".join(path.read_text(encoding="utf-8") for path in files)
    named = set(re.findall(r"\b(?:docs/[\w-]+|CONTRIBUTING|SECURITY|CHANGELOG)\.md(?:#[\w-]+)?", text))
    assert named
    assert [link for link in named if broken(link, pages.ROOT)] == []


def test_the_readme_leads_to_every_page():
    linked = {urlsplit(link).path for link in pages.links(pages.ROOT / "README.md")}
    assert {pages.name(page) for page in pages.ALL} - linked == {"README.md"}


def test_every_flag_in_the_manual_exists():
    names = [*COMMANDS, *(f"llm.{name}" for name in SUBCOMMANDS)]
    commands = [importlib.import_module(f"mnnconv.cli.commands.{name}").command for name in names]
    options = [option for command in commands for option in command.params]
    known = {"--help", *(flag for option in options for flag in (*option.opts, *getattr(option, "aliases", ())))}
    spans = [span for page in pages.MANUAL for span in pages.spans(page) if not span.startswith(("python ", "b/run "))]
    assert set(re.findall(r"(?<![\w-])--\w[\w-]*", " ".join(spans))) - known == set()
