"""Random search over hyperparameters. Each search space is the `sample_search_space` method of a config."""

import random
from typing import NamedTuple

type Settings = dict[str, float]


class SearchTrial(NamedTuple):
    """One configuration of a random search.

    A sampled value depends only on `key`, `number` and `seed`, so all methods that share a key get the same value.

    Args:
        number: The configuration's number within the search.
        seed: The run's seed.
        default_lr: The method's default learning rate on this kind of data.
    """

    number: int
    seed: int
    default_lr: float

    def sample_uniform(self, key: str, low: float, high: float) -> float:
        """Sample uniformly from [low, high]."""
        return random.Random(f"{key} {self.number} {self.seed}").uniform(low, high)

    def sample_log_uniform(self, key: str, low_exponent: float, high_exponent: float) -> float:
        """Sample log-uniformly from [10**low_exponent, 10**high_exponent], rounded to six significant digits."""
        return float(f"{10 ** self.sample_uniform(key, low_exponent, high_exponent):.6g}")

    def sample_choice(self, key: str, *choices: float) -> float:
        """Sample one of `choices` uniformly."""
        return choices[int(self.sample_uniform(key, 0, len(choices)))]
