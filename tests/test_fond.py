"""FOND's loss on every backend and device, against the authors' values and against float64."""

import copy
import math
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, compute_value_and_gradient, load_golden
from loss_helpers import assert_all_close, compute_loss_and_grads, make_loss_inputs, make_rows
from pytorch_metric_learning.losses import SupConLoss
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from refimpl.fond import FOND, FONDLoss, anchors_without_positive, xdom_loss
from refimpl.method import Spec
from refimpl.method.prior import compute_log_prior
from refimpl.ops import functional
from refimpl.tsda import TaxonomistLoss

XDOM_CASES = "plain alpha beta both warm cold ragged no_positives one_class one_domain paper_size".split()  # noqa: SIM905


def check_against_float64(z, labels, domains, backend, tolerance=1e-4, **options):
    """Compare `xdom_loss` with its PyTorch reference in float64, and return its value and gradient."""
    value, grad = compute_value_and_gradient(xdom_loss, z, labels, domains, backend=backend, **options)
    expected = compute_value_and_gradient(xdom_loss, z.double(), labels, domains, backend="torch", **options)
    min_norm = float(z.double().norm(dim=1).min().clamp(min=1))
    assert grad.dtype == z.dtype
    assert_close(value, expected[0], floor=1e-5)
    assert_close(grad, expected[1], tolerance, floor=1e-5 / min_norm)
    return value, grad


def compute_fond_and_grads(criterion, logits, z, labels, domains):
    return compute_loss_and_grads(lambda logits, z: criterion(logits, z, labels, domains), logits, z)


@pytest.mark.parametrize("case", XDOM_CASES)
def test_xdom_matches_authors(case, device, backend):
    expected = load_golden(f"xdom/{case}/")
    options = {"temperature": expected.temperature, "alpha": expected.alpha, "beta": expected.beta}
    rows = (tensor.to(device) for tensor in (expected.z.float(), expected.y, expected.d))
    value, grad = compute_value_and_gradient(xdom_loss, *rows, **options, backend=backend)
    assert_close(value, expected.loss)
    assert_close(grad, expected.grad_z)


@pytest.mark.parametrize("case", ["full", "swapped", "no_f", "no_fb", "no_fba", "no_linked", "folded"])
def test_fond_matches_authors(case, device, backend):
    expected = load_golden(f"fond/{case}/")
    names = ["h", "cls_w", "cls_b", "proj_w1", "proj_b1", "proj_w2", "proj_b2"]
    leaves = [getattr(expected, name).float().to(device).requires_grad_() for name in names]
    logits = F.linear(*leaves[:3])
    projections = F.linear(F.linear(leaves[0], *leaves[3:5]).relu(), *leaves[5:])
    inputs = (logits, projections, expected.y.to(device), expected.d.to(device))
    options = {name: getattr(expected, name) for name in ("temperature", "alpha", "beta", "lambda_xdom", "lambda_fair")}
    criterion = FONDLoss(expected.linked.nonzero().flatten(), **options, backend=backend)
    loss, logged_terms = criterion(*inputs, return_terms=True)
    for terms in (logged_terms, criterion.terms(*inputs)):
        assert_close(torch.stack([loss, *terms]), [expected.loss, expected.task, expected.xdom, expected.fair])
    for name, grad in zip(names, torch.autograd.grad(loss, leaves), strict=True):
        assert_close(grad, getattr(expected, f"grad_{name}"))


def test_method_scales_lambda_xdom_by_temperature():
    expected = load_golden("fond/folded/")
    config = FOND.Config(temperature=expected.temperature, lambda_xdom=expected.lambda_xdom_searched)
    method = FOND(nn.Identity(), 4, Spec(torch.ones(3, 7)), config)
    assert method.criterion.lambda_xdom == pytest.approx(expected.lambda_xdom)


