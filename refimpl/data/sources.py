"""Where the papers' data sets are stored and downloaded from. sources.toml has the values."""

import tomllib
from pathlib import Path
from typing import NamedTuple


class Source(NamedTuple):
    """A data set that can be downloaded.

    Attributes:
        paths: Its names under the data directory: ours first, then those that other packages use.
        home: The page from which a person can get it.
        links: The downloads to try in order. Each has a "url", and may have the "checksum" of its file and, for an
            archive, the glob pattern that finds the data set "inside" it.
        size_bytes: The approximate size of the download.
        row_count: The number of rows or images.
        feature_count: The number of features, or None for images.
        checksum: "<algorithm>:<hex digest>" of a data set that is one file, whichever link it came from.
        fallback: The name of a data set that can stand in if this one cannot be downloaded.
    """

    paths: list[str]
    home: str
    links: list[dict[str, str]]
    size_bytes: int
    row_count: int
    feature_count: int | None = None
    checksum: str | None = None
    fallback: str | None = None


class MissingDatasetError(ValueError):
    """A data set has not been downloaded, or could not be."""


_SOURCES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
DOWNLOADED = {name: Source(**fields) for name, fields in _SOURCES["sets"].items()}
DT40_EMBEDDING = Source(**_SOURCES["parts"]["dt40-embedding"])


def locate_dataset(name: str, data_directory: Path) -> Path:
    """Return the path of the data set `name` under `data_directory`, or raise `MissingDatasetError`."""
    paths = [data_directory / path for path in DOWNLOADED[name].paths]
    for path in paths:
        if path.exists():
            return path
    command = f"python -m refimpl download {name} --data {data_directory}"
    raise MissingDatasetError(f"{name} is not at {paths[0]}: run `{command}`")
