"""Assembles a report from a directory of records, and writes its files."""

import importlib.util
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..common import papers, schema
from ..common.files import write_atomically
from ..common.names import format_names
from ..common.progress import LINE_WIDTH, wrap_text
from ..common.records import PACK_SUFFIX, read_all_records, read_records, write_pack
from ..common.schema import Record
from . import claims, formats, page
from .cells import format_releases
from .claims import Assessment, Verdict
from .formats import Table, format_count
from .page import Block, ClaimTable, Picture, Section
from .paper_tables import build_split_table
from .recommendation import build_held_out_table
from .results import collect_planned_tables, format_data_title
from .studies import Study, build_studies, format_file_name, group_by_study
from .summary import generate_rankings

log = logging.getLogger(__name__)

PAGE_FILE = "index.html"
TABLE_DIRECTORY = "report"
MARKER_FILE = ".refimpl"  # in `TABLE_DIRECTORY`, to show that this package wrote it

_TABLE_FORMATTERS = {"md": formats.format_markdown, "tex": formats.format_latex, "csv": formats.format_csv}
_NO_FIGURES = 'The figures need matplotlib: pip install ".[report]" in refimpl\'s directory, then report again.'


def check_report_directory(root: Path) -> None:
    """Raise `ValueError` if a report in the directory `root` would replace another program's files."""
    page_path = root / PAGE_FILE
    table_directory = root / TABLE_DIRECTORY
    is_own_page = page_path.exists() and page.TITLE_ELEMENT.encode() in page_path.read_bytes()
    is_own_directory = is_own_page or (table_directory / MARKER_FILE).exists()
    for path, is_own in [(page_path, is_own_page), (table_directory, is_own_directory)]:
        if path.exists() and not is_own:
            raise ValueError(f"{path} is not part of a refimpl report: choose another directory, or move it away")


def write_report(folder: str | Path, only: Sequence[str] = (), budget: str | None = None) -> str:
    """Write `index.html` and `report/` from the records below the directory `folder`, and return a short summary.

    `only` limits the summary to the tables with these names. With a `budget`, the papers' claims are listed even if
    none of its runs could be made.
    """
    root = Path(folder)
    check_report_directory(root)
    records = read_all_records(root)
    if not records and not budget:
        raise ValueError(f"there are no records in {root}")
    table_names = dict.fromkeys(["fond1", *papers.TABLE_SETS, *sorted(collect_planned_tables(records))])
    if not budget and (unknown := [name for name in only if name not in table_names]):
        raise ValueError(f"no table {format_names(unknown)}: choose from {format_names(table_names)}")

    writer = _ReportWriter(root, only)
    studies = build_studies(records)
    for study in studies:
        writer.add_recommendations(study)
    if budget or not all(study.is_own_data for study in studies):
        writer.add_claims([study for study in studies if not study.is_own_data])
    writer.add_failures(records)
    for study in studies:
        writer.add_study(study)
    if "fond1" in only and not any(problem.split for study in studies for problem in study.problems):
        writer.add_section("The class splits", [build_split_table()], budget or "")
    writer.write_page(_describe_runs(records))
    return wrap_text("\n".join([f"All tables and figures: {root / PAGE_FILE}", *writer.summary_lines]))


