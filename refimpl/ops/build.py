"""Compile, verify, cache and load the kernels in `csrc`, or report why that is not possible.

Each library has one binary for the CPU and one for CUDA. A new binary is compiled and compared with the PyTorch
implementation in a subprocess, so a faulty build can neither return a result nor crash the caller.
"""

__lazy_modules__ = ["filelock", "ninja"]

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import ninja
import torch

from ..common.files import compute_digest, get_cache_directory

CSRC = Path(__file__).parents[1] / "csrc"
# The sources of each library, relative to CSRC and besides bindings.cpp. "cuda" serves every architecture. The sources
# under "sm_90a" are added, with -DREFIMPL_SM90, if that architecture is a target.
SOURCES: dict[str, dict[str, list[str]]] = {
    "xdom": {"cpu": ["cpu/xdom.cpp"], "cuda": ["cuda/xdom.cu"], "sm_90a": []},
    "taxonomist": {"cpu": ["cpu/taxonomist.cpp"], "cuda": ["cuda/taxonomist.cu"]},
}
# IEEE division and square root would take most of the time of a pair; the approximate ones are within 2 ulp.
LIBRARY_NVCC_FLAGS = {"taxonomist": ["-prec-div=false", "-prec-sqrt=false", "-ftz=true"]}
STABLE_ABI_FLAG = "-DTORCH_TARGET_VERSION=0x020a000000000000"  # torch 2.10
MIN_COMPUTE_CAPABILITY = (7, 5)
HOPPER_ARCHITECTURE = "9.0a"  # sm_90 with wgmma
# Chosen by torch's CPU capability and not by -march=native, because the nodes of a cluster share a cache.
SIMD_FLAGS = {
    "AVX512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma", "-mprefer-vector-width=512"],
    "AVX2": ["-mavx2", "-mfma"],
}


class KernelUnavailableError(RuntimeError):
    """No working kernel exists for the device."""


def get_cpu_flags() -> list[str]:
    """Return the compiler flags of the CPU kernels."""
    simd_flags = SIMD_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])
    return ["-O3", "-fno-math-errno", "-ffp-contract=fast", "-fopenmp-simd", *simd_flags]


def get_cuda_architectures() -> list[str]:
    """Return the architectures of the visible, supported GPUs, spelled as in `TORCH_CUDA_ARCH_LIST`."""
    capabilities = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    names = [f"{major}.{minor}" for major, minor in sorted(capabilities) if (major, minor) >= MIN_COMPUTE_CAPABILITY]
    return [HOPPER_ARCHITECTURE if name == "9.0" else name for name in names]


def get_library_path(library: str, device_type: str) -> Path:
    """Return the cache path of `library` for `device_type`. It is a hash of everything that the binary depends on."""
    sources = [path.read_bytes() for path in sorted(CSRC.rglob("*")) if path.is_file()]
    target = (torch.version.cuda, get_cuda_architectures()) if device_type == "cuda" else get_cpu_flags()
    system = (sys.platform, platform.machine(), platform.libc_ver())
    digest = compute_digest(*sources, SOURCES[library], LIBRARY_NVCC_FLAGS, str(torch.__version__), system, target)
    return get_cache_directory("kernels") / f"{library}-{device_type}-{digest}.so"


def load_library(library: str, module: str, device: torch.device) -> Path:
    """Load the kernels of `library` for `device`, after building them if they are not cached.

    Args:
        library: A key of `SOURCES`.
        module: The name of the Python module that registers the library's ops.
        device: The device on which a new build is verified.

    Returns:
        The path of the loaded binary.

    Raises:
        KernelUnavailableError: With the cause, if the library cannot be built or loaded.
    """
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        raise KernelUnavailableError(f"kernels exist for CPUs and NVIDIA GPUs only, got device {device}")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < MIN_COMPUTE_CAPABILITY:
        raise KernelUnavailableError(f"{torch.cuda.get_device_name(device)} is older than sm_75")
    try:
        path = get_library_path(library, device.type)
        if not path.exists():
            with filelock.FileLock(path.with_suffix(".lock")):  # the operating system releases it on a kill
                if not path.exists():
                    _build_and_verify(library, module, device, path)
    except OSError as error:
        raise KernelUnavailableError(
            f"cannot write the kernel cache ({error}); set REFIMPL_CACHE to a writable directory"
        ) from error
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        raise KernelUnavailableError(
            f"cannot load {path} ({error.__cause__ or error}); delete it to build it again"
        ) from error
    return path


