"""The interface between a method and the trainer: `Method`, its configs, and the data that it receives."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from ..ops.validation import check_backend
from .optimizers import build_adam, step_optimizers
from .search import SearchTrial, Settings
from .targets import ClassificationTarget, Target

UNSEEN_DOMAIN_BATCH_SIZE = 256  # rows per forward pass in `Method.predict_unseen_domain`


class Batch(NamedTuple):
    """The input of one training step: `n` rows from each of several domains, with the labelled blocks first.

    A domain may have several blocks, or none. In adaptation at least one block is unlabelled.

    Attributes:
        x: Inputs, [blocks, n, ...].
        y: Encoded labels of the labelled blocks, [labelled_blocks, n]. Target labels never enter a batch.
        domain: Domain indices, [blocks, n], constant within a block.
    """

    x: Tensor
    y: Tensor
    domain: Tensor


class FullBatch(NamedTuple):
    """Every training row, labelled or not, for a method that is fitted without gradient steps.

    Attributes:
        x: Inputs as `Method.encoder` takes them, [rows, features].
        y: Encoded labels, [rows], meaningful only where `is_labelled`.
        domain: Domain indices, [rows].
        is_labelled: Boolean mask, [rows].
        sample_weight: Non-negative weights, [rows], or None if all are equal.
    """

    x: Tensor
    y: Tensor
    domain: Tensor
    is_labelled: Tensor
    sample_weight: Tensor | None = None


@dataclass(frozen=True)
class Spec:
    """What a method may know about its task. Domains are indexed with the sources first.

    Attributes:
        class_counts: Labelled row counts, [source_count, class_count]. Regression has a single column.
        distances: Edge counts between the taxonomy's leaves, [domain_count, domain_count]. None in generalization.
        target: The kind of label.
    """

    class_counts: Tensor
    distances: Tensor | None = None
    target: Target = ClassificationTarget()

    @property
    def source_count(self) -> int:
        return self.class_counts.shape[0]

    @property
    def domain_count(self) -> int:
        """The number of domains that training sees. As a domain index, it stands for any other domain."""
        return self.source_count if self.distances is None else len(self.distances)

    @property
    def class_count(self) -> int:
        """The number of outputs per row, which is 1 in regression."""
        return self.class_counts.shape[1]

    @property
    def is_linked_class(self) -> Tensor:
        """Boolean mask, [class_count], of the classes that exactly one source holds."""
        return (self.class_counts > 0).sum(0) == 1


class Task(Protocol):
    """The training data, as `Method.prepare` receives it."""

    def get_full_batch(self) -> FullBatch:
        """Return every training row, on the method's device."""


@dataclass(frozen=True)
class BaseConfig:
    """The settings of every method. `--set` names these fields and those that subclasses add.

    Attributes:
        steps: The number of training steps.
        batch_size: Rows per domain in a step.
        lr: The learning rate.
        weight_decay: The optimizer's weight decay.
        width: The hidden width of the networks that read feature vectors.
        amp: Run image backbones in bfloat16 where the hardware supports it.
        graph: On CUDA, capture the step as a graph and replay it.
        backend: The implementation of the pairwise losses: "auto", "kernel" or "torch".
    """

    steps: int = 5001
    batch_size: int = 32
    lr: float = 5e-5
    weight_decay: float = 0.0
    width: int = 128
    amp: bool = True
    graph: bool = True
    backend: str = "auto"

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if type(value) in (int, float) and not 0 <= value < math.inf:
                raise ValueError(f"{field.name} must be finite and not negative, got {value}")
            if field.name in ("steps", "batch_size", "lr", "width", "temperature") and value == 0:
                raise ValueError(f"{field.name} must be positive, got {value}")
        check_backend(self.backend)

    @classmethod
    def sample_search_space(cls, trial: SearchTrial) -> Settings:
        """Return the settings of one `trial` of a random search. Subclasses add theirs to the result of `super()`."""
        return {}


@dataclass(frozen=True)
class GeneralizationConfig(BaseConfig):
    """The settings of the domain generalization methods.

    Attributes:
        dropout: The dropout probability on the encoder's output.
        eval_every: Steps between validations. 0 validates the last step only.
        restyle: The fraction of images that are blended with a random convolution of themselves.
        outline: The fraction of images that are replaced by their edges.
    """

    dropout: float = 0.0
    eval_every: int = 300
    restyle: float = 0.0
    outline: float = 0.0

    @classmethod
    def sample_search_space(cls, trial: SearchTrial) -> Settings:
        lr_shift = math.log10(trial.default_lr / 5e-5)  # the paper's range is for ResNet, whose default is 5e-5
        return {
            "lr": trial.sample_log_uniform("lr", -5 + lr_shift, -3.5 + lr_shift),
            "weight_decay": trial.sample_log_uniform("weight_decay", -6, -2),
            "batch_size": int(2 ** trial.sample_uniform("batch_size", 3, 5.5)),
            "dropout": trial.sample_choice("dropout", 0.0, 0.1, 0.5),
        }