class _ReportWriter:
    """Collects the sections of the page and the lines of the summary, and writes each table and figure to its file."""

    def __init__(self, root: Path, printed_tables: Sequence[str]) -> None:
        self.summary_lines: list[str] = []
        self._root = root
        self._printed_tables = printed_tables
        self._finding = ""
        self._opening: list[Section] = []
        self._sections: list[Section] = []
        self._figures = None
        if importlib.util.find_spec("matplotlib"):
            from . import figures  # matplotlib is optional

            self._figures = figures
        _write_file(root / TABLE_DIRECTORY / MARKER_FILE, b"")

    def add_recommendations(self, study: Study) -> None:
        for number, recommendation in enumerate(study.recommendations, 1):
            blocks: list[Block] = [recommendation]
            name = "held-out" if number == 1 else f"held-out{number}"
            if recommendation.scores is not None:
                if self._figures:
                    blocks.append(self._figures.draw_held_out_scores(name, recommendation))
                blocks.append(build_held_out_table(name, recommendation.scores))
            self._write_blocks(blocks, study.file_name)
            self._opening.append(Section(f"Which method to use on {recommendation.data_title}", blocks))

    def add_claims(self, studies: Sequence[Study]) -> None:
        assessments = claims.assess_claims([study.problems for study in studies])
        table = claims.build_claim_table(assessments)
        blocks: list[Block] = [ClaimTable(assessments, table.terms)]
        if self._figures and any(assessment.evidence for assessment in assessments):
            blocks.append(self._figures.draw_claims(assessments))
        self._write_blocks([*blocks, table], "")
        if any(len(assessment.evidence) > 1 for assessment in assessments):
            blocks.append(table)
        self._opening.append(Section("The papers' claims", blocks))
        self._finding = _count_verdicts(assessments)
        if not self._printed_tables:
            self.summary_lines.append(self._finding)

    def add_failures(self, records: Sequence[Record]) -> None:
        for suffix in _TABLE_FORMATTERS:
            (self._root / TABLE_DIRECTORY / f"failures.{suffix}").unlink(missing_ok=True)
        failures = [record for record in records if "reason" in record]
        if not failures:
            return
        rows = [[record["config"]["method"], record.get("directory", ""), record["reason"]] for record in failures]
        table = Table("failures", "These runs count in no table", ["Method", "Directory", "Reason"], rows, [])
        self.add_section("Failed runs", [table], "")
        method, _, reason = rows[0]
        self.summary_lines.append(f"{format_count(len(rows), 'run')} failed, such as {method}: {reason}")

    def add_study(self, study: Study) -> None:
        blocks: list[Block] = list(study.generate_tables(self._root))
        if self._figures:
            blocks += self._figures.draw_study(study)
        blocks.sort(key=lambda block: isinstance(block, Table | Picture) and block.is_folded)
        title = f"The papers' tables ({study.caption})" if study.has_paper_layout else study.caption
        if blocks:
            self.add_section(title[:1].upper() + title[1:], blocks, study.file_name)
        if self._printed_tables and not study.planned_tables & set(self._printed_tables):
            return
        if rankings := list(generate_rankings(study.problems)):
            self.summary_lines += [f"{study.caption}: the best methods", *rankings]
        self.summary_lines += map(str, study.recommendations)

    def add_section(self, title: str, blocks: Sequence[Block], directory_name: str) -> None:
        self._write_blocks(blocks, directory_name)
        self._sections.append(Section(title, blocks))
        for block in blocks:
            if isinstance(block, Table) and block.name in self._printed_tables:
                text = formats.format_markdown(block._replace(notes=[]))
                if max(map(len, text.splitlines())) <= LINE_WIDTH:
                    self.summary_lines += [text, *block.notes]

    def write_page(self, summary: Sequence[str]) -> None:
        if not self._figures:
            summary = [*summary, _NO_FIGURES]
            self.summary_lines.insert(0, _NO_FIGURES)
        _write_file(
            self._root / PAGE_FILE, page.render_page(self._finding, summary, self._opening, self._sections).encode()
        )

    def _write_blocks(self, blocks: Sequence[Block], directory_name: str) -> None:
        directory = self._root / TABLE_DIRECTORY / directory_name
        for block in blocks:
            if isinstance(block, Picture):
                _write_file(directory / f"{block.name}.png", block.png)
            elif isinstance(block, Table):
                for suffix, format_table in _TABLE_FORMATTERS.items():
                    _write_file(directory / f"{block.name}.{suffix}", format_table(block).encode())


def _write_file(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def _count_verdicts(assessments: Sequence[Assessment]) -> str:
    counts = Counter(assessment.verdict for assessment in assessments)
    if counts[Verdict.NOT_RUN] == len(assessments) and any(assessment.evidence for assessment in assessments):
        return (
            "These runs use stand-ins, so they test none of the papers' claims. For those: bash reproduce.sh standard"
        )
    parts = [f"{counts[verdict]} {verdict.lower()}" for verdict in Verdict if counts[verdict]]
    return f"Of {len(assessments)} claims of the FOND and TSDA papers: {', '.join(parts)}."


def _format_duration(seconds: float) -> str:
    if seconds < 120:
        return format_count(round(seconds), "second")
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"


def _describe_runs(records: Sequence[Record]) -> list[str]:
    """Return the paragraphs that say what was run."""
    runs = {schema.compute_run_id(record["config"]): record for record in records}.values()
    finished = [record for record in runs if "metrics" in record]
    paragraphs = []
    if finished:
        methods = format_count(len({record["config"]["method"] for record in finished}), "method")
        titles = list(dict.fromkeys(format_data_title(record["config"]) for record in finished))
        data = ", ".join(titles) if len(titles) <= 8 else format_count(len(titles), "data set")
        timings = [record.get("seconds", {}) for record in finished]  # by phase, or one total
        duration = _format_duration(sum(sum(time.values()) if isinstance(time, dict) else time for time in timings))
        devices = " and ".join(sorted({record["device"] for record in finished if "device" in record}))
        paragraphs.append(
            f"{format_count(len(finished), 'run')} of {methods} on {data}. "
            f"They took {duration} in all on {devices}, with {format_releases(finished)}."
        )
    failed_count = sum("reason" in record for record in runs)
    pending_count = len(runs) - len(finished) - failed_count
    if failed_count:
        paragraphs.append(f"{format_count(failed_count, 'run')} failed.")
    if pending_count:
        paragraphs.append(f"Still to do: {format_count(pending_count, 'planned run')}.")
    return paragraphs


def pack_records(directory: str | Path, destination: str | Path) -> None:
    """Add the records below `directory` to the packs in `destination`, one compressed file a study.

    Only the runs of seed 0 and configuration 0 keep their encodings.
    """

    def get_key(record: Record) -> tuple[object, ...]:
        config = record["config"]
        return schema.compute_run_id(config), *(config[key] for key in schema.REPORT_ROLE_KEYS)

    for caption, records in group_by_study(read_all_records(Path(directory))).items():
        path = Path(destination) / (format_file_name(caption) + PACK_SUFFIX)
        merged = {get_key(record): record for record in read_records(path)} if path.exists() else {}
        for record in records:
            if "metrics" not in record and get_key(record) in merged:
                continue
            dropped_keys = {"directory"}
            if record["config"]["seed"] or record["config"]["draw"]:
                dropped_keys.add("encodings")
            merged[get_key(record)] = {key: value for key, value in record.items() if key not in dropped_keys}
        write_pack(path, merged.values())
