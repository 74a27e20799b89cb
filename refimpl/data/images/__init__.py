"""Image directories: their layout, decoding, and the memory-mapped cache of their pixels."""

from .preprocessor import ImagePreprocessor, LazyImages
from .readers import read_directory, read_entries

__all__ = ["ImagePreprocessor", "LazyImages", "read_directory", "read_entries"]
