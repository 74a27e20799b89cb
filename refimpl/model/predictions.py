"""What `Model.predict` returns."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

ROWS_PER_CHUNK = 4096  # converted to Python numbers at a time


class Predictions(NamedTuple):
    """The predictions of a classifier.

    Attributes:
        inputs: Each image's path, or each row's line in a table or index in an array.
        classes: The class names.
        probabilities: [inputs, classes].
    """

    inputs: list[str]
    classes: list[str]
    probabilities: Tensor

    @property
    def labels(self) -> list[str]:
        """The most probable class of each input."""
        return [self.classes[index] for index in self.probabilities.argmax(1).tolist()]

    def build_table(self) -> tuple[list[str], Iterator[list[object]]]:
        """Return the header and the rows that the `predict` command writes."""
        chunks = self.probabilities.split(ROWS_PER_CHUNK)
        probabilities = (row for chunk in chunks for row in chunk.double().round(decimals=6).tolist())
        rows = ([name, label, *row] for name, label, row in zip(self.inputs, self.labels, probabilities, strict=True))
        return ["input", "prediction", *(f"p({name})" for name in self.classes)], rows


class RegressionPredictions(NamedTuple):
    """The predictions of a regression model.

    Attributes:
        inputs: As in `Predictions`.
        values: float64, [inputs], in the label's unit.
    """

    inputs: list[str]
    values: Tensor

    def build_table(self) -> tuple[list[str], Iterator[list[object]]]:
        """Return the header and the rows that the `predict` command writes."""
        rows = zip(self.inputs, self.values.tolist(), strict=True)
        return ["input", "prediction"], ([name, value] for name, value in rows)
