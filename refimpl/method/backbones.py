"""Pretrained image networks."""

__lazy_modules__ = ["huggingface_hub", "timm"]

import contextlib
import copy
import functools
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import huggingface_hub
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..common.files import compute_digest
from .weights import load_weights

PAPER_BACKBONE = "resnet18.tv_in1k"
DEFAULT_FROZEN_BACKBONE = "vit_base_patch32_clip_quickgelu_224.openai"  # CLIP, for the user's own images
SMALL_CNN = "small-cnn"  # trained from scratch, for generated data
WEIGHTS_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors", ".ckpt", ".tar")
# The CLIP repository's only safetensors file, which timm would pass over for a pickle. It also holds the text encoder.
CLIP_REPOSITORY = "timm/vit_base_patch32_clip_224.openai"
CLIP_FILENAME = "open_clip_model.safetensors"
CLIP_FILE_BYTES = 605_000_000
BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class ImageNetwork(NamedTuple):
    """A module from normalised images [N, 3, size, size] to [N, width], and each channel's normalisation."""

    module: nn.Module
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


class FoldedConv(nn.Module):
    """A convolution and a batch norm with frozen statistics, computed as one convolution.

    The norm's scale and shift still train. Folding them into the weights saves its passes over the activations.
    """

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.conv = conv
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        norm = self.norm
        assert norm.running_var is not None and norm.running_mean is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        weight = conv.weight * scale.view(-1, 1, 1, 1)
        bias = norm.bias - norm.running_mean * scale
        return F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


class Backbone(nn.Module):
    """Runs an image network on [blocks, n, channels, size, size], in channels-last layout.

    Args:
        net: A module that takes [N, channels, size, size].
        amp: Run in bfloat16 where the hardware supports it.
        freeze_batch_norms: Keep the pretrained statistics in training, because a batch mixes domains.
    """

    def __init__(self, net: nn.Module, amp: bool, freeze_batch_norms: bool = True) -> None:
        super().__init__()
        self.net = net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.amp = amp
        self.freeze_batch_norms = freeze_batch_norms

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_batch_norms:
            for module in self.modules():
                if isinstance(module, BATCH_NORM_TYPES):
                    module.eval()
        return self

    def forward(self, x: Tensor) -> Tensor:
        images = x.flatten(0, 1).contiguous(memory_format=torch.channels_last)
        # Tiny images shrink to one pixel, where a strided bfloat16 convolution returns an uninitialised gradient.
        is_too_small = self.training and x.shape[-1] <= 16
        precision: contextlib.AbstractContextManager = contextlib.nullcontext()
        if self.amp and has_bfloat16(x.device) and not is_too_small:
            # No weight cache: MLDG and Transfer change the weights within one step.
            precision = torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False)
        with precision:
            features = self.net(images)
        return features.to(x.dtype).unflatten(0, x.shape[:2])


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def build_network(backbone: str, image_size: int, *, pretrained: bool = True) -> ImageNetwork:
    """Build a new copy of `backbone`, which is a timm name, a weights file or "small-cnn", without its classifier."""
    if backbone == SMALL_CNN:
        return _build_small_cnn()
    weights_id = compute_weights_id(backbone) if pretrained else None
    model = copy.deepcopy(_load_timm_model(backbone, image_size, weights_id))
    width = getattr(model, "head_hidden_size", model.num_features)
    return ImageNetwork(model, width, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])


def validate_backbone(backbone: str, image_size: int) -> None:
    """Raise ValueError for an unknown `backbone` or a weights file that does not match. Downloads nothing."""
    if is_weights_file(backbone):
        _load_timm_model(backbone, image_size, compute_weights_id(backbone))
    elif backbone != SMALL_CNN and not _get_pretrained_config(backbone).has_weights:
        raise ValueError(
            f"timm has no pretrained weights for {backbone}: pass a file named {backbone}.pth as --backbone"
        )


def get_download_size(backbone: str) -> int:
    """Return the approximate number of bytes that building the pretrained `backbone` downloads. Downloads nothing."""
    if backbone == SMALL_CNN or is_weights_file(backbone):
        return 0
    config = _get_pretrained_config(backbone)
    if config.hf_hub_id:
        for filename in (CLIP_FILENAME, "model.safetensors", config.hf_hub_filename or "pytorch_model.bin"):
            if isinstance(huggingface_hub.try_to_load_from_cache(config.hf_hub_id, filename), str):
                return 0
    if config.hf_hub_id == CLIP_REPOSITORY:
        return CLIP_FILE_BYTES
    with torch.device("meta"):
        return sum(parameter.nbytes for parameter in timm.create_model(backbone).parameters())


