"""The papers' claims, and the verdict that a set of records gives on each."""

__lazy_modules__ = ["pandas"]

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import pandas as pd

from ..common import papers
from .cells import describe_training
from .formats import Table, format_count
from .published import get_published_mean
from .results import MethodResults, Problem, collect_task_scores, find_label, get_metric_values, merge_methods
from .statistics import Difference, compute_difference

MAX_EVIDENCE_COUNT = 3  # for one claim


class Verdict(StrEnum):
    """What the 95% intervals of a claim's differences show."""

    HELD = "Held"  # all lie above 0
    NOT_CONFIRMED = "Not confirmed"
    FAILED = "Did not hold"  # one lies below 0, or holds 0 and lies below half of the paper's difference
    NOT_RUN = "Not run"


class Claim(NamedTuple):
    """A paper's statement that `method` beats each of `baselines` on `benchmark`.

    Without baselines, the statement is that the method's shared classes beat its linked ones.
    """

    statement: str
    table: str  # the name, for `--only`, of the runs that test it
    benchmark: str | None  # None for the series of tasks on the shipped tables
    method: str
    baselines: Sequence[str]
    accepts_stand_in: bool = True


_TSDA_TABLES = {"imagenet-dt": "tsda1", "cub-dt": "tsda2", "dt14": "tsda3", "dt40": "tsda3"}
CLAIMS = (
    Claim("On PACS High, linked classes generalize worse than shared ones", "fond2", "pacs", "erm", ()),
    Claim("FOND beats ERM on the linked classes of PACS High", "fond2", "pacs", "fond", ["erm"]),
    Claim("FOND beats all seven baselines there", "fond2", "pacs", "fond", papers.FOND_BASELINES),
    Claim("FOND's fairness term helps there", "fond2", "pacs", "fond", ["fond-f"]),
    Claim("FOND's pair weights α and β help there", "fond2", "pacs", "fond-f", ["fond-fba"]),
    Claim("FOND beats all seven baselines on VLCS High", "fond2", "vlcs", "fond", papers.FOND_BASELINES, False),
    Claim("FOND beats all seven on OfficeHome High", "fond2", "officehome", "fond", papers.FOND_BASELINES, False),
    *(
        Claim(f"TSDA beats all six baselines on {papers.TITLES[name]}", table, name, "tsda", papers.TSDA_BASELINES)
        for name, table in _TSDA_TABLES.items()
    ),
    Claim("The taxonomist makes TSDA better than DANN, on real tables", "tsda-dann", None, "tsda", ["dann"]),
)


class Evidence(NamedTuple):
    """One study's test of a claim: the comparison that is least favourable to it."""

    verdict: Verdict
    data_label: str
    comparison: str  # such as "FOND − ERM"
    difference: Difference
    published: float | None  # the same difference in the paper
    setting: str  # the data, the training and what was paired
    is_stand_in: bool
    terms: Sequence[str]
    priority: tuple[float, ...]  # higher for a setting that is closer to the paper's

    def __str__(self) -> str:
        published = "" if self.published is None else f" (paper: {self.published:+.1f})"
        return f"{self.comparison}: {self.difference}{published}"


class Assessment(NamedTuple):
    """A claim with its evidence, of which the first decides."""

    claim: Claim
    evidence: Sequence[Evidence]

    @property
    def verdict(self) -> Verdict:
        """The verdict on the paper's own data."""
        return self.evidence[0].verdict if self.evidence and not self.evidence[0].is_stand_in else Verdict.NOT_RUN

    @property
    def stand_in_verdict(self) -> Verdict | None:
        """The verdict on a stand-in, if that is the only evidence and has an interval."""
        if self.evidence and self.evidence[0].is_stand_in and self.evidence[0].difference.pair_count > 1:
            return self.evidence[0].verdict
        return None

    def explain_missing_runs(self) -> str:
        """Return why the claim was not run, and the command that runs it."""
        data = papers.TITLES.get(self.claim.benchmark or "", "the shipped tables")
        return f"No runs on {data}: bash reproduce.sh standard --only {self.claim.table}"


