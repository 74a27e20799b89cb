"""The two protocols, generalization and adaptation: how a method is fitted, selected and scored."""

import abc
import dataclasses
import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data import UNLABELLED, Dataset
from ..method import BaseConfig, FullBatch, GeneralizationConfig, Method
from . import metrics, splits
from .devices import move_to_device_if_fits
from .evaluator import Evaluator
from .inputs import InputLoader
from .metrics import EvaluationResult
from .sampler import Sampler
from .splits import Roles, Split
from .trainer import ValidationResult, train_method


class FitResult(NamedTuple):
    """What fitting a method produced, besides its weights.

    Attributes:
        history: Every validation.
        selected: The validation of the weights that the method now has.
        validation: The predictions for the validation rows, if the method has since been refitted on those rows.
    """

    history: list[ValidationResult]
    selected: ValidationResult
    validation: EvaluationResult | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class BaseTask(abc.ABC):
    """One run's data, with its sampler and its evaluator. Build it with `from_dataset`.

    Attributes:
        data: The data set. Before training, its inputs must have been preprocessed.
        split: Its rows by domain and purpose.
        roles: What `split` was made from.
        config: The method's config.
        device: Where batches go.
        image_size: The side of the images that the encoder takes, or 0 if `data` holds no images.
    """

    data: Dataset
    split: Split
    roles: Roles
    config: BaseConfig
    device: torch.device
    image_size: int = 0

    @classmethod
    def from_dataset(
        cls, data: Dataset, roles: Roles, config: BaseConfig, device: torch.device, image_size: int = 0
    ) -> "BaseTask":
        """Split `data` by this protocol. The arguments are the attributes of the same names."""
        return cls(data, cls.build_split(data, roles, config), roles, config, device, image_size)

    @classmethod
    @abc.abstractmethod
    def build_split(cls, data: Dataset, roles: Roles, config: BaseConfig) -> Split:
        """Return the protocol's split of `data`."""

    @abc.abstractmethod
    def fit_method(self, method: Method, checkpoint_path: Path | None = None) -> FitResult:
        """Fit `method` and leave it in evaluation mode. Gradient training resumes from `checkpoint_path`."""

    @abc.abstractmethod
    def validate_method(self, method: Method) -> float | None:
        """Return the score that selects checkpoints and settings; higher is better. It reads no target label."""

    @abc.abstractmethod
    def score_method(self, method: Method, fit: FitResult) -> dict[str, Any]:
        """Return the entries of a record that describe how well the fitted `method` predicts."""

    @functools.cached_property
    def loader(self) -> InputLoader:
        x = move_to_device_if_fits(self.data.x, self.device)
        return InputLoader(x, self.device, self.image_size, self.data.is_raw)

    @functools.cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.data, self.split, self.loader, self.config, self.roles.seed)

    @functools.cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.split, self.loader)

    def describe_roles(self) -> str:
        """Return the roles of the domains and classes as text, for the user to check before training."""
        description = splits.describe_split(self.split)
        is_in_sources = torch.isin(self.data.domain, torch.tensor(self.roles.sources))
        unlabelled_count = int((is_in_sources & ~self.split.has_label).sum())
        if unlabelled_count and self.split.spec.distances is None:
            inputs = "images" if self.data.has_images else "rows"
            description += f"\nleft out of training: {unlabelled_count} {inputs} of the sources that have no label"
        return description

    def get_full_batch(self) -> FullBatch:
        """Return every training row, on the device. A hidden or missing label is `UNLABELLED`, or NaN in regression."""
        split = self.split
        rows, domain = splits.concatenate_groups(split.training_rows)
        is_labelled = split.is_label_visible[rows]
        y = split.y[rows].where(is_labelled, UNLABELLED if split.classes else math.nan)
        weights = self.data.sample_weight
        return FullBatch(
            x=self.loader.load_inputs(rows),
            y=split.spec.target.encode_labels(y).to(self.device),
            domain=domain.to(self.device),
            is_labelled=is_labelled.to(self.device),
            sample_weight=None if weights is None else weights[rows].to(self.device),
        )

    def compute_feature_moments(self) -> tuple[Tensor, Tensor]:
        """Return each feature's mean and standard deviation over the training rows. A constant one gets 1."""
        rows = torch.cat(self.split.training_rows)
        x = self.data.x[rows].double()
        std, mean = torch.std_mean(x, 0, correction=0)
        is_varying = std > 0
        if self.data.sample_weight is not None:
            weights = self.data.sample_weight[rows].double()
            mean = weights @ x / weights.sum()
            std = (weights @ (x - mean).square() / weights.sum()).sqrt()
        return mean.float(), std.where(is_varying, 1.0).float()

    def _run_trainer(
        self, method: Method, checkpoint_path: Path | None, validation_interval: int = 0, prefer_latest: bool = True
    ) -> FitResult:
        state = train_method(
            method,
            self.sampler.sample_batch,
            self.validate_method,
            validation_interval=validation_interval,
            prefer_latest=prefer_latest,
            checkpoint_path=checkpoint_path,
        )
        assert state.selected
        return FitResult(state.history, state.selected)

    def _describe_inputs(self, method: Method, groups: list[Tensor]) -> dict[str, Any]:
        """Return the record's `encodings` of the rows in `groups`, and its `source_distance` where that is defined."""
        entries: dict[str, Any] = {"encodings": self.evaluator.sample_encodings(method, groups)}
        if self.split.test_rows and not (self.data.has_images or self.data.is_raw):
            entries["source_distance"] = self.evaluator.compute_source_distances()
        return entries


