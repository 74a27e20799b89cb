"""Predicting with a trained model: input forms, export, new domains and frozen backbones."""

import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from helpers import TINY_IMAGE_OPTIONS, assert_close, train_on_cpu, write_image_directory
from PIL import Image

from refimpl import catalog, runs, sweep
from refimpl.data import tabular
from refimpl.game import Game
from refimpl.model import Model, load_model
from refimpl.training import augment


@pytest.fixture
def photos(tmp_path):
    return write_image_directory(tmp_path / "photos")


@pytest.fixture
def backbone_path(tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "test_resnet.pt")
    return tmp_path / "test_resnet.pt"


@pytest.mark.parametrize("name", ["erm", "fond+", "linear-by-domain", "tsda", "tsda-released", "tsda+"])
def test_every_input_form_and_the_exported_module_agree(name, table, tmp_path):
    train_on_cpu(tmp_path, name, table[0], 5, settings={"width": 8})
    model = Model(tmp_path)
    frame = pd.read_csv(table[0])
    x = frame[["height", "width"]].to_numpy(np.float32)
    data = runs.DatasetCache("data").load(runs.Run(name, str(table[0])))
    expected = model.predict(table[0]).probabilities
    for arguments in [(frame,), (x, frame.domain), (torch.tensor(x), list(frame.domain)), (data,)]:
        assert_close(model.predict(*arguments).probabilities, expected, 1e-5)
    inputs = model.preparation.rows(frame)[1], torch.tensor([model.domains.index(name) for name in frame.domain])
    assert_close(torch.export.export(model.module(), inputs).module()(*inputs).softmax(1), expected, 1e-5)


@pytest.mark.parametrize("name", ["erm", "tsda"])
def test_features_are_what_the_predictor_reads(name, table, tmp_path):
    train_on_cpu(tmp_path, name, table[0], settings={"width": 8})
    model = Model(tmp_path)
    features = model.compute_features(table[0])
    assert features.shape == (86, model.feature_dim) == (86, 8)
    assert_close(model.method.classifier(features).softmax(1), model.predict(table[0]).probabilities, 1e-6)


def test_model_of_a_later_method_version_is_refused(table, tmp_path):
    train_on_cpu(tmp_path, "erm", table[0])
    with pytest.raises(ValueError, match="version 99 of erm.*upgrade"):
        Model(load_model(tmp_path / "model.pt") | {"version": 99})


# Domains that training never saw


def build_sites(seed=0):
    """Return five sites of 60 rows, whose first feature separates three classes."""
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=300)
    return np.c_[3 * y + rng.normal(0, 0.4, 300), rng.normal(size=300)], y, np.repeat(list("abcde"), 60)


def fit_model(method, x, y, domains, **settings):
    run = runs.Run(method, "in memory", settings=settings)
    return Model(runs.fit_run(runs.resolve_run(run, tabular.from_memory(x, y, domains)), torch.device("cpu"))[1])


@pytest.mark.parametrize("name", [name for name in catalog.ADAPTATION if name != "tsda-released"])
def test_model_without_a_target_predicts_a_new_domain_and_single_rows(name):
    x, y, sites = build_sites()
    model = fit_model(name, x[:240], y[:240], sites[:240], steps=60)
    expected = y.astype(str)
    assert np.mean(model.predict(x[:240], sites[:240]).labels == expected[:240]) > 0.9
    assert np.mean(model.predict(x[240:], "e").labels == expected[240:]) > 0.9
    if name == "linear-by-domain":  # its definition needs the domain's mean and deviation
        with pytest.raises(ValueError, match="linear-by-domain.*got 1"):
            model.predict(x[:1], "e")
    else:
        single_labels = [model.predict(x[[row]], "e").labels[0] for row in range(240, 260)]
        assert np.mean(single_labels == expected[240:260]) >= 0.9


@pytest.mark.parametrize("name", [name for name in catalog.ADAPTATION if name != "tsda-released"])
def test_model_of_a_single_domain_predicts_a_new_one(name):
    x, y, sites = build_sites()
    model = fit_model(name, x[:60], y[:60], sites[:60], steps=60)
    assert np.mean(model.predict(x, sites).labels == y.astype(str)) > 0.85


