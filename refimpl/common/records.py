"""Reading and writing run records.

Every record has a `config`. A finished run's also has `metrics`, and a failed run's a `reason`. A record is stored as
a run directory's `result.json` or `failure.json`, or as a line of a pack, which holds many in one compressed file.
"""

import json
import logging
import lzma
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from . import migrations, schema
from .files import write_atomically
from .schema import Record

log = logging.getLogger(__name__)

RESULT_FILE = "result.json"
FAILURE_FILE = "failure.json"
PACK_SUFFIX = ".jsonl.xz"

_encode_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def get_run_directory(root: Path, config: Mapping[str, Any]) -> Path:
    """Return the directory for a new run with the description `config` in the sweep whose output is `root`."""
    return root / "runs" / f"{config['method']}-{schema.compute_run_id(config)}"


def find_run_directories(root: Path) -> dict[str, list[Path]]:
    """Return the directories of the sweep `root` that hold a result or a failure, by run id.

    A directory's name is not its id: earlier formats hashed other fields, and could store one run several times.
    """
    directories: dict[str, list[Path]] = {}
    for path in [*sorted(root.glob(f"runs/*/{RESULT_FILE}")), *sorted(root.glob(f"runs/*/{FAILURE_FILE}"))]:
        for record in _read_undamaged_records(path):
            directories.setdefault(schema.compute_run_id(record["config"]), []).append(path.parent)
    return {run_id: list(dict.fromkeys(paths)) for run_id, paths in directories.items()}


def is_current(record: Record | None, code_version: str) -> bool:
    """Return whether `record` is that of a finished run made by the code with `code_version`."""
    return record is not None and "metrics" in record and record.get("code") == code_version


def write_record(directory: Path, record: Record, file_name: str = RESULT_FILE) -> None:
    """Write `record` as `directory / file_name`, one key a line. A result replaces an earlier failure."""
    lines = [f'"{key}": {_encode_json(value)}' for key, value in ({"format": schema.FORMAT} | record).items()]
    with write_atomically(directory / file_name) as temporary_path:
        temporary_path.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
    if file_name == RESULT_FILE:
        (directory / FAILURE_FILE).unlink(missing_ok=True)


def write_pack(path: Path, records: Iterable[Record]) -> None:
    """Write `records` to `path` as compressed JSON lines."""
    with write_atomically(path) as temporary_path, lzma.open(temporary_path, "wt", encoding="utf-8") as file:
        file.writelines(_encode_json({"format": schema.FORMAT} | record) + "\n" for record in records)


def read_records(path: Path) -> list[Record]:
    """Return the records in the file `path`, in the present format. Raises `ValueError` if it holds anything else."""
    content = path.read_bytes()
    try:
        lines = lzma.decompress(content).splitlines() if path.name.endswith(PACK_SUFFIX) else [content]
        records = [json.loads(line) for line in lines]
        for record in records:
            if "method" not in record["config"]:
                raise KeyError("method")
            schema.check_format(record["format"], path)
        return [migrations.migrate_record(record) for record in records]
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, lzma.LZMAError) as error:
        raise ValueError(f"{path} is a damaged record, or another program's file") from error


def read_all_records(root: Path) -> list[Record]:
    """Return one record for each run below `root` and each role that it has in a report.

    A record read from a run directory gets the key `directory`, relative to `root`. Damaged files are logged.
    """
    records: list[Record] = []
    for path in sorted(root.rglob(f"*{PACK_SUFFIX}")):
        records += _read_undamaged_records(path)
    for path in [*sorted(root.rglob(FAILURE_FILE)), *sorted(root.rglob(RESULT_FILE))]:
        directory = path.parent.relative_to(root).as_posix()
        records += [record | {"directory": directory} for record in _read_undamaged_records(path)]
    records += [planned for record in records for planned in migrations.infer_planned_records(record)]
    return _merge_records(records)


def _read_undamaged_records(path: Path) -> list[Record]:
    try:
        return read_records(path)
    except schema.UnsupportedFormatError:
        raise
    except ValueError as error:
        log.warning("ignoring a file: %s", error)
        return []


def _merge_records(records: list[Record]) -> list[Record]:
    """Keep the last record of each run and role. A run is computed once, so all of its roles share its outcome."""
    latest_by_run: dict[str, Record] = {}
    latest_by_role: dict[tuple[Any, ...], Record] = {}
    for record in sorted(records, key=_get_completion):
        run_id = schema.compute_run_id(record["config"])
        latest_by_run[run_id] = record
        latest_by_role[run_id, *(record["config"][key] for key in schema.REPORT_ROLE_KEYS)] = record
    merged = []
    for (run_id, *_), record in latest_by_role.items():
        latest = latest_by_run[run_id]
        is_superseded = _get_completion(record) < _get_completion(latest) or record.get("code") != latest.get("code")
        merged.append(latest | {"config": record["config"]} if is_superseded else record)
    return merged


def _get_completion(record: Record) -> tuple[bool, bool]:
    """Return a sort key: planned, then failed, then finished."""
    return "metrics" in record, "reason" in record
