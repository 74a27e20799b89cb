"""Tensor helpers of the losses' PyTorch references, and queries of torch's global state."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

MAX_BLOCK_ELEMENTS = 1 << 24  # pair values that a reference holds at once on a CPU; four times as many on a GPU


def assume_constant_result[Function: Callable[..., bool]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@assume_constant_result
def are_transforms_active() -> bool:
    """Return whether the caller runs inside a `torch.func` transform, such as `vmap`."""
    return torch._C._are_functorch_transforms_active()


@assume_constant_result
def is_tf32_allowed() -> bool:
    """Return whether CUDA matrix products may use TF32. `torch.compile` recompiles when this changes.

    `allow_tf32` and `set_float32_matmul_precision` set `fp32_precision` too, and only it can be read without an error
    after a mix of the old and the new flags.
    """
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def upcast_to_float32(values: Tensor) -> Tensor:
    """Return `values` in float32, unless they are float64."""
    return values if values.dtype == torch.float64 else values.float()


def normalize_rows(rows: Tensor) -> Tensor:
    """Return `rows` [N, D] with unit norm. Large values do not overflow, and a zero row has a bounded gradient."""
    rows = rows / rows.detach().abs().amax(1, keepdim=True).clamp(min=1)
    squared_norms = rows.square().sum(1, keepdim=True)
    return rows * torch.where(squared_norms < 1e-24, 1, squared_norms).rsqrt()


def select_rows_or_nan(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]`, [N, columns], with a row of NaN for each of the [N] indices that is out of range."""
    clamped = indices.clamp(0, len(table) - 1)
    return torch.where((clamped == indices)[:, None], table[clamped], math.nan)


def sum_in_blocks(
    sum_rows: Callable[[int, int], Tensor], start: int, end: int, elements_per_row: int, device: torch.device
) -> Tensor:
    """Return `sum_rows(start, end)`, in checkpointed blocks of rows if it would exceed `MAX_BLOCK_ELEMENTS`."""
    max_elements = 4 * MAX_BLOCK_ELEMENTS if device.type == "cuda" else MAX_BLOCK_ELEMENTS
    if (end - start) * elements_per_row <= max_elements or are_transforms_active():  # torch.func cannot checkpoint
        return sum_rows(start, end)
    block_size = max(1, max_elements // elements_per_row)
    sums = [
        checkpoint(sum_rows, row, min(row + block_size, end), use_reentrant=False, preserve_rng_state=False)
        for row in range(start, end, block_size)
    ]
    return torch.stack(sums).sum(0)
