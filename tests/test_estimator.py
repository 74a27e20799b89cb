"""The scikit-learn estimators, by hand and through scikit-learn's tools."""

import copy
import pickle
import warnings
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from helpers import assert_close, train_on_cpu
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.metrics import get_scorer, r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

from refimpl import runs
from refimpl.estimator import DomainClassifier, DomainRegressor
from refimpl.model import Model

DOMAIN_COLUMNS = ["region", "site"]


@pytest.fixture
def frame():
    """Six sites in two regions. The offset of `mass` between sites exceeds that between the classes."""
    rng = np.random.default_rng(0)
    site = np.arange(240) // 40
    y = np.arange(240) % 2
    columns = {
        "mass": 2 * y + 3 * site + rng.normal(0, 0.2, 240),
        "colour": rng.choice(["red", "blue"], 240),
        "region": np.where(site % 2, "odd", "even"),
        "site": [f"s{index}" for index in site],
        "y": np.where(y, 10, 2),
    }
    return pd.DataFrame(columns, index=rng.permutation(240))


@pytest.mark.parametrize("method", ["tsda", "fond"])
def test_estimator_equals_the_train_command(method, table, tmp_path, monkeypatch):
    rows = pd.read_csv(table[0])
    X = rows[["height", "width"]]
    taxonomy = table[1] if method == "tsda" else None
    train_on_cpu(tmp_path / "run", method, table[0], 20, taxonomy=taxonomy)
    expected = Model(tmp_path / "run").predict(table[0]).probabilities
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    rng_state = torch.get_rng_state()
    fitted = DomainClassifier(method, taxonomy=taxonomy, settings={"steps": 20}).fit(X, rows.label, rows.domain)
    assert not list((tmp_path / "empty").iterdir())
    assert torch.equal(rng_state, torch.get_rng_state())
    assert_close(fitted.predict_proba(X, rows.domain), expected, 1e-5)
    assert_close(pickle.loads(pickle.dumps(fitted)).predict_proba(rows, rows.domain), expected, 1e-5)
    fitted.save(tmp_path / "saved")
    assert_close(Model(tmp_path / "saved").predict(table[0]).probabilities, expected, 1e-5)
    with pytest.raises(ValueError, match="other settings or data"):
        fitted.set_params(random_state=1).fit(X, rows.label, rows.domain).save(tmp_path / "run")


@pytest.mark.parametrize("convert", [lambda X: X, np.asarray, lambda X: torch.tensor(X.to_numpy())])
def test_labels_keep_their_type_and_numeric_order(convert, frame):
    X = convert(frame[["mass"]])
    domains = frame[DOMAIN_COLUMNS]
    fitted = DomainClassifier("linear-by-domain").fit(X, frame.y.astype("Int64").where(frame.site < "s3"), domains)
    assert fitted.classes_.tolist() == [2, 10]
    assert fitted.predict(X, domains).tolist() == frame.y.tolist()
    assert fitted.score(X, frame.y.astype(float).where(frame.site > "s2"), domains) == 1
    assert fitted.model_.domains[-1] == "odd/s5" and "even" in fitted.record_["newick"]


def test_score_skips_the_rows_that_fit_read_as_unlabelled(frame):
    y = frame.y.where(frame.site < "s5", -1)
    fitted = DomainClassifier("linear").fit(frame[["y"]], y, frame.site)
    assert fitted.score(frame[["y"]], y) == fitted.score(frame[["y"]], y, frame.site) == 1


def test_probabilities_follow_the_sorted_classes(frame):
    y = frame.y.astype(str)  # "10" sorts before "2"
    fitted = DomainClassifier("linear-by-domain").fit(frame[["mass"]], y, frame.site)
    assert fitted.classes_.tolist() == ["10", "2"]
    assert ((fitted.predict_proba(frame[["mass"]], frame.site)[:, 0] > 0.5) == (y == "10")).all()


@pytest.mark.parametrize("method", ["linear-by-domain", "tsda+"])
def test_unseen_domain_is_predicted_without_training_again(method, frame, tmp_path, monkeypatch):
    X = frame.drop(columns="y")
    is_seen = frame.site < "s5"
    fitted = DomainClassifier(method, domain_columns=DOMAIN_COLUMNS).fit(X[is_seen], frame.y[is_seen])
    monkeypatch.setattr(runs, "fit_run", Mock(side_effect=AssertionError("predict must not train")))
    assert fitted.score(X[~is_seen], frame.y[~is_seen]) == 1
    fitted.save(tmp_path)
    assert Model(tmp_path).predict(X[~is_seen]).labels == frame.y[~is_seen].astype(str).tolist()