def clear_failed_builds() -> None:
    """Delete the records of failed builds, so that `load_library` tries them again."""
    for path in get_cache_directory("kernels").glob("*.failed"):
        path.unlink(missing_ok=True)


def compile_only(architectures: Sequence[str]) -> Iterator[str]:
    """Compile and link every CUDA library, which needs no GPU, and discard the binaries.

    Args:
        architectures: Names such as "sm_80", "80", "8.0" or "sm_90a".

    Yields:
        One line of progress for each library.
    """
    parsed = [_parse_architecture(name) for name in architectures]
    if not parsed:
        raise ValueError("expected at least one architecture, such as sm_80")
    names = ", ".join(f"sm_{architecture.replace('.', '')}" for architecture in parsed)
    for library in SOURCES:
        with tempfile.TemporaryDirectory() as build_directory:
            compile_library(library, Path(build_directory), parsed)
        yield f"compiled {library} for {names} with {find_nvcc()}"


def _parse_architecture(name: str) -> str:
    match = re.fullmatch(r"(?:sm_)?(\d{1,2})\.?(\d)(a?)", name)
    if match:
        capability = (int(match[1]), int(match[2]))
        if capability >= ((9, 0) if match[3] else MIN_COMPUTE_CAPABILITY):
            return f"{match[1]}.{match[2]}{match[3]}"
    raise ValueError(f"unknown architecture {name!r}: expected sm_75 or later, written as sm_75, 75, 7.5 or sm_90a")


def _build_and_verify(library: str, module: str, device: torch.device, path: Path) -> None:
    is_cuda = device.type == "cuda"
    # A failure is recorded for these compilers only, so installing another triggers a new attempt.
    compilers = [find_cxx_compiler(), find_nvcc()] if is_cuda else [find_cxx_compiler()]
    compiler_digest = compute_digest([(name, os.path.getmtime(name)) for name in compilers], os.getenv("CC"))
    failure_path = path.with_suffix(f".{compiler_digest}.failed")
    if failure_path.exists():
        raise KernelUnavailableError(
            f"{failure_path.read_text('utf-8')}\nThat was an earlier build: `python -m refimpl build` tries again"
        )
    verification = f"import {module}, refimpl.ops; refimpl.ops.self_check({library!r}, {str(device)!r})"
    architectures = get_cuda_architectures() if is_cuda else []
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as build_directory:
            os.replace(compile_library(library, Path(build_directory), architectures, verification), path)
    except KernelUnavailableError as error:
        failure_path.write_text(str(error), "utf-8")
        raise


def get_extension_options(library: str, cuda_architectures: Sequence[str]) -> dict[str, list[str]]:
    """Return the sources and flags of `library` for `cpp_extension.load`. No architectures means the CPU."""
    sources = ["bindings.cpp", *SOURCES[library]["cuda" if cuda_architectures else "cpu"]]
    cuda_flags = ["-O3", *LIBRARY_NVCC_FLAGS.get(library, [])]
    if HOPPER_ARCHITECTURE in cuda_architectures and SOURCES[library].get("sm_90a"):
        sources += SOURCES[library]["sm_90a"]
        cuda_flags.append("-DREFIMPL_SM90")
    host_flags = ["-O2", "-DUSE_CUDA"] if cuda_architectures else get_cpu_flags()
    return {
        "sources": [str(CSRC / source) for source in sources],
        "extra_cflags": [STABLE_ABI_FLAG, f"-DREFIMPL_LIBRARY_{library.upper()}", *host_flags],
        "extra_cuda_cflags": cuda_flags,
        "extra_ldflags": ["-L."],
    }


