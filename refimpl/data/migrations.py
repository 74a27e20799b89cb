"""The preprocessing of model formats 1 and 2, so that such models predict as they did when they were saved."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from . import Dataset
from .images import ImagePreprocessor, decoding
from .tabular import TabularPreprocessor
from .tabular.preprocessor import fit_transform

_MAX_MAGNITUDE = 1e36
_CODES = [99, 999, 9999, 99999, 999999, 9999999, 99999999, 999.9, 9999.9, 999.99, 9999.99, 8888, 9998, 32767, 65535]
_NO_DATA_CODES = np.array([*_CODES, *np.negative(_CODES), -9, -99.9, -99.99, -999.25, -888, -32768], np.float32)
_ID_NAME = re.compile(r"(?i:(.*[\W_])?id|id[\W_].*|index|row_?names?|unnamed: \d+)|.*[a-z]I[Dd]")
_MAX_COMPARED_CELLS = 1_000_000
_comparison_cache: dict[tuple[str, tuple[int, ...], bool], bool] = {}


class Format2TabularPreprocessor(TabularPreprocessor):
    """Replaces extreme cells with the median, and matches categories exactly. Format 1 is a special case.

    `soft_clip` only stores the sources' ordinary range, median and offset.
    """

    def _transform_numbers(self, values: np.ndarray, domains: Sequence[str] | None) -> np.ndarray:
        low, high, median = self.soft_clip.low, self.soft_clip.high, self.soft_clip.fill_value
        width = high - low
        code_width = np.where(width > 0, width, 1000)
        with np.errstate(over="ignore"):
            is_outside = (values < low.astype(values.dtype)) | (values > high.astype(values.dtype))
            is_far = (np.maximum(low - values, values - high) > 100 * width) | (np.abs(values) > _MAX_MAGNITUDE)
            is_code = np.isin(values.astype(np.float32), _NO_DATA_CODES) & (
                (values < low - code_width) | (values > high + 3 * code_width) | ((values <= -99) & (low >= 0))
            )
        result = np.where(np.isnan(values) | (is_outside & (is_far | is_code)), median, values) - self.soft_clip.offset
        if np.isnan(result).any():  # Format 1 has no median.
            row, index = np.argwhere(np.isnan(result))[0]
            name = self._get_column_name(self.numeric_columns[index])
            raise ValueError(f"row {row}, {name!r}: expected a finite number, got {values[row, index]}")
        return np.ascontiguousarray(result, np.float32)

    def _match_categories(self, names: list[str], categories: list[str]) -> list[int | None]:
        return [categories.index(name) if name in categories else None for name in names]


class Format2ImagePreprocessor(ImagePreprocessor):
    """Scales each image by its own values, reads the first page only, and takes any fourth band as alpha."""

    def decode_image(self, source: decoding.ImageSource) -> np.ndarray:
        return decoding.render_square(decoding.load_image(source, self.side, check_content=False), self.side)


class Format1ImagePreprocessor(ImagePreprocessor):
    """Like format 2, but white is 65535 in a 16-bit image, and the maximum in a 32-bit image."""

    def decode_image(self, source: decoding.ImageSource) -> np.ndarray:
        image = decoding.load_image(source, self.side, check_content=False).image
        if image.mode.startswith(("I", "F")):
            samples = np.nan_to_num(np.asarray(image, np.float32)).clip(0)
            white = 65535 if image.mode.startswith("I;16") else np.maximum(samples.max(), 1)
            image = Image.fromarray((samples * (255 / white)).round().astype(np.uint8))
        return decoding.render_square(decoding.LoadedImage(image, None), self.side)


PREPROCESSOR_TYPES: dict[str, type[TabularPreprocessor | ImagePreprocessor]] = {
    "table, format 2": Format2TabularPreprocessor,
    "images, format 2": Format2ImagePreprocessor,
    "images, format 1": Format1ImagePreprocessor,
}


def migrate_format2_preprocessor(state: dict[str, Any], side: int, domains: Sequence[str]) -> dict[str, Any]:
    """Convert the "preparation" of a format 2 model to a state for `load_preprocessor`.

    Args:
        state: The stored dict.
        side: The size that the model's images are decoded at, or 0 if it reads tables.
        domains: The model's domain names.
    """
    if side:
        return ImagePreprocessor(side, list(domains)).to_dict() | {"kind": "images, format 2"}
    low, high, median, offset = state["rules"]
    ones = torch.ones_like(low)
    return {
        "kind": "table, format 2",
        "names": state["names"],
        "column_count": state["raw_width"],
        "numeric_columns": state["numeric"],
        "soft_clip": {"low": low, "high": high, "scale": ones, "fill_value": median, "offset": offset, "unit": ones},
        "indicators": [],
        "categories": state["categories"],
        "dropped_columns": state["left_out"],
        "sparse_columns": [column for column, fractions in state["categories"].items() if len(fractions) == 1],
        "separator": state["dialect"][0],
        "decimal_mark": state["dialect"][1],
        "domain_columns": list(state["columns"]["domains"]),
        "fitted_domains": None,
    }


def migrate_format1_preprocessor(
    columns: Sequence[str] | None, width: int, side: int, domains: Sequence[str]
) -> dict[str, Any]:
    """Return a state for `load_preprocessor` for a format 1 model, which passes finite numbers through unchanged.

    Args:
        columns: The names of the model's feature columns, if they have any.
        width: Their number.
        side: The size that the model's images are decoded at, or 0 if it reads tables.
        domains: The model's domain names.
    """
    if side:
        return ImagePreprocessor(side, list(domains)).to_dict() | {"kind": "images, format 1"}
    rules = torch.tensor([-_MAX_MAGNITUDE, _MAX_MAGNITUDE, torch.nan, 0], dtype=torch.float64)
    state = {
        "names": list(columns) if columns else None,
        "raw_width": width,
        "numeric": list(range(width)),
        "rules": rules[:, None].repeat(1, width),
        "categories": {},
        "left_out": {},
        "dialect": (None, None),
        "columns": {"domains": ["domain"]},
    }
    return migrate_format2_preprocessor(state, side, domains)


def has_format2_features(data: Dataset, sources: Sequence[int], adapts: bool) -> bool:
    """Return whether `preprocess_dataset` certainly gives the features that format 2 gave, so old runs are current.

    That holds for a table that neither changes: one without blanks, outliers, ids or dates.
    """
    key = (data.fingerprint, tuple(sources), adapts)
    if key not in _comparison_cache:
        is_comparable = not data.is_raw and data.x.numel() <= _MAX_COMPARED_CELLS
        _comparison_cache[key] = is_comparable and _is_unchanged_by_both_formats(data, sources, adapts)
    return _comparison_cache[key]


def _is_unchanged_by_both_formats(data: Dataset, sources: Sequence[int], adapts: bool) -> bool:
    try:
        x, preprocessor = fit_transform(data, sources, adapts)
    except ValueError:  # Training reports it.
        return False
    columns = preprocessor.numeric_columns
    if preprocessor.indicators or preprocessor.dropped_columns.keys() - {"constant in the sources"}:
        return False
    if not torch.equal(x[:, : len(columns)], data.x[:, columns]):
        return False
    for column, fractions in preprocessor.categories.items():
        assert data.table
        may_be_dates = any(re.match(r"\d+[-/.]", name) for name in fractions)
        if len(fractions) > 10 or may_be_dates or not data.table.texts[column].isin(list(fractions)).all():
            return False
    if any(map(_ID_NAME.fullmatch, preprocessor.names or [])):
        return False
    is_source = np.isin(data.domain.numpy(), sources)
    values = data.table.numbers if data.table else data.x.numpy()
    if np.isin(data.x.numpy(), _NO_DATA_CODES).any():
        return False
    return not any(_may_have_format2_outliers(values[:, column], is_source) for column in columns)


def _may_have_format2_outliers(values: np.ndarray, is_source: np.ndarray) -> bool:
    """Return whether a column meets the necessary conditions of format 2's rules for replacing a cell."""
    distinct = np.unique(values[is_source]).astype(np.float64)
    for ascending in (distinct, -distinct[::-1]):
        upper_half = ascending[len(ascending) // 2 :]
        spans = upper_half[:-1] - ascending[len(ascending) // 4]
        if ((np.diff(upper_half) > 5 * spans) & (spans > 0)).any():
            return True
    reach = 4 * (distinct[-1] - distinct[0])
    return values.min() < distinct[0] - reach or values.max() > distinct[-1] + reach