@pytest.mark.parametrize("seed", range(24))
def test_xdom_with_random_shapes_strides_and_ids(seed, device, backend):
    generator = random.Random(seed)
    row_count = generator.choice([2, 3, 15, 33, 64, 129, 257, 800])
    width = generator.choice([2, 5, 16, 31, 70, 260])
    z, labels, domains = make_rows(row_count, width, device, generator.choice([1, 3, row_count]))
    z = generator.choice([z, z.T.contiguous().T, z.repeat_interleave(2, 1)[:, ::2], F.pad(z, (1, 0))[:, 1:]])
    is_ignored = torch.rand(row_count, device=device) < generator.choice([0, 0.2])
    labels = torch.where(is_ignored, -100, labels * 2**40 - 7).repeat_interleave(2)[::2]
    options = {
        "temperature": generator.choice([0.02, 0.07, 1]),
        "alpha": generator.uniform(0.2, 9),
        "beta": generator.uniform(0.2, 9),
    }
    domains = generator.choice([domains << 33, domains[:1].expand(row_count)])
    check_against_float64(z, labels, domains, backend, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-4), (torch.bfloat16, 5e-3)])
@pytest.mark.parametrize(("scale", "temperature"), [(1e30, 0.07), (1e-6, 0.07), (1, 1e-3)])
def test_extreme_norms_and_temperatures(scale, temperature, dtype, tolerance, device, backend):
    z, labels, domains = make_rows(device=device)
    check_against_float64((z * scale).to(dtype), labels, domains, backend, tolerance, temperature=temperature)


def test_duplicates_of_anchor_are_candidates(device, backend):
    ids = torch.zeros(5, dtype=torch.int64, device=device)
    assert_close(xdom_loss(torch.ones(5, 3, device=device), ids, ids, backend=backend), math.log(4))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_matches_formula_on_rounded_input(dtype, device, backend):
    z, labels, domains = make_rows(70, 40, device)
    check_against_float64((z + 5).to(dtype), labels, domains, backend, 5e-3)  # nearly parallel, as at initialisation
    with torch.autocast(device.type, dtype):
        half_value, _ = check_against_float64(z.to(dtype), labels, domains, backend, 5e-3)
        float32_value = xdom_loss(z, labels, domains, backend=backend)
    assert_close(float32_value, xdom_loss(z.double(), labels, domains), 1e-5)
    assert half_value.dtype == torch.float32


@pytest.mark.parametrize("label_list", [[], [3], [0, 1, 2], [-100, -100]])
def test_no_positives_gives_zero_with_zero_gradient(label_list, device, backend):
    labels = torch.tensor(label_list, dtype=torch.int64, device=device)
    z = torch.randn(len(labels), 4, device=device)
    value, grad = compute_value_and_gradient(xdom_loss, z, labels, labels, backend=backend)
    assert value == 0
    assert not grad.any()
    assert anchors_without_positive(labels) == sum(label >= 0 for label in label_list)


def test_zero_vector_has_bounded_gradient(device, backend):
    z, labels, domains = make_rows(device=device)
    z[2] = 0
    _, grad = check_against_float64(z, labels, domains, backend)
    assert grad.abs().max() < 10


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("input_index", [0, 1])
@pytest.mark.parametrize("label_list", [[0, 0, 1, 1], [0, 1, 2, 3], [0, 1] * 70])
def test_non_finite_input_gives_non_finite_loss(value, input_index, label_list, device, backend):
    labels = torch.tensor(label_list, device=device)
    inputs = torch.randn(2, len(labels), 5, device=device)
    inputs[input_index, 1, 4] = value
    assert not FONDLoss([1], backend=backend)(*inputs, labels, labels).isfinite()


def test_ignored_row_equals_deleted_row(device, backend):
    logits, z, labels, domains = make_loss_inputs(device=device)
    criterion = FONDLoss([1], backend=backend)
    is_kept = torch.arange(24, device=device) % 5 > 0
    masked = [torch.where(is_kept[:, None], tensor, math.nan) for tensor in (logits, z)]
    value, *grads = compute_fond_and_grads(criterion, *masked, labels.where(is_kept, -100), domains)
    expected = compute_fond_and_grads(criterion, *(tensor[is_kept] for tensor in (logits, z, labels, domains)))
    assert_all_close([value, *(grad[is_kept] for grad in grads)], expected)
    assert not any(grad[~is_kept].any() for grad in grads)


@pytest.mark.parametrize("linked_classes", [[], [0, 1, 2, 3]])
def test_fairness_is_zero_with_one_group(linked_classes, backend):
    _, terms = FONDLoss(linked_classes, backend=backend)(*make_loss_inputs(), return_terms=True)
    assert terms.fair == 0


