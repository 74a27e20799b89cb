"""The inputs on which a newly built kernel must agree with its PyTorch reference."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from .inputs import IGNORE_INDEX, XdomInputs, build_xdom_inputs


def _sample_rows(row_count: int, width: int, dtype: torch.dtype, generator: Generator) -> tuple[Tensor, Tensor, Tensor]:
    projections = torch.randn(row_count, width, generator=generator).to(dtype)
    labels = torch.randint(9, (row_count,), generator=generator)
    domains = torch.randint(3, (row_count,), generator=generator)
    labels[3] = IGNORE_INDEX
    domains[5:9] = 1 << 40
    return projections, labels, domains


def generate_xdom_inputs(generator: Generator) -> Iterator[XdomInputs]:
    """Yield inputs of the op `xdom`: partial tiles, a range of anchors, a learned temperature and reference rows."""
    for dtype in (torch.float32, torch.bfloat16):
        for row_count, width in [(37, 19), (300, 128), (1100, 40)]:
            yield build_xdom_inputs(*_sample_rows(row_count, width, dtype, generator), 0.07, 3.0, 2.0, None)
        inputs = build_xdom_inputs(*_sample_rows(200, 300, dtype, generator), torch.tensor(0.07), 3.0, 2.0, None)
        yield inputs._replace(anchor_start=70, anchor_end=150)
        reference = _sample_rows(700, 72, dtype, generator)
        yield build_xdom_inputs(*_sample_rows(150, 72, dtype, generator), torch.tensor(0.1), 3.0, 2.0, reference)


def generate_fond_inputs(generator: Generator) -> Iterator[tuple[Any, ...]]:
    """Yield inputs of the op `fond`, with and without class weights and label smoothing."""
    class_count = 40
    linked_classes = torch.tensor([1, 6])
    for index, inputs in enumerate(generate_xdom_inputs(generator)):
        row_count = len(inputs.projections)
        inputs = inputs._replace(domains=inputs.domains % 3, anchor_start=0, anchor_end=row_count)
        logits = torch.randn(row_count, class_count, generator=generator).to(inputs.projections.dtype)
        log_prior = torch.randn(3, class_count, generator=generator)
        weight = torch.rand(class_count, generator=generator) if index % 2 else None
        label_smoothing = 0.1 if index % 3 else 0.0
        yield logits, *inputs, linked_classes, log_prior, weight, label_smoothing, 0.5, 0.7


def generate_taxonomist_inputs(generator: Generator) -> Iterator[tuple[Any, ...]]:
    """Yield inputs of the op `taxonomist`: narrow and wide points, with and without groups."""
    for row_count, width, relative in [(37, 2, False), (700, 2, True), (150, 45, True)]:
        points = torch.randn(row_count, width, generator=generator)
        domains = torch.randint(7, (row_count,), generator=generator)
        distances = torch.randint(5, (7, 7), generator=generator).float()
        yield points, domains, distances, None, relative
        yield points, domains, distances, torch.randint(3, (row_count,), generator=generator), relative
