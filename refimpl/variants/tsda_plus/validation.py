"""Cross-validation over the source domains, each held out as it is and with resampled class proportions."""

import copy
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...common.groups import split_indices_by_group
from .ensemble import Ensemble
from .rows import Rows, sample_indices
from .terms import compute_terms, summarize_sources

FOLD_COUNT = 3
FOLD_TREE_COUNT = 32
MAX_FOLD_ROWS = 10_000
MAX_HELD_OUT_SOURCES = 32  # in one fold
MAX_EPISODE_ROWS = 300
SKEW_CONCENTRATIONS = (0.5, 0.1)  # of the Dirichlet distributions from which class weights are drawn
HALF_WEIGHT_ROW_COUNT = 20  # an episode of this many rows has half the weight of a very large one


class ValidationSet(NamedTuple):
    """Out-of-fold terms. An *episode* is a sample of one held-out source, treated as a new unlabelled domain.

    Attributes:
        terms: [rows, outputs, terms].
        intercept: The fold's intercept, [rows, outputs].
        labels: One-hot vectors or values, [rows, outputs].
        weight: [rows].
        episode: [rows].
        source: For each episode, an index of its held-out source, [episodes].
        is_skewed: Whether its classes were resampled, [episodes].
        skew_features: As in `Terms`, [episodes, 2].
        displacement: As in `Terms`, [episodes].
    """

    terms: Tensor
    intercept: Tensor
    labels: Tensor
    weight: Tensor
    episode: Tensor
    source: Tensor
    is_skewed: Tensor
    skew_features: Tensor
    displacement: Tensor


def cross_validate(
    template: Ensemble, rows: Rows, sources: Tensor, distances: Tensor, mixture_distances: Tensor
) -> ValidationSet | None:
    """Fit a copy of `template` in each fold and evaluate the held-out sources. Returns None if nothing can be scored.

    Args:
        template: An unfitted ensemble.
        rows: The training rows.
        sources: The indices of the domains whose labels represent them.
        distances: Taxonomy distances, [domains, domains].
        mixture_distances: The distances that the mixture uses.
    """
    rows = rows.select(rows.is_labelled | torch.isin(rows.domain, sources))
    parts: list[ValidationSet] = []
    episode_count = 0
    for fold, is_held_out in enumerate(_split_folds(rows, sources)):
        training = rows.select(~is_held_out).sample(MAX_FOLD_ROWS)
        held_out = rows.select(is_held_out & rows.is_labelled)
        training_sources = sources[torch.isin(sources, training.domain[training.is_labelled])]
        if not len(training_sources) or not len(held_out.x):
            continue
        ensemble = copy.deepcopy(template)
        ensemble.fit(training, training_sources, mixture_distances, FOLD_TREE_COUNT)
        episodes, origin, is_skewed = _sample_episodes(held_out, ensemble)
        statistics = ensemble.compute_statistics(episodes.hide_labels(), mixture_distances[origin])
        summary = summarize_sources(ensemble, training, training_sources)
        terms = compute_terms(ensemble, summary, episodes, statistics, distances[origin])
        weight = episodes.weight / (episodes.count_by_domain() + HALF_WEIGHT_ROW_COUNT)[episodes.domain]
        if not ensemble.is_regression:  # no weights could predict a class that the fold has not seen
            weight = weight.where(ensemble.class_mask[episodes.y] == 0, 0)
        part = ValidationSet(
            terms.values,
            ensemble.intercept.expand(len(weight), -1),
            ensemble.expand_labels(episodes.y),
            weight,
            episodes.domain + episode_count,
            origin * FOLD_COUNT + fold,
            is_skewed,
            terms.skew_features,
            terms.displacement,
        )
        parts.append(part)
        episode_count += episodes.domain_count
    if not any(part.weight[~part.is_skewed[part.episode - part.episode[0]]].any() for part in parts):
        return None
    return ValidationSet(*map(torch.cat, zip(*parts, strict=True)))


def _split_folds(rows: Rows, sources: Tensor) -> Iterator[Tensor]:
    """Yield each fold's mask of held-out rows: whole sources, or a third of the rows of a single source."""
    source_order = sources[torch.randperm(len(sources))]
    row_fold = torch.randperm(len(rows.x)) % FOLD_COUNT
    for fold in range(FOLD_COUNT):
        if len(sources) == 1:
            yield (rows.domain == sources[0]) & (row_fold == fold)
        else:
            yield torch.isin(rows.domain, source_order[fold::FOLD_COUNT][:MAX_HELD_OUT_SOURCES])


def _sample_episodes(rows: Rows, ensemble: Ensemble) -> tuple[Rows, Tensor, Tensor]:
    """Return the episodes as domains, with each one's original domain and whether its classes were resampled."""
    samples = []
    is_skewed = []
    for indices in filter(len, split_indices_by_group(rows.domain, rows.domain_count)):
        samples.append(indices[sample_indices(len(indices), MAX_EPISODE_ROWS)])
        is_skewed.append(False)
        for concentration in () if ensemble.is_regression else SKEW_CONCENTRATIONS:
            dirichlet = torch.distributions.Dirichlet(torch.full_like(ensemble.label_mean, concentration))
            class_weights = dirichlet.sample()[rows.y[indices]]
            kept = indices[torch.rand(len(indices)) <= class_weights / class_weights.max()]
            samples.append(kept[sample_indices(len(kept), MAX_EPISODE_ROWS // 2)])
            is_skewed.append(True)
    episode = torch.repeat_interleave(torch.tensor([len(sample) for sample in samples]))
    episodes = rows.select(torch.cat(samples))._replace(domain=episode, domain_count=len(samples))
    return episodes, rows.domain[torch.stack([sample[0] for sample in samples])], torch.tensor(is_skewed)