def is_weights_file(backbone: str) -> bool:
    """Return whether `backbone` names a file rather than a model."""
    return Path(backbone).suffix.lower() in WEIGHTS_SUFFIXES


def compute_weights_id(backbone: str) -> str:
    """Return a string that changes whenever the weights of `backbone` do."""
    if not is_weights_file(backbone):
        return backbone
    if not Path(backbone).is_file():
        raise ValueError(f"there is no weights file {backbone}")
    return compute_digest(Path(backbone).read_bytes(), _get_architecture(backbone))


def _get_architecture(backbone: str) -> str:
    """Return the timm model that `backbone` names, or that its file is named after."""
    if not is_weights_file(backbone):
        return backbone
    stem = Path(backbone.removesuffix(".tar")).stem
    return stem if timm.is_model(stem) else PAPER_BACKBONE


def _get_pretrained_config(name: str) -> "timm.models.PretrainedCfg":
    if not timm.is_model(name):
        raise ValueError(f"unknown backbone {name!r}: expected a timm name, a weights file or {SMALL_CNN}")
    try:
        return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:  # the model has no weights with that tag
        raise ValueError(f"unknown backbone {name!r}: {error}") from None


def _build_small_cnn() -> ImageNetwork:
    layers: list[nn.Module] = []
    for in_channels, out_channels, stride in [(3, 16, 1), (16, 32, 2), (32, 64, 2), (64, 128, 2)]:
        conv = nn.Conv2d(in_channels, out_channels, kernel_size=3, stride=stride, padding=1)
        nn.init.kaiming_normal_(conv.weight)
        layers += [conv, nn.ReLU(inplace=True)]
    module = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten())
    return ImageNetwork(module, width=128, mean=(0.5, 0.5, 0.5), std=(0.25, 0.25, 0.25))


@functools.lru_cache(maxsize=1)  # the runs of a sweep start from the same weights
def _load_timm_model(backbone: str, image_size: int, weights_id: str | None) -> Any:
    """Create the timm model. With `weights_id=None` its weights are random, for a saved model to replace."""
    architecture = _get_architecture(backbone)
    from_file = is_weights_file(backbone)
    from_hub = weights_id is not None and not from_file
    options: dict[str, Any] = {"num_classes": 0}
    config = _get_pretrained_config(architecture)
    if config.fixed_input_size:
        options["img_size"] = image_size
    if config.hf_hub_id == CLIP_REPOSITORY:
        options["pretrained_cfg_overlay"] = {"hf_hub_filename": CLIP_FILENAME}
    with torch.random.fork_rng(devices=[]):  # a run's random numbers must not depend on whether this call is cached
        try:
            model = timm.create_model(architecture, pretrained=from_hub, **options)
        except Exception as error:
            raise ValueError(
                f"could not load the weights of {backbone} ({error}); without a network, pass a file as --backbone"
            ) from error
    if weights_id is not None and from_file:
        load_weights(model, Path(backbone))
    if weights_id is not None:
        _validate_image_size(model, backbone, image_size)
    if type(model) is timm.models.ResNet:
        _fold_batch_norms(model)
        _pool_before_relu(model)
    return model


def _validate_image_size(model: Any, backbone: str, image_size: int) -> None:
    native_size = model.pretrained_cfg["input_size"][-1]
    if image_size == native_size:
        return
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, image_size, image_size))
    except (AssertionError, RuntimeError) as error:
        raise ValueError(
            f"backbone {backbone} does not accept image_size={image_size}: pass --image-size {native_size}"
        ) from error
    model.train()


def _fold_batch_norms(resnet: nn.Module) -> None:
    """Replace each convolution that a batch norm follows by a `FoldedConv`, in place."""
    for block in list(resnet.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(block.named_children())):
            if type(conv) is nn.Conv2d and conv.bias is None and type(norm) is nn.BatchNorm2d:
                setattr(block, conv_name, FoldedConv(conv, norm))
                setattr(block, norm_name, nn.Identity())


def _pool_before_relu(resnet: nn.Module) -> None:
    """Swap the stem's ReLU and max pooling, in place. They commute, and the ReLU then has a quarter of the work."""
    if isinstance(resnet.maxpool, nn.MaxPool2d):
        resnet.act1 = resnet.maxpool
        resnet.maxpool = nn.ReLU()
