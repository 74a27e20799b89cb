"""Which rows a run trains on, validates on and scores, and which of their labels the method may see."""

__lazy_modules__ = ["pandas"]

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..common import papers
from ..common.names import format_names
from ..data import Dataset
from ..method import Spec
from ..method.targets import RegressionTarget
from .generators import compute_seed, shuffle_rows

VALIDATION_DIVISOR = 5  # one row in this many is held out of each source
MAX_LISTED_CLASSES = 20
MAX_LISTED_SOURCES = 6


class Roles(NamedTuple):
    """How a run divides its data. The last four fields are those of `Run`.

    Attributes:
        sources: Indices into `Dataset.domains` of the domains whose labels may be used.
        targets: Indices of the other domains.
    """

    sources: list[int]
    targets: list[int]
    seed: int = 0
    split: str | None = None
    shuffle: int = 0
    target_skew: bool = False


@dataclass(frozen=True, eq=False)
class Split:
    """A data set's rows by domain and purpose. Domains, and classes, are renumbered with the sources' first.

    Attributes:
        domains: The domain names.
        classes: The class names; empty for regression.
        y: Every row's label in the new numbering, [rows], including the hidden ones that only scoring reads.
        has_label: Boolean mask, [rows], of the rows that have a label.
        is_label_visible: Boolean mask, [rows], of the labels that the method may see.
        score_weight: Each row's weight in a score, [rows]: its sample weight if its label is visible, or else 1.
        spec: What the method is told about the task.
        training_rows: For each domain that training sees, its row indices.
        validation_rows: For each source, its held-out row indices. Empty in adaptation.
        test_rows: For each target, the row indices to score.
        leaves: For each domain, its leaf of the taxonomy. Empty in generalization.
    """

    domains: list[str]
    classes: tuple[str, ...]
    y: Tensor
    has_label: Tensor
    is_label_visible: Tensor
    score_weight: Tensor
    spec: Spec
    training_rows: list[Tensor]
    validation_rows: list[Tensor]
    test_rows: list[Tensor]
    leaves: Sequence[str] = ()

    def merge_validation_rows(self) -> Self:
        """Return the split with the validation rows added to the training rows."""
        pairs = zip(self.training_rows, self.validation_rows, strict=True)
        return dataclasses.replace(self, training_rows=[torch.cat(pair).sort().values for pair in pairs])


