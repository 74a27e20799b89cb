"""The preprocessor of each kind of input, which is fitted in training and saved with the model."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from . import Dataset, migrations
from .images import ImagePreprocessor
from .tabular import TabularPreprocessor
from .tabular.arrays import ARRAY_SUFFIXES, to_raw_tensor
from .tabular.domains import resolve_domains
from .tabular.preprocessor import fit_transform
from .tabular.readers import read_array_inputs


@dataclass(frozen=True)
class RawPreprocessor:
    """Passes arrays to a user's encoder unchanged.

    Attributes:
        row_shape: The shape of one training input.
    """

    row_shape: list[int]

    def to_dict(self) -> dict[str, Any]:
        """Return the state as plain data."""
        return {"kind": "raw", "row_shape": self.row_shape}

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        return cls(state["row_shape"])

    def format_summary(self) -> str:
        """Return "", since nothing is changed."""
        return ""

    def rows(self, source: Any, domain: Any = None) -> tuple[list[str], Tensor, list[str] | None]:
        """Return each row's index, the inputs [rows, *row_shape], and each row's domain or None.

        Args:
            source: An array, a tensor, an `.npz` file or a `Dataset`.
            domain: One domain name for all rows, or one for each row. By default, those in the file.
        """
        domains = None
        if isinstance(source, Dataset):
            source, domains = source.x, source.get_row_domains()
        elif isinstance(source, str | Path):
            if Path(source).suffix.lower() not in ARRAY_SUFFIXES:
                raise ValueError(f"this model's encoder reads arrays: expected an .npz file, got {source}")
            source, domains = read_array_inputs(Path(source))
        x = to_raw_tensor(source)
        if list(x.shape[1:]) != self.row_shape:
            expected = ", ".join(["rows", *map(str, self.row_shape)])
            raise ValueError(f"X must have shape [{expected}], as in training, got {list(x.shape)}")
        return [str(row) for row in range(len(x))], x, resolve_domains(domain, domains, len(x))


Preprocessor = TabularPreprocessor | ImagePreprocessor | RawPreprocessor

_PREPROCESSOR_TYPES: dict[str, type[Preprocessor]] = {
    "table": TabularPreprocessor,
    "images": ImagePreprocessor,
    "raw": RawPreprocessor,
    **migrations.PREPROCESSOR_TYPES,
}


def preprocess_dataset(data: Dataset, sources: Sequence[int], adapts: bool = False) -> tuple[Dataset, Preprocessor]:
    """Return `data` with the inputs that a network reads, and the preprocessor that gives them for new rows.

    Args:
        data: A data set as it was read.
        sources: The indices of the source domains.
        adapts: Whether the method may use the features of the target rows. Their labels are never read.
    """
    if data.is_raw:
        return data, RawPreprocessor(list(data.x.shape[1:]))
    if data.has_images:
        return data, ImagePreprocessor(data.x.shape[-1], list(data.domains), data.pixel_range)
    x, preprocessor = fit_transform(data, sources, adapts)
    return dataclasses.replace(data, x=x, table=None), preprocessor


def load_preprocessor(state: dict[str, Any]) -> Preprocessor:
    """Return the preprocessor whose `to_dict`, or whose migration from an earlier format, gave `state`."""
    return _PREPROCESSOR_TYPES[state["kind"]].from_dict(state)
