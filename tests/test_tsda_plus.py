"""`tsda+` on each kind of shift and of labelling that it is meant for."""

import io
import math
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_close
from torch import nn

from refimpl.common.groups import subsample_by_group
from refimpl.data.synthetic import generate_toy_dataset
from refimpl.method import FullBatch, Spec
from refimpl.method.networks import Standardize
from refimpl.method.targets import ClassificationTarget, RegressionTarget
from refimpl.variants.linear import Linear, LinearByDomain
from refimpl.variants.tsda_plus import TSDAPlus, mixture, stacking


@pytest.fixture(autouse=True)
def set_seed(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("refimpl.variants.tsda_plus.validation.FOLD_TREE_COUNT", 12)


def make_blobs(domain_count=6, row_count=60, class_count=3, feature_count=4, noise=0.5):
    """Return `x`, `y` and `domain`, with `row_count` rows in each domain and no shift between the domains."""
    index = torch.arange(domain_count * row_count)
    y = index % class_count
    x = 3 * torch.eye(class_count, feature_count)[y] + noise * torch.randn(len(y), feature_count)
    return x, y, index // row_count


def fit_method(x, y, domain, is_labelled, distances=None, method_class=TSDAPlus, sample_weight=None, **settings):
    distances = 2 - 2 * torch.eye(int(domain.max()) + 1) if distances is None else distances
    target = RegressionTarget() if y.is_floating_point() else ClassificationTarget()
    class_counts = torch.ones(1, 1 if y.is_floating_point() else int(y.max()) + 1)
    encoder = Standardize(x.mean(0), x.std(0, correction=0).clamp(min=1e-6))
    config = method_class.Config(**{"tree_count": 16} | settings if method_class is TSDAPlus else {})
    method = method_class(encoder, x.shape[1], Spec(class_counts, distances, target=target), config)
    batch = FullBatch(x, y.where(is_labelled, -1), domain, is_labelled, sample_weight)
    method.prepare(SimpleNamespace(get_full_batch=lambda: batch))
    return method.eval().requires_grad_(False)


def predict_rows(method, x, domain):
    outputs = method(x[None], domain[None])[0]
    assert outputs.isfinite().all()
    return outputs


def compute_score(outputs, y):
    """Return the accuracy, or R^2."""
    if y.is_floating_point():
        return float(1 - (outputs[:, 0] - y).square().mean() / y.var())
    return float((outputs.argmax(1) == y).float().mean())


def fit_and_score(x, y, domain, is_labelled, **options):
    """Return the score on the unlabelled rows."""
    method = fit_method(x, y, domain, is_labelled, **options)
    return compute_score(predict_rows(method, x, domain)[~is_labelled], y[~is_labelled])


@pytest.mark.parametrize(("name", "sources"), [("dt14", [0, 1, 2, 3]), ("dt40", [14, 17, 20, 23, 26, 29])])
def test_mixture_follows_the_toy_spiral(name, sources):
    data = generate_toy_dataset(name)
    is_source = torch.isin(data.domain, torch.tensor(sources))
    method = fit_method(data.x, data.y, data.domain, is_source, data.distances)
    assert compute_score(predict_rows(method, data.x, data.domain), data.y) > 0.99
    assert method.chosen["weights"]["Gaussian mixture"] > 0.9
    assert "mixture alone" in method.chosen["reason"]


def test_shuffled_taxonomy_does_not_mislead_the_mixture():
    data = generate_toy_dataset("dt14")
    order = torch.randperm(14)
    assert fit_and_score(data.x, data.y, data.domain, data.domain < 4, distances=data.distances[order][:, order]) > 0.97


def test_taxonomy_predicts_a_level_that_the_features_do_not_show():
    domain = torch.arange(1200) // 40
    clade = torch.arange(30) % 3
    x = torch.randn(1200, 3)
    y = (x[:, 0] + 2 * (clade[domain] - 1) + 0.3 * torch.randn(1200)) / 2
    distances = (2.0 + 2 * (clade[:, None] != clade)).fill_diagonal_(0)
    assert fit_and_score(x, y, domain, domain < 18, distances=distances) > 0.8
    assert fit_and_score(x, y, domain, domain < 18) < 0.3


@pytest.mark.parametrize("source_count", [1, 3])
def test_far_target_is_adapted_to_although_the_sources_are_alike(source_count):
    x, y, domain = make_blobs(row_count=150, noise=1)
    is_source = domain < source_count
    x[~is_source] += torch.tensor([12.0, 0, -12, 0])
    assert fit_and_score(x, y, domain, is_source, method_class=Linear) < 0.5
    assert fit_and_score(x, y, domain, is_source) > 0.94


def test_label_shift_is_used_where_it_misleads_standardisation():
    domain = torch.arange(3000) // 250
    y = (torch.rand(3000) < torch.tensor([0.1, 0.9]).repeat(6)[domain]).long()
    x = torch.randn(3000, 3) + 0.8 * y[:, None]
    by_domain, linear, adapted = (
        fit_and_score(x, y, domain, domain < 6, method_class=method_class)
        for method_class in (LinearByDomain, Linear, TSDAPlus)
    )
    assert by_domain < linear < adapted - 0.08


@pytest.mark.parametrize("minority_fraction", [0.0, 0.1, 0.4])
@pytest.mark.parametrize("offset_std", [0.0, 1.0])
def test_skewed_targets_stay_within_three_points_of_linear(minority_fraction, offset_std):
    x, y, domain = make_blobs(12, 150, noise=1.2)
    x += offset_std * torch.randn(12, 4)[domain]
    mask = (domain < 5) | (y == domain % 3) | (torch.rand(len(y)) < minority_fraction)
    data = x[mask], y[mask], domain[mask], domain[mask] < 5
    assert fit_and_score(*data) >= fit_and_score(*data, method_class=Linear) - 0.03


@pytest.mark.parametrize("labelled_classes", [[0], [0, 1, 2]])
def test_few_labels_in_the_targets_do_no_harm(labelled_classes):
    x, y, domain = make_blobs(12, 150, noise=1.5)
    x += torch.randn(12, 4)[domain]
    is_labelled = (domain < 5) | ((torch.arange(len(y)) % 150 < 9) & torch.isin(y, torch.tensor(labelled_classes)))
    without_labels, with_labels = (
        compute_score(predict_rows(fit_method(x, y, domain, mask), x, domain)[~is_labelled], y[~is_labelled])
        for mask in (domain < 5, is_labelled)
    )
    assert with_labels >= without_labels - 0.015


def test_few_labels_give_a_target_its_own_level():
    domain = torch.arange(1200) // 60
    x = torch.randn(1200, 3)
    y = (x[:, 0] + 2 * torch.randn(20)[domain] + 0.3 * torch.randn(1200)) / 2
    assert fit_and_score(x, y, domain, domain < 10) < 0.4
    assert fit_and_score(x, y, domain, (domain < 10) | (torch.arange(1200) % 60 < 2)) > 0.85


def test_regression_removes_domain_offsets():
    domain = torch.arange(1200) // 100
    x = torch.randn(1200, 3)
    y = (x[:, 0] + x[:, 1].square() - 1) / 2
    x += 3 * torch.randn(12, 3)[domain]
    assert fit_and_score(x, y, domain, domain < 6, method_class=Linear) < 0.2
    assert fit_and_score(x, y, domain, domain < 6) > 0.8


def test_weights_stay_at_the_default_where_no_term_helps():
    x, _, domain = make_blobs(9, 100)
    y = (torch.rand(900) < 0.3).long()
    default = fit_method(x, y, domain, domain < 6, stacking=False).chosen
    assert default["weights"] == dict.fromkeys(["trees", "linear", "kernel", "trees by domain"], 0.25)
    assert "no held-out source" in default["reason"]
    chosen = fit_method(x, y, domain, domain < 6).chosen
    assert chosen["weights"].get("Gaussian mixture", 0) < 0.1
    assert "held-out sources" in chosen["reason"]


def test_unseen_domain_is_adapted_to_without_changing_the_model():
    x, y, domain = make_blobs(4, 120)
    method = fit_method(x[:360], y[:360], domain[:360], domain[:360] >= 0)
    state = {key: value.clone() for key, value in method.state_dict().items()}
    assert compute_score(method.predict_unseen_domain(x[360:] + torch.tensor([9.0, 0, -9, 0])), y[360:]) > 0.97
    for batch_size in (1, 4):
        outputs = torch.cat([method.predict_unseen_domain(rows) for rows in x[360:372].split(batch_size)])
        assert compute_score(outputs, y[360:372]) == 1
    assert compute_score(method.predict_unseen_domain(x[360::3]), y[360::3]) == 1  # a single class
    assert all(torch.equal(value, state[key]) for key, value in method.state_dict().items())


@pytest.mark.parametrize("code_distance", [5, 40])
def test_no_data_codes_do_not_affect_the_other_rows_of_their_domain(code_distance):
    x, y, domain = make_blobs(8, 150, noise=1)
    x += 2 * torch.randn(8, 4)[domain]
    method = fit_method(x, y, domain, domain < 7)
    clean = x[domain == 7]
    is_valid = torch.rand(150) > 0.2
    corrupted = clean.clone()
    corrupted[~is_valid, 0] = x[:, 0].min() - code_distance
    expected, actual = (method.predict_unseen_domain(rows)[is_valid].argmax(1) for rows in (clean, corrupted))
    assert (actual == expected).float().mean() > 0.97


def test_sample_weights_decide_between_conflicting_labels():
    x, y, domain = make_blobs(6, 120, class_count=2)
    is_flipped = (torch.rand(len(y)) < 0.6) & (domain < 4)
    data = x, y ^ is_flipped, domain, domain < 4
    assert fit_and_score(*data) < 0.5
    assert fit_and_score(*data, sample_weight=torch.where(is_flipped, 0.02, 1)) > 0.95


@pytest.mark.parametrize("absent_classes", [[0], [0, 1]])
def test_class_without_labelled_rows_is_never_predicted(absent_classes):
    x, y, domain = make_blobs()
    mask = (domain >= 3) | ~torch.isin(y, torch.tensor(absent_classes))
    method = fit_method(x[mask], y[mask], domain[mask], domain[mask] < 3)
    assert predict_rows(method, x, domain).softmax(1)[:, absent_classes].max() < 1e-6


def test_one_class_per_domain():
    x, y, _ = make_blobs(9, 40)
    domain = 3 * (torch.arange(len(y)) // 120) + y
    assert fit_and_score(x, y, domain, domain < 3) > 0.97
    assert fit_and_score(x, y, domain, domain < 6) > 0.97


@pytest.mark.parametrize(
    ("domain_count", "row_count", "feature_count", "source_count"),
    [(2, 9, 4, 1), (30, 1, 4, 15), (12, 2, 3, 6), (3, 9, 2048, 2)],
)
def test_tiny_domains_and_wide_rows(domain_count, row_count, feature_count, source_count):
    x, y, domain = make_blobs(domain_count, row_count, feature_count=feature_count, noise=0.01 * (feature_count < 10))
    assert fit_and_score(x, y, domain, domain < source_count) > 0.9


def test_many_classes_get_the_pooled_predictors():
    y = torch.arange(1320) % 110
    domain = torch.arange(1320) // 440
    x = torch.randn(110, 12)[y] + 0.1 * torch.randn(1320, 12)
    method = fit_method(x, y, domain, domain < 2)
    assert method.chosen["weights"] == {"trees": 0.5, "linear": 0.5}
    assert compute_score(predict_rows(method, x, domain), y) > 0.95
    assert_close(method.predict_unseen_domain(x[:5]), predict_rows(method, x, domain)[:5])


def test_mixture_limits_do_not_exclude_domains(monkeypatch):
    monkeypatch.setattr(mixture, "MAX_ANCHOR_COUNT", 4)
    monkeypatch.setattr(mixture, "MAX_PROPAGATION_STEPS", 2)
    monkeypatch.setattr(mixture, "MAX_EM_ELEMENTS", 3000)
    x, y, domain = make_blobs(20)
    method = fit_method(x := x + 5 * torch.randn(20, 4)[domain], y, domain, domain < 8)
    assert len(method.classifier.mixture.anchors) == 8
    assert compute_score(predict_rows(method, x, domain), y) > 0.98


@pytest.mark.parametrize("is_regression", [False, True])
def test_model_loads_with_weights_only_and_exports(is_regression):
    x, y, domain = make_blobs(noise=1.5)
    method = fit_method(x, y - 1.0 if is_regression else y, domain, domain < 3, tree_count=4)
    torch.save(method.state_dict(), file := io.BytesIO())
    restored = TSDAPlus(Standardize(*torch.ones(2, 4)), 4, method.spec, method.config).eval()
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(restored.predict_unseen_domain(x[:50]), method.predict_unseen_domain(x[:50]))
    inputs = x.view(6, -1, 4), domain.view(6, -1)
    assert_close(torch.export.export(restored, inputs).module()(*inputs), method(*inputs), 1e-6)
    assert restored.to("meta")(*(tensor.to("meta") for tensor in inputs)).shape == method(*inputs).shape


@pytest.mark.parametrize("output_count", [1, 3])
def test_stacking_derivatives_match_autograd(output_count):
    terms = torch.randn(50, output_count, 4)
    labels = torch.randn(50, 1) if output_count == 1 else torch.eye(3)[torch.randint(3, (50,))]
    problem = stacking.StackingProblem(terms, torch.randn(50, output_count), labels, torch.rand(50))

    def compute_loss(weights):
        outputs = problem.intercept + terms @ weights
        if output_count == 1:
            return problem.weight @ (outputs - labels)[:, 0].square() / 2
        return problem.weight @ nn.functional.cross_entropy(outputs, labels, reduction="none")

    weights = torch.randn(4)
    gradient, hessian = problem.compute_derivatives(weights)
    assert math.isclose(problem.compute_loss(weights), compute_loss(weights), rel_tol=1e-4)
    assert_close(gradient, torch.autograd.functional.jacobian(compute_loss, weights))
    assert_close(hessian, torch.autograd.functional.hessian(compute_loss, weights))


def test_subsample_by_group_caps_each_group():
    group = torch.repeat_interleave(torch.tensor([3, 0, 10, 11, 57]))[torch.randperm(81)]
    assert group[subsample_by_group(group, 10)].bincount().tolist() == [3, 0, 10, 10, 10]
