"""TSDA: Liu, Xu, He, Hao, Lee and Wang, "Taxonomy-Structured Domain Adaptation" (ICML 2023).

L_t is `plain_taxonomist`, and Eq. 1 is `TSDA.play`. `taxonomist_loss` computes L_t with the fused kernels in csrc/.
The encoder, L_f and L_d, which the baselines share, are in game.py.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import ops
from .game import AdaptationConfig, Game, identify_domain
from .method import Batch, Spec
from .method.search import SearchTrial, Settings
from .ops import samples, validation
from .ops.functional import select_rows_or_nan, sum_in_blocks, upcast_to_float32
from .ops.inputs import TAXONOMIST_SCHEMA


def plain_taxonomist(
    points: Tensor, domains: Tensor, distances: Tensor, groups: Tensor | None, relative: bool
) -> Tensor:
    """L_t in plain PyTorch, for [N, D] `points`. The arguments are those of `taxonomist_loss`."""

    def sum_squared_errors(start: int, end: int) -> Tensor:
        is_counted = domains[start:end, None] != domains
        if groups is not None:
            is_counted = is_counted & (groups[start:end, None] == groups)
        actual = ((points[start:end, None] - points).square().sum(2) + 1e-10).sqrt()
        domain_rows = select_rows_or_nan(distances.to(actual.dtype), domains[start:end])
        expected = domain_rows[:, domains.clamp(0, len(distances) - 1)]
        error = actual - expected
        if relative:
            error = error / torch.where(expected > 0, expected, 1)
        error = error * is_counted  # a product, so that NaN in a pair that is not counted still propagates
        return torch.stack([error.square().sum(), is_counted.sum(dtype=error.dtype)])

    loss_sum, pair_count = sum_in_blocks(sum_squared_errors, 0, len(points), points.numel(), points.device)
    return loss_sum / pair_count.clamp(min=1)


TAXONOMIST_OP = ops.register("taxonomist", TAXONOMIST_SCHEMA, plain_taxonomist, samples.generate_taxonomist_inputs)


def taxonomist_loss(
    points: Tensor,
    domains: Tensor,
    distances: Tensor,
    *,
    relative: bool = False,
    groups: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """L_t: the mean of (|p_i - p_j| - distances[u_i, u_j])^2 over ordered pairs of rows from different domains.

    Args:
        points: The taxonomist's outputs p, [N, D] or [N, views, D].
        domains: Each row's index u into `distances`, [N].
        distances: The distances between domains, [domain_count, domain_count].
        relative: Divide each error by its distance, where that is not 0.
        groups: Integer ids, [N]. If given, only pairs within a group count.
        backend: "kernel" requires the compiled kernel, "torch" uses `plain_taxonomist`, and "auto" chooses.

    Returns:
        A scalar, which is 0 if there is no pair.
    """
    rows = validation.validate_and_flatten_views("points", points)
    domains = validation.validate_and_repeat_ids("domains", domains, "points", points)
    if groups is not None:
        groups = validation.validate_and_repeat_ids("groups", groups, "points", points)
    validation.check_square_matrix("distances", distances)
    validation.check_same_device("distances", distances, "points", points)
    validation.check_index_range("domains", domains, distances.shape[0], "rows of distances")
    distances_need_grad = distances.requires_grad and torch.is_grad_enabled()
    if distances_need_grad and backend == "kernel":
        raise ValueError("backend='kernel' has no gradient for distances, which requires one: use backend='torch'")
    is_fused = ops.choose_backend("taxonomist", rows, backend, prefer_kernel=not distances_need_grad) == "kernel"
    rows = upcast_to_float32(rows)
    inputs = (rows, domains, distances.to(rows.dtype), groups, relative)
    return TAXONOMIST_OP(inputs) if is_fused else plain_taxonomist(*inputs)


class TaxonomistLoss(nn.Module):
    """`taxonomist_loss` for one distance matrix, which is validated once.

    Args:
        distances: A finite, non-negative, symmetric matrix with a zero diagonal, [domain_count, domain_count].
        relative: As in `taxonomist_loss`.
        backend: As in `taxonomist_loss`.
    """

    distances: Tensor

    def __init__(self, distances: Any, *, relative: bool = False, backend: str = "auto") -> None:
        super().__init__()
        validation.check_backend(backend)
        matrix = upcast_to_float32(validation.copy_to_cpu("distances", distances))
        validation.check_distance_matrix("distances", matrix)
        nonzero = matrix[matrix > 0]
        if relative and len(nonzero) and nonzero.min() < 1e-3 * nonzero.max():
            warnings.warn(
                f"relative=True divides by the distance {float(nonzero.min()):g}, which is under a thousandth of the "
                "largest: that pair will dominate the loss",
                stacklevel=2,
            )
        self.relative = relative
        self.backend = backend
        # The buffer is float32, because Apple's GPUs reject float64. The CPU copy keeps the original precision.
        self._initial_distances = matrix
        is_off_cpu = isinstance(distances, Tensor) and not distances.is_cpu
        device = distances.device if is_off_cpu else torch.get_default_device()
        self.register_buffer("distances", matrix.to(device, torch.float32, copy=True))

    def reset_parameters(self) -> None:
        """Restore the distances, for example after `to_empty`."""
        self.distances.copy_(self._initial_distances)

    def forward(self, points: Tensor, domains: Tensor, groups: Tensor | None = None) -> Tensor:
        """Return the scalar loss of `points` [N, D], `domains` [N] and `groups` [N], as in `taxonomist_loss`."""
        distances = self.distances
        if isinstance(points, Tensor) and points.dtype == torch.float64:
            initial = self._initial_distances.to(distances.device)
            distances = torch.where(initial.float() == distances.float(), initial, distances)  # unless loaded anew
        return taxonomist_loss(points, domains, distances, relative=self.relative, groups=groups, backend=self.backend)


class TSDA(Game):
    """Eq. 1: min over E, F, T and max over D of L_f - lambda_d L_d + lambda_t L_t. `Game` documents the arguments."""

    @dataclass(frozen=True)
    class Config(AdaptationConfig):
        """Adds `lambda_t`, the weight of the taxonomist's loss."""

        lambda_t: float = 0.5

        @classmethod
        def sample_search_space(cls, trial: SearchTrial) -> Settings:
            settings = super().sample_search_space(trial)
            ratio = trial.sample_log_uniform("lambda_t", 0, 1)  # the paper requires lambda_t > lambda_d
            return settings | {"lambda_t": settings["lambda_d"] * ratio}

    supports_regression = True
    config: Config

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: Config) -> None:
        super().__init__(encoder, width, spec, config)
        self.discriminator = self.build_head(len(self.distances))
        self.taxonomist = self.build_head(2)

    def play(self, e: Tensor, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        points = self.taxonomist(e).flatten(0, 1)
        domain_loss = identify_domain(self.discriminator(e), batch.domain)
        taxonomy_loss = taxonomist_loss(points, batch.domain.flatten(), self.distances, backend=self.config.backend)
        return domain_loss, self.config.lambda_t * taxonomy_loss - self.config.lambda_d * domain_loss

    def get_loss_backend(self) -> str | None:
        return ops.choose_backend("taxonomist", self.distances, self.config.backend)
