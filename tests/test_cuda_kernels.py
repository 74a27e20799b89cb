"""The CUDA kernels against float64, at sizes that reach each of their paths. The sanitizers run the smaller ones."""

import math

import pytest
import torch
from helpers import assert_close, compute_value_and_gradient

from refimpl.fond import FONDLoss, xdom_loss
from refimpl.tsda import taxonomist_loss

pytestmark = pytest.mark.cuda
GRADIENT_TOLERANCES = {"bfloat16": 5e-3, "float16": 2e-3, "TF32": 2e-3, "float32": 1e-4}


def mark_sanitized(*values):
    return pytest.param(*values, marks=pytest.mark.sanitize)


@pytest.fixture(params=GRADIENT_TOLERANCES)
def precision(request):
    torch.set_float32_matmul_precision("high" if request.param == "TF32" else "highest")
    yield request.param
    torch.set_float32_matmul_precision("highest")


def make_batch(row_count, width, precision="float32", class_count=65):
    """Return clustered rows, among which are ignored rows, a zero row, a lone row and ids beyond 32 bits."""
    y = torch.randint(class_count, (row_count,), device="cuda")
    d = torch.randint(3, (row_count,), device="cuda")
    z = torch.randn(row_count, width, device="cuda") + torch.randn(class_count, width, device="cuda")[y]
    y[3::700] = -100
    y[5] = 1 << 50
    d[7:30] = -(1 << 40)
    z[8] = 0
    return z.to(getattr(torch, precision, torch.float32)), y, d


def check_xdom(z, y, d, tolerance, **options):
    actual = compute_value_and_gradient(xdom_loss, z, y, d, backend="kernel", **options)
    expected = compute_value_and_gradient(xdom_loss, z.double(), y, d, backend="torch", **options)
    assert_close(actual[0], expected[0], 1e-4)
    assert_close(actual[1], expected[1], tolerance)
    repeated = compute_value_and_gradient(xdom_loss, z, y, d, backend="kernel", **options)
    assert all(map(torch.equal, actual, repeated))
    assert xdom_loss(z, y, d, backend="kernel", **options) == actual[0]  # without a gradient


@pytest.mark.parametrize(
    ("row_count", "width"),
    [mark_sanitized(131, 70), mark_sanitized(257, 300), (2048, 256), (2100, 300), (4096, 1024), (17000, 128)],
)
def test_contrastive_term(row_count, width, precision):
    check_xdom(*make_batch(row_count, width, precision), GRADIENT_TOLERANCES[precision], alpha=2.5, beta=0.4)


@pytest.mark.parametrize(("row_count", "width"), [mark_sanitized(2200, 100), mark_sanitized(2050, 200)])
def test_whole_loss_on_a_large_batch(row_count, width):
    z, y, d = make_batch(row_count, width + 7, class_count=7)
    y[5] = 0

    def compute_loss(rows, backend):
        criterion = FONDLoss([1, 6], label_smoothing=0.1, backend=backend).cuda()
        return criterion(rows[:, :7], rows[:, 7:], y, d)

    actual = compute_value_and_gradient(compute_loss, z, "kernel")
    expected = compute_value_and_gradient(compute_loss, z.double(), "torch")
    assert_close(actual[0], expected[0])
    assert_close(actual[1][:, :7], expected[1][:, :7])
    assert_close(actual[1][:, 7:], expected[1][:, 7:])


@pytest.mark.parametrize("temperature", [0.005, 0.017, 5.0])
@pytest.mark.parametrize("class_count", [1, 2, 3000])
def test_temperatures_and_class_sizes_on_a_large_batch(temperature, class_count):
    check_xdom(*make_batch(2500, 64, class_count=class_count), 3e-4, temperature=temperature)


@pytest.mark.parametrize("scale", [1e-6, 1e30])
def test_nearly_parallel_rows_of_extreme_norm_on_a_large_batch(scale):
    z, y, d = make_batch(2500, 128)
    check_xdom((z + 5) * scale, y, d, 3e-4)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_row_of_a_large_batch_gives_nan(value):
    z, y, d = make_batch(2500, 128)
    z[5, 4] = value  # this row has no positive
    assert xdom_loss(z, y, d, backend="kernel").isnan()


@pytest.mark.sanitize
@pytest.mark.parametrize("reference_requires_grad", [False, True])
def test_reference_rows_and_a_learnable_temperature(reference_requires_grad):
    z, y, d = make_batch(3000, 96, class_count=9)
    results = []
    for dtype, backend in [(torch.float32, "kernel"), (torch.float64, "torch")]:
        batch = z[:150].to(dtype).requires_grad_()
        bank = z[150:].to(dtype).requires_grad_(reference_requires_grad)
        temperature = torch.tensor(0.1, device="cuda", dtype=dtype, requires_grad=True)
        reference = (bank, y[150:], d[150:])
        loss = xdom_loss(batch, y[:150], d[:150], temperature=temperature, reference=reference, backend=backend)
        leaves = [leaf for leaf in (batch, bank, temperature) if leaf.requires_grad]
        results.append([loss, *torch.autograd.grad(loss, leaves)])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("row_count", "width"), [mark_sanitized(300, 2), mark_sanitized(150, 70), (4500, 2), (8300, 3), (300, 2048)]
)
@pytest.mark.parametrize(("domain_count", "has_options"), [(40, False), (100, False), (5, True)])
def test_taxonomist(row_count, width, domain_count, has_options):
    points = torch.randn(row_count, width, device="cuda")
    points[1] = points[0]
    domains = torch.randint(domain_count, (row_count,), device="cuda")
    distances = torch.randint(5, (domain_count, domain_count), device="cuda").float()
    options = {"relative": True, "groups": torch.randint(3, (row_count,), device="cuda") << 40} if has_options else {}
    actual = compute_value_and_gradient(taxonomist_loss, points, domains, distances, backend="kernel", **options)
    expected = compute_value_and_gradient(taxonomist_loss, points.double(), domains, distances, **options)
    assert_close(actual[0], expected[0])
    assert_close(actual[1], expected[1])
