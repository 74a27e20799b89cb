"""Differentiable collectives across `torch.distributed` ranks, scaled for DDP's mean of gradients."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _AllReduceSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        # Every rank's loss depends on this rank's values. DDP's mean over ranks then counts the loss once.
        return all_reduce_sum(grad_output)


def is_distributed() -> bool:
    """Return whether the default process group has more than one rank."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def all_reduce_sum(values: Tensor) -> Tensor:
    """Return the sum of `values` over all ranks."""
    return _AllReduceSum.apply(values)


def all_gather_rows(*tensors: Tensor) -> tuple[list[Tensor], int, int]:
    """Concatenate each of `tensors`, [N, ...], over all ranks. N may differ between ranks.

    Returns:
        The gathered tensors in rank order, and the start and end of this rank's rows in them.
    """
    rank = dist.get_rank()
    row_counts = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=tensors[0].device)
    row_counts[rank] = len(tensors[0])
    all_row_counts = all_reduce_sum(row_counts).tolist()
    rows_before = sum(all_row_counts[:rank])
    rows_after = sum(all_row_counts[rank + 1 :])
    gathered = []
    for tensor in tensors:
        row_shape = tensor.shape[1:]
        padded = torch.cat(
            [tensor.new_zeros(rows_before, *row_shape), tensor, tensor.new_zeros(rows_after, *row_shape)]
        )
        gathered.append(all_reduce_sum(padded))
    return gathered, rows_before, rows_before + len(tensors[0])
