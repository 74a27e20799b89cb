"""The networks and the adversarial update that TSDA and its baselines share."""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from .method import BaseConfig, Batch, Method, Spec, cross_entropy
from .method.networks import DomainConditionedMLP, build_mlp
from .method.optimizers import build_adam, set_learning_rate, step_optimizers
from .method.search import SearchTrial, Settings
from .taxonomy import embed


@dataclass(frozen=True)
class AdaptationConfig(BaseConfig):
    """The settings of the adversarial adaptation methods.

    Attributes:
        lr: The initial learning rate, which decays linearly to 0.
        lr_d: The discriminator's initial learning rate, with the same decay.
        lambda_d: The weight of the discriminator's loss in the encoder's objective.
    """

    steps: int = 400
    batch_size: int = 16
    lr: float = 1e-2
    lr_d: float = 1e-2
    weight_decay: float = 0.1
    width: int = 64
    lambda_d: float = 0.3

    @classmethod
    def sample_search_space(cls, trial: SearchTrial) -> Settings:
        exponent = math.log10(trial.default_lr)
        return {
            "lr": trial.sample_log_uniform("lr", exponent - 0.7, exponent + 0.3),
            "lr_d": trial.sample_log_uniform("lr_d", exponent - 0.7, exponent + 0.3),
            "lambda_d": trial.sample_log_uniform("lambda_d", -1, 0),
        }


class Game(Method):
    """An encoder e = f(x, z_u) of an input and its domain's embedding, and a predictor.

    A subclass sets `self.discriminator` and implements `play`. Without a discriminator this is Source-Only.
    The arguments are those of `Method`, and `spec.distances` is required.

    Attributes:
        distances: The taxonomy's distances divided by the largest, [domain_count, domain_count].
        embedding: The domain embeddings z, [domain_count, embedding_dim].
        steps_done: The step counter, a buffer so that CUDA graphs update it and checkpoints hold it.
    """

    Config: ClassVar[type[BaseConfig]] = AdaptationConfig
    supports_sample_weight = True

    config: AdaptationConfig
    distances: Tensor
    embedding: Tensor
    steps_done: Tensor
    discriminator: nn.Module

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: AdaptationConfig) -> None:
        if spec.distances is None:
            raise ValueError("adaptation needs a taxonomy of the domains: pass --taxonomy TREE.nwk")
        super().__init__(encoder, config.width, spec, config)
        self.register_buffer("distances", spec.distances.float() / spec.distances.max(), persistent=False)
        self.register_buffer("embedding", embed(spec.distances))
        self.register_buffer("steps_done", torch.zeros(()))
        self.join = DomainConditionedMLP(width, self.embedding.shape[1], config.width)

    def build_head(self, output_dim: int) -> nn.Module:
        """Build a discriminator or a taxonomist, from encodings [..., config.width] to [..., output_dim]."""
        return build_mlp(self.config.width, self.config.width, output_dim)

    def encode(self, x: Tensor, domain: Tensor) -> Tensor:
        embedding = F.pad(self.embedding, (0, 0, 0, 1))  # an unseen domain has the zero embedding
        return self.join(self.encoder(x), embedding[domain[:, :1]])

    def play(self, e: Tensor, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the discriminator's loss, and the term that all other networks add to the predictor's loss.

        Args:
            e: The encodings of `batch`, [blocks, n, config.width].
            logits: The predictor's outputs, [blocks, n, class_count].
            batch: The step's batch.
        """
        raise NotImplementedError(f"{type(self).__name__} has a discriminator, so it must implement play")

    def loss(self, batch: Batch) -> Tensor:
        labelled_blocks = len(batch.y)
        return super().loss(Batch(batch.x[:labelled_blocks], batch.y, batch.domain[:labelled_blocks]))

    def step(self, batch: Batch) -> dict[str, Tensor]:
        warmup_factor = self._step_schedules()
        if not hasattr(self, "discriminator"):
            return super().step(batch)
        e = self.encode(batch.x, batch.domain)
        logits = self.classifier(e)
        predictor_loss = self.compute_task_loss(logits, batch.y)
        discriminator_loss, adversarial_loss = self.play(e, logits, batch)
        model_optimizer, discriminator_optimizer = self.optimizers
        step_optimizers(
            (discriminator_optimizer, discriminator_loss),
            (model_optimizer, predictor_loss + warmup_factor * adversarial_loss),
        )
        return {
            "predictor": predictor_loss.detach(),
            "discriminator": discriminator_loss.detach(),
            "adversarial": adversarial_loss.detach(),
        }

    def _step_schedules(self) -> Tensor:
        """Set this step's learning rates. Returns the adversarial weight, which reaches 1 after a third of the run."""
        remaining_fraction = (1 - self.steps_done / self.config.steps).clamp(min=0)
        for optimizer, initial_lr in zip(self.optimizers, (self.config.lr, self.config.lr_d), strict=False):
            set_learning_rate(optimizer.param_groups[0], initial_lr * remaining_fraction)
        self.steps_done += 1
        return (3 * self.steps_done / self.config.steps).clamp(max=1)

    @functools.cached_property
    def optimizers(self) -> list[Optimizer]:
        """The model's optimizer, then the discriminator's if there is one."""
        parameter_groups = [[value for name, value in self.named_parameters() if not name.startswith("discriminator.")]]
        if hasattr(self, "discriminator"):
            parameter_groups.append(list(self.discriminator.parameters()))
        # With more momentum than beta1=0.5, the two players oscillate.
        return [
            build_adam(parameters, self.config.lr, self.config.weight_decay, beta1=0.5, decoupled_weight_decay=True)
            for parameters in parameter_groups
        ]


def identify_domain(logits: Tensor, domain: Tensor) -> Tensor:
    """Return L_d, the mean cross-entropy of `logits` [blocks, n, domain_count] against `domain` [blocks, n]."""
    return cross_entropy(logits, domain).mean()


def select_domain_submatrix(matrix: Tensor, batch: Batch) -> Tensor:
    """Return the entries of `matrix` [domain_count, domain_count] for the blocks of `batch`, as [blocks, blocks]."""
    return matrix[batch.domain[:, :1], batch.domain[:, 0]]
