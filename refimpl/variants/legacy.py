"""Inference for models saved by version 1 of `tsda+`. Attribute names are the keys of their state dicts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..baselines import SourceOnly
from ..game import AdaptationConfig
from ..method import BaseConfig, Method, Spec
from ..method.networks import DomainStandardizer

PREDICTOR_COUNT = 6
MAX_COMPONENT_COUNT = 32


class _GaussianMixture(nn.Module):
    axes: Tensor
    bases: Tensor
    means: Tensor
    biases: Tensor

    def __init__(self, width: int, spec: Spec) -> None:
        super().__init__()
        component_count = min(width, MAX_COMPONENT_COUNT)
        self.register_buffer("axes", torch.zeros(width, component_count))
        self.register_buffer("bases", torch.zeros(spec.class_count, component_count, component_count))
        self.register_buffer("means", torch.zeros(spec.domain_count, spec.class_count, component_count))
        self.register_buffer("biases", torch.zeros(spec.domain_count, spec.class_count))

    def forward(self, x: Tensor, domain: Tensor) -> Tensor:
        residuals = torch.einsum("...ck,ckl->...cl", (x @ self.axes)[..., None, :] - self.means[domain], self.bases)
        return self.biases[domain] - residuals.square().sum(-1) / 2


class _Ensemble(nn.Module):
    share_biases: Tensor

    def __init__(self, width: int, spec: Spec, hidden_width: int) -> None:
        super().__init__()
        network_config = AdaptationConfig(width=hidden_width)
        self.by_domain = DomainStandardizer(spec.domain_count, width)
        self.walk = _GaussianMixture(width, spec)
        self.lines = nn.ModuleList(nn.Linear(width, spec.class_count) for _ in range(2))
        self.networks = nn.ModuleList(SourceOnly(nn.Identity(), width, spec, network_config) for _ in range(2))
        self.register_buffer("share_biases", torch.zeros(spec.domain_count, spec.class_count))

    def forward(self, x: Tensor, domain: Tensor) -> Tensor:
        """Return each predictor's logits, [blocks, n, classes, PREDICTOR_COUNT]."""
        views = (x, self.by_domain(x, domain))
        logits = [layer(view) for layer, view in zip(self.lines, views, strict=True)]
        logits += [network(view, domain) for network, view in zip(self.networks, views, strict=True)]
        return torch.stack([*logits, logits[0] + self.share_biases[domain], self.walk(x, domain)], -1)


class TSDAPlusV1(Method):
    """A weighted sum of six predictors' logits. It cannot be trained."""

    @dataclass(frozen=True)
    class Config(BaseConfig):
        """The stored settings, of which only `width` affects inference."""

        misfit: float = 2.0
        clusters: bool = True
        by_domain: bool = True
        networks: bool = True
        class_shares: bool = True
        check_tree: bool = True
        stress: bool = True

    weights: Tensor

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: Config) -> None:
        super().__init__(encoder, width, spec, config)
        self.classifier = _Ensemble(width, spec, config.width)
        self.register_buffer("weights", torch.zeros(PREDICTOR_COUNT))

    def classify(self, features: Tensor, domain: Tensor) -> Tensor:
        return (self.classifier(features, domain) * self.weights).sum(-1)

    def predict_unseen_domain(self, x: Tensor, path: Sequence[str] | None = None) -> Tensor:
        raise ValueError(
            "this tsda+ model was saved by refimpl 0.3 and predicts only the domains that it was trained with: "
            "train it again to predict a new domain"
        )
