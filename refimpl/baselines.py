"""The methods that FOND and TSDA are compared with. Each class can be read on its own.

Tensors are [blocks, n, ...], with one block per domain and the sources first. See `method.Batch`.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from .game import AdaptationConfig, Game, identify_domain, select_domain_submatrix
from .method import Batch, GeneralizationConfig, Method, Spec
from .method.context import prepend_context_network
from .method.networks import build_mlp
from .method.optimizers import step_optimizers
from .method.search import SearchTrial, Settings

# Domain generalization


class ERM(Method):
    """Empirical risk minimization: the task loss on the pooled sources, and nothing else."""

    supports_regression = True
    supports_sample_weight = True


class CORAL(ERM):
    """Matches the sources' feature means and covariances (Sun and Saenko, 2016)."""

    @dataclass(frozen=True)
    class Config(GeneralizationConfig):
        gamma: float = 1.0  # the weight of the penalty

        @classmethod
        def sample_search_space(cls, trial: SearchTrial) -> Settings:
            return super().sample_search_space(trial) | {"gamma": trial.sample_log_uniform("gamma", -1, 1)}

    config: Config

    def loss(self, batch: Batch) -> Tensor:
        features = self.encode(batch.x, batch.domain)
        task_loss = self.compute_task_loss(self.classifier(features), batch.y)
        return task_loss + self.config.gamma * compute_coral_penalty(features)


def compute_coral_penalty(features: Tensor) -> Tensor:
    """Return the mean squared difference of means and covariances over pairs of sources, for [sources, n, width]."""
    source_count, batch_size, width = features.shape
    if source_count < 2 or batch_size < 2:
        raise ValueError(
            "CORAL requires source_count >= 2 and batch_size >= 2, "
            f"got source_count={source_count}, batch_size={batch_size}"
        )
    mean = features.mean(1, keepdim=True)
    centered = (features - mean).flatten(0, 1)
    # The inner products of the covariance matrices follow from the rows' Gram matrix, which is far smaller.
    squared_gram = (centered @ centered.T).square().view(source_count, batch_size, source_count, batch_size)
    products = squared_gram.sum((1, 3)) / ((batch_size - 1) * width) ** 2
    # The mean squared difference over pairs of sources is twice the variance across sources.
    mean_variance = mean.var(0).mean()
    # The backward of `trace` reads its gradient on the host, which a CUDA graph cannot capture.
    covariance_variance = (products.diagonal().sum() - products.sum() / source_count) / (source_count - 1)
    return 2 * (mean_variance + covariance_variance)


class MLDG(ERM):
    """First-order meta-learning: an update on one source must also help another (Li et al., 2018)."""

    @dataclass(frozen=True)
    class Config(GeneralizationConfig):
        beta: float = 1.0  # the weight of the meta-test loss
        n_meta_test: int = 2  # meta-test sources per step; at most all but one are used

        @classmethod
        def sample_search_space(cls, trial: SearchTrial) -> Settings:
            return super().sample_search_space(trial) | {
                "beta": trial.sample_log_uniform("mldg", -1, 1),
                "n_meta_test": trial.sample_choice("n_meta_test", 1, 2),
            }

    config: Config

    def step(self, batch: Batch, source_order: Tensor | None = None) -> dict[str, Tensor]:
        """Perform one update. `source_order` [sources] lists the meta-train sources first, and is random by default."""
        config = self.config
        source_count = len(batch.y)
        test_count = min(config.n_meta_test, source_count - 1)
        if test_count < 1:
            raise ValueError(
                "MLDG requires source_count >= 2 and n_meta_test >= 1, "
                f"got source_count={source_count}, n_meta_test={config.n_meta_test}"
            )
        train_count = source_count - test_count
        if source_order is None:
            source_order = torch.rand(source_count, device=batch.y.device).argsort()
        weights: dict[str, Tensor] = {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

        def compute_source_loss(index: int, weights: dict[str, Tensor]) -> Tensor:
            x, y, domain = (tensor[source_order[index : index + 1]] for tensor in batch)
            return self.compute_task_loss(functional_call(self, weights, (x, domain)), y)

        self.zero_grad()
        total_loss = torch.zeros((), device=batch.y.device)
        for index in range(train_count):
            train_loss = compute_source_loss(index, weights)
            gradients = torch.autograd.grad(train_loss, list(weights.values()), materialize_grads=True)
            updated_weights = {}
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
                direction = gradient.add(weight.detach(), alpha=config.weight_decay)
                # This is the first step of a new Adam optimizer.
                updated_weights[name] = weight.sub(direction / (direction.abs() + 1e-8), alpha=config.lr)
                weight.backward(gradient / source_count)
            test_loss = config.beta * compute_source_loss(train_count + index % test_count, updated_weights)
            (test_loss / source_count).backward()
            total_loss = total_loss + (train_loss + test_loss).detach() / source_count
        self.optimizers[0].step()
        return {"loss": total_loss}


class ARM(ERM):
    """Gives each input an extra channel that summarises eight inputs of its domain (Zhang et al., 2021)."""

    @dataclass(frozen=True)
    class Config(GeneralizationConfig):
        batch_size: int = 8
        train_context: bool = False  # DomainBed, and so FOND's table, leaves the context network untrained

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: Config) -> None:
        encoder = prepend_context_network(encoder, amp=config.amp, trainable=config.train_context)
        super().__init__(encoder, width, spec, config)


