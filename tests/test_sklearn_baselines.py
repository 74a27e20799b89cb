"""`linear`, `linear-by-domain`, `extra-trees` and `boosting`, compared with the scikit-learn models that they hold."""

import io
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_close
from sklearn import ensemble, linear_model
from torch import nn

from refimpl.method import FullBatch, Spec
from refimpl.method.targets import ClassificationTarget, RegressionTarget
from refimpl.variants import forest
from refimpl.variants.linear import RIDGE_PENALTIES, Linear, LinearByDomain
from refimpl.variants.trees import Boosting, ExtraTrees

SETTINGS = {Linear: {}, LinearByDomain: {}, ExtraTrees: {"tree_count": 40}, Boosting: {"round_count": 12}}
TREE_OPTIONS = {"min_samples_leaf": 3, "max_features": 0.4, "random_state": 0}
REFERENCES = {
    Linear: (linear_model.LogisticRegression(), linear_model.RidgeCV(RIDGE_PENALTIES)),
    ExtraTrees: (ensemble.ExtraTreesClassifier(40, **TREE_OPTIONS), ensemble.ExtraTreesRegressor(40, **TREE_OPTIONS)),
    Boosting: (
        ensemble.HistGradientBoostingClassifier(max_iter=12),
        ensemble.HistGradientBoostingRegressor(max_iter=12),
    ),
}


@pytest.fixture(autouse=True)
def set_seeds(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(forest, "sample_seed", lambda: 0)


def make_batch(class_count, noise=1.5):
    """Four domains of 60 rows, of which the first two are labelled. A `class_count` of 0 gives real values."""
    domain = torch.arange(240) // 60
    y = torch.randint(class_count, (240,)) if class_count else torch.randn(240)
    signal = 3 * torch.eye(class_count, 5)[y] if class_count else y[:, None]
    return FullBatch(signal + noise * torch.randn(240, 5), y, domain, domain < 2)


def fit_method(method_class, batch, **settings):
    is_regression = batch.y.is_floating_point()
    class_counts = torch.ones(2, 1 if is_regression else int(batch.y.max()) + 1)
    spec = Spec(
        class_counts, 2 - 2 * torch.eye(4), target=RegressionTarget() if is_regression else ClassificationTarget()
    )
    method = method_class(nn.Identity(), 5, spec, method_class.Config(**SETTINGS[method_class] | settings))
    method.prepare(SimpleNamespace(get_full_batch=lambda: batch))
    return method.eval().requires_grad_(False)


def predict_rows(method, batch):
    return method.spec.target.decode_outputs(method(batch.x[None], batch.domain[None])[0])


def compute_target_accuracy(method, batch):
    return (predict_rows(method, batch).argmax(1) == batch.y)[~batch.is_labelled].float().mean()


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("class_count", [0, 2, 3])
@pytest.mark.parametrize("method_class", REFERENCES)
def test_predictions_match_scikit_learn(method_class, class_count, is_weighted):
    batch = make_batch(class_count)._replace(sample_weight=3 * torch.rand(240) if is_weighted else None)
    reference = REFERENCES[method_class][class_count == 0]
    x = batch.x.double().numpy()
    reference.fit(x[:120], batch.y[:120].numpy(), batch.sample_weight[:120].numpy() if is_weighted else None)
    expected = reference.predict_proba(x) if class_count else reference.predict(x)
    assert_close(predict_rows(fit_method(method_class, batch), batch), expected)


@pytest.mark.parametrize("method_class", REFERENCES)
def test_balanced_raises_the_probability_of_a_rare_class(method_class):
    batch = make_batch(2, noise=4)
    batch.y[:90] = 0
    plain, balanced = (predict_rows(fit_method(method_class, batch, balanced=flag), batch) for flag in (False, True))
    assert balanced[120:, 1].mean() > plain[120:, 1].mean() + 0.1


@pytest.mark.parametrize("absent_classes", [[0], [1], [0, 1], [1, 2]])
@pytest.mark.parametrize("method_class", REFERENCES)
def test_class_without_labelled_rows_is_never_predicted(method_class, absent_classes):
    batch = make_batch(3)
    batch = batch._replace(is_labelled=batch.is_labelled & ~torch.isin(batch.y, torch.tensor(absent_classes)))
    probabilities = predict_rows(fit_method(method_class, batch), batch)
    assert probabilities.isfinite().all()
    assert probabilities[:, absent_classes].max() < 1e-6


@pytest.mark.parametrize("method_class", [ExtraTrees, Boosting])
def test_trees_load_with_weights_only_and_export_for_any_row_count(method_class):
    batch = make_batch(3)
    method = fit_method(method_class, batch)
    torch.save(method.state_dict(), file := io.BytesIO())
    restored = method_class(nn.Identity(), 5, method.spec, method.config).eval()
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    x, domain = batch.x[None], batch.domain[None]
    dynamic_shapes = [{1: torch.export.Dim.DYNAMIC}] * 2
    exported = torch.export.export(restored, (x[:, :9].clone(), domain[:, :9].clone()), dynamic_shapes=dynamic_shapes)
    assert_close(exported.module()(x, domain), method(x, domain))


def test_truncated_leaves_still_sum_to_one(monkeypatch):
    monkeypatch.setattr(forest, "MAX_LEAF_ENTRIES", 2)
    batch = make_batch(5, noise=3)
    model = fit_method(ExtraTrees, batch).classifier
    assert model.leaf_values.shape[1] == 2
    assert_close(model(batch.x).sum(1), torch.ones(240))


def test_linear_by_domain_removes_each_domain_offset_and_scale():
    batch = make_batch(3, noise=0.5)
    batch = batch._replace(x=batch.x * (1 + batch.domain[:, None]) + 20 * torch.randn(4, 5)[batch.domain])
    method = fit_method(LinearByDomain, batch)
    assert compute_target_accuracy(fit_method(Linear, batch), batch) < 0.7
    assert compute_target_accuracy(method, batch) > 0.98
    assert_close(method.predict_unseen_domain(batch.x[180:]).softmax(1), predict_rows(method, batch)[180:])
    with pytest.raises(ValueError, match="at least 10 of them in one call, got 1"):
        method.predict_unseen_domain(batch.x[:1])
