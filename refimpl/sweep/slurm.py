"""Run jobs on a Slurm cluster, as one job array submitted through submitit."""

import logging
import math
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import runs
from .jobs import Job
from .local import run_locally
from .workers import WorkerPool

log = logging.getLogger(__name__)

MAX_TASK_COUNT = 64  # in the job array; each task runs a batch of jobs, and keeps its data loaded between them
DEFAULT_MEMORY = "24G"
WORKERS_PER_GPU = 4
STARTUP_MINUTES = 10  # added to the estimate, for imports, the kernel build and decoding images
MAX_DEFAULT_MINUTES = 240  # below the usual QOS limits, which `sinfo` does not show; longer work is requeued
SPARE_REQUEUE_COUNT = 20
POLL_SECONDS = 10
TERMINAL_STATES = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
}  # fmt: skip


@dataclass(frozen=True)
class Partition:
    """What `sinfo` reports of a partition.

    Attributes:
        name: The partition's name.
        has_gpu: Whether any of its nodes has a GPU.
        core_count: The most CPUs that one of its nodes has.
        max_minutes: Its time limit, or None if it has none.
    """

    name: str
    has_gpu: bool
    core_count: int
    max_minutes: int | None


@dataclass(frozen=True)
class Allocation:
    """What each task of the job array asks for.

    Attributes:
        partition: Where it runs.
        device: "cpu", or the name of its one GPU.
        worker_count: Its concurrent runs, with one CPU each.
        minutes: The user's time limit, or None to derive one from the estimate.
    """

    partition: Partition
    device: str
    worker_count: int
    minutes: int | None


def parse_minutes(text: str) -> int:
    """Return the minutes, rounded up, in a Slurm time: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip())
    if match:
        fields = [int(field) for field in match[2].split(":")]
        unit_seconds = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
        seconds = sum(field * unit for field, unit in zip(fields, unit_seconds, strict=False))
        if minutes := int(match[1] or 0) * 24 * 60 + math.ceil(seconds / 60):
            return minutes
    raise ValueError(f"a Slurm time limit must be positive minutes, HH:MM:SS or D-HH:MM:SS, got {text!r}")


def query_partition(name: str) -> Partition:
    """Ask `sinfo` about the partition `name`."""
    if not shutil.which("sinfo"):
        raise ValueError("--slurm requires Slurm's commands, and sinfo is not on PATH")
    command = ["sinfo", "--noheader", "--exact", "--partition", name, "--format", "%l %c %G"]
    result = subprocess.run(command, capture_output=True, text=True)
    node_types = [line.split(maxsplit=2) for line in result.stdout.splitlines()]
    if not node_types:
        raise ValueError(f"Slurm has no partition {name!r}. {result.stderr}".strip())
    limits = [parse_minutes(limit) for limit, _, _ in node_types if limit != "infinite"]
    return Partition(
        name,
        has_gpu=any("gpu" in resources for _, _, resources in node_types),
        core_count=max(int(cores) for _, cores, _ in node_types),
        max_minutes=min(limits, default=None),
    )


def plan_allocation(
    partition_name: str, device: str | None, worker_count: int | None, time_limit: str | int | None
) -> Allocation:
    """Validate a sweep's options against the partition, and fill in their defaults."""
    partition = query_partition(partition_name)
    if device not in (None, "cpu", "cuda") or (device == "cuda" and not partition.has_gpu):
        expected = "cpu or cuda" if partition.has_gpu else "cpu"
        raise ValueError(f"device must be {expected} on the partition {partition_name!r}, got {device!r}")
    uses_gpu = partition.has_gpu and device != "cpu"
    if worker_count is None:
        worker_count = min(WORKERS_PER_GPU, partition.core_count) if uses_gpu else 1
    # sbatch lets this variable override the script, so submitit must be told the same time.
    time_limit = os.environ.get("SBATCH_TIMELIMIT") or time_limit
    minutes = None if time_limit is None else parse_minutes(str(time_limit))
    if minutes and partition.max_minutes and minutes > partition.max_minutes:
        raise ValueError(
            f"the time limit must be at most the {partition.max_minutes} minutes of the partition "
            f"{partition_name!r}, got {minutes}"
        )
    return Allocation(partition, "cuda:0" if uses_gpu else "cpu", worker_count, minutes)


