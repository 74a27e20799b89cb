"""Decoding one image to 8-bit RGB without losing its content."""

import contextlib
import io
import math
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin

DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError)
MAX_PIXEL_COUNT = 500_000_000
WHITE_LEVELS = (1, 255, 1023, 4095, 65535)  # of floating-point, 8-, 10-, 12- and 16-bit images
MAX_UNTRIMMED_LEVEL_COUNT = 16
_TRANSPOSITIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

ImageSource = Path | io.BytesIO | Image.Image
PixelRange = tuple[float, float]  # the values that become black and white


class ContentError(ValueError):
    """An image can be decoded, but not to three channels without losing content."""


class LoadedImage(NamedTuple):
    """An upright image at its own size.

    Attributes:
        image: The image as Pillow decodes it.
        samples: float64 [height, width] or [height, width, 3] if it has more than 8 bits a channel; otherwise None.
    """

    image: Image.Image
    samples: np.ndarray | None


@contextlib.contextmanager
def configure_pillow(*, allow_truncated: bool) -> Iterator[None]:
    """Set Pillow's global options, from one thread only. `MAX_PIXEL_COUNT` replaces its size limit."""
    previous = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
    Image.MAX_IMAGE_PIXELS = None
    ImageFile.LOAD_TRUNCATED_IMAGES = allow_truncated
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = previous


def load_image(source: ImageSource, side: int, *, check_content: bool = True) -> LoadedImage:
    """Decode `source` and apply its EXIF orientation.

    Args:
        source: A file or a PIL image.
        side: The size that the image will be resized to. A larger JPEG is decoded at a reduced scale.
        check_content: Whether to raise `ContentError` for pages or bands that RGB cannot hold.
    """
    has_16_bit_colour = False
    with contextlib.ExitStack() as stack:
        opened = source if isinstance(source, Image.Image) else stack.enter_context(Image.open(source))
        if opened.width * opened.height > MAX_PIXEL_COUNT:
            raise ContentError(f"{opened.width} x {opened.height} pixels; the limit is {MAX_PIXEL_COUNT:,}")
        if opened is not source:
            opened.draft("RGB", (side, side))
            has_16_bit_colour = any(re.search(r"RGB[AX]?;16", str(tile.args)) for tile in opened.tile)  # type: ignore[attr-defined]
            if check_content and isinstance(opened, TiffImagePlugin.TiffImageFile):
                _check_tiff_pages(opened)
        image = _apply_orientation(opened)
        if check_content and isinstance(opened, TiffImagePlugin.TiffImageFile):
            _check_tiff_bands(opened)
    if has_16_bit_colour and not isinstance(source, Image.Image):
        return LoadedImage(image, 256.0 * np.asarray(image)[..., :3] + _read_low_bytes(source)[..., :3])
    if image.mode.startswith(("I", "F")):  # Pillow's conversion would clip these at 255.
        return LoadedImage(image, np.asarray(image, np.float64))
    return LoadedImage(image, None)


def _apply_orientation(image: Image.Image) -> Image.Image:
    """Like `ImageOps.exif_transpose`, which also rewrites the EXIF block and so fails on any mistyped tag."""
    image.load()
    transposition = None
    with contextlib.suppress(*DECODING_ERRORS, TypeError, struct.error):
        transposition = _TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image.copy() if transposition is None else image.transpose(transposition)


def _check_tiff_pages(image: TiffImagePlugin.TiffImageFile) -> None:
    """Raise for further pages, unless they are marked as thumbnails or masks of the first."""
    page_count = image.n_frames
    for page in range(1, page_count):
        image.seek(page)
        if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 0b101:
            raise ContentError(f"{page_count} pages; save each as a file, or up to three as colour channels")
    image.seek(0)


def _check_tiff_bands(image: TiffImagePlugin.TiffImageFile) -> None:
    """Raise for an extra band of data. Aerial images tag theirs as alpha, but a real mask is mostly 0 or opaque."""
    band_count = image.tag_v2.get(ExifTags.Base.SamplesPerPixel, 1)
    bands = [band for band in image.getbands() if band != "X"]
    if band_count > len(bands):
        raise ContentError(f"{band_count} bands, of which RGB would keep {len(bands)}; save the bands to use")
    if bands[-1] == "A":
        histogram = image.getchannel("A").histogram()
        if not histogram[255] or histogram[0] + histogram[255] < sum(histogram) / 2:
            raise ContentError(
                f"band {band_count} is tagged as alpha, but holds data such as infrared; save the bands to use"
            )


def _read_low_bytes(source: Path | io.BytesIO) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colours. With the opposite byte order, it returns the low byte."""

    def swap_byte_order(arguments: Any) -> Any:
        if isinstance(arguments, str):
            return arguments[:-1] + ("L" if arguments.endswith("B") else "B")
        return (swap_byte_order(arguments[0]), *arguments[1:])

    with Image.open(source) as opened:
        opened.tile = [tile._replace(args=swap_byte_order(tile.args)) for tile in opened.tile]
        return np.asarray(_apply_orientation(opened))


def summarize_levels(samples: np.ndarray) -> np.ndarray:
    """Return the distinct finite values of `samples` if they are few, and otherwise their trimmed extremes.

    Trimming 0.5% of the distinct values from each end removes a hot pixel or a no-data value, however frequent.
    """
    levels = np.unique(samples[np.isfinite(samples)])
    if len(levels) <= MAX_UNTRIMMED_LEVEL_COUNT:
        return levels
    trim_count = math.ceil((len(levels) - MAX_UNTRIMMED_LEVEL_COUNT) / 200)
    return levels[[trim_count, -1 - trim_count]]


def compute_pixel_range(level_summaries: Iterable[np.ndarray]) -> PixelRange:
    """Return one range for all images, from the `summarize_levels` of each.

    White is the smallest of `WHITE_LEVELS` that holds the values, and black is 0. If none does, some values are
    negative, or they span under an eighth of that range, the range is that of the values.
    """
    levels = np.concatenate(list(level_summaries))
    if not len(levels):
        return 0.0, 1.0
    low, high = float(levels.min()), float(levels.max())
    white = next((white for white in WHITE_LEVELS if high <= white), math.inf)
    if high > low and (low < 0 or high - low < white / 8):
        return low, high
    return 0.0, float(white)


def quantize_samples(samples: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    """Map `pixel_range` linearly to uint8. Values outside it are clipped, and NaN is black."""
    black, white = pixel_range
    scaled = (np.nan_to_num(samples, nan=black).clip(black, white) - black) * (255 / (white - black))
    return scaled.round().astype(np.uint8)


def render_square(loaded: LoadedImage, side: int, pixel_range: PixelRange | None = None) -> np.ndarray:
    """Return uint8 [3, side, side], with transparency on white.

    Args:
        loaded: The image.
        side: The output's height and width.
        pixel_range: The scale for more than 8 bits a channel. By default, the range of this image alone.
    """
    image = loaded.image
    if loaded.samples is not None:
        pixel_range = pixel_range or compute_pixel_range([summarize_levels(loaded.samples)])
        image = Image.fromarray(quantize_samples(loaded.samples, pixel_range))
        if loaded.image.mode == "RGBA":
            image.putalpha(loaded.image.getchannel("A"))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    square = image.convert("RGB").resize((side, side), Image.Resampling.BILINEAR)
    return np.asarray(square).transpose(2, 0, 1)
