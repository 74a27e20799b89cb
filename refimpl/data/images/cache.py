"""Decoding a set of image files once, into a memory-mapped array."""

import contextlib
import dataclasses
import io
import itertools
import json
import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from PIL import Image
from torch import Tensor

from ...common.files import compute_digest, get_cache_directory, write_atomically
from ...common.progress import track_progress
from . import decoding

DECODER_VERSION = 3  # Raise it when any file would decode differently, so that no cache serves the old pixels.
_BATCH_SIZE = 128


@dataclass
class CacheMetadata:
    """What decoding found. Indices refer to the list of paths.

    Attributes:
        aspect_ratios: Width / height of each readable image.
        checksums: A checksum of each readable file.
        truncated: Indices of the files that end early and were used.
        unreadable: Pairs of an index and the cause, which is "" for a file that cannot be decoded.
        flattened: Indices of the high-bit-depth images in which `pixel_range` leaves no contrast.
        pixel_range: The scale of all high-bit-depth images, or None if there is none.
    """

    aspect_ratios: list[float] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)
    truncated: list[int] = field(default_factory=list)
    unreadable: list[tuple[int, str]] = field(default_factory=list)
    flattened: list[int] = field(default_factory=list)
    pixel_range: decoding.PixelRange | None = None


class _ScannedFile(NamedTuple):
    """The first pass over a file. A high-bit-depth image has `levels`, and gets its pixels in the second pass."""

    pixels: np.ndarray | None
    levels: np.ndarray | None
    aspect_ratio: float
    checksum: int


def load_cached_pixels(paths: Sequence[Path], image_size: int) -> tuple[Tensor, CacheMetadata]:
    """Return uint8 [readable images, 3, side, side] for the files `paths`, decoding them if any has changed."""
    names = [str(path.absolute()) for path in paths]
    state = compute_digest(DECODER_VERSION, names, [_get_file_state(name) for name in names])
    # One file for each directory and size, so that a changed directory replaces its old cache.
    array_path = get_cache_directory("images") / f"{compute_digest(os.path.commonpath(names), image_size)}.npy"
    index_path = array_path.with_suffix(".json")
    with FileLock(array_path.with_suffix(".lock")):
        index = json.loads(index_path.read_text()) if index_path.exists() and array_path.exists() else {}
        if index.get("state") == state:
            metadata = CacheMetadata(**index["metadata"])
        else:
            index_path.unlink(missing_ok=True)
            array_path.unlink(missing_ok=True)
            try:
                with write_atomically(index_path) as new_index, write_atomically(array_path) as new_array:
                    with new_array.open("wb") as file:  # Through a memory map, a full disk would be a bus error.
                        metadata = _write_pixels(paths, _choose_side(paths, image_size), file)
                    new_index.write_text(json.dumps({"state": state, "metadata": dataclasses.asdict(metadata)}))
            except OSError as error:
                message = f"cannot write {array_path} ({error.strerror}): free some space, or set REFIMPL_CACHE"
                raise ValueError(message) from None
        return torch.from_numpy(np.load(array_path, mmap_mode="c"))[: len(metadata.checksums)], metadata


def _get_file_state(name: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(name)
    except OSError:  # Decoding reports it.
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _choose_side(paths: Sequence[Path], image_size: int) -> int:
    """Return 1.2 * `image_size`, which keeps the detail of a crop of 70% of the area, or less if all images are."""
    max_side = math.ceil(1.2 * image_size)
    side = 1
    with decoding.configure_pillow(allow_truncated=False):
        for path in paths:
            with contextlib.suppress(*decoding.DECODING_ERRORS), Image.open(path) as image:  # Decoding reports it.
                side = max(side, *image.size)
            if side >= max_side:
                return max_side
    return side


def _map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], *, allow_truncated: bool
) -> Iterator[Result]:
    """Yield `function(item)` in order. No thread is running while a result is being consumed."""

    def generate_results() -> Iterator[Result]:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for batch in itertools.batched(items, _BATCH_SIZE):
                with decoding.configure_pillow(allow_truncated=allow_truncated):
                    results = list(pool.map(function, batch))
                yield from results

    return iter(track_progress(generate_results(), "decoding", len(items)))


def _scan_file(path: Path, side: int) -> _ScannedFile | str:
    """Decode `path`, or return the cause of the failure."""
    try:
        content = path.read_bytes()
        loaded = decoding.load_image(io.BytesIO(content), side)
        aspect_ratio = loaded.image.width / loaded.image.height
        if loaded.samples is None:
            return _ScannedFile(decoding.render_square(loaded, side), None, aspect_ratio, zlib.crc32(content))
    except decoding.ContentError as error:
        return str(error)
    except decoding.DECODING_ERRORS:
        return ""
    # Fingerprints come from the checksums, and only these images depend on the decoder's version.
    levels = decoding.summarize_levels(loaded.samples)
    return _ScannedFile(None, levels, aspect_ratio, zlib.crc32(content, DECODER_VERSION))


def _write_pixels(paths: Sequence[Path], side: int, file: BinaryIO) -> CacheMetadata:
    """Write an .npy file with a row for each path: the readable images in order, and then zeros."""
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(paths), 3, side, side)}
    np.lib.format.write_array_header_1_0(file, header)
    row_bytes = 3 * side * side
    end_offset = file.tell() + len(paths) * row_bytes
    metadata = CacheMetadata()
    deferred_offsets: dict[int, int] = {}
    levels: dict[int, np.ndarray] = {}
    for index, scanned in enumerate(_map_in_threads(lambda path: _scan_file(path, side), paths, allow_truncated=False)):
        if scanned == "":
            with decoding.configure_pillow(allow_truncated=True):
                scanned = _scan_file(paths[index], side)
            if not isinstance(scanned, str):
                metadata.truncated.append(index)
        if isinstance(scanned, str):
            metadata.unreadable.append((index, scanned))
            continue
        if scanned.levels is not None:
            deferred_offsets[index] = file.tell()
            levels[index] = scanned.levels
        file.write(bytes(row_bytes) if scanned.pixels is None else scanned.pixels.tobytes())
        metadata.aspect_ratios.append(scanned.aspect_ratio)
        metadata.checksums.append(scanned.checksum)
    file.truncate(end_offset)
    if not levels:
        return metadata

    pixel_range = metadata.pixel_range = decoding.compute_pixel_range(levels.values())

    def render_file(index: int) -> np.ndarray:
        return decoding.render_square(decoding.load_image(paths[index], side), side, pixel_range)

    for index, pixels in zip(levels, _map_in_threads(render_file, list(levels), allow_truncated=True), strict=True):
        file.seek(deferred_offsets[index])
        file.write(pixels.tobytes())
        if len(levels[index]) > 1 and np.ptp(pixels) <= 1:
            metadata.flattened.append(index)
    return metadata
