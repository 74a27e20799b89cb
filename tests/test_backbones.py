"""Image backbones and their weights files."""

import argparse
import zipfile

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision.transforms.functional as TF
from helpers import assert_close
from safetensors.torch import save_file
from torchvision.models import resnet18

from refimpl.method import backbones
from refimpl.method.encoders import ImageEncoderSpec


def build_encoder(backbone, image_size=32, pretrained=True):
    return ImageEncoderSpec(str(backbone), image_size, amp=False).build_encoder(pretrained=pretrained)


def test_backbone_matches_torchvision_resnet_with_frozen_statistics(tmp_path):
    reference = resnet18()
    for name, tensor in reference.state_dict().items():
        if tensor.dim() == 1 and "fc" not in name:
            tensor.uniform_(0.5, 1.5)
    torch.save(reference.state_dict(), tmp_path / "weights.pt")
    reference.fc = torch.nn.Identity()
    encoder, width = build_encoder(tmp_path / "weights.pt")
    x = torch.rand(2, 3, 32, 32)
    actual = encoder.train()(x[None])[0]
    expected = reference.eval()(TF.normalize(x, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    assert width == 512
    assert_close(actual, expected)
    (actual.sum() + expected.sum()).backward()
    assert_close(encoder[1].net.conv1.norm.weight.grad, reference.bn1.weight.grad, 1e-3)


def test_one_dimensional_batch_norms_are_frozen_too():
    encoder = build_encoder("levit_128s", 224, pretrained=False).module.train()
    norms = [module for module in encoder.modules() if isinstance(module, torch.nn.BatchNorm1d)]
    assert norms
    assert not any(norm.training for norm in norms)


def test_unsupported_image_size_is_named(tmp_path):
    torch.save(timm.create_model("halonet26t").state_dict(), tmp_path / "halonet26t.pt")
    with pytest.raises(ValueError, match="image_size=224: pass --image-size 256"):
        backbones.validate_backbone(str(tmp_path / "halonet26t.pt"), 224)


def test_missing_weights_are_an_error(tmp_path):
    (tmp_path / "broken.pt").write_text("no weights")
    for name, message in [("no_such_net", "unknown backbone"), (tmp_path / "broken.pt", "could not load the weights")]:
        with pytest.raises(ValueError, match=message):
            build_encoder(name)


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.fixture(scope="module")
def state():
    return {key: torch.rand(value.shape) for key, value in timm.create_model("test_resnet").state_dict().items()}


def assert_weights_loaded(path, state):
    actual = [value for value in build_encoder(path).module[1].state_dict().values() if value.is_floating_point()]
    expected = [value for key, value in state.items() if not key.startswith("fc.") and "tracked" not in key]
    assert_close(sum(value.double().sum() for value in actual), sum(value.double().sum() for value in expected), 1e-12)


@pytest.mark.parametrize(
    ("suffix", "build_checkpoint"),
    [
        (".pt", lambda s: {"model_state_dict": s, "optimizer": {"state": {0: {"step": torch.ones(())}}}, "epoch": 3}),
        (
            ".pth.tar",
            lambda s: {"state_dict": add_prefix("module.", s), "best": np.float64(1), "args": argparse.Namespace()},
        ),
        (
            ".ckpt",
            lambda s: {"state_dict": add_prefix("model._orig_mod.backbone.", s) | {"model.head.bias": torch.ones(2)}},
        ),
        (".pth", lambda s: {"model": {key: 0 * value for key, value in s.items()}, "model_ema": s}),
        (".bin", lambda s: {k.replace("fc.", "fc.1."): v for k, v in s.items() if "tracked" not in k}),
        (".pt", lambda s: s | {"projector.0.weight": torch.ones(2)}),
        (".safetensors", lambda s: add_prefix("encoder.", s)),
    ],
)
def test_checkpoint_layouts_load(suffix, build_checkpoint, state, tmp_path):
    path = tmp_path / f"test_resnet{suffix}"
    (save_file if suffix == ".safetensors" else torch.save)(build_checkpoint(state), path)
    assert_weights_loaded(path, state)


@pytest.mark.parametrize(
    ("build_checkpoint", "message"),
    [
        (lambda s: {key: value for key, value in s.items() if key != "bn1.bias"}, "lacks 'bn1.bias'"),
        (lambda s: s | {"layer1.7.conv1.weight": torch.ones(1)}, "also holds 'layer1.7.conv1.weight'"),
        (lambda s: s | {"bn1.bias": torch.ones(1)}, "another shape for 'bn1.bias'"),
        (lambda s: {"net": {"features.0.weight": torch.ones(1), "last.bias": torch.ones(1)}}, "lacks.*'features.0"),
        (lambda s: {"student": s, "teacher": s}, "several such networks, under 'student.', 'teacher.'"),
        (lambda s: {"epoch": 3}, "lacks 'conv1"),
        (lambda s: torch.nn.Linear(1, 1), "state_dict"),
    ],
)
def test_mismatched_keys_are_named(build_checkpoint, message, state, tmp_path):
    torch.save(state, path := tmp_path / "test_resnet.pt")
    backbones.validate_backbone(str(path), 32)
    torch.save(build_checkpoint(state), path)
    with pytest.raises(ValueError, match=message):
        backbones.validate_backbone(str(path), 32)


def test_checkpoint_with_numpy_1_scalars_loads(state, tmp_path):
    path = tmp_path / "test_resnet.pt"
    scores = [np.float64(0.5), np.float32(0.5), np.int32(3), np.bool_(True)]
    torch.save({"state_dict": state, "scores": scores}, tmp_path / "numpy_2.pt")
    with zipfile.ZipFile(tmp_path / "numpy_2.pt") as original, zipfile.ZipFile(path, "w") as rewritten:
        for name in original.namelist():
            rewritten.writestr(name, original.read(name).replace(b"numpy._core.multiarray", b"numpy.core.multiarray"))
    assert b"numpy.core.multiarray" in path.read_bytes()
    assert_weights_loaded(path, state)


def test_transformer_checkpoint_loads_at_another_image_size(tmp_path):
    reference = timm.create_model("test_vit")
    torch.save({"net": reference.state_dict()}, tmp_path / "test_vit.pt")
    model = build_encoder(tmp_path / "test_vit.pt").module[1].net
    assert model.pos_embed.shape[1] == 5
    assert torch.equal(model.blocks[1].mlp.fc1.weight, reference.blocks[1].mlp.fc1.weight)


def test_validating_a_name_builds_nothing(monkeypatch):
    monkeypatch.delattr(timm, "create_model")
    for name in ("small-cnn", "resnet50", backbones.PAPER_BACKBONE, backbones.DEFAULT_FROZEN_BACKBONE):
        backbones.validate_backbone(name, 224)
    for name in ("resnet19", "resnet18.no_such_tag", "absent.pt"):
        with pytest.raises(ValueError, match=name):
            backbones.validate_backbone(name, 224)


def test_download_size_is_zero_for_cached_weights(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    assert backbones.get_download_size(backbones.PAPER_BACKBONE) == 4 * 11_689_512
    assert backbones.get_download_size("small-cnn") == 0
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: "model.safetensors")
    assert backbones.get_download_size(backbones.PAPER_BACKBONE) == 0


def test_float32_backbone_exports():
    encoder = build_encoder("test_resnet", pretrained=False).module.eval()
    x = torch.rand(1, 5, 3, 32, 32)
    program = torch.export.export(encoder, (x[:, :3].clone(),), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    assert "autocast" not in str(program)
    assert_close(program.module()(x), encoder(x))
