"""Whether steps can be captured as CUDA graphs: checked without a GPU as far as possible, and on one."""

import contextlib
import copy
import random
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from helpers import assert_close
from method_helpers import GRADIENT_METHODS, build_small_method
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from refimpl import game
from refimpl.baselines import ERM
from refimpl.method import Batch, Spec, optimizers
from refimpl.method.encoders import UserEncoderSpec
from refimpl.training.cuda_graphs import WARMUP_STEPS, CUDAGraphRunner
from refimpl.training.trainer import build_step_function
from refimpl.variants import released


class OperationTrace(TorchDispatchMode):
    """Records every operation with its shapes and plain arguments, and those that use host tensors."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self.host_operations = []

    def __torch_dispatch__(self, function, _, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        leaves = tree_leaves([arguments, options, result])
        host_tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not leaf.is_meta]
        is_random = torch.Tag.nondeterministic_seeded in function.tags
        if any(tensor.dim() or is_random for tensor in host_tensors):
            self.host_operations.append(function)
        self.operations.append(
            (function, [leaf.shape if isinstance(leaf, torch.Tensor) else repr(leaf) for leaf in leaves])
        )
        return result


def assert_step_is_static(method, batch):
    """On the meta device, reading a value raises. Each step must also issue the same operations, none on the host."""
    method.to("meta")
    batch = Batch(*(tensor.to("meta") for tensor in batch))
    for optimizer in method.optimizers:  # fused Adam has no meta kernel, but the schedules around it still run
        optimizer.step = lambda: None
        for parameter in optimizer.param_groups[0]["params"]:
            optimizer.state[parameter]["step"] = torch.zeros((), device="meta")
    method.step(batch)
    traces = [OperationTrace(), OperationTrace()]
    for trace in traces:
        with trace:
            losses = method.step(batch)
    assert losses
    assert all(loss.is_meta and loss.dim() == 0 for loss in losses.values())
    assert not traces[0].host_operations
    assert traces[0].operations == traces[1].operations


def find_scalar_reads(method, batch):
    """Return the operations that read a scalar inside their kernel, which the meta device cannot reveal."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        method.step(batch)
    operations = set()
    for event in profile.events():
        if event.name == "aten::item" and event.cpu_parent:
            operations.add(event.cpu_parent.name)
    return {name for name in operations if name.startswith("aten::")} - CPU_ONLY_SCALAR_READS


# The CPU kernels of these operations read a scalar, and their CUDA kernels do not.
CPU_ONLY_SCALAR_READS = {"aten::_fused_adam_", "aten::_fused_adamw_"}


@pytest.mark.parametrize("name", GRADIENT_METHODS)
def test_step_is_static(name):
    assert_step_is_static(*build_small_method(name))


@pytest.mark.parametrize("name", GRADIENT_METHODS)
def test_step_kernels_read_no_scalars(name):
    assert not find_scalar_reads(*build_small_method(name, backend="torch"))


@pytest.mark.parametrize(("name", "module"), [("dann", game), ("tsda-released", released)])
def test_check_detects_a_host_read_in_the_schedule(name, module, monkeypatch):
    monkeypatch.setattr(module, "set_learning_rate", lambda group, lr: optimizers.set_learning_rate(group, float(lr)))
    with pytest.raises(RuntimeError, match="meta"):
        assert_step_is_static(*build_small_method(name))


def test_check_detects_a_host_read_in_the_backward():
    method, batch = build_small_method("erm")
    method.loss = lambda batch: method(batch.x, batch.domain)[0, :3].trace()
    assert find_scalar_reads(method, batch) == {"aten::index_fill_"}


