"""What the tests of sweeps share."""

import numpy as np
import pytest
import torch

from refimpl.sweep.workers import JobError, WorkerPool


@pytest.fixture
def in_process(monkeypatch):
    """Run a sweep's jobs in this process, for tests that do not concern workers, which take seconds to start."""

    def map_jobs(pool, function, jobs, worker_devices):
        for job in jobs:
            try:
                yield job, function(job, pool.cache.load(job.run), torch.device("cpu"))
            except Exception as error:
                yield job, JobError(f"{type(error).__name__}: {error}", may_be_out_of_memory=False)

    monkeypatch.setattr(WorkerPool, "map_jobs", map_jobs)


def write_shifted_table(path, shift, flip_target_labels=False):
    """Write 8 sites whose feature moves by `shift` from one to the next, and return the options that read them."""
    domain = np.arange(320) // 40
    y = np.arange(320) % 2
    x = 2 * y + shift * domain + np.random.default_rng(0).normal(0, 0.2, 320)
    labels = np.where((domain >= 6) & flip_target_labels, 1 - y, y)
    rows = (f"s{site},{label},{value}\n" for site, label, value in zip(domain, labels, x, strict=True))
    path.write_text("site,kind,x\n" + "".join(rows))
    return ["--data", str(path), "--label-column", "kind", "--domain-columns", "site", "--taxonomy", "flat"]
