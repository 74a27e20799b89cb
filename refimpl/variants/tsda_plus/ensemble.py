"""The predictors that TSDA+ combines, and the statistics of a domain that they read."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...common.groups import average_by_group, sum_by_group
from ..forest import Forest, ResizableModule, fit_extra_trees
from ..linear import ABSENT_CLASS_LOGIT, fit_logistic_regression, fit_ridge_regression
from .mixture import DomainGaussianMixture, MixtureParameters
from .rows import Rows, sample_indices

# The terms of the stacked model. All but the last two are predictors; those two are constant within a domain.
TERMS = (
    "trees",
    "linear",
    "kernel",
    "trees by domain",
    "linear by domain",
    "kernel by domain",
    "Gaussian mixture",
    "mean prediction",
    "taxonomy",
)
PREDICTOR_COUNT = 7


def build_weights(weights: dict[str, float]) -> Tensor:
    """Return `weights` as a vector over `TERMS`, with 0 for the terms that it omits."""
    return torch.tensor([weights.get(term, 0.0) for term in TERMS])


POOLED_WEIGHTS = build_weights({"trees": 0.5, "linear": 0.25, "kernel": 0.25})  # reads no statistic of the domain
DEFAULT_WEIGHTS = build_weights({"trees": 0.25, "linear": 0.25, "kernel": 0.25, "trees by domain": 0.25})

LANDMARK_COUNT = 200
MAX_KERNEL_ROWS = 30_000
MAX_TRAINING_ROWS = 100_000
MAX_STATISTICS_ROWS = 1000  # of one domain
MAX_ADAPTED_CLASS_COUNT = 100  # with more classes, only the pooled trees and linear model are fitted
STD_OFFSET = 0.1  # a feature may be constant within a domain
PROBABILITY_FLOOR = 0.02  # spread over the classes, so that no single predictor can veto one


class DomainStatistics(NamedTuple):
    """What the predictors read of each domain: its features' `mean` and `std`, and its `MixtureParameters`."""

    mean: Tensor
    std: Tensor
    mixture_means: Tensor
    mixture_biases: Tensor


class KernelModel(ResizableModule):
    """A linear model on Nystroem features of the RBF kernel (Williams and Seeger, 2001).

    Args:
        output_count: The number of classes, or 1 in regression.
    """

    landmarks: Tensor  # [landmarks, features]
    gamma: Tensor
    weight: Tensor  # [outputs, landmarks]
    bias: Tensor  # [outputs]

    def __init__(self, output_count: int) -> None:
        super().__init__()
        for name in ("landmarks", "gamma", "weight"):
            self.register_buffer(name, torch.zeros(0))
        self.register_buffer("bias", torch.zeros(output_count))

    def forward(self, x: Tensor) -> Tensor:
        """Map `x` [rows, features] to logits or values [rows, outputs]."""
        return F.linear(self._compute_kernel(x), self.weight, self.bias)

    def fit(self, rows: Rows) -> None:
        """Fit to labelled `rows`."""
        rows = rows.sample(MAX_KERNEL_ROWS)
        self.landmarks = rows.x[sample_indices(len(rows.x), LANDMARK_COUNT)]
        self.gamma = 1 / rows.x.var(0, correction=0).sum().clamp(min=1e-3)
        eigenvalues, eigenvectors = torch.linalg.eigh(self._compute_kernel(self.landmarks).double())
        whitening = (eigenvectors * (eigenvalues.clamp(min=0) + 1e-3).rsqrt()).float()
        layer = nn.Linear(len(self.landmarks), len(self.bias))
        _fit_linear_layer(layer, rows._replace(x=self._compute_kernel(rows.x) @ whitening), alpha=1 / 3)
        self.weight = layer.weight.detach() @ whitening.T
        self.bias = layer.bias.detach()

    def _compute_kernel(self, x: Tensor) -> Tensor:
        squared_distances = x.square().sum(1, keepdim=True) + self.landmarks.square().sum(1) - 2 * x @ self.landmarks.T
        return (-self.gamma * squared_distances.clamp(min=0)).exp()


