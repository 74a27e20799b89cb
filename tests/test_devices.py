"""Device selection and settings, on mocked devices."""

import contextlib
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from refimpl.__main__ import main
from refimpl.training import devices


@pytest.mark.parametrize("command", ["build", "train --method erm --data dt14 --out o --steps 1", "sweep standard"])
def test_outdated_driver_error_names_the_remedy(command, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(command.split()) == 1
    assert "--device cpu" in " ".join(capsys.readouterr().err.split())
    assert devices.select_device("cpu").type == "cpu"


def test_mps_is_selected_only_if_available(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(ValueError, match="no device 'mps'"):
        devices.select_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.select_device("mps").type == "mps"


def test_cached_memory_counts_as_free(monkeypatch):
    tensor = SimpleNamespace(nbytes=300, to=lambda device: "moved")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (100, 1000))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 100)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 900)
    assert devices.move_to_device_if_fits(tensor, torch.device("cuda")) == "moved"
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 200)
    assert devices.move_to_device_if_fits(tensor, torch.device("cuda")) is tensor


def test_only_copies_to_cuda_are_non_blocking():
    tensor = MagicMock(is_cpu=True)
    devices.copy_to_device(tensor, torch.device("mps"))
    tensor.to.assert_called_once_with(torch.device("mps"))
    devices.copy_to_device(tensor, torch.device("cuda"))
    tensor.contiguous().pin_memory().to.assert_called_once_with(torch.device("cuda"), non_blocking=True)


@pytest.fixture
def cudnn(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    return torch.backends.cudnn


def test_cuda_settings_change_only_benchmark(cudnn, monkeypatch):
    monkeypatch.setattr(cudnn, "allow_tf32", False)
    monkeypatch.setattr(cudnn, "enabled", False)
    with pytest.raises(KeyboardInterrupt), devices.configure_device(torch.device("cuda")):
        assert (cudnn.benchmark, cudnn.allow_tf32, cudnn.enabled) == (True, False, False)
        raise KeyboardInterrupt
    assert not cudnn.benchmark


def test_deterministic_cudnn_stays_deterministic(cudnn, monkeypatch):
    monkeypatch.setattr(cudnn, "deterministic", True)
    with devices.configure_device(torch.device("cuda")):
        assert cudnn.deterministic
        assert not cudnn.benchmark


def test_cuda_settings_accept_the_fp32_precision_api(cudnn):
    previous_precision = cudnn.conv.fp32_precision
    cudnn.conv.fp32_precision = "ieee"
    try:
        with devices.configure_device(torch.device("cuda")):
            assert cudnn.conv.fp32_precision == "ieee"
    finally:
        cudnn.conv.fp32_precision = previous_precision
