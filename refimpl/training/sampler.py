"""The batches of a training run. Each is a function of the seed and the step alone, so a run can resume."""

import torch
from torch import Generator, Tensor

from ..data import Dataset
from ..method import BaseConfig, Batch, GeneralizationConfig
from . import augment
from .devices import copy_to_device
from .generators import make_generator
from .inputs import InputLoader
from .splits import Split, concatenate_groups

# The limits of one batch. With more domains, each step draws a subset.
MAX_LABELLED_BLOCKS = 32
MAX_UNLABELLED_BLOCKS = 64


class RowPool:
    """Draws rows with replacement from given groups.

    Args:
        groups: The row indices of each group.
        sample_weight: If given, [rows]: a row is drawn in proportion to its weight within its group.
    """

    def __init__(self, groups: list[Tensor], sample_weight: Tensor | None) -> None:
        self.rows = torch.cat(groups)
        self.sizes = torch.tensor([len(rows) for rows in groups])
        self.starts = self.sizes.cumsum(0) - self.sizes
        self.thresholds = None
        if sample_weight is not None:  # group k's cumulative distribution, shifted to the interval (k, k + 1]
            sums = [sample_weight[rows].double().cumsum(0) for rows in groups]
            self.thresholds = torch.cat([index + cumulative / cumulative[-1] for index, cumulative in enumerate(sums)])

    def draw_rows(self, groups: Tensor, count: int, generator: Generator) -> Tensor:
        """Return `count` row indices from each of the groups with the indices `groups` [blocks], as [blocks, count]."""
        groups = groups[:, None]
        uniform = torch.rand(len(groups), count, generator=generator, dtype=torch.float64)
        if self.thresholds is None:
            return self.rows[self.starts[groups] + (uniform * self.sizes[groups]).long()]
        positions = torch.searchsorted(self.thresholds, groups + uniform, right=True)
        return self.rows[positions.minimum(self.starts[groups] + self.sizes[groups] - 1)]


class BlockSelector:
    """Chooses the domain of each labelled, or each unlabelled, block of a batch.

    Args:
        fractions: For each domain, the fraction of its rows that are of this kind, [domain_count]. A domain is chosen
            in proportion to it, so that a few labels in a large domain do not weigh as much as a whole source.
        max_blocks: The limit on `block_count`.
    """

    def __init__(self, fractions: Tensor, max_blocks: int) -> None:
        self.domains = fractions.nonzero().flatten()
        self.block_count = min(max(1, round(float(fractions.sum()))), max_blocks)
        self.is_uniform = bool((fractions[self.domains] == 1).all())
        self.thresholds = fractions[self.domains].cumsum(0) / fractions.sum()

    def draw_domains(self, generator: Generator) -> Tensor:
        """Return the domain indices of one batch's blocks, [block_count], in ascending order."""
        if self.is_uniform and len(self.domains) == self.block_count:
            return self.domains
        if self.is_uniform:
            indices = torch.randperm(len(self.domains), generator=generator)[: self.block_count]
            return self.domains[indices.sort().values]
        # Systematic sampling: each domain gets its expected number of blocks, rounded up or down.
        offset = torch.rand((), generator=generator, dtype=torch.float64)
        points = (torch.arange(self.block_count) + offset) / self.block_count
        return self.domains[torch.searchsorted(self.thresholds[:-1], points, right=True)]


class Sampler:
    """Draws `config.batch_size` training rows for each block of a batch.

    Args:
        data: The data set that `split` divides.
        split: Its rows and their visible labels. If it has a taxonomy, the batches also have unlabelled blocks.
        loader: Loads the rows of `data.x`.
        config: The method's config.
        seed: The run's seed.
    """

    def __init__(self, data: Dataset, split: Split, loader: InputLoader, config: BaseConfig, seed: int) -> None:
        self.loader = loader
        self.config = config
        self.seed = seed
        self.aspect = data.aspect
        self.y = split.spec.target.encode_labels(split.y)
        self.source_count = split.spec.source_count

        rows, domain = concatenate_groups(split.training_rows)
        labelled_fractions = domain.bincount(split.is_label_visible[rows].double()) / domain.bincount()
        self.labelled_blocks = BlockSelector(labelled_fractions, MAX_LABELLED_BLOCKS)
        self.unlabelled_blocks = None
        if split.spec.distances is not None:
            unlabelled_fractions = 1 - labelled_fractions
            if not unlabelled_fractions.any():  # with nothing to adapt to, one block of a source stands in
                unlabelled_fractions = labelled_fractions / (len(labelled_fractions) + 1)
            self.unlabelled_blocks = BlockSelector(unlabelled_fractions, MAX_UNLABELLED_BLOCKS)

        # Group k holds source k's labelled rows, and group source_count + k all the rows of domain k.
        labelled_rows = [rows[split.is_label_visible[rows]] for rows in split.training_rows[: self.source_count]]
        self.pool = RowPool(labelled_rows + split.training_rows, data.sample_weight)

    def sample_batch(self, step: int) -> Batch:
        """Return the batch of the zero-based `step`, on the loader's device."""
        generator = make_generator(self.seed, "batch", step)
        domains = self.draw_domains(generator)
        groups = domains.clone()
        groups[self.labelled_blocks.block_count :] += self.source_count
        rows = self.draw_rows(groups, step, generator)
        device = self.loader.device
        y = copy_to_device(self.y[rows[: self.labelled_blocks.block_count]], device)
        domain = copy_to_device(domains, device)[:, None].expand(rows.shape)
        return Batch(self._load_augmented(rows, generator), y, domain)

    def draw_domains(self, generator: Generator) -> Tensor:
        """Return the domain index of each block, [blocks], with the labelled blocks first."""
        if self.unlabelled_blocks is None:
            return self.labelled_blocks.draw_domains(generator)
        unlabelled_domains = self.unlabelled_blocks.draw_domains(generator)
        return torch.cat([self.labelled_blocks.draw_domains(generator), unlabelled_domains])

    def draw_rows(self, groups: Tensor, step: int, generator: Generator) -> Tensor:
        """Return the row indices, [blocks, batch_size], of the batch of `step`, from the pool's `groups` [blocks]."""
        return self.pool.draw_rows(groups, self.config.batch_size, generator)

    def _load_augmented(self, rows: Tensor, generator: Generator) -> Tensor:
        if self.aspect is None:
            return self.loader.load_rows(rows)
        flat_rows = rows.flatten()
        x = augment.augment_images(
            self.loader.load_rows(flat_rows), self.aspect[flat_rows], self.loader.image_size, generator
        )
        if isinstance(self.config, GeneralizationConfig):
            x = augment.stylize_images(x, self.config.restyle, self.config.outline, generator)
        return x.unflatten(0, rows.shape)
