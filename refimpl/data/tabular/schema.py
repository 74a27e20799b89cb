"""Deciding from its cells in the source rows whether a column is numeric, categorical or unusable."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from .cells import fold_spelling
from .numeric import ColumnStatistics, compute_statistics, get_min_indicator_rows
from .tables import Table

BLANK = ""  # the category of a missing cell
SMALL_VALUE_COUNT = 10  # A column with at most this many distinct values is never a date or an id.
MIN_CATEGORY_LIMIT = 100
MIN_EXTRA_CATEGORY_ROWS = 10  # for a category that is not among the MIN_CATEGORY_LIMIT most frequent
MAX_CATEGORY_LIMIT = 1000
MAX_ONE_HOT_CELLS = 1 << 24  # for one column, unless that allows fewer than MIN_CATEGORY_LIMIT categories
_NUMBER_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s?[^\d\s]{1,5}|[^\d\s]{1,4} [-+]?[\d.,]+[.,]\d+")
_DATE_FIELD = re.compile(r"\d+|[^\W\d]{3,}")


@dataclass
class Schema:
    """What becomes of each column, by column index.

    Attributes:
        numeric: The statistics of each column that is used as a number.
        indicators: Pairs of a numeric column and a value (NaN for a blank) that gets a 0/1 column.
        categories: For each categorical column, the fraction of the source rows in each category.
        dropped: The unusable columns, by reason.
        sparse: The columns of which over a quarter is blank.
    """

    numeric: dict[int, ColumnStatistics] = field(default_factory=dict)
    indicators: list[tuple[int, float]] = field(default_factory=list)
    categories: dict[int, dict[str, float]] = field(default_factory=dict)
    dropped: dict[str, list[int]] = field(default_factory=dict)
    sparse: list[int] = field(default_factory=list)

    def drop_column(self, column: int, reason: str) -> None:
        """Record that `column` is not used."""
        self.dropped.setdefault(reason, []).append(column)


def infer_schema(table: Table, rows: np.ndarray) -> Schema:
    """Classify the columns of `table` by their cells in the rows with the indices `rows`. Names play no part."""
    schema = Schema()
    for column, sorted_values in enumerate(_sort_columns(table.numbers, rows)):
        numbers = sorted_values[: sorted_values.searchsorted(np.nan)]
        has_text = column in table.texts and (is_text := table.get_text_mask(column)[rows]).any()
        if has_text and not _is_numeric_with_text(table.texts[column][rows][is_text], numbers):
            _add_categorical_column(schema, column, table.texts[column][rows])
            continue
        statistics = compute_statistics(sorted_values)
        if has_text or column in table.errors:  # The transform reports the cells that are not numbers.
            schema.numeric[column] = statistics._replace(low=0.0, high=1.0)
        elif not len(numbers):
            schema.drop_column(column, "empty in the sources")
        elif table.names and _is_row_counter(numbers, statistics):
            schema.drop_column(column, "an id")
        else:
            indicated_values = list(statistics.frequent_outliers)
            if len(rows) - len(numbers) >= get_min_indicator_rows(len(rows)):
                indicated_values.append(np.nan)
            if len(numbers) < 0.75 * len(rows):
                schema.sparse.append(column)
            schema.indicators += [(column, value) for value in indicated_values]
            if not statistics.is_constant:
                schema.numeric[column] = statistics
            elif not indicated_values:
                schema.drop_column(column, "constant in the sources")
    return schema


def _sort_columns(x: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield each column's cells in `rows`, in ascending order with NaN last."""
    for start in range(0, x.shape[1], 64):
        block = np.ascontiguousarray(x[:, start : start + 64].T.take(rows, axis=1))
        block.sort()
        yield from block


def _is_numeric_with_text(text_cells: pd.Categorical, numbers: np.ndarray) -> bool:
    """Return whether a column is numeric with units or stray words, unlike codes such as 2, 4 and "5more"."""
    distinct_texts = text_cells.unique()[:1000]
    is_mostly_fractions = len(numbers) > len(text_cells) and (numbers != np.floor(numbers)).any()
    if len(distinct_texts) > SMALL_VALUE_COUNT and not is_mostly_fractions:
        have_units = all(_NUMBER_WITH_UNIT.fullmatch(text) for text in distinct_texts)
        return have_units and any(set(text) & set(" .,") for text in distinct_texts)
    if not len(numbers):
        return False
    return len(text_cells) <= max(1, len(numbers) / 20) or len(np.unique(numbers)) > SMALL_VALUE_COUNT


def _is_row_counter(sorted_numbers: np.ndarray, statistics: ColumnStatistics) -> bool:
    """Return whether the numbers are whole and all distinct, though too dense for that to happen by chance."""
    count = len(sorted_numbers)
    if count <= SMALL_VALUE_COUNT or statistics.distinct_count < count:
        return False
    is_dense = count**2 > 20 * (float(sorted_numbers[-1]) - float(sorted_numbers[0]))
    return is_dense and all((part == np.floor(part)).all() for part in (sorted_numbers[:100], sorted_numbers))


def _add_categorical_column(schema: Schema, column: int, text: pd.Categorical) -> None:
    counts = text.value_counts()
    counts = counts[counts > 0].sort_values(ascending=False, kind="stable")
    if len(counts) > SMALL_VALUE_COUNT and _are_dates(counts.index[:20].tolist()):
        schema.drop_column(column, "dates")
    elif len(counts) > max(SMALL_VALUE_COUNT, counts.sum() / 2):
        schema.drop_column(column, "an id or free text")
    else:
        limit = np.clip(MAX_ONE_HOT_CELLS // len(text), MIN_CATEGORY_LIMIT, MAX_CATEGORY_LIMIT)
        frequent_count = max(MIN_CATEGORY_LIMIT, (counts >= MIN_EXTRA_CATEGORY_ROWS).sum())
        row_counts = _merge_spellings(counts.iloc[: min(limit, frequent_count)])
        blank_count = len(text) - counts.sum()
        if blank_count >= get_min_indicator_rows(len(text)):
            row_counts[BLANK] = blank_count
        if blank_count > 0.25 * len(text):
            schema.sparse.append(column)
        if len(row_counts) < 2:
            schema.drop_column(column, "constant in the sources")
        else:
            schema.categories[column] = {name: float(row_counts[name] / len(text)) for name in sorted(row_counts)}


def _merge_spellings(counts: pd.Series) -> dict[str, int]:
    """Add the row count of each spelling of a word to its most frequent one, which is first in `counts`.

    Numbers, and codes of one or two letters such as AA and Aa, stay apart.
    """
    name_by_key: dict[object, str] = {}
    row_counts: dict[str, int] = {}
    for name, count in counts.items():
        key = fold_spelling(name)
        if isinstance(key, str) and len(set(key)) > 2:
            name = name_by_key.setdefault(key, name)
        row_counts[name] = row_counts.get(name, 0) + count
    return row_counts


def _are_dates(names: list[str]) -> bool:
    """Return whether nearly all of `names` are valid calendar dates with a day, a month and a year."""
    candidates = []
    for name in names:
        fields = _DATE_FIELD.findall(name)
        if len(fields) >= 3 and len(fields[2]) + len(fields[0]) >= 3:  # 1.2.3 has no year
            candidates.append(name)
    with warnings.catch_warnings(action="ignore"):  # about the order of day and month, which does not matter here
        dates = pd.to_datetime(candidates, format="mixed", errors="coerce", utc=True)
    return dates.notna().sum() >= 0.9 * len(names)
