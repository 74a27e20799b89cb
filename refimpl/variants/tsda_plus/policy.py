"""How far, and in which way, each domain adapts."""

import torch
from torch import Tensor, nn

from ...common.groups import sum_by_group
from ..linear import fit_logistic_regression
from .ensemble import DEFAULT_WEIGHTS, POOLED_WEIGHTS, TERMS, build_weights
from .stacking import Stack, StackingProblem, fit_stack
from .terms import Terms
from .validation import ValidationSet

MINOR_EPISODE_WEIGHT = 0.1  # of the skewed episodes in the ordinary stack, and the reverse
SKEW_PROBABILITY_RANGE = (0.5, 0.9)  # over which a domain moves from the ordinary to the skewed weights
MIN_ADAPTED_ROWS = 5
SEPARABLE_ERROR = 0.01  # a Brier score below this counts as perfect
MIXTURE_IMPURITY_RANGE = (0.02, 0.06)  # over which a domain stops counting as separated by the mixture
MIXTURE_WEIGHTS = build_weights({"Gaussian mixture": 1.0})
OFFSET_INVARIANT_WEIGHTS = build_weights({"linear by domain": 0.5, "kernel by domain": 0.5})
OFFSET_INVARIANT_TERMS = ("linear by domain", "kernel by domain", "Gaussian mixture")


class AdaptationPolicy(nn.Module):
    """Maps a domain's label-free diagnostics to the weights of the terms. Until it is fitted, it gives the default.

    It holds three sets of weights: for domains like the sources, for domains with skewed classes, and for domains
    that are displaced far beyond the sources.
    """

    ordinary_weights: Tensor  # [terms]
    skewed_weights: Tensor  # [terms]
    displaced_weights: Tensor  # [terms]
    displacement_threshold: Tensor  # `displaced_weights` apply from this value on, and fully from twice it
    is_separable: Tensor  # whether the mixture alone predicts the held-out sources perfectly
    full_row_count: Tensor  # a domain with fewer rows moves toward `POOLED_WEIGHTS`
    bias_variance: Tensor  # of the domains' random intercepts, relative to the noise

    def __init__(self) -> None:
        super().__init__()
        for name in ("ordinary_weights", "skewed_weights", "displaced_weights"):
            self.register_buffer(name, DEFAULT_WEIGHTS.clone())
        self.register_buffer("displacement_threshold", torch.tensor(torch.inf))
        self.register_buffer("is_separable", torch.tensor(False))
        self.register_buffer("full_row_count", torch.tensor(30.0))
        self.register_buffer("bias_variance", torch.tensor(0.0))
        self.skew_detector = nn.Linear(2, 2)
        for parameter in self.skew_detector.parameters():
            nn.init.zeros_(parameter)

    def forward(self, terms: Terms, row_counts: Tensor) -> Tensor:
        """Return the weights [domains, terms] of domains with `row_counts` [domains] rows."""
        skew_probability = self.skew_detector(terms.skew_features).softmax(1)[:, 1]
        weights = self.ordinary_weights.lerp(self.skewed_weights, _ramp(skew_probability, *SKEW_PROBABILITY_RANGE))
        weights = weights.lerp(self.displaced_weights, _ramp(terms.displacement / self.displacement_threshold, 1, 2))
        if self.is_separable:
            weights = MIXTURE_WEIGHTS.lerp(weights, _ramp(terms.mixture_impurity, *MIXTURE_IMPURITY_RANGE))
        return POOLED_WEIGHTS.lerp(weights, _ramp(row_counts, MIN_ADAPTED_ROWS, float(self.full_row_count)))

    def fit(self, validation: ValidationSet) -> dict[str, Stack]:
        """Fit to the held-out sources. Returns the stacks that were tested, by name."""
        is_skewed = validation.is_skewed
        all_terms = torch.ones(len(TERMS), dtype=torch.bool)
        ordinary = fit_stack(validation, torch.where(is_skewed, MINOR_EPISODE_WEIGHT, 1), DEFAULT_WEIGHTS, all_terms)
        self.ordinary_weights = DEFAULT_WEIGHTS.lerp(ordinary.weights, ordinary.confidence)
        self.displacement_threshold = 4 * validation.displacement[~is_skewed].mean() + 0.05
        self.full_row_count = validation.episode.bincount()[~is_skewed].median().clamp(10, 30).float()
        self.bias_variance = _estimate_bias_variance(validation, self.ordinary_weights)
        # Far from the sources, a domain's mean prediction is no evidence of its labels.
        follows_mean = self.ordinary_weights[TERMS.index("mean prediction")] > 0
        self.displaced_weights = DEFAULT_WEIGHTS.where(follows_mean, self.ordinary_weights)
        if not is_skewed.any():  # regression
            return {"ordinary": ordinary}

        skewed = fit_stack(validation, torch.where(is_skewed, 1, MINOR_EPISODE_WEIGHT), DEFAULT_WEIGHTS, all_terms)
        self.skewed_weights = DEFAULT_WEIGHTS.lerp(skewed.weights, skewed.confidence)
        fit_logistic_regression(
            self.skew_detector, validation.skew_features, is_skewed.long(), alpha=0.1, balanced=True
        )

        # Similar sources cannot show that a far domain needs the offset-invariant terms. They can show that those
        # cost nothing, and that the classes are distinct enough to tell an offset from a change in the labels.
        is_invariant = torch.tensor([term in OFFSET_INVARIANT_TERMS for term in TERMS])
        invariant = fit_stack(validation, (~is_skewed).float(), OFFSET_INVARIANT_WEIGHTS, is_invariant)
        tolerated_error = 1.1 * min(ordinary.error, invariant.default_error) + 0.01
        if invariant.error <= min(tolerated_error, invariant.intercept_error / 2):
            self.displaced_weights = invariant.weights

        # Separable classes cannot rank the terms, and only the mixture follows classes that move independently.
        mixture = fit_stack(validation, (~is_skewed).float(), MIXTURE_WEIGHTS, MIXTURE_WEIGHTS > 0)
        self.is_separable = torch.tensor(mixture.error < SEPARABLE_ERROR)
        return {"ordinary": ordinary, "skewed": skewed, "offset-invariant": invariant, "mixture alone": mixture}

    def fit_random_intercepts(self, predictions: Tensor, labels: Tensor, domain: Tensor, domain_count: int) -> Tensor:
        """Return each domain's bias [domain_count, outputs], from its labelled rows' `predictions` and `labels`."""
        residuals, curvature = _sum_residuals(predictions, labels, domain, domain_count)
        return self.bias_variance * residuals / (1 + self.bias_variance * curvature)


