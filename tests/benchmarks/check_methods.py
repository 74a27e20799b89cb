"""Every method trains and predicts on the default device, with the fused kernels. `run.py --checks` runs this file."""

import logging

import pytest
import torch
from helpers import write_image_directory, write_table

from refimpl import catalog
from refimpl.model import Model
from refimpl.runs import Run, train_run

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def require_graph_capture(caplog):
    caplog.set_level(logging.WARNING)
    yield
    assert not [record for record in caplog.get_records("call") if "CUDA graphs" in record.getMessage()]


@pytest.mark.parametrize("method", catalog.GENERALIZATION)
def test_generalization_method_learns_from_images(method, tmp_path):
    classes = dict.fromkeys(["ink", "oil", "pencil"], ["cat", "dog", "owl"])
    if catalog.SMALL_CNN in catalog.METHODS[method].reads:
        data = write_image_directory(tmp_path / "images", classes, 8)
        settings = {"steps": 100, "batch_size": 8, "backend": "kernel"}
        run = Run(method, str(data), ["oil"], backbone="small-cnn", image_size=32, settings=settings)
    else:
        data = write_table(tmp_path / "rows.csv", ("wet", "dry"))
        run = Run(method, str(data), ["south"])
    assert train_run(run, tmp_path / "run", device=DEVICE)["metrics"]["overall"] > 60
    assert_predictions_match_the_cpu(tmp_path / "run", data)


@pytest.mark.parametrize("method", catalog.ADAPTATION)
def test_adaptation_method_learns_from_a_table(method, tmp_path):
    data = write_table(tmp_path / "rows.csv")
    (tmp_path / "tree.nwk").write_text("((north,east),(south,west));")
    settings = catalog.METHODS[method].filter_settings({"steps": 200, "width": 32, "backend": "kernel"})
    run = Run(method, str(data), taxonomy=str(tmp_path / "tree.nwk"), settings=settings)
    assert min(train_run(run, tmp_path / "run", device=DEVICE)["metrics"]["per_source"].values()) > 60
    assert_predictions_match_the_cpu(tmp_path / "run", data)


def test_tsda_learns_activity_with_the_kernel(tmp_path):
    record = train_run(Run("tsda", "activity", settings={"backend": "kernel"}), tmp_path, device=DEVICE)
    assert record["backend"] == "kernel"
    assert record["metrics"]["target"] > 30  # there are 19 classes


def assert_predictions_match_the_cpu(run_directory, data):
    actual = Model(run_directory, DEVICE).predict(data).probabilities
    expected = Model(run_directory, "cpu").predict(data).probabilities
    torch.testing.assert_close(actual, expected, atol=0.1, rtol=0)  # a GPU runs image networks in bfloat16
