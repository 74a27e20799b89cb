"""Feature columns after parsing and before preprocessing."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from . import cells
from .frames import Origin


class Table(NamedTuple):
    """Feature columns at full precision.

    Attributes:
        numbers: [rows, columns] float; NaN where a cell is missing or is text.
        texts: By column index, the cells as categories, for each column that holds any text.
        names: Column names, or None for an array.
        origin: The file that the rows came from.
        errors: By column index, why a column could not be parsed. Preprocessing reports them together.
    """

    numbers: np.ndarray
    texts: dict[int, pd.Categorical]
    names: tuple[str, ...] | None = None
    origin: Origin = Origin()
    errors: dict[int, str] = {}

    def format_location(self, row: int, column: int) -> str:
        """Return the location of a cell, for an error message."""
        return self.origin.format_location(row, self.names[column] if self.names else column)

    def get_text_mask(self, column: int) -> np.ndarray:
        """Return a [rows] mask of the cells of `column` that are neither numbers nor missing."""
        if column not in self.texts:
            return np.zeros(len(self.numbers), bool)
        text = self.texts[column]
        is_text = [name.lower() not in cells.PLACEHOLDER_TOKENS for name in text.categories.tolist()]
        return np.array([*is_text, False])[text.codes] & np.isnan(self.numbers[:, column])

    def to_frame(self) -> pd.DataFrame:
        """Return a frame that parses to this table."""
        frame = pd.DataFrame(self.numbers, columns=self.names)
        for column, text in self.texts.items():
            frame.isetitem(column, np.asarray(text, object))
        return frame

    def select_rows(self, rows: np.ndarray) -> "Table":
        """Return the table of the rows with the indices `rows`."""
        line_numbers = None if self.origin.line_numbers is None else self.origin.line_numbers[rows]
        return self._replace(
            numbers=self.numbers[rows],
            texts={column: text[rows] for column, text in self.texts.items()},
            origin=self.origin._replace(line_numbers=line_numbers),
        )


def parse_features(frame: pd.DataFrame, origin: Origin, categorical_columns: Collection[int] | None = None) -> Table:
    """Convert the cells of `frame` to numbers, and keep the text of each column that holds other cells.

    Args:
        frame: The feature columns.
        origin: The file that they came from.
        categorical_columns: Indices of the columns that are not converted. By default, those of categorical dtype.
    """
    dtypes = frame.dtypes.tolist()
    if categorical_columns is None:
        categorical_columns = {index for index, dtype in enumerate(dtypes) if isinstance(dtype, pd.CategoricalDtype)}
    is_numeric = np.array(
        [dtype.kind in "fiu" and index not in categorical_columns for index, dtype in enumerate(dtypes)]
    )
    number_dtype = np.float32 if set(dtypes) == {np.dtype(np.float32)} else np.float64
    if is_numeric.all():
        numbers = frame.to_numpy(number_dtype, na_value=np.nan, copy=True)
    else:
        numbers = np.full(frame.shape, np.nan, number_dtype, order="F")
        numbers[:, is_numeric] = frame.loc[:, is_numeric].to_numpy(number_dtype, na_value=np.nan)

    text_columns = {index: frame.iloc[:, index] for index in np.flatnonzero(~is_numeric).tolist()}
    if not origin.decimal_mark:
        candidates = [column for index, column in text_columns.items() if index not in categorical_columns]
        origin = origin._replace(decimal_mark=cells.detect_decimal_mark(candidates))
    has_names = not isinstance(frame.columns, pd.RangeIndex) and list(frame) != get_default_names(frame.shape[1])
    table = Table(numbers, {}, tuple(frame.columns) if has_names else None, origin, {})
    for index, column in text_columns.items():
        if index not in categorical_columns:
            try:
                decimal_mark = cells.resolve_decimal_mark(column, origin.decimal_mark, origin.separator)
            except cells.AmbiguousNumberError as error:
                table.errors[index] = f"{table.format_location(error.row, index)} {error}"
                continue
            numbers[:, index], is_text = cells.parse_numbers(column, decimal_mark)
            if not is_text.any():
                continue
        table.texts[index] = cells.parse_categories(column)
    return table


def get_default_names(column_count: int) -> list[str]:
    """Return the names of the columns of a table that has none: their indices."""
    return [str(index) for index in range(column_count)]
