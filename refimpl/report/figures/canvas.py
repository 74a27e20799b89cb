"""What the figures share: their style, their panels and the sample of encodings in a record."""

import functools
import io
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from ...common.schema import Record
from ..page import Picture
from ..results import Problem

PRIMARY_COLOR = "#00798c"
CONTRAST_COLOR = "#d1495b"
PAPER_COLOR = "#b8601a"
MAX_LABEL_LENGTH = 32  # of a user's name in a figure; the tables have it in full

_CSS_PIXELS_PER_INCH = 100
_DOTS_PER_INCH = 150
_STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}


def render_picture(
    name: str, title: str, draw: Callable[..., Figure], *arguments: Any, is_folded: bool = False
) -> Picture:
    """Return the figure `draw(*arguments)` as a picture with `name` and `title`."""
    buffer = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the tables have such names
        figure = draw(*arguments)
        figure.savefig(buffer, format="png", dpi=_DOTS_PER_INCH, metadata={"Software": None})
    return Picture(name, title, buffer.getvalue(), round(figure.get_figwidth() * _CSS_PIXELS_PER_INCH), is_folded)


render_folded_picture = functools.partial(render_picture, is_folded=True)


def create_panels(count: int, max_column_count: int, width: float, height: float) -> tuple[Figure, list[Any]]:
    """Return a figure and its `count` axes, each of which is `width` by `height` inches."""
    column_count = min(count, max_column_count)
    row_count = math.ceil(count / column_count)
    figure = Figure((width * column_count, height * row_count), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def shorten_label(label: str) -> str:
    """Return `label` on one line of at most `MAX_LABEL_LENGTH` characters."""
    label = " ".join(label.split())
    return label if len(label) <= MAX_LABEL_LENGTH else label[: MAX_LABEL_LENGTH - 1] + "…"


def label_rows(axes: Any, labels: list[str]) -> None:
    """Label the rows 0, 1, ... of `axes` from the top down."""
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)


class Encodings(NamedTuple):
    """A record's sample of rows."""

    domain: np.ndarray  # [rows]
    y: np.ndarray  # [rows], negative where unlabelled
    coordinates: np.ndarray  # [rows, at least 2] leading principal components


def read_encodings(record: Record) -> Encodings:
    """Return the sample of encodings in `record`."""
    rows = np.array(record["encodings"]["rows"])
    return Encodings(rows[:, 0], rows[:, 1], np.pad(rows[:, 2:], ((0, 0), (0, 1))).astype(float))


def select_plotted_records(problem: Problem) -> dict[str, Record]:
    """Return each method's first run on `problem` that has encodings. FOND's paper draws the target cartoon."""
    plotted = {}
    for label, results in problem.methods.items():
        records = results.runs.sort_values(["seed", "draw", "target"]).record
        records = [record for record in records if len((record.get("encodings") or {}).get("rows", ())) > 3]
        if records and results.trial_count:
            plotted[label] = max(records, key=lambda record: record["config"]["targets"] == ["cartoon"])
    return plotted
