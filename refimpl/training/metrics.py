"""From predictions to the scores in a record. A score is None where no labelled row counts.

Classification scores are in percent. Regression has R² as scikit-learn gives it, and errors in the label's unit.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common.groups import average_by_group


class EvaluationResult(NamedTuple):
    """The predictions for some labelled rows. Every tensor has shape [rows].

    Attributes:
        predicted: The predicted class index or value.
        squared_error: The squared distance from the probabilities to the one-hot label, or from the value to the label.
        y: The label.
        domain: The domain index.
        weight: The row's weight in recall and R².
    """

    predicted: Tensor
    squared_error: Tensor
    y: Tensor
    domain: Tensor
    weight: Tensor

    @property
    def is_correct(self) -> Tensor:
        """Boolean mask, [rows], of the correctly classified rows."""
        return self.predicted == self.y

    def select_rows(self, mask: Tensor) -> "EvaluationResult":
        """Return the result for the rows where the boolean `mask` [rows] is true."""
        return EvaluationResult(*(tensor[mask] for tensor in self))

    def compute_recall(self, class_count: int) -> Tensor:
        """Return each class's recall, [class_count]; NaN for a class without rows."""
        return self._compute_weighted_means(self.is_correct, self.y, class_count)

    def compute_domain_accuracy(self, domain_count: int) -> Tensor:
        """Return each domain's accuracy, [domain_count]; NaN for a domain without rows."""
        return compute_group_means(self.is_correct, self.domain, domain_count)

    def compute_domain_mean_recall(self, domain_count: int, class_count: int) -> Tensor:
        """Return each domain's mean recall over the classes that it holds, [domain_count]."""
        cells, cell_index = (self.domain * class_count + self.y).unique(return_inverse=True)
        recall = compute_group_means(self.is_correct, cell_index, len(cells))
        return compute_group_means(recall, cells // class_count, domain_count)

    def compute_r2(self, group: Tensor, group_count: int) -> Tensor:
        """Return R² within each group, [group_count], given each row's `group`; NaN where the labels are constant."""
        deviation = self.y - self._compute_weighted_means(self.y, group, group_count)[group]
        variance = self._compute_weighted_means(deviation.square(), group, group_count)
        r2 = 1 - self._compute_weighted_means(self.squared_error, group, group_count) / variance
        rounding_variance = 1e-24 * compute_group_means(self.y.square(), group, group_count)
        return r2.where(variance > rounding_variance, math.nan)

    def compute_pooled_r2(self) -> float | None:
        """Return R² over all the rows."""
        return round_score(self.compute_r2(torch.zeros_like(self.domain), 1))

    def count_confusions(self, classes: Sequence[str], description: str) -> dict[str, Any] | None:
        """Return how often each class got each prediction, by name. `description` tells a reader what the rows are."""
        counts: dict[str, dict[str, int]] = {}
        pairs = Counter(zip(self.y.tolist(), self.predicted.tolist(), strict=True))
        for (label, predicted), count in sorted(pairs.items()):
            counts.setdefault(classes[label], {})[classes[predicted]] = count
        return {"rows": description, "counts": counts} if counts else None

    def _compute_weighted_means(self, values: Tensor, group: Tensor, group_count: int) -> Tensor:
        mean_weights = compute_group_means(self.weight, group, group_count)
        return compute_group_means(values * self.weight, group, group_count) / mean_weights


def compute_group_means(values: Tensor, group: Tensor, group_count: int) -> Tensor:
    """Return the mean of `values` [rows] in each group, [group_count], given each row's `group`; NaN if it is empty."""
    values = values if values.is_floating_point() else values.float()
    return average_by_group(values, group, group_count, empty_value=math.nan)


def round_score(values: Tensor) -> float | None:
    """Return the mean of the entries of `values` that are not NaN, to six significant digits."""
    mean = float(values.double().nanmean())
    return float(f"{mean:.6g}") if math.isfinite(mean) else None


def to_percent(fractions: Tensor) -> float | None:
    """Return the mean of the entries of `fractions` that are not NaN, in percent."""
    mean = float(fractions.double().nanmean())
    return None if math.isnan(mean) else round(100 * mean, 4)


def map_to_percent(names: Sequence[str], fractions: Tensor) -> dict[str, float | None]:
    """Return each entry of `fractions` [len(names)] in percent, by name."""
    return {name: to_percent(fraction) for name, fraction in zip(names, fractions, strict=True)}


def compute_sampling_error(is_correct: Tensor, group: Tensor) -> float | None:
    """Return the standard error, in percent, of the mean over groups of their accuracy, from the row counts alone."""
    _, group_index, sizes = group.unique(return_inverse=True, return_counts=True)
    accuracy = compute_group_means(is_correct, group_index, len(sizes))
    return to_percent((accuracy * (1 - accuracy) / sizes).sum().sqrt() / len(sizes))


def compute_regression_metrics(result: EvaluationResult, domains: Sequence[str], source_count: int) -> dict[str, Any]:
    """Return a record's `metrics` for `result`, the targets' rows. `domains` has `source_count` sources first."""
    domain_r2 = result.compute_r2(result.domain, len(domains))
    domain_rmse = compute_group_means(result.squared_error, result.domain, len(domains)).sqrt()
    targets = range(source_count, len(domains))
    return {
        "r2": result.compute_pooled_r2(),
        "rmse": round_score(result.squared_error.mean().sqrt()),
        "mae": round_score(result.squared_error.sqrt()),
        "per_domain": {domains[target]: round_score(domain_r2[target]) for target in targets},
        "per_domain_rmse": {domains[target]: round_score(domain_rmse[target]) for target in targets},
    }