class Ensemble(nn.Module):
    """The predictors in `TERMS`. Each outputs its deviation from `intercept`: a log-probability ratio, or a value.

    Args:
        width: The number of features.
        output_count: The number of classes, or 1 in regression.
        is_regression: Whether the labels are real values.
        use_mixture: Include the Gaussian mixture, which requires classes.
    """

    label_mean: Tensor  # [outputs]: the class proportions, or the mean value
    class_mask: Tensor  # [outputs]: rules out the classes that have no labelled row

    def __init__(self, width: int, output_count: int, is_regression: bool, use_mixture: bool) -> None:
        super().__init__()
        self.is_regression = is_regression
        self.is_adaptive = output_count <= MAX_ADAPTED_CLASS_COUNT
        self.has_mixture = use_mixture and self.is_adaptive and not is_regression
        self.trees = Forest(output_count)
        self.linear = nn.Linear(width, output_count)
        self.kernel = KernelModel(output_count)
        self.trees_by_domain = Forest(output_count)
        self.linear_by_domain = nn.Linear(width, output_count)
        self.kernel_by_domain = KernelModel(output_count)
        self.mixture = DomainGaussianMixture(output_count)
        self.register_buffer("label_mean", torch.zeros(output_count))
        self.register_buffer("class_mask", torch.zeros(output_count))

    @property
    def intercept(self) -> Tensor:
        """The logits, or the value, of a model without features, [outputs]."""
        return self.label_mean if self.is_regression else self.label_mean.log() + self.class_mask

    def forward(self, x: Tensor, domain: Tensor, statistics: DomainStatistics) -> Tensor:
        """Map `x` [rows, features] of the domains `domain` [rows] to [rows, outputs, predictors].

        There are `PREDICTOR_COUNT` predictors, or the first two if the ensemble is not adaptive.
        """
        predictions = [self.trees(x), self.activate(self.linear(x))]
        if not self.is_adaptive:
            return torch.stack([self.compute_deviation(prediction) for prediction in predictions], -1)
        standardized = (x - statistics.mean[domain]) / statistics.std[domain]
        predictions += [
            self.activate(self.kernel(x)),
            self.trees_by_domain(torch.cat([x, standardized], 1)),
            self.activate(self.linear_by_domain(standardized)),
            self.activate(self.kernel_by_domain(standardized)),
        ]
        deviations = [self.compute_deviation(prediction) for prediction in predictions]
        mixture_deviation = torch.zeros_like(deviations[0])
        if self.has_mixture:
            logits = self.mixture(x, domain, MixtureParameters(statistics.mixture_means, statistics.mixture_biases))
            mixture_deviation = -2 * (-logits.log_softmax(1)).log1p()  # Gaussian tails are overconfident
        return torch.stack([*deviations, mixture_deviation], -1)

    def activate(self, outputs: Tensor) -> Tensor:
        """Convert logits [..., outputs] to probabilities. Values are returned unchanged."""
        return outputs if self.is_regression else outputs.softmax(-1)

    def compute_deviation(self, predictions: Tensor) -> Tensor:
        """Convert probabilities or values [..., outputs] to deviations from the intercept."""
        if self.is_regression:
            return predictions - self.label_mean
        floor = PROBABILITY_FLOOR / len(self.label_mean)
        return ((predictions + floor) / (self.label_mean + floor)).log()

    def expand_labels(self, y: Tensor) -> Tensor:
        """Convert labels [rows] to one-hot vectors, or to a column of values, [rows, outputs]."""
        return y[:, None] if self.is_regression else F.one_hot(y, len(self.label_mean)).float()

    def fit(self, rows: Rows, sources: Tensor, distances: Tensor, tree_count: int) -> None:
        """Fit every predictor.

        Args:
            rows: The training rows, labelled or not.
            sources: The indices of the domains whose labels represent them.
            distances: Taxonomy distances for the mixture, [domains, domains].
            tree_count: The number of trees in each forest.
        """
        labelled = rows.select(rows.is_labelled).sample(MAX_TRAINING_ROWS)
        if self.is_regression:
            self.label_mean = (labelled.weight @ labelled.y / labelled.weight.sum())[None]
        else:
            counts = sum_by_group(labelled.weight, labelled.y, len(self.label_mean))
            self.label_mean = F.normalize(counts + 1e-3, 1, 0)
            self.class_mask = torch.where(counts > 0, 0.0, ABSENT_CLASS_LOGIT)
        alpha = max(1, rows.x.shape[1] / 5)
        _fit_trees(self.trees, labelled, tree_count)
        _fit_linear_layer(self.linear, labelled, alpha)
        if not self.is_adaptive:
            return
        mean, std = compute_moments(rows)
        standardized = labelled._replace(x=(labelled.x - mean[labelled.domain]) / std[labelled.domain])
        self.kernel.fit(labelled)
        _fit_trees(self.trees_by_domain, labelled._replace(x=torch.cat([labelled.x, standardized.x], 1)), tree_count)
        _fit_linear_layer(self.linear_by_domain, standardized, alpha)
        self.kernel_by_domain.fit(standardized)
        if self.has_mixture:
            self.mixture.fit(rows.limit_per_domain(MAX_STATISTICS_ROWS), sources, distances)

    def compute_statistics(self, rows: Rows, distances: Tensor) -> DomainStatistics:
        """Estimate the statistics of each domain of `rows`. `distances` is [its domains, training domains]."""
        mixture = MixtureParameters(torch.zeros(0), torch.zeros(0))
        if self.has_mixture:
            mixture = self.mixture.fit_domains(rows.limit_per_domain(MAX_STATISTICS_ROWS), distances)
        return DomainStatistics(*compute_moments(rows), *mixture)


def compute_moments(rows: Rows) -> tuple[Tensor, Tensor]:
    """Return the mean, and the standard deviation plus `STD_OFFSET`, of each domain's features, [domains, features]."""
    mean = average_by_group(rows.x, rows.domain, rows.domain_count)
    variance = average_by_group((rows.x - mean[rows.domain]).square_(), rows.domain, rows.domain_count)
    return mean, variance.sqrt() + STD_OFFSET


def _fit_trees(forest: Forest, rows: Rows, tree_count: int) -> None:
    width = rows.x.shape[1]
    max_features = min(0.4, max(16, width**0.5) / width)
    fit_extra_trees(forest, rows.x, rows.y, rows.weight, tree_count=tree_count, max_features=max_features)


def _fit_linear_layer(layer: nn.Linear, rows: Rows, alpha: float) -> None:
    if rows.y.is_floating_point():
        fit_ridge_regression(layer, rows.x, rows.y, rows.weight)
    else:
        fit_logistic_regression(layer, rows.x, rows.y, rows.weight, alpha=alpha, tolerance=1e-3)
