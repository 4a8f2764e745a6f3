"""JUnit XML, which CI services show as a list of tests."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from mnnconv.cli.terminal import plain
from mnnconv.errors import InvalidModelError
from mnnconv.files import writing
from mnnconv.pipeline.outputs import JUNIT, is_earlier_output


@dataclass(frozen=True)
class Case:
    """A `failure` is a check that was not met; an `error` kept the check from being made."""

    suite: str
    name: str
    failure: str = ""
    error: str = ""
    output: str = ""
    seconds: float = 0.0


def write(path: Path, cases: Sequence[Case]) -> None:
    root = ElementTree.Element("testsuites", _totals("mnnconv", cases))
    for name in dict.fromkeys(case.suite for case in cases):
        members = [case for case in cases if case.suite == name]
        suite = ElementTree.SubElement(root, "testsuite", _totals(name, members))
        for case in members:
            _add(suite, case)
    ElementTree.indent(root)
    with writing(path) as file:
        file.write(ElementTree.tostring(root, "utf-8", xml_declaration=True) + b"\n")


def write_error(path: Path, message: str) -> None:
    """Replace an older report, which would pass for this run's. The error that is being reported comes first."""
    with suppress(InvalidModelError):
        if is_earlier_output(path, JUNIT):
            write(path, [Case("mnnconv", "command", error=message)])


def _totals(name: str, cases: Sequence[Case]) -> dict[str, str]:
    return {
        "name": plain(name),
        "tests": str(len(cases)),
        "failures": str(sum(bool(case.failure) for case in cases)),
        "errors": str(sum(bool(case.error) for case in cases)),
        "time": f"{sum(case.seconds for case in cases):.3f}",
    }


def _add(suite: ElementTree.Element, case: Case) -> None:
    """XML cannot hold control characters even as entities, so all text goes through `plain`."""
    attributes = {"classname": plain(case.suite), "name": plain(case.name), "time": f"{case.seconds:.3f}"}
    element = ElementTree.SubElement(suite, "testcase", attributes)
    for tag, message in ("failure", case.failure), ("error", case.error):
        if message:
            lines = [plain(line) for line in message.split("\n")]
            ElementTree.SubElement(element, tag, message=lines[0]).text = "\n".join(lines)
    if case.output:
        ElementTree.SubElement(element, "system-out").text = plain(case.output)