class _Comparison(NamedTuple):
    title: str
    baseline: str  # its name for `--method`
    difference: Difference
    pair_unit: str
    published: float | None = None

    @property
    def verdict(self) -> Verdict:
        lower, upper = self.difference.interval
        if lower > 0:
            return Verdict.HELD
        # An interval over the targets of one seed omits the variation between seeds, so it can refute only the sign.
        min_gain = (self.published or 0) / 2 if self.pair_unit == "seed" else 0
        return Verdict.FAILED if upper < max(0, min_gain) else Verdict.NOT_CONFIRMED


def _select_least_favourable(comparisons: Sequence[_Comparison], claim: Claim) -> tuple[Verdict, _Comparison]:
    """Return the verdict of `comparisons` on `claim`, and the one that decides it."""
    order = [Verdict.FAILED, Verdict.NOT_CONFIRMED, Verdict.HELD]
    deciding = min(comparisons, key=lambda comparison: (order.index(comparison.verdict), comparison.difference.mean))
    if deciding.verdict is Verdict.HELD and len(comparisons) < len(claim.baselines):
        return Verdict.NOT_CONFIRMED, deciding
    return deciding.verdict, deciding


def _get_run_values(results: MethodResults, metric: str) -> pd.Series:
    """Return `metric` of each selected run, indexed by seed and target."""
    return get_metric_values(results.selected_runs.set_index(["seed", "target"]), metric)


def _pair_runs(values: pd.Series, baseline_values: pd.Series) -> tuple[Difference, str] | None:
    """Return the mean difference and what was paired: seeds, or target domains if the two share only one seed."""
    pairs = pd.DataFrame({"value": values, "baseline": baseline_values}).dropna()
    by_target = pairs.index.unique("seed").size == 1 and len(pairs) > 1
    means = pairs.groupby("target" if by_target else "seed").mean()
    difference = compute_difference(means.value, means.baseline)
    return (difference, "target domain" if by_target else "seed") if difference else None


def _generate_comparisons(claim: Claim, problem: Problem, label: str) -> Iterator[_Comparison]:
    values = _get_run_values(problem.methods[label], problem.primary_metric)
    if not claim.baselines and (paired := _pair_runs(_get_run_values(problem.methods[label], "shared"), values)):
        yield _Comparison(f"{label}, shared − linked", claim.method, *paired)
    for baseline in claim.baselines:
        baseline_label = find_label(problem.methods, baseline)
        if baseline_label is None:
            continue
        if paired := _pair_runs(values, _get_run_values(problem.methods[baseline_label], problem.primary_metric)):
            published = _get_published_difference(problem, claim.method, baseline)
            yield _Comparison(f"{label} − {baseline_label}", baseline, *paired, published)


def _get_published_difference(problem: Problem, method: str, baseline: str) -> float | None:
    mean = get_published_mean(problem.benchmark, problem.split, method)
    baseline_mean = get_published_mean(problem.benchmark, problem.split, baseline)
    return mean - baseline_mean if problem.is_paper_data and mean and baseline_mean else None


def _tests_claim(problem: Problem, claim: Claim) -> bool:
    if problem.is_regression or problem.split == "low" or (not problem.is_adaptation and not problem.split):
        return False
    if problem.is_paper_data:
        return problem.benchmark == claim.benchmark
    is_other_benchmark = problem.benchmark in papers.TITLES and problem.benchmark != claim.benchmark
    return claim.accepts_stand_in and claim.table in problem.planned_tables and not is_other_benchmark


