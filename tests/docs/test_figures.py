"""The page of figures is what the benchmarks recorded."""

import re

import pytest

from benchmarks import publish
from tests.docs import pages

BENCHMARKS = pages.ROOT / "docs" / "benchmarks.md"
#: A number that is no part of a name, as those of ResNet-50 and H200 are.
FIGURE = re.compile(r"(?<![\w.-])\d+(?:[.,]\d+)*%?")


def test_the_page_and_the_chart_are_current():
    stale = [path.name for path, text in publish.rendered().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "run: python -m benchmarks.publish"


def test_each_record_is_on_the_page_once():
    named = [name for name, _ in publish.RECORD.findall(publish.TEMPLATE.read_text(encoding="utf-8"))]
    assert sorted(named) == sorted(path.stem for path in publish.RESULTS.glob("*.md"))


def test_a_record_holds_the_command_the_machine_and_the_tables(tmp_path, monkeypatch):
    monkeypatch.setattr(publish, "RESULTS", tmp_path)
    command = """python -c 'from benchmarks.race import header, row; header("Net", "ms"); row("tiny", 1 / 3)'"""
    publish.measure("trial", command)
    assert publish.record("trial").startswith(f"`{command}` on {publish.machine()}:\n\n|")
    assert publish.tables(publish.record("trial")) == {"Net": {"tiny": {"ms": "0.333"}}}


def test_a_benchmark_that_fails_leaves_its_record(tmp_path, monkeypatch):
    monkeypatch.setattr(publish, "RESULTS", tmp_path)
    (tmp_path / "trial.md").write_text("old")
    with pytest.raises(SystemExit, match="exit code 3"):
        publish.measure("trial", "python -c 'print(1); raise SystemExit(3)'")
    assert publish.record("trial") == "old"


def test_each_figure_in_the_readme_is_in_the_section_that_it_links_to():
    table, sections = pages.sections(pages.ROOT / "README.md")["figures"], pages.sections(BENCHMARKS)
    rows = re.findall(r"^\| \[.+\]\((\S+)\) \|(.+)", table, re.MULTILINE)
    assert len(rows) == table.count("\n| ") - 1
    for link, claim in rows:
        recorded = FIGURE.findall(sections[link.removeprefix("docs/benchmarks.md#")])
        assert set(FIGURE.findall(claim)) <= set(recorded), claim
