"""FOND+, this project's variant of FOND: one form for pixels, and one for tables and frozen features."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..fond import FOND
from ..method import Batch, GeneralizationConfig, Method, Spec, Task
from ..method.optimizers import build_adam
from ..method.prior import DEFAULT_PRIOR_STRENGTH, compute_log_prior
from ..method.search import SearchTrial, Settings
from .linear import ABSENT_CLASS_LOGIT
from .mixed_model import CHUNK_ROW_COUNT, fit_mixed_model

FREQUENCY_COUNT = 128  # of the random Fourier features; each gives a cosine and a sine
CALIBRATION_FOLD_COUNT = 5
MAX_CALIBRATION_LOGITS = 2**21  # evaluated in each fold


class FONDPlus(FOND):
    """FOND with three changes that keep a source's style from standing for its classes.

    - In training, log p(class | source) is added to the logits, as in logit adjustment (Menon et al., 2021) and
      the restricted softmax (Li and Zhan, 2021). Validation and prediction use the plain logits.
    - Images are restyled by random convolutions, after RandConv (Xu et al., 2021), or replaced by their edges.
    - The heads have a higher learning rate than the encoder, which preserves its pretrained features.
    """

    @dataclass(frozen=True)
    class Config(FOND.Config):
        """
        Attributes:
            prior: Add the log prior to the logits in training.
            prior_strength: The largest reduction of the logit of a class that a source lacks.
            encoder_rate: The encoder's learning rate, as a multiple of `lr`.
            head_rate: The heads' learning rate, as a multiple of `lr`.
        """

        prior: bool = True
        prior_strength: float = DEFAULT_PRIOR_STRENGTH
        restyle: float = 0.5
        outline: float = 0.2
        encoder_rate: float = 0.3
        head_rate: float = 10.0
        lambda_xdom: float = 0.0  # it lowered linked accuracy on PACS Low
        lambda_fair: float = 0.0

        @classmethod
        def sample_search_space(cls, trial: SearchTrial) -> Settings:
            return GeneralizationConfig.sample_search_space(trial)  # FOND's terms stay off

    config: Config
    log_prior: Tensor

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: Config) -> None:
        super().__init__(encoder, width, spec, config)
        table = compute_log_prior(spec.class_counts, config.prior_strength)
        self.register_buffer("log_prior", table if config.prior else torch.zeros_like(table), persistent=False)

    def classify(self, features: Tensor, domain: Tensor) -> Tensor:
        logits = self.classifier(features)
        return logits + self.log_prior[domain] if self.training else logits

    def loss(self, batch: Batch) -> Tensor:
        if self.config.lambda_xdom or self.config.lambda_fair:
            return super().loss(batch)
        return Method.loss(self, batch)

    def get_loss_backend(self) -> str | None:
        return super().get_loss_backend() if self.config.lambda_xdom or self.config.lambda_fair else None

    @functools.cached_property
    def optimizers(self) -> list[Optimizer]:
        config = self.config
        head_parameters = [*self.classifier.parameters(), *self.projector.parameters()]
        return [
            build_adam(self.encoder.parameters(), config.lr * config.encoder_rate, config.weight_decay),
            build_adam(head_parameters, config.lr * config.head_rate, config.weight_decay),
        ]


class FONDPlusOnFeatures(Method):
    """FOND+ for tables and frozen features: a weighted sum of three mixed-model discriminants, in closed form."""

    @dataclass(frozen=True)
    class Config(GeneralizationConfig):
        """
        Attributes:
            source_effects: Model an offset for each source. False pools the sources.
            directions: Include the projections onto the class directions.
            curves: Include the discriminant on random Fourier features.
            linked_bonus: What a linked class's projection is raised by, in standard deviations of the noise.
        """

        source_effects: bool = True
        directions: bool = True
        curves: bool = True
        linked_bonus: float = 0.5

        @classmethod
        def sample_search_space(cls, trial: SearchTrial) -> Settings:
            return {}

    config: Config
    frequencies: Tensor

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: Config) -> None:
        super().__init__(encoder, width, spec, config)
        self.optimizers = []
        frequencies = torch.randn(width, FREQUENCY_COUNT, generator=torch.Generator().manual_seed(0))
        self.register_buffer("frequencies", frequencies * 0.7 / width**0.5)
        self.curved = nn.Linear(2 * FREQUENCY_COUNT, spec.class_count)  # the name is a key of saved models
        self.linked_fraction = float(spec.is_linked_class.float().mean())
        # With few features, several classes lie in one direction from the centre.
        self.direction_weight = width**2 / (width**2 + 32**2) if config.directions else 0.0
        # A nonlinear boundary can enclose a source, so it counts only as far as the classes are shared.
        self.fourier_weight = (1 - self.direction_weight) * (1 - self.linked_fraction) / 3 if config.curves else 0.0
        self.mean_weight = 1 - self.direction_weight - self.fourier_weight
        self.chosen = {
            "class means": round(self.mean_weight, 3),
            "class directions": round(self.direction_weight, 3),
            "curves": round(self.fourier_weight, 3),
        }

    def classify(self, features: Tensor, domain: Tensor) -> Tensor:
        logits = self.classifier(features) + self.curved(self._compute_fourier_features(features))
        novelty = (features.square().sum(-1, keepdim=True) + 10) / (features.shape[-1] + 10)  # 1 for a typical row
        return logits * novelty.clamp(min=1).rsqrt()

    @torch.no_grad()
    def prepare(self, task: Task) -> None:
        """Fit, and scale the logits to between a default and the value that is calibrated on held-out sources."""
        batch = task.get_full_batch()
        x = self.encoder(batch.x[batch.is_labelled])
        y = batch.y[batch.is_labelled]
        domain = batch.domain[batch.is_labelled]
        calibrated_scale, evidence = self._cross_validate_scale(x, y, domain)
        class_distance = self._fit_layers(x, y, domain)
        calibration_weight = evidence / (evidence + 3)
        scale = calibrated_scale**calibration_weight * min(1.6, class_distance) ** (1 - calibration_weight)
        for parameter in (*self.classifier.parameters(), *self.curved.parameters()):
            parameter.mul_(scale * 0.7**self.linked_fraction)  # no held-out source can test a linked class

    def _cross_validate_scale(self, x: Tensor, y: Tensor, domain: Tensor) -> tuple[Tensor, float]:
        """Return the logit scale at which confidence equals accuracy on held-out sources, and the evidence for it.

        A fold that tests every class adds 1 to the evidence.
        """
        scales = torch.logspace(-2, 2, 33, base=2, device=x.device)
        overconfidence = torch.zeros_like(scales)
        evidence = 0.0
        for fold in range(min(self.spec.source_count, CALIBRATION_FOLD_COUNT)):
            is_training = domain % CALIBRATION_FOLD_COUNT != fold
            test_rows = (~is_training & torch.isin(y, y[is_training])).nonzero().flatten()
            if not len(test_rows) or len(y[is_training].unique()) < 2:
                continue
            test_rows = test_rows[:: 1 + len(test_rows) * self.spec.class_count // MAX_CALIBRATION_LOGITS]
            self._fit_layers(x[is_training], y[is_training], domain[is_training])
            logits = torch.cat([self.classify(x[rows], domain[rows]) for rows in test_rows.split(CHUNK_ROW_COUNT)])
            labels = y[test_rows]
            row_weights = 1 / (labels.bincount()[labels] * self.spec.class_count)
            confidence = torch.stack([(scale * logits).softmax(1).amax(1) for scale in scales])
            overconfidence += (confidence - (logits.argmax(1) == labels).float()) @ row_weights
            evidence += float(row_weights.sum())
        return scales[overconfidence.abs().argmin()], evidence

    def _fit_layers(self, x: Tensor, y: Tensor, domain: Tensor) -> float:
        """Set the layers to logits in units of the noise. Returns the classes' mean distance from their centre."""
        if not self.config.source_effects:
            domain = torch.zeros_like(domain)
        classes = y.unique()
        linear = fit_mixed_model(x, y, domain)
        fourier = fit_mixed_model(x, y, domain, feature_map=self._compute_fourier_features)
        direction_scale = self.direction_weight * float(linear.distance.mean())
        fourier_scale = self.fourier_weight * float(fourier.distance.mean())
        class_distance = self.mean_weight * float(linear.distance.mean()) + direction_scale + fourier_scale

        direction_weight, direction_bias = linear.compute_projections()
        weight = self.mean_weight * linear.weight + direction_scale * direction_weight
        bias = self.mean_weight * linear.bias + direction_scale * direction_bias
        # Part of a linked class's direction is specific to its source, so a new domain's projections are too small.
        bias += direction_scale * self.config.linked_bonus * self.spec.is_linked_class.to(y.device)[classes]
        _set_linear_layer(self.classifier, classes, weight / class_distance, bias / class_distance)
        weight, bias = (fourier_scale * values / class_distance for values in fourier.compute_projections())
        _set_linear_layer(self.curved, classes, weight, bias)
        return class_distance

    def _compute_fourier_features(self, x: Tensor) -> Tensor:
        """Map `x` [..., width] to random Fourier features (Rahimi and Recht, 2007), [..., 2 * FREQUENCY_COUNT]."""
        angles = x @ self.frequencies
        return torch.cat([angles.cos(), angles.sin()], -1)


def _set_linear_layer(layer: nn.Module, classes: Tensor, weight: Tensor, bias: Tensor) -> None:
    """Set the outputs `classes` of `layer`, and rule out the others."""
    layer_weight, layer_bias = layer.parameters()
    layer_weight.zero_()[classes] = weight
    layer_bias.fill_(ABSENT_CLASS_LOGIT)[classes] = bias
