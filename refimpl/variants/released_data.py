"""The TSDA authors' data handling: epochs of shuffled rows, and on the toy sets half of the rows in one order."""

import dataclasses
import functools
import math
from pathlib import Path

import torch
from torch import Generator, Tensor

from ..data import Dataset
from ..method import BaseConfig, Method
from ..training.generators import shuffle_rows
from ..training.inputs import InputLoader
from ..training.sampler import Sampler
from ..training.splits import Roles, Split
from ..training.tasks import AdaptationTask, FitResult
from .released import ReleasedSpec, ReleasedTSDA


class EpochSampler(Sampler):
    """Visits each domain's rows once an epoch, cycling through the smaller domains. The arguments are `Sampler`'s."""

    config: ReleasedTSDA.Config

    def __init__(self, data: Dataset, split: Split, loader: InputLoader, config: BaseConfig, seed: int) -> None:
        super().__init__(data, split, loader, config, seed)
        self.groups = list(self.pool.rows.split(self.pool.sizes.tolist()))
        self.epoch_row_count = int(self.pool.sizes.max())
        self.steps_per_epoch = math.ceil(self.epoch_row_count / config.batch_size)
        self.epoch = -1
        self.epoch_rows = torch.empty(0)

    def draw_rows(self, groups: Tensor, step: int, generator: Generator) -> Tensor:
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        if epoch != self.epoch:
            self.epoch = epoch
            self.epoch_rows = torch.stack([self._shuffle_group(group) for group in range(len(self.groups))])
        return self.epoch_rows.split(self.config.batch_size, 1)[batch_index][groups]

    def _shuffle_group(self, group: int) -> Tensor:
        rows = self.groups[group]
        domain = group if group < self.source_count else group - self.source_count
        # The toy files are sorted by class, so one permutation for all domains pairs rows of one class.
        key = 0 if self.config.toy_sampling else domain
        return shuffle_rows(rows[torch.arange(self.epoch_row_count) % len(rows)], self.seed, "epoch", self.epoch, key)


class ReleasedTask(AdaptationTask):
    """Adaptation with the authors' sampling and standardisation, and the domain embedding that their data has."""

    config: ReleasedTSDA.Config

    @classmethod
    def build_split(cls, data: Dataset, roles: Roles, config: BaseConfig) -> Split:
        assert isinstance(config, ReleasedTSDA.Config)
        split = super().build_split(data, roles, config)
        embedding = None
        if data.embedding is not None:
            embedding = data.embedding[[data.domains.index(leaf) for leaf in split.leaves]]
        spec = ReleasedSpec(split.spec.class_counts, split.spec.distances, embedding=embedding)
        split = dataclasses.replace(split, spec=spec)
        if config.toy_sampling:
            row_count = len(data.y)
            dropped = torch.arange(row_count // 2) * (row_count - 1) // (row_count // 2 - 1)
            training_rows = [rows[~torch.isin(rows, dropped)] for rows in split.training_rows]
            split = dataclasses.replace(split, training_rows=training_rows)
        return split

    @functools.cached_property
    def sampler(self) -> EpochSampler:
        return EpochSampler(self.data, self.split, self.loader, self.config, self.roles.seed)

    def fit_method(self, method: Method, checkpoint_path: Path | None = None) -> FitResult:
        assert isinstance(method, ReleasedTSDA)
        method.steps_per_epoch = self.sampler.steps_per_epoch
        return super().fit_method(method, checkpoint_path)

    def compute_feature_moments(self) -> tuple[Tensor, Tensor]:
        mean, std = super().compute_feature_moments()
        return (mean, std) if self.config.standardize else (torch.zeros_like(mean), torch.ones_like(std))
