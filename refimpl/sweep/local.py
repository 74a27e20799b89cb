"""Run jobs on this machine: how many workers share each device, and the retry of jobs that lacked memory."""

import functools
import logging
from collections.abc import Iterator, Sequence

import torch

from ..training import devices
from .jobs import Job, run_job
from .workers import JobError, WorkerPool

log = logging.getLogger(__name__)

GPU_MEMORY_FRACTION = 0.85  # of the free memory; the rest absorbs fragmentation and cuDNN's workspaces


def list_devices(device: str | None) -> list[str]:
    """Return the devices that `device` selects. None and "cuda" select every GPU, if there is one."""
    selected = devices.select_device(device)
    return devices.list_gpus() if str(selected) == "cuda" else [str(selected)]


def assign_worker_devices(
    device_names: Sequence[str], worker_count: int | None, run_bytes: int = 0, free_bytes: int = 0
) -> list[str]:
    """Return one device name for each worker, cycling through the devices.

    Args:
        device_names: From `list_devices`.
        worker_count: The total number of workers. By default there is one for each core, and on GPUs no more than
            fit in memory, with at least one for each GPU.
        run_bytes: The GPU memory that the largest run needs, or 0 if that is unknown.
        free_bytes: The memory that is free on each GPU.
    """
    if worker_count is None:
        core_count = torch.get_num_threads()
        if list(device_names) == ["cpu"]:
            worker_count = core_count
        else:
            fitting_count = int(GPU_MEMORY_FRACTION * free_bytes / run_bytes) if run_bytes else 1
            worker_count = len(device_names) * max(1, min(fitting_count, core_count // len(device_names)))
    return [device_names[index % len(device_names)] for index in range(worker_count)]


def run_locally(jobs: Sequence[Job], pool: WorkerPool, worker_devices: Sequence[str]) -> Iterator[Job]:
    """Run `jobs` in `pool`, and yield each one when it has a result or a failure record.

    A job that another launcher holds is awaited after the others. A job that may have lacked memory while it shared
    its device resumes after the others with half as many workers, and fails only once it has a device to itself.
    """
    blocking = False
    while jobs:
        worker_devices = worker_devices[: len(jobs)]
        device_count = len(set(worker_devices))
        is_shared = len(worker_devices) > device_count
        locked_jobs = []
        out_of_memory_jobs = []
        for job, result in pool.map_jobs(functools.partial(run_job, blocking=blocking), jobs, worker_devices):
            if not isinstance(result, JobError):
                if result:
                    yield job
                else:
                    locked_jobs.append(job)
            elif result.may_be_out_of_memory and is_shared:
                out_of_memory_jobs.append(job)
            else:
                job.write_failure(result.reason)
                yield job
        if out_of_memory_jobs:
            worker_devices = worker_devices[: max(device_count, len(worker_devices) // 2)]
            log.info(
                "retrying %d runs that may have lacked memory, with --workers %d",
                len(out_of_memory_jobs),
                len(worker_devices),
            )
        jobs = out_of_memory_jobs + locked_jobs
        blocking = True
