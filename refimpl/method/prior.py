"""The label-prior correction, which `FONDLoss(class_counts=...)` and `fond+` share. It is not in FOND's paper."""

import torch
from torch import Tensor

DEFAULT_PRIOR_STRENGTH = 7.0  # less lowered linked accuracy on PACS Low; more is slow to order disjoint classes


def compute_log_prior(class_counts: Tensor, strength: float = DEFAULT_PRIOR_STRENGTH) -> Tensor:
    """Return the offsets that training adds to the logits of each domain's rows.

    A class that the domain holds gets log p(class | domain). An offset of -inf for the others would leave classes that
    share no domain unordered. So an absent class gets the log of its mean frequency in the domains that hold it, minus
    `strength` times the square root of its overlap: the fraction of this domain's rows whose class co-occurs with it in
    some other domain.

    Args:
        class_counts: Non-negative row counts, [domains, classes].
        strength: The largest penalty of an absent class.

    Returns:
        A finite float32 table, [domains, classes].
    """
    if class_counts.dim() != 2 or not class_counts.numel():
        raise ValueError(f"class_counts must have shape [domains, classes], got {list(class_counts.shape)}")
    if invalid_indices := (~(class_counts.isfinite() & (class_counts >= 0))).nonzero().tolist():
        index = invalid_indices[0]
        raise ValueError(f"class_counts{index} must be finite and not negative, got {class_counts[*index].item()}")
    counts = class_counts.double()
    frequencies = (counts / counts.sum(1, keepdim=True)).nan_to_num()
    presence = (counts > 0).double()
    mean_frequencies = (frequencies.sum(0) / presence.sum(0)).nan_to_num(1 / counts.shape[1])
    # In blocks of classes, which bounds the memory of the [classes, classes] co-occurrence matrix.
    overlap = torch.cat([frequencies @ (presence.T @ block).clamp(max=1) for block in presence.split(1024, 1)], 1)
    return torch.where(counts > 0, frequencies.log(), mean_frequencies.log() - strength * overlap.sqrt()).float()
