"""Load a checkpoint, as training scripts save it, into a timm model: completely, or with an error naming the keys."""

__lazy_modules__ = ["numpy", "safetensors.torch"]

import argparse
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from ..common.names import format_names

type StateDict = dict[str, Tensor]


def load_weights(model: Any, path: Path) -> None:
    """Load the checkpoint at `path` into the timm `model`, in place.

    The weights may be nested under keys, carry a prefix such as "module.", or use the original authors' names.

    Raises:
        ValueError: The file is unreadable, or its keys or shapes do not match the model's.
    """
    expected = {key: value for key, value in model.state_dict().items() if not key.endswith("num_batches_tracked")}
    loaded = _strip_prefix(dict(_flatten_tensors(_read_checkpoint(path))), expected, path)
    # timm's own conversions: the original authors' key names, and position embeddings for another image size.
    if convert := getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None):
        try:
            loaded = convert(loaded, model)
        except Exception as error:
            raise ValueError(
                f"{path} does not fit the network ({error}): it holds {format_names(loaded, 5)}"
            ) from error
    _validate_keys(model, loaded, expected, path)
    model.load_state_dict(model.state_dict() | {key: loaded[key] for key in expected})


def _validate_keys(model: Any, loaded: StateDict, expected: StateDict, path: Path) -> None:
    """Raise unless `loaded` covers `expected`. The classifier and a training script's own heads may be extra."""
    head_names = {name.partition(".")[0] for name in np.atleast_1d(model.pretrained_cfg.get("classifier") or "")}
    child_names = {name for name, _ in model.named_children()}
    unexpected = [
        key
        for key in loaded
        if key not in expected and key.partition(".")[0] not in head_names and "tracked" not in key
    ]
    is_other_architecture = any(key.partition(".")[0] in child_names or key.endswith("token") for key in unexpected)
    missing = [key for key in expected if key not in loaded]
    mismatched = [key for key in expected if key in loaded and loaded[key].shape != expected[key].shape]
    if missing or mismatched or is_other_architecture:
        problems = {"lacks": missing, "has another shape for": mismatched, "also holds": unexpected}
        details = "; it ".join(f"{problem} {format_names(keys, 3)}" for problem, keys in problems.items() if keys)
        raise ValueError(
            f"{path} does not fit {model.pretrained_cfg['architecture']}: it {details}. "
            "Name the file after its timm model, as in resnet50.pth"
        )


def _read_checkpoint(path: Path) -> object:
    # Scripts save their options beside the weights, and their scores as NumPy scalars.
    numpy_scalar = np.float64().__reduce__()[0]
    allowed: list[Any] = [argparse.Namespace, PosixPath, np.dtype, numpy_scalar]
    allowed.append((numpy_scalar, "numpy.core.multiarray.scalar"))  # its name in files written with NumPy 1
    allowed += [type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]]
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # a damaged file fails in many ways
        raise ValueError(
            f"could not load the weights in {path}: expected a state_dict saved by safetensors or by torch 1.6 or later"
        ) from error


def _flatten_tensors(content: object, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor in nested mappings, with its keys joined by dots."""
    if isinstance(content, Tensor):
        yield prefix.removesuffix("."), content
    elif isinstance(content, Mapping):
        for key, value in content.items():
            yield from _flatten_tensors(value, f"{prefix}{key}.")


def _find_common_prefix(keys: list[str]) -> str:
    """Return the leading dotted components that all `keys` share, such as "model.module."."""
    levels = zip(*(key.split(".")[:-1] for key in keys), strict=False)
    return "".join(f"{names[0]}." for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _strip_prefix(tensors: StateDict, expected: StateDict, path: Path) -> StateDict:
    """Return the tensors under the prefix, such as "model.module.", whose removal matches the most expected keys."""
    match_counts: Counter[str] = Counter()
    for key in tensors:
        for boundary in re.finditer(r"^|(?<=\.)", key):
            if key[boundary.start() :] in expected:
                match_counts[key[: boundary.start()]] += 1
    max_count = max(match_counts.values(), default=0)
    if max_count < len(expected) / 2:  # another naming scheme, which timm may convert
        prefixes = [_find_common_prefix(list(tensors))]
    else:
        prefixes = [prefix for prefix, count in match_counts.items() if count == max_count]
        ema_prefixes = [prefix for prefix in prefixes if re.search(r"(\b|_)ema(\b|_)", prefix)]
        prefixes = ema_prefixes or prefixes  # prefer averaged weights, as timm does
    if len(prefixes) > 1:
        raise ValueError(f"{path} holds several such networks, under {format_names(prefixes)}: expected exactly one")
    return {key.removeprefix(prefixes[0]): value for key, value in tensors.items() if key.startswith(prefixes[0])}
