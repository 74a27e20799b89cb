"""A method's results may change only together with a version, or a sweep would reuse stale runs.

After an intended change, raise the method's `version` (or a version in `refimpl/common/schema.py`) and run

    python tests/test_golden_outputs.py --update [METHOD ...]

Without `--update` that command compares bit for bit, which checks a refactoring on the CPU that wrote the files.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from refimpl import catalog
from refimpl.model import Model
from refimpl.runs import Run, train_run

GOLDEN_DIRECTORY = Path(__file__).with_name("golden_outputs")
TOLERANCE = 1e-3  # on a probability; another CPU's rounding stays well below it
DOMAINS = ["east", "north", "south", "west"]


def write_inputs(directory):
    """Write a table, a taxonomy and an image directory. The last domain is the target, and one class is linked."""
    rng = np.random.default_rng(0)
    lines = ["domain,label,a,b,c,colour"]
    for domain_index, domain in enumerate(DOMAINS):
        for row_index in range(24 + domain_index):
            label = row_index % (2 if domain in ("north", "south") else 3)
            a, b, c = 2 * np.eye(3)[label] + 0.3 * domain_index + rng.normal(size=3)
            lines.append(f"{domain},class{label},{a:.4f},{b:.4f},{c:.4f},{rng.choice(['red', 'green', 'blue'])}")
            if row_index < 10:
                pixels = 60 * label + 10 * domain_index + rng.integers(100, size=(18, 20, 3))
                path = directory / "images" / domain / f"class{label}" / f"{row_index}.png"
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels.astype(np.uint8)).save(path)
    (directory / "table.csv").write_text("\n".join(lines) + "\n")
    (directory / "tree.nwk").write_text("((east,north),(south,(west)));")
    return directory


def build_runs(method, directory):
    """Return a short run of `method` for each kind of input that it accepts."""
    entry = catalog.METHODS[method]
    setting_names = entry.method.Config.__dataclass_fields__
    short = {"steps": 6, "batch_size": 4, "width": 8, "lr": 0.01, "eval_every": 4, "amp": False}
    short["lambda_cad"] = 0.1  # with its default weight, that term moves no probability by the tolerance
    settings = {name: value for name, value in short.items() if name in setting_names}
    table = str(directory / "table.csv")
    runs = {}
    if method in catalog.ADAPTATION:
        runs["adaptation"] = Run(method, table, ["west"], taxonomy=str(directory / "tree.nwk"), settings=settings)
    if method in catalog.GENERALIZATION and catalog.TABLE in entry.reads:
        runs["table"] = Run(method, table, ["west"], settings=settings)
    if method in catalog.GENERALIZATION and catalog.SMALL_CNN in entry.reads:
        options = {"backbone": "small-cnn", "image_size": 16, "settings": settings | {"lr": 1e-3}}
        runs["images"] = Run(method, str(directory / "images"), ["west"], **options)
    return runs


def compute_outputs(method, directory):
    """Return the code version and some predicted probabilities of each of `method`'s runs."""
    outputs = {}
    for case, run in build_runs(method, directory).items():
        output_directory = directory / "runs" / method / case
        record = train_run(run, output_directory, device="cpu")
        probabilities = Model(output_directory).predict(run.data).probabilities
        outputs[case] = {"code": record["code"], "probabilities": probabilities[::7].flatten().tolist()}
    return outputs


def read_golden_outputs(method):
    path = GOLDEN_DIRECTORY / f"{method}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def compute_max_error(actual, expected):
    if len(actual["probabilities"]) != len(expected["probabilities"]):
        return np.inf
    return np.abs(np.subtract(actual["probabilities"], expected["probabilities"])).max()


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("golden"))


@pytest.mark.parametrize("method", catalog.METHODS)
def test_results_change_only_with_a_version(method, input_directory):
    actual = compute_outputs(method, input_directory)
    expected = read_golden_outputs(method)
    update_command = f"python tests/test_golden_outputs.py --update {method}"
    assert actual.keys() == expected.keys(), f"the golden outputs are incomplete: run `{update_command}`"
    for case in actual:
        assert actual[case]["code"] == expected[case]["code"], f"a version changed: run `{update_command}`"
        error = compute_max_error(actual[case], expected[case])
        assert error <= TOLERANCE, f"the {case} results changed: raise a version, then run `{update_command}`"


def compare_or_update(method, directory, update):
    """Print each run's error against its golden output, and return whether the comparison or update succeeded."""
    actual = compute_outputs(method, directory)
    expected = read_golden_outputs(method)
    for case in actual.keys() & expected.keys():
        error = compute_max_error(actual[case], expected[case])
        has_same_version = actual[case]["code"] == expected[case]["code"]
        if error:
            print(f"{method} ({case}): max error {error:.2g}, {'same' if has_same_version else 'new'} version")
        if error > (TOLERANCE if update else 0) and (has_same_version or not update):
            return False
    if update:
        lines = [f"{json.dumps(case)}: {json.dumps(output)}" for case, output in actual.items()]
        (GOLDEN_DIRECTORY / f"{method}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("methods", nargs="*", default=list(catalog.METHODS))
    parser.add_argument("--update", action="store_true", help="rewrite the files, unless a version must be raised")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = write_inputs(Path(temporary_directory))
        changed = [name for name in arguments.methods if not compare_or_update(name, directory, arguments.update)]
    if changed:
        sys.exit(f"the results of {', '.join(changed)} differ from the golden outputs")
    print(f"{len(arguments.methods)} methods {'updated' if arguments.update else 'match bit for bit'}")


if __name__ == "__main__":
    main()
