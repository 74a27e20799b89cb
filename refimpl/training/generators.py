"""Random numbers that depend on a key alone, so that they repeat in any order of calls and after a restart.

The keys seed stored runs: changing one changes results.
"""

import torch
from torch import Generator, Tensor

from ..common.files import compute_digest


def compute_seed(*key: object) -> int:
    """Return the seed for `key`, a sequence of strings and integers."""
    return int(compute_digest(*key), 16)


def make_generator(*key: object) -> Generator:
    """Return a CPU generator seeded by `key`."""
    return Generator().manual_seed(compute_seed(*key))


def shuffle_rows(rows: Tensor, *key: object) -> Tensor:
    """Return the indices `rows` [n] in the random order that `key` determines."""
    return rows[torch.randperm(len(rows), generator=make_generator(*key))]