def test_prediction_warns_about_a_column_that_is_unlike_training():
    x, y, sites = build_sites()
    model = fit_model("linear", pd.DataFrame(x, columns=["depth", "noise"]), y, sites)
    with pytest.warns(UserWarning, match="depth"):
        model.predict(pd.DataFrame({"depth": np.nan, "noise": x[:, 1]}))


def test_each_new_domain_reaches_the_method_whole_and_with_its_path(monkeypatch):
    x, y, sites = build_sites()
    frame = pd.DataFrame({"region": np.where(sites < "c", "north", "south"), "site": sites})
    model = fit_model("dann", x[:180], y[:180], frame[:180], steps=1)
    calls = []

    def record_call(method, x, path):
        calls.append((len(x), path))
        return torch.eye(3)[len(calls)].expand(len(x), 3)

    monkeypatch.setattr(Game, "predict_unseen_domain", record_call)
    domains = np.tile(["south/d", "north/a", "east/e"], 5000)
    labels = np.array(model.predict(np.zeros((15_000, 2)), domains).labels)
    assert calls == [(5000, ["south", "d"]), (5000, ["east", "e"])]
    assert set(labels[domains == "south/d"]) == {"1"}
    assert set(labels[domains == "east/e"]) == {"2"}


def test_domain_that_is_missing_or_differs_only_by_case_is_an_error():
    x, y, sites = build_sites()
    model = fit_model("dann", x, y, sites, steps=1)
    with pytest.raises(ValueError, match="each input needs a domain, and 1 of 2 have none"):
        model.predict(x[:2], ["a", None])
    with pytest.raises(ValueError, match="unknown domain 'A'.*'a'"):
        model.predict(x, "A")


# Images


@pytest.mark.parametrize(("name", "freeze"), [("fond+", True), ("tsda", False), ("linear", False)])
def test_images_through_a_frozen_backbone(name, freeze, photos, backbone_path, tmp_path):
    options = {"backbone": str(backbone_path), "image_size": 32, "freeze": freeze, "settings": {"amp": False}}
    train_on_cpu(tmp_path / "run", name, photos, 150, targets=["pencil"], **options)
    backbone_path.unlink()
    model = Model(tmp_path / "run")
    path = photos / "pencil" / "owl" / "0.png"
    expected = model.predict(path)
    assert expected.labels == model.predict(path, "a new domain").labels == ["owl"]
    assert_close(model.predict([Image.open(path)], "pencil").probabilities, expected.probabilities, 1e-6)
    inputs = augment.resize_images(model.preparation.rows(path)[1][torch.arange(1)], 32), torch.tensor([2])
    assert_close(torch.export.export(model.module(), inputs).module()(*inputs).softmax(1), expected.probabilities, 1e-4)


def test_module_is_float32_whatever_it_was_trained_in(photos, tmp_path):
    train_on_cpu(tmp_path / "run", "erm", photos, targets=["pencil"], **TINY_IMAGE_OPTIONS)
    module = Model(tmp_path / "run").module()
    x = torch.rand(3, 3, 16, 16)
    assert_close(torch.export.export(module, (x,)).module()(x), module.double()(x.double()), 1e-5)


def test_sweep_stores_a_frozen_backbone_once_and_each_directory_stands_alone(photos, backbone_path, tmp_path):
    planned = [
        runs.Run(name, str(photos), ["pencil"], backbone=str(backbone_path), freeze=True, image_size=32)
        for name in ("linear", "fond+")
    ]
    assert not sweep.sweep(planned, tmp_path / "out", device="cpu", workers=1)
    first, second = tmp_path.glob("out/runs/*/backbone-*.pt")
    assert first.samefile(second)
    shutil.move(first.parent, tmp_path / "moved")
    shutil.rmtree(tmp_path / "out")
    assert Model(tmp_path / "moved").predict(photos / "pencil" / "owl" / "0.png").labels == ["owl"]
