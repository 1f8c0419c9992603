"""Writes JUnit XML. Names and messages stay text."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from lowerdeck.util.markdown import printable


class Test(NamedTuple):
    attributes: Mapping[str, str]
    verdict: str | None = None  # "failure", "error" or "skipped"
    details: Mapping[str, str] = {}


def junit(suites: Mapping[str, Sequence[Test]]) -> bytes:
    root = ElementTree.Element("testsuites", name="lowerdeck")
    for name, tests in suites.items():
        suite = _child(root, "testsuite", name=name)
        for test in tests:
            case = _child(suite, "testcase", classname=name, **test.attributes)
            if test.verdict:
                _child(case, test.verdict, **test.details)
        tags = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
        suite.attrib.update({key: str(len(list(suite.iter(tag)))) for key, tag in tags.items()})
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)


def _child(parent: ElementTree.Element, tag: str, **attributes: str) -> ElementTree.Element:
    return ElementTree.SubElement(
        parent, tag, {k: printable(str(v)) for k, v in attributes.items()}
    )
