"""The taxonomist's loss on every backend and device, against the authors' values and against float64."""

import math
import random

import pytest
import torch
from helpers import assert_close, compute_value_and_gradient, load_golden

from refimpl.ops import functional
from refimpl.tsda import TaxonomistLoss, taxonomist_loss


def make_inputs(row_count=30, width=2, domain_count=5, device="cpu"):
    """Return points, domains and a symmetric distance matrix."""
    upper = torch.randint(4, (domain_count, domain_count)).float().triu(1)
    inputs = (torch.randn(row_count, width), torch.randint(domain_count, (row_count,)), upper + upper.T)
    return tuple(tensor.to(device) for tensor in inputs)


def check_against_float64(points, domains, distances, backend, tolerance=1e-4, **options):
    value, grad = compute_value_and_gradient(taxonomist_loss, points, domains, distances, backend=backend, **options)
    expected = compute_value_and_gradient(taxonomist_loss, points.double(), domains, distances, **options)
    assert grad.dtype == points.dtype
    assert_close(value, expected[0])
    assert_close(grad, expected[1], tolerance)


@pytest.mark.parametrize("case", ["imagenet", "dt14", "hops", "single", "coincident"])
def test_taxonomist_matches_authors(case, device, backend):
    expected = load_golden(f"taxonomist_{case}_")
    domains, groups = torch.cartesian_prod(*map(torch.arange, expected.r.shape[:2])).T.to(device)
    criterion = TaxonomistLoss(expected.A, relative=True, backend=backend).to(device)
    value, grad = compute_value_and_gradient(criterion, expected.r.flatten(0, 1).float().to(device), domains, groups)
    assert_close(value, expected.loss)
    assert_close(grad, expected.grad.flatten(0, 1))


def test_taxonomist_matches_a_loop_over_pairs(backend):
    points, domains, distances = make_inputs(9)
    pairs = [(i, j) for i in range(9) for j in range(9) if domains[i] != domains[j]]
    errors = [(math.dist(points[i], points[j]) - distances[domains[i], domains[j]]) ** 2 for i, j in pairs]
    assert_close(taxonomist_loss(points, domains, distances, backend=backend), sum(errors) / len(pairs))


@pytest.mark.parametrize("seed", range(20))
def test_random_shapes_strides_and_groups(seed, device, backend):
    generator = random.Random(seed)
    row_count = generator.choice([2, 7, 33, 130, 500])
    width = generator.choice([1, 2, 2, 3, 37])
    points, domains, distances = make_inputs(row_count, width, generator.choice([2, 11, 90]), device)
    points = generator.choice([points, points.T.contiguous().T, points.repeat_interleave(2, 1)[:, ::2]])
    groups = generator.choice([None, torch.randint(4, (row_count,), device=device) << 40])
    distances = generator.choice([distances, distances + distances.triu()]).T  # the second is asymmetric
    check_against_float64(points, domains, distances, backend, relative=generator.random() < 0.5, groups=groups)


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        (torch.float16, 2000, 0),
        (torch.bfloat16, 1, 0),
        (torch.float32, 1, 1e5),
        (torch.float32, 1e-7, 0),
        (torch.float32, 1e15, 0),
    ],
)
def test_no_overflow_and_no_cancellation(dtype, scale, offset, device, backend):
    points, domains, distances = make_inputs(device=device)
    tolerance = 1e-4 if dtype == torch.float32 else 5e-3
    check_against_float64((points * scale + offset).to(dtype), domains, distances, backend, tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_coincident_points_have_zero_gradient(dtype, device, backend):
    points = torch.ones(2, 2, dtype=dtype, device=device)
    domains = torch.arange(2, device=device)
    distances = 3 - 3 * torch.eye(2, device=device)
    value, grad = compute_value_and_gradient(taxonomist_loss, points, domains, distances, backend=backend)
    assert_close(value, 9)
    assert not grad.any()


@pytest.mark.parametrize("row_count", [0, 1, 5])
def test_no_pairs_gives_zero_with_zero_gradient(row_count, device, backend):
    points, domains, distances = make_inputs(row_count, device=device)
    value, grad = compute_value_and_gradient(taxonomist_loss, points, domains.zero_(), distances, backend=backend)
    assert value == 0
    assert not grad.any()


@pytest.mark.parametrize("domain_list", [[0, 1, 2], [0, 0, 0]])
def test_nan_point_gives_nan_loss(domain_list, device, backend):
    points, _, distances = make_inputs(3, device=device)
    points[1, 0] = math.nan
    assert taxonomist_loss(points, torch.tensor(domain_list, device=device), distances, backend=backend).isnan()


@pytest.mark.parametrize("domain", [-1, 5, 2**40])
def test_domain_outside_matrix_raises_or_gives_nan(domain, backend):
    points, domains, distances = make_inputs()
    domains[3] = domain
    with pytest.raises(ValueError, match=f"domains holds {domain}"):
        taxonomist_loss(points, domains, distances, backend=backend)
    compiled = torch.compile(taxonomist_loss, fullgraph=True, backend="aot_eager")
    assert compiled(points, domains, distances, backend=backend).isnan()


def test_gradcheck_in_checkpointed_blocks(monkeypatch):
    points, domains, distances = make_inputs(8)
    expected = taxonomist_loss(points, domains, distances, relative=True, backend="torch")
    monkeypatch.setattr(functional, "MAX_BLOCK_ELEMENTS", 50)
    assert_close(taxonomist_loss(points, domains, distances, relative=True, backend="torch"), expected)
    points = points.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda points: taxonomist_loss(points, domains, distances), points)


def test_float32_buffer_keeps_float64_precision():
    distances = (1 - torch.eye(3).double()) / 3
    points = torch.randn(9, 2).double()
    domains = torch.arange(9) % 3
    criterion = TaxonomistLoss(distances)
    assert torch.float64 not in {buffer.dtype for buffer in criterion.buffers()}
    assert criterion(points, domains) == taxonomist_loss(points, domains, distances)
    criterion.load_state_dict({"distances": 2 - 2 * torch.eye(3)})
    assert criterion(points, domains) == taxonomist_loss(points, domains, 2 - 2 * torch.eye(3))


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[0, 1, 2], [1, 0, 1]], "square"),
        ([[0, 1], [2, 0]], r"\[0, 1\].*symmetric"),
        ([[0, -1], [-1, 0]], r"\[0, 1\].*negative"),
        ([[0, 1], [math.inf, 0]], r"\[1, 0\].*finite"),
        ([[0, 1], [1, 3]], r"\[1, 1\].*diagonal"),
    ],
)
def test_invalid_matrix_entry_is_named(matrix, message):
    with pytest.raises(ValueError, match=message):
        TaxonomistLoss(matrix)


def test_tiny_relative_distance_warns():
    with pytest.warns(UserWarning, match="dominate"):
        TaxonomistLoss([[0, 1e-6, 1], [1e-6, 0, 1], [1, 1, 0]], relative=True)
