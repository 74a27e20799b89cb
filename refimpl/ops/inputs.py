"""The flat inputs of the ops `xdom`, `fond` and `taxonomist`: their schemas, and their validation."""

from typing import NamedTuple

import torch
from torch import Tensor

from .functional import is_tf32_allowed
from .validation import (
    check_number,
    check_same_device,
    check_temperature,
    validate_and_flatten_views,
    validate_and_repeat_ids,
)

IGNORE_INDEX = -100  # a row with this label is treated as deleted

type Reference = tuple[Tensor, Tensor, Tensor]  # projections, labels and domains


class XdomInputs(NamedTuple):
    """The inputs of the op `xdom`, the three differentiable ones first. `fond.plain_xdom` documents them."""

    projections: Tensor
    temperature_tensor: Tensor | None  # if given, it replaces `temperature`
    reference_projections: Tensor | None
    labels: Tensor
    domains: Tensor
    reference_labels: Tensor | None
    reference_domains: Tensor | None
    temperature: float
    alpha: float
    beta: float
    anchor_start: int
    anchor_end: int
    allow_tf32: bool

    def get_reference(self) -> Reference | None:
        if self.reference_projections is None or self.reference_labels is None or self.reference_domains is None:
            return None
        return self.reference_projections, self.reference_labels, self.reference_domains


XDOM_SCHEMA = (
    "Tensor projections, Tensor? temperature_tensor, Tensor? reference_projections, Tensor labels, Tensor domains, "
    "Tensor? reference_labels, Tensor? reference_domains, float temperature, float alpha, float beta, "
    "SymInt anchor_start, SymInt anchor_end, bool allow_tf32"
)
FOND_SCHEMA = (
    f"Tensor logits, {XDOM_SCHEMA}, Tensor linked_classes, Tensor? log_prior, Tensor? weight, float label_smoothing, "
    "float lambda_xdom, float lambda_fair"
)
TAXONOMIST_SCHEMA = "Tensor points, Tensor domains, Tensor distances, Tensor? groups, bool relative"


def build_xdom_inputs(
    projections: Tensor,
    labels: Tensor,
    domains: Tensor,
    temperature: float | Tensor,
    alpha: float,
    beta: float,
    reference: Reference | None,
) -> XdomInputs:
    """Validate the arguments of `fond.xdom_loss`, and flatten their views. Every row becomes an anchor."""
    check_temperature(temperature)
    check_number("alpha", alpha)
    check_number("beta", beta)
    rows = validate_and_flatten_views("projections", projections)
    labels = validate_and_repeat_ids("labels", labels, "projections", projections)
    domains = validate_and_repeat_ids("domains", domains, "projections", projections)
    temperature_tensor = None
    if isinstance(temperature, Tensor):
        temperature_tensor = temperature if temperature.dim() == 0 else temperature.reshape(())
        dtype = torch.promote_types(rows.dtype, torch.float32)
        temperature_tensor = temperature_tensor.to(rows.device, dtype, non_blocking=rows.is_cuda)
        temperature = 1.0
    reference_rows, reference_labels, reference_domains = (
        (None, None, None) if reference is None else _validate_reference(reference, rows)
    )
    allow_tf32 = rows.is_cuda and is_tf32_allowed()
    return XdomInputs(
        rows,
        temperature_tensor,
        reference_rows,
        labels,
        domains,
        reference_labels,
        reference_domains,
        temperature,
        alpha,
        beta,
        0,
        rows.shape[0],
        allow_tf32,
    )


def _validate_reference(reference: Reference, batch_rows: Tensor) -> Reference:
    if not isinstance(reference, (tuple, list)) or len(reference) != 3:
        actual = f"{len(reference)} items" if isinstance(reference, (tuple, list)) else type(reference).__name__
        raise TypeError(f"reference must be a tuple (projections, labels, domains), got {actual}")
    projections, labels, domains = reference
    name = "reference projections"
    rows = validate_and_flatten_views(name, projections)
    check_same_device(name, rows, "projections", batch_rows)
    if rows.shape[1] != batch_rows.shape[1]:
        raise ValueError(f"{name} must have width {batch_rows.shape[1]} to match projections, got {rows.shape[1]}")
    if torch.float64 in (rows.dtype, batch_rows.dtype):  # the batch's dtype decides the precision
        rows = rows.to(torch.promote_types(batch_rows.dtype, torch.float32))
    labels = validate_and_repeat_ids("reference labels", labels, name, projections)
    domains = validate_and_repeat_ids("reference domains", domains, name, projections)
    return rows, labels, domains
