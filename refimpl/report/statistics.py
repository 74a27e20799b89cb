"""Means with their standard errors, paired differences and prediction intervals."""

__lazy_modules__ = ["pandas", "scipy.special"]

import math
from typing import NamedTuple

import pandas as pd
from scipy.special import stdtrit


class Score(NamedTuple):
    """The mean of a metric over trials."""

    mean: float
    standard_error: float  # NaN for a single trial


class Difference(NamedTuple):
    """The mean of paired differences."""

    mean: float
    standard_error: float  # NaN for a single pair
    pair_count: int

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval by Student's t. It is unbounded for a single pair."""
        if self.pair_count < 2:
            return -math.inf, math.inf
        margin = stdtrit(self.pair_count - 1, 0.975) * self.standard_error
        return self.mean - margin, self.mean + margin

    def __str__(self) -> str:
        if self.pair_count < 2:
            return f"{self.mean:+.1f}"
        lower, upper = self.interval
        return f"{self.mean:+.1f} [{lower:+.1f}, {upper:+.1f}]"


def compute_score(values: pd.Series) -> Score | None:
    """Return the mean and standard error of `values`, one for each trial, or None if all are NaN."""
    return Score(values.mean(), values.sem()) if values.notna().any() else None


def compute_difference(values: pd.Series, baseline_values: pd.Series) -> Difference | None:
    """Return the mean of `values - baseline_values`, paired by index, or None if there is no pair."""
    differences = (values - baseline_values).dropna()
    return Difference(differences.mean(), differences.sem(), len(differences)) if len(differences) else None


def compute_prediction_interval(values: pd.Series, coverage: float, min_deviation: float = 0) -> tuple[float, float]:
    """Return the interval that holds one more draw with probability `coverage`, by Student's t.

    `values` are at least two draws. `min_deviation` is a lower bound on their standard deviation.
    """
    deviation = max(values.std(), min_deviation)
    margin = stdtrit(len(values) - 1, (1 + coverage) / 2) * deviation * math.sqrt(1 + 1 / len(values))
    return values.mean() - margin, values.mean() + margin
