"""The tables for a user's own data: recall by class, each method's best run, and what each method chose."""

__lazy_modules__ = ["pandas"]

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pandas as pd

from ..common.schema import Record
from .cells import MAX_ROW_COUNT
from .formats import Cell, Row, Table
from .results import Problem


def summarize_confusions(records: Iterable[Record]) -> pd.DataFrame:
    """Return each class's row count, recall and commonest wrong prediction, over the confusions of `records`."""
    entries = [
        (label, prediction, count)
        for record in records
        for label, predictions in record["confusion"]["counts"].items()
        for prediction, count in predictions.items()
    ]
    counts = pd.DataFrame(entries, columns=["Class", "prediction", "count"])
    counts = counts.groupby(["Class", "prediction"], as_index=False).sum()
    row_counts = counts.groupby("Class")["count"].sum()
    is_correct = counts.Class == counts.prediction
    recall = 100 * counts[is_correct].set_index("Class")["count"].reindex(row_counts.index, fill_value=0) / row_counts
    mistakes = counts[~is_correct].sort_values("count").drop_duplicates("Class", keep="last")
    confused_with = {
        label: f"{prediction} ({100 * count / row_counts[label]:.0f}%)"
        for label, prediction, count in mistakes.itertuples(index=False)
    }
    summary = pd.DataFrame({"Rows": row_counts, "Recall": recall.round(1)})
    return summary.assign(**{"Most often confused with": [confused_with.get(label, "") for label in summary.index]})


def generate_class_tables(problems: Sequence[Problem]) -> Iterator[Table]:
    """Yield the recall of each method on each class, if the records of `problems` have confusions."""
    rows: list[Row] = []
    for problem in problems:
        for label, results in problem.methods.items():
            records = [record for record in results.selected_runs.record if record.get("confusion")]
            if not records:
                continue
            scored_on = records[0]["confusion"]["rows"]
            for name, _, recall, confused_with in summarize_confusions(records).head(MAX_ROW_COUNT).itertuples():
                rows.append([problem.label, label, scored_on, name, Cell(str(recall)), confused_with])
    if rows:
        header = ["Data", "Method", "Scored on", "Class", "Recall", "Most often confused with"]
        notes = ["In percent, over all seeds together."]
        yield Table("classes", "Recall by class", header, rows, notes, ["recall"], 4, is_folded=True)


def build_best_run_table(problems: Sequence[Problem], root: Path) -> Table:
    """Return the directory, below `root`, and the settings of each method's best run on each of `problems`."""
    rows: list[Row] = []
    for problem in problems:
        for label, results in problem.methods.items():
            ranked = results.runs.sort_values(["validation", "draw", "seed"], ascending=[True, True, False])
            for run in ranked.drop_duplicates("target", keep="last").sort_values("target").itertuples():
                config = run.record["config"]
                data = f"{problem.label} to {run.target}" if len(config["targets"]) == 1 else problem.label
                directory = str(root / run.record["directory"]) if "directory" in run.record else ""
                settings = " ".join(f"{key}={value}" for key, value in config["settings"].items())
                rows.append([data, label, Cell(f"{run.validation:.3f}"), directory, settings])
    header = ["Data", "Method", "Validation", "Directory", "Settings"]
    note = "Validation ranks the runs of one method. To use a run: python -m refimpl predict DIRECTORY INPUT"
    return Table("winners", "Each method's best run", header, rows, [note], label_column_count=2, is_folded=True)


def format_choices(records: Sequence[Record]) -> str:
    """Return what a method chose in `records`: its mean ensemble weights, and the rest of the first `chosen`."""
    choices = [record["chosen"] for record in records if record.get("chosen")]
    if not choices:
        return ""
    weights = pd.json_normalize([choice.get("weights", choice) for choice in choices if isinstance(choice, dict)])
    means = weights.select_dtypes("number").fillna(0).mean()
    if means.empty:
        return json.dumps(choices[0], ensure_ascii=False)
    text = ", ".join(f"{name} {weight:.2f}" for name, weight in means.items() if weight)
    reason = choices[0].get("reason")
    return f"{text}. {reason}" if reason else text


def generate_choice_tables(problems: Sequence[Problem]) -> Iterator[Table]:
    """Yield what each method chose on each of `problems`, if any records a choice."""
    rows = [
        [problem.label, label, text]
        for problem in problems
        for label, results in problem.methods.items()
        if (text := format_choices(list(results.selected_runs.record)))
    ]
    if rows:
        note = "An ensemble's weights are fitted without target labels. These are means over the runs."
        yield Table("choices", "What each method chose", ["Data", "Method", "Weights"], rows, [note], (), 2, True)
