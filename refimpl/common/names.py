"""Normalising, matching and listing the names of classes, domains and columns."""

import difflib
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

log = logging.getLogger(__name__)

MAX_NAME_COUNT = 10_000  # of domains, and of classes
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9]\d*)(\.0+(e\+00)?|,00?)")


def normalize_name(value: Any) -> str:
    """Return `value` as a name: "" for a missing value, and the same text for 1, 1.0 and " 1.0"."""
    if not isinstance(value, str):
        value = value.item() if hasattr(value, "item") else value
        value = value.decode() if isinstance(value, bytes) else str(value)
        if value in ("None", "nan", "<NA>", "NaT"):
            return ""
    name = unicodedata.normalize("NFC", value).strip().strip("\ufeff\u200b")
    if name.endswith("0") and (match := _WHOLE_NUMBER.fullmatch(name)):
        return match[1]
    return name


def format_names(names: Iterable[object], max_count: int = 20) -> str:
    """Return the first `max_count` of `names`, quoted and separated by commas, and the number of the others."""
    quoted = [repr(str(name)) for name in names]
    suffix = f" and {len(quoted) - max_count} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + suffix


def warn_about_similar_names(*groups: Sequence[str]) -> None:
    """Log a warning for each of `groups` that has names which differ only by case or surrounding spaces."""
    for names in groups:
        counts = Counter(name.strip().casefold() for name in names)
        if similar := sorted((name for name in names if counts[name.strip().casefold()] > 1), key=str.casefold):
            log.warning("warning: %s differ only by case or spaces, and are kept apart", format_names(similar))


def match_names(requested: Sequence[str], names: Sequence[str], kind: str) -> list[int]:
    """Return the index in `names` of each of `requested`. An underscore matches a space if that is unambiguous.

    Raises:
        ValueError: If a name is unknown or ambiguous. The message calls it a `kind`, such as "domain".
    """
    exact_indices = {name: index for index, name in enumerate(names)}
    loose_indices: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        loose_indices.setdefault(_get_loose_key(name), []).append(index)
    indices = []
    for name in requested:
        matches = [exact_indices[name]] if name in exact_indices else loose_indices.get(_get_loose_key(name), [])
        if len(matches) > 1:
            candidates = format_names(names[index] for index in matches)
            raise ValueError(f"{kind} {name!r} is ambiguous: it matches {candidates}")
        if not matches:
            nearest = difflib.get_close_matches(str(name), names, cutoff=0.5)
            hint = f"nearest: {format_names(nearest)}; " if nearest else ""
            raise ValueError(f"unknown {kind} {name!r} ({hint}valid: {format_names(names)})")
        indices += matches
    return indices


def _get_loose_key(name: str) -> str:
    return normalize_name(name).replace("_", " ")
