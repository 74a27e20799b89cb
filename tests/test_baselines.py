"""The baselines, against values and gradients recorded from the authors' programs."""

import pytest
import torch
from helpers import assert_close, compute_value_and_gradient, load_golden
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from refimpl import baselines, catalog
from refimpl.method import Batch, Spec
from refimpl.method.networks import build_mlp
from refimpl.method.targets import ClassificationTarget
from refimpl.variants.released import TwoBranchMLP

SPEC = Spec(torch.ones(3, 7))


def set_weights(layer, weight, bias):
    layer.weight.data = weight.double().clone()
    layer.bias.data = bias.double().clone()


def build_batch(x, y, d):
    return Batch(x.double().unflatten(0, (3, -1)), y.view(3, -1), d.view(3, -1))


@pytest.mark.parametrize("case", ["two", "three"])
def test_coral_matches_the_authors(case):
    recorded = load_golden(f"coral/{case}/")
    value, gradient = compute_value_and_gradient(
        baselines.compute_coral_penalty, recorded.h.double().unflatten(0, (len(recorded.d.unique()), -1))
    )
    assert_close(value, recorded.penalty, 1e-10)
    assert_close(gradient.flatten(0, 1), recorded.grad_h, 1e-10)


@pytest.mark.parametrize("case", ["mild", "singletons", "large"])
def test_cad_matches_the_authors(case):
    recorded = load_golden(f"cad/{case}/")
    value, gradient = compute_value_and_gradient(
        baselines.compute_cad_bottleneck, recorded.h.double(), recorded.y, recorded.d, recorded.temperature
    )
    assert_close(value, recorded.loss, 1e-10)
    assert_close(gradient, recorded.grad_h, 1e-10)


@pytest.mark.parametrize("case", ["clipped", "scaled"])
def test_selfreg_matches_the_authors(case):
    recorded = load_golden(f"selfreg/{case}/")
    method = baselines.SelfReg(nn.Identity(), 8, SPEC, baselines.SelfReg.Config()).double()
    _, a, b = method.sample_mixup(recorded.y)
    assert all(torch.equal(recorded.y[p], recorded.y) and sorted(p.tolist()) == list(range(18)) for p in (a, b))
    assert not torch.equal(a, b)
    set_weights(method.classifier, recorded.cls_w, recorded.cls_b)
    for k in (1, 2, 3):
        set_weights(method.head[3 * k - 3], getattr(recorded, f"w{k}"), getattr(recorded, f"b{k}"))
        set_weights(method.head[3 * k - 2], getattr(recorded, f"bn_w{k}"), getattr(recorded, f"bn_b{k}"))
    method.sample_mixup = lambda y: (recorded.lam, recorded.partner1, recorded.partner2)
    value, gradient = compute_value_and_gradient(
        lambda h: method.loss(build_batch(h, recorded.y, recorded.y)), recorded.h.double()
    )
    assert_close(value, recorded.loss, 1e-10)
    assert_close(gradient, recorded.grad_h, 1e-10)


def build_tanh_method(method_type, recorded, **settings):
    config = method_type.Config(lr=recorded.lr, weight_decay=recorded.weight_decay, **settings)
    method = method_type(nn.Sequential(nn.Linear(6, 8), nn.Tanh()), 8, SPEC, config).double()
    set_weights(method.encoder[0], recorded.feat_w, recorded.feat_b)
    set_weights(method.classifier, recorded.cls_w, recorded.cls_b)
    return method, dict(zip(["feat_w", "feat_b", "cls_w", "cls_b"], method.parameters(), strict=True))


@pytest.mark.parametrize("case", ["one_test", "two_test"])
def test_mldg_matches_the_authors(case):
    recorded = load_golden(f"mldg/{case}/")
    method, weights = build_tanh_method(baselines.MLDG, recorded, beta=recorded.beta, n_meta_test=recorded.n_meta_test)
    assert_close(
        method.step(build_batch(recorded.x, recorded.y, recorded.d), recorded.order)["loss"], recorded.loss, 1e-10
    )
    for name, weight in weights.items():
        assert_close(weight.grad, getattr(recorded, f"grad_{name}"), 1e-9)
        assert_close(weight, getattr(recorded, f"new_{name}"), 1e-9)


def test_transfer_matches_the_authors():
    recorded = load_golden("transfer/zero_grad/")
    settings = {
        "lambda_gap": recorded.t_lambda,
        "delta": recorded.delta,
        "inner_steps": recorded.inner_steps,
        "lr_d": recorded.lr_d,
    }
    method, weights = build_tanh_method(baselines.Transfer, recorded, **settings)
    method.adversary = method.get_classifier_matrix()
    for step in range(2):
        losses = method.step(build_batch(recorded.x[step], recorded.y[step], recorded.d))
        assert_close([losses["loss"], losses["gap"]], [recorded.loss[step], recorded.gap[step]], 1e-9)
    for name, weight in weights.items():
        assert_close(weight, getattr(recorded, f"new_{name}"), 1e-9)
    assert_close(method.adversary, torch.cat([recorded.new_adv_w, recorded.new_adv_b[:, None]], 1), 1e-9)


