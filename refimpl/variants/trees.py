"""The tree-ensemble baselines: scikit-learn's extra trees and histogram-based gradient boosting."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..method import Spec
from .forest import Forest, fit_extra_trees, fit_gradient_boosting
from .linear import SklearnBaseline

MIN_PROBABILITY = 1e-12  # keeps the logits finite


class TreeBaseline(SklearnBaseline):
    """A baseline whose classifier is a `Forest`."""

    classifier: Forest

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: SklearnBaseline.Config) -> None:
        super().__init__(encoder, width, spec, config)
        self.classifier = Forest(spec.class_count)

    def balance_weights(self, y: Tensor, sample_weight: Tensor | None) -> Tensor | None:
        """Return `sample_weight` [rows], rescaled to equal totals for the classes in `y` if the config asks for it."""
        if self.is_regression or not self.config.balanced:
            return sample_weight
        weights = torch.ones(len(y), device=y.device) if sample_weight is None else sample_weight
        balanced_weights = (weights / y.bincount(weights)[y]).nan_to_num()
        return balanced_weights * weights.sum() / balanced_weights.sum()


class ExtraTrees(TreeBaseline):
    """Extremely randomised trees (Geurts et al., 2006), with at least three rows in a leaf."""

    @dataclass(frozen=True)
    class Config(SklearnBaseline.Config):
        """
        Attributes:
            tree_count: The number of trees.
            max_features: The fraction of the features that each split tries.
        """

        tree_count: int = 200
        max_features: float = 0.4

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.tree_count < 1:
                raise ValueError(f"tree_count must be positive, got {self.tree_count}")
            if not 0 < self.max_features <= 1:
                raise ValueError(f"max_features must be in (0, 1], got {self.max_features}")

    config: Config

    def classify(self, features: Tensor, domain: Tensor) -> Tensor:
        outputs = self.classifier(features)
        return outputs if self.is_regression else outputs.clamp(min=MIN_PROBABILITY).log()

    def fit_classifier(self, x: Tensor, y: Tensor, sample_weight: Tensor | None) -> None:
        fit_extra_trees(
            self.classifier,
            x,
            y,
            self.balance_weights(y, sample_weight),
            tree_count=self.config.tree_count,
            max_features=self.config.max_features,
        )


class Boosting(TreeBaseline):
    """Histogram-based gradient boosting with scikit-learn's defaults."""

    @dataclass(frozen=True)
    class Config(SklearnBaseline.Config):
        """
        Attributes:
            round_count: The maximum number of boosting rounds. Each adds one tree per class.
        """

        round_count: int = 100

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.round_count < 1:
                raise ValueError(f"round_count must be positive, got {self.round_count}")

    config: Config

    def fit_classifier(self, x: Tensor, y: Tensor, sample_weight: Tensor | None) -> None:
        weights = self.balance_weights(y, sample_weight)
        fit_gradient_boosting(self.classifier, x, y, weights, round_count=self.config.round_count)
