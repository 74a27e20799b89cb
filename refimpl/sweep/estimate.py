"""What a sweep will cost: one profile for each group of similar jobs, extrapolated to all of them."""

import collections
import logging
import math
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from ..catalog import PIXELS
from ..common.names import format_names
from ..common.progress import track_progress
from ..data import sources
from ..training import devices
from ..training.splits import VALIDATION_DIVISOR
from . import local, slurm
from .jobs import Job
from .profiling import Profile, profile_job
from .workers import JobError, WorkerPool

log = logging.getLogger(__name__)

RUN_OVERHEAD_SECONDS = 0.1  # locking, scoring, and writing the record and the model
MIN_GROUP_SIZE = 3
DAY_SECONDS = 24 * 3600
SCALED_SETTINGS = ("steps", "batch_size", "eval_every")  # extrapolated, so they need no profile of their own


@dataclass
class Estimate:
    """The cost of a list of jobs.

    Attributes:
        job_seconds: The time of each job alone on its device, by run id. A job whose profile failed has none.
        step_seconds: The sum over the jobs of the time in training steps, during which a job occupies a GPU.
        extraction_seconds: The time for frozen features, which one worker computes while the others wait.
        warmup_seconds: The time of a worker's first step, which tunes and compiles kernels.
        weights_bytes: The download size of each backbone that is not on disk.
        run_bytes: The GPU memory that the largest job needs.
        free_bytes: The least memory that is free on any of the GPUs.
    """

    job_seconds: dict[str, float] = field(default_factory=dict)
    step_seconds: float = 0
    extraction_seconds: float = 0
    warmup_seconds: float = 0
    weights_bytes: dict[str, int] = field(default_factory=dict)
    run_bytes: int = 0
    free_bytes: int = 0

    def compute_wall_seconds(self, worker_count: int, gpu_count: int = 0) -> float:
        """Return the sweep's duration with `worker_count` concurrent jobs, which take turns on `gpu_count` GPUs."""
        bounds = [sum(self.job_seconds.values()) / worker_count, *self.job_seconds.values()]
        if gpu_count:
            bounds.append(self.step_seconds / gpu_count)
        return self.warmup_seconds + self.extraction_seconds + max(bounds)


def estimate_jobs(
    jobs: Sequence[Job], pool: WorkerPool, device_names: Sequence[str], worker_count: int | None
) -> Estimate:
    """Profile one job of each group in `pool`, and extrapolate. A GPU runs one profile at a time.

    Args:
        jobs: The pending jobs.
        pool: Its workers stay alive, for the jobs themselves.
        device_names: From `local.list_devices`.
        worker_count: The limit on concurrent profiles, or None for one a core.
    """
    groups = {group[0].run_id: group for group in _group_jobs(jobs)}
    representatives = [group[0] for group in groups.values()]
    worker_devices = local.assign_worker_devices(device_names, worker_count)
    if device_names != ["cpu"]:
        worker_devices = worker_devices[: len(device_names)]
    results = pool.map_jobs(profile_job, representatives, worker_devices[: len(jobs)])

    estimate = Estimate()
    extraction_seconds = {}
    free_bytes = []
    for representative, profile in track_progress(results, "estimating", len(groups)):
        config = representative.config
        if isinstance(profile, JobError):
            log.info("the estimate leaves out %s, which failed: %s", config["method"], profile.reason)
            continue
        for job in groups[representative.run_id]:
            step_seconds, other_seconds = _extrapolate(profile, job)
            estimate.job_seconds[job.run_id] = step_seconds + other_seconds
            estimate.step_seconds += step_seconds
        if profile.download_bytes:
            estimate.weights_bytes[config["backbone"]] = profile.download_bytes
        if profile.extraction_seconds:
            extraction_seconds[config["data_id"], config["backbone"], config["image_size"]] = profile.extraction_seconds
        estimate.warmup_seconds = max(estimate.warmup_seconds, profile.warmup_seconds)
        estimate.run_bytes = max(estimate.run_bytes, profile.gpu_bytes)
        free_bytes.append(profile.free_gpu_bytes)
    estimate.extraction_seconds = sum(extraction_seconds.values())
    estimate.free_bytes = min(free_bytes, default=0)
    return estimate


def _group_jobs(jobs: Sequence[Job]) -> list[list[Job]]:
    """Return the groups of jobs that share a profile, each with the job to profile first.

    Jobs share one if they do the same operations on the same data. Where a data set has too few such jobs to justify
    its own profile, they share that of the largest data set.
    """
    sizes = collections.Counter((_get_operations_key(job), _get_data_key(job)) for job in jobs)
    groups: dict[Hashable, list[Job]] = collections.defaultdict(list)
    for job in jobs:
        key = (_get_operations_key(job), _get_data_key(job))
        groups[key if sizes[key] >= MIN_GROUP_SIZE else key[0]].append(job)
    return [sorted(group, key=_get_size, reverse=True) for group in groups.values()]


def _get_operations_key(job: Job) -> Hashable:
    """Float settings are rates and weights, which do not change the operations of a step."""
    config = job.config
    structure = tuple(
        (name, value)
        for name, value in config["settings"].items()
        if name not in SCALED_SETTINGS and not isinstance(value, float)
    )
    inputs = (job.kind, config["backbone"], config["image_size"], config["encoder"])
    return config["method"], config["family"], repr(structure), inputs


def _get_data_key(job: Job) -> Hashable:
    """A backbone's step costs the same on any images, given the number of sources."""
    return job.source_count if job.kind == PIXELS else job.config["benchmark"] or job.config["data_id"]


