"""Do the runs that have no record yet, on this machine or through Slurm."""

import logging
from collections.abc import Sequence
from pathlib import Path

from .. import runs
from ..common import records, schema
from ..common.progress import track_progress
from . import downloads, local, state
from .estimate import Estimate, estimate_jobs, format_estimate
from .jobs import create_jobs
from .slurm import plan_allocation, run_on_slurm
from .workers import WorkerPool

log = logging.getLogger(__name__)


def sweep(
    planned: Sequence[runs.Run],
    out: str | Path,
    *,
    data_dir: str | Path | runs.DatasetCache = "data",
    device: str | None = None,
    workers: int | None = None,
    slurm: str | None = None,
    slurm_time: str | int | None = None,
    keep_models: bool = True,
    download: bool = False,
    estimate_only: bool = False,
) -> list[schema.Record]:
    """Validate every run, log what the missing ones will cost, and do them.

    Args:
        planned: The runs.
        out: The output directory. Runs that it already holds are not repeated.
        data_dir: The directory of the downloaded data sets, or a cache of loaded ones.
        device: "cpu", "cuda" for every GPU, "cuda:N" or "mps". By default, every GPU if there is one.
        workers: The number of concurrent runs, in each job under Slurm. By default there is one for each core, and
            as many on a GPU as fit in its memory.
        slurm: The Slurm partition to submit the runs to, or None to run them here.
        slurm_time: The time limit of each Slurm job, as minutes or D-HH:MM:SS. By default it is estimated.
        keep_models: Whether to save each run's model beside its record.
        download: Whether to download missing data sets. Runs whose download fails are then left out.
        estimate_only: Stop after logging the estimate. Nothing is downloaded, and nothing is written to `out`.

    Returns:
        The records of the runs that failed.
    """
    if workers is not None and workers < 1:
        raise ValueError(f"workers must be 1 or more, got {workers}")
    if slurm_time is not None and not slurm:
        raise ValueError(f"--slurm-time {slurm_time} requires --slurm")
    allocation = plan_allocation(slurm, device, workers, slurm_time) if slurm else None
    device_names = local.list_devices(None if allocation and allocation.device != "cpu" else device)
    out = Path(out).absolute()
    cache = runs.DatasetCache.from_source(data_dir)
    if download or estimate_only:
        cache = downloads.PlaceholderCache(cache)
    missing_datasets = [
        name for name in {run.data: None for run in planned} if downloads.is_missing(name, cache.data_dir)
    ]
    jobs = create_jobs(planned, out, cache, keep_models)
    pending = state.find_pending_jobs(jobs, out)
    run_count = len({job.run_id for job in jobs})
    log.info("%s runs, %s of them done", f"{run_count:,}", f"{run_count - len(pending):,}")

    with WorkerPool(cache) as pool:
        estimate = Estimate()
        if pending and (log.isEnabledFor(logging.INFO) or allocation or device_names != ["cpu"]):
            estimate = estimate_jobs(pending, pool, device_names, None if allocation else workers)
        worker_devices = local.assign_worker_devices(device_names, workers, estimate.run_bytes, estimate.free_bytes)
        if pending:
            log.info("%s", format_estimate(estimate, pending, missing_datasets, worker_devices, allocation))
        if estimate_only:
            return []

        if missing_datasets:
            downloaded = downloads.download_for_runs([r for r in planned if r.data in missing_datasets], cache.data_dir)
            jobs = [job for job in jobs if job.run.data not in missing_datasets]
            jobs += create_jobs(downloaded, out, cache, keep_models)
            pending = state.find_pending_jobs(jobs, out)
        state.update_output_directory(jobs, out, cache)
        if not pending:
            return []
        if allocation:
            pool.stop_workers()
            ended = run_on_slurm(pending, estimate.job_seconds, allocation, cache.data_dir, out)
        else:
            ended = local.run_locally(pending, pool, worker_devices)
        failed = [job for job in track_progress(ended, "runs", len(pending), smoothing=0) if not job.is_finished()]
    return [records.read_records(job.failure_path)[0] for job in failed if job.failure_path.exists()]
