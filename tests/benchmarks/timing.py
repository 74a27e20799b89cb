"""The functions that a benchmark's worker process runs: compiling a case, and timing it."""

import functools
import itertools
import os
import statistics
import time

import torch
from cases import DEVICE, DTYPES, IS_GPU

from refimpl.training.devices import configure_device

ROUND_SECONDS = 0.02  # calls are queued for about this long before the device is synchronised
TOTAL_SECONDS = 0.3 if IS_GPU else 1.5
MAX_QUARTILE_RATIO = 1.25  # a wider spread means that other work interfered, so the timing is repeated
MAX_ATTEMPTS = 5
WARMUP_CALLS = 6 if IS_GPU else 1  # enough to capture a CUDA graph
TOLERANCES = {"bfloat16": 3e-2, "TF32": 1e-2, "float32": 1e-3}

operations = {}  # by case name, between compile_case and time_case


@functools.cache
def get_memory_bytes():
    if IS_GPU:
        return torch.cuda.mem_get_info()[1]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def synchronize():
    if IS_GPU:
        torch.cuda.synchronize()


def set_precision(precision):
    torch.set_float32_matmul_precision("high" if precision == "TF32" else "highest")


def compile_case(case):
    """Build the case's operation and call it once, which compiles it."""
    torch._dynamo.config.recompile_limit = 100  # one function is compiled for many static shapes
    set_precision(case.precision)
    torch.manual_seed(0)
    try:
        operation = case.build_operation()
        if case.precision:  # cuDNN must choose a training step's algorithms on an idle device
            operation.run()
            synchronize()
        operations[case.name] = operation
    finally:
        torch.cuda.empty_cache()


def check_result(operation, tolerance):
    """Raise unless a peer's value and gradients agree with ours."""
    value, gradients = operation.run()
    expected_value, expected_gradients = operation.run_expected()
    pairs = [(value, expected_value)]
    if expected_gradients is not None:
        pairs += zip(gradients, expected_gradients, strict=True)
    for actual, expected in pairs:
        error = float((actual.float() - expected.float()).norm() / expected.float().norm())
        if not error < tolerance:
            raise AssertionError(f"the relative error against refimpl is {error:.1e}, expected under {tolerance}")


def measure_peak_bytes(function):
    """Return the most that torch allocates during `function()`, beyond what it held before."""
    if IS_GPU:
        torch.cuda.reset_peak_memory_stats()
        baseline = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - baseline
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = profile.profiler.kineto_results.events()
    allocations = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in allocations))


def time_calls(function, call_count):
    """Return the seconds per call."""
    synchronize()
    start = time.perf_counter()
    for _ in range(call_count):
        function()
    synchronize()
    return (time.perf_counter() - start) / call_count


def time_case(case):
    """Return the quartiles of the case's milliseconds per call, and a loss's peak megabytes."""
    if case.name not in operations:  # it may have run out of memory beside the other workers
        compile_case(case)
    operation = operations.pop(case.name)
    set_precision(case.precision)
    result = {}
    with configure_device(DEVICE):
        if operation.run_expected:
            check_result(operation, TOLERANCES[case.precision])
        time_calls(operation.run, WARMUP_CALLS)
        if case.precision:
            result["megabytes"] = round(measure_peak_bytes(operation.run) / 1e6, 3)
        seconds = time_calls(operation.run, 1)
        call_count = max(1, int(ROUND_SECONDS / seconds))
        if IS_GPU and not case.precision:
            call_count = 40  # more batches than the peer's loaders prefetch
        round_count = max(3, int(TOTAL_SECONDS / (seconds * call_count)))
        for _ in range(MAX_ATTEMPTS):
            rounds = [1e3 * time_calls(operation.run, call_count) for _ in range(round_count)]
            quartiles = statistics.quantiles(rounds, method="inclusive")
            if quartiles[2] < MAX_QUARTILE_RATIO * quartiles[0]:
                break
    torch.cuda.empty_cache()
    return {"milliseconds": [float(f"{q:.4g}") for q in quartiles], **result}


def describe_machine():
    """Return the hardware, the versions, and the FLOP/s of a large matrix product in each precision."""
    rates = {}
    side = 8192 if IS_GPU else 2048
    for precision in DTYPES if IS_GPU else ["float32"]:
        set_precision(precision)
        matrix = torch.randn(side, side, device=DEVICE, dtype=DTYPES[precision])
        seconds = min(time_calls(functools.partial(torch.matmul, matrix, matrix), 3) for _ in range(4))
        rates[precision] = float(f"{2 * side**3 / seconds:.3g}")
    with open("/proc/cpuinfo") as file:
        processor = next(line.partition(":")[2].strip() for line in file if line.startswith("model name"))
    return {
        "gpu": torch.cuda.get_device_name() if IS_GPU else None,
        "cpu": f"{processor} ({torch.backends.cpu.get_cpu_capability()})",
        "core_count": os.cpu_count(),
        "torch": str(torch.__version__),
        "matmul_flops": rates,
    }
