"""`gather=True` under DDP. The test starts three processes over gloo, each of which runs this file."""

import torch
import torch.distributed as dist
import torch.distributed.nn  # DDP would import it later, and it would then keep the process group alive at exit
from helpers import assert_close, run_python
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from refimpl.fond import FONDLoss


class Model(nn.Module):
    """A network with its loss, so that DDP averages the gradients of the temperature and the reference rows too."""

    def __init__(self, backend, dtype, has_options):
        super().__init__()
        self.dtype = dtype
        self.network = nn.Linear(6, 4 + 5)
        self.reference_projections = nn.Parameter(torch.randn(30, 5)) if has_options else None
        self.reference_ids = (torch.randint(4, (30,)), torch.randint(3, (30,)))
        options = {"temperature": nn.Parameter(torch.tensor(0.1)), "weight": [1, 2, 3, 4], "label_smoothing": 0.1}
        self.criterion = FONDLoss([1], backend=backend, **options if has_options else {})

    def forward(self, x, labels, domains):
        logits, projections = self.network(x).to(self.dtype).split([4, 5], 1)
        reference = None if self.reference_projections is None else (self.reference_projections, *self.reference_ids)
        return self.criterion(logits, projections, labels, domains, reference=reference, return_terms=True)


def check_against_single_process(row_counts, backend, dtype=torch.float32, has_options=False):
    torch.manual_seed(0)
    total_count = sum(row_counts)
    batch = (torch.randn(total_count, 6), torch.randint(4, (total_count,)), torch.randint(3, (total_count,)))
    batch[1][1::7] = -100
    local_batch = [tensor.split(row_counts)[dist.get_rank()] for tensor in batch]
    model = Model(backend, dtype, has_options)

    def run_step(module, inputs):
        model.zero_grad()
        loss, terms = module(*inputs)
        loss.backward()
        return [loss.detach(), *terms, *(parameter.grad.clone() for parameter in model.parameters())]

    expected = run_step(model, batch)
    model.criterion.gather = True
    actual = run_step(DistributedDataParallel(model), local_batch)
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, 1e-4 if dtype == torch.float32 else 1e-2)


def test_gather_matches_one_process_on_the_whole_batch():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
    process = run_python(*launcher, __file__, timeout=600)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("passed") == 3


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for row_counts in ([8, 8, 8], [70, 1, 150], [0, 13, 5], [9, 0, 0], [0, 0, 0]):
        for backend in ("kernel", "torch"):
            check_against_single_process(row_counts, backend)
            check_against_single_process(row_counts, backend, has_options=True)
    check_against_single_process([70, 1, 150], "kernel", torch.bfloat16)
    print("passed")
    dist.destroy_process_group()
