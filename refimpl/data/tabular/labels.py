"""The rules for labels, which are the same for files, arrays and frames."""

import logging
import re
import unicodedata
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...common.names import format_names, normalize_name
from .. import UNLABELLED, Columns
from . import cells
from .domains import encode_names, get_domain_names
from .frames import Origin, to_label_frame

log = logging.getLogger(__name__)

MAX_ARBITRARY_CODE_COUNT = 20  # More distinct whole numbers than this are classes only if they are class indices.
MIN_ALPHABET_SIZE = 7  # Among this many single letters, case distinguishes classes, as in a phonetic alphabet.
_KEEP_LABELS = "--keep-labels (keep_labels= in Python)"
_UNLABELLED_WORDS = ("unlabelled", "unlabeled")
_BOOLEAN_NAMES = {"true": "1", "false": "0"}


def encode_labels(
    labels: pd.Series, domain: np.ndarray, columns: Columns, origin: Origin, *, sort_by_value: bool = True
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Convert labels to the form of `Dataset.y`.

    Args:
        labels: [rows] labels as given.
        domain: [rows] domain indices.
        columns: Supplies the task, the labels to keep, and the label column's name.
        origin: The file that the labels came from.
        sort_by_value: Whether classes that are all whole numbers are ordered by value, and not as text.

    Returns:
        Class indices [rows] and class names; or for regression, float64 values [rows] and no names.
    """
    if columns.task == "regression":
        return _parse_values(labels, domain, columns.label, origin), ()
    codes, names = _factorize_labels(labels)
    kept = {normalize_name(name) for name in columns.keep_labels}
    missing = set(names) & (cells.MISSING_TOKENS - kept)
    _check_discrete([name for name in names if name not in missing], labels, columns)
    missing |= _find_markers(codes, names, domain, missing, kept)
    if missing - {""}:
        row_count = np.isin(codes, [code for code, name in enumerate(names) if name and name in missing]).sum()
        listed = format_names(sorted(missing - {""}))
        log.warning("%d rows labelled %s count as unlabelled; %s makes that a class", row_count, listed, _KEEP_LABELS)
    class_names = _merge_spellings(set(names) - missing - {""}, kept)
    return encode_names(codes, [class_names.get(name, "") for name in names], sort_by_value=sort_by_value)


def _factorize_labels(labels: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each row's index into a list of distinct normalised names, in which "" stands for a missing value."""
    codes, values = pd.factorize(labels, use_na_sentinel=False)
    name_codes, names = pd.factorize(np.array([normalize_name(value) for value in values.tolist()], object))
    return name_codes[codes], names.tolist()


def _check_discrete(names: list[str], labels: pd.Series, columns: Columns) -> None:
    """Raise if the distinct labels `names` are measurements.

    An explicit classification task accepts any text, and whole numbers unless they hardly ever repeat.
    """
    is_numeric_dtype = pd.api.types.infer_dtype(labels) in ("floating", "integer", "mixed-integer-float", "decimal")
    if columns.task and not is_numeric_dtype:
        return
    numbers = {}
    for name in names:
        for mark in cells.DECIMAL_MARKS:
            if name not in numbers and (number := cells.parse_number(name, mark)) is not None:
                numbers[name] = number
    if not numbers or len(numbers) < 0.8 * len(names):
        return
    examples = [name for name, number in numbers.items() if not number.is_integer()]
    if not examples:
        smallest = min(number for number in [*numbers.values(), np.inf] if number >= 0)
        are_class_indices = smallest <= 1 and len(numbers) >= 0.8 * max(numbers.values())
        max_count = max(MAX_ARBITRARY_CODE_COUNT, labels.count() / 2) if columns.task else MAX_ARBITRARY_CODE_COUNT
        if are_class_indices or len(numbers) <= max_count:
            return
        examples = list(numbers)
    as_classes = "convert them to text" if is_numeric_dtype else "pass --task classification"
    raise ValueError(
        f"Unknown label type: continuous. {columns.label!r} holds {len(numbers)} distinct numbers, such as "
        f"{format_names(examples[:3])}. Use --task regression or DomainRegressor; if they are classes, {as_classes}"
    )


def _find_markers(
    codes: np.ndarray, names: list[str], domain: np.ndarray, missing: set[str], kept: set[str]
) -> set[str]:
    """Return the labels, such as -1, "unlabelled" and "unknown", that mark a row as unlabelled in this data set."""
    present = [name for name in names if name and name not in missing]
    placeholders = {name for name in present if name.lower() in cells.PLACEHOLDER_TOKENS} - kept
    markers = {name for name in present if name.lower() in _UNLABELLED_WORDS}
    negatives = {name for name in present if re.fullmatch(r"-\d+", name)}
    if len(negatives) == 1:
        markers |= negatives
    markers -= kept
    classes = set(present) - placeholders - markers
    if len(classes) < 2:  # -1 and 1 are two classes
        classes |= markers & negatives
        markers -= negatives
    if len(classes) < 2 or not placeholders | markers:
        return set()

    is_class = np.array([name in classes for name in names])[codes]
    class_row_counts = np.bincount(domain, is_class)
    are_numbers = all(re.fullmatch(r"-?\d+", name) for name in classes)
    result = set()
    for name in sorted(placeholders | markers):
        row_counts = np.bincount(domain, codes == names.index(name))
        if not row_counts[class_row_counts > 0].any() or (name in placeholders and are_numbers):
            result.add(name)
        elif name in markers:
            dominates_a_domain = (row_counts >= np.maximum(10, 4 * class_row_counts)).any()
            if {name} | classes != {"-1", "0", "1"} or dominates_a_domain:
                raise ValueError(
                    f"the label {name!r} shares a domain with other labels, so it may be a class or mark its "
                    f"{int(row_counts.sum())} rows as unlabelled: make those labels blank (None or NaN in Python), "
                    f"or name it in {_KEEP_LABELS}"
                )
            log.warning("the label -1 shares a domain with 0 and 1, and is a class; a blank marks an unlabelled row")
    return result


def _get_class_key(name: str) -> str:
    """Return a key that is equal for names that differ only in width or trailing punctuation, and for True and 1."""
    key = unicodedata.normalize("NFKC", name)
    key = normalize_name(key.rstrip(".,;:!。、 ") or key)
    return _BOOLEAN_NAMES.get(key.lower(), key)


def _merge_spellings(names: set[str], kept: Collection[str]) -> dict[str, str]:
    """Map each of `names` to its class, which is named by its shortest spelling.

    Raises:
        ValueError: If two classes differ only by case, which may or may not be meaningful.
    """
    class_by_key: dict[str, str] = {}
    class_names = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        class_names[name] = name if name in kept else class_by_key.setdefault(_get_class_key(name), name)

    spellings: dict[str, list[str]] = {}
    for key, name in class_by_key.items():
        spellings.setdefault(key.casefold().rstrip("?") or key, []).append(name)
    letters = {key for key in spellings if len(key) == 1}
    for key, group in spellings.items():
        if len(group) > 1 and not (key in letters and len(letters) >= MIN_ALPHABET_SIZE):
            raise ValueError(
                f"the labels {format_names(group)} differ only by case or punctuation: use one spelling, or if they "
                f"are different classes, name them in {_KEEP_LABELS}"
            )
    return class_names


def _parse_values(labels: pd.Series, domain: np.ndarray, column_name: str, origin: Origin) -> np.ndarray:
    """Return regression labels as float64 [rows], with NaN for unlabelled rows."""
    if labels.dtype.kind in "fiub":
        values = labels.to_numpy(np.float64, na_value=np.nan, copy=True)
        is_invalid = np.isinf(values)
    else:
        labels = labels.astype(object)
        labels = labels.mask(labels.astype(str).str.strip().str.lower().isin(_UNLABELLED_WORDS))
        try:
            decimal_mark = cells.resolve_decimal_mark(labels, origin.decimal_mark, origin.separator)
        except cells.AmbiguousNumberError as error:
            raise ValueError(f"{origin.format_location(error.row, column_name)} {error}") from None
        values, is_text = cells.parse_numbers(labels, decimal_mark)
        is_invalid = is_text | np.isinf(values)
    if is_invalid.any():
        row = int(is_invalid.argmax())
        location = origin.format_location(row, column_name)
        raise ValueError(f"{location} holds {str(labels.iloc[row])!r}; regression expects a finite number or a blank")

    # As with classes, a single negative whole number that fills whole domains marks them as unlabelled.
    is_negative = values < 0
    negatives = np.unique(values[is_negative])
    other_row_counts = np.bincount(domain, values >= 0)
    fills_domains = not other_row_counts[domain[is_negative]].any()
    if len(negatives) == 1 and negatives[0].is_integer() and fills_domains and other_row_counts.any():
        log.warning("%d rows labelled %d fill whole domains, and count as unlabelled", is_negative.sum(), negatives[0])
        values[is_negative] = np.nan
    return values


def _to_series(y: Any) -> pd.Series:
    frame = to_label_frame(y)
    if frame.shape[1] != 1:
        raise ValueError(f"y must have shape [rows] or [rows, 1], got {list(frame.shape)}")
    return frame.iloc[:, 0]


def _get_domain_indices(domains: Any, row_count: int) -> np.ndarray:
    if domains is None:
        return np.zeros(row_count, np.int64)
    return pd.factorize(np.array(get_domain_names(domains), object))[0]


def read_values(y: Any, domains: Any = None) -> np.ndarray:
    """Return the regression labels `y` as float64 [rows], with NaN for unlabelled rows. `domains` is optional."""
    labels = _to_series(y)
    return _parse_values(labels, _get_domain_indices(domains, len(labels)), "y", Origin())


def _match_classes(names: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """Return the index in `classes` of each name: an exact match, or else the only class of similar spelling."""

    def fold_name(name: str) -> Hashable:
        return cells.fold_spelling(_get_class_key(name))

    return cells.match_spellings(names, classes, fold_name)


def match_labels(y: Any, classes: Sequence[str], domains: Any = None) -> np.ndarray:
    """Convert labels to the class indices of a fitted model, for scoring.

    Args:
        y: [rows] labels.
        classes: The model's class names.
        domains: [rows] or [rows, levels] domains, which show whether a marker such as -1 fills whole domains.

    Returns:
        [rows] int64: an index into `classes`, `UNLABELLED`, or `len(classes)` for a class that the model lacks.
    """
    codes, names = _factorize_labels(_to_series(y))
    matches = _match_classes(names, classes)
    is_known = np.array([match is not None for match in matches])[codes]
    domain = _get_domain_indices(domains, len(codes))
    is_in_labelled_domain = np.bincount(domain, is_known)[domain] > 0
    indices = []
    for code, (name, match) in enumerate(zip(names, matches, strict=True)):
        is_missing = name.lower() in cells.PLACEHOLDER_TOKENS or name.lower() in _UNLABELLED_WORDS
        if name == "-1":
            is_missing = domains is None or not is_in_labelled_domain[codes == code].any()
        if match is not None:
            indices.append(match)
        elif is_missing:
            indices.append(UNLABELLED)
        else:
            indices.append(len(classes))
    return np.array(indices, np.int64)[codes]


def get_class_values(y: Any, classes: Sequence[str]) -> np.ndarray:
    """Return for each of `classes`, which were read from `y`, the element of `y` that it names, in its own type."""
    value_by_name = {normalize_name(value): value for value in reversed(_to_series(y).dropna().unique().tolist())}
    return pd.Series([value_by_name[name] for name in classes], dtype=object).infer_objects().to_numpy()
