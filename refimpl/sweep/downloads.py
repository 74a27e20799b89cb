"""Data sets that are not on disk yet: placeholders of their shape for an estimate, and their download."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from .. import runs
from ..common import papers
from ..data import Dataset, datasets, download, sources, tabular
from ..experiments.tables import FALLBACK_BACKBONE
from ..taxonomy import Taxonomy

log = logging.getLogger(__name__)


def is_missing(name: str, data_directory: Path) -> bool:
    """Return whether `name` is a data set that has yet to be downloaded into `data_directory`."""
    if name not in sources.DOWNLOADED:
        return False
    try:
        sources.locate_dataset(name, data_directory)
    except sources.MissingDatasetError:
        return True
    return False


def download_datasets(names: Sequence[str], data_directory: Path) -> list[str]:
    """Download each of `names` that is missing. Logs and returns those that could not be downloaded."""
    failed = []
    for name in names:
        try:
            log.info("%s is at %s", name, download.download_dataset(name, data_directory))
        except sources.MissingDatasetError as error:
            log.warning("%s", error)
            failed.append(name)
    return failed


def download_for_runs(planned: Sequence[runs.Run], data_directory: Path) -> list[runs.Run]:
    """Download the data sets of `planned`, and return the runs that can now start.

    A run whose data set could not be downloaded moves to that set's images, if it has such a fallback.
    """
    available = []
    for name in dict.fromkeys(run.data for run in planned):
        dataset_runs = [run for run in planned if run.data == name]
        if not download_datasets([name], data_directory):
            available += dataset_runs
        elif fallback := sources.DOWNLOADED[name].fallback:
            log.warning(
                "falling back on %s (%d MB) through %s, whose features are not the authors'",
                fallback,
                sources.DOWNLOADED[fallback].size_bytes // 10**6,
                FALLBACK_BACKBONE,
            )
            if not download_datasets([fallback], data_directory):
                available += [replace(run, data=fallback, backbone=FALLBACK_BACKBONE) for run in dataset_runs]
    return available


class PlaceholderCache(runs.DatasetCache):
    """A view of `cache` that loads random data of the published shape for a data set that is not downloaded yet."""

    def __init__(self, cache: runs.DatasetCache) -> None:
        super().__init__(cache.data_dir)
        self.cache = cache
        self.placeholders: dict[object, Dataset] = {}

    def load(self, run: runs.Run) -> Dataset:
        if not is_missing(run.data, self.data_dir):
            return self.cache.load(run)
        request = self.build_request(run)
        if request not in self.placeholders:
            image_size = run.image_size or datasets.get_dataset_defaults(run.data).image_size
            self.placeholders[request] = _create_placeholder(run.data, image_size)
        return self.placeholders[request]


def _create_placeholder(name: str, image_size: int) -> Dataset:
    generator = torch.Generator().manual_seed(0)
    source = sources.DOWNLOADED[name]
    benchmark = name.removesuffix("-authors").removesuffix("-images")
    if benchmark in papers.IMAGES:
        row_counts = papers.IMAGES[benchmark].domains
        class_count = papers.IMAGES[benchmark].class_count
    else:
        leaves = Taxonomy.from_newick(papers.TREES[benchmark].newick).leaves
        row_counts = dict.fromkeys(leaves, math.ceil(source.row_count / len(leaves)))
        class_count = 2
    domain = torch.repeat_interleave(torch.tensor(list(row_counts.values())))
    y = torch.arange(len(domain)) % class_count
    if source.feature_count:
        x = torch.randn(len(y), source.feature_count, generator=generator) + y[:, None]
        aspect = None
    else:
        image = torch.randint(256, (3, image_size, image_size), generator=generator, dtype=torch.uint8)
        x = image.expand(len(y), -1, -1, -1)  # every row shares one image's memory
        aspect = torch.ones(len(y))
    classes = tuple(map(str, range(class_count)))
    data = Dataset(x, y, domain, classes, tuple(row_counts), f"placeholder for {name}", benchmark, aspect)
    return data if benchmark in papers.IMAGES else tabular.attach_benchmark_taxonomy(data, benchmark)
