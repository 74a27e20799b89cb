"""What whole runs cost on large inputs: `pytest -m benchmark tests/test_scale.py`. Nothing here asserts a time."""

import json
import os
import resource
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from refimpl import catalog, runs
from refimpl.data import tabular

pytestmark = pytest.mark.benchmark
STEP_COUNT = 20
MEMORY_LIMIT = 4 << 30

# Prints a line for each method: its name, its record's seconds, the whole run's CPU time and the peak memory.
TRAIN_METHODS = """
import json, resource, sys, time, torch
from refimpl import catalog, runs
torch.set_num_threads(1)
for name in sys.argv[2:]:
    taxonomy = "tree.nwk" if catalog.get_entry(name).supports_adaptation else None
    start_time = time.process_time()
    run = runs.Run(name, "rows.npz", taxonomy=taxonomy, settings={"steps": int(sys.argv[1])})
    seconds = runs.train_run(run, name, device="cpu")["seconds"]
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps([name, seconds, time.process_time() - start_time, peak_kib]), flush=True)
"""


def format_seconds(seconds):
    return ", ".join(f"{phase} {value:5.2f} s" for phase, value in seconds.items())


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))


@pytest.mark.parametrize("domain_count", [100, 1000, 10_000])
def test_every_method_on_many_domains_within_4_gib(domain_count, tmp_path, capsys):
    """Ten rows a domain, of 8 features and 4 classes. A quarter of the domains are sources."""
    rng = np.random.default_rng(0)
    domain = np.arange(10 * domain_count) // 10
    y = rng.integers(4, size=len(domain))
    x = 2 * np.eye(8)[y] + rng.normal(size=(domain_count, 8))[domain] / 2 + rng.normal(size=(len(y), 8))
    np.savez(tmp_path / "rows.npz", x=x, y=y, domain=domain, sources=np.arange(0, domain_count, 4))
    nodes = [str(index) for index in range(domain_count)]
    while len(nodes) > 1:
        nodes = [f"({','.join(nodes[start : start + 10])})" for start in range(0, len(nodes), 10)]
    (tmp_path / "tree.nwk").write_text(nodes[0] + ";")
    methods = [name for name, entry in catalog.METHODS.items() if catalog.TABLE in entry.reads and not entry.fixed]
    command = [sys.executable, "-c", TRAIN_METHODS, str(STEP_COUNT), *methods]
    process = subprocess.run(command, cwd=tmp_path, preexec_fn=limit_memory, capture_output=True, text=True)
    with capsys.disabled():
        print(f"\n{domain_count} domains, {STEP_COUNT} steps, one thread")
        for name, seconds, cpu_seconds, peak_kib in map(json.loads, process.stdout.splitlines()):
            print(f"{name:17}{format_seconds(seconds)}; {cpu_seconds:5.1f} CPU-s; peak {peak_kib / 2**20:.1f} GiB")
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("class_count", [10, 2000])
@pytest.mark.parametrize("name", ["erm", "tsda"])
def test_setup_and_scoring_beside_training(name, class_count, capsys):
    """A table of 6,000 rows, 50 columns and 30 domains, of which 10 are targets, with the default settings."""
    rng = np.random.default_rng(0)
    y = np.arange(6000) % class_count
    x = rng.normal(size=(class_count, 50))[y] + rng.normal(size=(6000, 50))
    data = tabular.from_memory(x, y, rng.integers(30, size=6000), task="classification")
    run = runs.Run(name, "in memory", [str(domain) for domain in range(10)])
    record, _ = runs.fit_run(runs.resolve_run(run, data), torch.device("cpu"))
    with capsys.disabled():
        print(f"\n{name}, {class_count} classes: {format_seconds(record['seconds'])}")
    assert len(record["confusion"]["counts"]) > class_count / 2


def test_sweep_on_2500_photos_with_a_frozen_backbone(tmp_path, capsys):
    """Three domains and ten classes, one target, from an empty cache. It downloads the backbone."""
    rng = np.random.default_rng(0)
    for index in range(2500):
        directory = tmp_path / "photos" / "abc"[index % 3] / str(index % 10)
        directory.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(255, size=(20, 20, 3), dtype=np.uint8))
        image.resize((300, 300)).save(directory / f"{index}.jpg")
    command = [
        sys.executable,
        "-m",
        "refimpl",
        "sweep",
        "--data",
        "photos",
        "--target",
        "c",
        "--freeze",
        "--out",
        "out",
    ]
    environment = os.environ | {"REFIMPL_CACHE": "cache"}
    start_times = os.times()
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "Recommended" in process.stdout
    sizes_by_inode = {path.stat().st_ino: path.stat().st_size for path in (tmp_path / "out").rglob("*")}
    cpu_seconds = sum(os.times()[2:4]) - sum(start_times[2:4])
    with capsys.disabled():
        print(f"\n{process.stdout}{cpu_seconds:.0f} CPU-seconds, {sum(sizes_by_inode.values()) / 1e6:.0f} MB in --out")
