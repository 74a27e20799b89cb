"""Inputs and comparisons that the tests of FOND's loss share."""

import torch
from helpers import assert_close

CLASS_COUNT = 4


def make_rows(row_count=24, width=16, device="cpu", class_count=CLASS_COUNT):
    """Return projections, labels and domains."""
    rows = (torch.randn(row_count, width), torch.randint(class_count, (row_count,)), torch.randint(3, (row_count,)))
    return tuple(tensor.to(device) for tensor in rows)


def make_loss_inputs(row_count=24, device="cpu"):
    """Return the positional arguments of `FONDLoss.forward`."""
    return torch.randn(row_count, CLASS_COUNT, device=device), *make_rows(row_count, device=device)


def compute_loss_and_grads(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    loss = function(*leaves)
    return loss.detach(), *torch.autograd.grad(loss, leaves)


def assert_all_close(actual, expected, tolerance=1e-4, floor=1e-7):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_close(actual_tensor, expected_tensor, tolerance, floor)
