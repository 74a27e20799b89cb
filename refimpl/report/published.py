"""The figures that the papers print."""

import csv
import functools
from pathlib import Path

from ..common import papers

AVERAGE = "average"  # in place of a benchmark, split or target domain

# FOND's Table 1: the number of shared classes.
SHARED_CLASS_COUNTS = {
    "vlcs": {"low": 2, "high": 4},
    "pacs": {"low": 3, "high": 5},
    "officehome": {"low": 25, "high": 50},
}


@functools.cache
def _read_figures() -> dict[tuple[str, ...], str]:
    figures = {}
    for paper in ("fond", "tsda"):
        lines = Path(papers.__file__).with_name(f"paper_{paper}.csv").read_text("utf-8").splitlines()
        for row in csv.reader(lines[1:]):
            figures[tuple(row[:3])] = " ± ".join(filter(None, row[3:]))
    return figures


def get_published_text(benchmark: str | None, subset: str | None, method: str) -> str:
    """Return the accuracy as printed, or "" if the papers have none.

    `subset` is a split for FOND's benchmarks, a target domain for TSDA's, or None for the average. `method` is a name
    that `--method` takes.
    """
    return _read_figures().get((benchmark or "", subset or AVERAGE, method), "")


def get_published_mean(benchmark: str | None, subset: str | None, method: str) -> float | None:
    """Return the figure of `get_published_text` as a number, without its standard error."""
    text = get_published_text(benchmark, subset, method)
    return float(text.partition(" ")[0]) if text else None