@pytest.mark.parametrize("seed", range(18))
def test_whole_loss_with_random_shapes_and_dtypes(seed, device, backend):
    generator = random.Random(seed)
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    row_count = generator.choice([0, 1, 31, 97, 300])
    class_count = generator.choice([2, 7, 345])
    z, labels, domains = make_rows(row_count, generator.choice([3, 64, 300]), device, class_count)
    z = z.to(dtypes[seed % 3])
    logits = (9 * torch.randn(class_count, row_count, device=device).T).to(dtypes[seed // 3 % 3])
    labels[2::9] = -100
    domains[2::9] = 99
    options = {
        "lambda_xdom": generator.choice([0.3, 1]),
        "lambda_fair": generator.choice([0, 0.4, 3]),
        "class_counts": generator.choice([None, torch.randint(1, 50, (3, class_count))]),
        "linked_classes": range(0, class_count, generator.choice([1, 2, 3])),
        "weight": generator.choice([None, torch.rand(class_count)]),
        "label_smoothing": generator.choice([0, 0.2]),
    }
    actual = compute_fond_and_grads(FONDLoss(**options, backend=backend), logits, z, labels, domains)
    expected = compute_fond_and_grads(FONDLoss(**options), logits.double(), z.double(), labels, domains)
    assert [tensor.dtype for tensor in actual] == [torch.float32, logits.dtype, z.dtype]
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_close(actual_tensor, expected_tensor, 1e-4 if actual_tensor.dtype == torch.float32 else 5e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_logits_are_converted_exactly(dtype, device):
    values = torch.arange(1 << 16).to(torch.int16).view(dtype)[::61].to(device)
    criterion = FONDLoss([], backend="kernel")
    z = torch.ones(1, 1, device=device)
    ids = torch.zeros(1, dtype=torch.int64, device=device)
    for value in values[values.float().abs().nan_to_num(0, 0) < 1e30]:
        logits = torch.stack([value, -value])[None]
        actual = criterion(logits, z, ids, ids)
        assert actual == criterion(logits.float(), z, ids, ids) or (actual.isnan() and not value.isfinite())


@pytest.mark.parametrize("differentiable", ["logits", "projections", "both"])
def test_second_derivative_where_logits_depend_on_projections(differentiable, device):
    z, labels, domains = make_rows(device=device)
    weights = torch.randn(16, 4, device=device)

    def compute_penalized_loss(z, backend):
        logits = (z.detach() if differentiable == "projections" else z) @ weights.to(z.dtype)
        projections = z.detach() if differentiable == "logits" else z
        loss = FONDLoss([1], backend=backend)(logits, projections, labels, domains)
        return loss + torch.autograd.grad(loss, z, create_graph=True)[0].square().sum()

    expected = compute_value_and_gradient(compute_penalized_loss, z.double(), "torch")
    assert_all_close(compute_value_and_gradient(compute_penalized_loss, z, "kernel"), expected, 1e-3)


def test_group_with_lower_loss_has_weight_fraction_minus_lambda_fair(backend):
    labels = torch.tensor([0, 1, 1, 1])
    logits = torch.tensor([[0.0, 2.0]]).repeat(4, 1)  # the shared class 1 has the lower loss, and 3/4 of the rows
    criterion = FONDLoss([0], lambda_fair=1, backend=backend)
    _, grad_logits, _ = compute_fond_and_grads(criterion, logits, torch.randn(4, 3), labels, labels)
    _, grad_of_group_mean = compute_value_and_gradient(F.cross_entropy, logits[1:], labels[1:])
    assert_close(grad_logits[1:], (0.75 - 1) * grad_of_group_mean)


@pytest.mark.parametrize(
    ("temperature", "dtype"), [(0.07, torch.float32), (0.02, torch.float32), (0.07, torch.bfloat16)]
)
def test_batch_larger_than_cpu_tile_cache(temperature, dtype):
    z, labels, domains = make_rows(3900, 3)
    labels[::50] = -100
    actual, expected = (
        compute_value_and_gradient(xdom_loss, z.to(dtype), labels, domains, temperature=temperature, backend=backend)
        for backend in ("kernel", "torch")
    )
    assert_close(actual[0], expected[0])
    assert_close(actual[1], expected[1], 1e-4 if dtype == torch.float32 else 5e-3)


@pytest.mark.parametrize("temperature", [0.037, 0.038])  # around the limit where the CPU kernel drops row_max
def test_opposite_and_nearly_identical_rows(temperature, device, backend):
    z, labels, domains = make_rows(200, 8, device, class_count=2)
    z = torch.where(torch.arange(200, device=device)[:, None] == 7, -1, 1) + 0.1 * z
    check_against_float64(z, labels, domains, backend, 3e-4, temperature=temperature)


def test_float32_prior_works_with_float64_logits():
    logits, z, labels, domains = make_loss_inputs()
    counts = torch.randint(1, 9, (3, 4))
    criterion = FONDLoss([1], class_counts=counts)
    assert torch.float64 not in {buffer.dtype for buffer in criterion.buffers()}
    expected = FONDLoss([1])(logits.double() + compute_log_prior(counts)[domains], z.double(), labels, domains)
    assert_close(criterion(logits.double(), z.double(), labels, domains), expected, 1e-14, 0)


def test_other_devices_use_pytorch_without_float64():
    class RejectFloat64(TorchDispatchMode):  # as Apple's GPUs do
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert getattr(result, "dtype", None) != torch.float64
            return result

    criterion = FONDLoss(class_counts=torch.rand(3, 4), weight=torch.rand(4).double())
    taxonomist = TaxonomistLoss(1 - torch.eye(3).double())
    z, labels, domains = make_rows(device="meta")
    with RejectFloat64():
        z.requires_grad_()
        (criterion.to("meta")(z[:, :4], z, labels, domains) + taxonomist.to("meta")(z, domains)).backward()
    assert z.grad.shape == z.shape


def test_invalid_temperature_set_after_construction_is_named(backend):
    criterion = FONDLoss([1], backend=backend)
    criterion.temperature = 0.0
    with pytest.raises(ValueError, match="temperature"):
        criterion(*make_loss_inputs())


def test_domain_outside_class_counts_is_named(backend):
    with pytest.raises(ValueError, match="domains holds 2"):
        FONDLoss(class_counts=torch.ones(2, 4), backend=backend)(*make_loss_inputs())


def test_views_equal_repeated_rows(backend):
    _, labels, domains = make_rows()
    logits = torch.randn(24, 2, 4)
    z = torch.randn(24, 2, 8)
    criterion = FONDLoss([1], backend=backend)
    flat = (logits.flatten(0, 1), z.flatten(0, 1), labels.repeat_interleave(2), domains.repeat_interleave(2))
    assert_close(criterion(logits, z, labels, domains), criterion(*flat))
    logits_of_one_view = (logits[:, 0], z, labels, domains)
    assert_close(criterion(*logits_of_one_view), sum(criterion.terms(*logits_of_one_view)))


def test_unweighted_xdom_equals_supervised_contrastive_loss(backend):
    z, _, domains = make_rows()
    labels = torch.arange(24) % 5
    actual = compute_value_and_gradient(xdom_loss, z, labels, domains, alpha=1, beta=1, backend=backend)
    assert_all_close(actual, compute_value_and_gradient(SupConLoss(0.07), z, labels))


def test_first_and_second_derivatives(device):
    z, labels, domains = make_rows(7, 3, device, class_count=2)
    z64 = z.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda z: xdom_loss(z, labels, domains, temperature=0.5), z64)
    assert torch.autograd.gradgradcheck(lambda z: xdom_loss(z, labels, domains, temperature=0.5), z64)

    def compute_penalty(z, backend):
        (grad,) = torch.autograd.grad(xdom_loss(z, labels, domains, backend=backend), z, create_graph=True)
        return grad.square().sum()

    expected = compute_value_and_gradient(compute_penalty, z64, "torch")
    assert_all_close(compute_value_and_gradient(compute_penalty, z, "kernel"), expected, 1e-3)


def test_checkpointed_blocks_equal_one_block(monkeypatch):
    rows = make_rows(50)
    expected = compute_value_and_gradient(xdom_loss, *rows, backend="torch")
    monkeypatch.setattr(functional, "MAX_BLOCK_ELEMENTS", 400)
    assert_all_close(compute_value_and_gradient(xdom_loss, *rows, backend="torch"), expected, 1e-5)


def test_repeated_scaled_and_absent_backward(device, backend):
    z, labels, domains = make_rows(device=device)
    original_z = z.clone()
    value, grad = compute_value_and_gradient(xdom_loss, z, labels, domains, backend=backend)
    assert xdom_loss(z, labels, domains, backend=backend) == value
    loss = 3 * xdom_loss(z.requires_grad_(), labels, domains, backend=backend) + z.sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(z.grad, 2 * (3 * grad + 1))
    assert torch.equal(z, original_z)


def test_loss_can_be_scaled_in_place(device, backend):
    inputs = make_loss_inputs(device=device)
    criterion = FONDLoss([1], backend=backend)
    actual = compute_fond_and_grads(lambda *inputs: criterion(*inputs).div_(4), *inputs)
    assert_all_close(actual, [tensor / 4 for tensor in compute_fond_and_grads(criterion, *inputs)])


def test_compiled_equals_eager_at_any_batch_size(device, backend):
    criterion = FONDLoss(class_counts=[[1, 2, 3, 4], [4, 3, 2, 0], [1, 1, 0, 0]], backend=backend).to(device)
    compiler = "inductor" if backend == "kernel" else "aot_eager"
    compiled = torch.compile(criterion, fullgraph=True, dynamic=True, backend=compiler)
    for row_count in (24, 37):
        logits, z, labels, domains = inputs = make_loss_inputs(row_count, device)
        labels[0] = -100
        assert_all_close(compute_fond_and_grads(compiled, *inputs), compute_fond_and_grads(criterion, *inputs))
    labels[1] = 4
    assert compiled(logits.requires_grad_(), z.requires_grad_(), labels, domains).isnan()


def test_class_counts_supply_prior_and_linked_classes():
    counts = torch.tensor([[30, 10, 0], [0, 5, 15]])
    logits = torch.randn(4, 3)
    rows = (torch.randn(4, 8), torch.tensor([0, 1, 1, 2]), torch.tensor([0, 0, 1, 1]))
    expected = FONDLoss([0, 2])(logits + compute_log_prior(counts)[rows[2]], *rows)
    assert_close(FONDLoss(class_counts=counts)(logits, *rows), expected)


def test_deepcopy_pickle_and_state_dict_preserve_the_loss():
    inputs = make_loss_inputs()
    criterion = FONDLoss([1], class_counts=torch.rand(3, 4), weight=torch.rand(4))
    loaded = FONDLoss([2], class_counts=torch.ones(3, 4), weight=torch.ones(4))
    loaded.load_state_dict(criterion.state_dict())
    for restored in (copy.deepcopy(criterion), pickle.loads(pickle.dumps(criterion)), loaded):
        assert restored(*inputs) == criterion(*inputs)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        ({"labels": torch.zeros(24)}, "labels must be an integer tensor"),
        ({"domains": torch.zeros(1, dtype=torch.int64)}, "domains must have shape"),
        ({"domains": torch.zeros(24, dtype=torch.int64, device="meta")}, "domains is on meta"),
        ({"labels": torch.full((24,), 4)}, "labels holds 4"),
        ({"labels": torch.full((24,), -1)}, "labels holds -1"),
        ({"projections": torch.zeros(24)}, "projections must have shape"),
        ({"projections": torch.zeros(23, 8)}, "to match projections"),
        ({"logits": torch.zeros(23, 4)}, "to match logits"),
        ({"logits": torch.zeros(24, 4, device="meta")}, "logits is on meta"),
        ({"logits": torch.zeros(24, 1)}, "linked class 1 is outside"),
    ],
)
def test_invalid_tensor_is_named(replacement, message):
    inputs = dict(zip(("logits", "projections", "labels", "domains"), make_loss_inputs(), strict=True))
    with pytest.raises((ValueError, TypeError), match=message):
        FONDLoss([1])(**inputs | replacement)


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 0},
        {"temperature": torch.ones(2)},
        {"temperature": torch.tensor(1)},
        {"alpha": -1},
        {"alpha": torch.tensor(2.0)},
        {"beta": math.inf},
        {"lambda_fair": math.nan},
        {"backend": "cuda"},
        {"linked_classes": [-1]},
        {"linked_classes": [True, False]},
        {"linked_classes": None},
        {"class_counts": [[1, -1]]},
        {"weight": [1, -1]},
        {"weight": [[1, 1]]},
        {"label_smoothing": 1.5},
    ],
)
def test_invalid_option_is_named(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        FONDLoss(**{"linked_classes": [1]} | option)
