"""From a `Run` and its data to everything that training needs: the family, the roles, the input kind and the config."""

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from .. import catalog
from ..common import schema
from ..common.files import compute_digest
from ..common.names import format_names
from ..common.source_hash import compute_source_hash, is_builtin
from ..data import UNLABELLED, Dataset, datasets
from ..data.migrations import has_format2_features
from ..data.sources import DOWNLOADED
from ..method import BaseConfig, backbones, encoders
from ..taxonomy import Taxonomy
from ..training.splits import Roles
from ..training.tasks import BaseTask
from .run import FLAT_TAXONOMY, Run, get_image_size, to_name_tuple

_KIND_DESCRIPTIONS = {
    catalog.PIXELS: "pixels through a backbone",
    catalog.SMALL_CNN: f"pixels through {backbones.SMALL_CNN}",
    catalog.FROZEN: "frozen features (--freeze)",
    catalog.TABLE: "a table",
    catalog.WIDE: f"a table of over {catalog.MAX_NARROW_FEATURE_COUNT} columns",
    catalog.USER_ENCODER: "inputs through an --encoder",
}


class IncompatibleDataError(ValueError):
    """The method cannot use this data, though another might."""


@dataclass(frozen=True)
class ResolvedRun:
    """A run with its data read, its defaults filled in and its settings checked. `resolve_run` builds it.

    Attributes:
        run: The run, with its targets, task, split, backbone and image size filled in.
        data: Its data set, with the taxonomy if the run adapts. Rows of weight 0 and unscored labels are gone.
        entry: The method's entry for `kind`.
        family: Whether the run adapts or generalizes.
        kind: One of `catalog.KINDS`.
        config: The method's config.
        roles: The sources and the targets.
        code_version: The record's `code`: the versions of the code that decides the result.
        encoder: The user's encoder with its initial weights, if any.
        encoder_id: A digest of that encoder which does not depend on the seed.
    """

    run: Run
    data: Dataset
    entry: catalog.Entry
    family: catalog.Family
    kind: str
    config: BaseConfig
    roles: Roles
    code_version: str
    encoder: nn.Module | None = None
    encoder_id: str | None = None

    def build_description(self) -> dict[str, Any]:
        """Return the record's `config`, whose keys are `schema.CONFIG_KEYS`."""
        run = self.run
        distances = self.data.distances
        values = vars(run) | {
            "settings": dataclasses.asdict(self.config),
            "asked": {name: str(value) for name, value in run.settings.items()},
            "title": self.entry.title,
            "family": self.family.name,
            "benchmark": self.data.benchmark,
            "data_id": self.data.fingerprint,
            "taxonomy_id": None if distances is None else compute_digest(distances.contiguous().numpy().data),
            "backbone_id": run.backbone and backbones.compute_weights_id(run.backbone),
            "encoder_id": self.encoder_id,
        }
        return json.loads(json.dumps({key: values[key] for key in schema.CONFIG_KEYS}))

    def build_task(self, data: Dataset | None = None, device: str | torch.device = "cpu") -> BaseTask:
        """Split `data`, by default the run's own, for training on `device`."""
        data = data or self.data
        image_size = (self.run.image_size or 0) if data.has_images else 0
        return self.family.task_class.from_dataset(data, self.roles, self.config, torch.device(device), image_size)


def attach_taxonomy(data: Dataset, taxonomy: Taxonomy) -> Dataset:
    """Return `data` with `taxonomy`, of which each of its domains must be a leaf."""
    return replace(data, newick=taxonomy.newick, distances=taxonomy.compute_domain_distances(data.domains))


def load_taxonomy(data: Dataset, run: Run) -> Dataset:
    """Return `data` with the taxonomy in the file that `run` names, if it names one."""
    if not run.taxonomy or run.taxonomy == FLAT_TAXONOMY:
        return data
    return attach_taxonomy(data, Taxonomy.read(run.taxonomy))


def _attach_flat_taxonomy(data: Dataset) -> Dataset:
    domain_count = len(data.domains)
    newick = Taxonomy.flat(data.domains).newick if domain_count > 1 else None  # a tree has at least two leaves
    return replace(data, newick=newick, distances=torch.full((domain_count, domain_count), 2.0).fill_diagonal_(0))


