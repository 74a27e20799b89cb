"""Building a `Dataset` from image files."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from ...common.files import compute_digest
from ...common.names import format_names, warn_about_similar_names
from .. import UNLABELLED, Dataset
from .cache import CacheMetadata, load_cached_pixels
from .layout import ImageEntry, identify_benchmark, scan_directory

log = logging.getLogger(__name__)


def read_directory(root: Path, image_size: int, *, skip_unreadable: bool = False) -> Dataset:
    """Read the images in `<root>/<domain>/<class>/`. The other parameters are those of `read_entries`."""
    benchmark, entries = identify_benchmark(scan_directory(root))
    data = read_entries(root, entries, image_size, skip_unreadable=skip_unreadable)
    return dataclasses.replace(data, benchmark=benchmark)


def read_entries(
    root: Path, entries: Sequence[ImageEntry], image_size: int, *, skip_unreadable: bool = False
) -> Dataset:
    """Read the listed images.

    Args:
        root: The directory that the entries' paths are relative to.
        entries: Each image's domain, label and path.
        image_size: The network's input size. Images are decoded at up to 1.2 times that.
        skip_unreadable: Whether to omit files that cannot be used, instead of raising.
    """
    entries = sorted(entries, key=lambda entry: (entry.domain, entry.label or "", entry.path))
    pixels, metadata = load_cached_pixels([root / entry.path for entry in entries], image_size)
    if metadata.truncated:
        log.warning("using truncated images: %s", format_names(entries[index].path for index in metadata.truncated))
    if metadata.flattened and metadata.pixel_range:
        paths = format_names(entries[index].path for index in metadata.flattened)
        log.warning(
            "warning: on the data set's scale, %g to %g, no contrast is left in %s", *metadata.pixel_range, paths
        )
    if metadata.unreadable:
        entries = _remove_unreadable(root, entries, metadata, skip_unreadable)
    domains = sorted({entry.domain for entry in entries})
    classes = sorted({entry.label for entry in entries if entry.label is not None})
    warn_about_similar_names(domains, classes)
    domain_indices = {name: index for index, name in enumerate(domains)}
    class_indices = {name: index for index, name in enumerate(classes)} | {None: UNLABELLED}
    return Dataset(
        x=pixels,
        y=torch.tensor([class_indices[entry.label] for entry in entries]),
        domain=torch.tensor([domain_indices[entry.domain] for entry in entries]),
        classes=tuple(classes),
        domains=tuple(domains),
        fingerprint=compute_digest([(entry.domain, entry.label) for entry in entries], metadata.checksums),
        aspect=torch.tensor(metadata.aspect_ratios),
        pixel_range=metadata.pixel_range and (metadata.pixel_range[0], metadata.pixel_range[1]),
    )


def _remove_unreadable(
    root: Path, entries: list[ImageEntry], metadata: CacheMetadata, skip_unreadable: bool
) -> list[ImageEntry]:
    """Return the readable entries. Raise if `skip_unreadable` is false, or if a class or domain would be lost."""
    paths_by_cause: dict[str, list[str]] = {}
    for index, cause in metadata.unreadable:
        paths_by_cause.setdefault(cause, []).append(entries[index].path)
    listed = "; ".join(
        format_names(paths, 10) + (f" ({cause})" if cause else "") for cause, paths in list(paths_by_cause.items())[:5]
    )
    if not skip_unreadable:
        raise ValueError(f"cannot decode {listed} in {root}: convert or remove them, or pass --skip-unreadable")
    log.warning("skipping unreadable images: %s", listed)
    unreadable = {index for index, _ in metadata.unreadable}
    readable = [entry for index, entry in enumerate(entries) if index not in unreadable]
    lost_names = {
        "domain": {entry.domain for entry in entries} - {entry.domain for entry in readable},
        "class": {entry.label for entry in entries if entry.label} - {entry.label for entry in readable},
    }
    for kind, names in lost_names.items():
        if names:
            raise ValueError(f"no image of {kind} {format_names(sorted(names))} in {root} can be decoded")
    return readable
