"""Terminal output: wrapped text, and progress bars that do not flood a log file."""

__lazy_modules__ = ["tqdm"]

import logging
import re
import sys
import textwrap
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

LINE_WIDTH = 120


def wrap_text(text: str) -> str:
    """Return `text` with lines of at most `LINE_WIDTH` columns, never broken inside a path or a `command`."""
    wrapper = textwrap.TextWrapper(LINE_WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)
    protected = re.sub(r"`.*?`|\S+ ± \S+", lambda match: match[0].replace(" ", "\0"), text)
    return "\n".join(wrapper.fill(line) for line in protected.split("\n")).replace("\0", " ")


def track_progress(items: Iterable[Any], title: str, total: int | None = None, **options: Any) -> Any:
    """Return a tqdm bar over `items` that appears after a delay. Outside a terminal it is redrawn twice a minute.

    `title` labels the bar, `total` is the item count if `items` has no length, and `options` go to tqdm.
    """
    intervals = {"delay": 1} if sys.stderr.isatty() else {"delay": 30, "mininterval": 30, "maxinterval": 300}
    is_quiet = logging.getLogger("refimpl").level > logging.WARNING
    return tqdm(items, title, total, leave=False, disable=is_quiet, **intervals, **options)
