import copy
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close
from torch import nn

from refimpl.fond import FONDLoss
from refimpl.method import Batch, FullBatch, Spec
from refimpl.method.networks import Standardize
from refimpl.method.prior import DEFAULT_PRIOR_STRENGTH, compute_log_prior
from refimpl.variants import mixed_model
from refimpl.variants.fond_plus import FONDPlus, FONDPlusOnFeatures
from refimpl.variants.linear import Linear

LAYOUTS = {  # the classes that each source holds
    "alone": [[0], [1, 2], [1, 2]],
    "all alone": [[0], [1], [2]],
    "chain": [[0, 1], [1, 2], [2, 3], [3, 4]],
    "star": [[0, 1], [0, 2], [0, 3]],
    "components": [[0, 1], [2, 3], [4, 5], [6, 7]],
}


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def make_labels(layout, rows_per_cell):
    return torch.tensor([(c, source) for source, classes in enumerate(layout) for c in classes] * rows_per_cell).T


def count_classes(y, domain):
    counts = torch.zeros(domain.max() + 1, y.max() + 1, dtype=torch.int64)
    return counts.index_put_((domain, y), torch.ones_like(y), accumulate=True)


def compute_recalls(logits, y):
    return y.bincount((logits.argmax(1) == y).float()) / y.bincount()


def make_separable_data(layout):
    """Classes on a circle, so that a boundary between two of them cuts through others."""
    y, domain = make_labels(layout, 20)
    angle = 2 * math.pi * y / (y.max() + 1)
    return torch.stack([angle.cos(), angle.sin()], 1) + 0.04 * torch.randn(len(y), 2), y, domain


def fit_method(x, y, domain, method_class=FONDPlusOnFeatures, counts=None, **settings):
    spec = Spec(count_classes(y, domain) if counts is None else counts)
    encoder = Standardize(x.mean(0), x.std(0) + 1e-6)
    method = method_class(encoder, x.shape[1], spec, method_class.Config(**settings))
    method.prepare(SimpleNamespace(get_full_batch=lambda: FullBatch(x, y, domain, y >= 0)))
    return method.eval().requires_grad_(False)


def predict_logits(method, x):
    return method(x[None], torch.full((1, len(x)), method.spec.source_count))[0]


def make_shifted_data(layout, features, gap, style):
    """Training rows, and rows of every class in 30 new domains. Each domain and each cell adds its own offset."""
    effects = gap * torch.randn(max(map(max, layout)) + 1, features)

    def sample_rows(layout, rows_per_cell):
        y, domain = make_labels(layout, rows_per_cell)
        offsets = torch.randn(len(layout), 1, features) + 0.5 * torch.randn(len(layout), *effects.shape)
        return effects[y] + style * offsets[domain, y] + torch.randn(len(y), features), y, domain

    return sample_rows(layout, 30), sample_rows([range(len(effects))] * 30, 4)[:2]


def test_log_prior_matches_a_worked_example():
    counts = torch.tensor([[30, 10, 0, 0], [0, 5, 15, 0], [0, 0, 0, 7]])
    proportions = torch.tensor([[0.75, 0.25, 0.75, 1], [0.75, 0.25, 0.75, 1], [0.75, 0.25, 0.75, 1]])
    reach = torch.tensor([[0, 0, 0.25, 0], [0.25, 0, 0, 0], [0, 0, 0, 0]])
    assert_close(compute_log_prior(counts, 3.0), proportions.log() - 3 * reach.sqrt())


