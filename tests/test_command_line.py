"""The commands, through `main`."""

import csv
import json
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, run_python
from sweep_helpers import in_process  # noqa: F401

from refimpl import catalog
from refimpl.__main__ import METHOD_HELP, main

CASES = ROOT / "tests" / "cases"


def test_train_then_predict(table, tmp_path, capsys):
    out = str(tmp_path / "run")
    options = ["--data", str(table[0]), "--taxonomy", str(table[1]), "--out", out, "--steps", "60"]
    assert main(["train", "--method", "tsda", *options, "--set", "backend=kernel", "width=16"]) == 0
    config = json.loads((tmp_path / "run" / "result.json").read_text())["config"]
    assert config["settings"]["width"] == 16 and config["targets"] == ["south", "west"]
    capsys.readouterr()
    assert main(["predict", out, str(table[0])]) == 0
    output = capsys.readouterr().out
    first, second, *rest = csv.DictReader(output.splitlines())
    assert (first["input"], first["prediction"], second["prediction"], len(rest)) == ("2", "wet", "dry", 84)
    assert float(first["p(wet)"]) + float(first["p(dry)"]) == pytest.approx(1, abs=1e-5)
    assert main(["predict", out, str(table[0]), "--out", str(tmp_path / "predictions.csv")]) == 0
    assert (tmp_path / "predictions.csv").read_text() == output
    assert main(["predict", out, str(table[0]), "--out", str(table[0])]) == 1


