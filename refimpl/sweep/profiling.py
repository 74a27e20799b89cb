"""Time a small part of a run in a worker process, without reading pretrained weights or writing any result."""

import functools
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from .. import catalog, runs
from ..data import Dataset
from ..method import Method, backbones
from ..method.encoders import ImageEncoderSpec
from ..training import augment, cuda_graphs, devices, frozen
from ..training.tasks import BaseTask
from ..training.trainer import build_step_function
from .jobs import Job

MIN_TIMED_SECONDS = 0.015  # a short operation is repeated for at least this long
MAX_REPEATED_SECONDS = 0.25  # a longer measurement is taken only once
MAX_CPU_BATCH_PIXELS = 3 * 224**2  # from each domain; a backbone's step at the paper's size takes 10 s on one core
MIN_UNWARMED_SECONDS = 1  # on a CPU, a first call this long is not repeated

# The samples of rows on which a method without steps is timed:
SAMPLE_RATIO = 4
MAX_FIT_SECONDS = 6  # no larger sample follows a longer fit
MAX_NEAR_FIT_SECONDS = 2  # the same, once two samples are timed and at most one remains
MIN_SAMPLE_ROWS = 200
MAX_SAMPLE_ROWS = 20_000
MIN_DOMAIN_ROWS = 6  # a source needs 5 to hold validation rows out

CUDA_CONTEXT_BYTES = 1 << 30  # a process's context, kernels and library workspaces, which torch does not count


@dataclass(frozen=True)
class Profile:
    """What the parts of a run cost. Times are CPU seconds on a CPU, and wall-clock seconds on a GPU.

    Attributes:
        fixed_seconds: The time that does not grow with the steps or the rows.
        warmup_seconds: The first step on a GPU, which tunes and compiles kernels once in each process.
        step_seconds: One training step, or 0 for a method that is fitted without steps.
        batch_size: The batch size of that step.
        row_seconds: For each row, one evaluation; or, for a method without steps, its share of the whole run.
        extraction_seconds: Computing a frozen backbone's features for the data set, or 0 if they are cached.
        download_bytes: The size of the backbone's weights, or 0 if they are on disk.
        gpu_bytes: The GPU memory that the process needed.
        free_gpu_bytes: The GPU memory that is available to the sweep.
    """

    fixed_seconds: float
    warmup_seconds: float = 0
    step_seconds: float = 0
    batch_size: int = 1
    row_seconds: float = 0
    extraction_seconds: float = 0
    download_bytes: int = 0
    gpu_bytes: int = 0
    free_gpu_bytes: int = 0


