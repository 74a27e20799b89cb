"""Which method to use on a user's data, and what to expect of it, from the runs that held labelled domains out.

No target label is read: the evidence is the held-out sources' scores, and the targets' distance from the sources.
"""

__lazy_modules__ = ["pandas"]

import json
import math
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from ..common.names import format_names
from ..common.progress import LINE_WIDTH
from ..common.schema import HELD_OUT, Record
from .cells import build_mean_cell, mark_best
from .formats import Cell, Table, drop_empty_columns, format_count
from .results import METRICS, POOLED_BASELINES, format_data_title, get_method_rank
from .statistics import compute_difference, compute_prediction_interval

COVERAGE = 0.9  # of the prediction interval for a new domain
MAX_SKEWED_LOSS = 1.0  # percentage points that a method may trail the baseline by, on skewed held-out domains
MIN_DISTANCE_RATIO = 1.5  # of a distant target's distance from the sources to the held-out domains' median

# Runs that agree on these fields are evidence for one recommendation.
_PROBLEM_KEYS = ("data_id", "task", "family", "taxonomy_id", "backbone_id", "freeze", "image_size", "split", "unscored")


class HeldOutScores(NamedTuple):
    """The score of each method in each held-out domain."""

    metric: str  # a key of `METRICS`
    regular: pd.DataFrame  # [domains, method labels]
    skewed: pd.DataFrame  # the same with skewed class proportions; it has no column if those runs do not apply
    records: Mapping[str, Sequence[Record]]  # the regular runs of each method label

    @property
    def utility(self) -> pd.DataFrame:
        """`regular`, negated if lower is better."""
        return self.regular if METRICS[self.metric].is_higher_better else -self.regular

    def get_config(self, label: str) -> dict[str, Any]:
        """Return the description of one of the runs of the method `label`."""
        return self.records[label][0]["config"]


class Recommendation(NamedTuple):
    """The advice for one data set. Only `data_title` and `reason` are set if there is too little evidence."""

    data_title: str
    reason: str
    label: str | None = None  # of the method, in `scores`
    scores: HeldOutScores | None = None
    expectation: str = ""
    interval: tuple[float, float] | None = None  # None if the targets are too distant to estimate it
    command: str = ""

    @property
    def headline(self) -> str:
        """The first sentence."""
        if self.scores is None or self.label is None:
            return "There is no recommendation."
        return f"Recommended: {self.scores.get_config(self.label)['method']}."

    def __str__(self) -> str:
        return "\n".join(filter(None, [f"{self.headline} {self.reason}", self.expectation, self.command]))


def generate_recommendations(records: Sequence[Record]) -> Iterator[Recommendation]:
    """Yield a recommendation for each data set, taxonomy, backbone and choice of targets in `records`."""
    groups = defaultdict(list)
    for record in records:
        if HELD_OUT in record["config"]["tables"]:
            groups[json.dumps([record["config"][key] for key in _PROBLEM_KEYS])].append(record)
    yield from map(_recommend_method, groups.values())


def _group_complete_candidates(records: Sequence[Record], folds: set[str]) -> dict[str, list[Record]]:
    """Return the finished runs of each method and settings that has one for every fold, by label."""
    candidates = defaultdict(list)
    for record in sorted(records, key=lambda record: get_method_rank(record["config"]["method"])):
        config = record["config"]
        if "metrics" in record:
            settings = " ".join(f"{name}={value}" for name, value in config["asked"].items())
            candidates[f"{config['title']} ({settings})" if settings else config["title"]].append(record)
    return {label: runs for label, runs in candidates.items() if _list_folds(runs) == folds}


def _list_folds(records: Sequence[Record]) -> set[str]:
    return {json.dumps(record["config"]["targets"]) for record in records}


def _average_by_domain(candidates: Mapping[str, Sequence[Record]], key: str) -> pd.DataFrame:
    means = {
        label: pd.DataFrame([record["metrics"][key] for record in records], dtype=float).mean()
        for label, records in candidates.items()
    }
    return pd.DataFrame(means).dropna()


