"""`tsda-released`, against values recorded from the authors' program."""

import pytest
import torch
from helpers import assert_close, compute_value_and_gradient, load_golden
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from refimpl.data.synthetic import generate_toy_dataset
from refimpl.method import Batch
from refimpl.variants.released import ReleasedTSDA, compute_embedding_loss, rescale_distances


def test_rescaled_distances_match_the_authors():
    assert_close(
        rescale_distances(generate_toy_dataset("dt14").distances, similarity=True),
        load_golden("taxonomist_dt14_").A,
        1e-6,
    )
    actual = rescale_distances(load_golden("taxonomist_hops_").A, similarity=False)
    assert_close(actual, load_golden("taxonomist_imagenet_").A, 1e-6)


def test_embedding_loss_matches_the_authors():
    recorded = load_golden("embedding_hadamard_")
    value, gradient = compute_value_and_gradient(compute_embedding_loss, recorded.z, recorded.A)
    assert_close(value, recorded.loss, 1e-9)
    assert_close(gradient, recorded.grad, 1e-9)


def build_method(**settings):
    spec = ReleasedTSDA.spec_type(torch.ones(2, 2), load_golden("step_").A.float())
    return ReleasedTSDA(nn.Identity(), 3, spec, ReleasedTSDA.Config(width=6, backend="torch", **settings))


@pytest.mark.parametrize("networks", ["toy", "real"])
def test_three_steps_match_the_authors(networks):
    recorded = load_golden(f"step_{networks}_tsda_")
    data = load_golden("step_")
    weights = {"lambda_f": 0.8, "lambda_d": 0.25, "lambda_t": 0.6, "lambda_c": 0.7}
    rates = {"lr": 1e-3, "lr_d": 2e-3, "lr_t": 3e-3, "lr_g": 4e-3}
    method = build_method(real_networks=networks == "real", **weights, **rates).double()
    players = {
        "G": method.embedder,
        "E": method.join,
        "F": method.classifier,
        "D": method.discriminator,
        "T": method.taxonomist,
    }
    for key, player in players.items():
        vector_to_parameters(getattr(recorded, f"init_{key}"), player.parameters())
    # Batches have the sources first, so the layers that index domains are permuted, and restored at the end.
    order = torch.tensor([*data.sources, *(domain for domain in range(5) if domain not in data.sources)])
    output_layer = [layer for layer in method.discriminator if isinstance(layer, nn.Linear)][-1]

    def permute_domains(order):
        method.embedder[0].weight.data = method.embedder[0].weight.data[:, order]
        output_layer.weight.data = output_layer.weight.data[order]
        output_layer.bias.data = output_layer.bias.data[order]

    permute_domains(order)
    method.target_matrix = data.A[order][:, order]
    batch = Batch(data.x[order], data.y[data.sources], torch.arange(5)[:, None].expand(5, 3))
    losses = method.step(batch)
    symbols = {"predictor": "f", "discriminator": "d", "taxonomist": "t", "compactness": "c", "embedding": "g"}
    for name, symbol in symbols.items():
        assert_close(losses[name], getattr(recorded, f"loss_{symbol}"), 1e-10, 0)
    for key in "EFT":
        gradient = parameters_to_vector(parameter.grad for parameter in players[key].parameters())
        assert_close(gradient, getattr(recorded, f"grad_{key}"), 1e-9, 0)
    method.step(batch)
    method.step(batch)
    permute_domains(order.argsort())
    for key, player in players.items():
        assert_close(parameters_to_vector(player.parameters()), getattr(recorded, f"after3_{key}"), 1e-8, 0)


def test_learning_rate_halves_in_100_epochs(device):
    method = build_method(lr=1e-3).to(device)
    method.steps_per_epoch = 2
    domain = torch.arange(5, device=device)[:, None].expand(5, 3)
    batch = Batch(torch.randn(5, 3, 3, device=device), domain[:2], domain)
    rates = []
    for _ in range(4):
        method.step(batch)
        rates.append(float(method.optimizers[0].param_groups[0]["lr"]))
    assert_close(rates, [1e-3 * 0.5 ** (epoch / 100) for epoch in (0, 1, 1, 2)], 1e-6, 0)
