"""What several test files share. golden.npz holds values and gradients computed by the papers' authors' programs."""

import functools
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from refimpl import runs

ROOT = Path(__file__).parents[1]
TINY_IMAGE_OPTIONS = {"backbone": "small-cnn", "image_size": 16}
CLASSES_BY_DOMAIN = {"ink": ["cat", "dog"], "oil": ["dog", "owl"], "pencil": ["cat", "dog", "owl"]}


@functools.cache
def _load_golden_file():
    return dict(np.load(Path(__file__).with_name("golden.npz")))


def load_golden(prefix):
    """Return the arrays whose keys start with `prefix`, as attributes: tensors, or numbers for scalars."""
    arrays = {key.removeprefix(prefix): value for key, value in _load_golden_file().items() if key.startswith(prefix)}
    return SimpleNamespace(
        **{key: torch.tensor(array) if array.ndim else array.item() for key, array in arrays.items()}
    )


def assert_close(actual, expected, tolerance=1e-4, floor=1e-7):
    """Assert that the norm of the error is at most `tolerance` times that of `expected`, plus `floor`."""
    actual, expected = (torch.as_tensor(value, dtype=torch.float64).detach().cpu() for value in (actual, expected))
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= tolerance * expected.norm() + floor


def compute_value_and_gradient(loss, rows, *arguments, **options):
    rows = rows.detach().requires_grad_()
    value = loss(rows, *arguments, **options)
    return value.detach(), torch.autograd.grad(value, rows)[0]


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def train_on_cpu(output_directory, method, data, steps=3, **options):
    settings = {"steps": steps} | options.pop("settings", {})
    return runs.train_run(runs.Run(method, str(data), settings=settings, **options), output_directory, device="cpu")


def have_equal_weights(first_directory, second_directory):
    first, second = (
        torch.load(directory / "model.pt", weights_only=True)["weights"]
        for directory in (first_directory, second_directory)
    )
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def write_image_directory(root, classes_by_domain=CLASSES_BY_DOMAIN, images_per_class=6):
    """Write noisy images whose brightness determines their class."""
    rng = np.random.default_rng(0)
    classes = sorted({name for names in classes_by_domain.values() for name in names})
    for domain, names in classes_by_domain.items():
        for name in names:
            (root / domain / name).mkdir(parents=True)
            for index in range(images_per_class):
                pixels = 200 * classes.index(name) // (len(classes) - 1) + rng.integers(40, size=(12, 14, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(root / domain / name / f"{index}.png")
    return root


def write_table(path, target_labels=("", "")):
    """Write two separable classes, rotated a little more in each of four domains. The last two are the targets."""
    rng = np.random.default_rng(0)
    lines = ["domain,label,height,width"]
    for domain_index, domain in enumerate(["north", "east", "south", "west"]):
        labels = ("wet", "dry") if domain_index < 2 else target_labels
        direction = np.array([math.cos(0.3 * domain_index), math.sin(0.3 * domain_index)])
        for row in range(20 + domain_index):
            height, width = (-1) ** row * 3 * direction + rng.normal(0, 0.3, 2)
            lines.append(f"{domain},{labels[row % 2]},{height:.4f},{width:.4f}")
    path.write_text("\n".join(lines) + "\n")
    return path
