"""Moving rows to the device, one training batch or one inference batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..common.progress import track_progress
from . import augment
from .devices import copy_to_device
from .generators import shuffle_rows

# Rows per inference batch.
FEATURE_BATCH_SIZE = 4096
RAW_BATCH_SIZE = 256  # inputs of a user's encoder
CPU_IMAGE_BATCH_SIZE = 32
GPU_IMAGE_BATCH_SIZE = 256  # of images up to 224 x 224; larger ones get a batch with as many pixels
IMAGE_BATCH_MULTIPLE = 8  # ARM predicts images in groups of this size, so its results do not depend on the device


class RowSource(Protocol):
    """A tensor, or images that are decoded on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


class InferenceBatch(NamedTuple):
    """Blocks of `n` rows, each from one domain.

    Attributes:
        rows: Row indices on the CPU, [blocks, n].
        x: Inputs on the device, [blocks, n, ...].
        domain: Domain indices on the device, [blocks, n].
    """

    rows: Tensor
    x: Tensor
    domain: Tensor


@dataclass(frozen=True, eq=False)
class InputLoader:
    """Loads rows of `x` onto `device`.

    Attributes:
        x: All inputs, [rows, ...], on the CPU or on `device`.
        image_size: If not 0, `x` holds uint8 images, which inference resizes to this size and scales to [0, 1].
        is_raw: Whether `x` goes to a user's encoder, whose memory use is unknown.
    """

    x: RowSource
    device: torch.device
    image_size: int = 0
    is_raw: bool = False

    def load_rows(self, rows: Tensor) -> Tensor:
        """Return the rows with the indices `rows`, of any shape, as they are stored."""
        if isinstance(self.x, Tensor) and not self.x.is_cpu:
            return self.x[copy_to_device(rows, self.x.device)]
        return copy_to_device(self.x[rows], self.device)

    def load_inputs(self, rows: Tensor) -> Tensor:
        """Return the rows with the indices `rows`, of any shape, as an encoder takes them, without augmentation."""
        if not self.image_size:
            return self.load_rows(rows)
        return augment.resize_images(self.load_rows(rows.flatten()), self.image_size).unflatten(0, rows.shape)

    def get_batch_size(self) -> int:
        """Return the maximum number of rows in an inference batch."""
        if not self.image_size:
            return RAW_BATCH_SIZE if self.is_raw else FEATURE_BATCH_SIZE
        if self.device.type != "cuda":
            return CPU_IMAGE_BATCH_SIZE
        size = min(GPU_IMAGE_BATCH_SIZE, GPU_IMAGE_BATCH_SIZE * 224**2 // self.image_size**2)
        return max(1, size // IMAGE_BATCH_MULTIPLE) * IMAGE_BATCH_MULTIPLE

    def iterate_batches(self, groups: Sequence[Tensor], domains: Sequence[int]) -> Iterator[InferenceBatch]:
        """Yield each row once. Blocks of equal length share a batch, so many small domains need few forward passes.

        Args:
            groups: The row indices of each domain.
            domains: For each group, the domain index to give the method.
        """
        batch_size = self.get_batch_size()
        blocks_by_length: dict[int, list[tuple[Tensor, int]]] = {}
        for rows, domain in zip(groups, domains, strict=True):
            if self.image_size or self.is_raw:  # inputs are often sorted by class, and ARM's groups must not be
                rows = shuffle_rows(rows, "evaluation")
            for block in rows.split(batch_size) if len(rows) else ():
                blocks_by_length.setdefault(len(block), []).append((block, domain))
        batches = [
            blocks[start : start + batch_size // length]
            for length, blocks in blocks_by_length.items()
            for start in range(0, len(blocks), batch_size // length)
        ]
        for blocks in track_progress(batches, "predicting"):
            rows = torch.stack([block for block, _ in blocks])
            indices = copy_to_device(torch.tensor([domain for _, domain in blocks]), self.device)
            yield InferenceBatch(rows, self.load_inputs(rows), indices[:, None].expand(rows.shape))

    def map_rows(
        self, compute: Callable[[InferenceBatch], Tensor], groups: Sequence[Tensor], domains: Sequence[int]
    ) -> Tensor:
        """Return `compute`'s output for every row, on the CPU, as [rows, ...] in the order of `torch.cat(groups)`.

        `compute` returns a tensor [blocks, n, ...]. The other arguments are those of `iterate_batches`.
        """
        outputs = []
        batch_rows = []
        for batch in self.iterate_batches(groups, domains):
            outputs.append(compute(batch).flatten(0, 1))
            batch_rows.append(batch.rows.flatten())
        rows = torch.cat(batch_rows)
        positions = torch.empty(len(self.x), dtype=torch.long).index_copy_(0, rows, torch.arange(len(rows)))
        return torch.cat(outputs).cpu()[positions[torch.cat(list(groups))]]
