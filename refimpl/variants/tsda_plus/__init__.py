"""TSDA+, this project's method for grouped tables: an ensemble that adapts as far as held-out sources support."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...method import BaseConfig, Method, Spec, Task
from ...method.targets import RegressionTarget
from ..forest import ResizableModule
from .ensemble import (
    MAX_ADAPTED_CLASS_COUNT,
    MAX_STATISTICS_ROWS,
    PREDICTOR_COUNT,
    TERMS,
    DomainStatistics,
    Ensemble,
    compute_moments,
)
from .mixture import is_taxonomy_informative
from .policy import AdaptationPolicy
from .rows import Rows, replace_outliers
from .stacking import Stack
from .terms import INFERENCE_BATCH_SIZE, SourceSummary, compute_terms, summarize_sources
from .validation import cross_validate

MIN_SOURCE_LABELS = 50  # a domain is a source if it has this many labels, or labels for half of its rows


class DomainModel(NamedTuple):
    """All that is specific to each domain: `statistics`, term `weights` [domains, terms], `bias` [domains, outputs]."""

    statistics: DomainStatistics
    weights: Tensor
    bias: Tensor


class TensorStore(ResizableModule):
    """Holds a named tuple of tensors as buffers.

    Args:
        fields: The field names.
        index_fields: Those that hold indices rather than floating-point values.
    """

    def __init__(self, fields: Sequence[str], index_fields: Sequence[str] = ()) -> None:
        super().__init__()
        for name in fields:
            self.register_buffer(name, torch.zeros(0, dtype=torch.int64 if name in index_fields else torch.float32))

    def get_tensors(self) -> list[Tensor]:
        """Return the tensors in the order of the fields."""
        return list(self.buffers())


class TSDAPlus(Method):
    """A weighted sum of the `TERMS`, with weights for each domain. It is fitted on the CPU, without gradient steps."""

    @dataclass(frozen=True)
    class Config(BaseConfig):
        """
        Attributes:
            tree_count: The number of trees in each of the two forests.
            stacking: Fit the weights on held-out sources. False keeps the default weights.
            mixture: Include the Gaussian mixture.
        """

        tree_count: int = 128
        stacking: bool = True
        mixture: bool = True

        def __post_init__(self) -> None:
            super().__post_init__()
            if self.tree_count < 1:
                raise ValueError(f"tree_count must be positive, got {self.tree_count}")

    config: Config
    classifier: Ensemble
    feature_range: Tensor  # of the labelled rows, [2, width]
    version = 2
    supports_regression = True
    supports_sample_weight = True

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: Config) -> None:
        if spec.distances is None:
            raise ValueError("tsda+ requires spec.distances, the taxonomy of an adaptation task, got None")
        super().__init__(encoder, width, spec, config)
        self.optimizers = []
        self.classifier = Ensemble(width, spec.class_count, isinstance(spec.target, RegressionTarget), config.mixture)
        self.policy = AdaptationPolicy()
        self.register_buffer("feature_range", torch.zeros(2, width))
        self.source_summary = TensorStore(SourceSummary._fields, index_fields=["sources"])
        self.domain_model = TensorStore([*DomainStatistics._fields, "weights", "bias"])

    def classify(self, features: Tensor, domain: Tensor) -> Tensor:
        *statistics, weights, bias = self.domain_model.get_tensors()
        model = DomainModel(DomainStatistics(*statistics), weights, bias)
        return self._predict(features.flatten(0, -2), domain.flatten(), model).unflatten(0, domain.shape)

    def _predict(self, x: Tensor, domain: Tensor, model: DomainModel) -> Tensor:
        values = self.classifier(x, domain, model.statistics)
        return model.bias[domain] + (values * model.weights[domain, None, : values.shape[2]]).sum(-1)

    @torch.no_grad()
    def predict_unseen_domain(self, x: Tensor, path: Sequence[str] | None = None) -> Tensor:
        """Adapt to the rows `x` as one new domain, at the same distance from every training domain."""
        if x.device.type != "cpu":
            return copy.deepcopy(self).cpu().predict_unseen_domain(x.cpu()).to(x.device)
        features = self.encoder(x)
        zeros = torch.zeros(len(x), dtype=torch.int64)
        distances = torch.ones(1, self.spec.domain_count)
        rows = replace_outliers(Rows(features, zeros, zeros, zeros.float(), 1), self.feature_range)
        model = self._adapt_domains(rows, distances, distances)
        batches = features.split(INFERENCE_BATCH_SIZE)
        return torch.cat([self._predict(batch, zeros[: len(batch)], model) for batch in batches])

    @torch.no_grad()
    def prepare(self, task: Task) -> None:
        assert self.spec.distances is not None
        device = self.device
        rows = self._read_rows(task)
        distances = self.spec.distances.cpu().float()
        ensemble = self.cpu().classifier
        self.feature_range = torch.stack(rows.x[rows.is_labelled].aminmax(dim=0))
        rows = replace_outliers(rows, self.feature_range)
        sources, targets = _split_sources_and_targets(rows)
        mixture_distances = distances
        if ensemble.has_mixture and not is_taxonomy_informative(torch.cat(compute_moments(rows), 1), distances):
            mixture_distances = 2.0 * (distances > 0)

        validation = None
        if ensemble.is_adaptive and self.config.stacking and self.spec.domain_count > 1:
            validation = cross_validate(ensemble, rows, sources, distances, mixture_distances)
        stacks = self.policy.fit(validation) if validation else {}
        ensemble.fit(rows, sources, mixture_distances, self.config.tree_count)
        if ensemble.has_mixture and len(targets):
            ensemble.mixture.propagate(rows.limit_per_domain(MAX_STATISTICS_ROWS), targets, mixture_distances)
        self.source_summary.load_state_dict(summarize_sources(ensemble, rows, sources)._asdict())
        model = self._adapt_domains(rows, distances, mixture_distances)
        self.domain_model.load_state_dict(model.statistics._asdict() | {"weights": model.weights, "bias": model.bias})
        self.chosen = self._describe_choice(model.weights[targets if len(targets) else sources], stacks)
        self.to(device)

    def _read_rows(self, task: Task) -> Rows:
        batch = task.get_full_batch()
        weight = batch.is_labelled.float() * (1 if batch.sample_weight is None else batch.sample_weight)
        weight = weight / weight[weight > 0].mean()
        y = batch.y.where(weight > 0, 0)
        return Rows(self.encoder(batch.x).cpu(), y.cpu(), batch.domain.cpu(), weight.cpu(), self.spec.domain_count)

    def _adapt_domains(self, rows: Rows, distances: Tensor, mixture_distances: Tensor) -> DomainModel:
        """Fit the model of each domain of `rows`. The distances are [its domains, training domains]."""
        ensemble = self.classifier
        statistics = ensemble.compute_statistics(rows, mixture_distances)
        intercept = ensemble.intercept.expand(rows.domain_count, -1)
        if not ensemble.is_adaptive:
            return DomainModel(statistics, torch.full((rows.domain_count, 2), 0.5), intercept)
        sample = rows.limit_per_domain(MAX_STATISTICS_ROWS)
        summary = SourceSummary(*self.source_summary.get_tensors())
        terms = compute_terms(ensemble, summary, sample, statistics, distances)
        weights = self.policy(terms, rows.count_by_domain())
        bias = intercept + (terms.domain_values * weights[:, None, PREDICTOR_COUNT:]).sum(-1)

        labelled = sample.select(sample.is_labelled)
        outputs = ensemble.intercept + (terms.values[sample.is_labelled] * weights[labelled.domain, None]).sum(-1)
        labels = ensemble.expand_labels(labelled.y)
        bias += self.policy.fit_random_intercepts(ensemble.activate(outputs), labels, labelled.domain, len(bias))
        return DomainModel(statistics, weights, bias)

    def _describe_choice(self, weights: Tensor, stacks: dict[str, Stack]) -> dict[str, Any]:
        """Return the mean of the targets' `weights` [targets, terms], the reason, and the scores of the `stacks`."""
        if not self.classifier.is_adaptive:
            reason = f"no adaptation, because there are more than {MAX_ADAPTED_CLASS_COUNT} classes"
        elif not stacks:
            reason = "default weights, because no held-out source was scored"
        elif self.policy.is_separable:
            reason = "the Gaussian mixture alone wherever it is confident, because it is exact on the held-out sources"
        else:
            stack = stacks["ordinary"]
            reason = (
                f"moved {stack.confidence:.0%} of the way from the default to the stacked weights, which "
                f"change the squared error on held-out sources from {stack.default_error:.3f} to {stack.error:.3f} "
                f"(t = {stack.t_statistic:.1f})"
            )
        mean_weights = (round(weight, 3) for weight in weights.mean(0).tolist())
        return {
            "weights": {term: weight for term, weight in zip(TERMS, mean_weights, strict=False) if weight},
            "reason": reason,
            "stacks": {
                name: {key: round(getattr(stack, key), 4) for key in ("error", "default_error", "t_statistic")}
                for name, stack in stacks.items()
            },
        }


def _split_sources_and_targets(rows: Rows) -> tuple[Tensor, Tensor]:
    """Return the indices of the domains whose labels represent them, and of the other domains that have rows."""
    row_counts = rows.count_by_domain()
    label_counts = rows.select(rows.is_labelled).count_by_domain()
    is_source = (label_counts >= (row_counts / 2).clamp(max=MIN_SOURCE_LABELS)) & (label_counts > 0)
    if not is_source.any():
        is_source = label_counts > 0
    return is_source.nonzero().flatten(), (~is_source & (row_counts > 0)).nonzero().flatten()
