"""Model files. They hold tensors and plain values only (`schema.MODEL_KEYS`), and load with `weights_only=True`."""

import dataclasses
import os
import pickle
import shutil
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn

from ..common import migrations, schema
from ..common.files import compute_digest, save_tensors, write_atomically
from ..common.schema import SavedModel
from ..data import migrations as data_migrations
from ..method import Method, Spec, backbones
from ..method.targets import ClassificationTarget, RegressionTarget
from ..taxonomy import Taxonomy
from .assembly import Inputs

MODEL_FILE = "model.pt"


def export_weights(module: nn.Module) -> dict[str, Any]:
    """Return the state dict of `module`, with its tensors on the CPU."""
    return {key: value.cpu() if isinstance(value, Tensor) else value for key, value in module.state_dict().items()}


def export_spec(spec: Spec) -> dict[str, Any]:
    """Return `spec` as plain data, without its distances: the taxonomy's text is far smaller."""
    target = dataclasses.asdict(spec.target) if isinstance(spec.target, RegressionTarget) else None
    return vars(spec) | {"distances": None, "target": target}


def import_spec(saved: SavedModel, method_class: type[Method]) -> Spec:
    """Return the spec of the model `saved`, of the type that `method_class` takes."""
    spec_type = method_class.spec_type
    names = {field.name for field in dataclasses.fields(spec_type)}
    values = {name: value for name, value in saved["spec"].items() if name in names}
    values["target"] = RegressionTarget(**values["target"]) if values["target"] else ClassificationTarget()
    if len(saved["leaves"]) == 1:
        values["distances"] = torch.zeros(1, 1)
    elif saved["leaves"]:
        values["distances"] = Taxonomy.from_newick(saved["newick"]).distances(saved["leaves"])
    return spec_type(**values)


def save_model(saved: SavedModel, directory: Path, shared_directory: Path | None = None) -> None:
    """Write the model `saved` into `directory`.

    A frozen backbone has a file of its own. With `shared_directory` that file is a hard link to one in there, so that
    the runs of a sweep store it once.
    """
    inputs = Inputs(**saved["inputs"])
    if inputs.backbone and inputs.features is not None:
        file_name = f"backbone-{compute_digest(backbones.compute_weights_id(inputs.backbone), inputs.image_size)}.pt"
        original = (shared_directory or directory) / file_name
        with FileLock(original.with_suffix(".lock")):
            if not original.exists():
                save_tensors(inputs.get_network_spec(amp=True).build_encoder().module.state_dict(), original)
        if not (directory / file_name).exists():
            _link_or_copy(original, directory / file_name)
        saved = saved | {"frozen_weights": file_name}
    save_tensors(saved, directory / MODEL_FILE)


def _link_or_copy(source: Path, destination: Path) -> None:
    with write_atomically(destination) as temporary_path:
        try:
            os.link(source, temporary_path)
        except OSError:  # a file system without hard links
            shutil.copyfile(source, temporary_path)


def load_model(path: Path) -> SavedModel:
    """Return the model in the file `path`, in the present format and with its frozen backbone's weights."""
    if not path.is_file():
        raise ValueError(f"there is no saved model at {path}")
    try:
        saved = torch.load(path, "cpu", weights_only=True)
        if "spec" not in saved:
            raise KeyError("spec")
        schema.check_format(saved["format"], path)
        if isinstance(saved.get("frozen_weights"), str):
            saved["frozen_weights"] = torch.load(path.with_name(saved["frozen_weights"]), "cpu", weights_only=True)
    except FileNotFoundError as error:
        raise ValueError(f"{error.filename} is missing: keep all the files of a run's directory together") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is not a refimpl model") from error
    inputs = saved["inputs"]
    if saved["format"] == 1:
        saved["preparation"] = data_migrations.migrate_format1_preprocessor(
            inputs["columns"], inputs["features"] or 0, inputs["side"], saved["domains"]
        )
    elif saved["format"] == 2:
        saved["preparation"] = data_migrations.migrate_format2_preprocessor(
            saved["preparation"], inputs["side"], saved["domains"]
        )
    return migrations.migrate_model(saved)
