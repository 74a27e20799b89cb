"""The stored formats: the keys of records and models, the fields of a run's id, and the code versions.

Files hold these keys whatever the Python names are. A change to a key needs a new `FORMAT` and a step in `migrations`.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from .files import compute_digest

FORMAT = 3

# A finished run is reused only while these versions, and its method's `version`, are those in its record.
PIPELINE_VERSION = 1  # splits, sampling, augmentation, the trainer and the scores
TABLE_PREPROCESSING_VERSION = 2  # from the cells of a table or an array to features
IMAGE_PREPROCESSING_VERSION = 1  # from image files to pixels
PARTIAL_LABELS_VERSION = 1  # adaptation to a source's unlabelled rows

Record = dict[str, Any]  # `RECORD_KEYS`, stored as JSON
SavedModel = dict[str, Any]  # `MODEL_KEYS`, stored as tensors and plain values

RECORD_KEYS = (
    "format",
    "config",  # `CONFIG_KEYS`. A planned run's record has nothing else
    "reason",  # why the run failed. A failed run's record has nothing else
    "code",  # see `format_code_version`
    "versions",  # of refimpl, torch and Python
    "device",
    "backend",  # of the method's pairwise loss
    "chosen",  # `Method.chosen`
    "selected",  # the step whose weights were kept, and its validation score
    "history",  # [step, validation score] pairs
    "seconds",
    "newick",
    "metrics",
    "confusion",
    "linked_classes",
    "encodings",
    "source_distance",  # of each target from the sources
)

# The fields of `config` that determine a run's result. Files count by their contents, through the `*_id` fields.
RUN_ID_KEYS = (
    "method",
    "settings",
    "seed",
    "benchmark",
    "data_id",
    "skip_unreadable",
    "task",
    "targets",
    "unscored",
    "split",
    "shuffle",
    "target_skew",
    "taxonomy_id",
    "backbone_id",
    "encoder_id",
    "freeze",
    "image_size",
)
# A report lists a run once for each combination of these that was planned.
REPORT_ROLE_KEYS = ("study", "variant", "draw")
CONFIG_KEYS = (
    *RUN_ID_KEYS,
    *REPORT_ROLE_KEYS,
    # What the user typed:
    "data",
    "taxonomy",
    "backbone",
    "encoder",
    "label_column",
    "domain_columns",
    "ignore_columns",
    "keep_labels",
    "asked",
    # Tags for reports:
    "title",
    "family",
    "variant_kind",
    "budget",
    "tables",
)

# How a run with a `variant` caption differs from its method: by a setting, or by a control for the taxonomy.
VariantKind = Literal["", "ablation", "flat-taxonomy", "shuffled-taxonomy"]
# The entries of `tables` for the runs on a user's own data.
COMPARISON = "comparison"
HELD_OUT = "held-out"

MODEL_KEYS = (
    "format",
    "run",  # the id of the run that trained it; None after a migration
    "method",
    "version",  # of the method
    "settings",
    "spec",  # `SPEC_KEYS`, and the fields that a method's own `spec_type` adds
    "newick",
    "leaves",  # each domain's leaf of the taxonomy
    "inputs",  # `INPUTS_KEYS`
    "preparation",  # the preprocessor's `to_dict`
    "classes",
    "domains",
    "weights",
    "frozen_weights",  # a frozen encoder's weights, or the name of the file that holds a frozen backbone
    "partial_weights",  # only after a migration from format 1, whose weights that only training uses do not load
)

SPEC_KEYS = ("class_counts", "distances", "target")
INPUTS_KEYS = ("kind", "adapts", "features", "backbone", "image_size", "side", "encoder", "row_shape", "row_dtype")


class UnsupportedFormatError(ValueError):
    """The file was written by a later version of refimpl."""


def check_format(format_version: object, path: Path) -> None:
    """Raise `UnsupportedFormatError` unless this version reads `format_version`, the format of the file `path`."""
    if format_version not in range(1, FORMAT + 1):
        raise UnsupportedFormatError(
            f"{path} has format {format_version}, and this refimpl reads formats up to {FORMAT}: upgrade refimpl"
        )


def compute_run_id(config: Mapping[str, Any]) -> str:
    """Return a hash of the fields of `config`, a record's description of its run, that determine the result."""
    return compute_digest(json.dumps({key: config.get(key) for key in RUN_ID_KEYS}, sort_keys=True))


def format_code_version(versions: Mapping[str, object]) -> str:
    """Return a record's `code`, such as "method 2, pipeline 1, tables 1", from the version of each component."""
    return ", ".join(f"{component} {version}" for component, version in versions.items())


def get_method_version(record: Record) -> int:
    """Return the `Method.version` of the code that made the finished run's `record`."""
    versions = dict(component.split(" ") for component in record["code"].split(", "))
    return int(versions["method"])
