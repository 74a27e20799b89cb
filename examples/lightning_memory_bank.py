"""FONDLoss in Lightning, with logged terms, a learned temperature and a memory bank: pip install lightning"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from refimpl.fond import FONDLoss

CLASS_COUNT = 3
PROJECTION_WIDTH = 32
BANK_SIZE = 1024


class FONDModule(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 64), nn.ReLU())
        self.classifier = nn.Linear(64, CLASS_COUNT)
        self.projector = nn.Linear(64, PROJECTION_WIDTH)
        self.criterion = FONDLoss([0, 2], temperature=nn.Parameter(torch.tensor(0.1)), label_smoothing=0.1)
        # A ring buffer of earlier projections. The label -100 marks an empty slot, which the loss ignores.
        self.register_buffer("bank_projections", torch.zeros(BANK_SIZE, PROJECTION_WIDTH))
        self.register_buffer("bank_labels", torch.full((BANK_SIZE,), -100))
        self.register_buffer("bank_domains", torch.zeros(BANK_SIZE, dtype=torch.int64))
        self.register_buffer("bank_offset", torch.tensor(0))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        x, labels, domains = batch
        features = self.encoder(x)
        projections = self.projector(features)
        bank = (self.bank_projections, self.bank_labels, self.bank_domains)
        loss, terms = self.criterion(
            self.classifier(features), projections, labels, domains, reference=bank, return_terms=True
        )
        self.log_dict(terms._asdict() | {"temperature": self.criterion.temperature})

        # After the loss, so that no anchor has its own copy as a positive.
        slots = (self.bank_offset + torch.arange(len(x), device=self.device)) % BANK_SIZE
        for stored, new in zip(bank, (projections.detach(), labels, domains), strict=True):
            stored[slots] = new.to(stored.dtype)
        self.bank_offset += len(x)
        return loss

    def on_train_batch_end(self, *_: object) -> None:
        self.criterion.temperature.data.clamp_(min=0.01)  # a gradient step could make it negative

    def test_step(self, batch: list[torch.Tensor]) -> None:
        x, labels, _ = batch
        self.log("accuracy", (self.classifier(self.encoder(x)).argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def make_loader(row_count: int) -> DataLoader:
    """Synthetic rows of two domains: domain 0 holds the classes 0 and 1, and domain 1 the classes 1 and 2."""
    domains = torch.randint(2, (row_count,))
    labels = domains + torch.randint(2, (row_count,))
    x = torch.randn(row_count, 16) + 3 * torch.eye(16)[labels]
    return DataLoader(TensorDataset(x, labels, domains), batch_size=64)


if __name__ == "__main__":
    lightning.seed_everything(0)
    module = FONDModule()
    trainer = lightning.Trainer(
        max_epochs=5, devices=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(module, make_loader(2048))
    print(", ".join(f"{name} {value:.3f}" for name, value in trainer.callback_metrics.items()))
    (metrics,) = trainer.test(module, make_loader(512), verbose=False)
    print(f"accuracy {metrics['accuracy']:.2f}")
