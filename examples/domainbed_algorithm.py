"""FOND as a DomainBed-style algorithm: `update` takes one (x, y) minibatch for each source domain."""

import torch
from torch import nn

from refimpl.fond import FONDLoss


class FOND(nn.Module):
    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__()
        self.featurizer = nn.Sequential(nn.Linear(input_shape[0], 64), nn.ReLU())  # or networks.Featurizer(...)
        self.classifier = nn.Linear(64, num_classes)
        self.projector = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32))
        self.criterion = FONDLoss(hparams["linked_classes"])
        self.optimizer = torch.optim.Adam(self.parameters(), lr=hparams["lr"])

    def update(self, minibatches, unlabeled=None):
        x, y = (torch.cat(parts) for parts in zip(*minibatches, strict=True))
        domains = torch.cat([torch.full_like(labels, d) for d, (_, labels) in enumerate(minibatches)])
        features = self.featurizer(x)
        loss = self.criterion(self.classifier(features), self.projector(features), y, domains)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.item()}

    def predict(self, x):
        return self.classifier(self.featurizer(x))


def sample_minibatch(domain):
    y = domain + torch.randint(2, (48,))
    return torch.randn(48, 16) + 3 * torch.eye(16)[y], y


if __name__ == "__main__":
    torch.manual_seed(0)
    algorithm = FOND((16,), 3, 2, {"linked_classes": [0, 2], "lr": 1e-2})
    for _ in range(100):
        algorithm.update([sample_minibatch(0), sample_minibatch(1)])
    x, y = sample_minibatch(0)
    print(f"accuracy {(algorithm.predict(x).argmax(1) == y).float().mean():.2f}")