def _collect_scores(records: Sequence[Record]) -> HeldOutScores:
    config = records[0]["config"]
    folds = _list_folds(records)
    regular = _group_complete_candidates([run for run in records if not run["config"]["target_skew"]], folds)
    skewed = _group_complete_candidates([run for run in records if run["config"]["target_skew"]], folds)
    if config["task"] == "regression":
        return HeldOutScores("rmse", _average_by_domain(regular, "per_domain_rmse"), pd.DataFrame(), regular)
    metric = "target" if config["family"] == "adaptation" else "class_mean"
    return HeldOutScores(
        metric, _average_by_domain(regular, "per_domain"), _average_by_domain(skewed, "per_domain"), regular
    )


def _estimate_sampling_error(records: Sequence[Record]) -> float:
    """Return the sampling error of the mean score over all folds of `records`, or 0 if they have none."""
    errors = pd.Series([record["metrics"].get("sampling_error") for record in records], dtype=float)
    return errors.fillna(0).mean() / math.sqrt(len(_list_folds(records)))


def _select_method(scores: HeldOutScores) -> tuple[str, str]:
    """Return the label of the method to use, and the reason."""
    utility = scores.utility
    ranking = utility.mean().sort_values(ascending=False, kind="stable").index
    baselines = [label for label in ranking if scores.get_config(label)["method"] in POOLED_BASELINES]
    if not baselines:
        means = pd.concat([utility.mean(), scores.skewed.mean()], axis=1).mean(axis=1)
        return means[
            ranking
        ].idxmax(), f"It has the best held-out score, but none of {format_names(POOLED_BASELINES)} ran."

    baseline = baselines[0]
    baseline_name = scores.get_config(baseline)["method"]
    sampling_error = _estimate_sampling_error(scores.records[baseline])
    rejections = []
    for label in ranking[: ranking.get_loc(baseline)]:
        lead = compute_difference(utility[label], utility[baseline])
        if not (lead and lead.mean > lead.standard_error and lead.mean > sampling_error):
            continue
        amount = f"{lead.mean:.3g} in RMSE" if scores.metric == "rmse" else f"{lead} points (95% interval)"
        reason = f"It leads {baseline_name}, the best method that ignores the domains, by {amount}."
        if scores.metric != "target":  # no other score depends on the class proportions of a target
            return label, reason
        name = scores.get_config(label)["method"]
        if label not in scores.skewed or baseline not in scores.skewed:
            rejections.append(f"{name} leads it, but has not been tested on skewed domains: run the sweep again.")
            continue
        skewed_lead = (scores.skewed[label] - scores.skewed[baseline]).mean()
        if skewed_lead >= -MAX_SKEWED_LOSS:
            return label, f"{reason} With skewed class proportions the difference is {skewed_lead:+.1f}."
        rejections.append(
            f"{name} leads it by {lead.mean:.1f} points on the held-out domains, but trails it by {-skewed_lead:.1f} "
            "when their class proportions are skewed."
        )
    return baseline, rejections[0] if rejections else "Nothing beats it by more than chance would explain."


def _find_distant_targets(records: Sequence[Record], held_out: Sequence[str]) -> tuple[list[str], int]:
    """Return the targets that lie far from the sources compared with the `held_out` domains, and the target count."""
    distances = pd.DataFrame([record.get("source_distance", {}) for record in records], dtype=float)
    is_target = distances.notna().all() & ~distances.columns.isin(held_out)  # a target is one in every fold
    reference = distances.mean().reindex(held_out)
    threshold = max(reference.max(), MIN_DISTANCE_RATIO * reference.median())
    target_distances = distances.mean()[is_target]
    return list(target_distances.index[target_distances > threshold]), len(target_distances)


