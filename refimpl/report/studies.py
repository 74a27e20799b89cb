"""A study is the runs that share a caption. This module decides which tables each one gets."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..common import schema
from ..common.schema import COMPARISON, HELD_OUT, Record
from . import comparisons, details, paper_tables, score_tables
from .formats import Table
from .recommendation import generate_recommendations
from .results import collect_planned_tables, collect_task_scores, group_records


def format_file_name(caption: str) -> str:
    """Return the name of the directory, or the stem of the pack, of the study `caption`."""
    return re.sub(r"[^\w=.]+", "-", caption.lower().replace("+", "-plus"))


def group_by_study(records: Sequence[Record]) -> dict[str, list[Record]]:
    """Return `records` by their study's caption."""
    studies = defaultdict(list)
    for record in records:
        studies[record["config"]["study"] or "single runs"].append(record)
    return studies


class Study:
    """The `records` of the study `caption`, grouped into problems."""

    def __init__(self, caption: str, records: list[Record]) -> None:
        self.caption = caption
        self.records = records
        self.file_name = format_file_name(caption)
        self.planned_tables = collect_planned_tables(records)
        self.has_paper_layout = any(record["config"]["budget"] for record in records)
        self.is_own_data = self.planned_tables <= {COMPARISON, HELD_OUT} and not self.has_paper_layout
        self.is_grouped_benchmark = comparisons.GROUPED in self.planned_tables
        self.recommendations = list(generate_recommendations(records))
        scored = [record for record in records if record["config"]["tables"] != [HELD_OUT]]
        self.problems = [] if self.is_grouped_benchmark else group_records(scored)

    def generate_tables(self, root: Path) -> Iterator[Table]:
        """Yield the study's tables. `root` is the directory that its runs' directories are relative to."""
        if self.is_grouped_benchmark:
            yield from comparisons.generate_grouped_tables(self.records)
            return
        if self.has_paper_layout:
            yield from paper_tables.generate_paper_tables(self.problems)
        if self.has_paper_layout and any(problem.split for problem in self.problems):
            yield paper_tables.build_split_table()
        yield from comparisons.generate_task_tables(self.problems)
        yield from self._generate_score_tables()
        yield from comparisons.generate_difference_tables(self.problems)
        yield from details.generate_choice_tables(self.problems)
        if self.is_own_data and self.problems:
            for number, problem in enumerate(self.problems, 1):
                if problem.has_target_labels:
                    yield score_tables.build_domain_table(f"domains{number}", problem)
            yield from details.generate_class_tables(self.problems)
            yield details.build_best_run_table(self.problems, root)

    def _generate_score_tables(self) -> Iterator[Table]:
        is_folded = self.has_paper_layout or not collect_task_scores(self.problems).empty
        groups = defaultdict(list)
        for problem in self.problems:
            if problem.has_target_labels:
                groups[problem.config["family"], problem.is_regression].append(problem)
        for (family, is_regression), problems in groups.items():
            name = f"{family}-regression" if is_regression else family
            subject = ", ".join(dict.fromkeys(problem.title for problem in problems))
            table = score_tables.build_metric_table(name, f"Scores on the targets of {subject} ({family})", problems)
            yield table._replace(is_folded=is_folded)
            if self.has_paper_layout and family == "adaptation" and len(problems) > 1:
                table = score_tables.build_overview_table("overview", "Adaptation, by data set", problems)
                yield table._replace(is_folded=True)


def _label_outdated_records(records: Sequence[Record]) -> list[Record]:
    """Add its version to the title of a run whose method also has records of a later version."""

    def get_implementation(record: Record) -> tuple[str, bool]:
        config = record["config"]
        return config["method"], bool(config["backbone"]) and not config["freeze"]  # pixels may have their own class

    latest_versions: dict[tuple[str, bool], int] = defaultdict(int)
    versions = [schema.get_method_version(record) if "metrics" in record else None for record in records]
    for record, version in zip(records, versions, strict=True):
        implementation = get_implementation(record)
        latest_versions[implementation] = max(latest_versions[implementation], version or 0)
    labelled = []
    for record, version in zip(records, versions, strict=True):
        if version and version < latest_versions[get_implementation(record)]:
            record = record | {
                "config": record["config"] | {"title": f"{record['config']['title']} (version {version})"}
            }
        labelled.append(record)
    return labelled


def build_studies(records: Sequence[Record]) -> list[Study]:
    """Return the studies of `records`: a user's own data first, then the papers' tables, then the rest."""
    studies = [Study(caption, members) for caption, members in group_by_study(_label_outdated_records(records)).items()]
    return sorted(studies, key=lambda study: (not study.is_own_data, not study.has_paper_layout, study.caption.lower()))
