"""Loading a data set by name or path."""

import re
from pathlib import Path
from typing import NamedTuple

from ..common import papers
from ..common.names import format_names
from . import Columns, Dataset, images, shipped, synthetic, tabular
from .images.layout import list_cub_entries
from .sources import DOWNLOADED, locate_dataset

_TOY_PATTERN = re.compile(r"(dt14|dt40)(?::(\d{1,9}))?")
_SHIPPED_TASK_PATTERN = re.compile(rf"({'|'.join(shipped.TASK_KINDS)}):(\w+):(\d{{1,9}})")


class DatasetDefaults(NamedTuple):
    """The values that a run on a data set uses for the options that are not given."""

    targets: tuple[str, ...] = ()
    split: str | None = None
    backbone: str | None = None
    image_size: int = 224


def get_dataset_defaults(source: str) -> DatasetDefaults:
    """Return the defaults for the data set with the name or path `source`."""
    return DatasetDefaults(("striped",), "high", "small-cnn", 32) if source == "shapes" else DatasetDefaults()


def is_path(source: str) -> bool:
    """Return whether `source` is a path, and not the name of a data set. A file hides a shipped table's name."""
    if source in shipped.TASK_KINDS:
        return Path(source).exists()
    is_generated = source == "shapes" or _TOY_PATTERN.fullmatch(source)
    return not (is_generated or source in DOWNLOADED or _SHIPPED_TASK_PATTERN.fullmatch(source))


def load_dataset(
    source: str,
    data_directory: Path,
    image_size: int,
    skip_unreadable: bool = False,
    columns: Columns | None = None,
    raw: bool = False,
) -> Dataset:
    """Load a data set.

    Args:
        source: The name of a data set, or the path of a file or of an image directory.
        data_directory: The directory that holds the downloaded data sets.
        image_size: The network's input size, for images.
        skip_unreadable: Whether to omit the images that cannot be decoded.
        columns: The roles of a table's columns, and how to read the labels.
        raw: Whether the `x` of an `.npz` file goes unprocessed to a user's encoder.
    """
    columns = columns or Columns()
    if not is_path(source):
        data = _load_named_dataset(source, data_directory, image_size, skip_unreadable)
    elif Path(source).is_dir():
        data = images.read_directory(Path(source), image_size, skip_unreadable=skip_unreadable)
    elif Path(source).exists():
        data = tabular.read_dataset(Path(source), columns, raw=raw)
    else:
        names = ["shapes", "dt14", "dt40", *shipped.TASK_KINDS, *DOWNLOADED]
        raise ValueError(f"{source} is no file or directory, and none of {format_names(names)}")
    if columns.task and columns.task != data.task:
        raise ValueError(f"the labels of {source} are classes, so --task {columns.task} does not apply")
    return data


def _load_named_dataset(name: str, data_directory: Path, image_size: int, skip_unreadable: bool) -> Dataset:
    if name == "shapes":
        return synthetic.generate_shapes(image_size)
    if match := _TOY_PATTERN.fullmatch(name):
        return synthetic.generate_toy_dataset(match[1], int(match[2] or 0))
    if match := _SHIPPED_TASK_PATTERN.fullmatch(name):
        return shipped.load_task(match[1], match[2], int(match[3]))
    if name in shipped.TASK_KINDS:
        return shipped.load_task(name)
    path = locate_dataset(name, data_directory)
    if name == "cub-dt-images":
        data = images.read_entries(path, list_cub_entries(path), image_size, skip_unreadable=skip_unreadable)
        return tabular.attach_benchmark_taxonomy(data, "cub-dt")
    if not path.is_dir():
        return tabular.read_dataset(path)
    data = images.read_directory(path, image_size, skip_unreadable=skip_unreadable)
    if name in papers.IMAGES and data.benchmark != name:
        contents = f"the domains {format_names(data.domains)} and {len(data.classes)} classes"
        raise ValueError(f"{path} is not {name}: it has {contents}")
    return data