def _estimate_performance(scores: HeldOutScores, label: str) -> tuple[str, tuple[float, float] | None]:
    """Return what to expect of the method `label` on a new domain, as text and as a prediction interval."""
    values = scores.regular[label]
    records = scores.records[label]
    metric = METRICS[scores.metric]
    unit = " RMSE" if scores.metric == "rmse" else f"% {metric.title.lower()}"
    mean = f"{values.mean():{metric.format_spec}}{unit}"
    distant, target_count = _find_distant_targets(records, list(values.index))
    if distant and 2 * len(distant) >= target_count:
        return (
            f"The score on the targets cannot be estimated: {len(distant)} of {target_count} lie much farther from "
            f"the sources than any held-out domain did. The held-out domains averaged {mean}, which does not carry "
            "over. Label some target rows to measure it."
        ), None

    domain_sampling_error = _estimate_sampling_error(records) * math.sqrt(len(values))
    lower, upper = compute_prediction_interval(values, COVERAGE, domain_sampling_error)
    lower = max(lower, 0)
    upper = upper if scores.metric == "rmse" else min(upper, 100)
    text = (
        f"On a new domain expect about {mean}, and {lower:{metric.format_spec}} to {upper:{metric.format_spec}} "
        f"({COVERAGE:.0%} prediction interval), from {format_count(len(values), 'held-out domain')}."
    )
    if distant:
        text += f" This does not cover the targets that lie far from every source: {format_names(distant, 8)}."
    return text, (lower, upper)


def _recommend_method(records: Sequence[Record]) -> Recommendation:
    data_title = format_data_title(records[0]["config"])
    pending_count = sum("metrics" not in record and "reason" not in record for record in records)
    reminder = f" Planned runs are not done ({pending_count}): run the sweep again." if pending_count else ""
    scores = _collect_scores(records)
    if len(scores.regular) < 2:
        return Recommendation(data_title, f"No method has a score for every held-out domain.{reminder}")
    label, reason = _select_method(scores)
    expectation, interval = _estimate_performance(scores, label)
    command = _format_train_command(scores.get_config(label))
    return Recommendation(data_title, reason + reminder, label, scores, expectation, interval, command)


def build_held_out_table(name: str, scores: HeldOutScores) -> Table:
    """Return each method's mean, worst and skewed score over the held-out domains, best first."""
    metric = scores.metric
    ranking = scores.utility.mean().sort_values(ascending=False, kind="stable").index
    worst = scores.regular.min() if METRICS[metric].is_higher_better else scores.regular.max()
    columns = {METRICS[metric].title: scores.regular.mean(), "Worst domain": worst, "Skewed": scores.skewed.mean()}
    cells = [
        mark_best([build_mean_cell(means[label], metric) if label in means else Cell("") for label in ranking], metric)
        for means in columns.values()
    ]
    rows = list(zip(ranking, *cells, strict=True))
    terms = ["domain", "source", "held-out", "prediction-interval", "interval", metric]
    if len(scores.skewed.columns):
        terms.append("skewed")
    terms += [scores.get_config(label)["method"] for label in ranking]
    title = f"Mean score on {format_count(len(scores.regular), 'held-out domain')}"
    return drop_empty_columns(Table(name, title, ["Method", *columns], rows, [], terms))


def _format_train_command(config: Mapping[str, Any]) -> str:
    """Return the shell command that trains the run `config` on all the sources."""
    options: dict[str, Any] = {
        "method": config["method"],
        "data": config["data"],
        "target": config["unscored"],
        "task": None if config["task"] == "classification" else config["task"],
        "label-column": None if config["label_column"] == "label" else config["label_column"],
        "domain-columns": None if config["domain_columns"] == ["domain"] else config["domain_columns"],
        "set": [f"{name}={value}" for name, value in config["asked"].items()],
    }
    for key in ("ignore_columns", "keep_labels", "taxonomy", "backbone", "encoder", "image_size"):
        options[key.replace("_", "-")] = config[key]
    arguments = []
    for option, value in options.items():
        if value:
            arguments += [f"--{option}", *(value if isinstance(value, list) else [str(value)])]
    arguments += [f"--{key.replace('_', '-')}" for key in ("freeze", "skip_unreadable") if config[key]]

    lines = ["  python -m refimpl train"]
    for argument in map(shlex.quote, [*arguments, "--out", "model"]):
        if len(lines[-1] + argument) >= LINE_WIDTH - 3:
            lines[-1] += " \\"
            lines.append("   ")
        lines[-1] += f" {argument}"
    return "\n".join(lines)
