import pytest
import torch

from refimpl.common.outliers import find_isolated_extremes


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([-5, 1, 2, 3, 4, 5, -5], [-5, -5]),
        ([-5, -5, 1, 2, 3, 4, 5, 12, 12], [-5, -5, 12, 12]),
        ([-5, 1, 2, 3, 4, 5], []),
        ([1, 1, 2, 3, 4, 5, 5], []),
        ([0, 0, 1, 1], []),
        ([0, 0, 1, 2, 3, 3], []),
        ([7, 7], []),
    ],
)
def test_only_a_repeated_value_beyond_a_gap_is_isolated(values, expected):
    other_group = torch.linspace(-20, 20, 9)
    x = torch.cat([torch.tensor(values), other_group])[:, None]
    group = (torch.arange(len(x)) >= len(values)).long()
    assert x[find_isolated_extremes(x, group, 3)].tolist() == expected
