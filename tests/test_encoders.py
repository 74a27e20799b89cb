"""The user's own encoder, with every method that takes gradient steps."""

import copy

import numpy as np
import pytest
import torch
from helpers import assert_close
from method_helpers import GRADIENT_METHODS
from torch import nn

from refimpl import catalog
from refimpl.estimator import DomainClassifier
from refimpl.method import Batch
from refimpl.method.encoders import UserEncoderSpec, import_encoder
from refimpl.model import Model


class TokenEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 6, sparse=True)
        self.recurrent = nn.GRU(6, 5, batch_first=True)
        self.unused = nn.Linear(1, 1)

    def forward(self, token_ids):
        return self.recurrent(self.embedding(token_ids))[0][:, -1]


def build_signal_encoder():
    return nn.Sequential(nn.Conv1d(2, 4, 3, bias=False), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.1), nn.Flatten())


def build_volume_encoder():
    return nn.Sequential(nn.Conv3d(1, 2, 3), nn.Flatten(), nn.LazyLinear(5))


# For each kind of input: the encoder's factory, and a batch of five domains with eight rows each.
INPUTS = {
    "signals": (build_signal_encoder, lambda: torch.randn(5, 8, 2, 6)),
    "volumes": (build_volume_encoder, lambda: torch.randn(5, 8, 1, 3, 3, 3)),
    "tokens": (TokenEncoder, lambda: torch.randint(20, (5, 8, 4))),
}


def build_method(name, module, x):
    """Return the method `name` on `module`, and a batch of `x` [5, 8, ...] with three sources."""
    method_type = catalog.METHODS[name].method
    if name in catalog.ADAPTATION:
        spec = method_type.spec_type(torch.ones(3, 2), 2 - 2 * torch.eye(5))
    else:
        spec = method_type.spec_type(torch.ones(3, 2))
        x = x[:3]
    encoder = UserEncoderSpec(module, x.shape[2:], x.dtype).build_encoder()
    method = method_type(*encoder, spec, method_type.Config(width=8, lr=1e-2, weight_decay=0.0))
    return method, Batch(x, torch.randint(2, (3, 8)), torch.arange(len(x))[:, None].expand(-1, 8))


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("name", GRADIENT_METHODS)
def test_method_trains_a_copy_of_the_encoder(name, kind, device):
    build_module, sample_inputs = INPUTS[kind]
    module = build_module()
    first_weight = next(module.parameters())
    initial_weight = first_weight.detach().clone()
    if (name, kind) == ("arm", "tokens"):
        with pytest.raises(ValueError, match="starts with a convolution"):
            build_method(name, module, sample_inputs())
        return
    method, batch = build_method(name, module, sample_inputs())
    trained_weight = next(weight for key, weight in method.encoder.named_parameters() if "module." in key)
    weight_before = trained_weight.detach().clone()
    assert torch.equal(weight_before[:, : initial_weight.shape[1]], initial_weight)  # ARM appends a channel
    batch = Batch(*(tensor.to(device) for tensor in batch))
    method.to(device).step(batch)
    assert not torch.equal(trained_weight.cpu(), weight_before)
    assert torch.equal(first_weight, initial_weight)
    assert first_weight.grad is None
    assert method.eval()(batch.x, batch.domain).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_erm_matches_a_hand_written_loop(dtype):
    """Dropout, batch norm statistics, frozen parameters and the dtype all behave as they do without the library."""
    module = build_signal_encoder().to(dtype)
    module[1].bias.requires_grad_(False)
    method, batch = build_method("erm", module, torch.randn(5, 8, 2, 6))
    classifier = copy.deepcopy(method.classifier)
    optimizer = torch.optim.Adam([*module.parameters(), *classifier.parameters()], lr=1e-2, fused=True)
    for step in range(3):
        torch.manual_seed(step)
        method.step(batch)
        torch.manual_seed(step)
        logits = classifier(module(batch.x.flatten(0, 1).to(dtype)).float())
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, batch.y.flatten()).backward()
        optimizer.step()
    torch.testing.assert_close(method.encoder.module.state_dict(), module.state_dict())


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Conv1d(2, 4, 3), r"shape \[2, width\].*got shape \[2, 4, 4\]"),
        (nn.GRU(6, 3), "got tuple"),
        (nn.Linear(7, 3), r"failed on an input of shape \[2, 2, 6\] and dtype torch.float32"),
    ],
)
def test_unsuitable_encoder_is_explained(module, message):
    with pytest.raises(ValueError, match=message):
        UserEncoderSpec(module, (2, 6)).build_encoder()


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
def test_encoder_with_weight_norm_is_copied():
    module = nn.utils.weight_norm(nn.Linear(6, 3))
    x = torch.randn(2, 6)
    assert torch.equal(UserEncoderSpec(module, (6,)).build_encoder().module(x), module(x))


def test_fingerprint_follows_structure_weights_and_freezing():
    def compute_fingerprint(module):
        return UserEncoderSpec(module, (2, 6)).compute_fingerprint()

    module = build_signal_encoder()
    variants = [copy.deepcopy(module) for _ in range(4)]
    assert compute_fingerprint(variants[0]) == compute_fingerprint(module)
    variants[1][3].p = 0.5
    variants[2][0].weight.data += 1
    variants[3][0].requires_grad_(False)
    assert len({compute_fingerprint(variant) for variant in variants}) == 4


def test_imported_encoder_is_seeded():
    generator_state = torch.get_rng_state()
    weights = [import_encoder("test_encoders:build_signal_encoder", seed)[0].weight for seed in (0, 0, 1)]
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])
    assert torch.equal(torch.get_rng_state(), generator_state)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("test_encoders", "package.module:factory"),
        ("no_such_module:build", "No module named"),
        ("test_encoders:absent", "absent"),
        ("test_encoders:INPUTS", "function or a class, got a dict"),
        ("builtins:list", "must return a torch.nn.Module, got list"),
        ("torch.nn:Linear", "without arguments"),
    ],
)
def test_bad_encoder_reference_is_explained(reference, message):
    with pytest.raises(ValueError, match=message):
        import_encoder(reference)


@pytest.mark.parametrize(
    ("name", "kind"), [("fond", "tokens"), ("tsda", "tokens"), ("coral", "volumes"), ("arm", "signals")]
)
def test_saved_model_predicts_as_the_estimator_does(name, kind, tmp_path):
    build_module, sample_inputs = INPUTS[kind]
    x = sample_inputs().flatten(0, 1).numpy()
    domains = np.arange(40) % 4
    labels = np.where(domains < 3, np.arange(40) // 20, np.nan)
    classifier = DomainClassifier(name, encoder=build_module(), settings={"steps": 3}).fit(x, labels, domains)
    classifier.save(tmp_path)
    actual = Model(tmp_path, encoder=build_module()).predict(x, domains.astype(str)).probabilities
    assert_close(actual, classifier.predict_proba(x, domains), 1e-6)
