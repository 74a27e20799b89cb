"""From the records of one study to the results of each method on each problem: grouping and model selection."""

__lazy_modules__ = ["pandas"]

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ..common import papers
from ..common.files import compute_digest
from ..common.schema import HELD_OUT, Record
from .statistics import Score, compute_score

# Methods that ignore the domains, and so show what a user would get without this package.
POOLED_BASELINES = ("linear", "boosting", "extra-trees")
# The last is not in the catalog: the benchmark of grouped tables ran it through scikit-learn.
SIMPLE_BASELINES = ("linear", "linear-by-domain", "boosting", "extra-trees", "extra-trees-both")
_METHOD_ORDER = (*SIMPLE_BASELINES, *papers.FOND_METHODS, "fond+", *papers.TSDA_METHODS, "tsda-released", "tsda+")

_PAPER_DATA_NAMES = {name for names in papers.TABLE_SETS.values() for name in names}
# Data that has a benchmark's domains but not its rows, by the name that `--data` takes.
_STAND_IN_SUFFIXES = {
    "shapes": "generated",
    "dt14": "generated",
    "dt40": "generated",
    "cub-dt-images": "rebuilt from images",
}


class Metric(NamedTuple):
    """How a report shows a key of a record's `metrics`."""

    title: str
    is_higher_better: bool = True
    format_spec: str = ".1f"


METRICS = {
    "target": Metric("Accuracy"),
    "linked": Metric("Linked"),
    "shared": Metric("Shared"),
    "overall": Metric("Accuracy"),
    "class_mean": Metric("Balanced accuracy"),
    "balanced_accuracy": Metric("Balanced accuracy"),
    "brier": Metric("Brier score", is_higher_better=False),
    "r2": Metric("R²", format_spec=".3f"),
    "rmse": Metric("RMSE", is_higher_better=False, format_spec=".4g"),
    "mae": Metric("MAE", is_higher_better=False, format_spec=".4g"),
}


def get_metric_values(runs: pd.DataFrame, metric: str) -> pd.Series:
    """Return the value of `metric` in each row of `runs`, NaN where a record lacks it."""
    return pd.Series([record["metrics"].get(metric) for record in runs.record], runs.index, float)


class MethodResults:
    """The runs of one method on one problem. A trial is one seed, with a run for every planned target.

    `runs` has a row for each planned run, from `_describe_run`, and `target_count` is the number of runs in a trial.
    """

    def __init__(self, runs: pd.DataFrame, target_count: int) -> None:
        self.runs = runs[runs.is_finished]
        self.target_count = target_count
        self.records: list[Record] = list(self.runs.record)
        self.config: dict[str, Any] = self.records[0]["config"]
        self.name: str = self.config["method"]
        self._target_counts = self.runs.groupby("seed").target.nunique()
        self._complete_runs = self.runs[self.runs.seed.map(self._target_counts) >= target_count]
        # Selection is by validation, which reads no target label. Ties go to the last configuration.
        ranked = self._complete_runs.sort_values(["validation", "draw"])
        self.selected_runs = ranked.drop_duplicates(["seed", "target"], keep="last").sort_values(["seed", "target"])
        self.trial_count: int = self.selected_runs.seed.nunique()

    @property
    def is_searched(self) -> bool:
        """Whether several configurations were tried."""
        return bool(self.runs.draw.any())

    def get_trial_values(self, metric: str) -> pd.Series:
        """Return the mean of `metric` over each trial's targets, indexed by seed."""
        return get_metric_values(self.selected_runs, metric).groupby(self.selected_runs.seed).mean()

    def compute_score(self, metric: str) -> Score | None:
        """Return the mean of `metric` over the trials, or None if no complete trial has it."""
        return compute_score(self.get_trial_values(metric))

    def get_breakdown(self, metric: str) -> pd.DataFrame:
        """Return [trials, names] values of `metric`, which has a value for each class or domain."""
        values = pd.DataFrame([record["metrics"].get(metric, {}) for record in self.selected_runs.record], dtype=float)
        return values.groupby(self.selected_runs.seed.to_numpy()).mean()

    def compute_oracle_score(self, metric: str) -> Score | None:
        """Return the score if each trial's configuration were selected, for all its targets, by `metric` itself."""
        runs = self._complete_runs
        by_draw = get_metric_values(runs, metric).groupby([runs.seed, runs.draw]).agg(["mean", "size"])
        return compute_score(by_draw[by_draw["size"] >= self.target_count]["mean"].groupby("seed").max())

    def compute_sampling_error(self) -> float:
        """Return the sampling error of a trial's mean over its targets, NaN if the records have none."""
        return get_metric_values(self.selected_runs, "sampling_error").mean() / math.sqrt(self.target_count)

    def format_trial_count(self) -> str:
        """Return the number of complete trials, or how far the most advanced one has come."""
        if self.trial_count:
            return str(self.trial_count)
        return f"incomplete: {self._target_counts.max()} of {self.target_count} targets"