@pytest.fixture
def cuda(monkeypatch):
    """The parts of `torch.cuda` that the runner uses. A mocked capture runs the step, and a replay does nothing."""
    for name in ("Stream", "current_stream", "CUDAGraph", "current_device", "default_generators"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    for name in ("stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, MagicMock(return_value=contextlib.nullcontext()))
    return torch.cuda


def test_failed_capture_falls_back_to_eager_steps(cuda, caplog):
    cuda.graph.side_effect = RuntimeError("operation not permitted when stream is capturing")
    step_numbers = iter(range(99))
    runner = CUDAGraphRunner(lambda _: next(step_numbers))
    assert [runner(Batch(*torch.ones(3, 2, 2))) for _ in range(7)] == list(range(7))
    assert cuda.graph.call_count == 1
    assert caplog.text.count("without CUDA graphs") == 1


@pytest.mark.filterwarnings("error")
def test_capturable_optimizer_does_not_warn_during_warmup(cuda, monkeypatch):
    # torch checks for a running capture only if there is an accelerator.
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: MagicMock(is_capturing=lambda: False))
    method, batch = build_small_method("erm")
    (optimizer,) = method.optimizers
    optimizer.param_groups[0]["capturable"] = True
    assert CUDAGraphRunner(method.step)(batch)["loss"].isfinite()


@pytest.mark.parametrize(
    ("side_effect", "is_captured"),
    [
        (lambda module: module.running_mean.add_(1), True),
        (lambda module: random.random(), False),
        (lambda module: np.random.rand(), False),
        (lambda module: torch.rand(()), False),
        (lambda module: module.rng.random(), False),
        (lambda module: setattr(module, "momentum", 0.9 * module.momentum), False),
        (lambda module: setattr(module, "running_mean", module.running_mean + 1), False),
    ],
)
def test_step_that_changes_host_state_is_not_captured(side_effect, is_captured, cuda):
    module = nn.BatchNorm1d(2)
    module.rng = np.random.default_rng(0)
    runner = CUDAGraphRunner(lambda _: side_effect(module), nn.Sequential(module))
    for _ in range(WARMUP_STEPS + 1):
        runner(Batch(*torch.ones(3, 2, 2)))
    assert bool(runner.captured_steps) == is_captured


def run_steps(step, batch):
    torch.manual_seed(1)
    losses = []
    for shift in range(WARMUP_STEPS + 5):
        shifted = Batch(batch.x.roll(shift, 1).cuda(), batch.y.cuda(), batch.domain.cuda())
        losses.append(torch.stack(list(step(shifted).values())))
    return torch.stack(losses)


@pytest.mark.cuda
@pytest.mark.parametrize("name", GRADIENT_METHODS)
def test_captured_steps_match_eager_steps(name):
    method, batch = build_small_method(name, lr=1e-4, steps=8)
    runner = build_step_function(copy.deepcopy(method.cuda()))
    assert_close(run_steps(runner, batch), run_steps(method.step, batch), 1e-3)
    assert runner.captured_steps


class HostReadEncoder(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x / x.max().item()), 0.2, self.training)


class HostRandomEncoder(nn.Linear):
    def forward(self, x):
        return super().forward(x) * torch.rand(())


class StepCountEncoder(nn.Linear):
    call_count = 0

    def forward(self, x):
        self.call_count += 1
        return super().forward(x) * self.call_count


@pytest.mark.cuda
@pytest.mark.parametrize("encoder_type", [HostReadEncoder, HostRandomEncoder, StepCountEncoder])
def test_uncapturable_encoder_trains_as_it_does_eagerly(encoder_type, caplog):
    _, batch = build_small_method("dann")
    batch = Batch(batch.x[:3], batch.y, batch.domain[:3])
    encoder = UserEncoderSpec(encoder_type(4, 8), (4,)).build_encoder()
    method = ERM(*encoder, Spec(torch.ones(3, 3)), ERM.Config()).cuda()
    runner = build_step_function(copy.deepcopy(method))
    assert_close(run_steps(runner, batch), run_steps(method.step, batch), 1e-4)
    assert not runner.captured_steps
    assert "without CUDA graphs" in caplog.text
