"""Regression through runs, records and saved models."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY_IMAGE_OPTIONS, assert_close, have_equal_weights, train_on_cpu, write_image_directory
from sklearn import metrics

from refimpl import catalog, runs
from refimpl.model import Model

REGRESSION_METHODS = [
    name for name, entry in catalog.METHODS.items() if entry.method.supports_regression and catalog.TABLE in entry.reads
]
OPTIONS = {"task": "regression", "targets": ["c", "d"]}


def build_frame(offset=0.0):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(240, 2)), columns=["u", "v"])
    label = offset + 30 * frame.u - 10 * frame.v + rng.normal(size=240)
    return frame.assign(domain=np.repeat(list("abcd"), 60), label=label)


def write_frame(frame, path):
    frame.to_csv(path, index=False)
    return path


def test_the_promised_methods_support_regression():
    assert {"tsda+", "tsda", "source-only", "dann", "erm", "linear", "linear-by-domain"} <= set(REGRESSION_METHODS)


@pytest.mark.parametrize("name", REGRESSION_METHODS)
def test_record_and_saved_model_agree_with_scikit_learn(name, tmp_path):
    frame = build_frame(offset=1.7e9)  # float32 cannot tell such labels apart
    record = train_on_cpu(tmp_path, name, write_frame(frame, tmp_path / "rows.csv"), 100, **OPTIONS)
    targets = frame[120:]
    values = Model(tmp_path).predict(targets).values.numpy()
    scores = record["metrics"]
    assert scores["r2"] > 0.5
    assert scores["r2"] == pytest.approx(metrics.r2_score(targets.label, values), abs=1e-5)
    assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(targets.label, values), rel=1e-4)
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(targets.label, values), rel=1e-4)
    assert scores["per_domain"]["d"] == pytest.approx(metrics.r2_score(targets.label[60:], values[60:]), abs=1e-5)
    assert record["config"]["task"] == "regression"


@pytest.mark.parametrize("name", ["erm", "tsda"])
def test_exported_module_and_prediction_table_hold_values(name, tmp_path):
    frame = build_frame(offset=100)
    train_on_cpu(tmp_path, name, write_frame(frame, tmp_path / "rows.csv"), **OPTIONS)
    model = Model(tmp_path)
    predictions = model.predict(frame)
    inputs = model.preparation.rows(frame)[1], torch.arange(240) // 60
    assert_close(torch.export.export(model.module(), inputs).module()(*inputs), predictions.values, 1e-5)
    header, rows = predictions.build_table()
    assert header == ["input", "prediction"]
    assert [value for _, value in rows] == predictions.values.tolist()
    assert (model.task, model.classes) == ("regression", [])


@pytest.mark.parametrize("name", ["erm", "tsda"])
def test_target_labels_never_reach_the_method(name, tmp_path):
    frame = build_frame()
    is_source = frame.domain < "c"
    records = [
        train_on_cpu(tmp_path / case, name, write_frame(frame.assign(label=label), tmp_path / f"{case}.csv"), **OPTIONS)
        for case, label in [("constant", frame.label.where(is_source, 1e6 + 0.1)), ("blank", frame.label[is_source])]
    ]
    assert have_equal_weights(tmp_path / "constant", tmp_path / "blank")
    assert Model(tmp_path / "constant").method.spec.target == Model(tmp_path / "blank").method.spec.target
    assert records[0]["selected"] == records[1]["selected"]
    assert records[0]["metrics"]["r2"] is None  # undefined for constant labels
    assert records[1]["metrics"]["rmse"] is None


def test_method_that_needs_classes_refuses_by_name(tmp_path):
    with pytest.raises(runs.IncompatibleDataError, match="fond needs classes.*'erm'"):
        train_on_cpu(tmp_path, "fond", write_frame(build_frame(), tmp_path / "rows.csv"), **OPTIONS)


def test_data_with_classes_is_never_trained_on_as_regression(tmp_path):
    with pytest.raises(ValueError, match="regression"):
        train_on_cpu(
            tmp_path / "run", "erm", write_image_directory(tmp_path / "photos"), task="regression", **TINY_IMAGE_OPTIONS
        )
