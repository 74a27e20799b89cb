"""The linear baselines: logistic regression for classes, and ridge regression for values."""

__lazy_modules__ = ["sklearn.linear_model"]

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, RidgeCV
from torch import Tensor, nn

from ..method import BaseConfig, Method, Spec, Task
from ..method.networks import DomainStandardizer
from ..method.targets import RegressionTarget

ABSENT_CLASS_LOGIT = -1e4  # of a class that has no training row
RIDGE_PENALTIES = np.logspace(-1, 4, 11)
MIN_STANDARDIZATION_ROWS = 10


class SklearnBaseline(Method):
    """A scikit-learn model of the pooled labelled rows, held as tensors. Subclasses implement `fit_classifier`."""

    @dataclass(frozen=True)
    class Config(BaseConfig):
        """
        Attributes:
            balanced: Give every class the same total weight. Ignored in regression.
        """

        balanced: bool = False

    config: Config
    supports_regression = True
    supports_sample_weight = True

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: Config) -> None:
        super().__init__(encoder, width, spec, config)
        self.optimizers = []
        self.is_regression = isinstance(spec.target, RegressionTarget)

    @torch.no_grad()
    def prepare(self, task: Task) -> None:
        batch = task.get_full_batch()
        mask = batch.is_labelled
        sample_weight = None if batch.sample_weight is None else batch.sample_weight[mask]
        self.fit_classifier(self.encode(batch.x[mask], batch.domain[mask]), batch.y[mask], sample_weight)

    def fit_classifier(self, x: Tensor, y: Tensor, sample_weight: Tensor | None) -> None:
        """Fit `self.classifier` to features `x` [rows, width], labels `y` [rows] and `sample_weight` [rows]."""
        raise NotImplementedError


class Linear(SklearnBaseline):
    """Logistic regression with an L2 penalty of 1, or ridge regression, on the standardised features."""

    def fit_classifier(self, x: Tensor, y: Tensor, sample_weight: Tensor | None) -> None:
        if self.is_regression:
            fit_ridge_regression(self.classifier, x, y, sample_weight)
        else:
            fit_logistic_regression(self.classifier, x, y, sample_weight, balanced=self.config.balanced)


class LinearByDomain(Linear):
    """`Linear` after standardising each domain by all of its own rows, labelled or not."""

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: Linear.Config) -> None:
        if spec.distances is None:
            raise ValueError("linear-by-domain reads the targets' rows, so it requires an adaptation task")
        super().__init__(encoder, width, spec, config)
        self.by_domain = DomainStandardizer(spec.domain_count, width)

    def encode(self, x: Tensor, domain: Tensor) -> Tensor:
        return self.by_domain(self.encoder(x), domain)

    def prepare(self, task: Task) -> None:
        batch = task.get_full_batch()
        self.by_domain.fit(self.encoder(batch.x), batch.domain)
        super().prepare(task)

    @torch.no_grad()
    def predict_unseen_domain(self, x: Tensor, path: Sequence[str] | None = None) -> Tensor:
        if len(x) < MIN_STANDARDIZATION_ROWS:
            raise ValueError(
                f"linear-by-domain standardises a new domain by its own rows, and requires at least "
                f"{MIN_STANDARDIZATION_ROWS} of them in one call, got {len(x)}; linear and tsda+ accept any number"
            )
        features = self.encoder(x)
        domain = torch.zeros(len(x), dtype=torch.int64, device=x.device)
        standardizer = DomainStandardizer(1, features.shape[1]).to(x.device)
        standardizer.fit(features, domain)
        return self.classifier(standardizer(features, domain))


def to_numpy(tensor: Tensor | None) -> np.ndarray | None:
    """Convert an optional tensor to a float64 array."""
    return None if tensor is None else tensor.cpu().double().numpy()


def fit_logistic_regression(
    layer: nn.Module,
    x: Tensor,
    y: Tensor,
    sample_weight: Tensor | None = None,
    *,
    alpha: float = 1.0,
    balanced: bool = False,
    tolerance: float = 1e-4,
) -> None:
    """Set the parameters of a linear layer by logistic regression. A class without rows is never predicted.

    Args:
        layer: An `nn.Linear(features, class_count)`.
        x: Features, [rows, features].
        y: Class indices, [rows].
        sample_weight: Weights, [rows].
        alpha: The strength of the L2 penalty.
        balanced: Give every class the same total weight.
        tolerance: The solver's stopping tolerance.
    """
    weight, bias = (torch.zeros_like(parameter, device="cpu") for parameter in layer.parameters())
    present_classes = y.unique().cpu()
    bias.fill_(ABSENT_CLASS_LOGIT)
    bias[present_classes] = 0
    if len(present_classes) > 1:
        class_weight = "balanced" if balanced else None
        model = LogisticRegression(alpha=alpha, max_iter=1000, tol=tolerance, class_weight=class_weight)
        model.fit(to_numpy(x), y.cpu().numpy(), to_numpy(sample_weight))
        fitted_classes = present_classes[-len(model.coef_) :]  # of two classes, only the second has coefficients
        weight[fitted_classes] = torch.tensor(model.coef_).to(weight)
        bias[fitted_classes] = torch.tensor(model.intercept_).to(bias)
    layer.load_state_dict({"weight": weight, "bias": bias})


def fit_ridge_regression(layer: nn.Module, x: Tensor, y: Tensor, sample_weight: Tensor | None = None) -> None:
    """Set the parameters of a linear layer by ridge regression, with the penalty of least leave-one-out error.

    Args:
        layer: An `nn.Linear(features, 1)`.
        x: Features, [rows, features].
        y: Values, [rows].
        sample_weight: Weights, [rows].
    """
    weight = torch.zeros(1, x.shape[1])
    bias = y[:1]
    if len(x) > 1:
        model = RidgeCV(RIDGE_PENALTIES).fit(to_numpy(x), to_numpy(y), to_numpy(sample_weight))
        weight = torch.tensor(model.coef_)[None]
        bias = torch.tensor([model.intercept_])
    layer.load_state_dict({"weight": weight, "bias": bias})
