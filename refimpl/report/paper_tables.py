"""The papers' tables in their own layout, with each printed figure beside the measured one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product

from ..common import papers
from .cells import (
    NOT_RUN,
    build_average_cell,
    build_mean_cell,
    build_notes,
    build_result_cell,
    find_published_text,
    mark_best,
)
from .formats import Cell, Row, Table, drop_empty_columns
from .published import AVERAGE, SHARED_CLASS_COUNTS, get_published_text
from .results import Problem, find_label, merge_methods
from .score_tables import build_domain_table, compute_majority_accuracy, generate_domain_rows

_SPLITS = ("low", "high")
_FOND_BENCHMARKS = tuple(SHARED_CLASS_COUNTS)  # in the order of the paper's columns


def generate_paper_tables(problems: Sequence[Problem]) -> Iterator[Table]:
    """Yield each of the papers' tables that any of `problems` was planned for, with its details after it."""
    if fond_problems := [problem for problem in problems if problem.split]:
        yield _build_fond_table(fond_problems)
    for name in ("tsda1", "tsda2", "tsda3"):
        if members := [problem for problem in problems if problem.is_adaptation and name in problem.planned_tables]:
            yield _build_tsda_table(name, members)
            for number, problem in enumerate(members, 1):
                if not _is_listed_by_domain(name, problem):
                    yield build_domain_table(f"{name}-domains{number}", problem)


def build_split_table() -> Table:
    """Return FOND's Tables 1 and 3, counted from the class lists that the runs use."""
    rows: list[Row] = []
    for benchmark, split in product([*_FOND_BENCHMARKS, "shapes"], _SPLITS):
        source_counts = Counter(index for indices in papers.IMAGES[benchmark].splits[split] for index in indices)
        linked = sorted(index for index, count in source_counts.items() if count == 1)
        published = SHARED_CLASS_COUNTS.get(benchmark, {}).get(split, "")
        shared = Cell(str(len(source_counts) - len(linked)), published=str(published))
        title = papers.TITLES.get(benchmark, f"{benchmark} (generated)")
        rows.append([title, split.title(), Cell(str(len(source_counts))), shared, " ".join(map(str, linked))])
    header = ["Data", "Split", "Classes", "Shared classes", "Indices of the linked classes"]
    notes = build_notes([], rows)
    terms = ["linked", "shared", "split"]
    return Table("fond1", "FOND, Tables 1 and 3: the class splits", header, rows, notes, terms, 2, is_folded=True)


def _format_title(table_title: str, subject: str, problems: Sequence[Problem]) -> str:
    stand_ins = dict.fromkeys(problem.title for problem in problems if not problem.is_paper_data)
    if not stand_ins:
        return f"{table_title}: {subject}"
    noun = "a stand-in" if len(stand_ins) == 1 else "stand-ins"
    return f"{table_title}, on {noun}: {' and '.join(stand_ins)}"


def _build_fond_table(problems: Sequence[Problem]) -> Table:
    by_key = {(problem.title, problem.split): problem for problem in problems}
    paper_titles = [papers.TITLES[benchmark] for benchmark in _FOND_BENCHMARKS]
    # Each column's header, the benchmark of its printed figures, and the data titles that it averages.
    columns: list[tuple[str, str | None, list[str]]] = [
        (title, problem.benchmark if problem.is_paper_data else None, [title])
        for title, problem in {problem.title: problem for problem in problems}.items()
        if title not in paper_titles
    ]
    columns += [(title, name, [title]) for title, name in zip(paper_titles, _FOND_BENCHMARKS, strict=True)]
    columns.append(("Average", AVERAGE, paper_titles))
    row_groups = {split: [split] for split in _SPLITS if any(problem.split == split for problem in problems)}
    if len(row_groups) == len(_SPLITS):
        row_groups[AVERAGE] = list(_SPLITS)

    methods = merge_methods(problems)
    rows: list[Row] = []
    for row_group, splits in row_groups.items():
        cells_by_column = []
        for _, benchmark, titles in columns:
            members = [by_key.get(key) for key in product(titles, splits)]
            cells = [
                build_average_cell(
                    [problem.methods.get(label) if problem else None for problem in members],
                    "linked",
                    "" if results.config["variant"] else get_published_text(benchmark, row_group, results.name),
                )
                for label, results in methods.items()
            ]
            cells_by_column.append(mark_best(cells))
        rows += [[row_group.title(), *row] for row in zip(methods, *cells_by_column, strict=True)]

    title = _format_title("FOND, Table 2", "accuracy on the linked classes", problems)
    header = ["Split", "Method", *(column_title for column_title, _, _ in columns)]
    notes = ["Accuracy on the linked classes of the unseen domain, in percent.", *build_notes(problems, rows)]
    terms = ["linked", "split", "standard-error", *(results.name for results in methods.values())]
    return drop_empty_columns(Table("fond2", title, header, rows, notes, terms + _list_data_terms(problems), 2))


def _list_data_terms(problems: Sequence[Problem]) -> list[str]:
    terms = [problem.benchmark or "" for problem in problems]
    return terms if all(problem.is_paper_data for problem in problems) else ["stand-in", *terms]


def _is_listed_by_domain(table_name: str, problem: Problem) -> bool:
    return table_name != "tsda3" and problem.is_paper_data


def _build_tsda_table(name: str, problems: Sequence[Problem]) -> Table:
    methods = merge_methods(problems)
    paper_labels = [label for method in papers.TSDA_METHODS if (label := find_label(methods, method))]
    added_labels = [label for label in methods if label not in paper_labels]
    labels = paper_labels + added_labels

    rows: list[Row] = []
    for problem in problems:
        majority = compute_majority_accuracy(problem)
        row_title = problem.title
        if _is_listed_by_domain(name, problem):
            row_title = "Average" if len(problems) == 1 else f"{problem.title}, average"
            newick = papers.TREES[problem.config["benchmark"]].newick  # has the domains in the paper's order
            for domain, cells in sorted(generate_domain_rows(problem, labels), key=lambda row: newick.find(row[0])):
                rows.append([domain.replace("_", " "), *mark_best([*cells, build_mean_cell(majority[domain])])])
        cells = [
            build_result_cell(problem.methods.get(label), "target", find_published_text(problem, methods[label]))
            for label in labels
        ]
        rows.append([row_title, *mark_best([*cells, build_mean_cell(majority.mean())])])

    benchmarks = [data.removesuffix("-authors") for data in papers.TABLE_SETS[name]]
    for benchmark in benchmarks:
        if not any(problem.is_paper_data and problem.benchmark == benchmark for problem in problems):
            cells = [
                Cell(NOT_RUN, published=get_published_text(benchmark, None, methods[label].name)) for label in labels
            ]
            rows.append([papers.TITLES[benchmark], *cells, Cell(NOT_RUN)])

    subject = " and ".join(papers.TITLES[benchmark] for benchmark in benchmarks)
    notes = ["Accuracy on the target domains, in percent. The columns after TSDA are not in the paper."]
    terms = ["standard-error", "majority", *(results.name for results in methods.values())]
    return Table(
        name,
        _format_title(f"TSDA, Table {name[-1]}", subject, problems),
        ["Target" if any(_is_listed_by_domain(name, problem) for problem in problems) else "Data", *labels, "Majority"],
        rows,
        notes + build_notes(problems, rows),
        terms + _list_data_terms(problems),
        divider_index=1 + len(paper_labels),
    )
