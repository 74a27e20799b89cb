"""FONDLoss in an ordinary training loop: several source domains, and a test on a domain that training never saw."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from refimpl.fond import FONDLoss, xdom_loss

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
class_means = {name: torch.randn(16) for name in ("cat", "dog", "fox", "owl", "yak")}


def generate_domain(class_names: list[str], rows_per_class: int) -> tuple[torch.Tensor, list[str]]:
    """Return one domain's synthetic rows, which share a random offset, and their class names."""
    row_names = class_names * rows_per_class
    x = torch.stack([class_means[name] for name in row_names])
    return x + 0.5 * torch.randn(16) + 0.5 * torch.randn_like(x), row_names


sources = [
    generate_domain(["cat", "dog", "fox"], 400),
    generate_domain(["cat", "dog", "owl"], 100),
    generate_domain(["dog", "yak"], 30),
]
test_x, test_names = generate_domain(list(class_means), 200)

# One class index over all domains. An ImageFolder for each domain would give fox and owl the same index.
class_indices = {name: index for index, name in enumerate(sorted({name for _, names in sources for name in names}))}
source_x = [x.to(device) for x, _ in sources]
source_y = [torch.tensor([class_indices[name] for name in names], device=device) for _, names in sources]

# A class is linked if only one source holds it, and shared otherwise.
linked_classes = [index for name, index in class_indices.items() if sum(name in names for _, names in sources) == 1]


def sample_batch(rows_per_domain: int) -> tuple[torch.Tensor, ...]:
    """Sample equally from every domain. Sampling from their union would leave the small domain few pairs, or none."""
    parts = []
    for domain, (x, y) in enumerate(zip(source_x, source_y, strict=True)):
        indices = torch.randint(len(y), (rows_per_domain,), device=device)
        parts.append((x[indices], y[indices], torch.full_like(indices, domain)))
    return tuple(torch.cat(tensors) for tensors in zip(*parts, strict=True))


encoder = nn.Sequential(nn.Linear(16, 64), nn.ReLU())
classifier = nn.Linear(64, len(class_indices))
projector = nn.Linear(64, 32)  # used in training only
optimizer = torch.optim.Adam(nn.ModuleList([encoder, classifier, projector]).to(device).parameters(), lr=1e-2)
criterion = FONDLoss(linked_classes).to(device)
scaler = torch.amp.GradScaler(device)

for _ in range(150):
    x, labels, domains = sample_batch(32)
    with torch.autocast(device):
        # Gradient accumulation would change the loss: the contrastive term pairs only the rows of one call, and the
        # fairness term compares their means. If the batch does not fit in memory, encode checkpointed micro-batches
        # and still call the loss once. That is exact unless the encoder uses batch statistics.
        features = torch.cat([checkpoint(encoder, micro_batch, use_reentrant=False) for micro_batch in x.split(24)])
        loss = criterion(classifier(features), projector(features), labels, domains)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()

with torch.no_grad():
    test_y = torch.tensor([class_indices[name] for name in test_names])
    is_correct = (classifier(encoder(test_x.to(device))).argmax(1).cpu() == test_y).float()
    print(f"accuracy {is_correct.mean():.2f} on the unseen domain")
    # The paper's metric: the mean recall of the linked classes, which the overall accuracy can hide.
    linked_recalls = torch.stack([is_correct[test_y == index].mean() for index in linked_classes])
    print(f"linked accuracy {linked_recalls.mean():.2f}")

    z = projector(encoder(x))
    micro_batches = torch.randperm(len(x), device=device).chunk(8)
    accumulated = torch.stack([xdom_loss(z[rows], labels[rows], domains[rows]) for rows in micro_batches]).mean()
    print(f"contrastive term: {xdom_loss(z, labels, domains):.2f} in one call, {accumulated:.2f} accumulated over 8")
