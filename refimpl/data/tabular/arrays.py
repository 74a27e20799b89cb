"""Loading arrays from `.npz` files and pickles, and validating arrays."""

import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...common.names import format_names, normalize_name
from .. import UNLABELLED
from .domains import encode_names

MAX_ARRAY_BYTES = 4 << 30  # of the unpacked arrays of an .npz file, or of a pickle
ARRAY_SUFFIXES = (".npz", ".pkl")
_NPZ_KEYS = ("x", "y", "domain", "domain_names", "sources", "hops", "embedding")


def load_npz(path: Path, required_keys: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the arrays of the `.npz` file `path` that have a documented meaning, including `required_keys`."""
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_ARRAY_BYTES:
                raise ValueError(f"its arrays are larger than the limit of {MAX_ARRAY_BYTES >> 30} GiB")
        with np.load(path) as file:
            if missing_keys := [key for key in required_keys if key not in file]:
                raise ValueError(f"it lacks the array {format_names(missing_keys)}; it has {format_names(file)}")
            return {key: file[key] for key in _NPZ_KEYS if key in file}
    except (ValueError, zipfile.BadZipFile, EOFError, MemoryError) as error:
        hint = "; save text with .astype(str)" if "Object arrays" in str(error) else ""
        raise ValueError(f"cannot read {path}: {error}{hint}") from None


class _ArrayUnpickler(pickle.Unpickler):
    """An unpickler that constructs NumPy arrays and scalars, and no other object."""

    def find_class(self, module: str, name: str) -> Any:
        constructors = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy._core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
            ("numpy._core.multiarray", "scalar"): np.int64().__reduce__()[0],
            ("numpy._core.numeric", "_frombuffer"): np.empty(1).__reduce_ex__(5)[0],  # protocol 5
            ("_codecs", "encode"): str.encode,  # protocols 0 to 2 store bytes as Latin-1 text
        }
        if constructor := constructors.get((module.replace("numpy.core.", "numpy._core."), name)):
            return constructor
        raise pickle.UnpicklingError(f"it holds {module}.{name}, and only NumPy arrays are allowed")


def load_pickled_arrays(path: Path, keys: Sequence[str]) -> list[np.ndarray]:
    """Return the arrays under `keys` in the pickled dict in `path`."""
    if path.stat().st_size > MAX_ARRAY_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_ARRAY_BYTES >> 30} GiB")
    try:
        with path.open("rb") as file:
            content = _ArrayUnpickler(file).load()
        return [np.asarray(content[key]) for key in keys]
    except (pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError) as error:
        expected = f"a pickled dict of the arrays {format_names(keys, 3)}"
        raise ValueError(f"cannot read {path} as {expected}: {error}") from None


def to_feature_matrix(x: np.ndarray) -> Tensor:
    """Return a float32 copy of the numeric array `x` [rows, columns]."""
    if x.ndim != 2 or not x.size or x.dtype.kind not in "fiub":
        raise ValueError(f"x must be a [rows, columns] array of numbers, got {x.dtype} of shape {list(x.shape)}")
    with np.errstate(over="ignore"):
        return torch.from_numpy(np.array(x, np.float32, order="C"))


def to_raw_tensor(x: Any) -> Tensor:
    """Return the inputs `x` [rows, ...] of a user's encoder as a CPU tensor. float64 becomes float32."""
    if isinstance(x, Tensor):
        tensor = x.detach().cpu()
    else:
        array = np.asarray(x)
        if array.dtype.kind not in "fiubc":
            raise ValueError(f"the inputs of an encoder must be an array of numbers, got dtype {array.dtype}")
        tensor = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    if not tensor.dim() or not tensor.numel():
        raise ValueError(f"the inputs of an encoder must have shape [rows, ...], got {list(tensor.shape)}")
    if tensor.dtype == torch.float64:
        tensor = tensor.float()
    if tensor.is_floating_point() and not (is_finite := tensor.isfinite()).all():
        index = (~is_finite).nonzero()[0].tolist()
        raise ValueError(f"the inputs of an encoder must be finite, got {tensor[tuple(index)].item()} at index {index}")
    return tensor.contiguous()


def to_column(values: Any, parameter: str, row_count: int) -> pd.Series:
    """Return the array `values`, [rows] or [rows, 1], as a series. `parameter` names it in the error message."""
    values = np.asarray(values)
    if values.shape not in ((row_count,), (row_count, 1)):
        shape = list(values.shape)
        raise ValueError(f"{parameter} must hold one value for each of the {row_count} rows of x, got shape {shape}")
    return pd.Series(values.ravel().astype(np.float64 if values.dtype.kind == "f" else values.dtype))


def get_names_by_index(indices: np.ndarray, names: Any, parameter: str) -> np.ndarray:
    """Return `names[indices]`. `parameter` names `indices` in the error message."""
    invalid = indices[~np.isin(indices, np.arange(len(names)))]
    if len(invalid):
        raise ValueError(f"{parameter} holds {invalid[0]}, which is not an index into the {len(names)} domains")
    return np.asarray(names)[indices.astype(np.int64)]


def encode_domains(domain: Any, domain_names: Any, row_count: int) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return [rows] domain indices and the sorted domain names.

    Args:
        domain: [rows] names or whole numbers, which index `domain_names` if that is given.
        domain_names: Distinct names, or None.
        row_count: The expected number of rows.
    """
    domain = np.asarray(domain)
    if domain_names is not None:
        if len(set(domain_names)) < len(domain_names):
            raise ValueError(f"domain_names repeats a name: {format_names(domain_names)}")
        if domain.dtype.kind in "fiu":
            domain = get_names_by_index(domain, domain_names, "domain")
    is_numeric = domain.dtype.kind in "fiu"
    codes, values = pd.factorize(to_column(domain, "domain", row_count))
    if is_numeric and (invalid := [value for value in values.tolist() if value < 0 or not float(value).is_integer()]):
        raise ValueError(f"domain must hold text or whole numbers that are not negative, got {invalid[0]}")
    indices, names = encode_names(codes, [normalize_name(value) for value in values], sort_by_value=is_numeric)
    if (indices == UNLABELLED).any():
        raise ValueError(f"domain[{indices.argmin()}] is blank")
    return indices, names
