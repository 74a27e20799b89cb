"""The table type, and its Markdown, LaTeX and CSV forms. Names from a user's files are escaped in each."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TextIO


@dataclass(frozen=True)
class Cell:
    """A measured value in a table."""

    value: str
    standard_error: str = ""
    published: str = ""  # the paper's figure
    is_best: bool = False

    @property
    def suffix(self) -> str:
        """The text that follows the value."""
        suffix = f" ± {self.standard_error}" if self.standard_error else ""
        return f"{suffix} ({self.published})" if self.published else suffix

    def __str__(self) -> str:
        return self.value + self.suffix


Row = Sequence[str | Cell]


class Table(NamedTuple):
    """A table of a report. Its first `label_column_count` columns name a row."""

    name: str  # the stem of its files
    title: str
    header: Sequence[str]
    rows: Sequence[Row]
    notes: Sequence[str]
    terms: Sequence[str] = ()  # the keys in `glossary.DEFINITIONS` of the terms that it uses
    label_column_count: int = 1
    is_folded: bool = False  # whether the page shows it only on request
    divider_index: int | None = None  # of the first column that the paper's table lacks


def drop_empty_columns(table: Table) -> Table:
    """Return `table` without the columns that are blank in every row."""
    if not table.rows:
        return table
    indices = [index for index in range(len(table.header)) if any(str(row[index]) for row in table.rows)]
    return table._replace(
        header=[table.header[index] for index in indices],
        rows=[[row[index] for index in indices] for row in table.rows],
        label_column_count=sum(index < table.label_column_count for index in indices),
    )


def format_count(count: int, noun: str) -> str:
    """Return text such as "1 seed" or "1,200 runs"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def escape_csv(text: str) -> str:
    """Prefix an apostrophe to `text` if a spreadsheet would evaluate it, like =A1 or @cmd. Numbers are unchanged."""
    is_formula = re.match(r"\s*[=+\-@]|[\t\r]", text) and not re.fullmatch(r"[+-]?[\d.]*", text)
    return f"'{text}" if is_formula else text


def write_csv(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write `header` and `rows` to `file`, escaping every string."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(escape_csv, header))
    writer.writerows([escape_csv(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)


def format_csv(table: Table) -> str:
    """Return the header and rows of `table` as CSV."""
    buffer = io.StringIO()
    write_csv(buffer, table.header, ([str(cell) for cell in row] for row in table.rows))
    return buffer.getvalue()


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown's special characters escaped."""
    return re.sub(r"[\\|*`<>\[\]$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines()))


def format_markdown_cell(cell: str | Cell) -> str:
    """Return `cell` as Markdown, with a best value in bold."""
    if isinstance(cell, Cell) and cell.is_best:
        return f"**{escape_markdown(cell.value)}**{escape_markdown(cell.suffix)}"
    return escape_markdown(str(cell))


def format_markdown(table: Table) -> str:
    """Return the title, aligned rows and notes of `table` as Markdown."""
    lines = [f"### {escape_markdown(table.title)}", ""]
    if table.rows:
        rows = [[format_markdown_cell(cell) for cell in row] for row in [table.header, *table.rows]]
        widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines += ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    lines += [f"\n{escape_markdown(note)}" for note in table.notes]
    return "\n".join([*lines, ""])


_LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "−": "$-$",
        "²": "$^2$",
        "α": r"$\alpha$",
        "β": r"$\beta$",
        "\n": " ",
        "\r": " ",
        **{character: "{" + character + "}" for character in "[]*"},
        **{character: "\\" + character for character in "&%$#_{}"},
    }
)


def _format_latex_cell(cell: str | Cell) -> str:
    if isinstance(cell, Cell) and cell.is_best:
        return rf"\textbf{{{_format_latex_cell(cell.value)}}}{_format_latex_cell(cell.suffix)}"
    return str(cell).translate(_LATEX_ESCAPES)


def format_latex(table: Table) -> str:
    """Return `table` as a LaTeX float that needs no package."""
    header, *rows = (" & ".join(map(_format_latex_cell, row)) + r" \\" for row in [table.header, *table.rows])
    caption = _format_latex_cell(" ".join([table.title + ".", *table.notes]))
    alignment = "l" * len(table.header)
    preamble = [r"\begin{table}", r"\centering\small", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{alignment}}}"]
    return "\n".join([*preamble, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", r"\end{table}", ""])
