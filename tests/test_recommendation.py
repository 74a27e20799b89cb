"""The recommendation that ends a sweep on a user's data."""

import sys

import numpy as np
import pandas as pd
import pytest
from report_records import write_held_out_runs

from refimpl.report import write_report
from refimpl.report.statistics import compute_prediction_interval

LINEAR_SCORES = [76, 78, 80, 78]


@pytest.fixture(autouse=True)
def hide_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


def read_advice(root):
    return " ".join(write_report(root).split())


@pytest.mark.parametrize(
    ("scores", "skewed_scores", "expected"),
    [
        ([94] * 4, [90] * 4, "Recommended: dann. It leads linear"),
        (
            [94] * 4,
            [43] * 4,
            "Recommended: linear. dann leads it by 16.0 points on the held-out domains, but trails it",
        ),
        ([94] * 4, [], "Recommended: linear. dann leads it, but has not been tested on skewed domains"),
        ([99, 60, 99, 60], [90] * 4, "Recommended: linear. Nothing beats it"),
    ],
)
def test_adaptation_must_lead_consistently_and_survive_skew(scores, skewed_scores, expected, tmp_path):
    write_held_out_runs(tmp_path, "linear", LINEAR_SCORES)
    write_held_out_runs(tmp_path, "linear", LINEAR_SCORES, target_skew=True)
    write_held_out_runs(tmp_path, "dann", scores)
    write_held_out_runs(tmp_path, "dann", skewed_scores, target_skew=True)
    assert expected in read_advice(tmp_path)


def test_tree_ensemble_is_recommended_with_a_prediction_interval(tmp_path):
    write_held_out_runs(tmp_path, "linear", LINEAR_SCORES)
    write_held_out_runs(tmp_path, "extra-trees", [80, 84, 88, 84])
    advice = read_advice(tmp_path)
    assert "Recommended: extra-trees." in advice
    assert "about 84.0% accuracy, and 75.4 to 92.6" in advice  # 84 ± 2.353 * 3.266 * sqrt(1 + 1/4)


def test_prediction_interval_has_its_nominal_coverage():
    draws = np.random.default_rng(0).normal(70, 10, (2000, 4))
    intervals = np.array([compute_prediction_interval(pd.Series(row[:3]), 0.9) for row in draws])
    is_covered = (intervals[:, 0] <= draws[:, 3]) & (draws[:, 3] <= intervals[:, 1])
    assert is_covered.mean() == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize(
    ("distances", "expected", "unexpected"),
    [
        ({"a": 1.2, "b": 0.9, "c": 1.0}, "expect about 78.0%", "far"),
        ({"a": 1.2, "b": 0.9, "c": 4.0}, "lie far from every source: 'c'", "cannot be estimated"),
        ({"a": 3.0, "b": 0.9, "c": 4.0}, "cannot be estimated: 2 of 3", "expect about"),
    ],
)
def test_distant_targets_get_no_estimate(distances, expected, unexpected, tmp_path):
    write_held_out_runs(tmp_path, "linear", LINEAR_SCORES, distances)
    advice = read_advice(tmp_path).partition("Recommended")[2]
    assert expected in advice
    assert unexpected not in advice


def test_regression_recommends_the_lowest_error(tmp_path):
    options = {"metric": "per_domain_rmse", "task": "regression"}
    write_held_out_runs(tmp_path, "linear", [200, 220, 240], **options)
    write_held_out_runs(tmp_path, "tsda+", [100, 110, 120], **options)
    advice = read_advice(tmp_path)
    assert "Recommended: tsda+." in advice
    assert "about 110 RMSE, and 76.28 to 143.7" in advice
    assert "--task regression" in advice


def test_method_that_lacks_a_fold_is_not_a_candidate(tmp_path):
    write_held_out_runs(tmp_path, "linear", LINEAR_SCORES)
    write_held_out_runs(tmp_path, "boosting", [100, 100])
    assert "Recommended: linear." in read_advice(tmp_path)
