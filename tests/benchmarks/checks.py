"""The commands that must pass on a GPU. Without one they run on the CPU, except for the sanitizers."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 240
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]


def list_checks():
    """Return each check's command by name. They may run at once: the first to need a kernel builds it."""
    checks = {
        "build": [sys.executable, "-m", "refimpl", "build"],
        "every method trains and predicts": [*PYTEST, "-n", "3", "tests/benchmarks/check_methods.py"],
        "CUDA tests": [*PYTEST, "-n", "4", "-m", "cuda and not benchmark"],
    }
    if torch.cuda.is_available():
        for tool in ["memcheck", "racecheck"]:
            sanitizer = [shutil.which("compute-sanitizer") or "compute-sanitizer", "--tool", tool]
            options = [
                "--error-exitcode",
                "1",
                "--target-processes",
                "application-only",
                "--kernel-name",
                "kns=refimpl",
            ]
            # Without the caching allocator, an access beyond a tensor is also beyond its allocation.
            checks[tool] = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *sanitizer, *options, *PYTEST, "-m", "sanitize"]
            checks[tool].append("tests/test_cuda_kernels.py")
    return checks


def run_check(name, command, log_directory):
    """Run `command` with its output in a log file, and return its entry of the result file."""
    log_path = log_directory / f"{name.replace(' ', '-')}.log"
    start = time.perf_counter()
    with log_path.open("w") as log:
        timed_command = ["timeout", "--kill-after=5", str(TIMEOUT_SECONDS), *command]
        status = subprocess.run(timed_command, cwd=ROOT, stdout=log, stderr=subprocess.STDOUT).returncode
    lines = log_path.read_text(errors="replace").strip().splitlines() or [""]
    return {"name": name, "passed": status == 0, "seconds": round(time.perf_counter() - start), "last_line": lines[-1]}
