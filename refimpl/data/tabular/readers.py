"""Building a `Dataset` from a table file, from data in memory, from an `.npz` file or from TSDA's pickles."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...common import papers
from ...common.files import compute_digest
from ...common.names import format_names, match_names, normalize_name, warn_about_similar_names
from ...taxonomy import Taxonomy
from .. import Columns, Dataset, Task
from . import arrays
from .domains import encode_names, factorize_paths
from .files import read_frame
from .frames import Origin, find_columns, to_dataframe, to_label_frame
from .labels import encode_labels
from .tables import Table, parse_features

DT40_EMBEDDING_FILE = "g_encode_l7l40.pkl"
_BENCHMARKS_BY_DOMAIN_COUNT = {14: "dt14", 40: "dt40", 11: "imagenet-dt", 18: "cub-dt"}
_DEFAULT_COLUMNS = Columns()


def read_dataset(path: Path, columns: Columns = _DEFAULT_COLUMNS, *, raw: bool = False) -> Dataset:
    """Read a table, an `.npz` file or a pickle.

    Args:
        path: The file. Its suffix selects the format.
        columns: The roles of a table's columns, and how to read the labels.
        raw: Whether the `x` of an `.npz` file goes unprocessed to a user's encoder, as it does if its rank is above 2.
    """
    suffix = path.suffix.lower()
    if suffix not in arrays.ARRAY_SUFFIXES:
        return _read_table(path, columns)
    if dataclasses.replace(columns, keep_labels=(), task=None) != _DEFAULT_COLUMNS:
        raise ValueError(f"{path} holds arrays, and the options that name columns are for tables")
    return _read_npz(path, columns, raw) if suffix == ".npz" else read_pickle(path, columns)


def _read_table(path: Path, columns: Columns) -> Dataset:
    named_columns = [columns.label, *columns.domains, *columns.ignore]
    frame, origin = read_frame(path, named_columns, named_columns)
    indices = find_columns(list(frame), named_columns)
    if len(set(indices)) < len(indices):
        raise ValueError(f"a column can have one role, and {format_names(named_columns)} name one twice")
    if sum(name.casefold() == frame.columns[indices[0]].casefold() for name in frame) > 1:
        raise ValueError(f"{path} repeats the column {columns.label!r}, in another case")
    feature_indices = sorted(set(range(frame.shape[1])) - set(indices))
    if not feature_indices:
        raise ValueError(f"{path} has no feature column beside {format_names(named_columns)}")
    table = parse_features(frame.iloc[:, feature_indices], origin)
    levels = frame.iloc[:, indices[1 : 1 + len(columns.domains)]]
    return _build_dataset(table, frame.iloc[:, indices[0]], levels, columns)


def from_memory(
    X: Any,
    y: Any,
    domains: Any,
    *,
    task: Task | None = None,
    sample_weight: Any = None,
    raw: bool = False,
    keep_labels: Sequence[Any] = (),
) -> Dataset:
    """Build a data set from arguments whose rows correspond by position.

    Args:
        X: [rows, columns] features in any form that `to_dataframe` takes; with `raw`, numbers of shape [rows, ...].
        y: [rows] labels. None or NaN marks an unlabelled row.
        domains: [rows] domains, or [rows, levels] with the outermost level first, which also give the taxonomy.
        task: As in `Columns`.
        sample_weight: [rows] non-negative weights, or None.
        raw: Whether `X` goes unprocessed to a user's encoder.
        keep_labels: As in `Columns`.
    """
    if raw:
        x = arrays.to_raw_tensor(X)
        table = Table(np.empty((len(x), 0)), {})
    else:
        frame = to_dataframe(X)
        find_columns([str(name) for name in frame], [], "X")
        table = parse_features(frame, Origin())
    row_count = len(table.numbers)
    labels = _to_row_frame(y, "y", row_count).iloc[:, 0]
    levels = _to_row_frame(domains, "domains", row_count, allow_columns=True)
    level_names = list(levels.columns)
    if not all(isinstance(name, str) for name in level_names):
        level_names = [f"domain {index}" if index else "domain" for index in range(len(level_names))]
    columns = Columns(domains=tuple(level_names), keep_labels=tuple(map(normalize_name, keep_labels)), task=task)
    data = _build_dataset(table, labels, levels, columns)
    if raw:
        fingerprint = compute_digest(data.fingerprint, *_get_raw_contents(x))
        data = dataclasses.replace(data, x=x, table=None, is_raw=True, fingerprint=fingerprint)
    return data if sample_weight is None else _attach_weights(data, sample_weight)


def _to_row_frame(values: Any, parameter: str, row_count: int, *, allow_columns: bool = False) -> pd.DataFrame:
    frame = to_label_frame(values, parameter)
    if len(frame) != row_count or (frame.shape[1] != 1 and not allow_columns):
        raise ValueError(f"{parameter} must hold one value for each of the {row_count} rows, got shape {frame.shape}")
    return frame


def _attach_weights(data: Dataset, sample_weight: Any) -> Dataset:
    weights = _to_row_frame(sample_weight, "sample_weight", len(data.y)).to_numpy(np.float32, na_value=np.nan).ravel()
    if len(invalid := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ValueError(
            f"sample_weight must be finite and non-negative, got {weights[invalid[0]]} in row {invalid[0]}"
        )
    if not weights[data.is_labelled.numpy()].any():
        raise ValueError("sample_weight is zero in all labelled rows; expected at least one non-zero weight")
    fingerprint = compute_digest(data.fingerprint, "sample_weight", weights.tobytes())
    return dataclasses.replace(data, sample_weight=torch.tensor(weights), fingerprint=fingerprint)


def _get_raw_contents(x: Tensor) -> tuple[object, ...]:
    """Return what identifies raw inputs in a fingerprint."""
    return "raw", list(x.shape), str(x.dtype), x.flatten().view(torch.uint8).numpy().data


def _build_dataset(table: Table, labels: pd.Series, levels: pd.DataFrame, columns: Columns) -> Dataset:
    path_codes, paths = factorize_paths(levels)
    for code, path in enumerate(paths):
        if not all(path):
            location = table.origin.format_location(int((path_codes == code).argmax()), columns.domains[path.index("")])
            raise ValueError(f"{location} is blank")
    domain, domains = encode_names(path_codes, ["/".join(path) for path in paths])
    warn_about_similar_names(domains)
    y, classes = encode_labels(labels, domain, columns, table.origin)
    with np.errstate(over="ignore"):
        x = torch.from_numpy(table.numbers.astype(np.float32))
    data = Dataset(
        x,
        torch.from_numpy(y),
        torch.from_numpy(domain),
        classes,
        domains,
        _compute_table_fingerprint(table, y, domain, classes, domains, columns),
        table=table,
        columns=columns,
        task=columns.task or "classification",
    )
    if levels.shape[1] == 1 or len(set(paths)) == 1:
        return data
    tree = Taxonomy.from_paths(sorted(set(paths)))
    return dataclasses.replace(data, newick=tree.newick, distances=tree.distances(domains))


def _compute_table_fingerprint(
    table: Table, y: np.ndarray, domain: np.ndarray, classes: Sequence[str], domains: Sequence[str], columns: Columns
) -> str:
    """Digest a table. Stored run ids depend on the result, so the parts, their order and their text are frozen."""
    parts: list[object] = [np.ascontiguousarray(array).reshape(-1).data for array in (table.numbers, y, domain)]
    for text in table.texts.values():
        parts += [text.codes.tobytes(), text.categories.tolist()]
    column_roles = (
        f"Columns(label={columns.label!r}, domains={columns.domains!r}, ignore={columns.ignore!r}, "
        f"keep_labels={columns.keep_labels!r})"
    )
    return compute_digest(*parts, classes, domains, table.names, column_roles.encode())


def from_arrays(
    x: Any,
    y: Any,
    domain: Any,
    domain_names: Any = None,
    sources: Any = None,
    *,
    columns: Columns = _DEFAULT_COLUMNS,
    raw: bool = False,
) -> Dataset:
    """Build a data set from the arrays of an `.npz` file.

    Args:
        x: [rows, columns] numbers, or [rows, ...] for a user's encoder.
        y: [rows] labels.
        domain: [rows] names or whole numbers, which index `domain_names` if that is given.
        domain_names: [domains] names, or None.
        sources: Names or indices of the source domains, or None.
        columns: How to read the labels.
        raw: Whether `x` goes unprocessed to a user's encoder, as it does if its rank is above 2.
    """
    x, y = np.asarray(x), np.asarray(y)
    is_raw = raw or x.ndim > 2
    inputs = arrays.to_raw_tensor(x) if is_raw else arrays.to_feature_matrix(x)
    label_column = arrays.to_column(y, "y", len(x))
    domain_indices, domains = arrays.encode_domains(domain, domain_names, len(x))
    warn_about_similar_names(domains)
    label_options = dataclasses.replace(columns, label="y")
    labels, classes = encode_labels(
        label_column, domain_indices, label_options, Origin(), sort_by_value=y.dtype.kind in "fiu"
    )
    source_indices = None
    if sources is not None:
        sources = np.asarray(sources).ravel()
        if sources.dtype.kind not in "US" and (domain_names is not None or np.asarray(domain).dtype.kind in "USO"):
            sources = arrays.get_names_by_index(sources, domains if domain_names is None else domain_names, "sources")
        source_indices = tuple(match_names([normalize_name(name) for name in sources], domains, "source domain"))
    contents = _get_raw_contents(inputs) if is_raw else (inputs.numpy().data,)
    is_exact = is_raw or np.can_cast(x.dtype, np.float32)
    return Dataset(
        inputs,
        torch.from_numpy(labels),
        torch.from_numpy(domain_indices),
        classes,
        domains,
        compute_digest(*contents, labels.data, domain_indices.data, classes, domains),
        table=None if is_exact else Table(x.astype(np.float64, copy=False), {}),
        sources=source_indices,
        task=columns.task or "classification",
        is_raw=is_raw,
    )


def attach_benchmark_taxonomy(data: Dataset, benchmark: str) -> Dataset:
    """Return `data`, whose domains are the leaves of TSDA's `benchmark`, with that benchmark's tree and sources."""
    newick, source_leaves = papers.TREES[benchmark]
    tree = Taxonomy.from_newick(newick)
    sources = tuple(data.domains.index(tree.leaves[leaf]) for leaf in source_leaves)
    distances = tree.distances(data.domains)
    return dataclasses.replace(data, benchmark=benchmark, newick=newick, distances=distances, sources=sources)


def _read_npz(path: Path, columns: Columns, raw: bool) -> Dataset:
    content = arrays.load_npz(path, ["x", "y", "domain"])
    hops = content.pop("hops", None)
    embedding = content.pop("embedding", None)
    data = from_arrays(**content, columns=columns, raw=raw)
    if hops is None or "domain_names" not in content:
        return data
    # An export of one of TSDA's data sets has its domain names and their distances.
    for benchmark, (newick, _) in papers.TREES.items():
        tree = Taxonomy.from_newick(newick)
        if list(content["domain_names"]) == tree.leaves and np.array_equal(hops, tree.distances().numpy()):
            sources = data.sources
            data = attach_benchmark_taxonomy(data, benchmark)
            leaves = [tree.leaves.index(name) for name in data.domains]
            domain_embedding = None if embedding is None else arrays.to_feature_matrix(embedding[leaves])
            return dataclasses.replace(data, sources=sources or data.sources, embedding=domain_embedding)
    return data


def read_pickle(path: Path, columns: Columns = _DEFAULT_COLUMNS) -> Dataset:
    """Read one of the TSDA authors' data files, which is identified by its number of domains."""
    x, y, domain = arrays.load_pickled_arrays(path, ["data", "label", "domain"])
    domain_count = len(np.unique(domain))
    benchmark = _BENCHMARKS_BY_DOMAIN_COUNT.get(domain_count)
    if benchmark is None:
        raise ValueError(f"{path} has {domain_count} domains and is none of TSDA's data sets: save it as .npz")
    leaves = Taxonomy.from_newick(papers.TREES[benchmark].newick).leaves
    data = attach_benchmark_taxonomy(from_arrays(x, y, domain, leaves, columns=columns), benchmark)
    embedding_path = path.with_name(DT40_EMBEDDING_FILE)
    if benchmark == "dt40" and embedding_path.exists():
        embedding = np.stack(arrays.load_pickled_arrays(embedding_path, [str(index) for index in range(domain_count)]))
        data = dataclasses.replace(data, embedding=arrays.to_feature_matrix(embedding))
    return data


def read_array_inputs(path: Path) -> tuple[np.ndarray, list[str] | None]:
    """Return the `x` of an `.npz` file or a pickle, for prediction, and each row's domain if the file has them."""
    if path.suffix.lower() == ".pkl":
        data = read_pickle(path)
        x = data.table.numbers if data.table else data.x.numpy()
        return x, data.get_row_domains()
    content = arrays.load_npz(path, ["x"])
    if "domain" not in content:
        return content["x"], None
    indices, names = arrays.encode_domains(content["domain"], content.get("domain_names"), len(content["x"]))
    return content["x"], [names[index] for index in indices.tolist()]
