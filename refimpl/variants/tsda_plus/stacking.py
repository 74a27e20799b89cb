"""Stacking: a generalised linear model of the out-of-fold terms, and a test of its gain over the default weights."""

__lazy_modules__ = ["scipy.optimize"]

import math
from typing import NamedTuple

import torch
from scipy.optimize import nnls
from torch import Tensor

from ...common.groups import split_indices_by_group
from .ensemble import DEFAULT_WEIGHTS, TERMS
from .validation import ValidationSet

# The ridge penalty, relative to the default's loss on one source, and the t-statistic that gives full confidence.
# Regression needs more evidence, because the error of a whole domain's level dominates, and there are few domains.
CLASSIFICATION_REGULARIZATION = (0.05, 2.0)
REGRESSION_REGULARIZATION = (1.0, 3.0)
NEWTON_ITERATION_COUNT = 8
MIN_MEAN_PREDICTION_WEIGHT = -2.0  # a negative weight removes a domain's bias; a positive one follows label shift
PRIOR_GAIN_STD = 0.1  # relative to the default's error; counts as one more source in the t-statistic


class Stack(NamedTuple):
    """Fitted weights [terms], and their leave-one-source-out score beside that of `DEFAULT_WEIGHTS`.

    The errors are Brier scores or mean squared errors; `intercept_error` is that of a model without terms.
    `t_statistic` tests the gain over the default across the sources, and `confidence` is how far to
    move from the default toward these weights, from 0 to 1.
    """

    weights: Tensor
    error: float
    default_error: float
    intercept_error: float
    t_statistic: float
    confidence: float


class StackingProblem(NamedTuple):
    """Validation rows, with `terms` [rows, outputs, terms], and `weight` [rows]. The rest are as in `ValidationSet`."""

    terms: Tensor
    intercept: Tensor
    labels: Tensor
    weight: Tensor

    def select(self, index: Tensor) -> "StackingProblem":
        """Return the rows that `index` selects."""
        return StackingProblem(*(tensor[index] for tensor in self))

    def predict(self, weights: Tensor) -> Tensor:
        """Return the probabilities or values [rows, outputs] under `weights` [terms]."""
        outputs = self.intercept + self.terms @ weights.float()
        return outputs if outputs.shape[1] == 1 else outputs.softmax(1)

    def compute_error(self, weights: Tensor) -> float:
        """Return the weighted sum of squared errors."""
        return float(self.weight @ (self.predict(weights) - self.labels).square().sum(1))

    def compute_loss(self, weights: Tensor) -> float:
        """Return the weighted cross-entropy, or half the squared error."""
        if self.labels.shape[1] == 1:
            return self.compute_error(weights) / 2
        return -float(self.weight @ (self.predict(weights) * self.labels).sum(1).clamp(min=1e-30).log())

    def compute_derivatives(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient [terms] and the Hessian [terms, terms] of `compute_loss`."""
        predictions = self.predict(weights)
        gradient = (self.weight[:, None] * (predictions - self.labels)).flatten() @ self.terms.flatten(0, 1)
        factor = self.terms
        if self.labels.shape[1] > 1:
            factor = (factor - (predictions[..., None] * factor).sum(1, keepdim=True)) * predictions[..., None].sqrt()
        factor = (factor * self.weight[:, None, None].sqrt()).flatten(0, 1).double()
        return gradient.double(), factor.T @ factor


def fit_stack(validation: ValidationSet, episode_weights: Tensor, initial_weights: Tensor, is_free: Tensor) -> Stack:
    """Fit the weights of the terms by Newton's method with lower bounds.

    Args:
        validation: The out-of-fold terms.
        episode_weights: [episodes].
        initial_weights: Where the ridge penalty is centred, [terms].
        is_free: The terms to fit, [terms]. The others keep their initial weights.
    """
    weight = validation.weight * episode_weights[validation.episode]
    problem = StackingProblem(validation.terms, validation.intercept, validation.labels, weight / weight.sum())
    problem = problem.select(weight > 0)
    sources, source_index = validation.source[validation.episode[weight > 0]].unique(return_inverse=True)
    is_regression = problem.labels.shape[1] == 1
    relative_ridge, full_confidence_t = REGRESSION_REGULARIZATION if is_regression else CLASSIFICATION_REGULARIZATION
    ridge = max(relative_ridge * problem.compute_loss(DEFAULT_WEIGHTS) / len(sources), 1e-6)

    def compute_objective(weights: Tensor) -> float:
        return problem.compute_loss(weights) + ridge / 2 * float((weights - initial_weights).square().sum())

    def compute_derivatives(weights: Tensor) -> tuple[Tensor, Tensor]:
        gradient, hessian = problem.compute_derivatives(weights)
        return gradient + ridge * (weights - initial_weights), hessian + ridge * torch.eye(len(weights))

    weights = initial_weights.double()
    for _ in range(NEWTON_ITERATION_COUNT):
        step = _solve_newton_step(weights, *compute_derivatives(weights), is_free)
        objective = compute_objective(weights)
        candidates = (weights + size * step for size in (1, 0.5, 0.2, 0.05))
        improved = next((candidate for candidate in candidates if compute_objective(candidate) < objective), None)
        if improved is None:
            break
        weights = improved

    # One Newton step without a source's rows approximates the weights that would be fitted without it.
    gradient, hessian = compute_derivatives(weights)
    errors = torch.zeros(len(sources), 2)
    for index, rows in enumerate(split_indices_by_group(source_index, len(sources))):
        source = problem.select(rows)
        source_gradient, source_hessian = source.compute_derivatives(weights)
        step = _solve_newton_step(weights, gradient - source_gradient, hessian - source_hessian, is_free)
        errors[index] = torch.tensor([source.compute_error(weights + step), source.compute_error(DEFAULT_WEIGHTS)])
    error, default_error = errors.sum(0).tolist()
    gains = len(sources) * (errors[:, 1] - errors[:, 0])
    sum_of_squares = float((gains - gains.mean()).square().sum()) + (PRIOR_GAIN_STD * default_error) ** 2
    t_statistic = float(gains.sum()) / math.sqrt(sum_of_squares + 1e-18)
    # Where a few sources hold nearly all of the default's error, removing it gives only a small t-statistic.
    relative_gain = 1 - error / max(default_error, 1e-12)
    confidence = min(max(t_statistic / full_confidence_t, 2.5 * (relative_gain - 0.5), 0.0), 1.0)
    intercept_error = problem.compute_error(torch.zeros_like(weights))
    return Stack(weights.float(), error, default_error, intercept_error, t_statistic, confidence)


def _solve_newton_step(weights: Tensor, gradient: Tensor, hessian: Tensor, is_free: Tensor) -> Tensor:
    """Return the step that minimises the quadratic model within the lower bounds, by non-negative least squares."""
    lower_bounds = torch.zeros_like(weights)
    lower_bounds[TERMS.index("mean prediction")] = MIN_MEAN_PREDICTION_WEIGHT
    min_step = (lower_bounds - weights)[is_free]
    eigenvalues, eigenvectors = torch.linalg.eigh(hessian[is_free][:, is_free])
    root = (eigenvectors * eigenvalues.clamp(min=1e-7).sqrt()).T
    target = -root @ min_step - torch.linalg.solve(root.T, gradient[is_free])
    step = torch.zeros_like(weights)
    step[is_free] = min_step + torch.from_numpy(nnls(root.numpy(), target.numpy(), maxiter=1000)[0])
    return step
