"""Rewrite the manual's tables and figures of results from the records in results/.

    python docs/update_results.py

A table stands between `<!-- table: STUDY/NAME -->` and `<!-- end -->`, and is replaced whole, with its notes. A figure
is any link to `figures/STUDY/NAME.png`. STUDY/NAME is the path below `report/` that `python -m refimpl report` writes.
"""

import re
import shutil
import tempfile
from pathlib import Path

from refimpl.common.records import PACK_SUFFIX
from refimpl.report import write_report

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TABLE_PATTERN = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
FIGURE_PATTERN = re.compile(r"figures/(\S+\.png)")


def build_report(directory: Path) -> Path:
    """Write the report of the committed records into `directory`, and return the directory of its tables."""
    for path in (ROOT / "results").glob(f"*{PACK_SUFFIX}"):
        shutil.copy(path, directory)
    write_report(directory)
    return directory / "report"


def replace_tables(text: str, table_directory: Path) -> str:
    """Return the Markdown `text` with each marked table replaced by its file in `table_directory`."""

    def read_table(match: re.Match[str]) -> str:
        _, _, body = (table_directory / f"{match[2]}.md").read_text("utf-8").partition("\n\n")  # without the title
        body = re.sub(r" {2,}", " ", re.sub(r"-{4,}", "---", body))
        return f"{match[1]}{body}{match[3]}"

    return TABLE_PATTERN.sub(read_table, text)


def main() -> None:
    """Update every page, and the figures that the pages link."""
    with tempfile.TemporaryDirectory() as directory:
        table_directory = build_report(Path(directory))
        for page in PAGES:
            text = page.read_text("utf-8")
            page.write_text(replace_tables(text, table_directory), "utf-8")
            for name in FIGURE_PATTERN.findall(text):
                destination = ROOT / "docs" / "figures" / name
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(table_directory / name, destination)


if __name__ == "__main__":
    main()
