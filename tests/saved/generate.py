"""Writes `format<N>.tar.xz`, the models, records and predictions that a released version really produces.

Run it with that version's source first on the path: `PYTHONPATH=<source> python tests/saved/generate.py`.
It uses only the names that every release has.
"""

import contextlib
import dataclasses
import json
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

from refimpl import catalog
from refimpl.model import Model
from refimpl.runs import Run, train_run
from refimpl.sweep import sweep

SHORT_RUN = {"steps": 10, "batch_size": 4, "width": 4, "lr": 0.01, "amp": False}
FROZEN_BACKBONE = {"backbone": "test_resnet.pt", "image_size": 32, "freeze": True}
SMALL_CNN = {"backbone": "small-cnn", "image_size": 16}


def write_inputs():
    """Write a table with a category, a missing cell and an outlier; a numeric table; images; and a backbone."""
    rng = np.random.default_rng(0)
    numeric_lines = ["domain,label,a,b"]
    mixed_lines = ["domain,label,a,b,colour"]
    for domain_index, domain in enumerate(["east", "north", "south", "west"]):
        for row in range(12):
            label = row % (2 if domain == "north" else 3)
            a, b = 2 * np.eye(3)[label, :2] + 0.3 * domain_index + rng.normal(size=2)
            numeric_lines.append(f"{domain},class{label},{a:.2f},{b:.2f}")
            cell = {4: "", 7: "-9999"}.get(row if domain_index % 2 else 0, f"{b:.2f}")
            mixed_lines.append(f"{domain},class{label},{a:.2f},{cell},{rng.choice(['red', 'green', 'blue'])}")
            if row < 6:
                path = Path("images", domain, f"class{label}", f"{row}.png")
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray((60 * label + rng.integers(100, size=(4, 5, 3))).astype(np.uint8)).save(path)
    Path("numeric.csv").write_text("\n".join(numeric_lines) + "\n")
    Path("mixed.csv").write_text("\n".join(mixed_lines) + "\n")
    Path("tree.nwk").write_text("((east,north),(south,(west)));")
    weights = timm.create_model("test_resnet").state_dict()
    torch.save({name: make_compressible(tensor) for name, tensor in weights.items()}, FROZEN_BACKBONE["backbone"])


def make_compressible(tensor):
    """Make a large weight matrix periodic, so that the archive stays small. Other tensors are unchanged."""
    if tensor.dim() < 2 or tensor.numel() < 250:
        return tensor
    pattern = torch.randn(53, generator=torch.Generator().manual_seed(0)) / tensor[0].numel() ** 0.5
    return pattern[torch.arange(tensor.numel()) % len(pattern)].view(tensor.shape)


def build_runs(format_version):
    table = "numeric.csv" if format_version == 1 else "mixed.csv"
    for method in catalog.METHODS:
        taxonomy = None if method in catalog.GENERALIZATION else "tree.nwk"
        if method != "arm":
            yield "table", Run(method, table, ["west"], taxonomy=taxonomy, settings=SHORT_RUN)
        if method in ("linear", "fond+", "tsda", "tsda+"):
            yield "frozen", Run(method, "images", ["west"], taxonomy=taxonomy, settings=SHORT_RUN, **FROZEN_BACKBONE)
        if method in ("erm", "arm", "fond+"):
            yield "pixels", Run(method, "images", ["west"], settings=SHORT_RUN | {"lr": 1e-3}, **SMALL_CNN)


def write_models(format_version):
    """Train each run, and store the probabilities that this version predicts from its saved model."""
    probabilities = {}
    for kind, run in build_runs(format_version):
        directory = Path("models", f"{run.method}-{kind}")
        train_run(run, directory, device="cpu")
        saved = torch.load(directory / "model.pt", weights_only=True)
        saved["weights"] = {name: make_compressible(tensor) for name, tensor in saved["weights"].items()}
        torch.save(saved, directory / "model.pt")
        values = Model(directory).predict(run.data).probabilities.flatten().tolist()
        probabilities[directory.name] = {"data": run.data, "probabilities": [float(f"{p:.6g}") for p in values]}
    Path("probabilities.json").write_text(json.dumps(probabilities))


def write_sweep():
    """Sweep every method on images, and two on a table. `sweep.json` lists the runs."""
    settings = {"steps": 2, "batch_size": 4, "width": 4, "amp": False}
    runs = [Run(method, "numeric.csv", ["west"], settings=settings, study="table") for method in ("linear", "erm")]
    for method in catalog.METHODS:
        options = FROZEN_BACKBONE if method in catalog.ADAPTATION else SMALL_CNN
        runs.append(Run(method, "images", ["west"], settings=settings, study="images", **options))
    runs.append(dataclasses.replace(runs[3], study="the same run in another study"))
    assert not sweep(runs, "sweep", device="cpu", workers=1, keep_models=False)
    Path("sweep.json").write_text(json.dumps([dataclasses.asdict(run) for run in runs]))


def main():
    format_version = 2 if hasattr(Run, "tables") else 1
    archive_path = Path(__file__).absolute().with_name(f"format{format_version}.tar.xz")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_inputs()
        write_models(format_version)
        if format_version > 1:
            write_sweep()
        with tarfile.open(archive_path, "w:xz") as archive:
            for path in sorted(Path().rglob("*.*"), key=lambda path: (path.suffix, path)):
                if path.suffix != ".lock":
                    archive.add(path)


if __name__ == "__main__":
    main()
