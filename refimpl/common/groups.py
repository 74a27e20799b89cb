"""Reductions over the rows that share a group index, such as a domain or a class."""

import torch
from torch import Tensor


def sum_by_group(x: Tensor, group: Tensor, group_count: int) -> Tensor:
    """Sum the rows of `x` [rows, ...] by `group` [rows]. Returns [group_count, ...]."""
    return x.new_zeros(group_count, *x.shape[1:]).index_add_(0, group, x)


def average_by_group(x: Tensor, group: Tensor, group_count: int, empty_value: float = 0.0) -> Tensor:
    """Average the rows of `x` [rows, ...] by `group` [rows]. Returns [group_count, ...], `empty_value` without rows."""
    row_counts = torch.bincount(group, minlength=group_count).view(-1, *[1] * (x.dim() - 1))
    return torch.where(row_counts > 0, sum_by_group(x, group, group_count) / row_counts.clamp(min=1), empty_value)


def split_indices_by_group(group: Tensor, group_count: int) -> tuple[Tensor, ...]:
    """Return the row indices of each of the `group_count` groups in `group` [rows], in ascending order."""
    return group.argsort(stable=True).split(torch.bincount(group, minlength=group_count).tolist())


def subsample_by_group(group: Tensor, max_row_count: int) -> Tensor:
    """Return the indices of at most `max_row_count` evenly spaced rows of each group in `group` [rows]."""
    order = group.argsort(stable=True)
    row_counts = group.bincount()
    rank = torch.arange(len(group)) - (row_counts.cumsum(0) - row_counts)[group[order]]
    return order[rank * max_row_count % row_counts[group[order]] < max_row_count].sort().values
