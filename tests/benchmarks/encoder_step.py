"""A training step on the user's own encoder, beside the loop that a user would write for the same module.

As a script it prints both times, measured in alternation.
"""

import itertools
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

from refimpl import runs
from refimpl.data import tabular
from refimpl.training.trainer import build_step_function

CLASS_COUNT = 5
SOURCE_COUNT = 3
BATCH_SIZE = 32
ROW_COUNT = 1500


def build_signal_workload(width, length):
    layers = []
    for in_channels in (3, width, width):
        layers += [nn.Conv1d(in_channels, width, 7, stride=2), nn.BatchNorm1d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten()), torch.randn(ROW_COUNT, 3, length)


def build_token_workload(width, length):
    transformer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
    module = nn.Sequential(nn.Embedding(1000, width), transformer, nn.Flatten(), nn.Linear(length * width, width))
    return module, torch.randint(1000, (ROW_COUNT, length))


WORKLOADS = {
    "1-D CNN, width 16, 64 samples": lambda: build_signal_workload(16, 64),
    "1-D CNN, width 64, 512 samples": lambda: build_signal_workload(64, 512),
    "transformer, width 64, 32 tokens": lambda: build_token_workload(64, 32),
}


def build_library_step(workload, device):
    """Return a function that samples a batch and takes one step of `erm`."""
    module, x = WORKLOADS[workload]()
    rows = torch.arange(ROW_COUNT)
    data = tabular.from_memory(x, rows % CLASS_COUNT, rows % SOURCE_COUNT, raw=True)
    prepared = runs.prepare_run(runs.resolve_run(runs.Run("erm", "memory"), data, encoder=module), device)
    run_step = build_step_function(prepared.method.train())
    steps = itertools.count()
    return lambda: run_step(prepared.task.sampler.sample_batch(next(steps)))


def build_hand_written_step(workload, device):
    """Return the same step as a plain loop, with the data on the device and a fused optimizer."""
    module, x = WORKLOADS[workload]()
    model = nn.Sequential(module, nn.Linear(module(x[:2]).shape[1], CLASS_COUNT)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    x = x.to(device)
    y = torch.arange(ROW_COUNT, device=device) % CLASS_COUNT

    def run_step():
        rows = torch.randint(ROW_COUNT, (SOURCE_COUNT * BATCH_SIZE,), device=device)
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()

    return run_step


def time_steps(run_step, device, step_count=5):
    """Return the mean time of a step, in milliseconds."""
    start = time.perf_counter()
    for _ in range(step_count):
        run_step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start) / step_count


def main():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for workload in WORKLOADS:
        steps = [build_library_step(workload, device), build_hand_written_step(workload, device)]
        rounds = [[time_steps(run_step, device) for run_step in steps] for _ in range(21)]
        library, hand_written = (statistics.median(times) for times in zip(*rounds[1:], strict=True))
        print(f"{workload}: {library:.2f} ms, hand-written {hand_written:.2f} ms ({library / hand_written - 1:+.0%})")


if __name__ == "__main__":
    main()
