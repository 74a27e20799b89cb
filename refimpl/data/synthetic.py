"""Generated data: `shapes`, after FOND's Figure 1, and TSDA's toy sets."""

import dataclasses
import math
import random

import torch
from torch import Tensor

from ..common import papers
from ..common.files import compute_digest
from ..taxonomy import Taxonomy
from . import Dataset, tabular

SHAPES = ("bar", "circle", "cross", "ring", "square", "star", "triangle")
# Each domain's colours of shape and background.
PALETTES = {
    "dotted": ((0.9, 0.3, 0.2), (0.1, 0.1, 0.25)),
    "noisy": ((0.3, 0.9, 0.4), (0.3, 0.2, 0.2)),
    "plain": ((0.7, 0.8, 1.0), (0.05, 0.05, 0.05)),
    "striped": ((1.0, 0.85, 0.3), (0.15, 0.25, 0.3)),
}


def generate_shapes(image_size: int) -> Dataset:
    """Generate images for the input size `image_size`. Shapes are classes; colours and textures are domains."""
    generator = torch.Generator().manual_seed(0)
    side = min(math.ceil(1.2 * image_size), 96)
    image_counts = papers.IMAGES["shapes"].domains
    batches, labels, domain_indices = [], [], []
    for domain_index, (domain, image_count) in enumerate(image_counts.items()):
        count = image_count // len(SHAPES)
        for class_index, shape in enumerate(SHAPES):
            batches.append(_draw_shapes(domain, shape, count, side, generator))
            labels += [class_index] * count
            domain_indices += [domain_index] * count
    return Dataset(
        x=torch.cat(batches),
        y=torch.tensor(labels),
        domain=torch.tensor(domain_indices),
        classes=SHAPES,
        domains=tuple(image_counts),
        fingerprint=compute_digest("shapes", side),
        benchmark="shapes",
        aspect=torch.ones(len(labels)),
    )


def _draw_shapes(domain: str, shape: str, count: int, side: int, generator: torch.Generator) -> Tensor:
    """Return uint8 [count, 3, side, side], each image with a random offset, scale and rotation."""
    offset_y, offset_x, scale, angle, phase = 2 * torch.rand(5, count, 1, 1, generator=generator) - 1
    grid = torch.linspace(-1, 1, side)
    plane = torch.complex(*torch.broadcast_tensors(grid - 0.15 * offset_x, grid[:, None] - 0.15 * offset_y))
    points = plane * torch.polar(1 / (0.6 + 0.1 * scale), 0.3 * angle)
    abs_x, abs_y, radius = points.real.abs(), points.imag.abs(), points.abs()
    is_inside = {
        "bar": (abs_x < 1) & (abs_y < 0.3),
        "circle": radius < 0.9,
        "cross": (abs_x.maximum(abs_y) < 1) & (abs_x.minimum(abs_y) < 0.25),
        "ring": (radius < 1) & (radius > 0.6),
        "square": abs_x.maximum(abs_y) < 0.8,
        "star": radius < 0.7 + 0.4 * torch.sin(-5 * points.angle()),
        "triangle": (points.imag < 0.7) & (1.7 * abs_x < points.imag + 1),
    }[shape]
    wave_x = torch.sin(18 * plane.real + 3 * phase)
    wave_y = torch.sin(18 * plane.imag)
    texture = {
        "dotted": (wave_x * wave_y > 0.5).float(),
        "noisy": torch.rand(radius.shape, generator=generator),
        "plain": torch.zeros_like(radius),
        "striped": (wave_x > 0).float(),
    }[domain]
    foreground, background = torch.tensor(PALETTES[domain])[..., None, None]
    return (255 * torch.where(is_inside[:, None], foreground, background) * (1 - 0.4 * texture[:, None])).byte()


# A domain's position is the mean index of the leaves that were merged into it from a perfect binary tree.
POSITIONS = {
    "dt14": [0, 1, 2.5, 4.5, 6, 7, 11.5, 16.5, 18, 19, 21.5, 25.5, 28, 29.5],
    "dt40": [0.5, 2, 3, 4.5, 6, 7, 8.5, 10.5, 13.5, 18, 19, 21.5, 24, 25, 26, 27, 28.5, 30.5, 32.5, 34.5,
             36, 37, 38, 39, 40, 41, 42.5, 44.5, 46, 47, 48.5, 50.5, 52.5, 54.5, 56, 57, 58, 59, 60.5, 62.5],
}  # fmt: skip
# The perfect tree's leaf count, and the increments of the angle and the radius from one leaf to the next.
SPIRALS = {"dt14": (32, 2 * math.pi / 59, 6 / 59), "dt40": (64, 128 * math.pi / 30 / 127, 12 / 127)}
ROWS_PER_CLASS = 50


def generate_toy_dataset(name: str, tree_seed: int = 0) -> Dataset:
    """Generate TSDA's toy data: two opposite clusters in each domain, along a spiral.

    Args:
        name: "dt14" or "dt40".
        tree_seed: 0 gives the paper's tree, and any other seed a randomly pruned one.
    """
    leaf_count, angle_step, radius_step = SPIRALS[name]
    newick, sources = papers.TREES[name]
    positions = POSITIONS[name]
    if tree_seed:
        newick, positions = _prune_perfect_tree(leaf_count, len(positions), random.Random(tree_seed))
    steps = torch.tensor(positions)
    centers = torch.view_as_real(torch.polar(1 + radius_step * steps, angle_step * steps))
    domain, y = torch.cartesian_prod(torch.arange(len(steps)), torch.arange(2).repeat_interleave(ROWS_PER_CLASS)).T
    noise = torch.randn(4 * len(y), 2, generator=torch.Generator().manual_seed(tree_seed))
    x = centers[domain] * (1 - 2 * y[:, None]) + noise[noise.norm(dim=1) < 1][: len(y)]
    taxonomy = Taxonomy.from_newick(newick)
    return dataclasses.replace(
        tabular.from_arrays(x, y, domain, taxonomy.leaves, sources),
        fingerprint=compute_digest(name, tree_seed),  # The last bits of a sine depend on the processor.
        benchmark=name,
        newick=newick,
        distances=taxonomy.distances(),
    )


def _prune_perfect_tree(leaf_count: int, domain_count: int, rng: random.Random) -> tuple[str, list[float]]:
    """Merge random sibling leaves of a perfect binary tree. Return the Newick text and each domain's position."""
    spans = [(start, 1) for start in range(leaf_count)]  # the first original leaf, and their number
    while len(spans) > domain_count:
        left_siblings = [
            index
            for index, (start, size) in enumerate(spans[:-1])
            if start % (2 * size) == 0 and spans[index + 1][1] == size
        ]
        index = rng.choice(left_siblings)
        start, size = spans[index]
        spans[index : index + 2] = [(start, 2 * size)]

    def format_subtree(start: int, size: int) -> str:
        if (start, size) in spans:
            return f"d{spans.index((start, size)):02}"
        return f"({format_subtree(start, size // 2)},{format_subtree(start + size // 2, size // 2)})"

    return format_subtree(0, leaf_count) + ";", [start + (size - 1) / 2 for start, size in spans]