def test_scikit_learn_tools_give_the_scores_computed_by_hand(frame):
    X = frame.drop(columns="y")
    estimator = DomainClassifier("linear-by-domain", domain_columns=DOMAIN_COLUMNS)
    folds = list(GroupKFold(3).split(X, groups=frame.site))
    expected = np.empty((len(X), 2))
    for training, test in folds:
        fitted = clone(estimator).fit(X.iloc[training], frame.y.iloc[training])
        for site in X.site.iloc[test].unique():
            expected[X.site == site] = fitted.predict_proba(X[X.site == site])
    assert_close(cross_val_predict(estimator, X, frame.y, cv=folds, method="predict_proba"), expected)
    scores = cross_validate(estimator, X, frame.y, cv=folds, scoring=["accuracy", "roc_auc", "f1_macro"])
    assert all(scores[f"test_{name}"].tolist() == [1, 1, 1] for name in ("accuracy", "roc_auc", "f1_macro"))
    search = GridSearchCV(estimator, {"method": ["linear", "linear-by-domain"]}, cv=folds, scoring="accuracy")
    assert search.fit(X, frame.y).best_params_ == {"method": "linear-by-domain"}
    assert search.cv_results_["mean_test_score"][0] < 0.8


def test_held_out_domains_are_never_merged(frame):
    X = frame[["mass", "colour"]]
    estimator = DomainClassifier("linear-by-domain")
    options = {"cv": GroupKFold(3), "params": {"domains": frame.site, "groups": frame.site}}
    with sklearn.config_context(enable_metadata_routing=True):
        assert cross_val_score(estimator, X, frame.y, **options).tolist() == [1, 1, 1]
        with pytest.raises(ValueError, match="set domain_columns"):
            cross_val_score(estimator, X, frame.y, scoring="accuracy", error_score="raise", **options)
        with pytest.raises(ValueError, match="set domain_columns"):
            cross_val_predict(estimator, X, frame.y, **options)
    with pytest.warns(UserWarning, match="all rows count as one domain"):
        estimator.fit(X, frame.y)


def test_grid_search_over_one_setting_keeps_the_others(frame):
    settings = {"steps": 30}
    estimator = DomainClassifier("erm", domain_columns="site", settings=settings)
    X = frame[["site"]].assign(mass=frame.y + frame.mass / 10)
    search = GridSearchCV(estimator, {"settings__lr": [1e-12, 1e-2]}, cv=2, scoring="neg_log_loss").fit(X, frame.y)
    assert search.best_estimator_.get_params()["settings__lr"] == 1e-2
    assert {"steps": 30, "lr": 1e-2}.items() <= search.best_estimator_.record_["config"]["settings"].items()
    assert settings == {"steps": 30}


def test_pipelines(frame):
    y = frame.y.where(frame.site < "s2")
    estimator = DomainClassifier("linear-by-domain", taxonomy="((s0,s1,s2),(s3,s4,s5));", random_state=None)
    assert clone(estimator).get_params() == estimator.get_params()
    with pytest.raises(NotFittedError):
        estimator.predict(frame[["mass"]])
    pipeline = make_pipeline(StandardScaler(), clone(estimator))
    pipeline.fit(frame[["mass"]], y, domainclassifier__domains=frame.site)
    assert (pipeline.predict(frame[["mass"]], domains=frame.site) == frame.y).all()

    columns = make_column_transformer(
        (StandardScaler(), ["mass"]), ("passthrough", ["site"]), verbose_feature_names_out=False
    )
    pipeline = make_pipeline(columns, estimator.set_params(domain_columns="site")).set_output(transform="pandas")
    assert get_scorer("accuracy")(pipeline.fit(frame, y), frame, frame.y) == 1
    assert pipeline.transform(frame).index.equals(frame.index)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_any_frame_is_matched_by_name(library, frame):
    module = pytest.importorskip(library)

    def convert(names):
        return (module.table if library == "pyarrow" else module.DataFrame)({name: list(frame[name]) for name in names})

    fitted = DomainClassifier("linear-by-domain", domain_columns="site")
    fitted.fit(convert(["site", "mass", "colour"]), frame.y)
    assert fitted.feature_names_in_.tolist() == ["site", "mass", "colour"]
    assert fitted.score(convert(["colour", "y", "mass", "site"]), frame.y) == 1
    with pytest.raises(ValueError, match="domain_columns names 'site'"):
        fitted.predict(convert(["mass", "colour"]))


def test_domain_columns_by_position_and_a_refit_on_other_columns(frame):
    fitted = DomainClassifier("linear-by-domain", domain_columns=-1).fit(frame[["mass", "site"]], frame.y)
    assert fitted.score(frame[["site", "mass"]], frame.y) == 1
    array = frame[["mass", "site"]].to_numpy()
    assert fitted.score(array, frame.y) == 1
    assert fitted.fit(array.tolist(), frame.y).score(array, frame.y) == 1
    assert not hasattr(fitted, "feature_names_in_")
    numbered = frame[["mass", "site"]].set_axis([7, 0], axis=1)
    assert fitted.set_params(domain_columns=[0]).fit(numbered, frame.y).score(numbered[[0, 7]], frame.y) == 1
    with pytest.raises(ValueError, match="domains must be None"):
        fitted.predict(numbered, frame.site)


