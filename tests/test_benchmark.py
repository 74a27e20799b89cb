"""The benchmarks' entry for pytest, whole commands' timings, and the performance page. Nothing here asserts a time."""

import subprocess
import sys

import numpy as np
import pytest
from benchmarks import summary
from helpers import ROOT, run_python


def test_the_performance_page_has_the_tables_of_the_result_files():
    assert list(summary.RESULT_DIRECTORY.glob("*.json"))
    assert summary.PAGE.read_text("utf-8") == summary.render_page(), "run: python tests/benchmarks/summary.py"


def test_the_speed_up_is_against_the_fastest_peer_that_ran():
    workload = {"family": "contrastive", "shape": "8 x 4", "precision": "float32", "flop_count": 2e9}
    outcomes = {
        "refimpl": {"milliseconds": [1, 2, 3], "megabytes": 5},
        "slow": {"milliseconds": [1, 9, 9], "megabytes": 1},
        "fast": {"milliseconds": [4, 5, 6], "megabytes": 70},
        "broken": {"error": "out of memory"},
    }
    text = summary.format_result(
        {
            "machine": {"gpu": "A GPU", "core_count": 2, "torch": "2", "matmul_flops": {"float32": 4e12}},
            "checks": [{"name": "memcheck", "passed": False}],
            "timings": [workload | {"implementation": name} | outcome for name, outcome in outcomes.items()],
        }
    )
    assert "| contrastive 8 x 4, float32 | 2 | 5 (fast) | 2.5x | 5 | 70 | 25% |" in text
    assert "Failed: memcheck." in text
    assert "broken on contrastive 8 x 4" in text


@pytest.mark.benchmark
def test_contrastive_whole_fond_taxonomist_and_training_step(capsys):
    with capsys.disabled():
        assert subprocess.run([sys.executable, ROOT / "tests" / "benchmarks" / "run.py"]).returncode == 0


def time_command(benchmark, *arguments):
    process = benchmark.pedantic(run_python, arguments, rounds=1)
    assert process.returncode == 0, process.stderr


@pytest.mark.benchmark
@pytest.mark.parametrize(
    "arguments", [("-c", "import torch"), ("-c", "import refimpl.fond"), ("-m", "refimpl", "--help")], ids=" ".join
)
def test_startup(arguments, benchmark):
    time_command(benchmark, *arguments)


@pytest.mark.benchmark
def test_first_build(benchmark, tmp_path, monkeypatch):
    monkeypatch.setenv("REFIMPL_CACHE", str(tmp_path))
    time_command(benchmark, "-m", "refimpl", "build")


@pytest.mark.benchmark
def test_training_on_a_million_rows(benchmark, tmp_path):
    lines = []
    for index, features in enumerate(np.random.default_rng(0).random((1000, 8))):
        label = "" if index % 4 == 3 else index % 5
        lines.append(f"d{index % 4},{label},{','.join(f'{value:.4f}' for value in features)}\n")
    (tmp_path / "rows.csv").write_text("domain,label,a,b,c,d,e,f,g,h\n" + "".join(lines) * 1000)
    options = ["--method", "fond", "--data", tmp_path / "rows.csv", "--out", tmp_path / "run", "--steps", "100"]
    time_command(benchmark, "-m", "refimpl", "train", *options)
