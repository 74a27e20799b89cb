"""Building, caching and loading the kernels."""

import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import torch
from helpers import ROOT, run_python

from refimpl import fond, ops
from refimpl.ops import build

CALL_TWICE = """
import torch, warnings
from refimpl.tsda import taxonomist_loss
warnings.simplefilter("always")
for _ in range(2):
    print(float(taxonomist_loss(torch.eye(2), torch.arange(2), torch.zeros(2, 2), backend={!r})))
"""


def write_script(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def load_xdom(device="cpu"):
    return build.load_library("xdom", "refimpl.fond", torch.device(device))


@pytest.fixture
def attempted_builds(tmp_path, monkeypatch):
    """The architectures of every build that is started. Each build fails."""
    attempts = []

    def fail_build(library, build_directory, architectures, verification_code=""):
        attempts.append(architectures)
        raise build.KernelUnavailableError("syntax error in line 7")

    monkeypatch.setenv("REFIMPL_CACHE", str(tmp_path))
    monkeypatch.setattr(build, "compile_library", fail_build)
    return attempts


def test_missing_compiler_warns_once_for_auto_and_raises_for_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("REFIMPL_CACHE", str(tmp_path))
    monkeypatch.setattr(ops, "_load_errors", {})
    monkeypatch.setattr(ops, "_reported_errors", set())
    z = torch.randn(8, 4)
    labels = torch.arange(8) % 2
    with pytest.warns(RuntimeWarning, match="no C\\+\\+ compiler") as caught:
        values = [fond.xdom_loss(z, labels, labels) for _ in range(2)]
    assert len(caught) == 1
    assert values[0] == fond.xdom_loss(z, labels, labels, backend="torch")
    with pytest.raises(build.KernelUnavailableError, match="no-such-compiler"):
        fond.xdom_loss(z, labels, labels, backend="kernel")


def test_unwritable_cache_is_reported(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("REFIMPL_CACHE", str(tmp_path / "file"))
    with pytest.raises(build.KernelUnavailableError, match="set REFIMPL_CACHE"):
        load_xdom()


def test_unsupported_gpu_is_reported(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    with pytest.raises(build.KernelUnavailableError, match="Tesla V100 is older than sm_75"):
        load_xdom("cuda")


def test_library_path_depends_on_torch_version(monkeypatch):
    original_path = build.get_library_path("xdom", "cpu")
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert build.get_library_path("xdom", "cpu") != original_path


def test_library_path_depends_on_sources_in_subdirectories(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "CSRC", Path(shutil.copytree(build.CSRC, tmp_path / "csrc")))
    original_path = build.get_library_path("xdom", "cpu")
    (build.CSRC / "cpu" / "gemm.h").write_text("// changed\n")
    assert build.get_library_path("xdom", "cpu") != original_path


def test_every_source_file_is_listed():
    listed = {source for targets in build.SOURCES.values() for sources in targets.values() for source in sources}
    on_disk = {path.relative_to(build.CSRC).as_posix() for path in build.CSRC.glob("*/*") if path.suffix != ".h"}
    assert listed == on_disk


def test_hopper_sources_are_built_for_sm_90a_only(monkeypatch):
    monkeypatch.setitem(build.SOURCES["xdom"], "sm_90a", ["cuda/hopper.cu"])
    for architectures, expected in [(["8.0", "9.0a"], True), (["8.0", "9.0"], False), ([], False)]:
        options = build.get_extension_options("xdom", architectures)
        assert (str(build.CSRC / "cuda" / "hopper.cu") in options["sources"]) == expected
        assert ("-DREFIMPL_SM90" in options["extra_cuda_cflags"]) == expected


def test_incorrect_kernel_is_not_cached(tmp_path):
    shutil.copytree(build.CSRC.parent, tmp_path / "refimpl")
    header = tmp_path / "refimpl" / "csrc" / "taxonomist_math.h"
    header.write_text(header.read_text().replace("return target.weight_sum", "return 1.01f * target.weight_sum"))
    process = run_python("-c", CALL_TWICE.format("auto"), cwd=tmp_path, env=os.environ | {"REFIMPL_CACHE": "cache"})
    assert process.stderr.count("the kernel's gradient has a relative error") == 1
    assert float(process.stdout.split()[0]) == pytest.approx(2)
    assert not list(tmp_path.glob("cache/kernels/*.so"))
    assert len(list(tmp_path.glob("cache/kernels/*.failed"))) == 1


def test_parallel_builds_succeed_after_killed_build(tmp_path):
    def start_process():
        command = [sys.executable, "-c", CALL_TWICE.format("kernel")]
        environment = os.environ | {"REFIMPL_CACHE": str(tmp_path)}
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, start_new_session=True)

    with start_process() as killed_process:
        while not list(tmp_path.glob("kernels/tmp*")):
            assert killed_process.poll() is None
            time.sleep(0.05)
        os.killpg(killed_process.pid, signal.SIGKILL)
    for process in [start_process(), start_process()]:
        assert float(process.communicate(timeout=600)[0].split()[0]) == pytest.approx(2)
    assert len(list(tmp_path.glob("kernels/*.so"))) == 1


def test_failed_build_is_cached_until_cleared_or_compiler_changes(attempted_builds, tmp_path, monkeypatch):
    def assert_load_fails(message, expected_attempt_count):
        with pytest.raises(build.KernelUnavailableError, match=message):
            load_xdom()
        assert len(attempted_builds) == expected_attempt_count

    assert_load_fails("line 7$", 1)
    assert_load_fails("line 7\n.*`python -m refimpl build` tries again", 1)
    build.clear_failed_builds()
    assert_load_fails("line 7$", 2)
    monkeypatch.setenv("CXX", write_script(tmp_path / "newer-c++"))
    assert_load_fails("line 7$", 3)


def test_build_targets_each_supported_gpu(attempted_builds, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: {1: (6, 1), 2: (9, 0)}.get(index, (7, 5)))
    monkeypatch.setattr(build, "find_nvcc", lambda: write_script(tmp_path / "nvcc"))
    with pytest.raises(build.KernelUnavailableError, match="line 7"):
        load_xdom("cuda")
    assert attempted_builds == [["7.5", "9.0a"]]


def test_compile_only_parses_architectures_and_leaves_no_files(tmp_path, monkeypatch):
    builds = {}

    def record_build(library, build_directory, architectures):
        builds[library] = (build_directory, architectures)

    monkeypatch.setenv("REFIMPL_CACHE", str(tmp_path))
    monkeypatch.setattr(build, "find_nvcc", lambda: "nvcc")
    monkeypatch.setattr(build, "compile_library", record_build)
    lines = list(build.compile_only(["sm_75", "80", "9.0", "sm_90a", "sm_120"]))
    assert "compiled xdom for sm_75, sm_80, sm_90, sm_90a, sm_120 with nvcc" in lines
    assert builds.keys() == {"xdom", "taxonomist"}
    for build_directory, architectures in builds.values():
        assert architectures == ["7.5", "8.0", "9.0", "9.0a", "12.0"]
        assert not build_directory.exists()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("architectures", [["sm_70"], ["sm_80a"], ["ampere"], ["8"], []])
def test_compile_only_rejects_unknown_architectures(architectures):
    with pytest.raises(ValueError, match="architecture"):
        list(build.compile_only(architectures))


def test_nvcc_search_order_is_cuda_home_then_extra_then_system(tmp_path, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name.startswith("/usr/") else which(name))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setenv("PATH", str(tmp_path / "system"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    write_script(tmp_path / "site/nvidia/cu14/bin/nvcc")
    with pytest.raises(build.KernelUnavailableError, match=r'pip install "\.\[cuda\]"'):
        build.find_nvcc()
    for path in ("system/nvcc", "site/nvidia/cu13/bin/nvcc", "home/bin/nvcc"):
        assert write_script(tmp_path / path) == build.find_nvcc()


def test_cuda_home_is_found_behind_wrapper_scripts_and_symlinks(tmp_path):
    nvcc = write_script(tmp_path / "prefix/bin/nvcc", 'echo "#$ _HERE_=${0%/*}\n#$ TOP=elsewhere" >&2')
    symlink = tmp_path / "prefix/targets/x86_64-linux/bin/nvcc"
    symlink.parent.mkdir(parents=True)
    symlink.symlink_to(nvcc)
    for path in (nvcc, str(symlink), write_script(tmp_path / "local/bin/nvcc", f"exec {nvcc}")):
        assert build.find_cuda_home(path) == tmp_path / "prefix"


def test_cuda_extra_does_not_pin_a_version():
    (requirement,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["cuda"]
    assert requirement.startswith("cuda-toolkit[nvcc,")
    assert requirement.partition(";")[0].endswith("]")
    if torch.version.cuda:
        assert any(line.startswith("cuda-toolkit[") and "==" in line for line in metadata.requires("torch"))


def test_reproduce_script_installs_cuda_extra_if_gpu_is_present(tmp_path):
    for name in ("reproduce.sh", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    write_script(tmp_path / ".venv/bin/python", 'echo "$*"')
    environment = os.environ | {"PYTHON": "true", "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    for exit_status, extras in [(1, "[test]"), (1, None), (0, "[test,cuda]"), (0, None)]:
        write_script(tmp_path / "bin/nvidia-smi", f"exit {exit_status}")
        process = subprocess.run(["bash", tmp_path / "reproduce.sh"], env=environment, capture_output=True, text=True)
        assert process.stderr == (f"-m pip install --editable {tmp_path}{extras}\n" if extras else "")
        assert "refimpl sweep quick" in process.stdout
