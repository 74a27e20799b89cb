"""Descriptions of encoders. Each builds a module that maps inputs [blocks, n, ...] to features [blocks, n, width]."""

import contextlib
import copy
import inspect
import pkgutil
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..common.files import compute_digest
from . import backbones
from .networks import Standardize, build_mlp


class Encoder(NamedTuple):
    """A built encoder and its output width: the first two arguments of a `Method`."""

    module: nn.Module
    width: int


class EncoderSpec(Protocol):
    """Everything needed to build an encoder."""

    def build_encoder(self, *, pretrained: bool = True) -> Encoder:
        """Build a new encoder on the CPU. With `pretrained=False` no weights are read: a saved model supplies them."""


@dataclass(frozen=True, eq=False)
class StandardizerSpec:
    """Standardised features, for a method that builds its own networks.

    Args:
        mean: The mean of each feature, [features].
        std: The standard deviation of each feature, [features].
    """

    mean: Tensor
    std: Tensor

    def build_encoder(self, *, pretrained: bool = True) -> Encoder:
        return Encoder(Standardize(self.mean, self.std), len(self.mean))


@dataclass(frozen=True, eq=False)
class LinearEncoderSpec(StandardizerSpec):
    """Standardisation and one linear layer that starts as the identity, for a frozen backbone's features."""

    def build_encoder(self, *, pretrained: bool = True) -> Encoder:
        standardize, width = super().build_encoder()
        layer = nn.Linear(width, width, bias=False)
        nn.init.eye_(layer.weight)
        return Encoder(nn.Sequential(standardize, layer), width)


@dataclass(frozen=True, eq=False)
class MLPEncoderSpec(StandardizerSpec):
    """Standardisation and two hidden layers of `width` units, for tables."""

    width: int

    def build_encoder(self, *, pretrained: bool = True) -> Encoder:
        standardize, feature_count = super().build_encoder()
        layers = build_mlp(feature_count, self.width, self.width, last_relu=True)
        return Encoder(nn.Sequential(standardize, layers), self.width)


@dataclass(frozen=True)
class ImageEncoderSpec:
    """An image backbone for pixels in [0, 1].

    Args:
        backbone: A timm model name, a weights file, or "small-cnn".
        image_size: The height and width of the input.
        amp: Run in bfloat16 where the hardware supports it.
    """

    backbone: str
    image_size: int
    amp: bool = True

    def build_encoder(self, *, pretrained: bool = True) -> Encoder:
        network = backbones.build_network(self.backbone, self.image_size, pretrained=pretrained)
        normalize = Standardize(torch.tensor(network.mean).view(3, 1, 1), torch.tensor(network.std).view(3, 1, 1))
        return Encoder(nn.Sequential(normalize, backbones.Backbone(network.module, self.amp)), network.width)

    def compute_fingerprint(self) -> str:
        """Return a string that changes whenever the pretrained weights do."""
        return backbones.compute_weights_id(self.backbone)


class UserEncoder(nn.Module):
    """Adapts a module from [N, *input_shape] to [N, width] to inputs with any leading dimensions.

    Floating-point inputs are cast to the dtype of the module's weights, and other inputs pass unchanged.
    The features are float32, like the layers that read them.
    """

    def __init__(self, module: nn.Module, input_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.module = module
        self.input_shape = input_shape
        float_dtypes = (parameter.dtype for parameter in module.parameters() if parameter.is_floating_point())
        self.float_dtype = next(float_dtypes, torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        batch_shape = x.shape[: x.dim() - len(self.input_shape)]
        rows = x.flatten(0, len(batch_shape) - 1)
        if rows.is_floating_point():
            rows = rows.to(self.float_dtype)
        features = self.module(rows)
        if not isinstance(features, Tensor) or features.dim() != 2 or features.shape[0] != rows.shape[0]:
            actual = f"shape {list(features.shape)}" if isinstance(features, Tensor) else type(features).__name__
            raise ValueError(
                f"encoder must return a tensor of shape [{rows.shape[0]}, width] "
                f"for an input of shape {list(rows.shape)}, got {actual}"
            )
        return features.float().unflatten(0, batch_shape)


@dataclass(frozen=True, eq=False)
class UserEncoderSpec:
    """The user's own module, which is copied and never modified.

    Args:
        module: Maps [N, *input_shape] to [N, width].
        input_shape: The shape of one row.
        input_dtype: The dtype of the rows.
    """

    module: nn.Module
    input_shape: tuple[int, ...]
    input_dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if not isinstance(self.module, nn.Module):
            raise TypeError(f"encoder must be a torch.nn.Module, got {type(self.module).__name__}")

    def build_encoder(self, *, pretrained: bool = True) -> Encoder:
        encoder = UserEncoder(copy_module(self.module).cpu(), tuple(self.input_shape))
        for layer in encoder.modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                layer.sparse = False  # Adam requires dense gradients
        example = torch.zeros(2, *self.input_shape, dtype=self.input_dtype)
        try:
            with torch.no_grad():
                width = encoder.eval()(example).shape[1]  # evaluation mode leaves batch norm statistics unchanged
        except (RuntimeError, IndexError, TypeError) as error:
            raise ValueError(
                f"encoder failed on an input of shape {list(example.shape)} and dtype {example.dtype}: {error}"
            ) from error
        return Encoder(encoder.train(), width)

    def compute_fingerprint(self) -> str:
        """Return a digest of the module's structure, source code, weights and frozen parameters."""
        parts: list[object] = [repr(self.module)]
        for layer_type in dict.fromkeys(type(layer) for layer in self.module.modules()):
            if not layer_type.__module__.startswith("torch."):
                with contextlib.suppress(OSError, TypeError):  # a class defined at a prompt has no source file
                    parts.append(inspect.getsource(layer_type))
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
                content = tensor.detach().cpu().flatten().contiguous().view(torch.uint8)
                parts += [name, tensor.requires_grad, content.numpy().data]
        return compute_digest(*parts)


def copy_module(module: nn.Module) -> nn.Module:
    """Return a deep copy of `module`, even if it holds results of a forward pass, as `weight_norm` layers do."""
    attributes = (value for submodule in module.modules() for value in vars(submodule).values())
    non_leaf_tensors = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in non_leaf_tensors})


def import_encoder(reference: str, seed: int = 0) -> nn.Module:
    """Call the factory that `reference` names, as "package.module:factory", with torch's generator set to `seed`."""
    if ":" not in reference:
        raise ValueError(f"encoder must have the form 'package.module:factory', got {reference!r}")
    with torch.random.fork_rng(devices=[]):
        try:
            factory = pkgutil.resolve_name(reference)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"cannot import encoder {reference!r}: {error}") from error
        if isinstance(factory, nn.Module) or not callable(factory):
            raise ValueError(f"encoder {reference!r} must be a function or a class, got a {type(factory).__name__}")
        torch.default_generator.manual_seed(seed)
        try:
            module = factory()
        except TypeError as error:
            raise ValueError(f"calling encoder {reference!r} without arguments failed: {error}") from error
    if not isinstance(module, nn.Module):
        raise ValueError(f"encoder {reference!r} must return a torch.nn.Module, got {type(module).__name__}")
    return module
