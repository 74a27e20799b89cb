"""One large batch across processes: torchrun --standalone --nproc-per-node 2 examples/ddp.py"""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # DDP would import it later, and it would then keep the process group alive at exit
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from refimpl.fond import FONDLoss


def train_network(device):
    torch.manual_seed(dist.get_rank())  # each rank draws its own rows

    # The first 3 outputs are the logits, and the rest the projection.
    network = DistributedDataParallel(nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 3 + 32)).to(device))
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-2)
    criterion = FONDLoss(linked_classes=[0, 2], gather=True).to(device)

    for _ in range(100):
        domains = torch.randint(2, (48,), device=device)
        labels = domains + torch.randint(2, (48,), device=device)
        x = torch.randn(48, 16, device=device) + 3 * torch.eye(16, device=device)[labels]
        logits, projections = network(x).split([3, 32], 1)
        loss = criterion(logits, projections, labels, domains)  # the same on every rank
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    if dist.get_rank() == 0:
        print(f"accuracy {(logits.argmax(1) == labels).float().mean():.2f}")


use_cuda = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_cuda else "cpu")
dist.init_process_group("nccl" if use_cuda else "gloo", device_id=device if use_cuda else None)
train_network(device)  # in a function, so that nothing still holds the process group when it is destroyed
dist.destroy_process_group()
