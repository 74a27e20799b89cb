"""Hand-built records for the tests of the report, so that those tests train nothing."""

import csv

from refimpl.common import migrations, records
from refimpl.report import write_report

PACS_TARGETS = ("art_painting", "cartoon", "photo", "sketch")

_FORMAT_2_CONFIG = {
    "data": "rows.csv",
    "targets": ["west"],
    "seed": 0,
    "settings": {"steps": 10, "width": 8},
    "asked": {},
    "family": "adaptation",
    "data_id": "data",
    "label_column": "label",
    "domain_columns": ["domain"],
    **dict.fromkeys(["split", "taxonomy", "taxonomy_id", "backbone", "backbone_id", "image_size", "benchmark"]),
    **dict.fromkeys(["freeze", "skip_unreadable", "shuffle", "draw"], 0),
    **dict.fromkeys(["study", "variant", "budget"], ""),
    **{key: [] for key in ["tables", "unscored", "ignore_columns", "keep_labels"]},
}


def write_record(root, method, metrics, entries=(), **config):
    """Write a finished run's record. `entries` are more top-level keys, and `config` overrides its description."""
    record = {
        "format": 2,
        "config": _FORMAT_2_CONFIG | {"method": method, "title": method.upper()},
        "versions": {"refimpl": "0.4.0"},
        "device": "CPU",
        "selected": {"validation": 0},
        "history": [[10, 0]],
        "metrics": metrics,
    }
    record = migrations.migrate_record(record) | dict(entries)
    record["config"] |= config
    records.write_record(records.get_run_directory(root, record["config"]), record)
    return record


def write_pacs_trial(root, method, linked, validation=0, targets=PACS_TARGETS, entries=(), **config):
    """Write a run on PACS High for each of `targets`."""
    defaults = {"data": "pacs", "benchmark": "pacs", "split": "high", "family": "generalization"}
    defaults |= {"study": "paper", "budget": "paper", "tables": ["fond2"]}
    entries = {"selected": {"validation": validation}, **dict(entries)}
    for target in targets:
        write_record(root, method, {"linked": linked, "shared": 70}, entries, **defaults | config, targets=[target])


def write_held_out_runs(root, method, scores, distances=None, metric="per_domain", **config):
    """Write a held-out run for each source s0, s1, ..., with its entry of `scores`. The real target is "new"."""
    for index, score in enumerate(scores):
        source = f"s{index}"
        entries = {"source_distance": {source: 1.0} | distances} if distances else {}
        targets = [*(distances or ["new"]), source]
        metrics = {metric: dict.fromkeys(targets) | {source: score}}
        write_record(root, method, metrics, entries, targets=targets, study="comparison", tables=["held-out"], **config)


def read_table(root, name):
    """Write the report of `root`, and return the rows of its table `name`."""
    write_report(root)
    return list(csv.DictReader((root / "report" / f"{name}.csv").read_text("utf-8").splitlines()))