def _get_size(job: Job) -> tuple[int, int]:
    """Return a sort key. On pixels, the batch size determines the memory."""
    batch_size = job.config["settings"]["batch_size"] if job.kind == PIXELS else 0
    return batch_size, job.source_row_count + job.target_row_count


def _extrapolate(profile: Profile, job: Job) -> tuple[float, float]:
    """Return the seconds that `job` spends in training steps, and in everything else."""
    settings = job.config["settings"]
    fixed_seconds = RUN_OVERHEAD_SECONDS + profile.fixed_seconds
    if not profile.step_seconds:
        return 0, fixed_seconds + profile.row_seconds * (job.source_row_count + job.target_row_count)
    step_seconds = settings["steps"] * profile.step_seconds
    if job.kind == PIXELS:
        step_seconds *= settings["batch_size"] / profile.batch_size
    validation_count = 2 + (settings["steps"] // settings["eval_every"] if settings.get("eval_every") else 0)
    evaluated_rows = validation_count * job.source_row_count / VALIDATION_DIVISOR + job.target_row_count
    return step_seconds, fixed_seconds + profile.row_seconds * evaluated_rows


def format_estimate(
    estimate: Estimate,
    jobs: Sequence[Job],
    missing_datasets: Sequence[str],
    worker_devices: Sequence[str],
    allocation: slurm.Allocation | None,
) -> str:
    """Return the download size and the time, and for a long sweep how to shorten it.

    Args:
        estimate: From `estimate_jobs`.
        jobs: The pending jobs.
        missing_datasets: The data sets to download.
        worker_devices: The device of each local worker.
        allocation: What each Slurm job asks for, or None for a local sweep.
    """
    download_bytes = {name: sources.DOWNLOADED[name].size_bytes for name in missing_datasets} | estimate.weights_bytes
    lines = ["download: nothing"]
    if download_bytes:
        lines = [f"download: about {format_bytes(sum(download_bytes.values()))} ({format_names(download_bytes, 12)})"]
    if not estimate.job_seconds:
        return "\n".join([*lines, "time: unknown"])

    device = torch.device(worker_devices[0])
    hardware = devices.describe_device(device)
    if allocation:
        task_count = min(len(jobs), slurm.MAX_TASK_COUNT)
        gpu_count = 0 if device.type == "cpu" else task_count
        seconds = estimate.compute_wall_seconds(task_count * allocation.worker_count, gpu_count)
        conditions = f"if {task_count} Slurm jobs run at once, each as fast as this machine's {hardware}"
        if allocation.device != "cpu" and device.type == "cpu":
            conditions += "; the partition's GPUs will be faster"
    else:
        used_devices = worker_devices[: len(jobs)]
        gpu_count = 0 if device.type == "cpu" else len(set(used_devices))
        seconds = estimate.compute_wall_seconds(min(len(used_devices), os.cpu_count() or 1), gpu_count)
        conditions = f"with --workers {len(used_devices)} on {f'{gpu_count} x ' if gpu_count else ''}{hardware}"
    lines.append(f"time: about {format_duration(seconds)} {conditions}")
    if seconds > DAY_SECONDS:
        lines.append(_suggest_smaller_sweep(estimate, jobs, has_gpu=device.type != "cpu" or allocation is not None))
    return "\n".join(lines)


def _suggest_smaller_sweep(estimate: Estimate, jobs: Sequence[Job], has_gpu: bool) -> str:
    """List the options that would shorten this sweep, each with the fraction of its time that would remain."""

    def format_fraction(remaining: Iterable[Job]) -> str:
        seconds = sum(estimate.job_seconds.get(job.run_id, 0) for job in remaining)
        fraction = seconds / sum(estimate.job_seconds.values())
        return f"{fraction:.0%} of the time" if fraction >= 0.01 else "under 1% of the time"

    options = []
    if any(job.run.budget == "paper" for job in jobs):
        options.append("the standard budget")
    if any(job.run.seed for job in jobs):
        options.append(f"--seeds 1 ({format_fraction(job for job in jobs if job.run.seed == 0)})")
    if any(job.run.draw for job in jobs):
        options.append(f"--draws 1 ({format_fraction(job for job in jobs if job.run.draw == 0)})")
    tables = list(dict.fromkeys(table for job in jobs if job.run.budget for table in job.run.tables))
    if len(tables) > 1:
        for table in tables:
            options.append(f"--only {table} ({format_fraction(job for job in jobs if table in job.run.tables)})")
    if not tables and any(job.kind == PIXELS for job in jobs):
        options.append("--freeze, or a smaller --image-size")
    options.append("fewer --methods or --steps")
    if not has_gpu:
        options.append("a GPU, or --slurm PARTITION")
    return "\n  ".join(["That is more than a day. An interrupted sweep resumes, and these make it shorter:", *options])


def format_duration(seconds: float) -> str:
    """Return `seconds` to two significant digits, in the largest unit of which there are at least two."""
    units = {"years": 365 * DAY_SECONDS, "days": DAY_SECONDS, "hours": 3600, "minutes": 60}
    for unit, unit_seconds in units.items():
        if seconds >= 2 * unit_seconds:
            return f"{float(f'{seconds / unit_seconds:.2g}'):g} {unit}"
    return f"{max(seconds, 2):.0f} seconds"


def format_bytes(byte_count: int) -> str:
    """Return `byte_count` in GB or MB."""
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{math.ceil(byte_count / 1e6)} MB"
