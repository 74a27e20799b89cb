"""Sweeps through the real submitit, on the commands of `fake_slurm.py`."""

import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest
from sweep_helpers import in_process  # noqa: F401

from refimpl import catalog, runs
from refimpl.method import Method
from refimpl.sweep import slurm, sweep

pytestmark = pytest.mark.usefixtures("in_process")  # for the estimate; a Slurm job has processes of its own


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Put the fake commands on PATH, and return their state directory."""
    state = tmp_path / "cluster"
    state.mkdir()
    for command in ("sinfo", "sbatch", "srun", "scontrol", "squeue"):
        words = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("fake_slurm.py")), str(state), command])
        (state / command).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        (state / command).chmod(0o755)
    monkeypatch.setenv("PATH", f"{state}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SQUEUE_PARTITION", "another")
    monkeypatch.setattr(slurm, "POLL_SECONDS", 0.3)
    return state


def read_sbatch_options(cluster):
    return dict(re.findall(r"#SBATCH --([\w-]+)=(.*)", (cluster / "script").read_text()))


def test_signalled_job_in_a_hidden_partition_is_requeued_and_finishes(cluster, table, tmp_path, monkeypatch):
    class Signalled(Method):
        def prepare(self, task):
            if "SLURM_JOB_ID" in os.environ and not (cluster / "requeued").exists():
                os.kill(os.getppid(), signal.SIGUSR2)  # Slurm signals every process of the job step
                os.kill(os.getpid(), signal.SIGUSR2)

    monkeypatch.setitem(catalog.METHODS, "signalled", catalog.Entry("Signalled", Signalled))
    monkeypatch.setattr(slurm, "MAX_TASK_COUNT", 1)
    planned = [runs.Run(method, str(table[0]), settings={"steps": 2}) for method in ("erm", "signalled")]
    assert sweep(planned, tmp_path / "out", slurm="short") == [], (cluster / "log").read_text()
    assert (cluster / "requeued").exists()
    assert len(list(tmp_path.glob("out/runs/*/result.json"))) == 2
    assert not list(tmp_path.glob("out/runs/*/failure.json"))


@pytest.mark.parametrize(
    ("steps", "options", "expected"),
    [
        (2, {"slurm": "gpu"}, {"time": "11", "gres": "gpu:1", "cpus-per-task": "4", "mem": "24G"}),
        (2, {"slurm": "gpu", "device": "cpu", "slurm_time": "1:30:00"}, {"time": "90", "cpus-per-task": "1"}),
        (10**9, {"slurm": "gpu", "workers": 2}, {"time": "240", "gres": "gpu:1", "cpus-per-task": "2"}),
        (10**9, {"slurm": "short"}, {"time": "30"}),
    ],
)
def test_jobs_ask_for_what_the_work_needs(steps, options, expected, cluster, table, tmp_path, monkeypatch):
    (cluster / "cancel").touch()
    monkeypatch.setattr(slurm, "MAX_TASK_COUNT", 2)
    planned = [runs.Run("erm", str(table[0]), seed=seed, settings={"steps": steps}) for seed in range(8)]
    failures = sweep(planned, tmp_path / "out", **options)
    actual = read_sbatch_options(cluster)
    assert expected.items() <= actual.items() and ("gres" in actual) == ("gres" in expected)
    assert len(failures) == 8 and "Slurm job 41_0 ended (CANCELLED)" in failures[0]["reason"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slurm": "absent"}, "no partition 'absent'"),
        ({"slurm": "short", "device": "cuda"}, "device must be cpu"),
        ({"slurm": "short", "slurm_time": 31}, "at most the 30 minutes"),
        ({"slurm": "short", "slurm_time": "1h"}, "got '1h'"),
        ({"slurm": "gpu", "slurm_time": "1-0"}, "(?s)--slurm-time is 1440 minutes.*QOSMaxWall"),
        ({"slurm_time": 5}, "requires --slurm"),
    ],
)
def test_invalid_requests_are_explained(options, message, cluster, table, tmp_path):
    with pytest.raises(ValueError, match=message):
        sweep([runs.Run("erm", str(table[0]))], tmp_path / "out", **options)


def test_sbatch_time_limit_variable_reaches_submitit(cluster, monkeypatch):
    monkeypatch.setenv("SBATCH_TIMELIMIT", "0:20:00")
    assert slurm.plan_allocation("short", None, None, None).minutes == 20


def test_every_slurm_time_format():
    expected = {"90": 90, "90:01": 91, "1:30:00": 90, "1-2": 1560, "1-2:03": 1563, "2-00:00:00": 2880}
    assert {text: slurm.parse_minutes(text) for text in expected} == expected
