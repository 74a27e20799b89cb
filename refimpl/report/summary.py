"""The few lines that end a command: a run's classes, and a study's ranking."""

__lazy_modules__ = ["pandas"]

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from ..common.schema import Record
from .cells import build_cell
from .details import format_choices, summarize_confusions
from .results import METRICS, MethodResults, Problem, collect_task_scores, find_label, merge_methods

MAX_CLASS_COUNT = 12
MAX_RANK = 3


def summarize_run(record: Record) -> str:
    """Return what the finished run `record` chose, and its R² or the recall of its worst classes."""
    lines = []
    if choices := format_choices([record]):
        lines.append(f"it chose: {choices}")
    if record["config"]["task"] == "regression":
        lines.append(_format_regression_score(record))
    if record.get("confusion"):
        table = summarize_confusions([record]).sort_values("Recall")
        subject = (
            f"the {MAX_CLASS_COUNT} worst of {len(table)} classes" if len(table) > MAX_CLASS_COUNT else "each class"
        )
        lines.append(f"recall in percent of {subject}, on {record['confusion']['rows']}:")
        lines.append(table.head(MAX_CLASS_COUNT).reset_index().to_string(index=False, max_colwidth=40))
    return "\n".join(lines)


def _format_regression_score(record: Record) -> str:
    metrics = record["metrics"]
    if metrics["r2"] is not None:
        return f"R² {metrics['r2']:.3f} and RMSE {metrics['rmse']:.4g}, on the targets"
    if record["selected"]["validation"] is None:
        return "R² is undefined: the scored labels are missing or constant"
    rows = "training" if record["config"]["family"] == "adaptation" else "validation"
    return f"R² {record['selected']['validation']:.3f}, on the sources' {rows} rows"


def _format_ranking(
    title: str, means: pd.Series, texts: Mapping[str, str], methods: Mapping[str, MethodResults]
) -> str:
    ranking = means.dropna().sort_values(ascending=False, kind="stable").index
    reference = find_label(methods, "linear")
    labels = [label for rank, label in enumerate(ranking) if rank < MAX_RANK or label == reference]
    return f"  {title}: " + (", ".join(f"{label} {texts[label]}" for label in labels) or "no score")


def generate_rankings(problems: Sequence[Problem]) -> Iterator[str]:
    """Yield a line for each of `problems`, with its best methods and the linear baseline."""
    if len(task_scores := collect_task_scores(problems)):
        means = task_scores.mean(skipna=False)
        texts = {label: f"{mean:.1f}" for label, mean in means.items()}
        yield _format_ranking(f"{len(task_scores)} tasks (accuracy)", means, texts, merge_methods(problems))
        return
    for problem in problems:
        metric = problem.primary_metric
        scores = {
            label: score for label, results in problem.methods.items() if (score := results.compute_score(metric))
        }
        incomplete = {label: results for label, results in problem.methods.items() if not results.trial_count}
        if scores or len(incomplete) == len(problem.methods):
            means = pd.Series({label: score.mean for label, score in scores.items()}, dtype=float)
            texts = {label: str(build_cell(score, metric)) for label, score in scores.items()}
            yield _format_ranking(f"{problem.label} ({METRICS[metric].title})", means, texts, problem.methods)
        for label, results in incomplete.items():
            yield f"    {label} is {results.format_trial_count()}"
