"""Keeping no-data codes out of a domain's statistics."""

import torch
from torch import Tensor

from .groups import sum_by_group

# The tabular preprocessor leaves a gap of about 0.7 times the span of the ordinary values before a far-out value.
MIN_RELATIVE_GAP = 0.55


def find_isolated_extremes(x: Tensor, group: Tensor, group_count: int) -> Tensor:
    """Return a [rows, columns] mask of the cells that look like a no-data code within their group.

    Such a value is the lowest or highest of at least five, occurs more than once, and lies far from all the others.

    Args:
        x: [rows, columns] features, on any linear scale.
        group: [rows] group indices.
        group_count: The number of groups.
    """
    index = group[:, None].expand_as(x)

    def reduce_by_group(values: Tensor, reduction: str) -> Tensor:
        result = values.new_zeros(group_count, x.shape[1])
        return result.scatter_reduce_(0, index, values, reduction, include_self=False)

    def count_by_group(mask: Tensor) -> Tensor:
        return sum_by_group(mask.to(x.dtype), group, group_count)

    lowest = reduce_by_group(x, "amin")
    highest = reduce_by_group(x, "amax")
    is_lowest = x == lowest[group]
    is_highest = x == highest[group]
    inner_low = reduce_by_group(x.masked_fill(is_lowest, torch.inf), "amin")
    inner_high = reduce_by_group(x.masked_fill(is_highest, -torch.inf), "amax")
    has_five_values = count_by_group((x > inner_low[group]) & (x < inner_high[group])) > 0
    min_gap = torch.where(has_five_values, MIN_RELATIVE_GAP * (inner_high - inner_low), torch.inf)
    is_low_isolated = (inner_low - lowest > min_gap) & (count_by_group(is_lowest) > 1)
    is_high_isolated = (highest - inner_high > min_gap) & (count_by_group(is_highest) > 1)
    return (is_lowest & is_low_isolated[group]) | (is_highest & is_high_isolated[group])
