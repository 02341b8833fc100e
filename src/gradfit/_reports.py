"""Render a report as text, or as HTML in a notebook."""

import html
import textwrap
from collections.abc import Sequence
from typing import NamedTuple, SupportsFloat

from gradfit._formatting import format_number

type Cell = str | SupportsFloat | None


class Table(NamedTuple):
    """The first column labels the rows. A cell that is None is rendered as "-"."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]


class Code(NamedTuple):
    """A line of Python, which is never wrapped."""

    text: str


class Report(NamedTuple):
    """A title, then paragraphs, tables and code."""

    title: str
    parts: Sequence[str | Table | Code]


class Printable:
    """Derives a class's text and HTML representations from its `_build_report` method."""

    def _build_report(self) -> Report:
        raise NotImplementedError

    def __repr__(self) -> str:
        return render_text(self._build_report())

    def _repr_html_(self) -> str:
        return render_html(self._build_report())


def render_text(report: Report) -> str:
    def render_part(part: str | Table | Code) -> str:
        if isinstance(part, Code):
            return f"    {part.text}"
        if isinstance(part, Table):
            return _render_text_table(part)
        return textwrap.fill(
            _format_cell(part), 100, break_long_words=False, break_on_hyphens=False
        )

    return "\n\n".join(map(render_part, [report.title, *report.parts]))


def render_html(report: Report) -> str:
    def render_part(part: str | Table | Code) -> str:
        if isinstance(part, Code):
            return _render_element("pre", part.text)
        return _render_html_table(part) if isinstance(part, Table) else _render_element("p", part)

    title, body = _render_element("strong", report.title), "".join(map(render_part, report.parts))
    # These classes stop MathJax from parsing the dollar signs in a column name.
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{title}</p>{body}</div>'


def _format_cell(value: Cell) -> str:
    if value is None:
        return "-"
    if isinstance(value, str):
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in value)
    return f"{value:,}" if isinstance(value, int) else format_number(value)


def _render_text_table(table: Table) -> str:
    lines = [[_format_cell(value) for value in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            [label.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)]
        ).rstrip()
        for label, *cells in lines
    )


def _render_element(tag: str, value: Cell) -> str:
    return f"<{tag}>{html.escape(_format_cell(value))}</{tag}>"


def _render_html_table(table: Table) -> str:
    head = "".join(_render_element("th", value) for value in table.header)
    rows = ("".join(_render_element("td", value) for value in row) for row in table.rows)
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
