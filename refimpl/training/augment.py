"""Image augmentation, one batch at a time, on the batch's device.

Random parameters come from a CPU generator, so a seed gives the same batch on every device. The transform consists of
gathers and elementwise operations on colour planes, which `torch.compile` fuses into a few passes over the pixels.
"""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from .devices import copy_to_device

log = logging.getLogger(__name__)

LUMA_WEIGHTS = (0.2989, 0.587, 0.114)
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
CONTRAST_SLOT = 2  # of the blend slots on each side of the hue shift, only this one reads the image's mean
SLOT_COUNT = 5
MIN_COMPILED_PIXELS = 1 << 20  # per batch; below this, compilation costs more than a run gains
MAX_DENSE_SIDE = 64  # up to this image side, resizing by a matrix product is faster than by gathers
CPU_CHUNK_PIXELS = 1 << 17  # the planes of one chunk stay in the CPU's cache

type Planes = Sequence[Tensor]  # red, green and blue, each [n, size, size]


class Augmentation(NamedTuple):
    """The random parameters of `n` images.

    Attributes:
        boxes: Crop boxes as fractions of the image, [n, (start, extent), (vertical, horizontal)].
        is_flipped: Whether to mirror horizontally, [n].
        factors: The brightness, contrast and saturation factors, [n, 3].
        hue_shift: In turns, [n].
        order: Each image's permutation of BRIGHTNESS, CONTRAST, SATURATION and HUE, [n, 4].
        is_grayscale: Whether to drop the colour at the end, [n].
    """

    boxes: Tensor
    is_flipped: Tensor
    factors: Tensor
    hue_shift: Tensor
    order: Tensor
    is_grayscale: Tensor


def resize_images(pixels: Tensor, size: int) -> Tensor:
    """Resize uint8 `pixels` [n, 3, side, side] to floats in [0, 1], [n, 3, size, size], as evaluation does."""
    return F.interpolate(pixels / 255, (size, size), mode="bilinear", antialias=True)


def augment_images(pixels: Tensor, aspect: Tensor, size: int, generator: Generator) -> Tensor:
    """Apply the paper's recipe: a random crop, a flip, colour jitter in a random order, and grayscale.

    Args:
        pixels: uint8 images, [n, 3, side, side].
        aspect: Each image's width over its height before it was made square, [n], on the CPU.
        size: The height and width of the result.
        generator: A CPU generator.

    Returns:
        Floats in [0, 1], [n, 3, size, size], on the device of `pixels`.
    """
    return apply_augmentation(pixels, sample_augmentation(aspect, generator), size)


def sample_augmentation(aspect: Tensor, generator: Generator) -> Augmentation:
    """Sample the parameters of the paper's recipe for images of the aspect ratios `aspect` [n]."""
    count = len(aspect)
    is_flipped, is_grayscale = torch.rand(2, count, generator=generator) < torch.tensor([[0.5], [0.1]])
    return Augmentation(
        boxes=_sample_boxes(aspect, generator),
        is_flipped=is_flipped,
        factors=0.7 + 0.6 * torch.rand(count, 3, generator=generator),
        hue_shift=0.6 * torch.rand(count, generator=generator) - 0.3,
        order=torch.rand(count, 4, generator=generator).argsort(1),
        is_grayscale=is_grayscale,
    )


def _sample_boxes(aspect: Tensor, generator: Generator) -> Tensor:
    """Sample as torchvision's RandomResizedCrop does: the first of ten attempts that fits, or else a centre crop."""
    count = len(aspect)
    area = 0.7 + 0.3 * torch.rand(count, 10, generator=generator)
    ratio = torch.exp(math.log(4 / 3) * (2 * torch.rand(count, 10, generator=generator) - 1)) / aspect[:, None]
    attempts = torch.stack([area / ratio, area * ratio], -1).sqrt()
    has_fit, first_fit = (attempts <= 1).all(-1).max(1)
    center_ratio = aspect.clamp(3 / 4, 4 / 3) / aspect
    center_extent = torch.stack([1 / center_ratio, center_ratio], -1).clamp(max=1)
    extent = torch.where(has_fit[:, None], attempts[torch.arange(count), first_fit], center_extent)
    start = (1 - extent) * torch.where(has_fit[:, None], torch.rand(count, 2, generator=generator), 0.5)
    return torch.stack([start, extent], 1)


