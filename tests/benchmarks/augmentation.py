"""The memory traffic and the time of augmenting one PACS batch: 96 images, from 227 to 224 pixels.

The traffic is the size of the operands of the kernels that Inductor schedules for Triton. Counting it needs no GPU.
Reductions are counted as separate kernels, because a GPU splits them over several blocks.
"""

import argparse
import statistics
import time
from unittest import mock

import torch
from torch._inductor import config as inductor_config
from torch._inductor.choices import InductorChoices

from refimpl.training import augment

IMAGE_COUNT = 96
SIDE = 227
SIZE = 224


def count_kernel_bytes(pixels, parameters):
    """Return the bytes that each fused kernel reads and writes."""
    kernel_bytes = []

    def record_schedule(nodes):
        kernel_bytes.extend(node.get_read_write_buffers_sizes() for node in nodes)
        raise InterruptedError("the schedule is known, so nothing needs to be compiled")

    can_fuse = InductorChoices.can_fuse

    def can_fuse_elementwise(_, scheduler, first, second, *arguments):
        return not (first.is_reduction() or second.is_reduction()) and can_fuse(scheduler, first, second, *arguments)

    options = {"cpu_backend": "triton", "_post_fusion_custom_pass": record_schedule, "force_disable_caches": True}
    try:
        with inductor_config.patch(options), mock.patch.object(InductorChoices, "can_fuse", can_fuse_elementwise):
            torch.compile(augment.transform_images, fullgraph=True)(pixels, parameters, SIZE)
    except Exception:
        if not kernel_bytes:
            raise
    torch.compiler.reset()
    return kernel_bytes


def time_calls(name, function, device):
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    print(f"{name}: {1000 * statistics.median(seconds[1:]):.1f} ms, first call {seconds[0]:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which only CUDA uses")
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    pixels = torch.randint(256, (IMAGE_COUNT, 3, SIDE, SIDE), dtype=torch.uint8, device=device)
    aspect = torch.ones(IMAGE_COUNT)
    generator = torch.Generator()
    parameters = augment.pack_parameters(augment.sample_augmentation(aspect, generator)).to(device)

    kernel_bytes = count_kernel_bytes(pixels, parameters)
    print(f"operand traffic: {sum(kernel_bytes) / 1e6:.0f} MB in {len(kernel_bytes)} kernels")
    time_calls("augment_images", lambda: augment.augment_images(pixels, aspect, SIZE, generator), device)
    if arguments.compile:
        compiled = torch.compile(augment.transform_images, fullgraph=True)
        time_calls("compiled transform", lambda: compiled(pixels, parameters, SIZE), device)


if __name__ == "__main__":
    main()
