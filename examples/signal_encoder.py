"""A 1-D convolutional network, trained end to end by TSDA on raw signals, then saved and loaded."""

import tempfile

import numpy as np
from torch import nn

from refimpl.estimator import DomainClassifier
from refimpl.model import Model

TAXONOMY = "((a1,a2,a3)vendor_a,(b1,b2,b3)vendor_b);"
SENSOR_GAINS = {"a1": 0.6, "a2": 0.7, "a3": 0.8, "b1": 1.3, "b2": 1.5, "b3": 1.7}
LABELLED_SENSORS = ["a1", "b1"]
FAULT_FREQUENCIES = {"healthy": 3, "imbalance": 7, "bearing": 13}  # cycles per signal


def build_encoder() -> nn.Module:
    """Return a network from signals [N, 2, length] to features [N, 32]."""
    return nn.Sequential(
        nn.Conv1d(2, 16, kernel_size=9, stride=2),
        nn.BatchNorm1d(16),
        nn.ReLU(),
        nn.Conv1d(16, 32, kernel_size=9, stride=2),
        nn.BatchNorm1d(32),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
    )


def generate_signals(row_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return two-channel vibration signals [row_count, 2, 64], and each one's fault and sensor."""
    faults = rng.choice(list(FAULT_FREQUENCIES), row_count)
    sensors = rng.choice(list(SENSOR_GAINS), row_count)
    frequencies = np.array([FAULT_FREQUENCIES[fault] for fault in faults])[:, None, None]
    gains = np.array([SENSOR_GAINS[sensor] for sensor in sensors])[:, None, None]
    phases = rng.uniform(size=(row_count, 2, 1))
    waves = np.sin(2 * np.pi * (frequencies * np.linspace(0, 1, 64) + phases))
    return gains * (waves + rng.normal(0, 0.5, waves.shape)), faults, sensors


def main() -> None:
    rng = np.random.default_rng(0)
    signals, faults, sensors = generate_signals(900, rng)
    labels = np.where(np.isin(sensors, LABELLED_SENSORS), faults, None)  # None marks an unlabelled row

    classifier = DomainClassifier("tsda", encoder=build_encoder(), taxonomy=TAXONOMY, settings={"steps": 150})
    classifier.fit(signals, labels, sensors)

    with tempfile.TemporaryDirectory() as model_directory:
        classifier.save(model_directory)
        # The file holds the weights and no code, so loading takes a module of the same architecture.
        model = Model(model_directory, encoder=build_encoder())

    signals, faults, sensors = generate_signals(600, rng)
    is_target = ~np.isin(sensors, LABELLED_SENSORS)
    predictions = model.predict(signals[is_target], sensors[is_target])
    print(f"accuracy {np.mean(predictions.labels == faults[is_target]):.2f} on the sensors without labels")


if __name__ == "__main__":
    main()
