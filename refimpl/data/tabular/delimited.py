"""Parsing delimited text whose header may lie below a title."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ...common.names import format_names, normalize_name
from . import cells
from .frames import Origin, find_columns

if TYPE_CHECKING:
    from _csv import Reader

log = logging.getLogger(__name__)

MAX_HEADER_LINE = 100
_SEPARATORS = "\t,;| "
_SAMPLE_CELL_COUNT = 20_000
_NOTE_PATTERN = re.compile(r"[#`].*|.*:.*|(\S+\s+){2}.*")  # a comment, "Source: ...", or a sentence
_TOTALS_PATTERN = re.compile(r"(grand )?(totals?|sum)\W*", re.IGNORECASE)


class Header(NamedTuple):
    """A header row: its 0-based line index, its field separator, and its normalised cells."""

    line_index: int
    separator: str
    names: list[str]


def parse_delimited_text(
    text: str, path: Path, required_columns: Sequence[str], text_columns: Collection[str]
) -> tuple[pd.DataFrame, Origin]:
    """Parse the table in `text`.

    Args:
        text: The file's contents.
        path: The file, for error messages.
        required_columns: Names that identify the header row.
        text_columns: Names of the columns that are not converted to numbers.
    """
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    try:
        header = find_header(lines, required_columns)
        find_columns(header.names, required_columns, f"the header on line {header.line_index + 1}")
        line_numbers, body = _extract_data_rows(lines, header)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    del lines  # They take several times the file's size.

    names = _name_columns(header, body)
    text_keys = {name.casefold() for name in text_columns}
    text_indices = [index for index, name in names.items() if name.casefold() in text_keys]
    inferred_indices = sorted(names.keys() - text_indices)

    def parse_body(**options: Any) -> pd.DataFrame:
        return pd.read_csv(
            io.BytesIO(body),
            sep=header.separator,
            header=None,
            names=range(max(names) + 1),
            usecols=list(names),
            index_col=False,
            skipinitialspace=True,
            low_memory=False,
            keep_default_na=False,
            na_values=dict.fromkeys(inferred_indices, cells.MISSING_TOKENS),
            **options,
        )

    # pandas converts numbers quickly, but is correct only once the decimal mark is known.
    sample = parse_body(dtype=object, nrows=1 + _SAMPLE_CELL_COUNT // len(names))
    decimal_mark = cells.detect_decimal_mark([sample[index] for index in inferred_indices])
    if decimal_mark or header.separator == ",":
        frame = parse_body(dtype=dict.fromkeys(text_indices, object), decimal=decimal_mark or ".")
    else:
        frame = parse_body(dtype=object)
    return frame.set_axis(list(names.values()), axis=1), Origin(path, line_numbers, header.separator, decimal_mark)


def find_header(lines: Sequence[str], required_columns: Sequence[str]) -> Header:
    """Return the first of `lines` that holds all of `required_columns`, or else the one that holds the most."""
    keys = {normalize_name(name).casefold() for name in required_columns}
    best_header, best_rank = None, (0, False, 0, 0)
    for line_index, line in enumerate(lines[:MAX_HEADER_LINE]):
        for separator in _SEPARATORS:
            try:
                row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            except csv.Error:  # With the wrong separator, a wide header exceeds the field size limit.
                continue
            names = [normalize_name(cell) for cell in row]
            match_count = len(keys & {name.casefold() for name in names})
            is_complete = match_count == len(keys)
            if separator == " " and not is_complete:  # Any title contains spaces.
                continue
            rank = (match_count, separator != " ", -line_index if is_complete else 0, sum(map(bool, names)))
            if any(names) and rank > best_rank:
                best_header = Header(line_index, separator, names)
                best_rank = rank
        if best_rank[:2] == (len(keys), True):
            break
    if best_header is None:
        expected = format_names(required_columns)
        raise ValueError(f"no header in lines 1 to {MAX_HEADER_LINE}: expected the columns {expected}")
    return best_header


def _name_columns(header: Header, body: bytes) -> dict[int, str]:
    """Map column indices to names. A column without a name is kept unless it is a saved index or an empty margin."""
    names = dict(enumerate(header.names))
    if all(header.names):
        return names
    rows = list(itertools.islice(_parse_lines(io.TextIOWrapper(io.BytesIO(body), "utf-8"), header), 1000))
    for index in [index for index, name in names.items() if not name]:
        filled_count = sum(1 for row in rows if index < len(row) and row[index].strip())
        if index > 0 and 2 * filled_count > len(rows):
            names[index] = f"Unnamed: {index}"
        else:
            del names[index]
            if filled_count:
                log.info("leaving out column %d, which has no name: a saved index or a margin", index + 1)
    return names


def _extract_data_rows(lines: list[str], header: Header) -> tuple[np.ndarray, bytes]:
    """Return the line number on which each data row starts, and the text of those rows.

    pandas reports no line numbers and pads short rows, so the rows are validated here.
    """
    width = len(header.names)
    min_width = max(index for index, name in enumerate(header.names) if name) + 1
    is_data_line = np.arange(len(lines)) > header.line_index
    starts_row = is_data_line.copy()
    for start, end, row in _find_irregular_rows(lines, header):
        filled_cells = [cell for cell in row if cell.strip()]
        is_note = min_width > 2 and filled_cells == row[:1] and _NOTE_PATTERN.fullmatch("".join(row[:1]))
        starts_row[start + 1 : end] = False
        if is_note or _is_header_row(row, header) or not filled_cells:
            if filled_cells:
                log.info("leaving out line %d, a note or a repeated header", start + 1)
            is_data_line[start:end] = False
        elif len(row) < min_width or any(cell.strip() for cell in row[width:]):
            location = f"line {start + 1}, column {min(len(row), width) + 1}"
            raise ValueError(f"{location}: the row has {len(row)} cells, and the header has {width}")
    starts = np.flatnonzero(starts_row & is_data_line)
    if not len(starts):
        raise ValueError(f"there is no data row below the header on line {header.line_index + 1}")
    last_row = next(_parse_lines(lines[starts[-1] :], header))
    if len(starts) > 2 and _is_totals_row(last_row, lines[header.line_index + 1 :]):
        log.info("leaving out the totals on line %d", starts[-1] + 1)
        is_data_line[starts[-1] :] = False
        starts = starts[:-1]
    return starts + 1, "\n".join(itertools.compress(lines, is_data_line.tolist())).encode()


def _parse_lines(lines: Iterable[str], header: Header) -> "Reader":
    return csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)


def _find_irregular_rows(lines: list[str], header: Header) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the line range and the cells of each row that is not plainly one full line of data."""
    width = len(header.names)
    first = header.line_index + 1
    separator = header.separator
    if separator != " " and header.names[-1] and not any('"' in line for line in lines):
        # Counting separators is several times faster than parsing.
        header_line = lines[header.line_index]
        for index, line in enumerate(lines[first:], first):
            if line.count(separator) != width - 1 or line[-1:] in ("", separator, " ") or line == header_line:
                yield index, index + 1, next(_parse_lines([line], header))
        return
    reader = _parse_lines(lines[header.line_index :], header)
    end = first
    try:
        header_row = next(reader)
        for row in reader:
            start = end
            end = header.line_index + reader.line_num
            if len(row) != width or not row[-1].strip() or row == header_row or end > start + 1:
                yield start, end, row
    except csv.Error as error:
        raise ValueError(f"line {end + 1} is badly quoted ({error})") from None


def _is_header_row(row: list[str], header: Header) -> bool:
    return len(row) == len(header.names) and all(
        normalize_name(cell) == name for cell, name in zip(row, header.names, strict=True)
    )


def _is_totals_row(row: list[str], data_lines: list[str]) -> bool:
    """Return whether the first text cell of `row` is a word such as "Total" that no other line contains."""
    word = next((cell.strip() for cell in row if any(map(str.isalpha, cell))), "")
    return bool(_TOTALS_PATTERN.fullmatch(word)) and sum(word in line for line in data_lines) == 1
