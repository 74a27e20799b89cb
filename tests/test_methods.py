"""What must hold for every method in the catalog."""

import numpy as np
import pytest
import torch
from helpers import train_on_cpu, write_image_directory
from method_helpers import GRADIENT_METHODS, build_small_method

from refimpl import catalog
from refimpl.estimator import DomainClassifier, DomainRegressor


@pytest.mark.parametrize("name", [name for name in catalog.METHODS if name != "arm"])
def test_method_learns_four_clusters_under_domain_shift(name):
    rng = np.random.default_rng(0)
    y = np.arange(320) % 4
    domain = np.arange(320) // 80
    x = 3 * np.eye(6)[y] + rng.normal(0, 0.3, (4, 6))[domain] + rng.normal(0, 0.5, (320, 6))
    settings = {"steps": 150, "width": 32}
    if name == "tsda-released":
        settings |= {"lr": 3e-3, "lambda_c": 0}
    classifier = DomainClassifier(name, taxonomy="((0,3),(1,2));", settings=settings)
    classifier.fit(x, np.where(domain < 3, y, np.nan), domain)
    assert classifier.score(x[240:], y[240:], domain[240:]) > 0.9


@pytest.mark.parametrize("name", ["arm", "cad", "transfer", "fond", "fond+"])
def test_method_learns_from_pixels(name, tmp_path):
    classes_by_domain = dict.fromkeys(["ink", "oil", "pencil"], ["cat", "dog", "owl"])
    directory = write_image_directory(tmp_path / "photos", classes_by_domain, 8)
    options = {"backbone": "small-cnn", "image_size": 8, "settings": {"batch_size": 8}}
    record = train_on_cpu(tmp_path / "run", name, directory, 60, targets=["oil"], **options)
    assert record["metrics"]["overall"] > 90


@pytest.mark.parametrize(
    ("name", "weight_name"),
    [
        ("coral", "gamma"),
        ("mldg", "beta"),
        ("cad", "lambda_cad"),
        ("transfer", "lambda_gap"),
        ("fond", "lambda_xdom"),
        ("fond", "lambda_fair"),
        ("tsda", "lambda_t"),
        *[(name, "lambda_d") for name in ("dann", "cdann", "adda", "mdd", "grda")],
    ],
)
def test_regularizer_reaches_the_encoder(name, weight_name):
    def compute_first_layer_gradient(**settings):
        method, batch = build_small_method(name, steps=4, **settings)
        for _ in range(3):  # the adversarial weight warms up from 0
            torch.manual_seed(0)
            method.step(batch)
        return next(weight.grad for weight in method.parameters() if weight.dim() > 1 and weight.grad is not None)

    gradient = compute_first_layer_gradient()
    assert (gradient - compute_first_layer_gradient(**{weight_name: 0.0})).norm() > 1e-4 * gradient.norm()


def test_arm_context_depends_on_the_same_group_only():
    method, batch = build_small_method("arm")
    before = method.eval()(batch.x, batch.domain)
    batch.x[0, 7] = torch.rand(3, 8, 8)
    after = method(batch.x, batch.domain)
    assert not torch.equal(after[0, 0], before[0, 0])
    assert torch.equal(after[1:], before[1:])


TAXONOMY = "((0,3),(1,2));"
TABLE_METHODS = [name for name in GRADIENT_METHODS if name not in ("arm", "fond+")]
CLASSIFICATION_ONLY = ["selfreg", "cad", "fond", "cdann", "mdd", "tsda-released"]


def generate_table():
    """Return features [400, 3], a continuous label and four domains with small offsets."""
    rng = np.random.default_rng(0)
    domain = np.arange(400) // 100
    x = rng.normal(size=(400, 3)) + rng.normal(0, 0.2, (4, 3))[domain]
    return x, x[:, 0] + np.abs(x[:, 1]), domain


@pytest.mark.parametrize("name", [name for name in TABLE_METHODS if name not in CLASSIFICATION_ONLY])
def test_method_learns_a_regression_label_with_a_large_offset(name):
    x, y, domain = generate_table()
    y = 1e9 + 50 * y
    regressor = DomainRegressor(name, taxonomy=TAXONOMY, settings={"steps": 150, "width": 32, "lr": 1e-2})
    regressor.fit(x, np.where(domain < 3, y, np.nan), domain)
    assert regressor.score(x[300:], y[300:], domain[300:]) > 0.85


@pytest.mark.parametrize("name", CLASSIFICATION_ONLY)
def test_method_that_needs_classes_refuses_regression(name):
    with pytest.raises(ValueError, match=f"{name}.*regression"):
        DomainRegressor(name).fit(*generate_table())


@pytest.mark.parametrize("name", ["erm", "dann", "tsda"])
def test_method_predicts_an_unseen_domain(name):
    x, y, domain = generate_table()
    is_large = y > 0.7
    classifier = DomainClassifier(name, taxonomy="((0,1),2);", settings={"steps": 150})
    classifier.fit(x[:300], np.where(domain < 2, is_large, np.nan)[:300], domain[:300])
    assert classifier.score(x[300:], is_large[300:], domain[300:]) > 0.85


def test_released_tsda_refuses_an_unseen_domain():
    method, batch = build_small_method("tsda-released")
    with pytest.raises(ValueError, match="domain that training never saw"):
        method.predict_unseen_domain(batch.x[0])


@pytest.mark.parametrize("name", ["source-only", "dann", "tsda"])
def test_one_label_does_not_collapse_a_target(name):
    x, y, domain = generate_table()
    is_large = y > 0.7
    is_labelled = (domain < 2) | (np.arange(400) == 300)
    classifier = DomainClassifier(name, taxonomy=TAXONOMY, settings={"steps": 150})
    classifier.fit(x, np.where(is_labelled, is_large, np.nan), domain)
    assert classifier.score(x[301:], is_large[301:], domain[301:]) > 0.85


@pytest.mark.parametrize("name", ["erm", "fond", "tsda"])
def test_sample_weights_outvote_wrong_labels(name):
    x, y, domain = generate_table()
    is_large = y > 0.7
    is_wrong = np.arange(400) % 3 > 0
    classifier = DomainClassifier(name, taxonomy=TAXONOMY, settings={"steps": 150})
    labels = np.where(domain < 3, is_large ^ is_wrong, np.nan)
    classifier.fit(x, labels, domain, sample_weight=np.where(is_wrong, 0.01, 1))
    assert classifier.score(x[300:], is_large[300:], domain[300:]) > 0.8
