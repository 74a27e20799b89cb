"""From a table's columns to finite float32 features, by rules that are fitted once and saved with the model."""

import dataclasses
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from ...common.names import format_names, normalize_name
from ...common.progress import LINE_WIDTH
from .. import Dataset
from . import cells
from .arrays import ARRAY_SUFFIXES
from .domains import get_domain_names, resolve_domains
from .files import read_frame
from .frames import Origin, find_columns, to_dataframe
from .numeric import SoftClip
from .readers import read_array_inputs
from .schema import BLANK, infer_schema
from .tables import Table, get_default_names, parse_features

_SOFT_CLIP_KEYS = ("low", "high", "scale", "fill_value", "offset", "unit")
_PLAIN_KEYS = (
    "names",
    "column_count",
    "numeric_columns",
    "indicators",
    "categories",
    "dropped_columns",
    "sparse_columns",
    "separator",
    "decimal_mark",
    "domain_columns",
    "fitted_domains",
)


@dataclass(frozen=True, eq=False)
class TabularPreprocessor:
    """Maps rows to features: the numeric columns in order, then their indicators, then the one-hot categories.

    Attributes:
        names: The names of the input columns, or None if they have none.
        column_count: The number of input columns.
        numeric_columns: Indices of the columns that `soft_clip` transforms.
        soft_clip: The transform of the numeric columns.
        indicators: Pairs of a column index and a value (NaN for a blank), each of which gives a 0/1 feature.
        categories: By column index, each category's fraction of the source rows.
        dropped_columns: Indices of the unused columns, by reason.
        sparse_columns: Indices of the columns that are often blank in the source rows.
        separator: The field separator of the training file.
        decimal_mark: The decimal mark of the training file, if its cells determined it.
        domain_columns: The names of the columns that hold the domain.
        fitted_domains: For an adaptation model, the domains whose ordinary values `soft_clip` covers; otherwise None.
        notes: Lines for the summary. They count target cells too, and are not saved.
    """

    names: list[str] | None
    column_count: int
    numeric_columns: list[int]
    soft_clip: SoftClip
    indicators: list[tuple[int, float]]
    categories: dict[int, dict[str, float]]
    dropped_columns: dict[str, list[int]]
    sparse_columns: list[int]
    separator: str | None
    decimal_mark: str | None
    domain_columns: list[str]
    fitted_domains: list[str] | None
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return the state as tensors and plain data."""
        soft_clip = {key: torch.from_numpy(getattr(self.soft_clip, key)) for key in _SOFT_CLIP_KEYS}
        return {"kind": "table", "soft_clip": soft_clip} | {key: getattr(self, key) for key in _PLAIN_KEYS}

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        soft_clip = SoftClip(*(state["soft_clip"][key].numpy() for key in _SOFT_CLIP_KEYS))
        return cls(soft_clip=soft_clip, **{key: state[key] for key in _PLAIN_KEYS})

    def format_summary(self) -> str:
        """Return a few lines that say what became of each column."""
        offset_columns = [self.numeric_columns[index] for index in np.flatnonzero(self.soft_clip.offset)]
        indicated_values: dict[int, list[str]] = {}
        for column, value in self.indicators:
            indicated_values.setdefault(column, []).append("blank" if np.isnan(value) else f"{value:g}")
        groups: dict[str, dict[int, object]] = {
            "numbers": dict.fromkeys(self.numeric_columns),
            "indicators": {column: ", ".join(values) for column, values in indicated_values.items()},
            "categories": {column: len(fractions) for column, fractions in self.categories.items()},
            "large offset subtracted": dict.fromkeys(offset_columns),
        }
        groups |= {f"left out, {reason}": dict.fromkeys(columns) for reason, columns in self.dropped_columns.items()}
        lines = [f"{title}: {self._format_columns(columns)}" for title, columns in groups.items() if columns]
        return "\n".join(textwrap.fill(line, LINE_WIDTH, subsequent_indent="  ") for line in lines + self.notes)

    def rows(self, source: Any, domain: Any = None) -> tuple[list[str], torch.Tensor, list[str] | None]:
        """Read and transform rows for prediction, and warn about columns that are unlike those of training.

        Args:
            source: A table file, an `.npz` file, a `Dataset`, or anything that `to_dataframe` takes.
            domain: One domain name for all rows, or one for each row. By default, the domain columns of `source`.

        Returns:
            Each row's line number or index, the features [rows, features], and each row's domain ("" where it is
            blank), or None if there are no domains.
        """
        number_columns = self._get_number_columns()
        used_columns = [*number_columns, *self.categories]
        frame, origin, domains = self._read_source(source, used_columns)
        domains = resolve_domains(domain, domains, len(frame))
        selected = frame.iloc[:, self._match_columns(frame, used_columns)]
        table = parse_features(selected, origin, range(len(number_columns), len(used_columns)))
        x, counts = self._transform(table, {column: index for index, column in enumerate(used_columns)}, domains)
        self._warn_about_shift(counts, len(frame))
        row_names = frame.index if origin.line_numbers is None else origin.line_numbers
        return [str(name) for name in row_names.tolist()], torch.from_numpy(x), domains

    def _get_number_columns(self) -> list[int]:
        """Return the indices of the columns that are parsed as numbers, `numeric_columns` first."""
        return list(dict.fromkeys([*self.numeric_columns, *(column for column, _ in self.indicators)]))

    def _read_source(self, source: Any, used_columns: list[int]) -> tuple[pd.DataFrame, Origin, list[str] | None]:
        """Return the frame, its origin, and each row's domain if `source` has them."""
        if isinstance(source, Dataset):
            frame = source.table.to_frame() if source.table else to_dataframe(source.x)
            return frame, Origin(), source.get_row_domains()
        if not isinstance(source, str | Path):
            frame, origin = to_dataframe(source), Origin()
        elif Path(source).suffix.lower() in ARRAY_SUFFIXES:
            x, domains = read_array_inputs(Path(source))
            return to_dataframe(x), Origin(), domains
        else:
            names = self.names or get_default_names(self.column_count)
            text_columns = [*(names[column] for column in self.categories), *self.domain_columns]
            try:
                frame, origin = read_frame(Path(source), [names[column] for column in used_columns], text_columns)
            except ValueError as error:
                if self.names:
                    raise
                raise ValueError(f"{error}. This model's columns have no names: give it an .npz file") from None
            if not origin.decimal_mark and origin.separator == self.separator:  # A few rows may not determine it.
                origin = origin._replace(decimal_mark=self.decimal_mark)
        domain_keys = {normalize_name(name).casefold() for name in self.domain_columns}
        if not domain_keys <= {str(name).casefold() for name in frame}:
            return frame, origin, None
        return frame, origin, get_domain_names(frame.iloc[:, find_columns(list(frame), self.domain_columns)])

    def _match_columns(self, frame: pd.DataFrame, used_columns: list[int]) -> list[int]:
        """Return the index in `frame` of each used column: by name, or by position if either side has no names."""
        names = self.names or get_default_names(self.column_count)
        if not isinstance(frame.columns, pd.RangeIndex):
            both_have_names = self.names and list(frame) != get_default_names(frame.shape[1])
            if both_have_names or set(names) & set(frame):
                return find_columns(list(frame), [names[column] for column in used_columns])
        if frame.shape[1] != self.column_count:
            raise ValueError(
                f"X has {frame.shape[1]} features, but the model is expecting {self.column_count} features"
            )
        return used_columns

    def _transform(
        self, table: Table, positions: dict[int, int], domains: Sequence[str] | None = None
    ) -> tuple[np.ndarray, dict[str, dict[int, int]]]:
        """Return the features, and by kind and column the numbers of blank, unseen and far-out cells.

        Args:
            table: The parsed columns.
            positions: The index in `table` of each used column.
            domains: Each row's domain, at prediction time.
        """
        number_columns = self._get_number_columns()
        values = _get_numbers(table, [positions[column] for column in number_columns])
        numeric_values = values[:, : len(self.numeric_columns)]
        blocks = [self._transform_numbers(numeric_values, domains)]
        counts = {
            "blank": dict(zip(number_columns, np.isnan(values).sum(0).tolist(), strict=True)),
            "unseen": {},
            "far out of range": self._count_far_cells(numeric_values),
        }
        value_indices = {column: index for index, column in enumerate(number_columns)}
        for column, value in self.indicators:
            cells_of_column = values[:, value_indices[column], None]
            blocks.append(np.isnan(cells_of_column) if np.isnan(value) else _is_equal(cells_of_column, value))
        for column, fractions in self.categories.items():
            text = table.texts[positions[column]]
            matches = self._match_categories([*text.categories.tolist(), BLANK], list(fractions))
            codes = np.array([-1 if match is None else match for match in matches])[text.codes]
            encodings = np.vstack([np.eye(len(fractions)), list(fractions.values())]).astype(np.float32)
            blocks.append(encodings[codes, 1:] if len(fractions) == 2 else encodings[codes])
            counts["blank"][column] = int((text.codes < 0).sum())
            counts["unseen"][column] = int(((codes < 0) & (text.codes >= 0)).sum())
        return np.concatenate(blocks, axis=1, dtype=np.float32) if len(blocks) > 1 else blocks[0], counts

    def _transform_numbers(self, values: np.ndarray, domains: Sequence[str] | None) -> np.ndarray:
        """Apply `soft_clip`. An adaptation model treats a new domain as training would have treated it as a target."""
        x = self.soft_clip.transform(values)
        if domains is None or self.fitted_domains is None:
            return x
        for name in set(domains) - {"", *self.fitted_domains}:
            rows = np.flatnonzero(np.asarray(domains, object) == name)
            soft_clip = self.soft_clip.extend_to_domains(values[rows], np.zeros(len(rows), np.int64))
            x[rows] = soft_clip.transform(values[rows])
        return x

    def _match_categories(self, names: list[str], categories: list[str]) -> list[int | None]:
        return cells.match_spellings(names, categories)

    def _count_far_cells(self, values: np.ndarray) -> dict[int, int]:
        """Count by column the cells that lie more than the width of the linear range outside it."""
        low, high = self.soft_clip.low, self.soft_clip.high
        counts = ((values < 2 * low - high) | (values > 2 * high - low)).sum(0)
        return dict(zip(self.numeric_columns, counts.tolist(), strict=True))

    def _warn_about_shift(self, counts: dict[str, dict[int, int]], row_count: int) -> None:
        problems = []
        for column in [*self._get_number_columns(), *self.categories]:
            column_counts = {kind: by_column.get(column, 0) for kind, by_column in counts.items()}
            if column in self.sparse_columns:
                del column_counts["blank"]
            if sum(self.categories.get(column, {}).values()) < 0.75:  # Training had many rare categories too.
                del column_counts["unseen"]
            if 2 * sum(column_counts.values()) > row_count:
                listed = ", ".join(f"{count} {kind}" for kind, count in column_counts.items() if count)
                problems.append(f"{self._get_column_name(column)!r} ({listed})")
        if problems:
            listed = ", ".join(problems[:10]) + (f" and {len(problems) - 10} more" if len(problems) > 10 else "")
            warnings.warn(f"most of the {row_count} rows differ from the training rows in {listed}", stacklevel=3)

    def _get_column_name(self, column: int) -> str:
        return self.names[column] if self.names else f"column {column}"

    def _format_columns(self, details: dict[int, Any], max_count: int = 30) -> str:
        """List the columns that are the keys of `details`, each with its value unless that is None."""
        max_count = max_count if self.names else 4
        items = []
        for column, detail in list(details.items())[:max_count]:
            items.append(self._get_column_name(column) + ("" if detail is None else f" ({detail})"))
        return ", ".join(items) + (f" and {len(details) - max_count} more" if len(details) > max_count else "")


