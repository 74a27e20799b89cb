"""Downloading the papers' data sets, and verifying them before they are moved into the data directory."""

__lazy_modules__ = ["setuptools.archive_util"]

import hashlib
import logging
import shutil
import sys
import time
from collections import Counter
from http import HTTPStatus
from pathlib import Path

from filelock import FileLock
from setuptools.archive_util import unpack_archive

from ..common import papers
from ..common.files import compute_digest
from ..common.names import format_names
from .images import layout
from .sources import DOWNLOADED, DT40_EMBEDDING, MissingDatasetError, Source, locate_dataset

log = logging.getLogger(__name__)

RETRY_DELAYS_SECONDS = (1, 4)


def download_dataset(name: str, data_directory: Path) -> Path:
    """Return the path of the data set `name` under `data_directory`, after downloading it if it is not there.

    Raises:
        MissingDatasetError: If every link fails. The message says how to get the data set by hand.
    """
    if name not in DOWNLOADED:
        raise ValueError(f"unknown data set {name!r}: choose from {format_names(DOWNLOADED)}")
    try:
        return locate_dataset(name, data_directory)
    except MissingDatasetError:
        data_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(data_directory / ".download.lock"):
        if name == "dt40-authors":
            _download_source("DT-40's embedding", DT40_EMBEDDING, data_directory)
        return _download_source(name, DOWNLOADED[name], data_directory)


def _download_source(name: str, source: Source, data_directory: Path) -> Path:
    destination = data_directory / source.paths[0]
    partial_directory = data_directory / f".partial-{destination.name}"  # Outlives a failure, for resuming.
    failures = []
    for link in source.links:
        if destination.exists():
            break
        log.info("downloading %s from %s", name, link["url"])
        directory = partial_directory / compute_digest(link["url"])
        try:
            file = _download_file(link["url"], directory)
            _unpack_and_verify(name, source, link, file).replace(destination)
        except ImportError:
            raise
        except Exception as error:  # Each of the libraries has exception classes of its own.
            failures.append(f"{link['url']} ({' '.join(str(error).split())[:200]})")
            is_wrong_file = (directory / "file").exists() and not getattr(error, "errno", None)  # unlike a full disk
            shutil.rmtree(directory if is_wrong_file else directory / "unpacked", ignore_errors=True)
    if destination.exists() or not any(partial_directory.glob("*/*")):
        shutil.rmtree(partial_directory, ignore_errors=True)
    if destination.exists():
        return destination
    message = (
        f"could not download {name} from {' or '.join(failures)}. Get it from {source.home} and put it at {destination}"
    )
    if partial_directory.exists():
        message += f", or try again: what arrived is kept in {partial_directory}"
    raise MissingDatasetError(message)


def _download_file(url: str, directory: Path) -> Path:
    """Download `url`, an ordinary link or Google Drive's, into `directory`, resuming from a partial file there."""
    import gdown  # optional, and not at the top so that the package imports without it on Python 3.12

    file = directory / "file"
    delays = list(RETRY_DELAYS_SECONDS)
    while not file.exists():
        directory.mkdir(parents=True, exist_ok=True)
        try:
            gdown.download(url, str(file), quiet=not sys.stderr.isatty(), use_cookies=False, resume=True, timeout=30)
        except (gdown.DownloadError, OSError) as error:
            status = _get_failure_status(url, error)
            if not delays or status is None:
                raise
            if status in (HTTPStatus.OK, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):  # The server cannot resume.
                shutil.rmtree(directory)
                delays.pop()
            elif status >= 500 or status in (HTTPStatus.PARTIAL_CONTENT, HTTPStatus.TOO_MANY_REQUESTS):
                time.sleep(delays.pop(0))
            else:
                raise
    return file


def _get_failure_status(url: str, error: Exception) -> int | None:
    """Return the HTTP status behind `error`. For a refused range gdown reports none, so the server is asked again."""
    import requests  # comes with gdown

    if "byte range" not in str(error):
        return getattr(getattr(error, "response", None), "status_code", None)
    with requests.get(url, headers={"Range": "bytes=1-"}, stream=True, timeout=30) as response:
        return response.status_code


def _unpack_and_verify(name: str, source: Source, link: dict[str, str], file: Path) -> Path:
    """Return the path of the data set in the downloaded `file`, if its checksums and its image counts are right."""
    _verify_checksum(file, link.get("checksum"))
    path = file
    if "inside" in link:
        unpack_archive(file, file.with_name("unpacked"))  # zip or tar, and never outside that directory
        matches = list(file.with_name("unpacked").glob(link["inside"]))
        if not matches:
            raise ValueError(f"it holds no {link['inside']}")
        path = matches[0]
    _verify_checksum(path, source.checksum)
    if name in papers.IMAGES:
        _, entries = layout.identify_benchmark(layout.scan_directory(path))
        counts = dict(Counter(entry.domain for entry in entries))
        if counts != papers.IMAGES[name].domains:
            raise ValueError(f"it holds {counts} images, and should hold {papers.IMAGES[name].domains}")
    return path


def _verify_checksum(path: Path, expected: str | None) -> None:
    """`expected` is "<algorithm>:<hex digest>", with an algorithm of hashlib."""
    if not expected:
        return
    algorithm = expected.partition(":")[0]
    with path.open("rb") as file:
        actual = f"{algorithm}:{hashlib.file_digest(file, algorithm).hexdigest()}"
    if actual != expected:
        raise ValueError(f"its checksum is {actual}, and should be {expected}")