class GeneralizationTask(BaseTask):
    """Trains on the sources, selects a checkpoint on their validation rows, and reads the targets only to score."""

    @classmethod
    def build_split(cls, data: Dataset, roles: Roles, config: BaseConfig) -> Split:
        return splits.split_for_generalization(data, roles)

    def fit_method(self, method: Method, checkpoint_path: Path | None = None) -> FitResult:
        method.prepare(self)
        if method.optimizers:
            interval = self.config.eval_every if isinstance(self.config, GeneralizationConfig) else 0
            return self._run_trainer(method, checkpoint_path, interval, prefer_latest=not self.roles.split)
        validation = self.evaluator.evaluate(method.eval(), self.split.validation_rows)
        selected = ValidationResult(0, self._score_validation(validation))
        # There is no checkpoint to select, so the validation rows can be learned too. The paper's protocol
        # trains every method on the same 80%.
        if not self.roles.split:
            method.prepare(dataclasses.replace(self, split=self.split.merge_validation_rows()))
        return FitResult([selected], selected, validation)

    def validate_method(self, method: Method) -> float | None:
        return self._score_validation(self.evaluator.evaluate(method, self.split.validation_rows))

    def _score_validation(self, result: EvaluationResult) -> float | None:
        """Return R², or the mean recall: of the linked classes under the paper's protocol, and otherwise of all."""
        spec = self.split.spec
        if not self.split.classes:
            return result.compute_pooled_r2()
        recall = result.compute_recall(spec.class_count)
        return metrics.to_percent(recall[spec.is_linked_class] if self.roles.split else recall)

    def score_method(self, method: Method, fit: FitResult) -> dict[str, Any]:
        split = self.split
        source_count = split.spec.source_count
        groups = split.validation_rows + split.test_rows
        result = self.evaluator.evaluate(method, groups)
        targets = result.select_rows(result.domain >= source_count)
        if not split.classes:
            scores = metrics.compute_regression_metrics(targets, split.domains, source_count)
            return {"metrics": scores, **self._describe_inputs(method, groups)}
        confusion = targets.count_confusions(split.classes, "the targets")
        if confusion is None:
            confusion = (fit.validation or result).count_confusions(split.classes, "the sources' validation rows")
        return {
            "metrics": self._compute_classification_metrics(targets),
            "confusion": confusion,
            "linked_classes": [split.classes[index] for index in split.spec.is_linked_class.nonzero()[:, 0].tolist()],
            **self._describe_inputs(method, groups),
        }

    def _compute_classification_metrics(self, targets: EvaluationResult) -> dict[str, Any]:
        split = self.split
        spec = split.spec
        recall = targets.compute_recall(len(split.classes))
        source_class_recall = recall[: spec.class_count]
        predictable = targets.select_rows(targets.y < spec.class_count)
        domain_recall = predictable.compute_domain_mean_recall(len(split.domains), spec.class_count)
        return {
            "linked": metrics.to_percent(source_class_recall[spec.is_linked_class]),
            "shared": metrics.to_percent(source_class_recall[~spec.is_linked_class]),
            "overall": metrics.to_percent(targets.is_correct),
            "class_mean": metrics.to_percent(recall),
            "balanced_accuracy": metrics.to_percent(recall),
            "brier": metrics.to_percent(targets.squared_error),
            "sampling_error": metrics.compute_sampling_error(targets.is_correct, torch.zeros_like(targets.y)),
            "per_class": metrics.map_to_percent(split.classes, recall),
            "per_domain": metrics.map_to_percent(
                split.domains[spec.source_count :], domain_recall[spec.source_count :]
            ),
        }


