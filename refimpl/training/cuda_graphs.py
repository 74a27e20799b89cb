"""Capture of a training step as a CUDA graph, which removes the host's launch overhead."""

import logging
import pickle
import random
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..method import Batch

log = logging.getLogger(__name__)

WARMUP_STEPS = 3  # eager steps before a capture, which create the optimizer state and the cuDNN plans


class CapturedStep(NamedTuple):
    """A graph, and the static tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: Batch
    losses: dict[str, Tensor]


class CUDAGraphRunner:
    """Calls a step function through CUDA graphs, one for each batch shape. The warm-up steps are real updates.

    A step runs eagerly, after one warning, if its capture fails or if it changes state on the host. A replay would
    silently skip such changes, as when a user's encoder masks its input with `random` or counts its calls.

    Args:
        step: A method's `step`. The losses that a call returns are overwritten by the next call.
        module: The method, whose Python attributes are part of the host state.
    """

    def __init__(self, step: Callable[[Batch], dict[str, Tensor]], module: nn.Module | None = None) -> None:
        self.step = step
        self.module = module
        self.stream = torch.cuda.Stream()
        self.is_capturable = True
        self.call_counts: Counter[torch.Size] = Counter()
        self.captured_steps: dict[torch.Size, CapturedStep] = {}

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        shape = batch.x.shape
        self.call_counts[shape] += 1
        if self.is_capturable and 1 < self.call_counts[shape] <= WARMUP_STEPS:  # the first step may initialise state
            return self._run_and_compare_host_state(batch)
        if self.is_capturable and self.call_counts[shape] == WARMUP_STEPS + 1:
            self._capture_step(batch)
        if shape not in self.captured_steps:
            return self._run_eagerly(batch)
        graph, static_inputs, losses = self.captured_steps[shape]
        for static_input, tensor in zip(static_inputs, batch, strict=True):
            static_input.copy_(tensor)
        graph.replay()
        return losses

    def _run_eagerly(self, batch: Batch) -> dict[str, Tensor]:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            losses = self.step(batch)
        torch.cuda.current_stream().wait_stream(self.stream)
        return losses

    def _run_and_compare_host_state(self, batch: Batch) -> dict[str, Tensor]:
        state_before = _read_host_state(self.module)
        losses = self._run_eagerly(batch)
        if _read_host_state(self.module) != state_before:
            self._disable_capture("it draws random numbers on the host, or changes a module's attributes")
        return losses

    def _disable_capture(self, reason: str) -> None:
        self.is_capturable = False
        log.warning("continuing without CUDA graphs, because the step cannot be captured: %s", reason)

    def _capture_step(self, batch: Batch) -> None:
        graph = torch.cuda.CUDAGraph()
        static_inputs = Batch(*(tensor.contiguous().clone() for tensor in batch))
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        generator_state = generator.clone_state()
        try:
            # The outer context restores the current stream, which a failed capture would not.
            with torch.cuda.stream(self.stream), torch.cuda.graph(graph, stream=self.stream):
                losses = self.step(static_inputs)
        except RuntimeError as error:  # no captured operation has run, so the weights are unchanged
            generator.graphsafe_set_state(generator_state)  # a failed capture leaves the state marked as capturing
            self._disable_capture(str(error).split("\n")[0])
        else:
            self.captured_steps[batch.x.shape] = CapturedStep(graph, static_inputs, losses)


def _read_host_state(module: nn.Module | None) -> list[object]:
    """Return a comparable snapshot of the host's generators and of the attributes of `module` and its submodules."""
    state: list[object] = [random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()]
    for submodule in module.modules() if module is not None else ():
        for value in (*vars(submodule).values(), *submodule.buffers(recurse=False)):
            if isinstance(value, int | float):
                state.append(value)
            elif isinstance(value, Tensor):
                state.append(id(value))  # a graph would keep reading a tensor that the step replaces
            elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
                state.append(pickle.dumps(value))
            elif isinstance(value, torch.Generator):
                state.append(value.get_state().tolist())
    return state
