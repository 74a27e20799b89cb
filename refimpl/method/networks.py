"""The small networks that methods are built from. Each acts on the last dimension of its inputs."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..common.groups import sum_by_group
from ..common.outliers import find_isolated_extremes


def build_mlp(*widths: int, last_relu: bool = False) -> nn.Sequential:
    """Build linear layers from `widths[0]` to `widths[-1]`, with ReLUs between them, and after them if `last_relu`."""
    layers: list[nn.Module] = []
    for in_features, out_features in pairwise(widths):
        layers += [nn.Linear(in_features, out_features), nn.ReLU(inplace=True)]
    return nn.Sequential(*(layers if last_relu else layers[:-1]))


class DomainConditionedMLP(nn.Module):
    """The adaptation methods' encoder: two layers, of which a domain embedding scales and shifts the first (FiLM).

    A zero embedding gives the domain-agnostic network, which domain dropout trains.

    Args:
        feature_count: The width of the input.
        embedding_dim: The width of a domain embedding.
        width: The width of the hidden layer and of the output.
    """

    INPUT_NOISE_STD = 0.1
    DROPOUT = 0.2
    DOMAIN_DROPOUT = 0.3

    def __init__(self, feature_count: int, embedding_dim: int, width: int) -> None:
        super().__init__()
        self.first = nn.Linear(feature_count, width)
        self.second = nn.Linear(width, width)
        self.modulation = nn.Linear(embedding_dim, 2 * width, bias=False)
        nn.init.zeros_(self.modulation.weight)  # every domain starts with the same network
        # Adam moves every weight at the same rate, so with many inputs the first layer would change fast and overfit.
        self.input_gain = min(1.0, 20 / feature_count)
        self.embedding_gain = 0.6 * self.input_gain**0.5

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        """Map `x` [blocks, n, feature_count] and `embedding` [blocks, 1, embedding_dim] to [blocks, n, width]."""
        modulation = self.modulation(self.embedding_gain * embedding)
        if self.training:
            modulation = modulation * (torch.rand_like(x[..., :1]) >= self.DOMAIN_DROPOUT)
            x = x + self.INPUT_NOISE_STD * torch.randn_like(x)
        scale, shift = modulation.chunk(2, -1)
        hidden = F.gelu(torch.addcmul(shift, self.first(self.input_gain * x), 1 + scale))
        encoding = F.gelu(self.second(F.dropout(hidden, self.DROPOUT, self.training)))
        # Without normalisation, the encoder could raise the discriminator's loss by growing its output.
        return F.layer_norm(encoding, encoding.shape[-1:])


class Standardize(nn.Module):
    """Computes (x - mean) / std. Both tensors broadcast against the input, and are saved with the model."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean.clone())
        self.register_buffer("std", std.clone())

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std


class DomainStandardizer(nn.Module):
    """Standardises each domain by its own statistics. The input is already standardised over all domains.

    Args:
        domain_count: The number of domains.
        width: The number of features.
    """

    STD_OFFSET = 0.05  # a feature may be constant within a domain

    mean: Tensor
    std: Tensor

    def __init__(self, domain_count: int, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(domain_count, width))
        self.register_buffer("std", torch.ones(domain_count, width))

    def fit(self, x: Tensor, domain: Tensor) -> None:
        """Estimate the statistics from `x` [rows, width] and `domain` [rows]."""
        domain_count = len(self.mean)
        is_used = ~find_isolated_extremes(x, domain, domain_count)  # a no-data code must not affect other rows
        cell_counts = sum_by_group(is_used.to(x.dtype), domain, domain_count).clamp(min=1)
        self.mean = sum_by_group(x.where(is_used, 0), domain, domain_count) / cell_counts
        squared_deviations = (x - self.mean[domain]).square().where(is_used, 0)
        variance = sum_by_group(squared_deviations, domain, domain_count) / cell_counts
        self.std = variance.sqrt() + self.STD_OFFSET

    def forward(self, x: Tensor, domain: Tensor) -> Tensor:
        """Standardise `x` [..., width] by the statistics of `domain` [...]."""
        return (x - self.mean[domain]) / self.std[domain]