class Problem:
    """A data set with one split and one choice of targets, and the results of each method on it.

    `title` names the data, and `methods` maps each method's printed label to its results.
    """

    def __init__(self, title: str, methods: dict[str, MethodResults]) -> None:
        self.title = title
        self.methods = methods
        self.records = [record for results in methods.values() for record in results.records]
        self.config: dict[str, Any] = self.records[0]["config"]
        self.benchmark: str | None = self.config["benchmark"]
        self.split: str | None = self.config["split"]
        self.label = f"{title} {self.split.title()}" if self.split else title
        self.is_adaptation: bool = self.config["family"] == "adaptation"
        self.is_regression: bool = self.config["task"] == "regression"
        self.planned_tables = collect_planned_tables(self.records)

    @property
    def is_paper_data(self) -> bool:
        """Whether the rows and the class split are a paper's own, so that its figures can be compared."""
        if self.benchmark in papers.TREES:
            return self.config["data"] in _PAPER_DATA_NAMES
        return self.benchmark in papers.TITLES and not self.config["shuffle"]

    @property
    def primary_metric(self) -> str:
        """The metric that ranks the methods. Higher is better."""
        if self.is_regression:
            return "r2"
        if self.is_adaptation:
            return "target"
        return "linked" if self.split else "class_mean"

    @property
    def has_target_labels(self) -> bool:
        """Whether any run could be scored."""
        return any(isinstance(value, int | float) for record in self.records for value in record["metrics"].values())

    @property
    def is_searched(self) -> bool:
        """Whether any method tried several configurations."""
        return any(results.is_searched for results in self.methods.values())


def find_label(methods: Mapping[str, MethodResults], name: str, variant_kind: str = "") -> str | None:
    """Return the key in `methods` of the method `name` with `variant_kind`, or None if it has no results."""
    for label, results in methods.items():
        if results.name == name and results.config["variant_kind"] == variant_kind:
            return label
    return None


def merge_methods(problems: Iterable[Problem]) -> dict[str, MethodResults]:
    """Return one of the results of each method of `problems`, by label, in the order of the papers' tables."""
    methods = {label: results for problem in problems for label, results in problem.methods.items()}
    return dict(sorted(methods.items(), key=lambda item: (get_method_rank(item[1].name), item[0])))


def get_method_rank(name: str) -> int:
    """Return the sort key of the method `name` in a table. A user's own methods come last."""
    return _METHOD_ORDER.index(name) if name in _METHOD_ORDER else len(_METHOD_ORDER)


def collect_planned_tables(records: Iterable[Record]) -> set[str]:
    """Return the names of the tables for which any of `records` was planned."""
    return {table for record in records for table in record["config"]["tables"]}


def match_series(config: Mapping[str, Any]) -> re.Match[str] | None:
    """Match a data name such as dt14:7 or activity:clade:2, whose rows or sources differ from seed to seed.

    Group 1 is the kind of task, if the name has one.
    """
    if not config["benchmark"]:
        return None
    return re.fullmatch(rf"{re.escape(config['benchmark'])}(?::(\w+))?:\d+", config["data"])


