"""Optimizers whose updates and learning-rate schedules can be captured in a CUDA graph."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def build_adam(
    parameters: Iterable[Tensor],
    lr: float,
    weight_decay: float = 0.0,
    *,
    beta1: float = 0.9,
    decoupled_weight_decay: bool = False,
) -> Optimizer:
    """Build a fused Adam optimizer for those of `parameters` that require gradients.

    Args:
        parameters: At least one must require a gradient. All must be on one device.
        lr: The initial learning rate.
        weight_decay: The L2 penalty.
        beta1: The decay rate of the first moment.
        decoupled_weight_decay: Apply `weight_decay` as AdamW does.
    """
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    device = trainable[0].device
    optimizer = torch.optim.Adam(
        trainable,
        lr=lr,
        betas=(beta1, 0.999),
        weight_decay=weight_decay,
        decoupled_weight_decay=decoupled_weight_decay,
        fused=True,
        capturable=device.type == "cuda",
    )
    if device.type not in ("cpu", "mps"):  # a graph would replay a Python number as a constant
        optimizer.param_groups[0]["lr"] = torch.full((), lr, dtype=torch.float32, device=device)
    return optimizer


def set_learning_rate(parameter_group: dict[str, Any], lr: Tensor | float) -> None:
    """Set the learning rate of an optimizer's group to the scalar `lr`. On CUDA this does not synchronise."""
    if isinstance(parameter_group["lr"], Tensor):
        parameter_group["lr"].fill_(lr)
    else:
        parameter_group["lr"] = float(lr)


def step_optimizers(*updates: tuple[Optimizer | list[Optimizer], Tensor]) -> None:
    """Differentiate each loss with respect to its own optimizers' parameters only, then step every optimizer.

    Args:
        updates: Pairs of one or more optimizers and the scalar loss that they minimise. The losses may share a graph.
    """
    all_optimizers: list[Optimizer] = []
    for index, (owners, loss) in enumerate(updates):
        optimizers = owners if isinstance(owners, list) else [owners]
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        parameters = [parameter for group in groups for parameter in group["params"]]
        for parameter in parameters:
            parameter.grad = None
        loss.backward(inputs=parameters, retain_graph=index < len(updates) - 1)
        for parameter in parameters:
            if parameter.grad is None:  # Adam's momentum still moves a parameter that the loss does not reach
                parameter.grad = torch.zeros_like(parameter)
        all_optimizers += optimizers
    for optimizer in all_optimizers:
        optimizer.step()
