"""The report as one self-contained HTML page. Every piece of text passes through `html.escape`."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from .claims import Assessment, Verdict
from .formats import Cell, Row, Table
from .glossary import DEFINITIONS
from .recommendation import Recommendation

TITLE_ELEMENT = "<title>refimpl results</title>"
MAX_INLINE_COLUMN_COUNT = 9  # a wider table stacks the parts of each cell
MAX_COLUMN_COUNT = 17  # a wider table continues below


class Picture(NamedTuple):
    """A figure of a report."""

    name: str  # the stem of its file
    title: str
    png: bytes
    width: int  # in CSS pixels
    is_folded: bool = False


class ClaimTable(NamedTuple):
    """The claims with their verdicts, and the glossary keys of the terms that they use."""

    assessments: Sequence[Assessment]
    terms: Sequence[str]


Block = Table | Picture | ClaimTable | Recommendation


class Section(NamedTuple):
    """A heading of the page, with what stands under it."""

    title: str
    blocks: Sequence[Block]


def _render_element(tag: str, text: str, css_class: str = "") -> str:
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{tag}{attribute}>{escape(text)}</{tag}>"


def _render_cell(cell: str | Cell, css_classes: Sequence[str]) -> str:
    if isinstance(cell, str):
        return _render_element("td", cell, " ".join(css_classes))
    parts = [_render_element("strong", cell.value) if cell.is_best else escape(cell.value)]
    if cell.standard_error:
        parts.append(_render_element("small", f"± {cell.standard_error}"))
    if cell.published:
        parts.append(_render_element("small", f"({cell.published})", "published"))
    css_class = " ".join([*css_classes, "best"] if cell.is_best else css_classes)
    return f'<td class="{css_class}">{" ".join(parts)}</td>'


def _render_grid(table: Table, column_indices: Sequence[int]) -> str:
    """Render the columns `column_indices` of `table`. A label that repeats the one above it is left blank."""
    css_classes: dict[int, list[str]] = {index: [] for index in column_indices}
    for index in column_indices:
        if any(isinstance(row[index], Cell) for row in table.rows):
            css_classes[index].append("number")
        if index == table.divider_index:
            css_classes[index].append("divider")
    header = "".join(_render_element("th", table.header[index], " ".join(css_classes[index])) for index in css_classes)
    lines = []
    previous: Row = ()
    for row in table.rows:
        repeated_count = 0
        while previous and repeated_count < table.label_column_count - 1:
            if row[repeated_count] != previous[repeated_count]:
                break
            repeated_count += 1
        cells = (
            _render_cell("" if index < repeated_count else row[index], css_classes[index]) for index in css_classes
        )
        row_class = "group" if repeated_count < table.label_column_count - 1 else ""
        lines.append(f'<tr class="{row_class}">{"".join(cells)}</tr>')
        previous = row
    table_class = "wide" if len(column_indices) > MAX_INLINE_COLUMN_COUNT else ""
    body = "\n".join(lines)
    return f'<div class="scroll"><table class="{table_class}"><thead><tr>{header}</tr></thead>\n{body}</table></div>'


def _render_table(table: Table) -> str:
    label_indices = range(table.label_column_count)
    value_indices = range(table.label_column_count, len(table.header))
    step = MAX_COLUMN_COUNT - len(label_indices)
    grids = [
        _render_grid(table, [*label_indices, *value_indices[start : start + step]])
        for start in range(0, len(value_indices) if table.rows else 0, step)
    ]
    return "\n".join([*grids, *(_render_element("p", note, "note") for note in table.notes)])


def _render_picture(picture: Picture) -> str:
    source = "data:image/png;base64," + base64.b64encode(picture.png).decode()
    return f'<figure><img width="{picture.width}" alt="{escape(picture.title)}" src="{source}"></figure>'


def _render_claims(assessments: Sequence[Assessment]) -> str:
    lines = ['<table class="claims"><thead><tr><th>Claim</th><th>Verdict</th><th>Evidence</th></tr></thead>']
    for assessment in assessments:
        verdict = _render_element("span", assessment.verdict, f"verdict {assessment.verdict.name.lower()}")
        if assessment.stand_in_verdict:
            verdict += _render_element("small", f"Stand-in: {assessment.stand_in_verdict.lower()}")
        paragraphs = []
        for evidence in assessment.evidence[:1]:
            setting = f"Stand-in: {evidence.setting}" if evidence.is_stand_in else evidence.setting
            paragraphs.append(f"<p>{escape(str(evidence))}{_render_element('small', setting)}</p>")
        if assessment.verdict is Verdict.NOT_RUN:
            paragraphs.append(_render_element("small", assessment.explain_missing_runs()))
        statement = _render_element("td", assessment.claim.statement)
        lines.append(f"<tr>{statement}<td>{verdict}</td><td>{''.join(paragraphs)}</td></tr>")
    return "\n".join([*lines, "</table>"])


def _render_recommendation(recommendation: Recommendation) -> str:
    parts = [_render_element("h3", recommendation.headline), _render_element("p", recommendation.reason)]
    if recommendation.command:
        parts.append(_render_element("p", recommendation.expectation, "" if recommendation.interval else "warning"))
        parts.append(_render_element("pre", recommendation.command.strip()))
    return f'<div class="recommendation">{"".join(parts)}</div>'


class _Renderer:
    """Renders blocks in the order of the page, and defines each term under the first block that uses it."""

    def __init__(self) -> None:
        self._defined_terms: set[str] = set()

    def render_definitions(self, keys: Iterable[str], is_folded: bool = False) -> str:
        entries = dict(DEFINITIONS[key] for key in keys if key in DEFINITIONS)
        entries = {term: definition for term, definition in entries.items() if term not in self._defined_terms}
        if not is_folded:  # a reader may never open a folded block
            self._defined_terms.update(entries)
        items = [f"<div><dt>{escape(term)}:</dt> <dd>{escape(text)}.</dd></div>" for term, text in entries.items()]
        return f"<dl>{''.join(items)}</dl>" if items else ""

    def render_block(self, block: Block, anchor: str) -> str:
        if isinstance(block, Recommendation):
            return _render_recommendation(block)
        if isinstance(block, ClaimTable):
            return _render_claims(block.assessments) + self.render_definitions(block.terms)
        if isinstance(block, Picture):
            content = _render_picture(block)
        else:
            content = _render_table(block) + self.render_definitions(block.terms, block.is_folded)
        if block.is_folded:
            return f'<details id="{anchor}">{_render_element("summary", block.title)}\n{content}</details>'
        return f'<h3 id="{anchor}">{escape(block.title)}</h3>\n{content}'

    def render_section(self, section: Section, anchor: str) -> str:
        blocks = [self.render_block(block, f"{anchor}-{index}") for index, block in enumerate(section.blocks)]
        return "\n".join([f'<section id="{anchor}">', _render_element("h2", section.title), *blocks, "</section>"])


def _render_contents(sections: Sequence[Section]) -> str:
    items = []
    for section_index, section in enumerate(sections):
        links = "".join(
            f'<li><a href="#section{section_index}-{index}">{escape(block.title)}</a></li>'
            for index, block in enumerate(section.blocks)
            if isinstance(block, Table | Picture) and not block.is_folded
        )
        items.append(f'<li><a href="#section{section_index}">{escape(section.title)}</a><ul>{links}</ul></li>')
    return f"<nav><h2>Contents</h2><ul>{''.join(items)}</ul></nav>"


def render_page(finding: str, summary: Sequence[str], opening: Sequence[Section], sections: Sequence[Section]) -> str:
    """Return the page.

    It starts with the sentence `finding`, if there is one, and the paragraphs `summary`. Then come the `opening`
    sections, a table of contents of `sections`, and those.
    """
    renderer = _Renderer()
    style = Path(__file__).with_suffix(".css").read_text("utf-8")
    parts = [
        "<!doctype html>",
        '<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{TITLE_ELEMENT}<style>{style}</style>",
        "<header><h1>refimpl results</h1>",
        _render_element("p", finding, "finding") if finding else "",
        *(_render_element("p", paragraph) for paragraph in summary),
        "</header>",
        *(renderer.render_section(section, f"opening{index}") for index, section in enumerate(opening)),
        _render_contents(sections),
        *(renderer.render_section(section, f"section{index}") for index, section in enumerate(sections)),
        "</html>",
    ]
    return "\n".join([*parts, ""])