@pytest.mark.parametrize("counts", [[[5, 5, 0], [5, 5, 5]], [[5, 5, 0], [5, 5, 0]], [[0, 0, 0], [1, 2, 3]], [[0] * 3]])
def test_zero_class_count_gives_a_finite_loss(counts):
    y, domain = torch.tensor([2, 2]), torch.tensor([0, 0])
    task = FONDLoss(class_counts=counts).terms(torch.zeros(2, 3), torch.randn(2, 4), y, domain).task
    assert 0 < task < DEFAULT_PRIOR_STRENGTH + 2
    assert compute_log_prior(torch.tensor(counts)).dtype == torch.float32


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_loss_separates_classes_that_share_no_source(layout):
    x, y, domain = make_separable_data(layout)
    criterion = FONDLoss(class_counts=count_classes(y, domain), lambda_xdom=0, lambda_fair=0, backend="torch")
    head = nn.Linear(2, int(y.max()) + 1)
    optimizer = torch.optim.Adam(head.parameters(), 0.1)
    for _ in range(200):
        optimizer.zero_grad()
        criterion(head(x), x, y, domain).backward()
        optimizer.step()
    assert compute_recalls(head(x), y).min() >= 0.95


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_fond_plus_learns_classes_that_share_no_source(layout):
    x, y, domain = make_separable_data(layout)
    method = FONDPlus(nn.Linear(2, 8), 8, Spec(count_classes(y, domain)), FONDPlus.Config(lr=1e-2))
    for _ in range(200):
        method.step(Batch(x[None], y[None], domain[None]))
    assert compute_recalls(predict_logits(method.eval(), x), y).min() >= 0.95
    assert compute_recalls(predict_logits(fit_method(x, y, domain), x), y).min() >= 0.95


def test_the_prior_is_added_in_training_only():
    counts, x = torch.tensor([[30, 10, 0], [0, 5, 15]]), torch.randn(2, 4, 6)
    domain = torch.arange(2)[:, None].expand(2, 4)
    for prior in (True, False):
        method = FONDPlus(nn.Linear(6, 6), 6, Spec(counts), FONDPlus.Config(prior=prior, prior_strength=2.0))
        plain = method.classifier(method.encoder(x))
        assert_close(method(x, domain), plain + prior * compute_log_prior(counts, 2.0)[domain])
        assert torch.equal(method.eval()(x, domain), plain)


def test_head_and_encoder_have_separate_learning_rates():
    method = FONDPlus(nn.Linear(6, 6), 6, Spec(torch.tensor([[3, 1, 0], [0, 1, 3]])), FONDPlus.Config())
    before, y = copy.deepcopy(method), torch.tensor([[0, 1, 0, 1], [1, 2, 1, 2]])
    method.step(Batch(torch.randn(2, 4, 6), y, torch.arange(2)[:, None].expand(2, 4)))
    for part, rate in (("encoder", 0.3), ("classifier", 10)):  # Adam's first step is its rate
        assert_close((getattr(method, part).weight - getattr(before, part).weight).abs().max(), 5e-5 * rate, 1e-2)


def test_mixed_model_matches_explicit_ridge_regression_and_gaussian_likelihood():
    y, domain = torch.randint(4, (90,)), torch.randint(3, (90,))
    y, domain = y[y != domain], domain[y != domain]
    x = torch.randn(len(y), 5, dtype=torch.float64) + y[:, None] - domain[:, None]
    pairs, cell, sizes = torch.stack([y, domain], 1).unique(dim=0, return_inverse=True, return_counts=True)
    means = torch.stack([x[cell == k].mean(0) for k in range(len(pairs))])
    cell_weights = torch.diag(sizes / (sizes + mixed_model.HALF_WEIGHT_ROW_COUNT)).double()
    design = torch.cat([F.one_hot(pairs[:, 0]), F.one_hot(pairs[:, 1])], 1).double()
    penalty = torch.diag(torch.tensor([0] * 4 + [mixed_model.SOURCE_PENALTY] * 3))
    effects = torch.linalg.solve(design.T @ cell_weights @ design + penalty, design.T @ cell_weights @ means)
    residuals, interactions = x - means[cell], means - design @ effects
    within = residuals.T @ residuals / (len(x) - len(pairs))
    noise = (
        within + effects[4:].T @ effects[4:] / 3 + interactions.T @ cell_weights @ interactions / cell_weights.trace()
    )
    noise += 0.5 * within.diagonal().mean() * torch.eye(5)
    expected = torch.distributions.MultivariateNormal(effects[:4], noise).log_prob(x[:, None])

    model = mixed_model.fit_mixed_model(x, 10 * y + 1, 7 * domain, ridge=0.5)
    assert_close(F.linear(x, model.weight, model.bias).log_softmax(1), expected.log_softmax(1), 2e-3)
    projections = F.linear(torch.cat([effects[:4], effects[:4].mean(0, keepdim=True)]), *model.compute_projections())
    assert_close(projections.diagonal(), model.distance)
    assert projections[4].abs().max() < 1e-5


