"""The transform of numeric columns: the identity over a column's ordinary range, and a bounded curve outside it."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# Distances from the median of a column's distinct values, in their median absolute deviation (MAD). Counting each
# value once makes a frequent no-data code, or the zero of a sparse column, a single point.
ORDINARY_MADS = 20  # Values within this distance are ordinary.
INDICATOR_MADS = 6  # A frequent value beyond this distance also gets an indicator column.
# As fractions of the span of the ordinary values:
MARGIN = 0.5  # The identity extends this far beyond them.
TAIL_SCALE = 0.125  # The curve's unit of length.
TAIL_BOUND = 2.0  # The curve adds less than this many of its units.

MIN_INDICATOR_FRACTION = 0.005  # of the source rows
MAX_CODED_VALUE_COUNT = 10  # Up to this many distinct values, no-data codes may be the majority of them.
MAX_INDICATOR_COUNT = 4  # for the values of one column
MIN_SHIFTED_FRACTION = 0.1  # A domain with this fraction of its cells outside the range may be shifted,
MIN_SHIFTED_VALUE_COUNT = 5  # if it has this many distinct values.
MAX_MAGNITUDE = 1e18  # Its square is finite in float32.


class ColumnStatistics(NamedTuple):
    """Robust statistics of one column.

    Attributes:
        low: The lowest ordinary value.
        high: The highest ordinary value.
        median: The median of the ordinary cells.
        distinct_count: The number of distinct finite values.
        frequent_outliers: Values that lie far from the others and occur often, such as a no-data code.
    """

    low: float
    high: float
    median: float
    distinct_count: int
    frequent_outliers: list[float]

    @property
    def is_constant(self) -> bool:
        """Whether the ordinary values differ by rounding error at most."""
        return self.high - self.low <= 1e-14 * abs(self.median)


def get_min_indicator_rows(row_count: int) -> float:
    """Return how many of `row_count` rows must share a value, or be blank, for an indicator column."""
    return max(2, MIN_INDICATOR_FRACTION * row_count)


def compute_statistics(sorted_values: np.ndarray) -> ColumnStatistics:
    """Compute the statistics of a column from its cells in ascending order, NaN last. It may have no finite cell."""
    values = sorted_values[: sorted_values.searchsorted(np.nan)].astype(np.float64, copy=False)
    finite = values[values.searchsorted(-np.inf, "right") : values.searchsorted(np.inf)]
    if not len(finite):
        return ColumnStatistics(0.0, 0.0, 0.0, 0, [])
    distinct = finite[np.concatenate([[True], finite[1:] > finite[:-1]])]
    with np.errstate(over="ignore"):
        center, mad = _estimate_center_and_spread(finite, distinct)
        ordinary = finite[_find_interval(finite, center, ORDINARY_MADS * mad)]
        central = _find_interval(values, center, INDICATOR_MADS * mad)
    frequent_outliers = []
    min_rows = get_min_indicator_rows(len(sorted_values))
    if len(distinct) < len(values) and central.start + len(values) - central.stop >= min_rows:
        outliers, counts = np.unique(np.delete(values, central), return_counts=True)
        most_frequent = np.argsort(-counts, kind="stable")[:MAX_INDICATOR_COUNT]
        frequent_outliers = sorted(outliers[most_frequent[counts[most_frequent] >= min_rows]].tolist())
    return ColumnStatistics(ordinary[0], ordinary[-1], ordinary[len(ordinary) // 2], len(distinct), frequent_outliers)


def _estimate_center_and_spread(sorted_values: np.ndarray, distinct: np.ndarray) -> tuple[float, float]:
    """Return the median and the MAD of the `distinct` values, or those of the rows where codes outnumber the rest.

    In a column of 0 and 1 with the codes 997, 998 and 999, only the row counts show which values are ordinary.
    """
    center = distinct[len(distinct) // 2]
    deviations = np.sort(np.abs(distinct[:: 1 + len(distinct) // 2000] - center))
    mad = deviations[len(deviations) // 2]
    if 2 < len(distinct) <= MAX_CODED_VALUE_COUNT:
        sample = sorted_values[:: 1 + len(sorted_values) // 2000]
        row_center = sample[len(sample) // 2]
        row_deviations = np.sort(np.abs(sample[sample != row_center] - row_center))
        row_mad = row_deviations[len(row_deviations) // 2] if len(row_deviations) else np.inf
        if max(mad, abs(center - row_center)) > ORDINARY_MADS * row_mad > 1e-12 * abs(row_center):
            return row_center, row_mad
    return center, mad


def _find_interval(sorted_values: np.ndarray, center: float, radius: float) -> slice:
    return slice(sorted_values.searchsorted(center - radius), sorted_values.searchsorted(center + radius, "right"))


def _get_linear_range(statistics: ColumnStatistics) -> tuple[float, float]:
    margin = MARGIN * (statistics.high - statistics.low)
    return statistics.low - margin, statistics.high + margin


@dataclass(frozen=True, eq=False)
class SoftClip:
    """A bounded, strictly increasing function for each column. Every attribute is float64 [columns].

    Between `low` and `high` it is the identity. A value at distance d outside maps to the nearer of the two, plus
    or minus `scale * c * t / (c + t)`, where t = log(1 + d / scale) and c = `TAIL_BOUND`. The slope is continuous.

    Attributes:
        low: The start of the linear range.
        high: Its end.
        scale: The unit of length of the tails.
        fill_value: The value of a missing cell.
        offset: Subtracted last, so that float32 resolves a column such as a time stamp. Usually 0.
        unit: Divides the result, so that float32 holds a column of extreme magnitude. Usually 1.
    """

    low: np.ndarray
    high: np.ndarray
    scale: np.ndarray
    fill_value: np.ndarray
    offset: np.ndarray
    unit: np.ndarray

    @classmethod
    def from_statistics(cls, statistics: list[ColumnStatistics]) -> "SoftClip":
        """Build the transform of columns that are not constant."""
        low, high = np.array([_get_linear_range(column) for column in statistics]).reshape(-1, 2).T.copy()
        span = np.array([column.high - column.low for column in statistics])
        median = np.array([column.median for column in statistics])
        offset = np.where(np.abs(median) > 1000 * span, median, 0.0)
        unit = np.where((span < 1e-12) | (span > 1e12), span, 1.0)
        return cls(low, high, TAIL_SCALE * span, median, offset, unit)

    def find_outliers(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row and column indices of the cells of `x` [rows, columns] outside the linear range."""
        return _find_cells((x < self.low) | (x > self.high))

    def extend_to_domains(self, x: np.ndarray, domain: np.ndarray) -> "SoftClip":
        """Return a transform whose linear range also covers the ordinary values of each shifted domain.

        Args:
            x: [rows, columns] values.
            domain: [rows] domain indices; -1 for the rows to ignore.
        """
        rows, columns = self.find_outliers(x)
        is_used = domain[rows] >= 0
        keys, counts = np.unique(domain[rows[is_used]] * x.shape[1] + columns[is_used], return_counts=True)
        domain_indices, columns = np.divmod(keys, max(x.shape[1], 1))
        is_shifted = counts >= MIN_SHIFTED_FRACTION * np.bincount(domain + 1)[domain_indices + 1]
        low, high = self.low.copy(), self.high.copy()
        for index in np.unique(domain_indices[is_shifted]):
            domain_rows = np.flatnonzero(domain == index)
            for column in columns[is_shifted & (domain_indices == index)]:
                statistics = compute_statistics(np.sort(x[domain_rows, column]))
                if statistics.distinct_count >= MIN_SHIFTED_VALUE_COUNT:
                    domain_low, domain_high = _get_linear_range(statistics)
                    low[column] = min(low[column], domain_low)
                    high[column] = max(high[column], domain_high)
        return dataclasses.replace(self, low=low, high=high)

    def transform(self, x: np.ndarray) -> np.ndarray:
        """Return the float32 features [rows, columns] for the values `x`, which may be NaN or infinite."""
        rows, columns = _find_cells(~((x >= self.low) & (x <= self.high)))
        values = np.where(np.isnan(x[rows, columns]), self.fill_value[columns], x[rows, columns])
        clipped = values.clip(self.low[columns], self.high[columns])
        with np.errstate(over="ignore"):
            log_distance = np.log1p(np.abs(values - clipped) / self.scale[columns])
            tail = self.scale[columns] * TAIL_BOUND * (1 - TAIL_BOUND / (TAIL_BOUND + log_distance))
            if self.offset.any() or (self.unit != 1).any():
                x = (x - self.offset) / self.unit
            result = np.array(x, np.float32, order="C")
            result[rows, columns] = (clipped - self.offset[columns] + np.copysign(tail, values - clipped)) / self.unit[
                columns
            ]
        return result.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE, out=result)


def _find_cells(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column indices of the true cells of a sparse mask, faster than `np.nonzero`."""
    if mask.flags.f_contiguous:
        columns, rows = np.divmod(np.flatnonzero(mask.T), len(mask))
        return rows, columns
    return np.divmod(np.flatnonzero(mask), mask.shape[1])