def format_data_title(config: Mapping[str, Any]) -> str:
    """Return the name that a report prints for the data of the run `config`."""
    suffix = _STAND_IN_SUFFIXES.get(config["data"].partition(":")[0])
    title = papers.TITLES.get(config["benchmark"], config["benchmark"])
    if suffix:
        return f"{title} ({suffix})"
    is_other_file = config["benchmark"] in papers.TREES and config["data"] not in _PAPER_DATA_NAMES
    return title if title and not is_other_file else Path(config["data"]).name


def _describe_run(record: Record) -> dict[str, object]:
    config = record["config"]
    series = match_series(config)
    file_ids = None if series else (config["data_id"], config["taxonomy_id"])
    validation = record.get("selected", {}).get("validation")
    return {
        "data": format_data_title(config),
        "inputs_id": compute_digest(
            (file_ids, config["task"], config["backbone_id"], config["freeze"], config["image_size"])
        ),
        "split": config["split"] or "",
        "target": (series[1] or "") if series else ", ".join(config["targets"]),
        "is_series": bool(series),
        "rotates_targets": config["family"] == "generalization" or HELD_OUT in config["tables"],
        "label": f"{config['title']} {config['variant']}".strip(),
        "rank": get_method_rank(config["method"]),
        "settings_id": compute_digest(config["settings"], config["encoder_id"]) if config["draw"] == 0 else None,
        "seed": config["seed"],
        "draw": config["draw"],
        "is_finished": "metrics" in record,
        "validation": -math.inf if validation is None else validation,
        "record": record,
    }


def _group_by_title(runs: pd.DataFrame, title_column: str, id_column: str) -> dict[str, pd.DataFrame]:
    """Group by title. A title with several ids is split, and suffixed with each. A missing id belongs to all."""
    groups = {}
    for title, members in runs.groupby(title_column, sort=False):
        ids = members[id_column].dropna().unique()
        if len(ids) < 2:
            groups[title] = members
            continue
        for member_id in ids:
            groups[f"{title} #{member_id[:4]}"] = members[members[id_column].fillna(member_id) == member_id]
    return groups


def _group_by_problem(runs: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    for title, data_runs in sorted(_group_by_title(runs, "data", "inputs_id").items()):
        for _, split_runs in reversed(list(data_runs.groupby("split"))):  # Low before High
            if split_runs.target.nunique() == 1 or (split_runs.rotates_targets | split_runs.is_series).all():
                yield title, split_runs
                continue
            for targets, target_runs in split_runs.groupby("target", sort=False):
                yield f"{title} to {targets}", target_runs


def group_records(records: list[Record]) -> list[Problem]:
    """Return the problems of one study's `records`, those of generalization first.

    Runs on other files, or with other settings, are never averaged. A method with no finished run is left out.
    """
    problems = []
    for family in ("generalization", "adaptation"):
        rows = [_describe_run(record) for record in records if record["config"]["family"] == family]
        if not rows:
            continue
        for title, runs in _group_by_problem(pd.DataFrame(rows).sort_values(["rank", "label"], kind="stable")):
            methods = {
                label: MethodResults(method_runs, runs.target.nunique())
                for label, method_runs in _group_by_title(runs, "label", "settings_id").items()
                if method_runs.is_finished.any()
            }
            if methods:
                problems.append(Problem(title, methods))
    return problems


def collect_task_scores(problems: Iterable[Problem]) -> pd.DataFrame:
    """Return [tasks, method labels] target accuracies on the series among `problems`.

    The index is (data, target, seed), where the target is the kind of task. Without a series the frame is empty.
    """
    frames = [
        runs.assign(data=problem.title, label=label, accuracy=get_metric_values(runs, "target"))
        for problem in problems
        for label, results in problem.methods.items()
        if (runs := results.selected_runs).is_series.any() and results.target_count > 1
    ]
    if not frames:
        return pd.DataFrame()
    return pd.concat(frames).pivot_table("accuracy", ["data", "target", "seed"], "label", sort=False)