def compile_library(
    library: str, build_directory: Path, cuda_architectures: Sequence[str], verification_code: str = ""
) -> Path:
    """Compile and load `library` in a subprocess.

    Args:
        library: A key of `SOURCES`.
        build_directory: An existing directory for the build's files.
        cuda_architectures: Names as in `TORCH_CUDA_ARCH_LIST`; empty for the CPU.
        verification_code: Python source that the subprocess runs after loading the library.

    Returns:
        The path of the binary, in `build_directory`.
    """
    find_cxx_compiler()
    environment = os.environ | {
        "PATH": os.pathsep.join([os.environ.get("PATH", ""), ninja.BIN_DIR]),  # not on PATH unless the venv is active
        "PYTHONPATH": os.pathsep.join([str(CSRC.parents[1]), *filter(None, sys.path)]),
    }
    if cuda_architectures:
        cuda_home = find_cuda_home(find_nvcc())
        environment |= {"CUDA_HOME": str(cuda_home), "TORCH_CUDA_ARCH_LIST": ";".join(cuda_architectures)}
        if cudart := next(cuda_home.glob("lib/libcudart.so.*"), None):  # the wheels lack the name that -lcudart needs
            (build_directory / "libcudart.so").symlink_to(cudart)
    options = {
        "name": library,
        "build_directory": str(build_directory.absolute()),
        "is_python_module": False,
        **get_extension_options(library, cuda_architectures),
    }
    script = f"from torch.utils import cpp_extension; cpp_extension.load(**{options!r})\n{verification_code}"
    process = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=build_directory, capture_output=True, text=True
    )
    if process.returncode:
        raise KernelUnavailableError(
            f"the build failed (exit status {process.returncode}):\n{process.stderr[-2000:].strip()}"
        )
    return build_directory / f"{library}.so"


def find_cxx_compiler() -> str:
    """Return the path of the C++ compiler: `CXX`, or else `c++`."""
    name = os.environ.get("CXX", "c++")
    if path := shutil.which(name):
        return path
    raise KernelUnavailableError(f"there is no C++ compiler ({name}); install one, or set CXX to its path")


def find_nvcc() -> str:
    """Return the nvcc in `CUDA_HOME`, or else that of the `cuda` extra, which matches torch, or else the system's."""
    if not torch.version.cuda:
        raise KernelUnavailableError(f"torch {torch.__version__} was built without CUDA")
    major = int(torch.version.cuda.split(".")[0])
    homes = [os.environ.get("CUDA_HOME"), *(os.path.join(entry, "nvidia", f"cu{major}") for entry in sys.path)]
    candidates = [*(os.path.join(home, "bin", "nvcc") for home in homes if home), "nvcc", "/usr/local/cuda/bin/nvcc"]
    for candidate in candidates:
        if path := shutil.which(candidate):
            return path
    remedy = f"install a CUDA {major} toolkit and set CUDA_HOME to its root"
    if major >= 13:  # older wheels have no nvcc
        remedy = f"""run `pip install ".[cuda]"` in refimpl's directory, or {remedy}"""
    raise KernelUnavailableError(f"there is no nvcc; {remedy}")


def find_cuda_home(nvcc: str) -> Path:
    """Return the root of the toolkit of `nvcc`, which may be a symbolic link or a wrapper script outside it."""
    dry_run = subprocess.run([nvcc, "--dryrun", "-c", "any.cu"], capture_output=True, text=True).stderr
    match = re.search(r"^#\$ _HERE_=(.+)$", dry_run, re.MULTILINE)
    return (Path(match[1], "nvcc") if match else Path(nvcc)).resolve().parents[1]
