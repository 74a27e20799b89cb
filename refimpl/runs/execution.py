"""Training a resolved run, in memory or into a directory."""

import contextlib
import dataclasses
import logging
import platform
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout
from torch import nn

from .. import __version__, catalog
from ..common import records, schema
from ..common.files import compute_digest
from ..common.schema import Record, SavedModel
from ..data import Dataset
from ..data.preprocessing import Preprocessor, preprocess_dataset
from ..method import Method, backbones
from ..model import storage
from ..model.assembly import Inputs, build_method
from ..training import devices, frozen
from ..training.inputs import InputLoader
from ..training.tasks import BaseTask
from .resolution import ResolvedRun

log = logging.getLogger(__name__)

LOCK_FILE = "run.lock"


class PreparedRun(NamedTuple):
    """A run that is ready for its first step.

    Attributes:
        method: The untrained method, on the device.
        task: Its preprocessed data.
        inputs: What the model will read.
        preprocessor: What made the task's inputs from the run's data.
        frozen_encoder: The user's encoder, if it supplies frozen features.
    """

    method: Method
    task: BaseTask
    inputs: Inputs
    preprocessor: Preprocessor
    frozen_encoder: nn.Module | None


def check_run(resolved: ResolvedRun) -> str:
    """Raise the errors that would stop `resolved` after it has started. Returns its roles, for the user to check."""
    run = resolved.run
    if run.backbone and run.image_size:
        backbones.validate_backbone(run.backbone, run.image_size)
    return resolved.build_task().describe_roles()


def prepare_run(resolved: ResolvedRun, device: torch.device, *, pretrained: bool = True) -> PreparedRun:
    """Preprocess the data of `resolved` and build its method on `device`. This seeds torch's global generators.

    With `pretrained=False` a backbone that is trained starts from random weights, which is enough to time a step.
    """
    run = resolved.run
    data, preprocessor = preprocess_dataset(resolved.data, resolved.roles.sources, adapts=resolved.family.adapts)
    if summary := preprocessor.format_summary():
        log.info("%s", summary)
    inputs = _describe_inputs(resolved, data)
    torch.manual_seed(run.seed)
    frozen_encoder = None
    if resolved.kind == catalog.FROZEN and resolved.encoder is not None:
        frozen_encoder = inputs.get_network_spec(resolved.config.amp, resolved.encoder).build_encoder().module
        data = _extract_features(frozen_encoder, data, inputs.image_size, device)
    elif resolved.kind == catalog.FROZEN and data.has_images:
        assert run.backbone
        data = frozen.extract_frozen_features(data, run.backbone, inputs.image_size, resolved.config.amp, device)
    elif resolved.encoder is not None and not data.has_images:
        data = dataclasses.replace(data, is_raw=True)
    task = resolved.build_task(data, device)
    moments = None
    if resolved.kind in catalog.FEATURES:
        inputs = dataclasses.replace(inputs, features=data.feature_count)
        moments = task.compute_feature_moments()
    torch.manual_seed(run.seed)  # the initial weights must not depend on whether the features were cached
    method = build_method(
        resolved.entry,
        resolved.config,
        task.split.spec,
        inputs,
        moments=moments,
        user_encoder=resolved.encoder,
        pretrained=pretrained,
    )
    return PreparedRun(method.to(device), task, inputs, preprocessor, frozen_encoder)


def _describe_inputs(resolved: ResolvedRun, data: Dataset) -> Inputs:
    run = resolved.run
    inputs = Inputs(resolved.kind, resolved.family.adapts, backbone=run.backbone)
    if data.has_images:
        inputs = dataclasses.replace(inputs, image_size=run.image_size or 0, side=data.x.shape[-1])
    if resolved.encoder is None:
        return inputs
    inputs = dataclasses.replace(inputs, encoder=run.encoder or type(resolved.encoder).__qualname__)
    if data.has_images:
        return dataclasses.replace(inputs, row_shape=(3, inputs.image_size, inputs.image_size))
    return dataclasses.replace(inputs, row_shape=tuple(data.x.shape[1:]), row_dtype=data.x.dtype)


@torch.no_grad()
def _extract_features(encoder: nn.Module, data: Dataset, image_size: int, device: torch.device) -> Dataset:
    """Return `data` with each row replaced by the features of the user's frozen `encoder`."""
    encoder.to(device).eval()
    loader = InputLoader(data.x, device, image_size, is_raw=True)
    features = loader.map_rows(lambda batch: encoder(batch.x), [torch.arange(len(data.x))], [0])
    if not features.isfinite().all():
        row = int((~features.isfinite()).any(1).nonzero()[0])
        raise ValueError(f"encoder must return finite features, got NaN or infinity for row {row}")
    return dataclasses.replace(data, x=features, aspect=None, is_raw=False)