def squash_probabilities(e, p):
    return e, (p + 1e-4) / (p + 1 + 1e-4)


class ReleasedTarget(ClassificationTarget):
    def compute_loss(self, outputs, y):
        return -((-super().compute_loss(outputs, y)).exp() + 1e-4).log()


@pytest.mark.parametrize("name", ["dann", "cdann", "adda", "mdd", "grda"])
def test_adaptation_baselines_on_the_authors_networks(name):
    """We depart from the release in four ways, each undone or allowed for here.

    Its L_f has 1e-4 inside the logarithm; its discriminator's gradient has a leak; its CDANN conditions on a
    squashed p; and its MDD has margin 1.
    """
    recorded = load_golden(f"step_toy_{name}_")
    data = load_golden("step_")
    method_type = catalog.METHODS[name].method
    order = torch.tensor([*data.sources, *(d for d in range(5) if d not in data.sources)])
    config = method_type.Config(steps=1, width=6, lambda_d=0.3, **{"margin": 1.0} if name == "mdd" else {})
    method = method_type(nn.Identity(), 3, Spec(torch.ones(2, 2), data.A, target=ReleasedTarget()), config)
    method.join = TwoBranchMLP(3, 2, 6, [12, 12, 12, 6])
    method.classifier = build_mlp(6, 6, 2)
    embedder = build_mlp(5, 6, 2).double()
    if name == "cdann":
        method.discriminator = TwoBranchMLP(6, 2, 6, [6, 6, 6, 6, 5])
        method.discriminator.register_forward_pre_hook(lambda _, inputs: squash_probabilities(*inputs[0].split(6, -1)))
    elif name != "mdd":
        method.discriminator = build_mlp(*[6] * 6, {"dann": 5, "adda": 1, "grda": 2}[name])
    parts = {"G": embedder, "E": method.double().join, "F": method.classifier, "D": method.discriminator}
    for key, part in parts.items():
        vector_to_parameters(getattr(recorded, f"init_{key}"), part.parameters())
    method.embedding = embedder(torch.eye(5).double()).detach()
    method.adjacency = data.adjacency.bool()
    losses = method.step(Batch(data.x[order], data.y[data.sources], order[:, None].expand(5, 3)))

    def get_gradient(key):
        return parameters_to_vector(p.grad for p in parts[key].parameters())

    assert_close(losses["discriminator"], recorded.loss_d, 1e-8)
    assert_close(losses["adversarial"], recorded.loss_encoder - recorded.loss_f, 1e-8)
    assert_close(losses["predictor"], recorded.loss_f, 1e-8)
    assert_close(get_gradient("E"), recorded.grad_E, 1e-8)
    if name != "adda":  # whose leak is no constant factor; see the next test
        assert_close((1 - 0.3) * get_gradient("D"), recorded.grad_D, 1e-8)


def build_game_on_logits(method_type, **settings):
    method = method_type(
        nn.Identity(), 3, Spec(torch.ones(2, 2), 1 - torch.eye(5)), method_type.Config(lambda_d=1.0, **settings)
    )
    method.discriminator = nn.Identity()
    return method


def test_adda_and_mdd_on_given_logits():
    heads = load_golden("heads_")
    adda = load_golden("adda_")
    mdd = load_golden("mdd_")
    order = torch.tensor([*heads.sources, *(d for d in range(5) if d not in heads.sources)])
    batch = Batch(None, heads.y[heads.sources], None)
    for method, logits, loss_index, loss, grad in [
        (build_game_on_logits(baselines.ADDA), adda.logits, 0, adda.disc_loss, adda.disc_grad),
        (build_game_on_logits(baselines.ADDA), adda.logits, 1, adda.encoder_loss, adda.encoder_grad),
        (build_game_on_logits(baselines.MDD), mdd.logits, 0, mdd.margin4_loss, mdd.margin4_grad),
    ]:
        e = logits[order].requires_grad_()
        value = method.play(e, heads.class_logits[order], batch)[loss_index]
        assert_close(value, loss, 1e-8)
        assert_close(torch.autograd.grad(value, e)[0], grad[order], 1e-7)


@pytest.mark.parametrize("case", ["batch", "single"])
def test_grda_on_given_points(case):
    recorded = load_golden(f"grda_{case}_")
    method = build_game_on_logits(baselines.GRDA)
    method.adjacency = recorded.A.bool()
    batch = Batch(None, None, torch.arange(len(recorded.A))[:, None])
    value, gradient = compute_value_and_gradient(lambda v: method.play(v, None, batch)[0], recorded.d)
    assert_close(value, recorded.loss, 1e-10)
    assert_close(gradient, recorded.grad, 1e-10)
