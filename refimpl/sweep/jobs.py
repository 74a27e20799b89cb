"""Jobs: validated runs with their directories, and the state of those directories."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout

from .. import catalog, runs
from ..common import records, schema
from ..common.files import compute_digest
from ..common.progress import track_progress
from ..data import Dataset
from ..data.preprocessing import preprocess_dataset

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """A run that has been validated, with everything that a worker process needs beside its data.

    Attributes:
        run: The run as it was planned.
        entry: Its method's entry in `catalog.METHODS`.
        config: Its description, as its record will hold it.
        run_id: The hash of `config`.
        code_version: The version of the code that its record must have.
        directory: Where its record and its model go.
        keep_model: Whether to save the model.
        kind: The kind of data that the method gets, one of `catalog.KINDS`.
        source_count: The number of source domains.
        source_row_count: The number of rows in them.
        target_row_count: The number of rows in the target domains.
    """

    run: runs.Run
    entry: catalog.Entry
    config: dict[str, Any]
    run_id: str
    code_version: str
    directory: Path
    keep_model: bool
    kind: str
    source_count: int
    source_row_count: int
    target_row_count: int

    @property
    def failure_path(self) -> Path:
        """The record of its failure, if it failed."""
        return self.directory / records.FAILURE_FILE

    def is_finished(self) -> bool:
        """Return whether `directory` holds a result of the present code."""
        return self.is_current_result(self.directory / records.RESULT_FILE)

    def is_current_result(self, path: Path) -> bool:
        """Return whether the file `path` exists, is undamaged, and holds a result of the present code."""
        try:
            return records.is_current(records.read_records(path)[0], self.code_version)
        except schema.UnsupportedFormatError:
            raise
        except (FileNotFoundError, ValueError):
            return False

    def write_failure(self, reason: str) -> None:
        """Record that the run failed for `reason`."""
        records.write_record(self.directory, {"config": self.config, "reason": reason}, records.FAILURE_FILE)


def create_jobs(planned: Sequence[runs.Run], out: Path, cache: runs.DatasetCache, keep_models: bool) -> list[Job]:
    """Validate every run and return its job. Raises `ValueError` for the first run that cannot start.

    Args:
        planned: The runs. Those that differ only by their role in a report get the same `run_id`.
        out: The sweep's output directory, which is only read.
        cache: Loads their data.
        keep_models: Whether to save models. A run that only holds sources out never does.
    """
    existing_directories = records.find_run_directories(out)
    checked_problems: set[str] = set()
    jobs = []
    for run in track_progress(planned, "checking"):
        resolved = runs.resolve_run(run, cache.load(run))
        roles = resolved.roles._replace(seed=0)
        problem = compute_digest(cache.build_request(run), resolved.family.name, roles, run.backbone, run.encoder)
        if problem not in checked_problems:
            description = runs.check_run(resolved)
            if not checked_problems and schema.COMPARISON in run.tables:
                _, preprocessor = preprocess_dataset(resolved.data, roles.sources, adapts=resolved.family.adapts)
                log.info("%s", f"{description}\n{preprocessor.format_summary()}".strip())
            checked_problems.add(problem)
        config = resolved.build_description()
        run_id = schema.compute_run_id(config)
        domain_sizes = resolved.data.domain.bincount(minlength=len(resolved.data.domains))
        job = Job(
            run=run,
            entry=catalog.get_entry(run.method),
            config=config,
            run_id=run_id,
            code_version=resolved.code_version,
            directory=existing_directories.get(run_id, [records.get_run_directory(out, config)])[0],
            keep_model=keep_models and list(run.tables) != [schema.HELD_OUT],
            kind=resolved.kind,
            source_count=len(roles.sources),
            source_row_count=int(domain_sizes[roles.sources].sum()),
            target_row_count=int(domain_sizes[roles.targets].sum()),
        )
        jobs.append(job)
    return jobs


def run_job(job: Job, dataset: Dataset, device: torch.device, *, blocking: bool) -> bool:
    """Train `job` on `dataset` unless it is finished, and write its record.

    Returns:
        False if `blocking` is false and another launcher holds the job's directory, and otherwise True.
    """
    try:
        lock = runs.acquire_run_lock(job.directory, blocking=blocking)
    except Timeout:
        return False
    with lock:
        if not job.is_finished():
            resolved = replace(runs.resolve_run(job.run, dataset), code_version=job.code_version)
            if schema.compute_run_id(resolved.build_description()) != job.run_id:
                raise ValueError("the data, the taxonomy or the encoder changed during the sweep")
            runs.execute_run(resolved, job.directory, device, job.keep_model, job.directory.parent)
    return True
