"""A Gaussian mixture with one component per class, whose means and proportions differ between domains."""

import inspect
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.groups import average_by_group, sum_by_group
from ..forest import ResizableModule
from ..linear import ABSENT_CLASS_LOGIT
from .rows import Rows, sample_indices

MAX_COMPONENT_COUNT = 32  # the principal components on which the mixture is defined
MAX_ANCHOR_COUNT = 128  # of the sources, and again of the targets
MAX_PROPAGATION_STEPS = 48
MAX_EM_ELEMENTS = 2**21  # rows x classes x components in one batch of domains
EM_ITERATION_COUNT = 6
SINKHORN_ITERATION_COUNT = 4
MIN_PROPORTION_VARIANCE = 0.002  # class proportions that vary less between the sources count as fixed
PERMUTATION_COUNT = 400


class MixtureParameters(NamedTuple):
    """Each domain's class `means` [domains, classes, components] and logit `biases` [domains, classes]."""

    means: Tensor
    biases: Tensor


class DomainGaussianMixture(ResizableModule):
    """In each domain, a class's mean is that of the similar domains, plus a domain offset, plus an interaction.

    The similar domains are *anchors*: domains whose means are already known. An anchor's weight is
    exp(-taxonomy distance) / error^2, where the error is the mean squared distance from the domain's rows to the
    nearest of the anchor's means.

    Args:
        class_count: The number of classes.
    """

    projection: Tensor  # [features, components]
    bases: Tensor  # [classes, components, components]: whiten a class and decorrelate its interactions
    interaction_variances: Tensor  # [classes, components], in those bases
    log_normalizers: Tensor  # [classes]
    proportions: Tensor  # [classes], the sources' mean
    concentration: Tensor  # the weight of `proportions` as a prior, in rows; infinite if they are fixed
    offset_covariance: Tensor  # [components, components]
    label_shift_covariance: Tensor  # [components, components], of the domain means through class proportions
    anchors: Tensor  # [anchors], domain indices
    anchor_means: Tensor  # [anchors, classes, components]

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.class_count = class_count
        for name in inspect.get_annotations(DomainGaussianMixture):
            self.register_buffer(name, torch.zeros(0, dtype=torch.int64 if name == "anchors" else torch.float32))

    def forward(self, x: Tensor, domain: Tensor, parameters: MixtureParameters) -> Tensor:
        """Map `x` [rows, features] of the domains `domain` [rows] to logits [rows, classes]."""
        residuals = (x @ self.projection)[:, None] - parameters.means[domain]
        return parameters.biases[domain] - self._rotate(residuals).square().sum(-1) / 2

    def fit(self, rows: Rows, sources: Tensor, distances: Tensor) -> None:
        """Estimate what the domains share, and make the sources the anchors.

        Args:
            rows: The training rows, labelled or not.
            sources: The indices of the domains whose labels represent them.
            distances: Taxonomy distances, [domains, domains].
        """
        self.projection = _compute_projection(rows.x)
        labelled = rows._replace(x=(rows.x @ self.projection).double()).select(rows.is_labelled)
        x, y, domain = labelled.x, labelled.y, labelled.domain
        shape = (rows.domain_count, self.class_count)
        cell = domain * self.class_count + y
        counts = torch.bincount(cell, minlength=math.prod(shape)).view(shape).double()
        class_means = average_by_group(x, y, self.class_count)
        offsets = average_by_group(x - class_means[y], domain, rows.domain_count)
        cell_sums = sum_by_group(x, cell, math.prod(shape)).unflatten(0, shape)
        cell_means = (cell_sums + class_means + offsets[:, None]) / (counts[..., None] + 1)  # fills absent classes

        self._fit_proportions(counts[sources])
        identity = torch.eye(x.shape[1])
        label_shifts = (F.normalize(counts[sources], 1) - self.proportions) @ class_means
        self.label_shift_covariance = _compute_second_moment(label_shifts).float()
        self.offset_covariance = _compute_second_moment(offsets[sources]).float() + 1e-4 * identity

        self.anchors = sources[sample_indices(len(sources), MAX_ANCHOR_COUNT)]
        self.anchor_means = cell_means[self.anchors].float()
        anchor_rows = labelled._replace(x=x.float()).select_domains(self.anchors)
        affinity = _compute_affinity(anchor_rows, self.anchor_means, distances[self.anchors][:, self.anchors])
        affinity.fill_diagonal_(-1e9)  # an anchor predicts itself only if there is no other
        errors = self.anchor_means - torch.tensordot(affinity.softmax(1), self.anchor_means, 1)
        self._fit_covariances(x - cell_means[domain, y], y, errors.double())
        self.log_normalizers[counts.sum(0) == 0] = ABSENT_CLASS_LOGIT

    def _fit_proportions(self, counts: Tensor) -> None:
        """Fit a Dirichlet prior to the sources' class `counts` [sources, classes], by the method of moments."""
        row_counts = counts.sum(1, keepdim=True)
        mean = F.normalize(counts + 1e-3, 1).mean(0)
        variance = float((counts / row_counts).var(0).sum() / (1e-9 + mean @ (1 - mean))) if len(counts) > 1 else 0.05
        concentration = 1 / max(variance - float((1 / row_counts).mean()), 1e-3)
        self.proportions = mean.float()
        self.concentration = torch.tensor(math.inf if variance < MIN_PROPORTION_VARIANCE else concentration)

    def _fit_covariances(self, residuals: Tensor, y: Tensor, errors: Tensor) -> None:
        """Jointly diagonalise each class's covariances of the rows' `residuals` and of the anchors' `errors`."""
        width = residuals.shape[1]
        pooled = _compute_second_moment(residuals) + 1e-3 * torch.eye(width)
        by_class = (residuals[y == index] for index in range(self.class_count))
        within = torch.stack([(part.T @ part + width * pooled) / (len(part) + width) for part in by_class])
        whitening = torch.linalg.cholesky(0.8 * within + 0.2 * pooled).inverse()
        between = _compute_second_moment((errors - errors.mean(1, keepdim=True)).transpose(0, 1))
        between = (between + between.mean(0)) / 2 + 0.05 * pooled
        variances, axes = torch.linalg.eigh(whitening @ between @ whitening.mT)
        self.interaction_variances = variances.float()
        self.bases = (whitening.mT @ axes).float()
        self.log_normalizers = whitening.diagonal(0, 1, 2).log().sum(1).float()

    def propagate(self, rows: Rows, targets: Tensor, distances: Tensor) -> None:
        """Add `targets` to the anchors, those most similar to the existing anchors first.

        This follows a gradual shift to domains that resemble no source. `distances` is [domains, domains].
        """
        targets = targets[sample_indices(len(targets), MAX_ANCHOR_COUNT)]
        rows = rows._replace(x=rows.x @ self.projection).select_domains(targets)
        affinity = _compute_affinity(rows, self.anchor_means, distances[targets][:, self.anchors])
        is_pending = torch.ones(len(targets), dtype=torch.bool)
        step_size = math.ceil(len(targets) / MAX_PROPAGATION_STEPS)
        while pending_count := int(is_pending.sum()):
            priority = affinity.logsumexp(1).where(is_pending, -math.inf)
            nearest = priority.topk(min(step_size, pending_count)).indices
            means = self._fit_batches(rows.select_domains(nearest), affinity[nearest]).means
            new_affinity = _compute_affinity(rows, means, distances[targets][:, targets[nearest]])
            affinity = torch.cat([affinity, new_affinity], 1)
            self.anchors = torch.cat([self.anchors, targets[nearest]])
            self.anchor_means = torch.cat([self.anchor_means, means])
            is_pending[nearest] = False

    def fit_domains(self, rows: Rows, distances: Tensor) -> MixtureParameters:
        """Fit each domain of `rows` by EM. `distances` is [its domains, training domains]. Changes no state."""
        rows = rows._replace(x=rows.x @ self.projection)
        return self._fit_batches(rows, _compute_affinity(rows, self.anchor_means, distances[:, self.anchors]))

    def _fit_batches(self, rows: Rows, affinity: Tensor) -> MixtureParameters:
        prior_means = torch.tensordot(affinity.softmax(1), self.anchor_means, 1)
        element_counts = (rows.count_by_domain() + prior_means.shape[2]) * prior_means[0].numel()
        batch_sizes = (element_counts.cumsum(0) // MAX_EM_ELEMENTS).unique(return_counts=True)[1]
        batches = torch.arange(rows.domain_count).split(batch_sizes.tolist())
        results = [self._fit_batch(rows.select_domains(domains), prior_means[domains]) for domains in batches]
        return MixtureParameters(*map(torch.cat, zip(*results, strict=True)))

    def _fit_batch(self, rows: Rows, prior_means: Tensor) -> MixtureParameters:
        """Explain each domain's displacement by an offset, and by label shift, and keep the better fit by BIC."""
        displacement = average_by_group(rows.x, rows.domain, rows.domain_count) - self.proportions @ prior_means
        displacement = displacement.double()
        # A displacement that is far larger than the sources' widens the offset's prior in its direction.
        source_covariance = (self.offset_covariance + self.label_shift_covariance).double()
        squared_distance = (torch.linalg.solve(source_covariance, displacement.T).T * displacement).sum(1)
        excess = (1 - displacement.shape[1] / squared_distance).clamp(min=0)
        covariance = self.offset_covariance + excess[:, None, None] * displacement[:, :, None] * displacement[:, None]
        offset = covariance @ torch.linalg.solve(covariance + self.label_shift_covariance, displacement[..., None])
        precision = covariance.inverse()

        shifted_means = prior_means + offset.mT.float()
        shifted, shifted_score = self._run_em(rows, prior_means, shifted_means, precision, float(self.concentration))
        skewed, skewed_score = self._run_em(rows, prior_means, prior_means, precision, 1.0)
        penalty = (self.class_count - 1) / 2 * rows.count_by_domain().clamp(min=1).log()
        is_skewed = skewed_score - shifted_score > penalty
        return MixtureParameters(
            skewed.means.where(is_skewed[:, None, None], shifted.means),
            skewed.biases.where(is_skewed[:, None], shifted.biases),
        )

    def _run_em(
        self, rows: Rows, prior_means: Tensor, initial_means: Tensor, offset_precision: Tensor, concentration: float
    ) -> tuple[MixtureParameters, Tensor]:
        """Run variational EM for all domains at once. Returns the parameters and each domain's log posterior.

        Args:
            rows: Projected rows. A labelled row is assigned to its class.
            prior_means: The anchors' weighted means, [domains, classes, components].
            initial_means: Where the iteration starts, with the same shape.
            offset_precision: The offsets' prior precision, [domains, components, components].
            concentration: The weight of the sources' class proportions, in rows. Infinity fixes them.
        """
        domain, domain_count = rows.domain, rows.domain_count
        x = torch.einsum("nk,ckl->ncl", rows.x, self.bases) - self._rotate(prior_means)[domain]
        shifts = self._rotate(initial_means - prior_means)  # of the means from `prior_means`, in each class's basis
        is_excluded = rows.is_labelled[:, None] & (rows.y[:, None] != torch.arange(self.class_count))
        log_normalizers = self.log_normalizers + ABSENT_CLASS_LOGIT * is_excluded
        posterior_variances = self.interaction_variances.expand_as(shifts)
        proportions = self.proportions.expand(domain_count, -1)
        biases = proportions.log()
        for iteration in range(EM_ITERATION_COUNT + 1):
            log_determinants = posterior_variances.log1p().sum(-1)
            squared_distances = ((x - shifts[domain]).square_() / (1 + posterior_variances)[domain]).sum(-1)
            log_likelihoods = log_normalizers - (squared_distances + log_determinants[domain]) / 2
            for _ in range(SINKHORN_ITERATION_COUNT if concentration == math.inf else 0):
                actual = average_by_group((log_likelihoods + biases[domain]).softmax(1), domain, domain_count)
                biases = biases - ((actual + 1e-3) / (proportions + 1e-3)).log()
            if iteration == EM_ITERATION_COUNT:
                break
            responsibilities = (log_likelihoods + biases[domain]).softmax(1)[..., None]
            counts = sum_by_group(responsibilities, domain, domain_count)
            if concentration < math.inf:
                proportions = F.normalize(counts[..., 0] + concentration * self.proportions + 0.01, 1)
                biases = proportions.log()
            posterior_variances = self.interaction_variances / (1 + counts * self.interaction_variances)
            observed_shifts = sum_by_group(responsibilities * x, domain, domain_count) / (counts + 1e-9)
            precisions = counts / (1 + counts * self.interaction_variances)
            offsets = self._solve_offsets(observed_shifts, precisions, offset_precision)
            rotated_offsets = torch.einsum("dk,ckl->dcl", offsets.float(), self.bases)
            interactions = (observed_shifts - rotated_offsets) * counts * posterior_variances
            shifts = rotated_offsets + interactions

        penalty = (interactions.square() / self.interaction_variances).sum((1, 2))
        penalty += torch.einsum("dk,dkl,dl->d", offsets, offset_precision, offsets)
        log_likelihood = sum_by_group((log_likelihoods + proportions.log()[domain]).logsumexp(1), domain, domain_count)
        means = prior_means + torch.linalg.solve(self.bases.mT, shifts.permute(1, 2, 0)).permute(2, 0, 1)
        biases = biases + self.log_normalizers - log_determinants / 2
        return MixtureParameters(means, biases), log_likelihood - penalty / 2

    def _solve_offsets(self, shifts: Tensor, precisions: Tensor, prior_precision: Tensor) -> Tensor:
        """Return the offsets [domains, components] that best explain `shifts` [domains, classes, components]."""
        bases = self.bases.transpose(0, 1).flatten(1).double()
        weighted_bases = bases * precisions.flatten(1)[:, None]
        system = weighted_bases @ bases.T + prior_precision
        return torch.linalg.solve(system, weighted_bases @ shifts.flatten(1)[..., None].double())[..., 0]

    def _rotate(self, vectors: Tensor) -> Tensor:
        """Express `vectors` [count, classes, components] in each class's basis."""
        return torch.einsum("nck,ckl->ncl", vectors, self.bases)


def is_taxonomy_informative(statistics: Tensor, distances: Tensor) -> bool:
    """Test by permutation, at the 1% level, whether neighbours in the taxonomy have similar `statistics`.

    Args:
        statistics: Label-free statistics of each domain, [domains, count].
        distances: Taxonomy distances, [domains, domains].
    """
    domains = sample_indices(len(distances), 2 * MAX_ANCHOR_COUNT)
    dissimilarity = (torch.cdist(statistics[domains].double(), statistics[domains].double()) + 1e-3).log()
    weights = (-distances[domains][:, domains].double()).fill_diagonal_(-math.inf).softmax(1)
    permutations = torch.rand(PERMUTATION_COUNT, len(domains)).argsort(1)
    permuted = torch.stack([(weights * dissimilarity[order][:, order]).sum() for order in permutations])
    return bool((permuted < (weights * dissimilarity).sum() - 1e-6).float().mean() < 0.01)


def _compute_projection(x: Tensor) -> Tensor:
    if x.shape[1] <= MAX_COMPONENT_COUNT:
        return torch.eye(x.shape[1])
    return torch.pca_lowrank(x, min(MAX_COMPONENT_COUNT, len(x)), niter=4)[2]


def _compute_affinity(rows: Rows, anchor_means: Tensor, distances: Tensor) -> Tensor:
    """Return the log weight of each anchor for each domain of the projected `rows`, [domains, anchors]."""
    errors = [
        average_by_group(torch.cdist(rows.x, means).amin(1, keepdim=True).square(), rows.domain, rows.domain_count)
        for means in anchor_means
    ]
    return -distances - 2 * (torch.cat(errors, 1) + 1e-9).log()


def _compute_second_moment(x: Tensor) -> Tensor:
    return x.mT @ x / x.shape[-2]
