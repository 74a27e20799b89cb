"""ARM's context network, which appends a summary of several inputs of a domain to each of them as a channel."""

import torch
from torch import Tensor, nn

from .backbones import Backbone
from .encoders import UserEncoder

GROUP_SIZE = 8  # consecutive rows of a block that share a context
CONV_TYPES = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class ImageContext(Backbone):
    """Appends the context channel to images [blocks, n, 3, size, size], in a backbone's layout and precision."""

    def forward(self, x: Tensor) -> Tensor:
        return _append_group_means(x, super().forward(x))


class UserContext(nn.Module):
    """Appends the context channel that `net` computes to inputs [blocks, n, channels, ...]."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        return _append_group_means(x, self.net(x.flatten(0, 1).float()).unflatten(0, x.shape[:2]))


def prepend_context_network(encoder: nn.Module, *, amp: bool, trainable: bool) -> nn.Module:
    """Return `encoder` behind a context network. Its first convolution gains an input channel, in place.

    Args:
        encoder: An image encoder, or a `UserEncoder` that starts with a convolution.
        amp: Run the context network of an image encoder in bfloat16 where the hardware supports it.
        trainable: Whether the context network's parameters require gradients.
    """
    if not isinstance(encoder, UserEncoder):
        normalize, backbone = encoder.children()
        _add_input_channel(backbone)
        context = ImageContext(_build_context_layers(3, spatial_dims=2), amp, freeze_batch_norms=False)
        return nn.Sequential(normalize, context.requires_grad_(trainable), backbone)
    try:
        channel_count, *spatial_shape = encoder.input_shape
        _add_input_channel(encoder)
        layers = _build_context_layers(channel_count, len(spatial_shape))
        result = nn.Sequential(UserContext(layers).requires_grad_(trainable), encoder)
        with torch.no_grad():
            result.eval()(torch.zeros(1, 2, *encoder.input_shape))
    except (StopIteration, RuntimeError, ValueError, IndexError) as error:
        raise ValueError(
            "ARM adds an input channel, so it requires rows of shape [channels, ...] and an encoder that starts with "
            f"a convolution, got rows of shape {list(encoder.input_shape)} and a {type(encoder.module).__name__}"
        ) from error
    return result.train()


def _add_input_channel(encoder: nn.Module) -> None:
    """Give the first convolution one more input channel, whose weights copy those of its first channel."""
    conv = next(module for module in encoder.modules() if isinstance(module, CONV_TYPES))
    weight = torch.cat([conv.weight, conv.weight[:, :1]], 1).detach()
    conv.weight = nn.Parameter(weight, conv.weight.requires_grad)


def _build_context_layers(channel_count: int, spatial_dims: int) -> nn.Module:
    conv_type = CONV_TYPES[spatial_dims - 1]
    norm_type = NORM_TYPES[spatial_dims - 1]
    layers: list[nn.Module] = []
    for in_channels in (channel_count, 64):
        layers += [conv_type(in_channels, 64, 5, padding=2), norm_type(64), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, conv_type(64, 1, 5, padding=2))


def _append_group_means(x: Tensor, context: Tensor) -> Tensor:
    means = [group.mean(1, keepdim=True).expand_as(group) for group in context.split(GROUP_SIZE, dim=1)]
    return torch.cat([x, torch.cat(means, 1)], 2)
