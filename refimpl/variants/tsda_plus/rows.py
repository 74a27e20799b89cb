"""The rows that the parts of TSDA+ read."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...common.groups import average_by_group, subsample_by_group
from ...common.outliers import find_isolated_extremes

MAX_OUTLIER_FRACTION = 0.4
OUTLIER_Z_SCORE = 5.0


class Rows(NamedTuple):
    """Rows of several domains, on the CPU.

    Attributes:
        x: Standardised features, [rows, features].
        y: Class indices or standardised values, [rows], which are 0 where a row has no label.
        domain: Domain indices below `domain_count`, [rows].
        weight: Sample weights, [rows], which are 0 where a row has no label.
        domain_count: The number of domains, including those without rows.
    """

    x: Tensor
    y: Tensor
    domain: Tensor
    weight: Tensor
    domain_count: int

    @property
    def is_labelled(self) -> Tensor:
        return self.weight > 0

    def count_by_domain(self) -> Tensor:
        """Return the number of rows of each domain, [domain_count]."""
        return torch.bincount(self.domain, minlength=self.domain_count)

    def select(self, index: Tensor) -> Self:
        """Return the rows that a mask or an index tensor selects. Domain indices are unchanged."""
        return self._replace(x=self.x[index], y=self.y[index], domain=self.domain[index], weight=self.weight[index])

    def select_domains(self, domains: Tensor) -> Self:
        """Return the rows of `domains`, with each domain index replaced by its position in `domains`."""
        new_index = torch.full((self.domain_count,), -1).index_put_((domains,), torch.arange(len(domains)))
        domain = new_index[self.domain]
        return self._replace(domain=domain, domain_count=len(domains)).select(domain >= 0)

    def limit_per_domain(self, max_row_count: int) -> Self:
        """Return at most `max_row_count` labelled and as many unlabelled rows of each domain, deterministically."""
        return self.select(subsample_by_group(2 * self.domain + self.is_labelled, max_row_count))

    def sample(self, max_row_count: int) -> Self:
        """Return at most `max_row_count` random rows."""
        return self.select(sample_indices(len(self.x), max_row_count)) if len(self.x) > max_row_count else self

    def hide_labels(self) -> Self:
        """Return the same rows without labels."""
        return self._replace(y=torch.zeros_like(self.y), weight=torch.zeros_like(self.weight))


def replace_outliers(rows: Rows, feature_range: Tensor) -> Rows:
    """Replace outlying cells, such as no-data codes, by their domain's mean, so that they cannot affect other rows.

    An outlier lies outside `feature_range` [2, features] while most of its domain's cells lie inside, and is either
    far from those or a repeated extreme beyond a gap. A domain that is shifted as a whole is therefore unchanged.
    """

    def average(values: Tensor) -> Tensor:
        return average_by_group(values, rows.domain, rows.domain_count)

    is_inside = (rows.x >= feature_range[0]) & (rows.x <= feature_range[1])
    inside_fraction = average(is_inside.float()).clamp(min=1e-9)
    mean = (average(rows.x.where(is_inside, 0)) / inside_fraction)[rows.domain]
    squared_deviations = (rows.x - mean).square_()
    variance = average(squared_deviations.where(is_inside, 0)) / inside_fraction
    threshold = (OUTLIER_Z_SCORE**2 * (variance + 0.1)).where(inside_fraction >= 1 - MAX_OUTLIER_FRACTION, torch.inf)
    is_far = squared_deviations > threshold[rows.domain]
    is_code = find_isolated_extremes(rows.x, rows.domain, rows.domain_count) & threshold.isfinite()[rows.domain]
    return rows._replace(x=mean.where(~is_inside & (is_far | is_code), rows.x))


def sample_indices(count: int, max_count: int) -> Tensor:
    """Return at most `max_count` distinct random indices below `count`, in ascending order."""
    return torch.randperm(count)[:max_count].sort().values