def profile_job(job: Job, dataset: Dataset, device: torch.device) -> Profile:
    """Measure `job` on `dataset` and `device`."""
    resolved = runs.resolve_run(job.run, dataset)
    backbone = resolved.run.backbone
    extraction_seconds = 0.0
    # Warnings about a sample of the rows do not apply to the run.
    with devices.configure_device(device), warnings.catch_warnings(action="ignore", category=UserWarning):
        if device.type == "cuda":
            free_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
            torch.cuda.reset_peak_memory_stats(device)
        if resolved.kind == catalog.FROZEN and backbone:
            features, extraction_seconds = _profile_feature_extraction(resolved, device)
            resolved = replace(resolved, data=features)
        elif resolved.kind == catalog.PIXELS and device.type == "cpu":
            max_batch_size = max(2, MAX_CPU_BATCH_PIXELS // (resolved.run.image_size or 1) ** 2)
            batch_size = min(resolved.config.batch_size, max_batch_size)
            resolved = replace(resolved, config=replace(resolved.config, batch_size=batch_size))
        setup_seconds, prepared = _time_warm_call(lambda: runs.prepare_run(resolved, device, pretrained=False), device)
        if prepared.method.optimizers:
            profile = _profile_steps(prepared.method, prepared.task, setup_seconds, device)
        else:
            profile = _profile_fit(resolved, device)
        if device.type == "cuda":
            gpu_bytes = torch.cuda.max_memory_reserved(device) + CUDA_CONTEXT_BYTES
            profile = replace(profile, gpu_bytes=gpu_bytes, free_gpu_bytes=free_bytes)
    download_bytes = backbones.get_download_size(backbone) if backbone else 0
    return replace(profile, extraction_seconds=extraction_seconds, download_bytes=download_bytes)


def _profile_feature_extraction(resolved: runs.ResolvedRun, device: torch.device) -> tuple[Dataset, float]:
    """Return the data with its cached features, or else with random ones and the time that real ones will take."""
    data = resolved.data
    assert resolved.run.backbone and resolved.run.image_size
    spec = ImageEncoderSpec(resolved.run.backbone, resolved.run.image_size, resolved.config.amp)
    arguments = (data, spec.backbone, spec.image_size, spec.amp, device)
    if frozen.get_feature_cache_path(*arguments).exists():
        return frozen.extract_frozen_features(*arguments), 0
    if (spec, device) not in _extraction_profiles:
        encoder, width = spec.build_encoder(pretrained=False)
        encoder.to(device).eval()
        images = data.x[: 4 if device.type == "cpu" else 64]
        with torch.no_grad():
            seconds = _time_repeated_call(
                lambda: encoder(augment.resize_images(images.to(device), spec.image_size)[None]), device
            )
        _extraction_profiles[spec, device] = (width, seconds / len(images))
    width, image_seconds = _extraction_profiles[spec, device]
    features = torch.randn(len(data.y), width)
    features[torch.arange(len(data.y)), data.y.nan_to_num().long() % width] += (
        3  # the time of a fit depends on separability
    )
    return replace(data, x=features, aspect=None), image_seconds * len(data.y)


_extraction_profiles: dict[tuple[ImageEncoderSpec, torch.device], tuple[int, float]] = {}  # width, seconds an image


def _profile_steps(method: Method, task: BaseTask, setup_seconds: float, device: torch.device) -> Profile:
    prepare_seconds, _ = _time_warm_call(lambda: method.prepare(task), device)
    run_step = build_step_function(method.train())
    steps = iter(range(sys.maxsize))

    def run_next_step() -> None:
        run_step(task.sampler.sample_batch(next(steps)))

    warmup_seconds = 0.0
    capture_seconds = 0.0
    if device.type == "cuda":
        warmup_seconds, _ = _time_call(run_next_step, device)
        torch.cuda.empty_cache()  # cuDNN's search for algorithms takes whatever memory is free
        torch.cuda.reset_peak_memory_stats(device)
        for _ in range(cuda_graphs.WARMUP_STEPS - 1):
            run_next_step()
        capture_seconds, _ = _time_call(run_next_step, device)
    step_seconds = _time_repeated_call(run_next_step, device)

    batch = task.sampler.sample_batch(0)
    method.eval()
    with torch.no_grad():
        forward_seconds = _time_repeated_call(lambda: method(batch.x, batch.domain), device)
    return Profile(
        fixed_seconds=setup_seconds + prepare_seconds + capture_seconds,
        warmup_seconds=warmup_seconds,
        step_seconds=step_seconds,
        batch_size=method.config.batch_size,
        row_seconds=forward_seconds / batch.domain.numel(),
    )


def _profile_fit(resolved: runs.ResolvedRun, device: torch.device) -> Profile:
    """Time whole runs on growing samples of the rows, and extend the line through the last two."""
    row_count = len(resolved.data.y)
    previous_count = 0
    previous_seconds = 0.0
    for sample in _generate_samples(resolved.data):
        count = len(sample.y)
        seconds, _ = _time_warm_call(functools.partial(_fit_and_score, replace(resolved, data=sample), device), device)
        if previous_count:
            row_seconds = min(max(seconds - previous_seconds, 0) / (count - previous_count), seconds / count)
            profile = Profile(fixed_seconds=seconds - row_seconds * count, row_seconds=row_seconds)
        else:  # the geometric mean of a constant time and one that is proportional to the rows
            profile = Profile(fixed_seconds=seconds * math.sqrt(row_count / count))
        is_near_full_size = previous_count > 0 and count * SAMPLE_RATIO**2 >= 0.9 * row_count
        if seconds > (MAX_NEAR_FIT_SECONDS if is_near_full_size else MAX_FIT_SECONDS):
            break
        previous_count = count
        previous_seconds = seconds
    return profile


def _generate_samples(data: Dataset) -> Iterator[Dataset]:
    """Yield samples that grow by `SAMPLE_RATIO` up to that fraction of `data`, or all of `data` if it is small."""
    row_count = len(data.y)
    min_count = max(MIN_SAMPLE_ROWS, MIN_DOMAIN_ROWS * len(data.domains))
    counts = [min(row_count / SAMPLE_RATIO, MAX_SAMPLE_ROWS)]
    while counts[0] / SAMPLE_RATIO >= min_count:
        counts.insert(0, counts[0] / SAMPLE_RATIO)
    if len(counts) == 1:
        counts = [min_count, SAMPLE_RATIO * min_count]
    if sum(counts) >= row_count:
        yield data
        return
    for count in counts:
        yield _sample_rows(data, count / row_count)


def _fit_and_score(resolved: runs.ResolvedRun, device: torch.device) -> None:
    prepared = runs.prepare_run(resolved, device, pretrained=False)
    prepared.task.score_method(prepared.method, prepared.task.fit_method(prepared.method))


def _sample_rows(data: Dataset, fraction: float) -> Dataset:
    """Return `fraction` of each domain's rows, evenly spaced in the order of their labels to keep the classes."""
    selected = []
    for rows in data.group_rows_by_domain():
        count = min(len(rows), max(round(fraction * len(rows)), MIN_DOMAIN_ROWS))
        positions = torch.linspace(0, len(rows) - 1, count, dtype=torch.float64).round().long()
        selected.append(rows[data.y[rows].argsort()[positions]])
    return data.select_rows(torch.cat(selected))


def _time_call[T](function: Callable[[], T], device: torch.device) -> tuple[float, T]:
    """Return the seconds that `function` takes, and its value. CPU time does not depend on the machine's load."""

    def read_clock() -> float:
        if device.type == "cpu":
            return time.process_time()
        torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = read_clock()
    value = function()
    return read_clock() - start, value


def _time_warm_call[T](function: Callable[[], T], device: torch.device) -> tuple[float, T]:
    """Like `_time_call`, but repeats a call that imported modules, which a worker does only once."""
    module_count = len(sys.modules)
    result = _time_call(function, device)
    return result if len(sys.modules) == module_count else _time_call(function, device)


def _time_repeated_call(function: Callable[[], object], device: torch.device) -> float:
    """Return the mean seconds of a call of `function`, after one call to warm up."""

    def repeat_call() -> None:
        for _ in range(call_count):
            function()

    seconds, _ = _time_warm_call(function, device)
    if device.type == "cpu" and seconds >= MIN_UNWARMED_SECONDS:
        return seconds
    call_count = 1
    while True:
        seconds, _ = _time_call(repeat_call, device)
        if seconds >= MIN_TIMED_SECONDS:
            break
        call_count *= 4
    if seconds < MAX_REPEATED_SECONDS:  # the first calls still grow the allocator's pools
        seconds = min(seconds, _time_call(repeat_call, device)[0])
    return seconds / call_count