class SelfReg(Method):
    """Pulls features and logits toward those of other rows of the same class (Kim et al., 2021)."""

    @dataclass(frozen=True)
    class Config(GeneralizationConfig):
        train_head: bool = False  # DomainBed, and so FOND's table, leaves the projection head untrained

    supports_sample_weight = True

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: Config) -> None:
        super().__init__(encoder, width, spec, config)
        layers: list[nn.Module] = []
        for in_features, out_features in [(width, 2 * width), (2 * width, 2 * width), (2 * width, width)]:
            layers += [nn.Linear(in_features, out_features), nn.BatchNorm1d(out_features), nn.ReLU()]
        self.head = nn.Sequential(*layers[:-1]).requires_grad_(config.train_head)

    def sample_mixup(self, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return a Beta(1/2, 1/2) weight, and two permutations [rows] that keep each row in its class `y` [rows]."""
        rank_by_class = y.argsort(stable=True).argsort()
        sort_keys = (y << 31) + torch.randint(1 << 31, (2, len(y)), device=y.device)
        first_partner, second_partner = sort_keys.argsort(1)[:, rank_by_class]
        mixup_weight = torch.sin(math.pi / 2 * torch.rand((), device=y.device)).square()
        return mixup_weight, first_partner, second_partner

    def loss(self, batch: Batch) -> Tensor:
        features = self.encode(batch.x, batch.domain).flatten(0, 1)
        y = batch.y.flatten()
        logits = self.classifier(features)
        projections = self.head(features)
        mixup_weight, first_partner, second_partner = self.sample_mixup(y)

        def compute_dissimilarity(weight: Tensor | float) -> Tensor:
            mixed_logits = weight * logits[first_partner] + (1 - weight) * logits[second_partner]
            mixed_projections = weight * projections[first_partner] + (1 - weight) * projections[second_partner]
            return F.mse_loss(logits, mixed_logits) + 0.3 * F.mse_loss(features, mixed_projections)

        task_loss = F.cross_entropy(logits, y)
        penalty = mixup_weight * compute_dissimilarity(1.0) + (1 - mixup_weight) * compute_dissimilarity(mixup_weight)
        return task_loss + task_loss.detach().clamp(max=1) * penalty


class CAD(Method):
    """A contrastive bottleneck: a row's neighbours should come from other domains (Ruan et al., 2022)."""

    @dataclass(frozen=True)
    class Config(GeneralizationConfig):
        lambda_cad: float = 0.1  # the weight of the bottleneck
        temperature: float = 0.1

        @classmethod
        def sample_search_space(cls, trial: SearchTrial) -> Settings:
            return super().sample_search_space(trial) | {
                "lambda_cad": trial.sample_choice("lambda_cad", 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0),
                "temperature": trial.sample_choice("cad", 0.05, 0.1),
            }

    supports_sample_weight = True
    config: Config

    def loss(self, batch: Batch) -> Tensor:
        features = self.encode(batch.x, batch.domain)
        task_loss = self.compute_task_loss(self.classifier(features), batch.y)
        if len(features) == 1:
            return task_loss
        bottleneck = compute_cad_bottleneck(
            features.flatten(0, 1), batch.y.flatten(), batch.domain.flatten(), self.config.temperature
        )
        return task_loss + self.config.lambda_cad * bottleneck


def compute_cad_bottleneck(features: Tensor, y: Tensor, domain: Tensor, temperature: float) -> Tensor:
    """Return CAD's bottleneck for `features` [rows, width], averaged over the rows that share their class `y`."""
    similarities = features @ features.T / temperature
    is_self = torch.eye(len(features), dtype=torch.bool, device=features.device)
    all_rows_lse = similarities.masked_fill(is_self, -math.inf).logsumexp(1)
    other_domains_lse = similarities.masked_fill(domain[:, None] == domain, -math.inf).logsumexp(1)
    has_positive = (y[:, None] == y).sum(1) > 1
    total = torch.where(has_positive, all_rows_lse - other_domains_lse, 0).sum()
    return temperature / 0.07 * total / has_positive.sum().clamp(min=1)


class Transfer(ERM):
    """Shrinks the loss gap between sources under the worst predictor near the current one (Zhang et al., 2021)."""

    @dataclass(frozen=True)
    class Config(GeneralizationConfig):
        lambda_gap: float = 1.0  # the weight of the gap
        delta: float = 2.0  # the largest distance of the adversary from the predictor
        inner_steps: int = 10  # gradient ascent steps of the adversary
        lr_d: float = 1e-3  # the adversary's learning rate

        @classmethod
        def sample_search_space(cls, trial: SearchTrial) -> Settings:
            return super().sample_search_space(trial) | {
                "lambda_gap": trial.sample_log_uniform("lambda_gap", -2, 1),
                "delta": trial.sample_uniform("delta", 0.1, 3),
                "inner_steps": trial.sample_choice("inner_steps", 1, 2, 5),
                "lr_d": trial.sample_log_uniform("lr_d", -4.5, -2.5),
            }

    config: Config
    adversary: Tensor

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: Config) -> None:
        super().__init__(encoder, width, spec, config)
        self.register_buffer("adversary", self.get_classifier_matrix())

    def get_classifier_matrix(self) -> Tensor:
        """Return the predictor's weight and bias as one detached matrix, [class_count, width + 1]."""
        weight, bias = self.classifier.parameters()
        return torch.cat([weight, bias[:, None]], 1).detach()

    def compute_gap(self, features: Tensor, y: Tensor, adversary: Tensor) -> Tensor:
        """Return the weighted range of the sources' losses under the predictor matrix `adversary`."""
        outputs = F.linear(features, adversary[:, :-1], adversary[:, -1])
        source_losses = self.spec.target.compute_loss(outputs, y).mean(1)
        return self.config.lambda_gap * (source_losses.amax() - source_losses.amin())

    def step(self, batch: Batch) -> dict[str, Tensor]:
        losses = super().step(batch)
        gap = self.compute_gap(self.encode(batch.x, batch.domain), batch.y, self.adversary)
        step_optimizers((self.optimizers[0], gap))
        with torch.no_grad():
            features = self.encoder(batch.x)
        center = self.get_classifier_matrix()
        adversary = center
        for _ in range(self.config.inner_steps):  # projected gradient ascent
            adversary = adversary.detach().requires_grad_()
            gap = self.compute_gap(F.dropout(features, self.config.dropout), batch.y, adversary)
            (gradient,) = torch.autograd.grad(gap, adversary)
            offset = (adversary + self.config.lr_d * gradient - center).detach()
            adversary = center + offset * (self.config.delta / offset.norm().clamp(min=1e-30)).clamp(max=1)
        self.adversary.copy_(adversary)
        return losses | {"gap": gap.detach()}


