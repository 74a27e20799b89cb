"""Building a method with the encoder that its inputs need, for training or for saved weights."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import catalog
from ..method import BaseConfig, Method, Spec, encoders


@dataclass(frozen=True)
class Inputs:
    """What a model reads. A model file stores these fields as `schema.INPUTS_KEYS`.

    Attributes:
        kind: One of `catalog.KINDS`.
        adapts: Whether the run belongs to the adaptation family.
        features: The number of features that the method receives, or None if it trains a backbone or user's encoder.
        backbone: The image backbone, if any.
        image_size: The side of the images that the network takes, or 0 if the inputs are not images.
        side: The side at which image files are decoded.
        encoder: The name of the user's encoder, if any. It appears in messages, and is never imported.
        row_shape: The shape of one input row of the user's encoder.
        row_dtype: Its dtype.
    """

    kind: str
    adapts: bool = False
    features: int | None = None
    backbone: str | None = None
    image_size: int = 0
    side: int = 0
    encoder: str | None = None
    row_shape: tuple[int, ...] = ()
    row_dtype: torch.dtype = torch.float32

    def get_network_spec(self, amp: bool, user_encoder: nn.Module | None = None) -> encoders.EncoderSpec:
        """Return the spec of the network that reads the inputs: `user_encoder`, or the backbone with `amp`."""
        if user_encoder is not None:
            return encoders.UserEncoderSpec(user_encoder, self.row_shape, self.row_dtype)
        assert self.backbone
        return encoders.ImageEncoderSpec(self.backbone, self.image_size, amp)


def build_method(
    entry: catalog.Entry,
    config: BaseConfig,
    spec: Spec,
    inputs: Inputs,
    *,
    moments: tuple[Tensor, Tensor] | None = None,
    user_encoder: nn.Module | None = None,
    pretrained: bool = False,
) -> Method:
    """Return an untrained method on the CPU.

    Args:
        entry: The method's entry for `inputs.kind`.
        config: Its config.
        spec: Its task.
        inputs: What it reads.
        moments: The mean and standard deviation of each feature, both [features]. None where saved weights follow.
        user_encoder: The module that `inputs.encoder` names. It is copied.
        pretrained: Whether to load a backbone's pretrained weights.
    """
    encoder_spec: encoders.EncoderSpec
    if inputs.features is None:
        encoder_spec = inputs.get_network_spec(config.amp, user_encoder)
    else:
        mean, std = moments or (torch.zeros(inputs.features), torch.ones(inputs.features))
        if inputs.adapts or entry.reads == catalog.FEATURES:
            encoder_spec = encoders.StandardizerSpec(mean, std)
        elif inputs.kind == catalog.FROZEN:
            encoder_spec = encoders.LinearEncoderSpec(mean, std)
        else:
            encoder_spec = encoders.MLPEncoderSpec(mean, std, config.width)
    encoder, width = encoder_spec.build_encoder(pretrained=pretrained)
    return entry.method(encoder, width, spec, config)
