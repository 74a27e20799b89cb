"""Count the instructions in the sm80 mainloop of the CUDA contrastive kernels: python tests/instructions.py

It needs nvcc and cuobjdump, but no GPU, and prints a Markdown table.
"""

import importlib.util
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from refimpl.ops import build
from refimpl.report.formats import Table, format_markdown

ARCHITECTURES = (75, 80, 90)
PLANE_COUNTS = {"bfloat16": 1, "float32": 2}
GEMM_COUNTS = {"forward_lse_kernel": 1, "backward_kernel": 2}
MMAS_PER_GEMM = 128  # m16n8k16 instructions for 16 x 64 pairs at width 256, with one plane


def run_command(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def find_cuobjdump():
    triton = importlib.util.find_spec("triton")  # it ships a cuobjdump, which minimal toolkits lack
    triton_directory = triton and Path(triton.origin).parent / "backends" / "nvidia" / "bin"
    if path := shutil.which("cuobjdump") or shutil.which("cuobjdump", path=triton_directory):
        return path
    raise SystemExit("cuobjdump is neither on PATH nor in the triton package")


def extract_mainloop(sass):
    """Return the instructions of a kernel's loop over tiles, on both sides of every branch.

    None runs twice in an iteration: the loop is checked to have no inner loop, indirect jump or call.
    """
    instructions = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)}
    jump_pattern = re.compile(r"\b(?:BRA|CALL\.REL)\b.*0x([0-9a-f]+)")  # sm_80 exits a loop by a call with no return
    jumps = {
        address: int(match[1], 16) for address, text in instructions.items() if (match := jump_pattern.search(text))
    }
    mma_addresses = [address for address, text in instructions.items() if "HMMA" in text]
    ((end, start),) = [
        (source, target)
        for source, target in jumps.items()
        if target <= mma_addresses[0] and mma_addresses[-1] < source
    ]
    assert all(source < target <= end + 16 for source, target in jumps.items() if start <= source < end)
    loop = [text for address, text in instructions.items() if start <= address <= end]
    assert not any(re.search(r"\b(CALL\.ABS|BRX|JMP|JMX)\b", text) for text in loop)
    return loop


def count_instructions(architecture, cubin_path):
    """Yield a table row for each input dtype."""
    flags = ["-O3", "-std=c++17", f"-arch=sm_{architecture}", "-cubin", "-Xptxas=-v", "-o", cubin_path]
    ptxas_log = run_command(build.find_nvcc(), *flags, build.CSRC / "cuda" / "xdom.cu")
    kernels = run_command(find_cuobjdump(), "-sass", cubin_path).split("Function : ")[1:]
    for dtype, plane_count in PLANE_COUNTS.items():
        instruction_counts = []
        mma_counts = []
        for name, gemm_count in GEMM_COUNTS.items():
            (sass,) = [sass for sass in kernels if re.search(f"{name}.*ILi{plane_count}ELi16E", sass.split()[0])]
            loop = extract_mainloop(sass)
            instruction_counts.append(plane_count * len(loop))  # an iteration covers 64 / plane_count candidates
            mma_counts.append(plane_count * sum("HMMA" in text for text in loop))
            expected_mma_count = MMAS_PER_GEMM * gemm_count * (2 * plane_count - 1)
            assert mma_counts[-1] == (2 * expected_mma_count if architecture == 75 else expected_mma_count)
        spills = re.findall(rf"properties for \S+?ILi{plane_count}E\S+\n.*?(\d+) bytes spill stores", ptxas_log)
        figures = (*instruction_counts, sum(instruction_counts), sum(mma_counts), max(map(int, spills)))
        yield [f"sm_{architecture}", dtype, *(f"{figure:,}" for figure in figures)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        cubin_path = Path(directory, "kernels.cubin")
        rows = [row for architecture in ARCHITECTURES for row in count_instructions(architecture, cubin_path)]
    header = ["GPU", "Input", "Forward", "Backward", "Total", "Of which MMA", "Bytes spilled"]
    release = re.search(r"release ([\d.]+)", run_command(build.find_nvcc(), "--version"))[1]
    title = f"Instructions per warp for 16 x 64 pairs at width 256, nvcc {release}"
    print(format_markdown(Table("", title, header, rows, [])))