def resolve_run(run: Run, data: Dataset, *, encoder: nn.Module | None = None) -> ResolvedRun:
    """Decide everything about `run` that depends on its `data`, without training.

    Args:
        run: The run.
        data: Its data set, from a `DatasetCache` or from memory.
        encoder: A module from [N, ...] to [N, width], instead of `run.encoder`. It is copied, never modified.

    Raises:
        IncompatibleDataError: The method cannot use this data.
        ValueError: No method could do this run.
    """
    entry = catalog.get_entry(run.method)
    _check_options(run, data, encoder)
    defaults = datasets.get_dataset_defaults(run.data)
    data = load_taxonomy(data, run)
    data, sources, targets = _assign_roles(data, to_name_tuple(run.targets) or defaults.targets, run.unscored)

    family = entry.get_family(adapts=bool(run.taxonomy or (data.newick and targets)))
    _check_family_options(run, family)
    if not family.adapts:
        data = replace(data, newick=None, distances=None)
        run = replace(run, split=run.split or defaults.split)
    elif run.taxonomy == FLAT_TAXONOMY or data.distances is None:
        data = _attach_flat_taxonomy(data)
    run = replace(
        run,
        data=str(run.data),
        taxonomy=run.taxonomy and str(run.taxonomy),
        targets=[data.domains[target] for target in targets],
        task=data.task,
    )

    encoder, encoder_id = _resolve_encoder(run, encoder)
    if data.has_images:
        run = replace(run, image_size=get_image_size(run))
    if data.has_images and encoder is None:
        run = replace(run, freeze=run.freeze or family.adapts)
        run = replace(run, backbone=str(run.backbone or defaults.backbone or _get_default_backbone(run)))
    kind = _get_kind(run, data, entry, has_encoder=encoder is not None)
    if kind not in entry.reads:
        accepted = "; ".join(_KIND_DESCRIPTIONS[accepted_kind] for accepted_kind in entry.reads)
        raise IncompatibleDataError(f"{run.method} cannot use {_KIND_DESCRIPTIONS[kind]}. It reads: {accepted}")
    entry = entry.for_kind(kind)
    family = entry.get_family(family.adapts)
    _check_method_accepts(run.method, entry, data, len(sources))
    return ResolvedRun(
        run=run,
        data=data,
        entry=entry,
        family=family,
        kind=kind,
        config=entry.build_config(family, kind, data.benchmark, run.settings),
        roles=Roles(sources, targets, run.seed, run.split, run.shuffle, run.target_skew),
        code_version=_get_code_version(entry, family, data, sources),
        encoder=encoder,
        encoder_id=encoder_id,
    )


def _check_options(run: Run, data: Dataset, encoder: nn.Module | None) -> None:
    has_encoder = encoder is not None or run.encoder is not None
    if run.split not in (None, "low", "high"):
        raise ValueError(f"split must be low or high, got {run.split!r}")
    if run.task not in (None, data.task):
        raise ValueError(f"task is {run.task!r}, and the labels of {run.data} are for {data.task}")
    if data.task == "regression" and (run.split or run.target_skew):
        raise ValueError("split and target_skew select rows by class, and the task is regression")
    if encoder is not None and run.encoder:
        raise ValueError(f"an encoder was given twice: as a module, and as {run.encoder!r}")
    if has_encoder and run.backbone:
        raise ValueError(f"--encoder replaces the backbone, and --backbone is {run.backbone}")
    if data.is_raw and not has_encoder:
        raise ValueError(f"the rows of {run.data} have shape {list(data.x.shape[1:])}, which needs an --encoder")
    if not data.has_images and (run.backbone or run.image_size or (run.freeze and not has_encoder)):
        raise ValueError(f"--backbone, --freeze and --image-size are for images, and {run.data} holds features")


def _check_family_options(run: Run, family: catalog.Family) -> None:
    if family.adapts and run.split:
        raise ValueError(f"{run.method} does not use --split")
    if not family.adapts and run.taxonomy:
        raise ValueError(f"{run.method} does not use --taxonomy")
    if not family.adapts and run.target_skew:
        raise ValueError(f"{run.method} does not use target_skew")