def concatenate_groups(groups: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the row indices in `groups` as one tensor [rows], and the index of each one's group [rows]."""
    sizes = torch.tensor([len(rows) for rows in groups])
    return torch.cat(list(groups)), torch.repeat_interleave(sizes)


def split_for_adaptation(data: Dataset, roles: Roles) -> Split:
    """Train on every row, with the sources' labels only, and score the targets' rows."""
    source_rows, target_rows = _group_rows(data, roles)
    if roles.target_skew:
        target_rows = [
            _skew_classes(rows, data.y[rows], compute_seed(roles.seed, "skew", data.domains[domain]))
            for rows, domain in zip(target_rows, roles.targets, strict=True)
        ]
    is_labelled = data.is_labelled
    split = _build_split(data, roles, [rows[is_labelled[rows]] for rows in source_rows])
    leaves = torch.tensor(roles.sources + roles.targets)
    if roles.shuffle:
        leaves = shuffle_rows(leaves, "leaves", roles.shuffle)
    assert data.distances is not None
    return dataclasses.replace(
        split,
        spec=dataclasses.replace(split.spec, distances=data.distances[leaves[:, None], leaves]),
        training_rows=source_rows + target_rows,
        test_rows=target_rows,
        leaves=[data.domains[leaf] for leaf in leaves.tolist()],
    )


def split_for_generalization(data: Dataset, roles: Roles) -> Split:
    """Train on 80% of each source's labelled rows, validate on the rest, and leave the targets for scoring."""
    source_rows, target_rows = _group_rows(data, roles)
    is_labelled = data.is_labelled
    source_rows = [rows[is_labelled[rows]] for rows in source_rows]
    if roles.split:
        source_rows = _select_paper_classes(data, roles, source_rows)
    split = _build_split(data, roles, source_rows)
    _check_source_sizes(source_rows, split.domains, check_every_source=data.has_images)
    held_out = []
    remaining = []
    for rows, name in zip(source_rows + target_rows, split.domains, strict=True):
        shuffled = shuffle_rows(rows, roles.seed, "split", name)
        held_out.append(shuffled[: len(rows) // VALIDATION_DIVISOR])
        remaining.append(shuffled[len(rows) // VALIDATION_DIVISOR :])
    source_count = len(source_rows)
    test_rows = remaining[source_count:]
    if not roles.split:  # only the paper's protocol leaves a fifth of the target unscored
        test_rows = [torch.cat(pair) for pair in zip(held_out[source_count:], test_rows, strict=True)]
    return dataclasses.replace(
        split, training_rows=remaining[:source_count], validation_rows=held_out[:source_count], test_rows=test_rows
    )


def _group_rows(data: Dataset, roles: Roles) -> tuple[list[Tensor], list[Tensor]]:
    """Return the row indices of each source and of each target."""
    groups = data.group_rows_by_domain()
    return [groups[domain] for domain in roles.sources], [groups[domain] for domain in roles.targets]


def _build_split(data: Dataset, roles: Roles, labelled_rows: list[Tensor]) -> Split:
    """Return a split that trains on `labelled_rows`, the rows of each source whose labels are visible."""
    rows, source = concatenate_groups(labelled_rows)
    y, classes, class_count = data.reindex_classes(rows)
    if data.task == "regression":
        spec = Spec(source.bincount()[:, None], target=RegressionTarget.from_labels(y[rows]))
    else:
        counts = torch.bincount(source * class_count + y[rows], minlength=len(labelled_rows) * class_count)
        spec = Spec(counts.view(-1, class_count))
    score_weight = torch.ones(len(y), dtype=torch.float64 if data.task == "regression" else torch.float32)
    if data.sample_weight is not None:
        score_weight[rows] = data.sample_weight[rows].to(score_weight)
    return Split(
        domains=[data.domains[domain] for domain in roles.sources + roles.targets],
        classes=classes,
        y=y,
        has_label=data.is_labelled,
        is_label_visible=torch.zeros(len(y), dtype=torch.bool).index_fill_(0, rows, True),
        score_weight=score_weight,
        spec=spec,
        training_rows=labelled_rows,
        validation_rows=[],
        test_rows=[],
    )


def _select_paper_classes(data: Dataset, roles: Roles, source_rows: list[Tensor]) -> list[Tensor]:
    """Keep the rows of the classes that the FOND paper's split assigns to each source."""
    if data.benchmark not in papers.IMAGES or len(roles.targets) != 1:
        raise ValueError(f"--split needs one target and the domains and classes of {format_names(papers.IMAGES)}")
    assert roles.split
    classes = torch.arange(len(data.classes))
    if roles.shuffle:
        classes = shuffle_rows(classes, "classes", roles.shuffle)
    class_lists = papers.get_source_classes(data.benchmark, roles.split, roles.targets[0])
    return [
        rows[torch.isin(data.y[rows], classes[class_list])]
        for rows, class_list in zip(source_rows, class_lists, strict=True)
    ]


def _check_source_sizes(source_rows: list[Tensor], domains: list[str], check_every_source: bool) -> None:
    sizes = [len(rows) for rows in source_rows]
    size = min(sizes) if check_every_source else max(sizes)
    if size < VALIDATION_DIVISOR:
        name = domains[sizes.index(size)]
        raise ValueError(f"source domain {name!r} has {size} rows: {VALIDATION_DIVISOR} are needed to hold a fifth out")


def _skew_classes(rows: Tensor, y: Tensor, seed: int) -> Tensor:
    """Return a non-empty random subset of one domain's `rows`, whose labels are `y`, with skewed class proportions."""
    rng = np.random.default_rng(seed)
    classes, class_index = y.unique(return_inverse=True)
    weights = rng.dirichlet(np.full(len(classes), 0.5))
    keep_probability = 0.1 + 0.9 * weights / weights.max()  # 1 for one class, and so for a domain without labels
    return rows[torch.from_numpy(rng.random(len(rows)) < keep_probability[class_index.numpy()])]


def describe_split(split: Split) -> str:
    """Return the roles of the domains and classes as text, for the user to check before training."""
    source_count = split.spec.source_count
    lines = []
    if split.validation_rows and split.classes:
        lines.append(_format_class_counts(split))
    lines.append(f"sources: {format_names(split.domains[:source_count], 8)}")
    lines.append(f"targets: {format_names(split.domains[source_count:], 8) or 'none'}")
    sources = zip(split.domains[:source_count], split.training_rows, strict=False)
    if partly_labelled := [name for name, rows in sources if not split.is_label_visible[rows].all()]:
        lines.append(f"partly labelled, and adapted to: {format_names(partly_labelled, 8)}")
    source_classes = split.classes[: split.spec.class_count]
    if target_only_classes := split.classes[len(source_classes) :]:
        lines.append(f"warning: no source holds {format_names(target_only_classes)}, which can never be predicted")
    if split.validation_rows:
        validated = set(split.y[torch.cat(split.validation_rows)].tolist())
        if missing := [name for index, name in enumerate(source_classes) if index not in validated]:
            lines.append(f"warning: validation leaves out {format_names(missing)}, which have too few rows")
    return "\n".join(lines)


def _format_class_counts(split: Split) -> str:
    spec = split.spec
    counts = spec.class_counts[:MAX_LISTED_SOURCES, :MAX_LISTED_CLASSES]
    table = pd.DataFrame(
        counts.T.numpy(),
        index=[name[:20] for name in split.classes[: counts.shape[1]]],
        columns=[name[:12] for name in split.domains[: counts.shape[0]]],
    )
    table[""] = ["linked" if is_linked else "shared" for is_linked in spec.is_linked_class[:MAX_LISTED_CLASSES]]
    if counts.shape == spec.class_counts.shape:
        return table.to_string()
    return f"{table.to_string()}\n(of {spec.class_count} classes and {spec.source_count} sources)"