class BatchRunner:
    """The callable of one array task. Its `checkpoint` method makes submitit requeue a task that is signalled."""

    def __init__(self, jobs: Sequence[Job], data_directory: Path, worker_devices: Sequence[str]) -> None:
        self.jobs = jobs
        self.data_directory = data_directory
        self.worker_devices = worker_devices

    def __call__(self) -> None:
        pending = [job for job in self.jobs if not job.is_finished()]
        with WorkerPool(runs.DatasetCache(self.data_directory)) as pool:
            for _ in run_locally(pending, pool, self.worker_devices):
                pass

    def checkpoint(self) -> object:
        """Resubmit the same batch: finished runs have their records, and the others their checkpoints."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def run_on_slurm(
    jobs: Sequence[Job], job_seconds: Mapping[str, float], allocation: Allocation, data_directory: Path, out: Path
) -> Iterator[Job]:
    """Submit `jobs`, and yield each one when it has a result or a failure record.

    Args:
        jobs: Dealt out to at most `MAX_TASK_COUNT` tasks.
        job_seconds: Each job's estimated time, by run id. A job without one counts as the mean.
        allocation: From `plan_allocation`.
        data_directory: Holds the downloaded data sets.
        out: The sweep's output directory. submitit's scripts and logs go to `slurm/` in it.
    """
    import submitit  # optional, so a local sweep must not import it

    batches = [list(jobs[start::MAX_TASK_COUNT]) for start in range(min(MAX_TASK_COUNT, len(jobs)))]
    worker_count = min(allocation.worker_count, len(batches[0]))
    mean_seconds = sum(job_seconds.values()) / max(len(job_seconds), 1)
    longest_seconds = max(sum(job_seconds.get(job.run_id, mean_seconds) for job in batch) for batch in batches)
    work_minutes = STARTUP_MINUTES + math.ceil(2 * longest_seconds / 60)  # the estimate holds to a factor of 2
    max_minutes = min(MAX_DEFAULT_MINUTES, allocation.partition.max_minutes or MAX_DEFAULT_MINUTES)
    minutes = allocation.minutes or min(work_minutes, max_minutes)

    executor = submitit.SlurmExecutor(out / "slurm", max_num_timeout=SPARE_REQUEUE_COUNT + work_minutes // minutes)
    executor.update_parameters(
        job_name="refimpl",
        partition=allocation.partition.name,
        time=minutes,
        signal_delay_s=min(90, 15 * minutes),
        cpus_per_task=worker_count,
        mem=os.environ.get("SBATCH_MEM_PER_NODE", DEFAULT_MEMORY),
        gres=None if allocation.device == "cpu" else "gpu:1",
        additional_parameters={"requeue": True},  # a cluster may disable it by default
    )
    runners = [BatchRunner(batch, data_directory, [allocation.device] * worker_count) for batch in batches]
    try:
        tasks = executor.submit_array(runners)
    except submitit.core.utils.FailedJobError as error:
        raise ValueError(f"sbatch rejected the jobs (--slurm-time is {minutes} minutes): {error}") from None
    log.info("submitted %d Slurm jobs of up to %d minutes; their logs are in %s", len(tasks), minutes, out / "slurm")
    yield from _wait_for_tasks({task.job_id: batch for task, batch in zip(tasks, batches, strict=True)})


def _wait_for_tasks(pending: dict[str, list[Job]]) -> Iterator[Job]:
    """A failure record counts only once its task has ended, because a requeued task tries the job again."""
    while pending:
        time.sleep(POLL_SECONDS)
        states = _query_task_states()
        for task_id, batch in pending.items():
            state = "UNKNOWN" if states is None else states.get(task_id)
            has_ended = state is None or state in TERMINAL_STATES
            pending[task_id] = []
            for job in batch:
                if job.is_finished():
                    yield job
                elif has_ended:
                    if not job.failure_path.exists():
                        job.write_failure(
                            f"Slurm job {task_id} ended ({state or 'no longer listed'}) before this run did: "
                            "repeat the command to resume"
                        )
                    yield job
                else:
                    pending[task_id].append(job)
        pending = {task_id: batch for task_id, batch in pending.items() if batch}


def _query_task_states() -> dict[str, str] | None:
    """Return the state of each of the user's Slurm jobs, or None if the controller does not answer.

    submitit would ask `sacct`, which a cluster without accounting lacks. `--all` includes hidden partitions, and the
    `SQUEUE_` variables are removed because they filter the list.
    """
    command = ["squeue", "--me", "--all", "--states=all", "--array", "--noheader", "--format", "%i %T"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if result.returncode:
        return None
    return dict(line.split(maxsplit=1) for line in result.stdout.splitlines())
