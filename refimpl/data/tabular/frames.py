"""Converting in-memory inputs to pandas, and finding columns by name."""

__lazy_modules__ = ["narwhals"]

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...common.names import format_names, normalize_name


class Origin(NamedTuple):
    """Where a table was read from, for error messages, and how its numbers are written.

    Attributes:
        path: The file, or None for data in memory.
        line_numbers: [rows] line or worksheet row on which each row starts, if the file has lines.
        separator: The field separator of a text file.
        decimal_mark: The decimal mark, if the cells determine it.
    """

    path: Path | None = None
    line_numbers: np.ndarray | None = None
    separator: str | None = None
    decimal_mark: str | None = None

    def format_location(self, row: int, column: object) -> str:
        """Return the location of a cell, given its row index and its column's name or index."""
        location = f"row {row}" if self.line_numbers is None else f"line {self.line_numbers[row]}"
        prefix = f"{self.path}: " if self.path else ""
        return f"{prefix}{location}, column {column!r}"


def find_columns(header: Sequence[str], names: Sequence[str], description: str = "the table") -> list[int]:
    """Return the index in `header` of each of `names`. Case matters only where it distinguishes two columns.

    Raises:
        ValueError: If `header` repeats a column or lacks one of `names`. The message starts with `description`.
    """
    indices_by_key: dict[str, dict[str, int]] = {}
    for index, name in enumerate(header):
        if name and indices_by_key.setdefault(name.casefold(), {}).setdefault(name, index) != index:
            raise ValueError(f"{description}, column {index + 1} repeats the column {name!r}")
    indices, missing_names = [], []
    for name in names:
        candidates = indices_by_key.get(normalize_name(name).casefold(), {})
        if name in candidates:
            indices.append(candidates[name])
        elif len(candidates) == 1:
            indices.extend(candidates.values())
        else:
            missing_names.append(name)
    if missing_names:
        available = format_names(filter(None, header), 40)
        raise ValueError(f"{description} lacks the column {format_names(missing_names)}; it has {available}")
    return indices


def _convert_series(series: nw.Series) -> pd.Series:
    """Convert through NumPy, which unlike `to_pandas` needs no pyarrow."""
    if series.dtype in (nw.Categorical, nw.Enum):
        return pd.Series(series.to_list(), name=series.name, dtype="category")
    if series.dtype.is_nested():
        return pd.Series(series.to_list(), name=series.name, dtype=object)
    return pd.Series(series.to_numpy(), name=series.name)


def _convert_container(values: Any) -> Any:
    """Return frames and series of other libraries as pandas objects, tensors as arrays, and the rest unchanged."""
    if isinstance(values, pd.DataFrame | pd.Series | np.ndarray | list | tuple):
        return values
    if isinstance(values, pd.Index):
        return values.to_frame(index=False)
    if isinstance(values, Tensor):
        dtype = torch.float32 if values.dtype == torch.bfloat16 else values.dtype
        return values.detach().to("cpu", dtype).numpy()
    if isinstance(values, Mapping):
        return pd.DataFrame(values)
    if hasattr(values, "toarray"):  # a SciPy sparse matrix
        return values.toarray()
    wrapped = nw.from_native(values, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        wrapped = wrapped.collect()
    if isinstance(wrapped, nw.DataFrame):
        return pd.DataFrame({series.name: _convert_series(series) for series in wrapped.iter_columns()})
    if isinstance(wrapped, nw.Series):
        return _convert_series(wrapped)
    if hasattr(values, "__array__") and not isinstance(values, pd.api.extensions.ExtensionArray):
        return np.asarray(values)
    return values


def to_dataframe(x: Any) -> pd.DataFrame:
    """Convert features to a pandas frame.

    Args:
        x: [rows, columns] as a pandas, polars or Arrow frame, a dict of columns, an array, a tensor or a list of rows.

    Returns:
        A frame whose columns are strings if `x` has column names of any type, and otherwise a RangeIndex.
        Durations become seconds.
    """
    x = _convert_container(x)
    if not isinstance(x, pd.DataFrame | np.ndarray):
        x = np.asarray(x, object)
    elif isinstance(x, np.ndarray) and x.dtype.names:
        x = pd.DataFrame(x)
    if x.ndim != 2:
        raise ValueError(f"X must have shape [rows, columns], got {list(x.shape)}. Reshape your data to 2D")
    for size, unit in zip(x.shape, ("sample(s)", "feature(s)"), strict=True):
        if not size:
            raise ValueError(f"X has 0 {unit} (shape={x.shape}) while a minimum of 1 is required.")
    frame = pd.DataFrame(x, copy=False).infer_objects()
    for index, dtype in enumerate(frame.dtypes):
        if dtype.kind == "c":
            raise ValueError(f"Complex data not supported: column {frame.columns[index]!r} of X has dtype {dtype}")
        if dtype.kind == "m":
            frame.isetitem(index, frame.iloc[:, index].dt.total_seconds())
        elif dtype.kind == "O" and pd.api.types.infer_dtype(frame.iloc[:, index]).startswith(("mixed", "unknown")):
            frame.isetitem(index, frame.iloc[:, index].astype(object).map(_to_scalar))
    if isinstance(x, pd.DataFrame):
        return frame.set_axis([normalize_name(name) for name in frame.columns], axis=1)
    return frame


def _to_scalar(cell: object) -> object:
    return cell if pd.api.types.is_scalar(cell) else str(cell)


def to_label_frame(values: Any, parameter: str = "y") -> pd.DataFrame:
    """Convert labels, domains or weights, [rows] or [rows, columns], to a frame that is indexed by position.

    Args:
        values: A sequence, array, tensor, series or frame.
        parameter: The argument's name, for the error message.
    """
    values = _convert_container(values)
    if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"{parameter} must have one entry for each row, got {values!r}")
    return pd.DataFrame(values).reset_index(drop=True)
