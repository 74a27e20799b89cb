"""The kind of label that a method predicts: a class or a real value."""

from dataclasses import dataclass
from typing import Protocol, Self

import torch.nn.functional as F
from torch import Tensor


class Target(Protocol):
    """Converts between a data set's labels and a method's outputs, and defines the task loss."""

    def encode_labels(self, y: Tensor) -> Tensor:
        """Convert labels of any shape to the form that batches hold."""

    def compute_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Return one loss per row, [...], for `outputs` [..., output_dim] and encoded labels `y` [...]."""

    def decode_outputs(self, outputs: Tensor) -> Tensor:
        """Convert `outputs` [..., output_dim] to class probabilities [..., class_count] or to values [...]."""


@dataclass(frozen=True)
class ClassificationTarget:
    """Labels are class indices, outputs are logits, and the loss is the cross-entropy."""

    def encode_labels(self, y: Tensor) -> Tensor:
        return y

    def compute_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(outputs.flatten(0, -2), y.flatten(), reduction="none").view_as(y)

    def decode_outputs(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)


@dataclass(frozen=True)
class RegressionTarget:
    """Labels are real values, the single output is their standardised form, and the loss is the squared error.

    Args:
        mean: The mean of the training labels.
        std: Their standard deviation, which must be positive.
    """

    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def from_labels(cls, y: Tensor) -> Self:
        """Estimate the mean and standard deviation from labels [rows], ignoring NaN. Constant labels get `std` 1."""
        values = y[~y.isnan()].double()
        return cls(float(values.mean()), float(values.std(correction=0)) or 1.0)

    def encode_labels(self, y: Tensor) -> Tensor:
        return ((y.double() - self.mean) / self.std).float()  # float32 would lose labels with a large offset

    def compute_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs.squeeze(-1) - y).square()

    def decode_outputs(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1).cpu().double() * self.std + self.mean
