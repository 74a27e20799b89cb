"""Parsing a cell's text as a missing value, a number or a category."""

import datetime
import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd

from ...common.names import normalize_name

MISSING_TOKENS = frozenset(
    {"", "?", "NA", "N/A", "n/a", "n.a.", "#N/A", "#NA", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL", "null", "\\N"}
)
# In lower case. These may name a class or a category, so they are missing values only among numbers.
PLACEHOLDER_TOKENS = frozenset(
    {"none", "na", "nil", "missing", "unknown", ".", "-", "--", "\u2013", "\u2014", "#div/0!", "#value!"}
    | {token.lower() for token in MISSING_TOKENS}
)
DECIMAL_MARKS = ".,"

_MAX_SAMPLED_CELLS = 5000
_BOOLEAN_NAMES = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_STRIP_SYMBOLS = str.maketrans("\N{MINUS SIGN}", "-", "$€£¥₹₩₽₺₪₫₱₦฿%'\u2019\u00a0\u202f\u2009")
_STRIP_SYMBOLS |= {code + 0xFEE0: code for code in b"+,-.0123456789"}  # full-width forms
_NUMBER_PATTERNS = {  # By decimal mark. The other mark, or a space, may group thousands.
    mark: re.compile(
        rf"[-+]?(([1-9]\d?\d?([ {other}]\d\d\d)+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?|[-+]?[iI]nf(inity)?"
    )
    for mark, other in (".,", ",.")
}
_TO_PYTHON_SYNTAX = {".": str.maketrans("", "", " ,"), ",": str.maketrans(",", ".", " .")}


class AmbiguousNumberError(ValueError):
    """The cell at index `row` of a column reads as two different numbers."""

    def __init__(self, message: str, row: int) -> None:
        super().__init__(message)
        self.row = row


def _strip_number_format(cell: str) -> str:
    """Remove currency and percent signs, and rewrite the accounting format (12) as -12."""
    cell = cell.translate(_STRIP_SYMBOLS).strip()
    return "-" + cell[1:-1] if cell.startswith("(") and cell.endswith(")") else cell


def parse_number(cell: str, decimal_mark: str) -> float | None:
    """Return the value of `cell`, or None if it is not a number with `decimal_mark`."""
    stripped = _strip_number_format(cell)
    if not _NUMBER_PATTERNS[decimal_mark].fullmatch(stripped):
        return None
    value = float(stripped.translate(_TO_PYTHON_SYNTAX[decimal_mark]))
    return value / 100 if "%" in cell else value


def _get_valid_marks(column: pd.Series) -> dict[str, set[str]]:
    """Map each distinct cell to the decimal marks with which it parses. Empty unless most of the cells parse."""
    valid_marks = {}
    for cell in column.unique()[:_MAX_SAMPLED_CELLS]:
        if isinstance(cell, str) and cell.lower() not in PLACEHOLDER_TOKENS:
            stripped = _strip_number_format(cell)
            valid_marks[cell] = {mark for mark in DECIMAL_MARKS if _NUMBER_PATTERNS[mark].fullmatch(stripped)}
    number_count = sum(1 for marks in valid_marks.values() if marks)
    return valid_marks if 2 * number_count > len(valid_marks) else {}


def _get_proven_marks(valid_marks: dict[str, set[str]]) -> set[str]:
    """Return the marks that some cell requires. 0.5 requires a point; 1.250 requires neither, as it may be 1250."""
    return {mark for marks in valid_marks.values() if len(marks) == 1 for mark in marks}


def detect_decimal_mark(columns: list[pd.Series]) -> str | None:
    """Return the decimal mark that the cells of `columns` require, or None if they require neither or both."""
    marks = {mark for column in columns for mark in _get_proven_marks(_get_valid_marks(column))}
    return marks.pop() if len(marks) == 1 else None


def resolve_decimal_mark(column: pd.Series, file_mark: str | None, separator: str | None) -> str:
    """Return the mark that `column` requires, or else `file_mark`, or else the one that is usual with `separator`.

    Raises:
        AmbiguousNumberError: If the choice of mark changes the value of a cell, and nothing decides it.
    """
    valid_marks = _get_valid_marks(column)
    proven_marks = _get_proven_marks(valid_marks)
    if len(proven_marks) == 1:
        return proven_marks.pop()
    if file_mark and not proven_marks:
        return file_mark
    usual_mark = "," if separator == ";" else "."
    numeric_cells = [cell for cell, marks in valid_marks.items() if marks]
    suspect_marks = set(DECIMAL_MARKS) - {usual_mark}
    if any(re.fullmatch(r"-?[1-9]\d*", cell) for cell in numeric_cells):  # 1.250 beside 950 may be 1250
        suspect_marks.add(usual_mark)
    for cell in numeric_cells:
        if suspect_marks & set(cell):
            cause = (
                "the column has both decimal points and commas" if proven_marks else "it may be a thousands separator"
            )
            raise AmbiguousNumberError(
                f"holds {cell!r}, and the decimal mark is ambiguous: {cause}. "
                "Save the numbers with one decimal mark and no thousands separators",
                int(column.isin([cell]).argmax()),
            )
    return usual_mark


def parse_numbers(column: pd.Series, decimal_mark: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's float64 value or NaN, and a mask of the cells that are neither numbers nor missing."""
    codes, distinct_cells = pd.factorize(column)
    values = np.full(len(distinct_cells) + 1, np.nan)  # The last entry serves code -1, a missing cell.
    is_text = np.zeros(len(values), bool)
    for index, cell in enumerate(distinct_cells.tolist()):
        if isinstance(cell, str) and (value := parse_number(cell, decimal_mark)) is not None:
            values[index] = value
        elif pd.api.types.is_number(cell) and not isinstance(cell, bool | np.bool_ | complex):
            values[index] = cell
        else:
            is_text[index] = normalize_name(cell).lower() not in PLACEHOLDER_TOKENS
    return values[codes], is_text[codes]


def _get_category_name(cell: object) -> str | None:
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    name = normalize_name(cell)
    return None if name in MISSING_TOKENS else _BOOLEAN_NAMES.get(name.lower(), name)


def parse_categories(column: pd.Series) -> pd.Categorical:
    """Return each cell's category name. All spellings of a boolean or of a whole number give one name."""
    codes, distinct_cells = pd.factorize(column)
    return pd.Categorical([*map(_get_category_name, distinct_cells.tolist()), None])[codes]


def fold_spelling(name: str) -> str | Decimal:
    """Return a key that is equal for names that differ only in case, width, spacing, a final stop or number format."""
    folded = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    folded = folded.rstrip(".,;。") or folded
    if re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)", folded):
        return Decimal(folded.replace(",", "."))
    return folded


def match_spellings(
    names: Sequence[str], known_names: Sequence[str], fold_name: Callable[[str], Hashable] = fold_spelling
) -> list[int | None]:
    """Return each name's index in `known_names`: its exact match, or else the only one with its folded spelling."""
    exact_indices = {name: index for index, name in enumerate(known_names)}
    folded_indices: dict[Hashable, int | None] = {}
    for index, name in enumerate(known_names):
        key = fold_name(name)
        folded_indices[key] = None if key in folded_indices else index
    return [exact_indices[name] if name in exact_indices else folded_indices.get(fold_name(name)) for name in names]