def _check_method_accepts(name: str, entry: catalog.Entry, data: Dataset, source_count: int) -> None:
    if source_count < entry.fewest_sources:
        raise IncompatibleDataError(
            f"{name} compares source domains, and needs {entry.fewest_sources}, got {source_count}"
        )
    if data.task == "regression" and not entry.method.supports_regression:
        names = [other for other, candidate in catalog.METHODS.items() if candidate.method.supports_regression]
        raise IncompatibleDataError(f"{name} needs classes; for regression choose from {format_names(names)}")
    if entry.max_class_count and len(data.classes) > entry.max_class_count:
        raise IncompatibleDataError(f"{name} takes at most {entry.max_class_count} classes, got {len(data.classes)}")
    if data.sample_weight is not None and not entry.method.supports_sample_weight:
        raise IncompatibleDataError(f"{name} cannot use sample_weight")


def _assign_roles(
    data: Dataset, target_names: tuple[str, ...], unscored: Sequence[str]
) -> tuple[Dataset, list[int], list[int]]:
    """Return `data` without the rows and labels that nothing may read, and the indices of the sources and targets."""
    if data.sample_weight is not None and not data.sample_weight.all():
        data = data.select_rows(data.sample_weight.nonzero().flatten())
    sources, targets = data.split_source_target(target_names)
    if unscored:
        unscored_domains = torch.tensor(data.split_source_target(to_name_tuple(unscored))[1])
        missing_label = math.nan if data.task == "regression" else UNLABELLED
        data = replace(data, y=data.y.masked_fill(torch.isin(data.domain, unscored_domains), missing_label))
    non_empty_domains = set(data.domain.unique().tolist())
    return data, sources, [target for target in targets if target in non_empty_domains]


def _resolve_encoder(run: Run, encoder: nn.Module | None) -> tuple[nn.Module | None, str | None]:
    """Return the user's encoder and its id. A factory's id is that of its module for seed 0."""
    identified = encoder
    if run.encoder is not None:
        encoder = encoders.import_encoder(run.encoder, run.seed)
        identified = encoders.import_encoder(run.encoder, 0) if run.seed else encoder
    if identified is None:
        return None, None
    return encoder, encoders.UserEncoderSpec(identified, ()).compute_fingerprint()


def _get_default_backbone(run: Run) -> str:
    is_paper_benchmark = run.data in DOWNLOADED or run.split is not None
    if run.freeze and not is_paper_benchmark:
        return backbones.DEFAULT_FROZEN_BACKBONE
    return backbones.PAPER_BACKBONE


def _get_kind(run: Run, data: Dataset, entry: catalog.Entry, has_encoder: bool) -> str:
    is_frozen = run.freeze or entry.reads == catalog.FEATURES
    if has_encoder:
        return catalog.FROZEN if is_frozen else catalog.USER_ENCODER
    if not data.has_images:
        return catalog.WIDE if data.feature_count > catalog.MAX_NARROW_FEATURE_COUNT else catalog.TABLE
    if run.backbone != backbones.SMALL_CNN:
        return catalog.FROZEN if is_frozen else catalog.PIXELS
    if is_frozen:
        raise IncompatibleDataError(f"{run.backbone} has no pretrained weights to freeze: choose another --backbone")
    return catalog.SMALL_CNN


def _get_code_version(entry: catalog.Entry, family: catalog.Family, data: Dataset, sources: list[int]) -> str:
    """Return the versions of only those components that this run uses, so that a change repeats no other run."""
    versions: dict[str, object] = {"method": entry.method.version, "pipeline": schema.PIPELINE_VERSION}
    if data.has_images:
        versions["images"] = schema.IMAGE_PREPROCESSING_VERSION
    elif has_format2_features(data, sources, family.adapts):
        versions["tables"] = 1  # version 2 preprocesses this table as version 1 did
    else:
        versions["tables"] = schema.TABLE_PREPROCESSING_VERSION
    if family.adapts and not data.is_labelled[torch.isin(data.domain, torch.tensor(sources))].all():
        versions["partial-labels"] = schema.PARTIAL_LABELS_VERSION
    method_class: type = entry.method
    if not is_builtin(method_class):
        versions["source"] = compute_source_hash(method_class)
    return schema.format_code_version(versions)
