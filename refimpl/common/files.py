"""Cache directories, digests, and writes that no reader sees half-finished."""

__lazy_modules__ = ["torch"]

import contextlib
import errno
import hashlib
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import torch

_STANDARD_OUTPUT_DESCRIPTORS = (1, 2)


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of `$REFIMPL_CACHE` (default: `~/.cache/refimpl`), creating it if needed."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "refimpl"
    directory = Path(os.environ.get("REFIMPL_CACHE") or default).expanduser().absolute() / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def compute_digest(*parts: object) -> str:
    """Return 12 hexadecimal digits that identify `parts`: bytes, or values with a stable `repr`."""
    sha = hashlib.sha256()
    for part in parts:
        sha.update(part if isinstance(part, bytes | memoryview) else repr(part).encode())
    return sha.hexdigest()[:12]


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, with the suffix of `path`, whose content goes to `path` if the block succeeds.

    A symbolic link is followed, an existing file keeps its mode, and a pipe or a device is written to.
    """
    writer = _copy_to_stream if _is_stream(path) else _replace_file
    try:
        with writer(path) as temporary_path:
            yield temporary_path
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


def _is_stream(path: Path) -> bool:
    return path.exists() and (not path.is_file() or _find_standard_descriptor(path) is not None)


def _find_standard_descriptor(path: Path) -> int | None:
    """Return the descriptor of stdout or stderr if it is open on `path`, as for `/dev/stdout` after `>> log`."""
    for descriptor in _STANDARD_OUTPUT_DESCRIPTORS:
        with contextlib.suppress(OSError):  # the descriptor is closed
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


@contextlib.contextmanager
def _copy_to_stream(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="refimpl-") as directory:
        temporary_path = Path(directory) / path.name
        yield temporary_path
        descriptor = _find_standard_descriptor(path)
        with temporary_path.open("rb") as source, open(os.dup(descriptor) if descriptor else path, "wb") as stream:
            shutil.copyfileobj(source, stream)


@contextlib.contextmanager
def _replace_file(path: Path) -> Iterator[Path]:
    destination = path.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = destination.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    previous = destination.stat() if destination.exists() else None
    try:
        if previous:
            temporary_path.touch(0o600)  # a private file's new content is never readable by others
        yield temporary_path
        if previous:
            with contextlib.suppress(PermissionError):  # only root may give a file to another user or group
                os.chown(temporary_path, -1, previous.st_gid)
                os.chown(temporary_path, previous.st_uid, -1)
            temporary_path.chmod(stat.S_IMODE(previous.st_mode))
        temporary_path.replace(destination)
    finally:
        temporary_path.unlink(missing_ok=True)


def save_tensors(content: object, path: Path) -> None:
    """Write `content` to `path` with `torch.save`, atomically."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch wraps the OSError of a full disk
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read_text(path: Path, max_bytes: int) -> str:
    """Return the text of the file `path`, refusing one larger than `max_bytes`."""
    if path.is_dir():
        raise ValueError(f"{path} is a directory, and a file is expected")
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    if path.stat().st_size > max_bytes:
        raise ValueError(f"{path} is larger than the limit of {max_bytes >> 20} MiB")
    return decode_text(path.read_bytes(), path)


def decode_text(content: bytes, path: Path) -> str:
    """Return `content`, the bytes of the file `path`, decoded from UTF-8, UTF-16 or Windows-1252."""
    from bs4.dammit import UnicodeDammit  # not at the top: training must import without bs4 on Python 3.12

    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise ValueError(f"{path} is not a text file: save it as UTF-8 text (a table as CSV)")
    return text
