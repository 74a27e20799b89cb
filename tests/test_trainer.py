"""The training loop: selection, checkpoints and divergence."""

import math

import pytest
import torch
from method_helpers import build_small_method

from refimpl.training import trainer


def train_small_method(name="dann", interrupt_at=None, scores=None, **options):
    method, batch = build_small_method(name, steps=6)
    score_iterator = iter(scores or [None])

    def sample_batch(step):
        if step == interrupt_at:
            raise KeyboardInterrupt
        return batch._replace(x=batch.x.roll(step, 1))

    return method, trainer.train_method(method, sample_batch, lambda _: next(score_iterator), **options)


@pytest.mark.parametrize(
    ("scores", "prefer_latest", "expected_step"),
    [
        ([1, 3, 3, 2], True, 4),
        ([1, 3, 3, 2], False, 2),
        ([None, 0, None, None], True, 2),
        ([None, None, None, None], False, 5),
    ],
)
def test_best_validation_score_is_selected(scores, prefer_latest, expected_step):
    method, state = train_small_method(scores=scores, validation_interval=2, prefer_latest=prefer_latest)
    assert state.history == list(zip([0, 2, 4, 5], scores, strict=True))
    assert state.selected.step == expected_step
    assert method.steps_done == expected_step + 1
    assert not method.training


@pytest.mark.parametrize("name", ["erm", "dann", "tsda-released"])
def test_checkpoint_from_a_gpu_resumes_on_a_cpu(name, tmp_path, monkeypatch):
    expected, _ = train_small_method(name)
    path = tmp_path / "checkpoint.pt"
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train_small_method(name, interrupt_at=3, checkpoint_path=path)
    checkpoint = torch.load(path)
    group = checkpoint["optimizers"][0]["param_groups"][0]
    group.update(capturable=True, lr=torch.tensor(group["lr"], dtype=torch.float64))
    torch.save(checkpoint | {"cuda_rng": torch.zeros(16, dtype=torch.uint8)}, path)
    actual, _ = train_small_method(name, interrupt_at=0, checkpoint_path=path)  # step 0 must not run again
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_checkpoint_from_a_cpu_keeps_the_options_of_a_gpu_optimizer(tmp_path):
    cpu_method, _ = build_small_method("erm", lr=0.25)
    torch.save(trainer._create_checkpoint(cpu_method, trainer.TrainState(global_step=3)), tmp_path / "checkpoint.pt")
    gpu_method, _ = build_small_method("erm")
    gpu_method.optimizers = [torch.optim.Adam(gpu_method.parameters(), lr=torch.tensor(1.0), capturable=True)]
    assert trainer._load_checkpoint(gpu_method, tmp_path / "checkpoint.pt").global_step == 3
    (group,) = gpu_method.optimizers[0].param_groups
    assert group["capturable"]
    assert torch.equal(group["lr"], torch.tensor(0.25))


def test_divergence_names_the_first_bad_step():
    method, batch = build_small_method("erm", steps=9)

    def sample_batch(step):
        return batch._replace(x=batch.x * math.nan) if step == 4 else batch

    with pytest.raises(trainer.DivergenceError, match="at step 4"):
        trainer.train_method(method, sample_batch, lambda _: None)