def apply_augmentation(pixels: Tensor, augmentation: Augmentation, size: int) -> Tensor:
    """Transform uint8 `pixels` [n, 3, side, side] to floats [n, 3, size, size], with one transfer to the device."""
    parameters = copy_to_device(pack_parameters(augmentation), pixels.device)
    if pixels.is_cpu:
        chunk_size = max(1, CPU_CHUNK_PIXELS * torch.get_num_threads() // size**2)
        chunks = zip(pixels.split(chunk_size), parameters.split(chunk_size), strict=True)
        return torch.cat([transform_images(*chunk, size) for chunk in chunks])
    if pixels.is_cuda and len(pixels) * size**2 >= MIN_COMPILED_PIXELS:
        return _transform_compiled(pixels, parameters, size)
    return transform_images(pixels, parameters, size)


def pack_parameters(augmentation: Augmentation) -> Tensor:
    """Return the input of `transform_images`: one row of floats per image.

    Brightness, contrast and saturation each blend an image with a reference: black, its mean luma, or its luma. So
    images with different orders share SLOT_COUNT blends before the hue shift and as many after it. Contrast takes
    CONTRAST_SLOT, its neighbours in the order take the adjacent slots, and the other slots are the identity.
    """
    position = augmentation.order.argsort(1)
    is_after_hue = position[:, :HUE] > position[:, HUE, None]
    is_beside_contrast = is_after_hue == is_after_hue[:, CONTRAST, None]
    anchor = torch.where(is_beside_contrast, position[:, CONTRAST, None], position[:, HUE, None])
    slot = SLOT_COUNT * is_after_hue + CONTRAST_SLOT + position[:, :HUE] - anchor

    factors = augmentation.factors
    blends = torch.zeros(len(factors), 3, 2 * SLOT_COUNT)  # the weights of the image, its luma and its mean luma
    blends[:, 0].fill_(1).scatter_(1, slot, factors)
    blends[:, 1].scatter_(1, slot[:, SATURATION, None], 1 - factors[:, SATURATION, None])
    blends[:, 2].scatter_(1, slot[:, CONTRAST, None], 1 - factors[:, CONTRAST, None])
    scalars = torch.stack([augmentation.is_flipped, augmentation.hue_shift, augmentation.is_grayscale], 1)
    return torch.cat([augmentation.boxes.flatten(1), scalars, blends.flatten(1)], 1)


def transform_images(pixels: Tensor, parameters: Tensor, size: int) -> Tensor:
    """Transform uint8 `pixels` [n, 3, side, side] by the result of `pack_parameters`, to floats [n, 3, size, size]."""
    top, left, height, width, is_flipped, hue_shift, is_grayscale = parameters[:, :7, None, None].unbind(1)
    blends_before, blends_after = parameters[:, 7:].unflatten(1, (3, 2, SLOT_COUNT))[..., None, None].unbind(2)

    centers = (torch.arange(size, device=pixels.device) + 0.5) / size
    images = _resample_axis(pixels, 2, top, height, centers)
    images = _resample_axis(images, 3, left, width, torch.where(is_flipped > 0, centers.flip(0), centers))

    planes = _blend_colors((images / 255).unbind(1), blends_before)
    planes = _blend_colors(_shift_hue(planes, hue_shift), blends_after)
    luma = _compute_luma(planes)
    return torch.stack([plane.lerp(luma, is_grayscale) for plane in planes], 1)


def _resample_axis(images: Tensor, dim: int, start: Tensor, extent: Tensor, centers: Tensor) -> Tensor:
    """Crop and resize axis `dim` (2 or 3) of `images` [n, 3, height, width] with an antialiased bilinear filter.

    `start` and `extent` [n, 1, 1] are fractions of the axis, and `centers` [..., size] are fractions of the crop.
    """
    side = images.shape[dim]
    size = centers.shape[-1]
    start = start * side
    extent = extent * side
    center = start + extent * centers
    radius = (extent / size).clamp(min=1)
    is_dense = side <= MAX_DENSE_SIDE
    tap_count = side if is_dense else max(2, math.ceil(2 * side / size))
    first_tap = 0 if is_dense else (center - radius + 0.5).floor()
    taps = first_tap + torch.arange(tap_count, device=images.device, dtype=center.dtype)[:, None]
    is_inside = (taps + 1 > start) & (taps < (start + extent).clamp(max=side))
    weights = (1 - (taps + 0.5 - center).abs() / radius).clamp_(min=0).masked_fill_(~is_inside, 0)  # [n, taps, size]
    weights = weights / weights.sum(1, keepdim=True)
    if is_dense:
        return weights.mT[:, None] @ images.float() if dim == 2 else images @ weights[:, None]

    output_shape = [*images.shape[:dim], size, *images.shape[dim + 1 :]]
    other_dim = 5 - dim
    indices = taps.long().clamp(0, side - 1)[:, None].unsqueeze(other_dim + 1)
    weights = weights[:, None].unsqueeze(other_dim + 1)
    result = weights[:, :, 0] * images.gather(dim, indices[:, :, 0].expand(output_shape))
    for tap in range(1, tap_count):
        result = result.addcmul_(weights[:, :, tap], images.gather(dim, indices[:, :, tap].expand(output_shape)))
    return result


def _compute_luma(planes: Planes) -> Tensor:
    red, green, blue = planes
    return (LUMA_WEIGHTS[0] * red).add_(green, alpha=LUMA_WEIGHTS[1]).add_(blue, alpha=LUMA_WEIGHTS[2])


def _blend_colors(planes: Planes, blends: Tensor) -> Planes:
    """Apply the blends [n, (image, luma, mean luma), SLOT_COUNT, 1, 1] in order."""
    for slot in range(SLOT_COUNT):
        image_weight, luma_weight, mean_weight = blends[:, :, slot].unbind(1)
        luma = _compute_luma(planes)
        reference = luma_weight * luma
        if slot == CONTRAST_SLOT:
            reference += mean_weight * luma.mean((1, 2), keepdim=True)
        planes = [torch.addcmul(reference, image_weight, plane).clamp_(0, 1) for plane in planes]
    return planes


def _shift_hue(planes: Planes, turns: Tensor) -> Planes:
    red, green, blue = planes
    value = torch.maximum(torch.maximum(red, green), blue)
    chroma = value - torch.minimum(torch.minimum(red, green), blue)
    hue = torch.where(value == green, (blue - red).add_(chroma, alpha=2), (red - green).add_(chroma, alpha=4))
    hue = torch.where(value == red, green - blue, hue)
    hue = hue / chroma.clamp(min=1e-12) + 6 * turns  # in sixths of a turn
    shifted = []
    for channel_hue in (0, 2, 4):  # a channel is full within one sixth of its own hue, and fades over the next sixth
        offset = hue - channel_hue
        fade = offset.sub_((offset / 6).round_(), alpha=6).abs_().sub_(1).clamp_(0, 1)
        shifted.append(torch.addcmul(value, chroma, fade, value=-1))
    return shifted


class CompiledFunction:
    """Calls a function through `torch.compile`, or eagerly from the first time that compilation fails."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function

    @functools.cached_property
    def implementation(self) -> Callable[..., Tensor]:
        # A pool of compile workers takes longer to start than these few kernels take to compile.
        return torch.compile(self.function, fullgraph=True, options={"compile_threads": 1})

    def __call__(self, *arguments: object) -> Tensor:
        try:
            return self.implementation(*arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton or a C compiler may be missing, and the exception types are private
            result = self.function(*arguments)
            log.warning("%s runs without torch.compile: %s", self.function.__name__, str(error).split("\n")[0])
            self.implementation = self.function
            return result


_transform_compiled = CompiledFunction(transform_images)


def stylize_images(images: Tensor, restyle: float, outline: float, generator: Generator) -> Tensor:
    """Change the style of random subsets of `images` [n, 3, size, size], in place.

    The subsets' sizes vary from step to step, so both convolutions are depthwise: cuDNN would otherwise run its
    autotuner, which synchronises the device, for each new size.

    Args:
        images: Floats in [0, 1].
        restyle: The probability that an image is blended with a random convolution of itself.
        outline: The probability that an image is then replaced by its edges.
        generator: A CPU generator.
    """
    for probability, transform in ((restyle, _apply_random_filter), (outline, _draw_edges)):
        selected = (torch.rand(len(images), generator=generator) < probability).nonzero().flatten()
        if len(selected):
            selected = copy_to_device(selected, images.device)
            images.index_copy_(0, selected, transform(images.index_select(0, selected), generator))
    return images


def _convolve_depthwise(images: Tensor, kernels: Tensor) -> Tensor:
    """Filter `images` [n, c, h, w] by `kernels` [n, c, filters, 3, 3], to [n, c, filters, h, w]."""
    planes = F.pad(images, [1] * 4, "replicate").flatten(0, 1)
    filtered = F.conv2d(planes, copy_to_device(kernels.reshape(-1, 1, 3, 3), images.device), groups=len(planes))
    return filtered.unflatten(0, kernels.shape[:3])


def _apply_random_filter(images: Tensor, generator: Generator) -> Tensor:
    kernels = torch.randn(len(images), 3, 3, 3, 3, generator=generator)  # [n, output channel, input channel, 3, 3]
    filtered = _convolve_depthwise(images, kernels.transpose(1, 2)).sum(1)
    filtered -= filtered.mean((2, 3), keepdim=True)
    scale = images.std((1, 2, 3), keepdim=True) / filtered.std((1, 2, 3), keepdim=True).clamp(min=1e-6)
    weight = copy_to_device(torch.rand(len(images), 1, 1, 1, generator=generator), images.device)
    return images.lerp(torch.addcmul(images.mean((2, 3), keepdim=True), filtered, scale), weight).clamp_(0, 1)


def _draw_edges(images: Tensor, generator: Generator) -> Tensor:
    sobel = torch.outer(torch.tensor([1.0, 2, 1]), torch.tensor([-1.0, 0, 1]))
    kernels = torch.stack([sobel, sobel.T]).expand(len(images), 1, 2, 3, 3)
    magnitude = torch.hypot(*_convolve_depthwise(images.mean(1, keepdim=True), kernels).unbind(2))
    gain = copy_to_device(1 + 2 * torch.rand(len(images), 1, 1, 1, generator=generator), images.device)
    gain = gain / magnitude.amax((2, 3), keepdim=True).clamp(min=1e-6)
    return (1 - gain * magnitude).clamp_(min=0).expand_as(images)
