"""Running a method on the rows of a split, for validation and for a record."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import UNLABELLED
from ..method import Method
from .devices import copy_to_device
from .generators import shuffle_rows
from .inputs import InferenceBatch, InputLoader
from .metrics import EvaluationResult, round_score
from .splits import Split, concatenate_groups

# The sample of encodings that a record stores.
PLOTTED_ROW_COUNT = 240
PLOTTED_AXIS_COUNT = 10
# The samples between which `compute_source_distances` measures.
DISTANCE_SOURCE_ROW_COUNT = 2048
DISTANCE_TARGET_ROW_COUNT = 64


class Evaluator:
    """Evaluates methods, which must be in evaluation mode, on the rows of `split` that `loader` loads.

    In every call `groups[k]` holds row indices of domain k. Only a few numbers a row are kept, never all the logits.
    """

    def __init__(self, split: Split, loader: InputLoader) -> None:
        self.split = split
        self.loader = loader

    def evaluate(self, method: Method, groups: Sequence[Tensor]) -> EvaluationResult:
        """Return the predictions of `method` for the rows of `groups` that have a label."""
        split = self.split

        def compare_classes(batch: InferenceBatch) -> Tensor:
            logits = method(batch.x, batch.domain)
            probabilities = logits.softmax(-1)
            y = copy_to_device(split.y[batch.rows], logits.device)
            is_label = torch.arange(logits.shape[-1], device=y.device) == y[..., None]
            squared_error = (probabilities - is_label.float()).square().sum(-1) + ~is_label.any(-1)
            return torch.stack([logits.argmax(-1).float(), squared_error], -1)

        def compare_values(batch: InferenceBatch) -> Tensor:
            values = split.spec.target.decode_outputs(method(batch.x, batch.domain))
            return torch.stack([values, (values - split.y[batch.rows]).square()], -1)

        # Unlabelled rows are predicted too, because a method such as ARM reads a row's neighbours in the batch.
        outputs, rows, domain = self._map_rows(compare_classes if split.classes else compare_values, groups)
        predicted, squared_error = outputs.unbind(1)
        y = split.y[rows]
        result = EvaluationResult(predicted.to(y.dtype), squared_error, y, domain, split.score_weight[rows])
        return result.select_rows(split.has_label[rows])

    @torch.no_grad()
    def compute_mutual_information(self, method: Method, groups: Sequence[Tensor]) -> float:
        """Return the information, in nats, between rows and predictions: high if they are confident and diverse."""
        probability_sum = torch.zeros((), device=self.loader.device)
        entropy_sum = torch.zeros((), device=self.loader.device)
        for batch in self.loader.iterate_batches(groups, range(len(groups))):
            probabilities = method(batch.x, batch.domain).softmax(-1)
            probability_sum = probability_sum + probabilities.sum((0, 1))
            entropy_sum += torch.special.entr(probabilities).sum()
        row_count = sum(len(rows) for rows in groups)
        return round(float(torch.special.entr(probability_sum / row_count).sum() - entropy_sum / row_count), 6)

    def sample_encodings(self, method: Method, groups: Sequence[Tensor]) -> dict[str, Any]:
        """Return a record's `encodings`: some rows as [domain, class, principal components scaled to ±99]."""
        split = self.split
        rows_per_domain = max(1, PLOTTED_ROW_COUNT // len(groups))
        sample = [shuffle_rows(rows, "plot")[:rows_per_domain] for rows in groups[:PLOTTED_ROW_COUNT]]
        features, rows, domain = self._map_rows(lambda batch: method.encode(batch.x, batch.domain), sample)
        points = _project_on_principal_axes(features)
        points = (99 * points / points.abs().max().clamp(min=1e-30)).round().long()
        y = split.y[rows] if split.classes else torch.full_like(rows, UNLABELLED)
        return {
            "domains": split.domains,
            "sources": split.spec.source_count,
            "classes": split.classes,
            "rows": torch.cat([domain[:, None], y[:, None], points], 1).tolist(),
        }

    def compute_source_distances(self) -> dict[str, float | None]:
        """Return, for each target, the median distance from its rows to the nearest source row, in a sample of both.

        The rows must be feature vectors. Each column is standardised by the sources' sample.
        """
        split = self.split
        source_count = split.spec.source_count
        source_rows = shuffle_rows(torch.cat(split.training_rows[:source_count]), "distance")
        sources = self.loader.load_rows(source_rows[:DISTANCE_SOURCE_ROW_COUNT])
        std, mean = torch.std_mean(sources, 0, correction=0)
        std = std.where(std > 0, 1.0)
        sources = (sources - mean) / std
        sample = [shuffle_rows(rows, "distance")[:DISTANCE_TARGET_ROW_COUNT] for rows in split.test_rows]
        chunks = torch.cat(sample).split(DISTANCE_SOURCE_ROW_COUNT)
        nearest = [torch.cdist((self.loader.load_rows(rows) - mean) / std, sources).amin(1) for rows in chunks]
        by_target = torch.cat(nearest).cpu().split([len(rows) for rows in sample])
        names = split.domains[source_count:]
        return {name: round_score(distances.median()) for name, distances in zip(names, by_target, strict=True)}

    @torch.no_grad()
    def _map_rows(
        self, compute: Callable[[InferenceBatch], Tensor], groups: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the outputs of `compute` on the CPU, [rows, width], with each one's row index and domain index."""
        method_domains = [min(domain, self.split.spec.domain_count) for domain in range(len(groups))]
        outputs = self.loader.map_rows(compute, groups, method_domains)
        return outputs, *concatenate_groups(groups)


def _project_on_principal_axes(features: Tensor) -> Tensor:
    """Return the leading principal components of `features` [rows, width]. The Gram matrix keeps wide ones cheap."""
    centered = F.normalize((features - features.mean(0)).nan_to_num().double(), dim=(0, 1))
    variances, axes = torch.linalg.eigh(centered @ centered.T)
    axis_count = min(PLOTTED_AXIS_COUNT, features.shape[1])
    return (axes * variances.clamp(min=0).sqrt()).flip(1)[:, :axis_count]