@pytest.mark.parametrize(
    ("layout", "features", "gap", "style"),
    [
        ([[0, 1, 2, 3, 4], [3, 4, 5, 6, 7]], 4, 2.0, 1.0),
        ([range(20), range(10, 30)], 200, 0.3, 0.4),
        ([[k, 10, 11] for k in range(10)], 60, 0.5, 0.7),
    ],
)
def test_feature_form_outperforms_logistic_regression(layout, features, gap, style):
    rows, (x, y) = make_shifted_data(layout, features, gap, style)
    fond_plus_logits = predict_logits(fit_method(*rows), x)
    linear_logits = predict_logits(fit_method(*rows, Linear, balanced=True), x)
    assert compute_recalls(fond_plus_logits, y).mean() > compute_recalls(linear_logits, y).mean()


def test_source_offset_is_removed_from_a_linked_class():
    y, domain = make_labels([[0, 1, 2], [1, 2, 3]], 50)
    neutral = y[:, None] + 0.1 * torch.randn(len(y), 1)
    x = neutral + 1 - 2 * domain[:, None]  # pooled, classes 0 and 1 have one mean, and so have 2 and 3
    assert compute_recalls(predict_logits(fit_method(x, y, domain, curves=False), neutral), y).min() > 0.9
    assert (
        compute_recalls(predict_logits(fit_method(x, y, domain, curves=False, source_effects=False), neutral), y).mean()
        < 0.8
    )


@pytest.mark.parametrize("style", [0.2, 1.5])
def test_confidence_follows_the_accuracy_in_new_domains(style):
    rows, (x, y) = make_shifted_data([range(8)] * 5, 60, 0.5, style)
    logits = predict_logits(fit_method(*rows), x)
    assert abs(logits.softmax(1).amax(1).mean() - compute_recalls(logits, y).mean()) < 0.1


def test_fourier_features_give_a_nonlinear_boundary():
    x, domain = torch.randn(600, 2), torch.arange(600) % 3
    y = (x.prod(1) > 0).long()
    assert compute_recalls(predict_logits(fit_method(x, y, domain), x), y).mean() > 0.9
    assert compute_recalls(predict_logits(fit_method(x, y, domain, curves=False), x), y).mean() < 0.65


@pytest.mark.parametrize("domain", [torch.zeros(12, dtype=torch.int64), torch.arange(12)], ids=["one", "one a row"])
def test_degenerate_sources_constant_columns_and_a_class_without_training_rows(domain):
    y = torch.tensor([0, 2] * 6)
    x = torch.cat([y[:, None] + 0.1 * torch.randn(12, 30), torch.ones(12, 1)], 1)
    logits = predict_logits(fit_method(x, y, domain, counts=count_classes(y, domain) + torch.tensor([0, 1, 0])), x)
    assert logits.isfinite().all() and torch.equal(logits.argmax(1), y)
    assert logits.softmax(1)[:, 1].max() < 1e-6


def test_state_dict_and_export_preserve_predictions():
    rows, (x, _) = make_shifted_data(LAYOUTS["chain"], 6, 2.0, 1.0)
    method, domain = fit_method(*rows), torch.full((1, len(x)), 4)
    assert method.optimizers == [] and sum(method.chosen.values()) == pytest.approx(1, abs=2e-3)
    restored = FONDPlusOnFeatures(Standardize(torch.zeros(6), torch.ones(6)), 6, method.spec, method.config)
    restored.load_state_dict(method.state_dict())
    exported = torch.export.export(restored.eval(), (x[None], domain)).module()
    assert_close(exported(x[None], domain)[0], predict_logits(method, x))


@pytest.mark.parametrize(("limit", "value"), [("CHUNK_ROW_COUNT", 7), ("MAX_DENSE_FEATURE_COUNT", 10)])
def test_chunked_and_low_rank_paths_match_the_dense_path(monkeypatch, limit, value):
    y, domain = make_labels(LAYOUTS["chain"], 5)
    x = torch.randn(len(y), 80) + y[:, None] - domain[:, None]
    expected = mixed_model.fit_mixed_model(x, y, domain)
    monkeypatch.setattr(mixed_model, limit, value)
    for actual_part, expected_part in zip(mixed_model.fit_mixed_model(x, y, domain), expected, strict=True):
        assert_close(actual_part, expected_part)