def _build_evidence(
    claim: Claim, comparisons: Sequence[_Comparison], results: MethodResults, data_label: str, is_stand_in: bool
) -> Evidence:
    verdict, deciding = _select_least_favourable(comparisons, claim)
    pairs = format_count(deciding.difference.pair_count, deciding.pair_unit)
    setting = f"{data_label}: {describe_training(results.records)}, {pairs}"
    if len(comparisons) < len(claim.baselines):
        setting += f"; only {len(comparisons)} of the {len(claim.baselines)} baselines ran"
    priority = (
        not is_stand_in,
        deciding.difference.pair_count > 1,
        len(comparisons),
        not results.config["freeze"],
        results.config["settings"]["steps"],
        len(results.records),
    )
    return Evidence(
        verdict=verdict,
        data_label=data_label,
        comparison=deciding.title,
        difference=deciding.difference,
        published=deciding.published,
        setting=setting,
        is_stand_in=is_stand_in,
        terms=[claim.method, deciding.baseline, results.config["benchmark"] if is_stand_in else ""],
        priority=priority,
    )


def _generate_evidence(claim: Claim, problems: Sequence[Problem]) -> Iterator[Evidence]:
    for problem in problems:
        label = find_label(problem.methods, claim.method)
        if label is None or not _tests_claim(problem, claim):
            continue
        if comparisons := list(_generate_comparisons(claim, problem, label)):
            yield _build_evidence(claim, comparisons, problem.methods[label], problem.label, not problem.is_paper_data)


def _generate_task_evidence(claim: Claim, problems: Sequence[Problem]) -> Iterator[Evidence]:
    scores = collect_task_scores(problems)
    methods = {label: results for label, results in merge_methods(problems).items() if label in scores}
    label = find_label(methods, claim.method)
    if label is None:
        return
    comparisons = [
        _Comparison(f"{label} − {baseline_label}", baseline, difference, "task")
        for baseline in claim.baselines
        if (baseline_label := find_label(methods, baseline))
        and (difference := compute_difference(scores[label], scores[baseline_label]))
    ]
    if comparisons:
        yield _build_evidence(claim, comparisons, methods[label], "The shipped tables", is_stand_in=False)


def assess_claims(studies: Sequence[Sequence[Problem]]) -> list[Assessment]:
    """Return each claim with its evidence in `studies`, each of which is a list of problems."""
    assessments = []
    for claim in CLAIMS:
        generate = _generate_evidence if claim.benchmark else _generate_task_evidence
        evidence = [item for problems in studies for item in generate(claim, problems)]
        evidence.sort(key=lambda item: item.priority, reverse=True)
        assessments.append(Assessment(claim, evidence[:MAX_EVIDENCE_COUNT]))
    return assessments


def build_claim_table(assessments: Sequence[Assessment]) -> Table:
    """Return `assessments` as a plain table, with a row for each piece of evidence."""
    rows = []
    for assessment in assessments:
        lines = [
            [f"On a stand-in, {evidence}" if evidence.is_stand_in else str(evidence), evidence.setting]
            for evidence in assessment.evidence
        ]
        if assessment.verdict is Verdict.NOT_RUN:
            lines.insert(0, [assessment.explain_missing_runs(), ""])
        rows.append([assessment.claim.statement, str(assessment.verdict), *lines[0]])
        rows += [["", "", *line] for line in lines[1:]]
    terms = ["domain", "source", "linked", "shared", "split", "taxonomy", "interval", "verdict"]
    terms += ["erm", "fond", "tsda", "dann", "pacs", "vlcs", "officehome", *_TSDA_TABLES]
    if any(evidence.is_stand_in for assessment in assessments for evidence in assessment.evidence):
        terms.append("stand-in")
    terms += [term for assessment in assessments for evidence in assessment.evidence for term in evidence.terms]
    note = "Where a claim has several rows, the first, whose setting is closest to the paper's, decides."
    header = ["Claim", "Verdict", "Evidence", "Setting"]
    return Table("claims", "The evidence from every setting", header, rows, [note], terms, is_folded=True)
