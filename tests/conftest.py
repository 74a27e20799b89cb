import os

import pytest
import torch
from helpers import write_image_directory, write_table


def pytest_configure(config):
    # Kernels are built once for all test runs, and the user's own cache is left alone.
    os.environ.setdefault("REFIMPL_CACHE", str(config.rootpath / ".pytest_cache" / "refimpl"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, and torch sees none")


@pytest.fixture(autouse=True)
def seed_torch(request):
    torch.manual_seed(0)
    if not request.node.get_closest_marker("benchmark"):
        torch.set_num_threads(1)  # the tensors are tiny


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["kernel", "torch"])
def backend(request):
    return request.param


@pytest.fixture
def image_directory(tmp_path):
    return write_image_directory(tmp_path / "photos")


@pytest.fixture
def table(tmp_path):
    """A table with blank labels in two of four domains, and its taxonomy."""
    (tmp_path / "tree.nwk").write_text("((north,east),(south,(west)));")
    return write_table(tmp_path / "rows.csv"), tmp_path / "tree.nwk"