def fit_run(
    resolved: ResolvedRun, device: torch.device, checkpoint_path: Path | None = None
) -> tuple[Record, SavedModel]:
    """Train and score `resolved` on `device`, and return its record and its model.

    Nothing is written but the checkpoint at `checkpoint_path`, from which training also resumes.
    """
    log.info("training %s on %s", resolved.run.method, devices.describe_device(device))
    start_time = time.perf_counter()
    with devices.configure_device(device), torch.random.fork_rng(devices=[]), torch.enable_grad():
        prepared = prepare_run(resolved, device)
        method = prepared.method
        prepared_time = time.perf_counter()
        fit = prepared.task.fit_method(method, checkpoint_path)
        fitted_time = time.perf_counter()
        scores = prepared.task.score_method(method, fit)
    record = {
        "config": resolved.build_description(),
        "code": resolved.code_version,
        "versions": {"refimpl": __version__, "torch": str(torch.__version__), "python": platform.python_version()},
        "device": devices.describe_device(device),
        "backend": method.get_loss_backend(),
        "chosen": method.chosen,
        "selected": {"step": fit.selected.step, "validation": fit.selected.score},
        "history": [[result.step, result.score] for result in fit.history],
        "seconds": {
            "setup": round(prepared_time - start_time, 2),
            "training": round(fitted_time - prepared_time, 2),
            "scoring": round(time.perf_counter() - fitted_time, 2),
        },
        "newick": resolved.data.newick,
        **scores,
    }
    return record, _export_model(prepared, record)


def _export_model(prepared: PreparedRun, record: Record) -> SavedModel:
    method = prepared.method
    split = prepared.task.split
    saved = {
        "format": schema.FORMAT,
        "run": schema.compute_run_id(record["config"]),
        "method": record["config"]["method"],
        "version": method.version,
        "settings": dataclasses.asdict(method.config),
        "spec": storage.export_spec(method.spec),
        "newick": record["newick"],
        "leaves": list(split.leaves),
        "inputs": {key: getattr(prepared.inputs, key) for key in schema.INPUTS_KEYS},
        "preparation": prepared.preprocessor.to_dict(),
        "classes": split.classes,
        "domains": split.domains,
        "weights": storage.export_weights(method),
    }
    if prepared.frozen_encoder is not None:
        saved["frozen_weights"] = storage.export_weights(prepared.frozen_encoder)
    return saved


def execute_run(
    resolved: ResolvedRun,
    directory: Path,
    device: torch.device,
    keep_model: bool,
    shared_directory: Path | None = None,
) -> None:
    """Train `resolved` on `device`, resuming from a checkpoint in `directory`, and write its record there.

    The caller holds the directory's lock. `keep_model` also writes the model; see `save_model` for `shared_directory`.
    """
    run_id = schema.compute_run_id(resolved.build_description())
    checkpoint_path = directory / f"checkpoint-{compute_digest(run_id, resolved.code_version)}.pt"
    record, saved = fit_run(resolved, device, checkpoint_path)
    if keep_model:
        storage.save_model(saved, directory, shared_directory)
    else:  # an earlier version's model must not remain beside the new record
        (directory / storage.MODEL_FILE).unlink(missing_ok=True)
    records.write_record(directory, record)
    checkpoint_path.unlink(missing_ok=True)


def acquire_run_lock(directory: Path, *, blocking: bool) -> contextlib.AbstractContextManager[object]:
    """Create and lock a run's `directory`. If it is locked already and not `blocking`, raises `filelock.Timeout`."""
    directory.mkdir(parents=True, exist_ok=True)
    return FileLock(directory / LOCK_FILE).acquire(timeout=-1 if blocking else 0)


@contextlib.contextmanager
def lock_output_directory(directory: Path, description: dict[str, Any]) -> Iterator[Record | None]:
    """Lock `directory` for the run with `description`, and yield that run's earlier record if there is one.

    Raises `ValueError` if the directory is locked, or holds the record or the model of anything else.
    """
    try:
        lock = acquire_run_lock(directory, blocking=False)
    except Timeout:
        raise ValueError(f"output directory {directory} is locked by another process: choose another --out") from None
    with lock:
        record_path = directory / records.RESULT_FILE
        model_path = directory / storage.MODEL_FILE
        try:
            record = records.read_records(record_path)[0] if record_path.exists() else None
            saved = storage.load_model(model_path) if model_path.exists() else None
        except ValueError as error:
            raise ValueError(f"{error}: choose another --out, or move it away") from None
        run_ids = {schema.compute_run_id(record["config"])} if record else set()
        if saved and (saved["run"] or not record):  # only its record identifies a model of an earlier format
            run_ids.add(saved["run"])
        if run_ids - {schema.compute_run_id(description)}:
            raise ValueError(f"{directory} holds a run with other settings or data: choose another --out, or delete it")
        yield record