class AdaptationTask(BaseTask):
    """Trains on every row with the sources' labels, and scores the last step on the targets' rows."""

    @classmethod
    def build_split(cls, data: Dataset, roles: Roles, config: BaseConfig) -> Split:
        return splits.split_for_adaptation(data, roles)

    def fit_method(self, method: Method, checkpoint_path: Path | None = None) -> FitResult:
        method.prepare(self)
        if method.optimizers:
            return self._run_trainer(method, checkpoint_path)
        selected = ValidationResult(0, self.validate_method(method.eval()))
        return FitResult([selected], selected)

    def validate_method(self, method: Method) -> float | None:
        """Return the mutual information on the unlabelled rows (on all, if none is), or R² on the labelled rows."""
        split = self.split
        if not split.classes:
            return self.evaluator.evaluate(method, split.training_rows[: split.spec.source_count]).compute_pooled_r2()
        groups = [rows[~split.is_label_visible[rows]] for rows in split.training_rows[: split.spec.source_count]]
        groups += split.test_rows
        if not any(len(rows) for rows in groups):
            groups = split.training_rows
        return self.evaluator.compute_mutual_information(method, groups)

    def score_method(self, method: Method, fit: FitResult) -> dict[str, Any]:
        split = self.split
        source_count = split.spec.source_count
        groups = split.training_rows[:source_count] + split.test_rows
        result = self.evaluator.evaluate(method, groups)
        targets = result.select_rows(result.domain >= source_count)
        if not split.classes:
            scores = metrics.compute_regression_metrics(targets, split.domains, source_count)
            return {"metrics": scores, **self._describe_inputs(method, groups)}
        confusion = targets.count_confusions(split.classes, "the targets")
        if confusion is None:
            confusion = result.count_confusions(split.classes, "the sources' training rows")
        return {
            "metrics": self._compute_classification_metrics(result, targets),
            "confusion": confusion,
            **self._describe_inputs(method, groups),
        }

    def _compute_classification_metrics(self, result: EvaluationResult, targets: EvaluationResult) -> dict[str, Any]:
        split = self.split
        source_count = split.spec.source_count
        target_names = split.domains[source_count:]
        accuracy = result.compute_domain_accuracy(len(split.domains))
        majority = targets._replace(predicted=split.spec.class_counts.sum(0).argmax())
        majority_accuracy = majority.compute_domain_accuracy(len(split.domains))
        return {
            "target": metrics.to_percent(accuracy[source_count:]),
            "balanced_accuracy": metrics.to_percent(targets.compute_recall(len(split.classes))),
            "brier": metrics.to_percent(targets.squared_error),
            "sampling_error": metrics.compute_sampling_error(targets.is_correct, targets.domain),
            "per_domain": metrics.map_to_percent(target_names, accuracy[source_count:]),
            "per_source": metrics.map_to_percent(split.domains[:source_count], accuracy[:source_count]),
            "majority": metrics.map_to_percent(target_names, majority_accuracy[source_count:]),
        }