def _is_equal(values: np.ndarray, value: float) -> np.ndarray:
    """Compare exactly, or with either side rounded to float32: the dtypes of training and prediction may differ."""
    with np.errstate(over="ignore"):
        is_equal_after_rounding = (values.astype(np.float32) == np.float64(value)) | (values == np.float32(value))
    return (values == np.float64(value)) | is_equal_after_rounding


def _get_numbers(table: Table, columns: list[int]) -> np.ndarray:
    """Return the values [rows, len(columns)] of numeric columns.

    Raises:
        ValueError: If any of them holds text or ambiguous numbers. The message lists all such columns.
    """
    values = table.numbers if columns == list(range(table.numbers.shape[1])) else table.numbers[:, columns]
    errors = []
    for index, column in enumerate(columns):
        if column in table.errors:
            errors.append(table.errors[column])
        elif column in table.texts and (is_text := table.get_text_mask(column)).any():
            text = table.texts[column]
            if set(text.categories) <= {"0", "1"}:  # booleans, where training had 0 and 1
                values = values.copy()
                values[:, index] = np.append(text.categories.astype(float), np.nan)[text.codes]
                continue
            row = int(is_text.argmax())
            errors.append(
                f"{table.format_location(row, column)} holds {text[row]!r}, and a number is expected: "
                "write a number or a blank there, or leave the column out with --ignore-columns"
            )
    if len(errors) > 1:
        errors.insert(0, f"{len(errors)} columns cannot be read:")
    if errors:
        raise ValueError("\n".join(errors))
    return values


