"""Trained models, which predict without the training data."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import catalog
from ..common.names import format_names, match_names, normalize_name
from ..common.schema import SavedModel, UnsupportedFormatError
from ..data.preprocessing import load_preprocessor
from ..data.tabular import TabularPreprocessor
from ..method import Method, backbones, encoders
from ..method.targets import RegressionTarget
from ..training.inputs import InputLoader, RowSource
from .assembly import Inputs, build_method
from .predictions import Predictions, RegressionPredictions
from .storage import MODEL_FILE, import_spec, load_model, save_model

__all__ = ["MODEL_FILE", "Model", "Network", "Predictions", "RegressionPredictions", "load_model", "save_model"]

log = logging.getLogger(__name__)

DomainArgument = str | Sequence[str] | None


@dataclasses.dataclass(frozen=True)
class _DomainGroup:
    """The inputs of one domain: their `rows`, and the domain `index` that the method gets."""

    name: str
    rows: Tensor
    index: int
    is_unseen: bool = False


class Network(nn.Module):
    """A whole model as one module.

    Args:
        frozen: The frozen backbone or encoder, or the identity.
        method: The trained method.
        requires_domain: Whether `forward` needs `domain`.
    """

    def __init__(self, frozen: nn.Module, method: Method, requires_domain: bool) -> None:
        super().__init__()
        self.frozen = frozen
        self.method = method
        self.requires_domain = requires_domain

    def forward(self, x: Tensor, domain: Tensor | None = None) -> Tensor:
        """Return logits [n, classes], or for regression values [n] in the label's unit.

        Args:
            x: Preprocessed rows [n, features], pixels in [0, 1] of shape [n, 3, size, size], or an encoder's inputs.
            domain: For an adaptation model, each row's index into `Model.domains`, [n].
        """
        spec = self.method.spec
        x = self.frozen(x[None])
        if not self.requires_domain:
            outputs = self.method(x, torch.full(x.shape[:2], spec.domain_count, device=x.device))[0]
        elif domain is None:
            raise ValueError("an adaptation model needs domain, each row's index into Model.domains, got None")
        else:
            outputs = self.method(x.transpose(0, 1), domain[:, None])[:, 0]
        if isinstance(spec.target, RegressionTarget):
            return outputs[:, 0] * spec.target.std + spec.target.mean
        return outputs


class Model:
    """A trained run.

    Args:
        directory: The run's directory, or the model that `runs.fit_run` returned.
        device: Where to predict.
        encoder: For a run with the user's encoder: a module of the same architecture, or "package.module:factory".
            A copy of it gets the saved weights. The file holds no code, and no name in it is ever imported.

    Attributes:
        task: "classification" or "regression".
        classes: The class names, in the order of the logits. Empty for regression.
        domains: The domain names, in the order of the domain indices.
        requires_domain: Whether predictions depend on each input's domain.
        preparation: The preprocessor; `preparation.rows(source)[1]` gives the inputs that `module()` takes.
    """

    def __init__(
        self,
        directory: str | Path | SavedModel,
        device: str | torch.device = "cpu",
        *,
        encoder: nn.Module | str | None = None,
    ) -> None:
        saved = directory if isinstance(directory, dict) else load_model(Path(directory) / MODEL_FILE)
        self.device = torch.device(device)
        self.inputs = Inputs(**saved["inputs"])
        self.preparation = load_preprocessor(saved["preparation"])
        entry = _get_saved_entry(saved["method"], saved["version"], self.inputs.kind)
        spec = import_spec(saved, entry.method)
        self.task = "regression" if isinstance(spec.target, RegressionTarget) else "classification"
        self.classes: list[str] = list(saved["classes"][: spec.class_count])
        self.domains: list[str] = saved["domains"]
        self.requires_domain = not entry.supports_generalization

        user_encoder = _resolve_user_encoder(self.inputs, encoder)
        config = entry.method.Config(**saved["settings"])
        self.frozen: nn.Module = nn.Identity()
        with torch.random.fork_rng(devices=[]):
            self.method = build_method(entry, config, spec, self.inputs, user_encoder=user_encoder)
            if self.inputs.kind == catalog.FROZEN:
                network_spec = self.inputs.get_network_spec(config.amp, user_encoder)
                self.frozen = network_spec.build_encoder(pretrained=False).module
                _load_weights(self.frozen, saved["frozen_weights"])
        _load_weights(self.method, saved["weights"], strict=not saved.get("partial_weights"))
        self.method.to(self.device).eval()
        self.frozen.to(self.device).eval()

    @functools.cached_property
    @torch.no_grad()
    def feature_dim(self) -> int:
        """The width of the result of `compute_features`."""
        inputs = self.inputs
        if inputs.features is not None:
            x = torch.zeros(1, 1, inputs.features)
        elif inputs.encoder:
            x = torch.zeros(1, 1, *inputs.row_shape, dtype=inputs.row_dtype)
        else:
            x = torch.zeros(1, 1, 3, inputs.image_size, inputs.image_size)
        return self.method.encode(x.to(self.device), torch.zeros(1, 1, dtype=torch.long, device=self.device)).shape[-1]

    def module(self) -> nn.Module:
        """Return a copy of the whole model as a `Network` without mixed precision, which `torch.export` accepts."""
        network = encoders.copy_module(Network(self.frozen, self.method, self.requires_domain)).eval()
        for submodule in network.modules():
            if isinstance(submodule, backbones.Backbone):
                submodule.amp = False
        return network

    @torch.no_grad()
    def predict(self, source: Any, domain: DomainArgument = None) -> Predictions | RegressionPredictions:
        """Predict every input of `source`.

        Args:
            source: A file, a directory of images, a data frame, an array, a tensor, PIL images or a `Dataset`.
            domain: The domain of all inputs, or of each. By default it comes from the domain columns or directories.
                An adaptation model adapts to a domain that is not in `domains` from the inputs of this call.
        """
        names, x, domain_names = self.preparation.rows(source, domain)
        loader = self._build_loader(x)
        groups = self._group_by_domain(len(x), domain_names)
        outputs = torch.empty(len(x), self.method.spec.class_count)
        self._map_rows(self.method, loader, [group for group in groups if not group.is_unseen], outputs)
        for group in groups:
            if group.is_unseen:
                self._predict_unseen_domain(loader, group, outputs)
        decoded = self.method.spec.target.decode_outputs(outputs)
        if len(non_finite := (~decoded.isfinite()).nonzero()):
            name = names[int(non_finite[0, 0])]
            raise ValueError(f"the prediction for input {name} is not finite: check that input for huge values")
        if self.task == "regression":
            return RegressionPredictions(names, decoded)
        return Predictions(names, self.classes, decoded)

    @torch.no_grad()
    def compute_features(self, source: Any, domain: DomainArgument = None) -> Tensor:
        """Return the features that the method's predictor reads, [inputs, feature_dim]. See `predict`'s arguments."""
        _, x, domain_names = self.preparation.rows(source, domain)
        features = torch.empty(len(x), self.feature_dim)
        groups = self._group_by_domain(len(x), domain_names)
        try:
            self._map_rows(self.method.encode, self._build_loader(x), groups, features)
        except IndexError as error:
            if not (unseen := [group.name for group in groups if group.is_unseen]):
                raise
            raise ValueError(f"this model has no features for the unseen domains {format_names(unseen)}") from error
        return features

    def _build_loader(self, x: RowSource) -> InputLoader:
        return InputLoader(x, self.device, self.inputs.image_size, is_raw=self.inputs.encoder is not None)

    def _group_by_domain(self, row_count: int, domain_names: Sequence[str | None] | None) -> list[_DomainGroup]:
        rows_by_name: dict[str, list[int]] = {}
        for row, name in enumerate([""] * row_count if domain_names is None else domain_names):
            rows_by_name.setdefault(name or "", []).append(row)
        unseen_index = self.method.spec.domain_count
        if not self.requires_domain:
            return [_DomainGroup(name, torch.tensor(rows), unseen_index) for name, rows in rows_by_name.items()]
        if "" in rows_by_name:
            raise ValueError(
                f"each input needs a domain, and {len(rows_by_name[''])} of {row_count} have none: add the domain "
                f"column, or give --domain one of {format_names(self.domains)} or the name of a new domain"
            )
        indices = _find_domain_indices(list(rows_by_name), self.domains)
        return [
            _DomainGroup(name, torch.tensor(rows), indices.get(name, unseen_index), is_unseen=name not in indices)
            for name, rows in rows_by_name.items()
        ]

    def _map_rows(
        self,
        compute: Callable[[Tensor, Tensor], Tensor],
        loader: InputLoader,
        groups: Sequence[_DomainGroup],
        outputs: Tensor,
    ) -> None:
        """Write `compute(x, domain)` for the rows of `groups` into those rows of `outputs`."""
        for batch in loader.iterate_batches([group.rows for group in groups], [group.index for group in groups]):
            outputs[batch.rows] = compute(self.frozen(batch.x), batch.domain).to(outputs)

    def _predict_unseen_domain(self, loader: InputLoader, group: _DomainGroup, outputs: Tensor) -> None:
        has_levels = isinstance(self.preparation, TabularPreprocessor) and len(self.preparation.domain_columns) > 1
        path = group.name.split("/") if has_levels else None
        if self.inputs.features is None:  # the inputs of a trained encoder may not fit in memory together
            for batch in loader.iterate_batches([group.rows], [group.index]):
                outputs[batch.rows.flatten()] = self.method.predict_unseen_domain(batch.x.flatten(0, 1), path).cpu()
            return
        x = loader.map_rows(lambda batch: self.frozen(batch.x), [group.rows], [group.index])
        outputs[group.rows] = self.method.predict_unseen_domain(x.to(self.device), path).to(outputs)


def _find_domain_indices(names: Sequence[str], domains: Sequence[str]) -> dict[str, int]:
    """Return the index into `domains` of each of `names` that is one, and log the others as new.

    A name that differs from a domain only by case is more likely a typo than a new domain, so `match_names` refuses it.
    """

    def normalize_spelling(name: str) -> str:
        return normalize_name(name).replace("_", " ").casefold()

    spellings = {normalize_spelling(domain) for domain in domains}
    known = [name for name in names if normalize_spelling(name) in spellings]
    indices = dict(zip(known, match_names(known, domains, "domain"), strict=True))
    if unseen := [name for name in names if name not in indices]:
        log.info("predicting %s as new domains; the model has %s", format_names(unseen), format_names(domains))
    return indices


def _get_saved_entry(name: str, version: int, kind: str) -> catalog.Entry:
    """Return the entry whose class loads the models that `version` of the method `name` saved for this `kind`."""
    entry = catalog.get_entry(name).for_kind(kind)
    if version > entry.method.version:
        raise UnsupportedFormatError(
            f"the model is from version {version} of {name}, and this one is {entry.method.version}: upgrade refimpl"
        )
    return dataclasses.replace(entry, method=entry.previous_versions.get(version, entry.method))


def _resolve_user_encoder(inputs: Inputs, encoder: nn.Module | str | None) -> nn.Module | None:
    if inputs.encoder and encoder is None:
        raise ValueError(
            f"this model was trained with the encoder {inputs.encoder!r}, whose code a model file does not hold: "
            "pass encoder= (a module of that architecture) or --encoder package.module:factory"
        )
    if encoder is not None and not inputs.encoder:
        raise ValueError("encoder must be None, because this model was trained without one")
    return encoders.import_encoder(encoder) if isinstance(encoder, str) else encoder


def _load_weights(module: nn.Module, weights: dict[str, Any], strict: bool = True) -> None:
    try:
        module.load_state_dict(weights, strict=strict)
    except RuntimeError as error:
        raise ValueError(f"the saved weights do not fit the method or its encoder: {error}") from None
