"""Reading a table file: delimited text (plain or compressed), Parquet, or an Excel workbook."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import pandas as pd
from pandas.io.common import get_handle

from ...common.files import decode_text
from ...common.names import format_names
from .delimited import find_header, parse_delimited_text
from .frames import Origin, find_columns, to_dataframe

MAX_FILE_BYTES = 1 << 30
PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


def read_frame(
    path: Path, required_columns: Sequence[str], text_columns: Collection[str]
) -> tuple[pd.DataFrame, Origin]:
    """Read the table in `path`. Its suffix selects the format, and an unknown suffix means delimited text.

    Args:
        path: The file.
        required_columns: Names of the columns that the table must have.
        text_columns: Names of the columns whose text is not converted to numbers.
    """
    if not path.is_file():
        raise ValueError(f"{path} is a directory; expected a table" if path.is_dir() else f"there is no file {path}")
    _check_size(path, path.stat().st_size)
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return _read_parquet(path, required_columns), Origin(path)
    text = _read_worksheet(path, required_columns) if path.suffix.lower() in WORKBOOK_SUFFIXES else _read_text(path)
    return parse_delimited_text(text, path, required_columns, text_columns)


def _check_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")


@contextlib.contextmanager
def _translate_reader_errors(path: Path) -> Iterator[None]:
    """Raise ValueError for a damaged file or a missing optional package, which pandas's ImportError names."""
    try:
        yield
    except Exception as error:  # Each format's library has exception classes of its own.
        raise ValueError(f"cannot read {path}: {' '.join(str(error).split())}") from error


def _read_text(path: Path) -> str:
    with _translate_reader_errors(path), get_handle(path, "rb", compression="infer", is_text=False) as handles:
        content = handles.handle.read(MAX_FILE_BYTES + 1)
    _check_size(path, len(content))
    return decode_text(content, path)


def _read_parquet(path: Path, required_columns: Sequence[str]) -> pd.DataFrame:
    with _translate_reader_errors(path):
        frame = pd.read_parquet(path)
        index_columns = [name for name in frame.index.names if name is not None and name not in frame]
        frame = to_dataframe(frame.reset_index(index_columns).reset_index(drop=True))
    find_columns(list(frame), required_columns, str(path))
    return frame


def _read_worksheet(path: Path, required_columns: Sequence[str]) -> str:
    """Return as CSV the worksheet that has `required_columns`, so that all rules for text files apply to it."""
    with _translate_reader_errors(path):
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, keep_default_na=False)
    texts = {name: sheet.to_csv(header=False, index=False, lineterminator="\n") for name, sheet in sheets.items()}
    matching_sheets = []
    for name, text in texts.items():
        with contextlib.suppress(ValueError):
            find_columns(find_header(text.split("\n"), required_columns).names, required_columns)
            matching_sheets.append(name)
    if len(matching_sheets) > 1:
        raise ValueError(f"{path} has a table in each of the worksheets {format_names(matching_sheets)}; expected one")
    return texts[matching_sheets[0]] if matching_sheets else max(texts.values(), key=len)
