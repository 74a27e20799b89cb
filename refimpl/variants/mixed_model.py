"""Linear discriminant analysis under a mixed model, which separates a class's effect from its source's."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.groups import sum_by_group

SOURCE_PENALTY = 0.03  # identifies the class and source effects where no shared class does
HALF_WEIGHT_ROW_COUNT = 5  # the mean of a cell with this many rows has half the weight of a very large cell's
CHUNK_ROW_COUNT = 16384
MAX_DENSE_FEATURE_COUNT = 2048  # beyond this, a covariance of lower rank is inverted by the Woodbury identity


class Discriminant(NamedTuple):
    """`F.linear(x, weight, bias)` is each class's log-likelihood, up to a term that all classes share.

    Attributes:
        weight: [classes, features].
        bias: [classes].
        distance: Each class's Mahalanobis distance from the centre of the classes, [classes].
    """

    weight: Tensor
    bias: Tensor
    distance: Tensor

    def compute_projections(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias that project a row onto each class's direction from the centre.

        A new domain weakens the class effects, which biases the likelihood toward the classes nearest the centre.
        The projections do not have that bias.
        """
        return self.weight / self.distance[:, None], self.bias / self.distance + self.distance / 2


def fit_mixed_model(
    x: Tensor,
    y: Tensor,
    domain: Tensor,
    ridge: float | None = None,
    feature_map: Callable[[Tensor], Tensor] = lambda x: x,
) -> Discriminant:
    """Fit the discriminant for a new domain, with one equally likely class for each value in `y.unique()`.

    The mean of each (source, class) cell is a class effect plus a source effect plus an interaction. A new domain keeps
    the class effects. The other two terms, and the spread within cells, are its noise.

    Args:
        x: Standardised features, [rows, features].
        y: Class indices, [rows].
        domain: Source indices, [rows].
        ridge: Isotropic noise, relative to the mean variance within cells. It models the shifts that the sources do
            not show, and by default grows with the number of features.
        feature_map: Applied to `x`, one chunk of rows at a time.
    """
    classes, y = y.unique(return_inverse=True)
    cells, cell, row_counts = (domain * len(classes) + y).unique(return_inverse=True, return_counts=True)
    cell_class = cells % len(classes)
    cell_source = (cells // len(classes)).unique(return_inverse=True)[1]

    def iterate_chunks() -> Iterator[tuple[Tensor, Tensor]]:
        return zip(map(feature_map, x.split(CHUNK_ROW_COUNT)), cell.split(CHUNK_ROW_COUNT), strict=True)

    feature_count = feature_map(x[:1]).shape[1]
    cell_sums = x.new_zeros(len(cells), feature_count)
    for features, chunk_cell in iterate_chunks():
        cell_sums.index_add_(0, chunk_cell, features)
    cell_means = cell_sums / row_counts[:, None]
    cell_weights = (row_counts / (row_counts + HALF_WEIGHT_ROW_COUNT))[:, None].to(x)
    class_effects, source_effects = _solve_effects(cell_means.double(), cell_weights.double(), cell_class, cell_source)

    source_effects = source_effects.to(x)
    interactions = (cell_means - class_effects.to(x)[cell_class] - source_effects[cell_source]) * cell_weights.sqrt()
    noise = _Noise(
        (features - cell_means[chunk_cell] for features, chunk_cell in iterate_chunks()),
        max(len(x) - len(cells), 1),
        source_effects,
        interactions,
        cell_weights.sum(),
        1.5 * feature_count / (feature_count + 100) if ridge is None else ridge,
    )
    is_low_rank = feature_count > max(MAX_DENSE_FEATURE_COUNT, len(x) + len(cells) + len(source_effects))
    centre = class_effects.mean(0)
    weight = noise.solve_low_rank(class_effects - centre) if is_low_rank else noise.solve(class_effects - centre)
    squared_distance = (weight * (class_effects - centre)).sum(1).clamp(min=1e-12)
    return Discriminant(weight.to(x), (-weight @ centre - squared_distance / 2).to(x), squared_distance.sqrt().to(x))


class _Noise(NamedTuple):
    """The terms of a new domain's noise covariance. Solving consumes `residual_chunks`."""

    residual_chunks: Iterator[Tensor]
    degrees_of_freedom: int
    source_effects: Tensor
    interactions: Tensor
    interaction_weight: Tensor
    ridge: float

    def solve(self, vectors: Tensor) -> Tensor:
        """Multiply `vectors` [count, features] by the inverse covariance."""
        within = _compute_scatter(next(self.residual_chunks))
        for residuals in self.residual_chunks:
            within += _compute_scatter(residuals)
        within /= self.degrees_of_freedom
        covariance = within + _compute_scatter(self.source_effects) / len(self.source_effects)
        covariance += _compute_scatter(self.interactions) / self.interaction_weight
        covariance.diagonal().add_(self._compute_jitter(within.diagonal().mean(), covariance.diagonal().mean()))
        return torch.cholesky_solve(vectors.T, torch.linalg.cholesky(covariance)).T

    def solve_low_rank(self, vectors: Tensor) -> Tensor:
        """Return the result of `solve` without forming a features-by-features matrix."""
        within = torch.cat(list(self.residual_chunks)) / self.degrees_of_freedom**0.5
        sources = self.source_effects / len(self.source_effects) ** 0.5
        factor = torch.cat([within, sources, self.interactions / self.interaction_weight.sqrt()]).double()
        variances = (torch.linalg.vector_norm(rows).square() / factor.shape[1] for rows in (within, factor))
        jitter = self._compute_jitter(*variances)
        gram = factor @ factor.T
        gram.diagonal().add_(jitter)
        return (vectors - torch.linalg.solve(gram, factor @ vectors.T).T @ factor) / jitter

    def _compute_jitter(self, within_variance: Tensor, total_variance: Tensor) -> Tensor:
        variance = within_variance.maximum(total_variance / 10)  # cells of one row have no variance within them
        return (self.ridge + 1e-3) * variance + 1e-6


def _solve_effects(means: Tensor, weights: Tensor, cell_class: Tensor, cell_source: Tensor) -> tuple[Tensor, Tensor]:
    """Return the class and source effects, by weighted least squares on the cell `means` [cells, features].

    Eliminating the source effects leaves a classes-by-classes system.
    """
    source_count = int(cell_source.max()) + 1
    class_count = int(cell_class.max()) + 1
    design = means.new_zeros(source_count, class_count).index_put_((cell_source, cell_class), weights[:, 0])
    source_sums = sum_by_group(means * weights, cell_source, source_count)
    class_sums = sum_by_group(means * weights, cell_class, class_count)
    source_weights = design.sum(1, keepdim=True) + SOURCE_PENALTY
    system = torch.diag(design.sum(0)) - design.T @ (design / source_weights)
    class_effects = torch.linalg.solve(system, class_sums - design.T @ (source_sums / source_weights))
    return class_effects, (source_sums - design @ class_effects) / source_weights


def _compute_scatter(x: Tensor) -> Tensor:
    return (x.T @ x).double()
