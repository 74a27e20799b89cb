"""Sweeps with real worker processes, and the sharing of mocked GPUs."""

import json
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from helpers import run_python
from sweep_helpers import in_process  # noqa: F401

from refimpl import catalog, runs
from refimpl.__main__ import main
from refimpl.common import records
from refimpl.method import Method
from refimpl.sweep import local, sweep, workers
from refimpl.sweep.workers import JobError
from refimpl.training.trainer import DivergenceError

GIB = 1 << 30

REGISTERING_SCRIPT = """
from pathlib import Path

from refimpl import catalog, experiments, runs
from refimpl.method import Method
from refimpl.report import write_report
from refimpl.sweep import sweep


def main():
    scale = 1.0

    class Custom(Method):
        def loss(self, batch):
            return scale * super().loss(batch)

    catalog.METHODS["custom"] = catalog.Entry("Custom", Custom)
    planned = experiments.comparison(runs.Run("", "rows.csv", settings={"steps": 2}), seeds=1)
    planned = [run for run in planned if run.method in ("custom", "erm")]
    assert sweep(planned, "out", device="cpu", workers=1) == []
    written = {path: path.stat().st_mtime_ns for path in Path("out").glob("runs/*/result.json")}
    assert sweep(planned, "out", device="cpu", workers=1) == []
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())
    write_report("out")


if __name__ == "__main__":
    main()
"""


def test_method_registered_inside_main_runs_in_the_workers(table, tmp_path):
    (tmp_path / "script.py").write_text(REGISTERING_SCRIPT)
    result = run_python("script.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    metrics = {"custom": {}, "erm": {}}
    for record in records.read_all_records(tmp_path / "out"):
        metrics[record["config"]["method"]][str(record["config"]["targets"])] = record["metrics"]
    assert metrics["custom"] == metrics["erm"] and len(metrics["custom"]) == 3
    assert "Custom" in (tmp_path / "out" / "index.html").read_text("utf-8")


@pytest.mark.usefixtures("in_process")  # for the uninterrupted sweep
def test_killed_sweep_leaves_no_data_and_two_launchers_resume_it(table, tmp_path):
    def build_command(out):
        options = "--methods tsda dann --seeds 2 --steps 40 --set width=8 --workers 1 --device cpu".split()  # noqa: SIM905
        return ["sweep", "--data", str(table[0]), "--taxonomy", str(table[1]), "--out", str(out), *options]

    def start_launcher():
        environment = os.environ | {"TMPDIR": str(temporary)}
        command = [sys.executable, "-m", "refimpl", *build_command(resumed)]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)

    def read_outcome(out):
        results = [record | {"seconds": None} for record in records.read_all_records(out)]
        return results, [path.read_text().replace(str(out), "") for path in sorted(out.glob("report/*/*.csv"))]

    uninterrupted, resumed, temporary = (tmp_path / name for name in ("uninterrupted", "resumed", "temporary"))
    temporary.mkdir()
    killed_launcher = start_launcher()
    while len(finished := list(resumed.glob("runs/*/result.json"))) < 2:
        assert killed_launcher.poll() is None
        time.sleep(0.01)
    killed_launcher.send_signal(signal.SIGKILL)
    killed_launcher.wait()
    assert len(list(resumed.glob("runs/*/result.json"))) < 12
    assert not [path for path in temporary.rglob("*") if path.is_file()]

    finished[1].write_text(finished[1].read_text()[:200])
    modification_time = finished[0].stat().st_mtime_ns
    launchers = [start_launcher(), start_launcher()]
    assert main(build_command(uninterrupted)) == 0
    assert [launcher.wait(600) for launcher in launchers] == [0, 0]
    assert finished[0].stat().st_mtime_ns == modification_time
    assert read_outcome(resumed) == read_outcome(uninterrupted)
    assert len(read_outcome(uninterrupted)[0]) == 12


