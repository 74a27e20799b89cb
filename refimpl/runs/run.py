"""The description of a run, and reading the data that it names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..common.schema import VariantKind
from ..data import Columns, Dataset, Task, datasets

FLAT_TAXONOMY = "flat"  # a value of `Run.taxonomy`: all domains are equally far apart
BACKBONE_IMAGE_SIZE = 224
MIN_IMAGE_SIZE = 8
MAX_IMAGE_SIZE = 1024


@dataclass(frozen=True)
class Run:
    """One training run. The fields are the options of `python -m refimpl train`, and a sweep's tags.

    Attributes:
        method: A name in `catalog.METHODS`.
        data: The name of a data set, or the path of a table, an array file or an image directory.
        targets: The domains, or inner nodes of the taxonomy, whose labels training must not see.
        split: "low" or "high", one of the FOND paper's assignments of classes to sources.
        taxonomy: The path of a Newick file, or `FLAT_TAXONOMY`.
        backbone: For images: a timm model name, a weights file or "small-cnn".
        freeze: Train on the fixed features of the backbone or the encoder.
        image_size: The side of the images that the network takes.
        seed: Determines the splits, the batches and the initial weights.
        settings: Values for fields of the method's config.
        skip_unreadable: Leave out the image files that cannot be decoded, instead of raising.
        shuffle: If not 0, the seed of a control: the split's classes, or the taxonomy's leaves, are permuted.
        study: A caption. Only the runs of one study share a table in a report.
        variant: A caption that follows the method's title, for an ablation or a control.
        draw: The number of the configuration within a random search; 0 is the defaults.
        budget: The name of the budget that planned the run, if its tables are the papers'.
        tables: The tables of a report that the run belongs to.
        unscored: The targets whose labels are not used even for scoring.
        label_column: The name of a table's label column.
        domain_columns: The names of its domain columns, outermost first.
        ignore_columns: The columns to leave out.
        keep_labels: Labels such as "NA" that are classes, and not missing values.
        task: "classification" or "regression". None means classification, and an error for continuous labels.
        encoder: "package.module:factory", a function that returns a module from [N, ...] to [N, width].
        variant_kind: What `variant` describes.
        target_skew: A control for adaptation: subsample each scored target to skewed class proportions.
    """

    method: str
    data: str
    targets: Sequence[str] = ()
    split: str | None = None
    taxonomy: str | None = None
    backbone: str | None = None
    freeze: bool = False
    image_size: int | None = None
    seed: int = 0
    settings: Mapping[str, Any] = field(default_factory=dict)
    skip_unreadable: bool = False
    shuffle: int = 0
    study: str = ""
    variant: str = ""
    draw: int = 0
    budget: str = ""
    tables: Sequence[str] = ()
    unscored: Sequence[str] = ()
    label_column: str = "label"
    domain_columns: Sequence[str] = ("domain",)
    ignore_columns: Sequence[str] = ()
    keep_labels: Sequence[str] = ()
    task: Task | None = None
    encoder: str | None = None
    variant_kind: VariantKind = ""
    target_skew: bool = False


def to_name_tuple(names: str | Sequence[str]) -> tuple[str, ...]:
    """Return `names`, which is one name or several, as a tuple."""
    return (names,) if isinstance(names, str) else tuple(names)


def get_image_size(run: Run) -> int:
    """Return `run.image_size`, or its default for the run's backbone and data."""
    size = run.image_size
    if size is None:
        size = BACKBONE_IMAGE_SIZE if run.backbone else datasets.get_dataset_defaults(run.data).image_size
    if not MIN_IMAGE_SIZE <= size <= MAX_IMAGE_SIZE:
        raise ValueError(f"the image size must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}, got {size}")
    return size


class DatasetRequest(NamedTuple):
    """The arguments of `datasets.load_dataset`."""

    source: str
    data_directory: Path
    image_size: int
    skip_unreadable: bool
    columns: Columns
    raw: bool

    def load_dataset(self) -> Dataset:
        """Read the data set."""
        return datasets.load_dataset(*self)


class DatasetCache:
    """Reads the data of runs, each data set only once. Downloaded data sets are stored under `data_dir`."""

    def __init__(self, data_dir: str | Path) -> None:
        self.data_dir = Path(data_dir).absolute()
        self.loaded: dict[DatasetRequest, Dataset] = {}

    @staticmethod
    def from_source(source: "str | Path | DatasetCache") -> "DatasetCache":
        """Return `source` if it is a cache, and otherwise a new cache with it as `data_dir`."""
        return source if isinstance(source, DatasetCache) else DatasetCache(source)

    def build_request(self, run: Run) -> DatasetRequest:
        """Return everything that determines the data set of `run`."""
        if run.task not in (None, "classification", "regression"):
            raise ValueError(f"task must be 'classification' or 'regression', got {run.task!r}")
        columns = Columns(
            label=run.label_column,
            domains=to_name_tuple(run.domain_columns),
            ignore=to_name_tuple(run.ignore_columns),
            keep_labels=to_name_tuple(run.keep_labels),
            task=run.task,
        )
        is_raw = run.encoder is not None
        return DatasetRequest(str(run.data), self.data_dir, get_image_size(run), run.skip_unreadable, columns, is_raw)

    def load(self, run: Run) -> Dataset:
        """Return the data set of `run`."""
        request = self.build_request(run)
        if request not in self.loaded:
            self.loaded[request] = request.load_dataset()
        return self.loaded[request]
