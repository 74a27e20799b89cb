"""The in-memory data set, independent of the format that it was read from."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from ..common.files import compute_digest
from ..common.groups import split_indices_by_group
from ..common.names import MAX_NAME_COUNT, format_names, match_names
from ..taxonomy import Taxonomy

if TYPE_CHECKING:
    from .tabular.tables import Table

UNLABELLED = -1

Task = Literal["classification", "regression"]


@dataclass(frozen=True)
class Columns:
    """The roles of a table's columns. Every column that is not named here is a feature.

    Attributes:
        label: Name of the label column.
        domains: Names of the domain columns, outermost level first.
        ignore: Names of the columns to exclude.
        keep_labels: Labels that are classes exactly as written, such as "NA" or "-1".
        task: How to read the labels. None means classification, and an error for labels that look continuous.
    """

    label: str = "label"
    domains: tuple[str, ...] = ("domain",)
    ignore: tuple[str, ...] = ()
    keep_labels: tuple[str, ...] = ()
    task: Task | None = None


@dataclass(frozen=True, eq=False)
class Dataset:
    """Inputs, labels and domains of all rows.

    Attributes:
        x: uint8 images [rows, 3, side, side], float32 features [rows, columns], or raw inputs [rows, ...].
        y: [rows]. Classification: int64 index into `classes`, or `UNLABELLED`. Regression: float64, or NaN.
        domain: [rows] int64 index into `domains`.
        classes: Class names; empty for regression.
        domains: Domain names.
        fingerprint: Digest of the contents, independent of their path.
        benchmark: Name of the published data set that this is, if any.
        aspect: [rows] width / height of each image before it was resized to a square.
        table: The features at full precision and with their text. None after preprocessing.
        columns: The column roles that the table was read with.
        sources: Indices of the source domains, if the data set defines them.
        newick: The taxonomy, if the data set has one.
        distances: [domains, domains] edge counts between the domains' leaves.
        embedding: [domains, width] published domain embedding.
        task: "classification" or "regression".
        sample_weight: [rows] non-negative float32 weights, or None.
        is_raw: Whether `x` goes to a user's encoder without preprocessing.
        pixel_range: The values that became black and white in images of more than 8 bits, if there are any.
    """

    x: Tensor
    y: Tensor
    domain: Tensor
    classes: tuple[str, ...]
    domains: tuple[str, ...]
    fingerprint: str
    benchmark: str | None = None
    aspect: Tensor | None = None
    table: "Table | None" = None
    columns: Columns = Columns()
    sources: tuple[int, ...] | None = None
    newick: str | None = None
    distances: Tensor | None = None
    embedding: Tensor | None = None
    task: Task = "classification"
    sample_weight: Tensor | None = None
    is_raw: bool = False
    pixel_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        for kind, names in (("classes", self.classes), ("domains", self.domains)):
            if len(names) > MAX_NAME_COUNT:
                examples = format_names(names[:3])
                raise ValueError(f"the data has {len(names)} {kind} ({examples}, ...); the limit is {MAX_NAME_COUNT}")

    @property
    def has_images(self) -> bool:
        """Whether `x` holds decoded image files."""
        return self.x.dtype == torch.uint8 and not self.is_raw

    @property
    def feature_count(self) -> int:
        """The size of axis 1 of `x`, or 1 if each row is a scalar."""
        return self.x.shape[1] if self.x.dim() > 1 else 1

    @property
    def is_labelled(self) -> Tensor:
        """[rows] bool mask of the rows that have a label."""
        return ~self.y.isnan() if self.task == "regression" else self.y != UNLABELLED

    def get_row_domains(self) -> list[str]:
        """Return the domain name of each row."""
        return [self.domains[index] for index in self.domain.tolist()]

    def select_rows(self, rows: Tensor) -> "Dataset":
        """Return the data set of the rows with the indices `rows`, with the same class and domain names."""
        return dataclasses.replace(
            self,
            x=self.x[rows],
            y=self.y[rows],
            domain=self.domain[rows],
            fingerprint=compute_digest(self.fingerprint, rows.numpy().tobytes()),
            aspect=None if self.aspect is None else self.aspect[rows],
            table=None if self.table is None else self.table.select_rows(rows.numpy()),
            sample_weight=None if self.sample_weight is None else self.sample_weight[rows],
        )

    def group_rows_by_domain(self) -> list[Tensor]:
        """Return the row indices of each domain, in ascending order."""
        return list(split_indices_by_group(self.domain, len(self.domains)))

    def split_source_target(self, targets: Sequence[str]) -> tuple[list[int], list[int]]:
        """Return the sorted indices of the source domains and of the target domains.

        Args:
            targets: Names of target domains, or of inner nodes of the taxonomy. If empty, `self.sources` applies.
                A domain without labels is always a target.
        """
        sources = set(self.domain[self.is_labelled].unique().tolist())
        if targets:
            groups = {name: [index] for index, name in enumerate(self.domains)}
            if not groups.keys() >= set(targets):
                groups = self._get_domain_groups() | groups
            members = list(groups.values())
            for group_index in match_names(targets, list(groups), "target domain"):
                sources -= set(members[group_index])
        elif self.sources is not None:
            sources &= set(self.sources)
        if not sources:
            raise ValueError(
                f"there is no source domain: {format_names(self.domains)} are all targets or have no label"
            )
        return sorted(sources), sorted(set(range(len(self.domains))) - sources)

    def _get_domain_groups(self) -> dict[str, list[int]]:
        """Return the domain indices under each named inner node of the taxonomy and of the domain columns."""
        groups: dict[str, list[int]] = {}
        if len(self.columns.domains) > 1:
            for index, name in enumerate(self.domains):
                levels = name.split("/")
                for depth in range(1, len(levels)):
                    groups.setdefault("/".join(levels[:depth]), []).append(index)
        if self.newick:
            return Taxonomy.from_newick(self.newick).get_groups(self.domains) | groups
        return groups

    def reindex_classes(self, source_rows: Tensor) -> tuple[Tensor, tuple[str, ...], int]:
        """Number the sources' classes first, so that target labels cannot change the network.

        Args:
            source_rows: Indices of the labelled training rows.

        Returns:
            The new labels [rows], the class names in the new order, and the number of classes in `source_rows`.
            For regression: `y`, no names, and 0.
        """
        if self.task == "regression":
            return self.y, (), 0
        is_in_sources = torch.isin(torch.arange(len(self.classes)), self.y[source_rows])
        class_count = int(is_in_sources.sum())
        if class_count < 2:
            raise ValueError(f"the source domains hold {class_count} class; at least two are needed")
        order = (~is_in_sources).argsort(stable=True)
        y = torch.where(self.is_labelled, order.argsort()[self.y], UNLABELLED)
        return y, tuple(self.classes[index] for index in order.tolist()), class_count
