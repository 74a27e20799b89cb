"""Models of formats 1 and 2 keep their preprocessing. The expected values are those of versions 0.2.0 and 0.3.0."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from refimpl.data import datasets, migrations, tabular
from refimpl.data.preprocessing import load_preprocessor

pytestmark = pytest.mark.filterwarnings("ignore:.*differ from the training rows")


def test_format_1_passes_finite_numbers_through():
    preprocessor = load_preprocessor(migrations.migrate_format1_preprocessor(["a", "b"], 2, 0, []))
    x = torch.tensor([[-9999, 1e20]])
    assert torch.equal(preprocessor.rows(x)[1], x)
    assert torch.equal(preprocessor.rows(pd.DataFrame({"B": [1e20], "a": [-9999]}))[1], x)
    for rows, message in [([[1, np.nan]], "finite"), ([[np.inf, 1]], "finite"), ([[1]], "expecting 2")]:
        with pytest.raises(ValueError, match=message):
            preprocessor.rows(rows)


def test_format_2_replaces_extreme_cells_and_matches_categories_exactly():
    state = {
        "names": ["depth", "soil", "ticked"],
        "raw_width": 3,
        "numeric": [0],
        "rules": torch.tensor([[20], [60], [40], [0]], dtype=torch.float64),
        "categories": {1: {"clay": 0.75, "sand": 0.25}, 2: {"x": 0.0}},
        "left_out": {},
        "dialect": (",", "."),
        "columns": {"label": "label", "domains": ("domain",), "ignore": (), "keep_labels": ()},
    }
    preprocessor = load_preprocessor(migrations.migrate_format2_preprocessor(state, 0, []))
    frame = pd.DataFrame(
        {"depth": [500, 999, 1e4, None], "soil": ["sand", "Sand", None, "clay"], "ticked": ["x", None, "X", "x"]}
    )
    assert preprocessor.rows(frame)[1].tolist() == [[500, 1, 1], [40, 0.25, 0], [40, 0.25, 0], [40, 0, 1]]


@pytest.mark.parametrize(("format_version", "expected"), [(1, 2), (2, 128)])
def test_old_formats_scale_each_image_and_read_its_first_page(format_version, expected):
    if format_version == 1:
        state = migrations.migrate_format1_preprocessor(None, 0, 4, [])
    else:
        state = migrations.migrate_format2_preprocessor({}, 4, [])
    first_page, second_page = (Image.new("I;16", (4, 4), value) for value in (512, 9000))
    first_page.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=[second_page])
    assert (load_preprocessor(state).decode_image(file) == expected).all()


@pytest.mark.parametrize(
    ("change", "is_unchanged"),
    [
        ({}, True),
        ({"soil": ["clay", "sand"] * 30}, True),
        ({"soil": ["clay", "sand", None] * 20}, False),
        ({"grade": ["20-40-60", "18-46-00"] * 30}, False),
        ({"user_id": list(range(20)) * 3}, False),
        ({"depth": [*np.linspace(0, 1, 59), -9999]}, False),
        ({"depth": [5.5, *np.linspace(0, 1, 59)]}, False),
        ({"depth": [None, *np.linspace(0, 1, 59)]}, False),
    ],
)
def test_old_runs_are_current_only_if_their_features_are_unchanged(change, is_unchanged):
    frame = pd.DataFrame({"x": np.sin(np.arange(60))} | change)
    data = tabular.from_memory(frame, np.arange(60) % 2, np.arange(60) // 20)
    assert migrations.has_format2_features(data, [0, 1], False) == is_unchanged


@pytest.mark.parametrize("name", ["dt14", "dt40"])
def test_old_runs_on_the_toy_data_are_current(name, tmp_path):
    data = datasets.load_dataset(name, tmp_path, 0)
    assert migrations.has_format2_features(data, data.sources, True)
