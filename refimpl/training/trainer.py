"""The training loop for methods that take gradient steps. It names no method and no data set."""

import logging
import math
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common.files import save_tensors
from ..common.progress import track_progress
from ..method import Batch, Method
from ..method.optimizers import set_learning_rate
from .cuda_graphs import CUDAGraphRunner

log = logging.getLogger(__name__)

LOG_INTERVAL = 50  # steps between reads of the losses; each read synchronises a GPU
CHECKPOINT_INTERVAL_SECONDS = 60.0


class DivergenceError(RuntimeError):
    """A loss or a weight became NaN or infinite."""


class ValidationResult(NamedTuple):
    """The validation score after the zero-based `step`. Higher is better, and None means that no row counted."""

    step: int
    score: float | None


@dataclass
class TrainState:
    """The progress of a run.

    Attributes:
        global_step: The number of completed steps.
        history: Every validation so far.
        selected: The best of `history`.
        selected_weights: The method's state dict at `selected`, on the CPU.
    """

    global_step: int = 0
    history: list[ValidationResult] = field(default_factory=list)
    selected: ValidationResult | None = None
    selected_weights: dict[str, Tensor] | None = None


def train_method(
    method: Method,
    sample_batch: Callable[[int], Batch],
    validate: Callable[[Method], float | None],
    *,
    validation_interval: int = 0,
    prefer_latest: bool = True,
    checkpoint_path: Path | None = None,
) -> TrainState:
    """Train for `method.config.steps` steps, and leave `method` in evaluation mode with the selected weights.

    Args:
        method: A method with optimizers, on its device, whose `prepare` has been called.
        sample_batch: Returns the batch of a zero-based step, on the method's device.
        validate: Scores the method, which is in evaluation mode. The step with the highest score is selected.
        validation_interval: Validate after the steps that this divides, and after the last. 0 means the last only.
        prefer_latest: Among equal scores, select the latest step instead of the earliest.
        checkpoint_path: Training resumes from this file if it exists, and writes it periodically.

    Raises:
        DivergenceError: The checkpoint then holds the last state that was known to be finite.
    """
    step_count = method.config.steps
    state = TrainState()
    if checkpoint_path and checkpoint_path.exists():
        state = _load_checkpoint(method, checkpoint_path)
    run_step = build_step_function(method)
    pending_losses: list[Tensor] = []
    last_finite_checkpoint = None
    last_save_time = time.monotonic()
    method.train()
    try:
        progress_bar = track_progress(
            range(state.global_step, step_count), "training", step_count, initial=state.global_step
        )
        for step in progress_bar:
            pending_losses.append(torch.stack(list(run_step(sample_batch(step)).values())))
            state.global_step = step + 1
            is_last_step = state.global_step == step_count
            should_validate = is_last_step or (validation_interval > 0 and step % validation_interval == 0)
            should_save = time.monotonic() - last_save_time >= CHECKPOINT_INTERVAL_SECONDS
            if should_validate or should_save or len(pending_losses) == LOG_INTERVAL:
                mean_loss = _read_mean_loss(pending_losses, state.global_step)
                progress_bar.set_postfix(loss=f"{mean_loss:.3f}", refresh=False)
                pending_losses.clear()
            if not (should_validate or should_save):
                continue
            _check_weights_are_finite(method, step)
            if should_validate:
                result = ValidationResult(step, validate(method.eval()))
                method.train()
                state.history.append(result)
                if _is_improvement(result, state.selected, prefer_latest):
                    state.selected = result
                    state.selected_weights = _copy_to_cpu(method.state_dict())
            if checkpoint_path and not is_last_step:
                last_finite_checkpoint = _create_checkpoint(method, state)
                if should_save:
                    save_tensors(last_finite_checkpoint, checkpoint_path)
            if should_save:
                last_save_time = time.monotonic()
    except (DivergenceError, KeyboardInterrupt):
        if checkpoint_path and last_finite_checkpoint:
            save_tensors(last_finite_checkpoint, checkpoint_path)
        raise
    assert state.selected_weights is not None
    method.load_state_dict(state.selected_weights)
    method.eval()
    return state


def build_step_function(method: Method) -> Callable[[Batch], dict[str, Tensor]]:
    """Return `method.step`, wrapped in CUDA graphs where the device and the config allow them."""
    if method.device.type == "cuda" and method.config.graph:
        return CUDAGraphRunner(method.step, method)
    return method.step


def _read_mean_loss(losses: list[Tensor], global_step: int) -> float:
    """Return the mean main loss of the steps before `global_step`. Raises if any of their losses is not finite."""
    values = torch.stack(losses).cpu()
    non_finite_offsets = (~values.isfinite().all(1)).nonzero()
    if len(non_finite_offsets):
        step = global_step - len(values) + int(non_finite_offsets[0])
        raise DivergenceError(f"the loss stopped being finite at step {step}")
    return float(values[:, 0].mean())


def _check_weights_are_finite(method: Method, step: int) -> None:
    sums = [parameter.detach().sum(dtype=torch.float32) for parameter in method.parameters()]
    if not torch.stack(sums).isfinite().all():
        raise DivergenceError(f"the weights stopped being finite at step {step}")


def _is_improvement(result: ValidationResult, best: ValidationResult | None, prefer_latest: bool) -> bool:
    best_score = -math.inf if best is None or best.score is None else best.score
    if result.score is None:
        return best_score == -math.inf
    return result.score > best_score or (prefer_latest and result.score == best_score)


def _copy_to_cpu(content: Any) -> Any:
    """Copy the tensors in nested dicts and lists."""
    if isinstance(content, Tensor):
        return content.detach().to("cpu", copy=True)
    if isinstance(content, dict):
        return {key: _copy_to_cpu(value) for key, value in content.items()}
    if isinstance(content, list):
        return [_copy_to_cpu(value) for value in content]
    return content


def _create_checkpoint(method: Method, state: TrainState) -> dict[str, Any]:
    return {
        "method": _copy_to_cpu(method.state_dict()),
        "optimizers": _copy_to_cpu([optimizer.state_dict() for optimizer in method.optimizers]),
        "progress": {
            "done": state.global_step,
            "history": [tuple(result) for result in state.history],
            "selected": state.selected and tuple(state.selected),
            "weights": state.selected_weights,
        },
        "rng": torch.get_rng_state(),
        "cuda_rng": torch.cuda.get_rng_state(method.device) if method.device.type == "cuda" else None,
    }


def _load_checkpoint(method: Method, path: Path) -> TrainState:
    """Restore `method` and the generators from a checkpoint, which may come from another type of device."""
    try:
        checkpoint = torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        log.warning("%s is damaged, so training starts again", path)
        return TrainState()
    method.load_state_dict(checkpoint["method"])
    for optimizer, saved in zip(method.optimizers, checkpoint["optimizers"], strict=True):
        # Options such as `capturable` depend on the device, so only the moments and the learning rate carry over.
        optimizer.load_state_dict(saved | {"param_groups": optimizer.state_dict()["param_groups"]})
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            set_learning_rate(group, float(saved_group["lr"]))
    torch.set_rng_state(checkpoint["rng"])
    if method.device.type == "cuda" and checkpoint["cuda_rng"] is not None:
        torch.cuda.set_rng_state(checkpoint["cuda_rng"], method.device)
    saved = checkpoint["progress"]
    history = [ValidationResult(*result) for result in saved["history"]]
    selected = ValidationResult(*saved["selected"]) if saved["selected"] else None
    return TrainState(saved["done"], history, selected, saved["weights"])
