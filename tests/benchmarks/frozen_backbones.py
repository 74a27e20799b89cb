"""Compare frozen backbones on a subset of PACS without its sketches: accuracy on a held-out domain, and CPU time."""

import argparse
import random
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from refimpl.estimator import DomainClassifier
from refimpl.method.backbones import DEFAULT_FROZEN_BACKBONE, PAPER_BACKBONE
from refimpl.method.encoders import ImageEncoderSpec

BACKBONES = [DEFAULT_FROZEN_BACKBONE, "vit_small_patch14_dinov2.lvd142m", PAPER_BACKBONE]
DOMAINS = ["art_painting", "cartoon", "photo"]
IMAGES_PER_CLASS = 20
IMAGE_SIZE = 224


def sample_images(root):
    """Return uint8 pixels [rows, 3, size, size], and each image's class and domain."""
    paths = []
    for domain in DOMAINS:
        for class_directory in sorted((root / domain).iterdir()):
            paths += random.Random(0).sample(sorted(class_directory.iterdir()), IMAGES_PER_CLASS)
    images = [Image.open(path).convert("RGB").resize((IMAGE_SIZE,) * 2, Image.Resampling.BILINEAR) for path in paths]
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
    return pixels, np.array([path.parts[-2] for path in paths]), np.array([path.parts[-3] for path in paths])


def score_held_out_domains(method, features, labels, domains):
    """Return the mean accuracy in percent, with each domain held out in turn."""
    scores = []
    for domain in DOMAINS:
        is_test = domains == domain
        classifier = DomainClassifier(method, device="cpu").fit(features[~is_test], labels[~is_test], domains[~is_test])
        scores.append(classifier.score(features[is_test], labels[is_test], domains[is_test]))
    return 100 * np.mean(scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="PACS, as <domain>/<class>/<image>")
    parser.add_argument("--backbones", nargs="+", default=BACKBONES)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    pixels, labels, domains = sample_images(arguments.root)
    for backbone in arguments.backbones:
        encoder = ImageEncoderSpec(backbone, IMAGE_SIZE, amp=False).build_encoder().module.eval()
        start = time.process_time()
        with torch.no_grad():
            features = torch.cat([encoder(batch[None] / 255)[0] for batch in pixels.split(16)]).numpy()
        results = [f"{1000 * (time.process_time() - start) / len(pixels):.0f} ms per image"]
        for method in ("linear", "fond+"):
            results.append(f"{method} {score_held_out_domains(method, features, labels, domains):.1f}")
        print(f"{backbone}: {', '.join(results)}", flush=True)


if __name__ == "__main__":
    main()