def _ramp(values: Tensor, low: float, high: float) -> Tensor:
    """Map `values` [domains] linearly from [low, high] to [0, 1], clamped, as a column [domains, 1]."""
    return ((values - low) / (high - low)).clamp(0, 1)[:, None]


def _sum_residuals(predictions: Tensor, labels: Tensor, group: Tensor, group_count: int) -> tuple[Tensor, Tensor]:
    """Return the negative gradient and the curvature of the loss in each group's bias, both [group_count, outputs]."""
    curvature = torch.ones_like(predictions) if predictions.shape[1] == 1 else predictions * (1 - predictions)
    return sum_by_group(labels - predictions, group, group_count), sum_by_group(curvature, group, group_count)


def _estimate_bias_variance(validation: ValidationSet, weights: Tensor) -> Tensor:
    """Estimate the variance of the held-out sources' biases, relative to the noise, by the method of moments."""
    mask = ~validation.is_skewed[validation.episode] & (validation.weight > 0)
    problem = StackingProblem(validation.terms, validation.intercept, validation.labels, validation.weight).select(mask)
    predictions = problem.predict(weights)
    episodes, episode = validation.episode[mask].unique(return_inverse=True)
    residuals, curvature = _sum_residuals(predictions, problem.labels, episode, len(episodes))
    noise = 1.0
    if predictions.shape[1] == 1:
        noise = max(float((problem.labels - predictions - (residuals / curvature)[episode]).square().mean()), 1e-3)
    excess = (residuals.square() / noise - curvature).sum()
    return (excess / (curvature.square().sum() + 1)).clamp(0, 10)
