"""Any method as a scikit-learn classifier or regressor, for data in memory."""

import numbers
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from narwhals.dependencies import is_into_dataframe, is_into_lazyframe
from numpy.typing import ArrayLike
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_consistent_length, check_is_fitted
from torch import nn

from . import model, runs
from .common import records
from .common.names import format_names
from .data import UNLABELLED, Dataset, Task, tabular
from .taxonomy import Taxonomy
from .training import devices

type Features = Any  # a pandas, polars or Arrow frame, an array, a tensor or a list of rows
type FrameOrArray = pd.DataFrame | np.ndarray | torch.Tensor
type Domains = Any  # [rows] names, or [rows, levels] with the outermost level first

DEFAULT_DOMAIN = "all"  # of every row, where `fit` is given no domains
SETTINGS_PREFIX = "settings__"


class DomainEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """What `DomainClassifier` and `DomainRegressor` share. It trains as `python -m refimpl train` does.

    Args:
        method: A name in `catalog.METHODS`.
        domain_columns: The columns of `X` that hold each row's domain, outermost level first: names for a frame, or
            positions. They are not features. With them, no method of the estimator takes `domains`.
        taxonomy: A `Taxonomy`, a file, Newick text or "flat". By default it comes from several levels of domains.
        encoder: A module from [N, ...] to [N, width], which is copied and trained in place of the default network.
            An array or a tensor `X` may then have any rank and dtype, and reaches it without preprocessing.
        settings: The method's settings, as for `--set`. `set_params(settings__NAME=value)` changes one.
        keep_labels: Labels that are classes although they would mark a missing label, such as "NA".
        random_state: A seed, a `numpy.random.RandomState`, or None.
        device: "cpu", "cuda", "cuda:N" or "mps". By default, an NVIDIA GPU if there is one.

    Attributes:
        model_: The trained `Model`, which does not need the training data.
        record_: The run's record, as in `result.json`.
        n_features_in_: The size of axis 1 of `X` in `fit`.
        feature_names_in_: The column names of `X` in `fit`, if it was a frame.
    """

    _task: ClassVar[Task]

    # With scikit-learn's metadata routing on, each of these methods receives its rows' domains.
    __metadata_request__fit = {"domains": True}
    __metadata_request__score = {"domains": True}
    __metadata_request__predict = {"domains": True}
    __metadata_request__transform = {"domains": True}

    def __init__(
        self,
        method: str = "tsda+",
        *,
        domain_columns: str | int | Sequence[str | int] | None = None,
        taxonomy: Taxonomy | str | Path | None = None,
        encoder: nn.Module | None = None,
        settings: Mapping[str, Any] | None = None,
        keep_labels: Sequence[object] = (),
        random_state: int | np.random.RandomState | None = 0,
        device: str | None = None,
    ) -> None:
        self.method = method
        self.domain_columns = domain_columns
        self.taxonomy = taxonomy
        self.encoder = encoder
        self.settings = settings
        self.keep_labels = keep_labels
        self.random_state = random_state
        self.device = device

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments, and if `deep` also each setting as `settings__NAME`."""
        params = super().get_params(deep)
        if deep and isinstance(self.settings, Mapping):
            params |= {SETTINGS_PREFIX + name: value for name, value in self.settings.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set constructor arguments, and single settings as `settings__NAME`. `fit` validates them."""
        keys = [key for key in params if key.startswith(SETTINGS_PREFIX)]
        settings = {key.removeprefix(SETTINGS_PREFIX): params.pop(key) for key in keys}
        super().set_params(**params)
        if settings:
            self.settings = {**(self.settings or {}), **settings}
        return self

    def fit(self, X: Features, y: ArrayLike, domains: Domains = None, sample_weight: ArrayLike | None = None) -> Self:
        """Train on the labelled rows. An adaptation method also adapts to the others. Nothing is written to disk.

        Args:
            X: [rows, features], or with an `encoder` [rows, ...].
            y: [rows]. None or NaN marks a row without a label, and a domain without any label is a target.
            domains: Each row's domain, unless `domain_columns` is set. Rows match by position.
            sample_weight: [rows], not negative. A method that cannot use it raises `ValueError`.
        """
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        X = _to_frame_or_array(X)
        is_frame = isinstance(X, pd.DataFrame)
        for name in ("feature_names_in_", "model_"):  # of an earlier fit
            self.__dict__.pop(name, None)
        if is_frame:
            self.feature_names_in_ = np.asarray(X.columns, object)
        self.n_features_in_ = X.shape[1] if X.ndim > 1 else 1
        features, domains = self._split_domain_columns(X, domains)
        self._has_domains = domains is not None
        if domains is None:
            message = "fit got neither domains nor domain_columns, so all rows count as one domain"
            warnings.warn(message, stacklevel=2)
            domains = [DEFAULT_DOMAIN] * len(features)
        data = tabular.from_memory(
            features,
            y,
            domains,
            task=self._task,
            sample_weight=sample_weight,
            keep_labels=self.keep_labels,
            raw=self.encoder is not None and not is_frame,
        )
        run = runs.Run(self.method, "in memory", seed=self._draw_seed(), settings=self.settings or {})
        resolved = runs.resolve_run(run, self._attach_taxonomy(data), encoder=self.encoder)
        device = devices.select_device(self.device)
        self.record_, self._saved = runs.fit_run(resolved, device)
        self.model_ = model.Model(self._saved, device, encoder=self.encoder)
        self._store_labels(y)
        return self

    def _store_labels(self, y: ArrayLike) -> None:
        """Set the fitted attributes that depend on the caller's own labels."""

    def _draw_seed(self) -> int:
        if isinstance(self.random_state, numbers.Integral):
            return int(self.random_state)
        return check_random_state(self.random_state).randint(2**31)

    def _attach_taxonomy(self, data: Dataset) -> Dataset:
        taxonomy = self.taxonomy
        if taxonomy is None:
            return data
        if taxonomy == runs.FLAT_TAXONOMY:
            return replace(data, newick=None, distances=None)
        if isinstance(taxonomy, str) and taxonomy.lstrip().startswith(("(", "[", "#")):
            taxonomy = Taxonomy.from_newick(taxonomy)
        elif not isinstance(taxonomy, Taxonomy):
            taxonomy = Taxonomy.read(taxonomy)
        return runs.attach_taxonomy(data, taxonomy)

    def _matches_by_name(self, X: FrameOrArray) -> bool:
        """Return whether the columns of `X` match those of `fit` by name, and not by position."""
        return isinstance(X, pd.DataFrame) and hasattr(self, "feature_names_in_")

    def _split_domain_columns(self, X: FrameOrArray, domains: Domains) -> tuple[FrameOrArray, Domains]:
        """Return `X` without its `domain_columns`, and the domains from those columns or else from `domains`."""
        if self.domain_columns is None:
            return X, domains
        if domains is not None:
            raise ValueError(f"domains must be None, because domain_columns={self.domain_columns!r} takes them from X")
        if X.ndim != 2:
            raise ValueError(f"domain_columns requires X of shape [rows, columns], got {list(X.shape)}")
        fitted_names = list(getattr(self, "feature_names_in_", range(self.n_features_in_)))
        names = list(X.columns) if self._matches_by_name(X) else fitted_names  # type: ignore[union-attr]
        positions = []
        for column in np.atleast_1d(np.asarray(self.domain_columns, object)):
            is_position = column not in fitted_names and column in range(-len(fitted_names), len(fitted_names))
            name = fitted_names[column] if is_position else column
            if names.count(name) != 1:
                raise ValueError(
                    f"domain_columns names {column!r}, which X must have once; its columns are {format_names(names)}"
                )
            positions.append(names.index(name))
        remaining = [position for position in range(X.shape[1]) if position not in positions]
        if isinstance(X, pd.DataFrame):
            return X.iloc[:, remaining], X.iloc[:, positions]
        return X[:, remaining], X[:, positions]

    def _get_model_inputs(self, X: Features, domains: Domains) -> tuple[FrameOrArray, Domains]:
        """Return the features of `X`, and the domains or None. Raises where None would pool domains."""
        check_is_fitted(self)
        X = _to_frame_or_array(X)
        if X.ndim == 2 and X.shape[1] != self.n_features_in_ and not self._matches_by_name(X):
            raise ValueError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting {self.n_features_in_} features "
                "as input"
            )
        features, domains = self._split_domain_columns(X, domains)
        if domains is None and self.model_.requires_domain and self._has_domains:
            raise ValueError(
                f"{self.method} needs a domain for each row, and domains is None. scikit-learn's scorers and "
                "cross_val_predict do not pass domains to predict: keep them in X, and set domain_columns"
            )
        return features, None if domains is None else tabular.to_label_frame(domains, "domains")

    def transform(self, X: Features, domains: Domains = None) -> np.ndarray:
        """Return the features that the method's predictor reads, [rows, width]. The arguments are as in `predict`."""
        features, domains = self._get_model_inputs(X, domains)
        return self.model_.compute_features(features, DEFAULT_DOMAIN if domains is None else domains).numpy()

    def fit_transform(
        self, X: Features, y: ArrayLike, domains: Domains = None, sample_weight: ArrayLike | None = None
    ) -> np.ndarray:
        """Call `fit`, and then `transform` on the same rows and domains."""
        return self.fit(X, y, domains, sample_weight).transform(X, domains)

    @property
    def _n_features_out(self) -> int:
        return self.model_.feature_dim

    def save(self, folder: str | Path) -> None:
        """Write the record and the model into the directory `folder`, for `Model` and `python -m refimpl predict`."""
        check_is_fitted(self)
        with runs.lock_output_directory(Path(folder), self.record_["config"]):
            model.save_model(self._saved, Path(folder))
            records.write_record(Path(folder), self.record_)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


