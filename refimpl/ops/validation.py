"""Validation of the losses' options and inputs. No check in a call synchronises a GPU or breaks a compiled graph."""

import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .functional import are_transforms_active

NUMBER_TYPES: Any = (float, int, numbers.Real)  # the first two are faster to test than the abstract class
INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def describe_type(value: object) -> object:
    """Return a tensor's dtype, or else the name of the value's type, for an error message."""
    return value.dtype if isinstance(value, Tensor) else type(value).__name__


def check_backend(backend: str) -> None:
    """Raise unless `backend` names an implementation."""
    if backend not in ("auto", "kernel", "torch"):
        raise ValueError(f"backend must be 'auto', 'kernel' or 'torch', got {backend!r}")


def check_number(name: str, value: Any, *, allow_zero: bool = False, maximum: float = math.inf) -> None:
    """Raise unless the parameter `name` is a finite number in (0, maximum], or in [0, maximum] with `allow_zero`."""
    if not isinstance(value, NUMBER_TYPES):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not (0 < value < math.inf or (allow_zero and value == 0)):
        raise ValueError(f"{name} must be finite and {'not negative' if allow_zero else 'positive'}, got {value}")
    if value > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {value}")


def check_temperature(temperature: float | Tensor) -> None:
    """Raise unless `temperature` is a positive number or one-element tensor. See `can_read_values` for the latter."""
    if not isinstance(temperature, Tensor):
        check_number("temperature", temperature)
    elif temperature.numel() != 1 or not temperature.is_floating_point():
        raise ValueError(
            f"temperature must be a number or a floating-point tensor with one element, got a {temperature.dtype} "
            f"tensor of shape {list(temperature.shape)}"
        )
    elif can_read_values(temperature):
        check_number("temperature", temperature.item())


def validate_and_flatten_views(name: str, values: Tensor) -> Tensor:
    """Check that `values` is a floating-point [N, D] or [N, views, D] tensor, and return it as [N * views, D]."""
    if not isinstance(values, Tensor) or not values.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, got {describe_type(values)}")
    shape = values.shape
    if len(shape) not in (2, 3) or shape[-1] == 0:
        raise ValueError(f"{name} must have shape [N, D] or [N, views, D] with D > 0, got {list(shape)}")
    return values if len(shape) == 2 else values.flatten(0, 1)


def validate_and_repeat_ids(name: str, ids: Tensor, values_name: str, values: Tensor) -> Tensor:
    """Check the [N] `ids` of `values`, [N, D] or [N, views, D], and return them as int64 [N * views]."""
    if not isinstance(ids, Tensor) or ids.dtype not in INTEGER_DTYPES:
        raise TypeError(f"{name} must be an integer tensor, got {describe_type(ids)}")
    shape = values.shape
    if ids.shape != (shape[0],):
        raise ValueError(f"{name} must have shape [{shape[0]}] to match {values_name}, got {list(ids.shape)}")
    check_same_device(name, ids, values_name, values)
    if ids.dtype != torch.int64:
        ids = ids.long()
    return ids if len(shape) == 2 else ids.repeat_interleave(shape[1])


def check_same_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    """Raise unless the two named tensors are on one device."""
    if tensor.device != other.device:
        raise ValueError(f"{name} is on {tensor.device} but {other_name} is on {other.device}")


def can_read_values(tensor: Tensor) -> bool:
    """Return whether a check may read `tensor` on the host. Where it may not, an invalid value gives a NaN loss."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and not are_transforms_active()


def check_index_range(name: str, indices: Tensor, limit: int, description: str) -> None:
    """Raise if `indices` [N] can be read and has a value outside [0, limit). `description` says what `limit` counts."""
    if can_read_values(indices) and len(indices):
        for bound in map(int, torch.aminmax(indices)):
            if not 0 <= bound < limit:
                raise ValueError(f"{name} holds {bound}, outside the {limit} {description}")


def parse_class_indices(name: str, classes: Iterable[Any]) -> list[int]:
    """Return the distinct class indices in `classes`, sorted."""
    check_not_meta(name, classes)
    values = classes.tolist() if hasattr(classes, "tolist") else list(classes)
    if not all(hasattr(value, "__index__") and not isinstance(value, bool) for value in values):
        raise TypeError(f"{name} must be class indices, not a mask or names: got {values}")
    if min(values, default=0) < 0:
        raise ValueError(f"{name} must not be negative, got {min(values)}")
    return sorted({operator.index(value) for value in values})


def copy_to_cpu(name: str, values: Any) -> Tensor:
    """Return a detached CPU copy of a tensor, array or nested list, whatever the default device is."""
    check_not_meta(name, values)
    return torch.as_tensor(values, device="cpu").detach().clone()


def check_not_meta(name: str, values: object) -> None:
    """Raise if `values` is a tensor on the meta device."""
    if isinstance(values, Tensor) and values.is_meta:
        raise ValueError(f"{name} is on the meta device and has no values: pass a list, or a tensor with device='cpu'")


def parse_class_weights(name: str, weights: Any) -> Tensor:
    """Return `weights`, one finite and non-negative value per class, as a float32 CPU tensor."""
    weights = copy_to_cpu(name, weights).float()
    if weights.dim() != 1:
        raise ValueError(f"{name} must have shape [class_count], got {list(weights.shape)}")
    for index, value in enumerate(weights.tolist()):
        check_number(f"{name}[{index}]", value, allow_zero=True)
    return weights


def check_square_matrix(name: str, matrix: Tensor) -> None:
    """Raise unless `matrix` is a non-empty square tensor."""
    if not isinstance(matrix, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(matrix).__name__}")
    if matrix.dim() != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.numel():
        raise ValueError(f"{name} must be a square matrix, got shape {list(matrix.shape)}")


def check_distance_matrix(name: str, matrix: Tensor) -> None:
    """Raise, naming the entry, unless `matrix` is square, finite, non-negative and symmetric with a zero diagonal."""
    check_square_matrix(name, matrix)
    for is_invalid, requirement in [
        (~matrix.isfinite(), "distances must be finite"),
        (matrix < 0, "distances must not be negative"),
        (matrix.diag().diag() != 0, "the diagonal must be 0"),
        (~torch.isclose(matrix, matrix.T, rtol=1e-5, atol=0), "the matrix must be symmetric"),
    ]:
        if is_invalid.any():
            row, column = divmod(int(is_invalid.flatten().byte().argmax()), len(matrix))
            raise ValueError(f"{name}[{row}, {column}] is {float(matrix[row, column]):g}, but {requirement}")


def match_class_table(name: str, table: Tensor | None, logits: Tensor) -> Tensor | None:
    """Check `table` [..., classes] against `logits` [N, classes], and return it in float32 on their device."""
    if table is None:
        return None
    if table.shape[-1] != logits.shape[1]:
        raise ValueError(f"{name} has {table.shape[-1]} classes but logits has {logits.shape[1]}")
    return table.to(logits.device, torch.float32, non_blocking=logits.is_cuda)