class Method(nn.Module):
    """An encoder and a linear predictor, trained on the labelled rows. Subclasses override what differs.

    Args:
        encoder: Maps inputs [blocks, n, ...] to features [blocks, n, width].
        width: The encoder's output width.
        spec: The task's classes and domains.
        config: An instance of the class's `Config`.

    Attributes:
        spec_type: The class of `spec`, whose fields a saved model stores.
        version: Raised whenever the method's results change, so that stored runs are repeated.
        supports_regression: Whether the method accepts a `RegressionTarget`.
        supports_sample_weight: Whether the method honours sample weights. Batches are sampled in proportion to them,
            so this holds for any method that learns from batches alone.
        chosen: What the method selected while fitting, as a JSON value for the run's record.
    """

    Config: ClassVar[type[BaseConfig]] = GeneralizationConfig
    spec_type: ClassVar[type[Spec]] = Spec
    version: ClassVar[int] = 1
    supports_regression: ClassVar[bool] = False
    supports_sample_weight: ClassVar[bool] = False
    chosen: Any = None

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: BaseConfig) -> None:
        super().__init__()
        self.spec = spec
        self.config = config
        self.encoder = encoder
        self.classifier: nn.Module = nn.Linear(width, spec.class_count)

    @property
    def device(self) -> torch.device:
        """The device that holds the method's tensors."""
        return next(itertools.chain(self.parameters(), self.buffers())).device

    def encode(self, x: Tensor, domain: Tensor) -> Tensor:
        """Map inputs `x` [blocks, n, ...] of the domains `domain` [blocks, n] to features [blocks, n, width]."""
        features = self.encoder(x)
        if isinstance(self.config, GeneralizationConfig):
            return F.dropout(features, self.config.dropout, self.training)
        return features

    def classify(self, features: Tensor, domain: Tensor) -> Tensor:
        """Map `features` [blocks, n, width] to outputs [blocks, n, class_count]."""
        return self.classifier(features)

    def forward(self, x: Tensor, domain: Tensor) -> Tensor:
        """Map inputs [blocks, n, ...] to logits, or to standardised values, [blocks, n, class_count]."""
        return self.classify(self.encode(x, domain), domain)

    @torch.no_grad()
    def predict_unseen_domain(self, x: Tensor, path: Sequence[str] | None = None) -> Tensor:
        """Predict all rows of one domain that training never saw, without changing any state.

        Args:
            x: Inputs as `encoder` takes them, [rows, ...].
            path: The names of the domain's groups, outermost first, if they are known.

        Returns:
            Outputs [rows, class_count]. By default, those of `forward` for the domain index `spec.domain_count`.
        """
        domain = torch.full((len(x),), self.spec.domain_count, device=x.device)
        chunks = zip(x.split(UNSEEN_DOMAIN_BATCH_SIZE), domain.split(UNSEEN_DOMAIN_BATCH_SIZE), strict=True)
        return torch.cat([self(inputs[None], indices[None])[0] for inputs, indices in chunks])

    def prepare(self, task: Task) -> None:
        """Read the training data once, before the first step. A method without optimizers is fitted here."""

    def compute_task_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return the mean loss of the labelled blocks of `outputs` [blocks, n, class_count] against a batch's `y`."""
        return self.spec.target.compute_loss(outputs[: len(y)], y).mean()

    def loss(self, batch: Batch) -> Tensor:
        """Return the scalar objective that the default `step` minimises."""
        return self.compute_task_loss(self(batch.x, batch.domain), batch.y)

    def step(self, batch: Batch) -> dict[str, Tensor]:
        """Perform one update. Returns detached scalars on the device, with the main loss first."""
        loss = self.loss(batch)
        step_optimizers((self.optimizers, loss))
        return {"loss": loss.detach()}

    @functools.cached_property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers, built on first use, when the method is already on its device."""
        return [build_adam(self.parameters(), self.config.lr, self.config.weight_decay)]

    def get_loss_backend(self) -> str | None:
        """Return the implementation of the method's pairwise loss, "kernel" or "torch", or None if it has none."""
        return None


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    """Return one loss per labelled row, [labelled_blocks, n], for `logits` [blocks, n, classes] and a batch's `y`."""
    return ClassificationTarget().compute_loss(logits[: len(y)], y)
