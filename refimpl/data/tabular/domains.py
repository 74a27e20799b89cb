"""Domain names from one or several columns, and indices from names."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...common.names import normalize_name
from .. import UNLABELLED
from .frames import to_label_frame


def factorize_paths(levels: pd.DataFrame) -> tuple[np.ndarray, list[tuple[str, ...]]]:
    """Return each row's index among the distinct rows of the domain columns `levels`, and those rows as names."""
    keys = [column for _, column in levels.items()]
    codes = levels.groupby(keys, sort=False, dropna=False, observed=True).ngroup().to_numpy()
    first_rows = pd.Series(codes).drop_duplicates().sort_values().index
    return codes, [tuple(map(normalize_name, row)) for row in levels.iloc[first_rows].itertuples(index=False)]


def get_domain_names(domains: Any) -> list[str]:
    """Return each row's domain name: its levels joined by "/", or "" if one is blank.

    Args:
        domains: [rows], or [rows, levels] with the outermost level first.
    """
    codes, paths = factorize_paths(to_label_frame(domains, "domains"))
    return np.array(["/".join(path) if all(path) else "" for path in paths], object)[codes].tolist()


def encode_names(
    codes: np.ndarray, names: Sequence[str], *, sort_by_value: bool = True
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Number the distinct names in sorted order.

    Args:
        codes: [rows] indices into `names`, or -1.
        names: Names, which may repeat. "" and the code -1 stand for a missing name.
        sort_by_value: Whether names that are all whole numbers are ordered by value, and not as text.

    Returns:
        [rows] int64 indices into the sorted names, or `UNLABELLED`; and the sorted names.
    """
    sorted_names = sorted(set(names) - {""})
    if sort_by_value and all(re.fullmatch(r"-?\d+", name) for name in sorted_names):
        sorted_names.sort(key=int)
    indices = {name: index for index, name in enumerate(sorted_names)}
    return np.array([indices.get(name, UNLABELLED) for name in [*names, ""]], np.int64)[codes], tuple(sorted_names)


def resolve_domains(domain: Any, default: list[str] | None, row_count: int) -> list[str] | None:
    """Return each row's domain name for prediction, with "" for an unknown one.

    Args:
        domain: The caller's argument: one name for all rows, anything that `get_domain_names` takes, or None.
        default: The names found in the input itself, which apply if `domain` is None.
        row_count: The number of rows.
    """
    if domain is None:
        return default
    if pd.api.types.is_scalar(domain):
        return [normalize_name(domain)] * row_count
    names = get_domain_names(domain)
    if len(names) != row_count:
        raise ValueError(f"there are {len(names)} domains for {row_count} inputs")
    return names
