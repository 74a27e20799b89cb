"""Device selection, device settings for a run, and transfers."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ..method.backbones import has_bfloat16


def list_gpus() -> list[str]:
    """Return the names of the NVIDIA GPUs. One that torch counts but cannot use is an error, not a CPU fallback."""
    if torch.cuda.device_count() and not torch.cuda.is_available():
        raise ValueError(
            f"there is a GPU, but this torch (for CUDA {torch.version.cuda}) cannot use it, most likely because the "
            "NVIDIA driver is too old: update the driver, install a torch built for the CUDA version that nvidia-smi "
            "shows, or pass --device cpu"
        )
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def select_device(name: str | None) -> torch.device:
    """Return the device `name`, or for None an NVIDIA GPU if there is one and otherwise the CPU."""
    if name == "cpu" or (name == "mps" and torch.backends.mps.is_available()):
        return torch.device(name)
    gpus = list_gpus()
    if name is None:
        return torch.device("cuda" if gpus else "cpu")
    if name in gpus or (name == "cuda" and gpus):
        return torch.device(name)
    raise ValueError(f"there is no device {name!r}: this machine has cpu and {len(gpus)} NVIDIA GPUs")


def describe_device(device: torch.device) -> str:
    """Return the hardware's name, for logs and records."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    features = [torch.backends.cpu.get_cpu_capability()]
    if has_bfloat16(device):
        features.append("bfloat16")
    return f"CPU ({', '.join(features)})"


@contextlib.contextmanager
def configure_device(device: torch.device) -> Iterator[None]:
    """Apply the settings that make training on `device` fast, and restore them afterwards."""
    if device.type == "cuda":
        cudnn = torch.backends.cudnn  # its `flags` context would also reset every flag that it is not given
        previous_benchmark = cudnn.benchmark
        if not (cudnn.deterministic or torch.are_deterministic_algorithms_enabled()):
            cudnn.benchmark = True  # the autotuner may choose other algorithms in each process
        try:
            with torch.cuda.device(device):
                yield
        finally:
            cudnn.benchmark = previous_benchmark
    else:
        torch.set_flush_denormal(True)  # Adam's state decays into denormals, which are many times slower
        try:
            yield
        finally:
            torch.set_flush_denormal(False)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy from the CPU to CUDA goes through pinned memory and does not block."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)  # on MPS, a non-blocking copy from a temporary is reported to corrupt data


def move_to_device_if_fits(tensor: Tensor, device: torch.device) -> Tensor:
    """Move `tensor` to `device`, unless it would take over half of a GPU's free memory."""
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free_bytes = torch.cuda.mem_get_info(device)[0] + cached_bytes
        if tensor.nbytes > free_bytes // 2:
            return tensor
    return tensor.to(device)
