"""The three real tables that come with the package (see sets/CREDITS.md), and the adaptation tasks on them."""

import dataclasses
from pathlib import Path

import numpy as np

from ..taxonomy import Taxonomy
from . import Dataset, tabular

TABLE_DIRECTORY = Path(__file__).with_name("sets")
TASK_KINDS = {
    "activity": ("scattered", "clade", "skewed"),
    "seasons": ("scattered", "clade", "skewed"),
    "vowels": ("scattered", "clade"),  # A speaker has two rows of each vowel, which is too few to subsample.
}
FIRST_FRESH_DRAW = 2  # Draws 0 and 1 are for developing methods.


def load_task(name: str, kind: str = "scattered", draw: int = FIRST_FRESH_DRAW) -> Dataset:
    """Return a shipped table with a quarter of its domains as sources.

    Args:
        name: A key of `TASK_KINDS`.
        kind: "scattered" picks random sources, and "clade" those nearest to a random leaf. "skewed" is scattered,
            and subsamples the rows so that each domain has its own class proportions.
        draw: The random seed.
    """
    if kind not in TASK_KINDS[name]:
        raise ValueError(f"{name} has no {kind!r} tasks, only {', '.join(TASK_KINDS[name])}")
    with np.load(TABLE_DIRECTORY / f"{name}.npz") as file:
        content = dict(file)
    tree = Taxonomy.read(TABLE_DIRECTORY / f"{name}.nwk")
    y, domain, domain_names = content["y"], content["domain"], content["domain_names"]
    rng = np.random.default_rng(draw)
    order = rng.permutation(len(domain_names))
    if kind == "clade":
        distances = tree.distances(domain_names.tolist()).numpy()
        order = order[np.argsort(distances[order[0], order], kind="stable")]
    is_kept = np.ones(len(y), bool)
    if kind == "skewed":
        proportions = rng.dirichlet(np.ones(y.max() + 1), len(domain_names))
        keep_probabilities = (proportions / proportions.max(1, keepdims=True)).clip(0.05)
        is_kept = rng.random(len(y)) < keep_probabilities[domain, y]
    rows = rng.permutation(np.flatnonzero(is_kept))
    sources = np.sort(order[: len(domain_names) // 4])
    data = tabular.from_arrays(content["x"][rows], content["class_names"][y[rows]], domain[rows], domain_names, sources)
    return dataclasses.replace(data, benchmark=name, newick=tree.newick, distances=tree.distances(data.domains))