def test_runs_that_lack_memory_are_retried_and_other_failures_are_listed(table, tmp_path, monkeypatch):
    class Failing(Method):
        """With seed 1 or 2, the first attempt runs out of memory or is killed. With seed 3, every attempt does."""

        def prepare(self, task):
            seed = torch.initial_seed()
            marker = tmp_path / f"attempted-{seed}"
            is_first_attempt = not marker.exists()
            marker.touch()
            if seed == 2 and is_first_attempt:
                os.kill(os.getpid(), signal.SIGKILL)
            if seed == 3 or is_first_attempt:
                raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setitem(catalog.METHODS, "failing", catalog.Entry("Failing", Failing))
    planned = [runs.Run("failing", str(table[0]), seed=seed, settings={"steps": 2}) for seed in (1, 3)]
    planned += [runs.Run("erm", str(table[0]), settings={"steps": 5, "lr": 1e30})]
    planned += [runs.Run("failing", str(table[0]), seed=2, settings={"steps": 2})]
    failures = sweep(planned, tmp_path / "out", device="cpu", workers=2)
    reasons = {failure["config"]["seed"]: failure["reason"] for failure in failures}
    assert reasons.keys() == {0, 3}
    assert "stopped being finite" in reasons[0] and "out of memory" in reasons[3]
    results = (json.loads(path.read_text()) for path in tmp_path.glob("out/runs/*/result.json"))
    assert {result["config"]["seed"] for result in results} == {1, 2}


@pytest.mark.parametrize(
    ("gpu_count", "core_count", "run_gib", "requested", "expected_per_gpu"),
    [(1, 16, 8, None, 8), (1, 16, 2, None, 16), (4, 16, 2, None, 4), (2, 1, 2, None, 1), (1, 16, 90, None, 1),
     (1, 16, 0, None, 1), (2, 16, 90, 6, 3)],
)  # fmt: skip
def test_workers_share_a_gpu_as_far_as_memory_and_cores_allow(
    gpu_count, core_count, run_gib, requested, expected_per_gpu, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: core_count)
    gpus = [f"cuda:{index}" for index in range(gpu_count)]
    assert local.assign_worker_devices(gpus, requested, run_gib * GIB, 78 * GIB) == gpus * expected_per_gpu


def test_sharing_is_halved_until_every_run_fits():
    concurrency = []

    def map_jobs(function, jobs, worker_devices):
        concurrency.append(len(worker_devices))
        for job in jobs:
            fits = worker_devices.count("cuda:0") <= job.max_sharing
            yield job, True if fits else JobError("out of memory", may_be_out_of_memory=True)

    jobs = [Mock(max_sharing=limit) for limit in [8] * 8 + [2] * 8 + [1, 1, 1, 0]]
    ended = list(local.run_locally(jobs, SimpleNamespace(map_jobs=map_jobs), ["cuda:0", "cuda:1"] * 8))
    assert concurrency == [16, 8, 4, 2]
    assert ended == jobs
    assert [job for job in jobs if job.write_failure.called] == jobs[-1:]


@pytest.mark.parametrize(
    ("error", "device", "expected"),
    [
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), "cuda", True),
        (DivergenceError("the loss stopped being finite"), "cuda", False),
        (ValueError("a wrong setting"), "cuda", False),
        (RuntimeError("a wrong shape"), "cpu", False),
        (MemoryError(), "cpu", True),
    ],
)
def test_errors_that_sharing_may_cause(error, device, expected):
    assert workers._may_be_out_of_memory(error, torch.device(device)) == expected


@pytest.mark.parametrize(("device", "expected_process_count"), [("cuda:0", 3), ("cpu", 1)])
def test_gpu_worker_is_replaced_after_an_error(device, expected_process_count, monkeypatch):
    error = JobError("CUDA error: an illegal memory access", may_be_out_of_memory=True)
    worker_class = Mock(side_effect=lambda name, _: Mock(device=name, receive_result=lambda: error))
    monkeypatch.setattr(workers, "Worker", worker_class)
    monkeypatch.setattr(workers.multiprocessing.connection, "wait", list)
    with workers.WorkerPool(None) as pool:
        assert list(pool.map_jobs(None, "abc", [device])) == [(job, error) for job in "abc"]
    assert worker_class.call_count == expected_process_count
