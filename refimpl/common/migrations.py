"""Records and models of earlier formats, upgraded in memory. Files are never rewritten."""

__lazy_modules__ = ["torch"]

from collections.abc import Iterator

import torch

from . import papers, schema
from .schema import Record, SavedModel

# Format 1 stored a run's tables and budget only in its study's caption.
_FORMAT_1_BUDGETS = ("quick", "standard", "paper")
_FORMAT_1_TABLES_BY_CAPTION = {
    "frozen DINOv2": "frozen",
    "FOND+ ablation": "fond-ablation",
    "FOND+ at 224 px": "fond-224",
    "TSDA+ ablation": "tsda-ablation",
}
_FORMAT_1_TABLES_BY_DATA = {
    "imagenet-dt": ["tsda1"],
    "cub-dt": ["tsda2"],
    "dt14-authors": ["tsda3"],
    "dt40-authors": ["tsda3"],
    "dt14": ["tsda1", "tsda3"],
    "dt40": ["tsda2", "tsda3"],
}
_FORMAT_1_TITLES = {
    "linear": "Linear",
    "linear-by-domain": "Linear by domain",
    "selfreg": "SelfReg",
    "transfer": "Transfer",
    "source-only": "Source-Only",
    "fond-f": "FOND\\F",
    "fond-fb": "FOND\\FB",
    "fond-fba": "FOND\\FBA",
    "tsda-released": "TSDA (released)",
} | {
    name: name.upper()
    for name in "erm coral mldg arm cad fond fond+ dann cdann adda mdd grda tsda tsda+".split()  # noqa: SIM905
}


def migrate_record(record: Record) -> Record:
    """Return `record`, which has any supported format, in the present format."""
    if record["format"] == 1:
        record = _migrate_record_from_format_1(record)
    if record["format"] == 2:
        record = _migrate_record_from_format_2(record)
    return record


def infer_planned_records(record: Record) -> Iterator[Record]:
    """Yield the planned runs that a record of format 1 implies: that format stored no plan.

    Removes the marker that `migrate_record` left in `record`.
    """
    if record.pop("for_each_target", False):
        for target in papers.IMAGES[record["config"]["benchmark"]].domains:
            yield {"config": record["config"] | {"targets": [target]}}


def _migrate_record_from_format_1(record: Record) -> Record:
    config = record["config"]
    caption = config["study"].partition(",")[0]
    budget = ""
    tables = []
    if caption in _FORMAT_1_BUDGETS:
        budget = caption
        tables = _FORMAT_1_TABLES_BY_DATA.get(config["data"], ["fond2"])
    elif caption in _FORMAT_1_TABLES_BY_CAPTION:
        tables = [_FORMAT_1_TABLES_BY_CAPTION[caption]]
    tags = {
        "title": _FORMAT_1_TITLES.get(config["method"], config["method"]),
        "family": "generalization" if "dropout" in config["settings"] else "adaptation",
        "budget": budget,
        "tables": tables,
        "unscored": [],
    }
    migrated = record | {"format": 2, "config": config | tags}
    if tables and config["split"] and budget != "quick":
        migrated["for_each_target"] = True
    return migrated


def _migrate_record_from_format_2(record: Record) -> Record:
    config = record["config"]
    added = {
        "unscored": config.get("unscored", []),
        "task": "classification",
        "target_skew": False,
        "encoder": None,
        "encoder_id": None,
        "variant_kind": _infer_variant_kind(config),
    }
    migrated = record | {"format": 3, "config": config | added}
    if "metrics" in record:
        # Format 2 stored a hash of the source text. The code that wrote it is version 1 of every component.
        inputs = "images" if config["backbone"] else "tables"
        migrated["code"] = schema.format_code_version({"method": 1, "pipeline": 1, inputs: 1})
    return migrated


def _infer_variant_kind(config: Record) -> schema.VariantKind:
    if not config["variant"]:
        return ""
    if config["shuffle"]:
        return "shuffled-taxonomy"
    return "flat-taxonomy" if config["taxonomy"] == "flat" else "ablation"


def migrate_model(saved: SavedModel) -> SavedModel:
    """Return the model `saved` in the present format, apart from its `preparation`: see `data.migrations`."""
    if saved["format"] == 1:
        saved = _migrate_model_from_format_1(saved)
    if saved["format"] == 2:
        saved = saved | {"format": 3, "run": None, "version": 1, "spec": saved["spec"] | {"target": None}}
    return saved


def _migrate_model_from_format_1(saved: SavedModel) -> SavedModel:
    """The networks that changed in format 2 are special cases of two that did not."""
    old_inputs = saved["inputs"]
    inputs = {key: old_inputs[key] for key in ("features", "backbone", "image_size", "side")}
    inputs["adapts"] = saved["spec"]["distances"] is not None
    inputs["kind"] = "pixels" if inputs["backbone"] else "table"
    if "embedding" in saved["weights"]:
        saved = _convert_format_1_game(saved)
    elif saved["method"] == "fond+" and inputs["features"]:  # it predicted with ERM's network
        saved = saved | {"method": "erm", "settings": {name: saved["settings"][name] for name in ("width", "amp")}}
    if old_inputs["frozen"]:
        inputs["kind"] = "frozen"
        saved = saved | {"settings": saved["settings"] | {"amp": True}}  # a frozen backbone ignored this setting
    weights = {
        key: value for key, value in saved["weights"].items() if not key.startswith(("discriminator.", "taxonomist."))
    }
    return saved | {"format": 2, "inputs": inputs, "weights": weights, "partial_weights": True, "leaves": []}


def _convert_format_1_game(saved: SavedModel) -> SavedModel:
    """Every adaptation method had the networks of `tsda-released`, whose extra layer becomes the identity."""
    width = saved["settings"]["width"]
    weights = {key.replace("classifier.2", "classifier.4"): value for key, value in saved["weights"].items()}
    weights |= {"classifier.2.weight": torch.eye(width), "classifier.2.bias": torch.zeros(width)}
    return saved | {
        "method": "tsda-released",
        "settings": {"width": width, "real_networks": True},
        "spec": saved["spec"] | {"embedding": weights["embedding"]},
        "weights": weights,
    }
