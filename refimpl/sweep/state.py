"""A sweep's output directory: which jobs it lacks, its plans, and the results that have become stale."""

import collections
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import runs
from ..common import records, schema
from ..common.files import compute_digest
from ..data import datasets
from .jobs import Job

log = logging.getLogger(__name__)

OUTDATED_FILE = "result.outdated"  # a result that reports must not read
PLANS_DIRECTORY = "plans"
READER_OPTIONS = ("label_column", "domain_columns", "ignore_columns", "keep_labels", "task", "skip_unreadable")
# The key that names each further input of a run, and the key of the hash of its contents.
CONTENT_ID_KEYS = {"taxonomy": "taxonomy_id", "backbone": "backbone_id", "encoder": "encoder_id"}


def find_pending_jobs(jobs: Sequence[Job], out: Path) -> list[Job]:
    """Return one job for each run that has no current result in `out`, in its directory or in a pack."""
    packed = {
        schema.compute_run_id(record["config"]): record
        for path in out.glob(f"*{records.PACK_SUFFIX}")
        for record in records.read_records(path)
    }
    pending: dict[str, Job] = {}
    for job in jobs:
        is_packed = records.is_current(packed.get(job.run_id), job.code_version)
        if is_packed or job.is_finished() or job.is_current_result(job.directory / OUTDATED_FILE):
            continue
        if job.run_id not in pending or job.keep_model:
            pending[job.run_id] = job
    return list(pending.values())


def update_output_directory(jobs: Sequence[Job], out: Path, cache: runs.DatasetCache) -> None:
    """Write the plan of `jobs` into `out`, and rename the results that a report must no longer show.

    Those are the jobs' results from earlier code, and all results on earlier contents of the jobs' input files.
    The latter are restored if the same contents are planned again.
    """
    directories = records.find_run_directories(out)
    if stale_ids := _find_runs_on_changed_files(jobs, out, cache):
        log.info("the report leaves out %d earlier runs, because their input files have changed", len(stale_ids))
        _remove_from_plans(stale_ids, out)
    for run_id in stale_ids:
        for directory in directories.get(run_id, []):
            _mark_outdated(directory)
    for job in jobs:
        for directory in directories.get(job.run_id, []):
            if not job.is_current_result(directory / records.RESULT_FILE):
                _mark_outdated(directory)
        if job.is_current_result(job.directory / OUTDATED_FILE):
            (job.directory / OUTDATED_FILE).replace(job.directory / records.RESULT_FILE)
    roles = [[job.run_id, *(job.config[key] for key in schema.REPORT_ROLE_KEYS)] for job in jobs]
    plan_path = out / PLANS_DIRECTORY / (compute_digest(roles) + records.PACK_SUFFIX)
    records.write_pack(plan_path, ({"config": job.config} for job in jobs))


def _mark_outdated(directory: Path) -> None:
    (directory / records.FAILURE_FILE).unlink(missing_ok=True)
    if (directory / records.RESULT_FILE).exists():
        (directory / records.RESULT_FILE).replace(directory / OUTDATED_FILE)


def _remove_from_plans(run_ids: set[str], out: Path) -> None:
    for path in (out / PLANS_DIRECTORY).glob(f"*{records.PACK_SUFFIX}"):
        planned = records.read_records(path)
        remaining = [record for record in planned if schema.compute_run_id(record["config"]) not in run_ids]
        if not remaining:
            path.unlink(missing_ok=True)
        elif len(remaining) < len(planned):
            records.write_pack(path, remaining)


def _find_runs_on_changed_files(jobs: Sequence[Job], out: Path, cache: runs.DatasetCache) -> set[str]:
    """Return the ids of the runs in `out` that read one of the jobs' files when it had other contents."""
    run_by_path = {Path(job.run.data).resolve(): job.run for job in jobs if datasets.is_path(job.run.data)}
    current_data_ids = {job.config["data_id"] for job in jobs}
    current_content_ids = collections.defaultdict(set)
    for job in jobs:
        for name, content_id in _get_content_ids(job.config).items():
            current_content_ids[name].add(content_id)

    has_changed: dict[str, bool] = {}
    stale_ids = set()
    for config in (record["config"] for record in records.read_all_records(out)):
        is_stale = any(
            name in current_content_ids and content_id not in current_content_ids[name]
            for name, content_id in _get_content_ids(config).items()
        )
        run = run_by_path.get(Path(config["data"]).resolve())
        if run and config["data_id"] not in current_data_ids:
            options = {name: config[name] for name in READER_OPTIONS if name in config}
            key = compute_digest(run.data, options, config["data_id"])
            if key not in has_changed:
                has_changed[key] = _read_fingerprint(replace(run, **options), cache) != config["data_id"]
            is_stale = is_stale or has_changed[key]
        if is_stale:
            stale_ids.add(schema.compute_run_id(config))
    return stale_ids


def _get_content_ids(config: Mapping[str, Any]) -> dict[tuple[object, ...], str]:
    """Return the hash of each named input. A taxonomy's depends on the data, which is part of the key."""
    return {
        (key, config[key], config["data_id"]): config[id_key]
        for key, id_key in CONTENT_ID_KEYS.items()
        if config.get(key)
    }


def _read_fingerprint(run: runs.Run, cache: runs.DatasetCache) -> str | None:
    """Return the fingerprint that the data of `run` has now, or None if its options no longer fit the file."""
    try:
        return cache.load(run).fingerprint
    except ValueError:
        return None
