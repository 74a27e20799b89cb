"""The terms of the stacked model for a set of domains, and the label-free diagnostics that select their weights."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.groups import average_by_group, sum_by_group
from .ensemble import DEFAULT_WEIGHTS, PREDICTOR_COUNT, TERMS, DomainStatistics, Ensemble
from .rows import Rows

INFERENCE_BATCH_SIZE = 4096
MEAN_PRIOR_ROWS = 5  # shrinks a small domain's mean prediction toward the intercept
TAXONOMY_PRIOR_DOMAINS = 2  # shrinks the neighbours' mean label toward the overall mean, in sibling domains


class SourceSummary(NamedTuple):
    """What the sources' labels contribute to the terms of any domain.

    Attributes:
        sources: Their domain indices, [sources].
        label_means: Their class proportions or mean values, [sources, outputs].
        class_centroids: The mean features of each class, [outputs, features].
    """

    sources: Tensor
    label_means: Tensor
    class_centroids: Tensor


class Terms(NamedTuple):
    """The inputs of the stacked model.

    Attributes:
        values: Each of `TERMS`, [rows, outputs, terms].
        domain_values: The terms that are constant within a domain, [domains, outputs, 2].
        skew_features: Statistics that are sensitive to label shift, [domains, 2].
        displacement: The squared distance of each domain's mean from where its classes put it, [domains].
        mixture_impurity: The mean Gini impurity of the mixture's probabilities, [domains], or 1 without a mixture.
    """

    values: Tensor
    domain_values: Tensor
    skew_features: Tensor
    displacement: Tensor
    mixture_impurity: Tensor


def summarize_sources(ensemble: Ensemble, rows: Rows, sources: Tensor) -> SourceSummary:
    """Summarise the labelled `rows` of the domains `sources`."""
    rows = rows.select(rows.is_labelled).select_domains(sources)
    label_means = average_by_group(ensemble.expand_labels(rows.y), rows.domain, len(sources))
    classes = torch.zeros_like(rows.domain) if ensemble.is_regression else rows.y
    return SourceSummary(sources, label_means, average_by_group(rows.x, classes, label_means.shape[1]))


def compute_terms(
    ensemble: Ensemble, summary: SourceSummary, rows: Rows, statistics: DomainStatistics, distances: Tensor
) -> Terms:
    """Evaluate the terms of `rows` without reading their labels. `distances` is [their domains, training domains]."""
    batches = zip(rows.x.split(INFERENCE_BATCH_SIZE), rows.domain.split(INFERENCE_BATCH_SIZE), strict=True)
    values = torch.cat([ensemble(x, domain, statistics) for x, domain in batches])
    row_counts = rows.count_by_domain()[:, None]
    predictions = ensemble.activate(ensemble.intercept + values @ DEFAULT_WEIGHTS[:PREDICTOR_COUNT])
    prediction_sums = sum_by_group(predictions, rows.domain, rows.domain_count)
    mean_prediction = (prediction_sums + MEAN_PRIOR_ROWS * ensemble.label_mean) / (row_counts + MEAN_PRIOR_ROWS)
    neighbour_mean = _average_neighbour_labels(summary, distances, ensemble.label_mean)
    domain_values = torch.stack([ensemble.compute_deviation(mean) for mean in (mean_prediction, neighbour_mean)], -1)

    proportions = torch.ones(rows.domain_count, 1) if ensemble.is_regression else mean_prediction
    impurity = torch.ones(rows.domain_count)
    if ensemble.has_mixture:  # unlike the other predictors, it can tell an offset from label shift
        mixture_probabilities = (2 * values[..., TERMS.index("Gaussian mixture")]).softmax(1)
        proportions = average_by_group(mixture_probabilities, rows.domain, rows.domain_count)
        impurity -= average_by_group(mixture_probabilities.square().sum(1), rows.domain, rows.domain_count)
    sampling_variance = statistics.std.square().sum(1) / row_counts[:, 0].clamp(min=1)
    displacement = (statistics.mean - proportions @ summary.class_centroids).square().sum(1) - sampling_variance
    return Terms(
        torch.cat([values, domain_values[rows.domain]], -1),
        domain_values,
        _compute_skew_features(ensemble, rows, statistics, proportions),
        displacement.clamp(min=0),
        impurity,
    )


def _average_neighbour_labels(summary: SourceSummary, distances: Tensor, overall_mean: Tensor) -> Tensor:
    """Return the mean label of the other sources, weighted by proximity in the taxonomy, [domains, outputs]."""
    source_distances = distances[:, summary.sources]
    is_neighbour = (source_distances > 0) & (source_distances < distances.amax(1, keepdim=True))
    weights = (1 - source_distances / 2).exp().where(is_neighbour, 0)  # 1 for a sibling
    weighted_sum = weights @ summary.label_means + TAXONOMY_PRIOR_DOMAINS * overall_mean
    return weighted_sum / (weights.sum(1, keepdim=True) + TAXONOMY_PRIOR_DOMAINS)


def _compute_skew_features(ensemble: Ensemble, rows: Rows, statistics: DomainStatistics, proportions: Tensor) -> Tensor:
    """Return the spread of the linear logits in each domain, and the distance of `proportions` from the sources'."""
    if ensemble.is_regression:
        return torch.zeros(rows.domain_count, 2)
    weight = ensemble.linear.weight[ensemble.class_mask == 0]
    logits = F.linear(rows.x - statistics.mean[rows.domain], weight - weight.mean(0))
    variance = average_by_group(logits.square(), rows.domain, rows.domain_count).sum(1)
    distance = (proportions.sqrt() - ensemble.label_mean.sqrt()).norm(dim=1)
    return torch.stack([(variance + 1e-3).log(), distance], 1)
