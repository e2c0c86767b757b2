"""A verdict for the terminal, a browser, the docs, a CI server or a later comparison."""

import dataclasses
import html
import re
import textwrap
from xml.etree import ElementTree

from rich.console import Console
from rich.text import Text

from unifiedopt.conformance import record
from unifiedopt.conformance.tables import Table, every_run, headline, summary, tables
from unifiedopt.conformance.verdict import Failure, Verdict
from unifiedopt.display.plain import markdown
from unifiedopt.display.terminal import fitted_table

FAILURES_PRINTED = 20
STYLE = """
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.25rem }
table { border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums }
th, td { border: 1px solid #8886; padding: .3rem .8rem; text-align: left; white-space: nowrap }
pre { white-space: pre-wrap; overflow-wrap: anywhere }
.failed { background: #e5484d44 }
"""
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def show(verdict: Verdict, console: Console) -> None:
    console.print(Text(_printable(headline(verdict)) + "\n", "bold" if verdict.agrees else "bold red"), soft_wrap=True)
    for table in tables(verdict):
        rows = [[Text(_printable(text), "red" * failed) for text, failed in row] for row in table.rows]
        grid = fitted_table(list(map(_printable, table.header)), rows, console.width)
        note = [Text(_printable(table.note), "dim")] if table.note else []
        console.print(Text(_printable(table.title), "bold"), grid, *note, sep="\n")
        console.print()
    # A process that died explains more than any single run does.
    for failure in sorted(verdict.failures, key=lambda failure: bool(failure.where))[:FAILURES_PRINTED]:
        console.print(Text(_printable(failure.title), "bold red"), soft_wrap=True)
        console.print(Text(textwrap.indent(_details(failure), "  ") + "\n"), soft_wrap=True)
    if (more := len(verdict.failures) - FAILURES_PRINTED) > 0:
        console.print(Text(f"and {more} more, which --html, --junit and --json list\n"))
    console.print(Text(_printable(summary(verdict)), "green" if verdict.agrees else "bold red"), soft_wrap=True)


def as_json(verdict: Verdict) -> str:
    failures = [dataclasses.asdict(failure) for failure in verdict.failures]
    differences = [
        {"between": pair, **{kind: found.error for kind, found in worst.items()}}
        for pair, worst in verdict.differences.items()
    ]
    worst = (found := verdict.worst) and found._asdict()
    return record.to_json(
        verdict.records, worst=worst, agrees=verdict.agrees, failures=failures, differences=differences
    )


def as_html(verdict: Verdict) -> str:
    def element(tag: str, text: str, failed: bool = False) -> str:
        marked, lines = ' class="failed"' if failed else "", html.escape(_printable(text)).split("\n")
        return f"<{tag}{marked}>{'<br>'.join(lines)}</{tag}>"

    def section(table: Table) -> list[str]:
        rows = ["".join(element("th", heading) for heading in table.header)]
        rows += ["".join(element("td", *cell) for cell in row) for row in table.rows]
        lines = [f"<tr>{row}</tr>" for row in rows]
        return [element("h2", table.title), element("p", table.note), "<table>", *lines, "</table>"]

    parts = [element("h1", headline(verdict), not verdict.agrees), element("p", summary(verdict))]
    parts += [line for table in tables(verdict) for line in section(table)]
    for failure in verdict.failures:
        parts += [element("h3", failure.title, True), element("pre", _details(failure))]
    parts += section(every_run(verdict))
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>unifiedopt conform</title>'
    return "\n".join(["<!doctype html>", '<html lang="en">', head, f"<style>{STYLE}</style>", *parts, "</html>\n"])


def as_markdown(verdict: Verdict) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\*`<\[_]", r"\\\g<0>", _printable(text)).replace("\n", "<br>")

    lines = [escaped(headline(verdict)), ""]
    for table in tables(verdict):
        rows = [[escaped(cell.text) for cell in row] for row in table.rows]
        lines += [f"### {escaped(table.title)}", "", markdown(list(map(escaped, table.header)), rows), ""]
        lines += [textwrap.fill(escaped(table.note), 116), ""] if table.note else []
    for failure in verdict.failures:
        lines += [f"### {escaped(failure.title)}", "", textwrap.indent(_details(failure), "    "), ""]
    return "\n".join([*lines, escaped(summary(verdict)), ""])


def as_junit(verdict: Verdict) -> str:
    """A suite for each backend, with a test for each run, and a suite with a test for each pair of backends."""
    root = ElementTree.Element("testsuites", name="unifiedopt conform")
    found: dict[tuple[tuple[str, ...], tuple[str, ...]], list[Failure]] = {}
    for failure in verdict.failures:
        found.setdefault((failure.labels, failure.where if len(failure.labels) == 1 else ()), []).append(failure)

    def suite(name: str, tests: dict[str, list[Failure]]) -> None:
        name, counts = _printable(name), {"tests": len(tests), "failures": sum(map(bool, tests.values()))}
        element = ElementTree.SubElement(root, "testsuite", {key: str(n) for key, n in counts.items()}, name=name)
        for test, failures in tests.items():
            case = ElementTree.SubElement(element, "testcase", classname=name, name=_printable(test))
            if failures:
                report = ElementTree.SubElement(case, "failure", message=_printable(failures[0].message))
                report.text = "\n\n".join(f"{_printable(failure.title)}\n{_details(failure)}" for failure in failures)

    for one in verdict.records:
        places = [(), *((run.optimizer, run.case, run.engine) for run in one.runs)]
        suite(one.label, {" ".join(where) or "process": found.get(((one.label,), where), []) for where in places})
    compared = [pair for pair, worst in verdict.differences.items() if worst]
    suite("pairwise", {" against ".join(pair): found.get((pair, ()), []) for pair in compared})
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode") + "\n"


FORMATS = {"json": as_json, "html": as_html, "junit": as_junit, "markdown": as_markdown}


def _details(failure: Failure) -> str:
    return _printable(f"{failure.message}\nRepeat it: {failure.command}")


def _printable(text: str) -> str:
    """The output of a crashed framework can hold control codes, which XML forbids and a terminal obeys."""
    return _UNPRINTABLE.sub("\ufffd", text)