class DomainClassifier(ClassifierMixin, DomainEstimator):
    """Any method as a scikit-learn classifier. See `DomainEstimator` for the arguments.

    Attributes:
        classes_: The labels in `y`, sorted.
    """

    _task = "classification"
    __metadata_request__predict_proba = {"domains": True}

    def _store_labels(self, y: ArrayLike) -> None:
        values = tabular.get_class_values(y, self.model_.classes)
        is_mixed = values.dtype == object and len({isinstance(value, str) for value in values}) > 1
        self._class_order = np.argsort(values.astype(str) if is_mixed else values)
        self.classes_ = values[self._class_order]

    def predict_proba(self, X: Features, domains: Domains = None) -> np.ndarray:
        """Return the probabilities of `classes_`, [rows, classes]. The arguments are as in `predict`."""
        features, domains = self._get_model_inputs(X, domains)
        predictions = self.model_.predict(features, DEFAULT_DOMAIN if domains is None else domains)
        assert isinstance(predictions, model.Predictions)
        probabilities = predictions.probabilities.double().numpy()[:, self._class_order]
        return probabilities / probabilities.sum(1, keepdims=True)

    def predict(self, X: Features, domains: Domains = None) -> np.ndarray:
        """Return each row's most probable label, [rows].

        Args:
            X: As in `fit`. The columns of a frame match by name.
            domains: As in `fit`; only an adaptation method needs them. A domain that `fit` did not see is predicted
                from its rows in this call, without training again.
        """
        indices = self.predict_proba(X, domains).argmax(1)
        return self.classes_[indices]

    def score(
        self, X: Features, y: ArrayLike, domains: Domains = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the accuracy on the labelled rows. The arguments are as in `fit`."""
        _, row_domains = self._get_model_inputs(X, domains)
        predicted = self._class_order[self.predict_proba(X, domains).argmax(1)]
        expected = tabular.match_labels(y, self.model_.classes, row_domains)
        weights = _get_score_weights(expected != UNLABELLED, sample_weight)
        return accuracy_score(expected, predicted, sample_weight=weights)


class DomainRegressor(RegressorMixin, DomainEstimator):
    """A method that supports regression as a scikit-learn regressor. See `DomainEstimator` for the arguments."""

    _task = "regression"

    def predict(self, X: Features, domains: Domains = None) -> np.ndarray:
        """Return each row's value in the unit of `y`, [rows]. The arguments are as in `DomainClassifier.predict`."""
        features, domains = self._get_model_inputs(X, domains)
        predictions = self.model_.predict(features, DEFAULT_DOMAIN if domains is None else domains)
        assert isinstance(predictions, model.RegressionPredictions)
        return predictions.values.numpy()

    def score(
        self, X: Features, y: ArrayLike, domains: Domains = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return R² over all labelled rows together. The arguments are as in `fit`."""
        _, row_domains = self._get_model_inputs(X, domains)
        predicted = self.predict(X, domains)
        expected = tabular.read_values(y, row_domains)
        weights = _get_score_weights(~np.isnan(expected), sample_weight)
        return r2_score(np.nan_to_num(expected), predicted, sample_weight=weights)


def _to_frame_or_array(X: Features) -> FrameOrArray:
    """Return `X` as a pandas frame if it has column names, and otherwise as an array or a tensor of its own rank."""
    if isinstance(X, pd.DataFrame | torch.Tensor):
        return X
    if scipy.sparse.issparse(X):
        return X.toarray()
    if is_into_dataframe(X) or is_into_lazyframe(X) or isinstance(X, Mapping):
        return tabular.to_dataframe(X)
    array = np.asarray(X)
    if array.dtype.names:
        return tabular.to_dataframe(array)
    return np.asarray(X, object) if array.dtype.kind == "U" else array  # a list of rows may mix numbers and text


def _get_score_weights(is_labelled: np.ndarray, sample_weight: ArrayLike | None) -> np.ndarray:
    """Return `sample_weight`, or ones, with 0 for the rows without a label."""
    if not is_labelled.any():
        raise ValueError(f"y must have at least one label to score, got {len(is_labelled)} missing ones")
    weights = np.ones(len(is_labelled)) if sample_weight is None else np.asarray(sample_weight, float)
    check_consistent_length(is_labelled, weights)
    return np.where(is_labelled, weights, 0)
