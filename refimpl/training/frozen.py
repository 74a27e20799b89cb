"""A frozen backbone's features, computed once and cached."""

import dataclasses
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from ..common.files import compute_digest, get_cache_directory, write_atomically
from ..data import Dataset
from ..method.backbones import compute_weights_id, has_bfloat16
from ..method.encoders import ImageEncoderSpec
from .inputs import InputLoader


def get_feature_cache_path(data: Dataset, backbone: str, size: int, amp: bool, device: torch.device) -> Path:
    """Return the file in which `extract_frozen_features` caches its result for the same arguments."""
    key = compute_digest(data.fingerprint, compute_weights_id(backbone), size, amp and has_bfloat16(device))
    return get_cache_directory("features") / f"{key}.npy"


def extract_frozen_features(data: Dataset, backbone: str, size: int, amp: bool, device: torch.device) -> Dataset:
    """Return `data` with each image replaced by its features, [rows, width].

    Args:
        data: A data set of images.
        backbone: A timm name or a weights file.
        size: The height and width to which the images are resized.
        amp: Run the backbone in bfloat16 where the hardware supports it.
        device: Where the backbone runs, unless the features are already cached.
    """
    path = get_feature_cache_path(data, backbone, size, amp, device)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            encoder = ImageEncoderSpec(backbone, size, amp).build_encoder().module.to(device).eval()
            loader = InputLoader(data.x, device, size)
            with torch.no_grad():
                features = loader.map_rows(lambda batch: encoder(batch.x), [torch.arange(len(data.x))], [0])
            with write_atomically(path) as temporary_path:
                np.save(temporary_path, features.numpy())
    return dataclasses.replace(data, x=torch.from_numpy(np.load(path)), aspect=None)
