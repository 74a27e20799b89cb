"""The benchmarks' peers: the same losses and the same training step, as a PyTorch user would write them."""

import math

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.data import DataLoader, RandomSampler

from refimpl.method.backbones import has_bfloat16

TEMPERATURE = 0.07
ALPHA = 3.0
BETA = 3.0
CLASS_COUNT = 7
DOMAIN_COUNT = 3


def normalize_rows(z):
    return F.normalize(z if z.is_cuda or has_bfloat16(z.device) else z.float())


def compute_dense_xdom(z, y, d, reference=None):
    u = normalize_rows(z)
    candidates, candidate_y, candidate_d = u, y, d
    if reference is not None:
        candidates = torch.cat([u, normalize_rows(reference[0])])
        candidate_y = torch.cat([y, reference[1]])
        candidate_d = torch.cat([d, reference[2]])
    similarity = (u @ candidates.T).float() / TEMPERATURE
    index = torch.arange(len(candidates), device=z.device)
    is_self = index[: len(z), None] == index
    same_class = y[:, None] == candidate_y
    same_domain = d[:, None] == candidate_d
    logits = torch.where(same_domain & ~same_class, similarity + math.log(BETA), similarity)
    lse = logits.masked_fill(is_self, -math.inf).logsumexp(1)
    is_positive = same_class & ~is_self
    weight = torch.where(same_domain, 1.0, ALPHA) * is_positive
    return ((weight.sum(1) * lse - (weight * similarity).sum(1)) / is_positive.sum(1).clamp(min=1)).mean()


def compute_flex_xdom(z, y, d):
    """Takes the log-sum-exp from attention, and the positives' term from class sums."""

    def weight_score(score, _batch, _head, i, j):
        return torch.where(i == j, -math.inf, score + math.log(BETA) * ((d[i] == d[j]) & (y[i] != y[j])))

    u = F.normalize(z)
    keys = u[None, None]
    values = u.new_zeros(1, 1, len(u), 16)
    lse = flex_attention(keys, keys, values, weight_score, scale=1 / TEMPERATURE, return_lse=True)[1][0, 0]
    rows = torch.cat([u.float(), torch.ones_like(lse)[:, None]], 1)  # the last column counts the rows
    cell = y * DOMAIN_COUNT + d
    cell_sums = F.one_hot(cell, CLASS_COUNT * DOMAIN_COUNT).T.float() @ rows
    same_domain = cell_sums[cell] - rows
    positives = cell_sums.view(CLASS_COUNT, DOMAIN_COUNT, -1).sum(1)[y] - rows
    weighted = same_domain + ALPHA * (positives - same_domain)
    losses = weighted[:, -1] * lse - (weighted[:, :-1] * u).sum(1) / TEMPERATURE
    return (losses / positives[:, -1].clamp(min=1)).mean()


def compute_dense_fond(logits, z, y, d, is_linked_class):
    losses = F.cross_entropy(logits, y, reduction="none")
    is_linked = is_linked_class[y]
    gap = (losses * is_linked).sum() / is_linked.sum() - (losses * ~is_linked).sum() / (~is_linked).sum()
    return losses.mean() + compute_dense_xdom(z, y, d) + gap.abs().nan_to_num()


def compute_stress(point_distances, domains, distances):
    is_counted = domains[:, None] != domains
    errors = (point_distances - distances[domains[:, None], domains]) * is_counted
    return errors.square().sum() / is_counted.sum()


def compute_dense_taxonomist(points, domains, distances):
    return compute_stress(((points[:, None] - points).square().sum(2) + 1e-10).sqrt(), domains, distances)


def compute_cdist_taxonomist(points, domains, distances):
    return compute_stress(torch.cdist(points, points), domains, distances)


class DomainBedTrainer:
    """ERM as DomainBed runs it: a loader with PIL workers for each source, float32, and the loss read each step."""

    def __init__(self, source_directories, device, worker_count):
        from torchvision import datasets, models, transforms

        recipe = transforms.Compose(
            [
                transforms.RandomResizedCrop(224, scale=(0.7, 1.0)),
                transforms.RandomHorizontalFlip(),
                transforms.ColorJitter(0.3, 0.3, 0.3, 0.3),
                transforms.RandomGrayscale(),
                transforms.ToTensor(),
                transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
            ]
        )
        loaders = []
        for directory in source_directories:
            dataset = datasets.ImageFolder(directory, recipe)
            sampler = RandomSampler(dataset, replacement=True, num_samples=10**7)
            loaders.append(DataLoader(dataset, 32, sampler=sampler, num_workers=worker_count))
        self.batches = zip(*loaders, strict=True)
        self.device = device
        self.network = models.resnet18(num_classes=CLASS_COUNT).to(device).eval()  # frozen batch-norm statistics
        self.optimizer = torch.optim.Adam(self.network.parameters(), 5e-5)

    def step(self):
        x, y = (torch.cat(parts).to(self.device) for parts in zip(*next(self.batches), strict=True))
        loss = F.cross_entropy(self.network(x), y)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()
