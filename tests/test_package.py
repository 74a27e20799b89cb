"""The package as a whole: its imports, and the code, commands and links in its manual."""

import ast
import os
import re
import shlex

import pytest
from helpers import ROOT, run_python, write_table

from refimpl.__main__ import build_parser

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# Each layer imports only from those before it.
LAYERS = """common ops taxonomy method game fond tsda baselines data training variants catalog model runs estimator
experiments sweep report commands __main__""".split()  # noqa: SIM905
FORBIDDEN_IMPORTS = {
    "report": set(LAYERS) - {"common", "taxonomy", "report"},
    "data": {"ops", "method", "game", "fond", "tsda", "baselines"},
    "training": {"game", "fond", "tsda", "baselines"},
}

# Assertions that run after each page's Python blocks.
POSTCONDITIONS = {
    "README.md": """
assert logits.grad.any() and projections.grad.any()
assert list(predictions[-23:]) == [("wet", "dry")[i % 2] for i in range(23)]""",
    "api.md": """
assert list(answers) == list(found.labels) and list(answers[-23:]) == [("wet", "dry")[i % 2] for i in range(23)]
assert widths.shape == (len(rows),) and len(scores) == 2 and scores.mean() > 0.85
assert torch.allclose(exported.module()(*inputs).softmax(1), found.probabilities, atol=1e-5)
if __name__ == "__main__":
    assert record["config"]["targets"] == ["south", "west"] and not failures and "Recommended: linear" in summary""",
    "encoders.md": """
assert np.mean(np.array(predictions.labels) == np.where(is_loud, "loud", "quiet")) > 0.9""",
    "losses.md": """
assert torch.allclose(task + xdom + fair, criterion(logits, projections, labels, domains))
assert torch.allclose(xdom, contrastive_only) and learned.temperature.grad and with_bank > 0
assert torch.allclose(loss, same) and distances[0].tolist() == [0, 2, 4, 4]""",
    "extending.md": """
assert record["selected"]["validation"] == 100 and record["config"]["settings"]["penalty"] == 1""",
}


def test_importing_the_losses_needs_only_torch_and_changes_no_global_state():
    script = """
import logging, os, sys, torch
def get_state():
    flags = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark, torch.cuda.is_initialized()
    return flags, torch.get_num_threads(), torch.get_rng_state().tolist(), dict(os.environ), logging.root.handlers[:]
state = get_state()
modules = set(sys.modules)
import refimpl.fond, refimpl.tsda, refimpl.taxonomy
assert get_state() == state
print(*{name.split(".")[0] for name in set(sys.modules) - modules} - sys.stdlib_module_names - {"torch"})
"""
    process = run_python("-c", script)
    assert process.stdout.split() == ["refimpl"], process.stderr


def list_imported_layers(path):
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            module = list(package[: len(package) + 1 - node.level]) if node.level else []
            module += node.module.split(".") if node.module else []
            if module[0] == "refimpl":
                yield from {[*module, alias.name][1] for alias in node.names} - {"__version__"}


def test_each_layer_imports_only_lower_layers():
    package = ROOT / "refimpl"
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        layer = path.relative_to(package).with_suffix("").parts[0]
        allowed = set(LAYERS[: LAYERS.index(layer) + 1]) - FORBIDDEN_IMPORTS.get(layer, set())
        assert set(list_imported_layers(path)) <= allowed, path


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example_learns(path):
    launcher = []
    if path.stem == "ddp":
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    process = run_python(*launcher, path, timeout=600)
    assert process.returncode == 0, process.stderr
    assert float(re.findall(r"accuracy (\d\S*)", process.stdout)[-1]) > 0.85


def list_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def run_beside_example_files(script, directory):
    write_table(directory / "rows.csv")
    (directory / "tree.nwk").write_text("((north,east),(south,west));")
    (directory / "page.py").write_text(script, "utf-8")
    process = run_python("page.py", cwd=directory, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if list_code_blocks(page, "python")], ids=lambda p: p.name)
def test_python_in_the_manual_runs(page, tmp_path):
    script = "\n".join([*list_code_blocks(page, "python"), POSTCONDITIONS.get(page.name, "")])
    run_beside_example_files(script, tmp_path)


def test_python_in_the_manual_of_0_2_0_runs_unchanged(tmp_path):
    output = run_beside_example_files((ROOT / "tests" / "saved" / "manual.txt").read_text("utf-8"), tmp_path)
    assert "['wet', 'dry', 'wet', 'dry'" in output
    assert "'validation': 100.0" in output
    assert "index.html" in output


@pytest.mark.parametrize("name", ["api", "other-pages"])
def test_python_in_the_manual_of_0_3_0_runs_unchanged(name, tmp_path):
    """Each file ends its pages' code with assertions."""
    run_beside_example_files((ROOT / "tests" / "manuals" / f"0.3.0-{name}.txt").read_text("utf-8"), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_in_the_manual_parse(page):
    for line in "".join(list_code_blocks(page, "sh")).replace("\\\n", "").splitlines():
        if command := re.match(r"python -m refimpl (.*)|bash reproduce.sh ((?:quick|standard|paper).*)", line):
            assert build_parser().parse_args(shlex.split(command[1] or f"sweep {command[2]}", comments=True)).command


def list_anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_manual_resolve(page):
    text = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        destination = page.parent / path if path else page
        assert destination.exists(), path
        assert not anchor or anchor in list_anchors(destination), f"{path}#{anchor}"
