"""Benchmark result files as Markdown. As a script, it regenerates the tables in docs/performance.md."""

import itertools
import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "performance.md"
RESULT_DIRECTORY = ROOT / "results" / "benchmarks"
HEADER = ["Workload", "Ours, ms", "Fastest peer, ms", "Speed-up", "Ours, MB", "Peer, MB", "Matrix rate"]


def format_number(value):
    return f"{value:.3g}" if value < 1000 else f"{value:.0f}"


def get_median(entry):
    return entry["milliseconds"][1]


def format_megabytes(entry):
    return format_number(entry["megabytes"]) if "megabytes" in entry else ""


def get_workload(entry):
    return ", ".join(filter(None, [f"{entry['family']} {entry['shape']}", entry["precision"]]))


def build_row(workload, entries, matmul_flops):
    timed = {entry["implementation"]: entry for entry in entries if "error" not in entry}
    row = dict.fromkeys(HEADER, "") | {"Workload": workload, "Ours, ms": "not timed"}
    ours = timed.pop("refimpl", None)
    peer = min(timed.values(), key=get_median, default=None)
    if ours:
        row["Ours, ms"] = format_number(get_median(ours))
        row["Ours, MB"] = format_megabytes(ours)
    if ours and ours["flop_count"] and ours["precision"] in matmul_flops:
        row["Matrix rate"] = f"{1e3 * ours['flop_count'] / get_median(ours) / matmul_flops[ours['precision']]:.0%}"
    if peer:
        row["Fastest peer, ms"] = f"{format_number(get_median(peer))} ({peer['implementation']})"
        row["Peer, MB"] = format_megabytes(peer)
    if ours and peer:
        row["Speed-up"] = f"{get_median(peer) / get_median(ours):.1f}x"
    return list(row.values())


def format_result(result):
    """Return a section with the machine, the checks, one table row for each workload, and the failures."""
    machine = result["machine"]
    rates = ", ".join(f"{rate / 1e12:.3g} in {precision}" for precision, rate in machine["matmul_flops"].items())
    lines = [
        f"### {machine['gpu'] or machine['cpu']}",
        "",
        f"{machine['core_count']} CPU cores and torch {machine['torch']}. TFLOP/s of a large matrix product: {rates}.",
    ]
    for label, passed in [("Passed", True), ("Failed", False)]:
        if names := [check["name"] for check in result["checks"] if check["passed"] == passed]:
            lines.append(f"{label}: {'; '.join(names)}.")
    rows = [HEADER, ["---"] * len(HEADER)]
    for workload, entries in itertools.groupby(result["timings"], get_workload):
        rows.append(build_row(workload, entries, machine["matmul_flops"]))
    lines += ["", *(f"| {' | '.join(row)} |" for row in rows)]
    if failures := [entry for entry in result["timings"] if "error" in entry]:
        names = "; ".join(f"{entry['implementation']} on {get_workload(entry)}" for entry in failures)
        lines += ["", f"Not timed, because of an error: {names}."]
    return "\n".join(lines) + "\n"


def render_page():
    """Return the text of docs/performance.md, with one section for each committed result file."""
    results = [json.loads(path.read_text("utf-8")) for path in sorted(RESULT_DIRECTORY.glob("*.json"))]
    results.sort(key=lambda result: not result["machine"]["gpu"])
    sections = "\n".join(map(format_result, results))
    pattern = r"(?<=<!-- benchmarks -->\n).*(?=<!-- end of benchmarks -->)"
    text, count = re.subn(pattern, lambda _: sections, PAGE.read_text("utf-8"), flags=re.DOTALL)
    assert count == 1, f"{PAGE} lacks the comments that enclose the benchmark tables"
    return text


if __name__ == "__main__":
    PAGE.write_text(render_page(), "utf-8")