def fit_transform(data: Dataset, sources: Sequence[int], adapts: bool) -> tuple[torch.Tensor, TabularPreprocessor]:
    """Fit a preprocessor to the source rows of `data`, and return the features of all rows with it.

    Args:
        data: A data set of features.
        sources: The indices of the source domains.
        adapts: Whether the linear range of the numeric transform also covers the target domains.
    """
    table = data.table or Table(data.x.numpy(), {})
    domain = data.domain.numpy()
    is_source = np.isin(domain, sources)
    schema = infer_schema(table, np.flatnonzero(is_source))
    preprocessor = TabularPreprocessor(
        names=list(table.names) if table.names else None,
        column_count=table.numbers.shape[1],
        numeric_columns=list(schema.numeric),
        soft_clip=SoftClip.from_statistics(list(schema.numeric.values())),
        indicators=schema.indicators,
        categories=schema.categories,
        dropped_columns=schema.dropped,
        sparse_columns=schema.sparse,
        separator=table.origin.separator,
        decimal_mark=table.origin.decimal_mark,
        domain_columns=list(data.columns.domains),
        fitted_domains=list(data.domains) if adapts else None,
    )
    if not (schema.numeric or schema.indicators or schema.categories):
        summary = preprocessor.format_summary()
        raise ValueError(f"no feature column is of use in the sources (n_samples={is_source.sum()}):\n{summary}")

    values = table.numbers if len(schema.numeric) == table.numbers.shape[1] else table.numbers[:, list(schema.numeric)]
    soft_clip = preprocessor.soft_clip.extend_to_domains(values, domain if adapts else np.where(is_source, domain, -1))
    preprocessor = dataclasses.replace(preprocessor, soft_clip=soft_clip)
    x, counts = preprocessor._transform(table, {column: column for column in range(preprocessor.column_count)})

    if data.columns.ignore:
        preprocessor.notes.append(f"left out, as asked: {format_names(data.columns.ignore)}")
    for kind, by_column in counts.items():
        if nonzero := {column: count for column, count in by_column.items() if count}:
            preprocessor.notes.append(
                f"cells {kind}: {sum(nonzero.values())} in {preprocessor._format_columns(nonzero, 10)}"
            )
    is_unlabelled = ~data.is_labelled.numpy()
    if is_unlabelled.any():
        source_count = (is_unlabelled & is_source).sum()
        preprocessor.notes.append(f"rows without a label: {is_unlabelled.sum()}, {source_count} in the sources")
    return torch.from_numpy(x), preprocessor
