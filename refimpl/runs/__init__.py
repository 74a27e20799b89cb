"""One run, from its description to its record and its model.

`train_run` does all of it. For data in memory, `fit_run(resolve_run(run, data), device)` writes no file.
"""

import logging
from pathlib import Path

from .. import catalog
from ..common import records
from ..common.schema import Record
from ..model import MODEL_FILE
from ..training import devices
from .execution import acquire_run_lock, check_run, execute_run, fit_run, lock_output_directory, prepare_run
from .resolution import IncompatibleDataError, ResolvedRun, attach_taxonomy, load_taxonomy, resolve_run
from .run import FLAT_TAXONOMY, DatasetCache, DatasetRequest, Run, to_name_tuple

__all__ = [
    "FLAT_TAXONOMY",
    "DatasetCache",
    "DatasetRequest",
    "IncompatibleDataError",
    "ResolvedRun",
    "Run",
    "acquire_run_lock",
    "attach_taxonomy",
    "check_run",
    "execute_run",
    "fit_run",
    "load_taxonomy",
    "lock_output_directory",
    "prepare_run",
    "resolve_run",
    "to_name_tuple",
    "train_run",
]

log = logging.getLogger(__name__)


def train_run(run: Run, out: str | Path, *, data_dir: str | Path = "data", device: str | None = None) -> Record:
    """Train `run` as `python -m refimpl train` does, unless `out` already holds its current result.

    Args:
        run: The run.
        out: The directory for `result.json` and `model.pt`.
        data_dir: Where downloaded data sets are stored.
        device: "cpu", "cuda", "cuda:N" or "mps". By default, an NVIDIA GPU if there is one.

    Returns:
        The run's record.
    """
    selected_device = devices.select_device(device)
    directory = Path(out)
    catalog.get_entry(run.method)  # report a misspelt name before reading the data
    resolved = resolve_run(run, DatasetCache(data_dir).load(run))
    log.info("%s", check_run(resolved))
    with lock_output_directory(directory, resolved.build_description()) as record:
        if records.is_current(record, resolved.code_version) and (directory / MODEL_FILE).exists():
            log.info("%s already holds this run", directory)
        else:
            execute_run(resolved, directory, selected_device, keep_model=True)
        return records.read_records(directory / records.RESULT_FILE)[0]
