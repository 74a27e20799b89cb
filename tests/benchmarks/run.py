"""Time the losses and the training step beside their peers, on a GPU if there is one, and write one result file.

Worker processes compile the cases in parallel, and then time them one at a time. A failure is recorded, and the rest
continues. The exit status is 1 if a check, or one of this package's own cases, failed.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path

import checks
import summary
import timing
from cases import IS_GPU, OURS, list_cases

BYTES_PER_WORKER = 5e9
IDLE_SECONDS = 15  # on a CPU, timings were several times too long in the first seconds after the compilations


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="time only the cases whose name matches")
    parser.add_argument("--checks", action="store_true", help="first build, test, sanitize and train every method")
    parser.add_argument("--out", type=Path, default=checks.ROOT / "out", help="the output directory")
    return parser.parse_args()


def assign_workers(cases, stack):
    """Return a single-process executor for each case. A peer's CUDA fault cannot reach our cases, nor ours a peer's."""

    def start_worker():
        return stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))

    peer_count = max(1, min(os.cpu_count() - 2, int(timing.get_memory_bytes() / BYTES_PER_WORKER)))
    peer_workers = itertools.cycle([start_worker() for _ in range(peer_count)])
    our_worker = start_worker()
    by_implementation = sorted(cases, key=lambda case: case.implementation)  # spreads the slowest compilers evenly
    return {case.name: our_worker if case.implementation == OURS else next(peer_workers) for case in by_implementation}


def measure_case(case, worker):
    entry = {key: getattr(case, key) for key in ["family", "shape", "precision", "implementation", "flop_count"]}
    try:
        return entry | worker.submit(timing.time_case, case).result()
    except Exception as error:
        return entry | {"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]}


def write_result(result, path):
    """Write JSON with one line for each check and each timing."""
    lists = {key: ",\n".join(map(json.dumps, result[key])) for key in ["checks", "timings"]}
    parts = [f'"machine": {json.dumps(result["machine"])}', *(f'"{key}": [\n{text}\n]' for key, text in lists.items())]
    path.write_text("{" + ",\n".join(parts) + "}\n", "utf-8")


def main():
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    result_path = arguments.out / "benchmark.json"
    result = {"machine": timing.describe_machine(), "checks": [], "timings": []}
    start = time.perf_counter()

    def report_progress(text):
        write_result(result, result_path)
        print(f"{time.perf_counter() - start:4.0f} s  {text}", flush=True)

    if IS_GPU:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers already use every core
    with tempfile.TemporaryDirectory() as scratch_directory, contextlib.ExitStack() as stack:
        cases = [case for case in list_cases(scratch_directory) if re.search(arguments.only, case.name)]
        cases = [case for case in cases if case.required_bytes < 0.7 * timing.get_memory_bytes()]
        workers = assign_workers(cases, stack)
        compilations = [workers[case.name].submit(timing.compile_case, case) for case in cases]
        if arguments.checks:
            commands = checks.list_checks()
            with ThreadPoolExecutor(len(commands)) as threads:
                for check in threads.map(lambda name: checks.run_check(name, commands[name], arguments.out), commands):
                    result["checks"].append(check)
                    report_progress(
                        f"{check['name']}: {'passed' if check['passed'] else 'FAILED'}: {check['last_line']}"
                    )
        wait(compilations)
        time.sleep(0 if IS_GPU else IDLE_SECONDS)
        for case in cases:
            entry = measure_case(case, workers[case.name])
            result["timings"].append(entry)
            report_progress(f"{case.name}: {entry.get('error') or entry['milliseconds'][1]}")

    table = summary.format_result(result)
    (arguments.out / "benchmark.md").write_text(table, "utf-8")
    print(f"\n{table}\nwrote {result_path}")
    has_failed_case = any("error" in entry for entry in result["timings"] if entry["implementation"] == OURS)
    return int(has_failed_case or not all(check["passed"] for check in result["checks"]))


if __name__ == "__main__":
    sys.exit(main())
