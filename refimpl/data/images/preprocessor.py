"""Decoding images for prediction as the training images were decoded."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .. import Dataset
from ..tabular.domains import resolve_domains
from . import decoding
from .layout import find_images, infer_domains

_CHANNEL_COUNTS = (1, 3, 4)


class LazyImages:
    """A sequence of files or PIL images that are decoded when a batch is indexed.

    Args:
        images: The files or images.
        decode_image: Converts one of them to uint8 [3, side, side].
    """

    def __init__(
        self, images: Sequence[Path | Image.Image], decode_image: Callable[[decoding.ImageSource], np.ndarray]
    ) -> None:
        self.images = images
        self.decode_image = decode_image

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, indices: Tensor) -> Tensor:
        pixels = []
        for index in indices.tolist():
            image = self.images[index]
            name = f"image {index}" if isinstance(image, Image.Image) else image
            try:
                with decoding.configure_pillow(allow_truncated=True):
                    pixels.append(self.decode_image(image))
            except decoding.ContentError as error:
                raise ValueError(f"cannot decode {name} ({error})") from None
            except decoding.DECODING_ERRORS as error:
                raise ValueError(f"cannot decode {name}, and this model reads images") from error
        return torch.from_numpy(np.stack(pixels))


@dataclass(frozen=True)
class ImagePreprocessor:
    """How a model's input images are decoded.

    Attributes:
        side: The height and width that images are resized to.
        domains: The names of the training domains, which are looked for in the paths of images.
        pixel_range: The training images' scale for more than 8 bits a channel. If None, each image has its own.
    """

    side: int
    domains: list[str]
    pixel_range: decoding.PixelRange | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the state as plain data."""
        return {"kind": "images", "side": self.side, "domains": self.domains, "pixel_range": self.pixel_range}

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        return cls(state["side"], state["domains"], state["pixel_range"])

    def format_summary(self) -> str:
        """Return a line about the scale of high-bit-depth images, or "" if there are none."""
        if self.pixel_range is None:
            return ""
        black, white = self.pixel_range
        return f"images of more than 8 bits: {black:g} is black and {white:g} is white"

    def rows(self, source: Any, domain: Any = None) -> tuple[list[str], LazyImages | Tensor, list[str] | None]:
        """List the images to predict.

        Args:
            source: An image file, a directory, a `Dataset`, or anything that `to_pil_images` takes.
            domain: One domain name for all images, or one for each. By default, inferred from their paths.

        Returns:
            Each image's path or index, the images, and each image's domain ("" if unknown), or None without paths.
        """
        if isinstance(source, Dataset):
            names = [str(index) for index in range(len(source.x))]
            return names, source.x, resolve_domains(domain, source.get_row_domains(), len(names))
        if not isinstance(source, str | Path):
            images = to_pil_images(source)
            names = [str(index) for index in range(len(images))]
            return names, LazyImages(images, self.decode_image), resolve_domains(domain, None, len(images))
        root = Path(source)
        if not root.exists():
            raise ValueError(f"there is no file or directory {root}")
        paths = [root.joinpath(*parts) for parts in find_images(root)[0]] if root.is_dir() else [root]
        if not paths:
            raise ValueError(f"{root} holds no image, and this model reads images")
        domains = resolve_domains(domain, [name or "" for name in infer_domains(root, paths, self.domains)], len(paths))
        return [str(path) for path in paths], LazyImages(paths, self.decode_image), domains

    def decode_image(self, source: decoding.ImageSource) -> np.ndarray:
        """Return `source` as uint8 [3, side, side]."""
        loaded = decoding.load_image(source, self.side)
        if loaded.samples is not None and self.pixel_range:
            black, white = self.pixel_range
            if np.mean((loaded.samples < black) | (loaded.samples > white)) > 0.5:
                message = f"most pixels of an image lie outside the training range, {black:g} to {white:g}"
                warnings.warn(f"{message}, and are clipped", stacklevel=2)
        return decoding.render_square(loaded, self.side, self.pixel_range)


def to_pil_images(images: Any) -> list[Image.Image]:
    """Convert one image or several: PIL images, or uint8 or [0, 1] arrays or tensors with channels first or last."""
    if isinstance(images, Image.Image):
        return [images]
    if isinstance(images, Tensor):
        images = (images.detach().float() if images.is_floating_point() else images).cpu().numpy()
    if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4:
        return [image for item in images for image in to_pil_images(item)]
    if not isinstance(images, np.ndarray):
        raise TypeError(f"this model reads images: expected PIL images, arrays or tensors, got {type(images)}")
    x = images.transpose(1, 2, 0) if images.ndim == 3 and images.shape[2] not in _CHANNEL_COUNTS else images
    if x.ndim != 3 or x.shape[2] not in _CHANNEL_COUNTS or not x.size:
        raise ValueError(f"an image needs a first or last axis of 1, 3 or 4 channels, got {list(images.shape)}")
    if x.dtype != np.uint8:
        if x.dtype.kind != "f" or not 0 <= x.min() <= x.max() <= 1:
            raise ValueError(f"pixels must be uint8 or floats in [0, 1], got {x.dtype} in [{x.min()}, {x.max()}]")
        x = (255 * x).round().astype(np.uint8)
    return [Image.fromarray(x[..., 0] if x.shape[2] == 1 else x)]