# Domain adaptation


class SourceOnly(Game):
    """The encoder and the predictor, trained on the sources without a discriminator."""

    supports_regression = True


class DANN(Game):
    """The encoder hides which of the N domains a row is from (Ganin et al., 2016)."""

    supports_regression = True

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: AdaptationConfig) -> None:
        super().__init__(encoder, width, spec, config)
        self.discriminator = self.build_head(spec.domain_count)

    def play(self, e: Tensor, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        discriminator_loss = identify_domain(self.discriminator(e), batch.domain)
        return discriminator_loss, -self.config.lambda_d * discriminator_loss


class CDANN(Game):
    """DANN with a discriminator that also sees the predicted probabilities (Zhao et al., 2017)."""

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: AdaptationConfig) -> None:
        super().__init__(encoder, width, spec, config)
        self.discriminator = build_mlp(config.width + spec.class_count, config.width, spec.domain_count)

    def play(self, e: Tensor, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([e, logits.detach().softmax(-1)], -1)
        discriminator_loss = identify_domain(self.discriminator(inputs), batch.domain)
        return discriminator_loss, -self.config.lambda_d * discriminator_loss


class ADDA(Game):
    """The encoder makes targets resemble sources (Tzeng et al., 2017), in one stage with one encoder."""

    supports_regression = True

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: AdaptationConfig) -> None:
        super().__init__(encoder, width, spec, config)
        self.discriminator = self.build_head(1)

    def play(self, e: Tensor, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        source_logits, target_logits = self.discriminator(e).tensor_split([len(batch.y)])
        discriminator_loss = F.softplus(-source_logits).mean() + F.softplus(target_logits).mean()
        return discriminator_loss, self.config.lambda_d * F.softplus(-target_logits).mean()


class MDD(Game):
    """A second predictor agrees with the first on the sources and disagrees on the targets (Zhang et al., 2019)."""

    @dataclass(frozen=True)
    class Config(AdaptationConfig):
        margin: float = 4.0  # the weight of the sources' term relative to the targets'

    config: Config

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: Config) -> None:
        super().__init__(encoder, width, spec, config)
        self.discriminator = self.build_head(spec.class_count)

    def play(self, e: Tensor, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        agreement = self.discriminator(e).softmax(-1).gather(-1, logits.argmax(-1, keepdim=True))
        source_agreement, target_agreement = agreement.tensor_split([len(batch.y)])
        # The epsilons bound a loss that the encoder maximises.
        source_term = self.config.margin * (source_agreement + 1e-4).log().mean()
        target_term = (1 - target_agreement + 1e-10).log().mean()
        discriminator_loss = -(source_term + target_term) / (self.config.margin + 1)
        return discriminator_loss, -self.config.lambda_d * discriminator_loss


class GRDA(Game):
    """The encoder hides which domains are neighbours in a graph (Xu et al., 2022)."""

    @dataclass(frozen=True)
    class Config(AdaptationConfig):
        radius: float = 0.5  # domains are adjacent up to this fraction of the largest distance

    supports_regression = True
    adjacency: Tensor

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: Config) -> None:
        super().__init__(encoder, width, spec, config)
        self.discriminator = self.build_head(2)
        min_distance = float(self.distances.where(self.distances > 0, 1).min())
        self.register_buffer("adjacency", self.distances <= max(config.radius, min_distance), persistent=False)

    def play(self, e: Tensor, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        node_embeddings = self.discriminator(e).transpose(0, 1)
        adjacency = select_domain_submatrix(self.adjacency, batch)
        edge_logits = node_embeddings @ node_embeddings.mT  # [n, blocks, blocks]
        pair_losses = F.softplus(torch.where(adjacency, -edge_logits, edge_logits)).mean(0)

        def average_pairs(mask: Tensor) -> Tensor:
            pairs = mask.triu(1)
            return torch.where(pairs, pair_losses, 0).sum() / pairs.sum().clamp(min=1)

        discriminator_loss = len(e) / 2 * (average_pairs(adjacency) + average_pairs(~adjacency))
        return discriminator_loss, -self.config.lambda_d * discriminator_loss