def test_generalization_method_needs_no_target_and_no_domains_to_predict(frame):
    X = frame[["colour"]].assign(mass=frame.mass % 3)
    fitted = DomainClassifier("erm", settings={"steps": 100, "width": 16, "lr": 1e-2}).fit(X, frame.y, frame.site)
    assert fitted.record_["config"]["targets"] == [] and fitted.score(X, frame.y) > 0.7
    assert fitted.transform(X).shape == (240, 16) and len(fitted.get_feature_names_out()) == 16


def test_sample_weight_decides_between_contradictory_rows(frame):
    X = pd.concat([frame[["y"]], frame[["y"]]])
    y = np.concatenate([frame.y, 12 - frame.y])
    for weights, expected in [((9, 1), frame.y), ((1, 9), 12 - frame.y)]:
        fitted = DomainClassifier("linear").fit(X, y, [*frame.site] * 2, np.repeat(weights, 240))
        assert (fitted.predict(frame[["y"]]) == expected).all()
        assert fitted.score(X, y, sample_weight=np.repeat(weights, 240)) == pytest.approx(0.9)


@pytest.mark.parametrize("method", ["tsda+", "tsda", "erm"])
def test_regressor_predicts_in_the_unit_of_y(method, frame, tmp_path):
    X = frame[DOMAIN_COLUMNS].assign(x=np.random.default_rng(0).normal(size=240))
    y = 1000 + 50 * X.x
    settings = {} if method == "tsda+" else {"steps": 150, "width": 16, "lr": 1e-2}
    fitted = DomainRegressor(method, domain_columns=DOMAIN_COLUMNS, settings=settings)
    predictions = fitted.fit(X, y.where(frame.site < "s4")).predict(X)
    is_target = (frame.site >= "s4").to_numpy()
    assert fitted.score(X, y.where(is_target)) == pytest.approx(r2_score(y[is_target], predictions[is_target]))
    assert r2_score(y, predictions) > 0.8
    fitted.save(tmp_path)
    assert_close(Model(tmp_path).predict(X).values, predictions)


def test_each_estimator_rejects_the_other_task(frame):
    with pytest.raises(ValueError, match="fond needs classes"):
        DomainRegressor("fond").fit(frame[["y"]], frame.mass, frame.site)
    with pytest.raises(ValueError, match="(?i)regress"):
        DomainClassifier("linear").fit(frame[["y"]], frame.mass, frame.site)


@pytest.mark.parametrize("method", ["tsda", "fond"])
def test_own_encoder_is_copied_trained_saved_and_loaded(method, tmp_path):
    y = np.arange(160) % 2
    domains = np.arange(160) // 40
    signals = np.sin(np.arange(32) * (0.3 + y[:, None, None])) + np.random.default_rng(0).normal(0, 0.3, (160, 2, 32))
    encoder = nn.Sequential(nn.Conv1d(2, 8, 5), nn.BatchNorm1d(8), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    initial_state = copy.deepcopy(encoder.state_dict())
    estimator = DomainClassifier(method, encoder=encoder, settings={"steps": 60, "lr": 1e-2})
    fitted = clone(estimator).set_params(encoder=encoder).fit(signals, np.where(domains < 3, y, np.nan), domains)
    assert fitted.score(signals, y, domains) > 0.9
    torch.testing.assert_close(encoder.state_dict(), initial_state, rtol=0, atol=0)
    assert fitted.transform(signals, domains).shape == (160, fitted.model_.feature_dim)
    fitted.save(tmp_path)
    loaded = Model(tmp_path, encoder=encoder).predict(signals, [str(domain) for domain in domains])
    assert_close(loaded.probabilities, fitted.predict_proba(signals, domains))


def test_token_ids_reach_the_encoder_unchanged():
    y = np.arange(120) % 2
    tokens = torch.tensor(y[:, None] * 10 + np.random.default_rng(0).integers(10, size=(120, 6)))
    X = torch.column_stack([tokens, torch.arange(120) // 40])
    estimator = DomainClassifier("erm", domain_columns=6, encoder=nn.EmbeddingBag(20, 8))
    assert estimator.set_params(settings__steps=60, settings__lr=0.05).fit(X, y).score(X, y) == 1


WEIGHTS_ARE_NOT_REPEATS = (
    "the preprocessing's quantiles and the choice of the penalty count rows, and not their weights"
)
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": WEIGHTS_ARE_NOT_REPEATS,
    "check_sample_weight_equivalence_on_sparse_data": WEIGHTS_ARE_NOT_REPEATS,
    "check_supervised_y_2d": "y of shape [rows, 1], such as a frame of one column, is accepted without a warning",
}


@parametrize_with_checks(
    [DomainClassifier("linear"), DomainRegressor("linear")],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
    xfail_strict=True,
)
def test_scikit_learn_conventions(estimator, check):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fit got neither domains")
        check(estimator)