@pytest.mark.parametrize(
    ("options", "row_count"),
    [("linear-by-domain --data vowels", 1520), ("erm --data shapes --image-size 8 --steps 1", 2800)],
)
def test_predictions_for_a_named_data_set(options, row_count, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--method", *options.split(), "--out", "run", "--predictions", "predictions.csv"]) == 0
    assert len(pd.read_csv("predictions.csv")) == row_count


def test_prediction_warning_is_one_plain_message(table, tmp_path, capsys):
    assert main(["train", "--method", "linear", "--data", str(table[0]), "--out", str(tmp_path / "run")]) == 0
    pd.read_csv(table[0]).assign(height=None).to_csv(tmp_path / "blank.csv", index=False)
    capsys.readouterr()
    assert main(["predict", str(tmp_path / "run"), str(tmp_path / "blank.csv")]) == 0
    error_output = capsys.readouterr().err
    assert error_output.startswith("warning: ") and "height" in error_output and ".py" not in error_output


@pytest.mark.usefixtures("in_process")
def test_regression_through_sweep_train_and_predict(table, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = pd.read_csv(table[0])
    values = 100 + 10 * rows.height
    rows.assign(label=values.where(rows.label.notna())).to_csv("values.csv", index=False)
    assert main(["sweep", "--data", "values.csv", "--task", "regression", "--seeds", "1", "--steps", "2"]) == 0
    command = capsys.readouterr().out.partition("python -m refimpl")[2].replace("\\\n", "").split()
    assert "--task" in command and main(command) == 0
    assert main(["predict", "model", "values.csv", "--out", "predictions.csv"]) == 0
    assert np.abs(pd.read_csv("predictions.csv").prediction - values).mean() < 2


@pytest.mark.usefixtures("in_process")
def test_own_encoder_through_sweep_train_and_predict(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "signal_encoder", raising=False)
    source = "from torch import nn\ndef build():\n    return nn.Sequential(nn.Conv1d(2, 4, 8), nn.Flatten())\n"
    (tmp_path / "signal_encoder.py").write_text(source)
    y = np.arange(90) % 2
    x = y[:, None, None] + np.random.default_rng(0).normal(0, 0.1, (90, 2, 8))
    np.savez("signals.npz", x=x, y=y, domain=np.arange(90) // 30)
    encoder = ["--encoder", "signal_encoder:build"]
    options = ["--data", "signals.npz", *encoder, "--target", "2", "--set", "steps=20", "lr=0.05"]
    assert main(["sweep", *options, "--seeds", "1", "--methods", "erm", "linear"]) == 0
    assert "--encoder signal_encoder:build" in " ".join(capsys.readouterr().out.replace("\\\n", "").split())
    assert main(["train", "--method", "erm", *options, "--out", "run", "--predictions", "trained.csv"]) == 0
    assert main(["predict", "run", "signals.npz"]) == 1
    assert "--encoder" in capsys.readouterr().err
    assert main(["predict", "run", "signals.npz", *encoder, "--out", "loaded.csv"]) == 0
    assert pd.read_csv("loaded.csv").equals(pd.read_csv("trained.csv"))
    assert pd.read_csv("loaded.csv").prediction.tolist() == y.tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --method fund --data shapes --out o", "unknown method 'fund'"),
        ("train --method erm --data nowhere --out o", "nowhere"),
        ("train --method erm --data pacs --out o", "python -m refimpl download pacs"),
        ("train --method erm --data dt14 --out o --set lr=fast", "'fast'"),
        ("train --method fond-f --data dt14 --out o --set lambda_fair=1", "defined by lambda_fair=0"),
        ("train --method tsda --data shapes --out o", "no pretrained weights"),
        ("train --method erm --data dt14 --split high --out o", "--split needs"),
        ("predict o rows.csv", "no saved model"),
        ("sweep", "needs a budget"),
        ("sweep quick --task regression", "budget fixes task"),
        ("report o", "no records"),
    ],
)
def test_invalid_command_gets_a_message_and_writes_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 1
    assert message in " ".join(capsys.readouterr().err.split())
    assert not list(tmp_path.iterdir())


def test_help_lists_every_method():
    assert set(catalog.METHODS) <= set(METHOD_HELP.replace(";", " ").split())


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports need Python 3.15")
@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("train --help", 0, "tsda-released"),
        ("train --method erm --data d --out o --set lr", 2, "KEY=VALUE"),
        ("sweep --workers 0", 2, "1 or more"),
        ("sweep", 1, "needs a budget"),
    ],
)
def test_help_and_argument_errors_import_no_large_library(arguments, status, message):
    result = run_python("-X", "importtime", "-m", "refimpl", *arguments.split(), env={"COLUMNS": "400"}, cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status and message in result.stdout + result.stderr
    assert "argparse" in imported and not imported & {"torch", "pandas", "numpy"}


@pytest.mark.usefixtures("in_process")
def test_quick_budget_yields_every_table_without_a_warning(tmp_path, capsys):
    options = ["--methods", "erm", "fond", "tsda", "tsda-released", "--steps", "2", "--seeds", "1"]
    assert main(["sweep", "quick", "--out", str(tmp_path), *options]) == 0
    names = {path.name for path in tmp_path.glob("report/*/*")}
    tables = ("fond1", "fond2", "tsda1", "tsda2", "tsda3")
    assert {f"{table}.{suffix}" for table in tables for suffix in ("md", "tex", "csv")} < names
    assert any(name.endswith(".png") for name in names)
    output = capsys.readouterr()
    assert "download: nothing" in output.err and "time: about" in output.err and "warning" not in output.err.lower()
    lines = output.out.splitlines()
    assert len(lines) < 25 and max(map(len, lines[1:])) <= 120


@pytest.mark.parametrize("method", ["erm", "tsda+"])
@pytest.mark.parametrize(
    "case", ["clean", "constant_column", "float_labels", "nfd", "offset", "r_na", "sentinel_source"]
)
def test_irregular_tables_score_as_the_clean_one(case, method, tmp_path, capsys):
    options = ["--data", str(CASES / f"{case}.csv"), "--target", "d", "--out", str(tmp_path)]
    options += ["--taxonomy", str(CASES / "tree.nex")] if method == "tsda+" else ["--steps", "100"]
    assert main(["train", "--method", method, *options, "--predictions", str(tmp_path / "predictions.csv")]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out)["target" if method == "tsda+" else "overall"] == 100
    assert "recall" in output.err.lower() and max(map(len, output.err.splitlines())) <= 120
    assert pd.read_csv(tmp_path / "predictions.csv").shape[1] == 4
