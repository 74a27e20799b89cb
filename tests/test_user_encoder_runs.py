"""A user's encoder through runs and saved models."""

import sys

import numpy as np
import pytest
import torch
from helpers import assert_close, train_on_cpu, write_image_directory
from torch import nn

from refimpl import runs
from refimpl.data import tabular
from refimpl.model import Model

CPU = torch.device("cpu")
SITES = np.repeat(["a", "b", "c"], 40)
LABELS = np.arange(120) % 2


def build_signal_encoder(width=8):
    return nn.Sequential(
        nn.Conv1d(1, width, 5), nn.BatchNorm1d(width), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()
    )


def build_image_encoder():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def generate_signals():
    """Return sine waves [120, 1, 32] whose frequency is the class."""
    rng = np.random.default_rng(0)
    angles = (0.3 + 1.5 * LABELS[:, None]) * np.arange(32) + rng.uniform(0, 6, (120, 1))
    return (np.sin(angles) + rng.normal(0, 0.1, angles.shape))[:, None]


def fit_signals(method, encoder, steps=60, **options):
    data = tabular.from_memory(generate_signals(), LABELS, SITES, raw=True)
    run = runs.Run(method, "in memory", ["c"], settings={"steps": steps, "lr": 0.01}, **options)
    return runs.fit_run(runs.resolve_run(run, data, encoder=encoder), CPU)


def get_first_convolution(module):
    return next(layer for layer in module.modules() if isinstance(layer, nn.Conv1d))


@pytest.mark.parametrize(
    ("name", "freeze", "is_trained"),
    [("fond", False, True), ("tsda", False, True), ("tsda", True, False), ("linear", False, False)],
)
def test_encoder_is_copied_and_trained_unless_frozen(name, freeze, is_trained):
    encoder = build_signal_encoder()
    initial_weight = encoder[0].weight.detach().clone()
    record, saved = fit_signals(name, encoder, freeze=freeze)
    assert torch.equal(encoder[0].weight, initial_weight)
    assert encoder[1].num_batches_tracked == 0
    model = Model(saved, encoder=build_signal_encoder())
    assert torch.equal(get_first_convolution(model.module()).weight, initial_weight) != is_trained
    signals = generate_signals()
    for domain in ("c", "a new site"):
        assert np.mean(model.predict(signals[80:], domain).labels == LABELS[80:].astype(str)) > 0.9
    assert record["metrics"]["balanced_accuracy"] > 90
    inputs = torch.tensor(signals[80:]).float(), torch.full((40,), 2)
    exported = torch.export.export(model.module(), inputs).module()
    assert_close(exported(*inputs).softmax(1), model.predict(signals[80:], "c").probabilities, 1e-5)
    assert model.compute_features(signals, SITES).shape == (120, model.feature_dim)


def test_model_file_never_imports_the_encoder_that_it_names(tmp_path, monkeypatch):
    (tmp_path / "site_networks.py").write_text(f"from {__name__} import build_signal_encoder\n")
    monkeypatch.syspath_prepend(tmp_path)
    np.savez(tmp_path / "signals.npz", x=generate_signals(), y=LABELS, domain=SITES)
    reference = "site_networks:build_signal_encoder"
    record = train_on_cpu(tmp_path / "run", "tsda", tmp_path / "signals.npz", 60, targets=["c"], encoder=reference)
    del sys.modules["site_networks"]
    with pytest.raises(ValueError, match=f"{reference}.*pass encoder="):
        Model(tmp_path / "run")
    assert "site_networks" not in sys.modules
    labels = Model(tmp_path / "run", encoder=reference).predict(tmp_path / "signals.npz").labels
    assert 100 * np.mean(labels[80:] == LABELS[80:].astype(str)) == record["metrics"]["target"] > 90


def test_other_architecture_or_input_shape_is_an_error():
    _, saved = fit_signals("erm", build_signal_encoder(), steps=1)
    with pytest.raises(ValueError, match="saved weights do not fit"):
        Model(saved, encoder=build_signal_encoder(width=4))
    with pytest.raises(ValueError, match=r"1, 32\].*2, 32\]"):
        Model(saved, encoder=build_signal_encoder()).predict(np.zeros((5, 2, 32)))
    with pytest.raises(ValueError, match=r"shape \[1, 32\], which needs an --encoder"):
        fit_signals("erm", None)


def test_input_that_overflows_the_encoder_is_an_error_and_not_a_class():
    _, saved = fit_signals("erm", build_signal_encoder(), steps=1)
    signals = generate_signals()
    signals[7] = 3e38  # finite in float32, unlike a sum of such values
    with pytest.raises(ValueError, match="input 7 is not finite"):
        Model(saved, encoder=build_signal_encoder()).predict(signals)


def test_encoder_id_follows_the_weights_but_not_the_seed():
    data = tabular.from_memory(generate_signals(), LABELS, SITES, raw=True)
    seeded = [
        runs.resolve_run(runs.Run("erm", "in memory", seed=seed, encoder=f"{__name__}:build_signal_encoder"), data)
        for seed in (0, 1)
    ]
    assert seeded[0].encoder_id == seeded[1].encoder_id
    assert not torch.equal(seeded[0].encoder[0].weight, seeded[1].encoder[0].weight)
    in_memory = [runs.resolve_run(runs.Run("erm", "in memory"), data, encoder=each.encoder) for each in seeded]
    assert in_memory[0].encoder_id != in_memory[1].encoder_id


@pytest.mark.parametrize("name", ["erm", "dann", "linear"])
def test_encoder_reads_an_image_directory(name, tmp_path):
    photos = write_image_directory(tmp_path / "photos")
    options = {"targets": ["pencil"], "image_size": 12, "encoder": f"{__name__}:build_image_encoder"}
    record = train_on_cpu(tmp_path / "run", name, photos, **options)
    predictions = Model(tmp_path / "run", encoder=build_image_encoder()).predict(photos / "pencil")
    is_correct = np.equal(predictions.labels, [path.split("/")[-2] for path in predictions.inputs])
    assert 100 * is_correct.mean() == pytest.approx(record["metrics"]["balanced_accuracy"], abs=1e-3)
    assert record["config"]["backbone"] is None
