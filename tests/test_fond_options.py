"""The options of FOND's loss for other people's training loops: terms, a learned temperature, reference rows, class
weights, label smoothing, meta-device initialisation and `vmap`."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close
from loss_helpers import CLASS_COUNT, assert_all_close, compute_loss_and_grads, make_loss_inputs, make_rows
from pytorch_metric_learning.losses import SupConLoss
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from torch.utils.flop_counter import FlopCounterMode

from refimpl.fond import FONDLoss, xdom_loss
from refimpl.ops import functional
from refimpl.tsda import TaxonomistLoss


def test_terms_come_from_the_same_call_and_are_detached(device, backend):
    logits, z, labels, domains = make_loss_inputs(device=device)
    inputs = (logits.requires_grad_(), z.requires_grad_(), labels, domains)
    criterion = FONDLoss([1], lambda_xdom=0.3, lambda_fair=2, backend=backend)
    loss, terms = criterion(*inputs, return_terms=True)
    assert_all_close(terms, FONDLoss([1]).terms(logits.double(), z.double(), labels, domains))
    assert not any(term.requires_grad for term in terms)
    assert_close(terms.total(0.3, 2), loss)
    plain_call = criterion(*inputs)
    assert loss == plain_call
    assert all(map(torch.equal, torch.autograd.grad(loss, [logits, z]), torch.autograd.grad(plain_call, [logits, z])))


def test_reference_rows_match_a_loop_over_pairs(backend):
    z, labels, domains = make_rows(7, 5)
    reference = make_rows(11, 5)
    all_z, all_labels, all_domains = (torch.cat(pair) for pair in zip((z, labels, domains), reference, strict=True))
    unit_rows = F.normalize(all_z.double())
    similarity = (unit_rows @ unit_rows.T / 0.2).tolist()
    loss_sum = 0
    for i in range(7):
        candidates = [j for j in range(18) if j != i]
        positives = [j for j in candidates if all_labels[j] == labels[i]]
        beta = {j: 2 if all_domains[j] == domains[i] and j not in positives else 1 for j in candidates}
        lse = math.log(sum(beta[j] * math.exp(similarity[i][j]) for j in candidates))
        for j in positives:
            alpha = 1 if all_domains[j] == domains[i] else 3
            loss_sum += alpha * (lse - similarity[i][j]) / len(positives)
    actual = xdom_loss(z, labels, domains, temperature=0.2, alpha=3, beta=2, reference=reference, backend=backend)
    assert_close(actual, loss_sum / 7)


def test_unweighted_reference_loss_matches_pytorch_metric_learning(backend):
    z, _, domains = make_rows()
    labels = torch.arange(24) % 5
    reference = make_rows(50)
    all_labels = torch.cat([labels, reference[1]])
    is_positive = (labels[:, None] == all_labels).fill_diagonal_(False)
    pairs = (*is_positive.nonzero().T, *(labels[:, None] != all_labels).nonzero().T)
    expected = compute_loss_and_grads(lambda z: SupConLoss(0.07)(z, None, pairs, torch.cat([z, reference[0]])), z)
    options = {"alpha": 1, "beta": 1, "reference": reference, "backend": backend}
    assert_all_close(compute_loss_and_grads(lambda z: xdom_loss(z, labels, domains, **options), z), expected)


@pytest.mark.parametrize("seed", range(24))
def test_reference_and_temperature_gradients_match_float64(seed, device, backend):
    generator = random.Random(seed)
    row_count = generator.choice([0, 1, 17, 84, 150, 290])
    reference_count = generator.choice([0, 1, 67, 129, 2500])
    width = generator.choice([2, 16, 45, 300])
    class_count = generator.choice([1, 5, 400])
    dtype, reference_dtype = generator.choices([torch.float32, torch.bfloat16, torch.float16], [4, 1, 1], k=2)
    z, labels, domains = make_rows(row_count, width, device, class_count)
    reference_z, reference_labels, reference_domains = make_rows(reference_count, width, device, class_count + 1)
    id_scale = generator.choice([1, -(1 << 40)])
    labels = (labels * id_scale).index_fill(0, torch.arange(row_count, device=device)[5::11], -100)
    reference_labels = reference_labels * id_scale
    reference_labels[3::7] = -100
    reference_z[3::7] = math.nan  # ignored rows are never read
    reference_z[4::50] = 0
    temperature = torch.tensor(generator.choice([0.01, 0.07, 1.0]), device=device)

    def compute_loss(z, reference_z, temperature, backend=backend):
        reference = (reference_z, reference_labels, reference_domains << 35)
        return xdom_loss(
            z, labels, domains << 35, temperature=temperature, beta=2, reference=reference, backend=backend
        )

    inputs = (z.to(dtype), reference_z.to(reference_dtype), temperature)
    actual = compute_loss_and_grads(compute_loss, *inputs)
    expected = compute_loss_and_grads(lambda *leaves: compute_loss(*leaves, "torch"), *(x.double() for x in inputs))
    assert [grad.dtype for grad in actual[1:]] == [dtype, reference_dtype, torch.float32]
    assert_close(actual[0], expected[0], floor=1e-5)
    assert_all_close(actual, expected, 3e-4 if dtype == reference_dtype == torch.float32 else 5e-3, floor=1e-5)


@pytest.mark.parametrize("differentiable", ["logits", "projections", "temperature", "reference"])
def test_each_input_can_be_the_only_one_with_a_gradient(differentiable, device, backend):
    logits, z, labels, domains = make_loss_inputs(device=device)
    reference_z, *reference_ids = make_rows(40, device=device)
    tensors = {"logits": logits, "projections": z, "temperature": z.new_tensor(0.1), "reference": reference_z}

    def compute_loss(logits, z, temperature, reference_z):
        criterion = FONDLoss([1], temperature=temperature, backend=backend)
        return criterion(logits, z, labels, domains, reference=(reference_z, *reference_ids))

    expected = dict(zip(tensors, compute_loss_and_grads(compute_loss, *tensors.values())[1:], strict=True))
    tensors[differentiable].requires_grad_()
    compute_loss(*tensors.values()).backward()
    assert_close(tensors[differentiable].grad, expected[differentiable], 1e-6)


def test_reference_cost_is_batch_times_bank_and_its_gradient_is_optional():
    z, labels, domains = make_rows(8, 16)
    reference = make_rows(1000, 16)
    with FlopCounterMode(display=False) as counter:
        xdom_loss(z.requires_grad_(), labels, domains, reference=reference, backend="torch").backward()
    assert counter.get_total_flops() == 2 * 8 * 16 * (3 * 8 + 2 * 1000)


def test_reference_rows_in_checkpointed_blocks(monkeypatch):
    z, labels, domains = make_rows(50)
    reference_z, *reference_ids = make_rows(70)

    def compute_loss(z, reference_z):
        return xdom_loss(z, labels, domains, reference=(reference_z, *reference_ids), backend="torch")

    expected = compute_loss_and_grads(compute_loss, z, reference_z)
    monkeypatch.setattr(functional, "MAX_BLOCK_ELEMENTS", 900)
    assert_all_close(compute_loss_and_grads(compute_loss, z, reference_z), expected, 1e-5)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_memory_bank_can_be_updated_in_place_before_backward(is_compiled, device, backend):
    z, labels, domains = make_rows(device=device)
    bank = make_rows(40, device=device)

    def compute_loss(z):
        return xdom_loss(z, labels, domains, reference=bank, backend=backend)

    def compute_loss_and_update_bank(z):
        loss = compute_loss(z)
        for stored, new in zip(bank, (z.detach(), labels, domains), strict=True):
            stored[:24] = new
        return loss

    expected = compute_loss_and_grads(compute_loss, z)
    if is_compiled:
        compute_loss_and_update_bank = torch.compile(compute_loss_and_update_bank, fullgraph=True, backend="aot_eager")
    assert_all_close(compute_loss_and_grads(compute_loss_and_update_bank, z), expected, 1e-5)


def test_second_derivative_after_an_in_place_update_is_an_error():
    z, labels, domains = make_rows()
    bank = make_rows(40)
    loss = xdom_loss(z.requires_grad_(), labels, domains, reference=bank, backend="kernel")
    bank[0].normal_()
    with pytest.raises(RuntimeError, match="modified in place"):
        torch.autograd.grad(loss, z, create_graph=True)


def test_reference_rows_may_come_from_inference_mode_and_have_views_or_float64(device, backend):
    z, labels, domains = make_rows(device=device)
    with torch.inference_mode():
        views, reference_labels, reference_domains = make_rows(20, 32, device)
        reference = (views.view(20, 2, 16).double(), reference_labels.int(), reference_domains)
    flat = (views.view(40, 16).clone(), reference_labels.repeat_interleave(2), reference_domains.repeat_interleave(2))
    results = [
        compute_loss_and_grads(lambda z, rows=rows: xdom_loss(z, labels, domains, reference=rows, backend=backend), z)
        for rows in (reference, flat)
    ]
    assert_all_close(*results, 1e-6)


def test_non_finite_reference_row_gives_nan_even_without_positives(device, backend):
    ids = torch.arange(4, device=device)
    reference_z = torch.randn(4, 3, device=device)
    reference_z[2, 1] = math.inf
    z = torch.randn(4, 3, device=device)
    assert xdom_loss(z, ids, ids, reference=(reference_z, ids + 10, ids), backend=backend).isnan()


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (torch.zeros(3, 16), "reference must be a tuple .* got Tensor"),
        (make_rows(5)[:2], "got 2 items"),
        (make_rows(5, 8), "must have width 16 to match projections, got 8"),
        (make_rows(5, device="meta"), "reference projections is on meta"),
        ((*make_rows(5)[:2], torch.arange(4)), r"reference domains must have shape \[5\]"),
        ((torch.zeros(5, 16), torch.zeros(5), torch.arange(5)), "reference labels must be an integer tensor"),
    ],
)
def test_invalid_reference_is_named(reference, message):
    with pytest.raises((TypeError, ValueError), match=message):
        xdom_loss(*make_rows(), reference=reference)


def test_second_derivatives_with_temperature_and_reference(device):
    z, labels, domains = make_rows(7, 3, device, class_count=2)
    reference_z, *reference_ids = make_rows(5, 3, device, class_count=2)
    inputs = (z, reference_z, z.new_tensor(0.5))

    def compute_loss(z, reference_z, temperature):
        return xdom_loss(z, labels, domains, temperature=temperature, reference=(reference_z, *reference_ids))

    def compute_penalty(*leaves):
        return sum(
            grad.square().sum() for grad in torch.autograd.grad(compute_loss(*leaves), leaves, create_graph=True)
        )

    float64_inputs = [tensor.double().requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(compute_loss, float64_inputs)
    expected = compute_loss_and_grads(compute_penalty, *float64_inputs)
    assert_all_close(compute_loss_and_grads(compute_penalty, *inputs), expected, 1e-3)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_temperature_parameter_is_registered_and_learned(shape, device, backend):
    inputs = make_loss_inputs(device=device)
    criterion = FONDLoss([1], temperature=nn.Parameter(torch.full(shape, 0.07)), backend=backend).to(device)
    assert [name for name, _ in criterion.named_parameters()] == ["temperature"]
    initial_loss = criterion(*inputs)
    assert_close(initial_loss, FONDLoss([1], backend=backend)(*inputs), 1e-6)
    initial_loss.backward()
    torch.optim.Adam(criterion.parameters(), 1e-2).step()
    assert criterion(*inputs) < initial_loss


def test_temperature_can_be_parametrized(backend):
    inputs = make_loss_inputs()
    direct, parametrized = (
        FONDLoss([1], temperature=nn.Parameter(torch.tensor(0.5)), backend=backend) for _ in range(2)
    )
    register_parametrization(parametrized, "temperature", nn.Softplus())
    direct.temperature.data = parametrized.temperature.detach()
    (direct(*inputs) + parametrized(*inputs)).backward()
    assert_close(next(parametrized.parameters()).grad, direct.temperature.grad * torch.tensor(0.5).sigmoid())


@pytest.mark.parametrize("value", [0.0, -0.1, math.inf, math.nan])
def test_invalid_temperature_tensor_raises_or_gives_nan(value, backend):
    rows = make_rows()
    options = {"temperature": torch.tensor(value), "backend": backend}
    with pytest.raises(ValueError, match="temperature must be finite and positive"):
        xdom_loss(*rows, **options)
    assert torch.compile(xdom_loss, fullgraph=True, backend="eager")(*rows, **options).isnan()


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("weight", [None, [0.2, 3.0, 0.0, 1.0]])
def test_weight_and_label_smoothing_match_cross_entropy_loss(weight, label_smoothing, device, backend):
    logits, z, labels, domains = make_loss_inputs(60, device)
    labels[::7] = -100
    is_linked = labels == 1
    class_weights = None if weight is None else torch.tensor(weight, dtype=torch.float64, device=device)
    cross_entropy = nn.CrossEntropyLoss(class_weights, label_smoothing=label_smoothing)

    def compute_expected_loss(logits):
        linked_mean, shared_mean = (cross_entropy(logits[mask], labels[mask]) for mask in (is_linked, ~is_linked))
        return cross_entropy(logits, labels) + 0.5 * (linked_mean - shared_mean).abs() + xdom_loss(z, labels, domains)

    criterion = FONDLoss([1], weight=weight, label_smoothing=label_smoothing, lambda_fair=0.5, backend=backend)
    actual = compute_loss_and_grads(lambda logits: criterion(logits, z, labels, domains), logits)
    assert_all_close(actual, compute_loss_and_grads(compute_expected_loss, logits.double()))


def test_group_with_zero_weight_has_no_fairness_term(backend):
    criterion = FONDLoss([1], weight=[1, 0, 1, 1], backend=backend)
    loss, terms = criterion(*make_loss_inputs(), return_terms=True)
    assert terms.fair == 0
    assert loss.isfinite()


def test_weight_of_wrong_length_is_named(backend):
    with pytest.raises(ValueError, match="weight has 3 classes but logits has 4"):
        FONDLoss([1], weight=[1, 2, 3], backend=backend)(*make_loss_inputs())


def test_eval_mode_does_not_apply_the_prior(backend):
    logits, z, labels, domains = make_loss_inputs()
    criterion = FONDLoss([1], class_counts=torch.rand(3, CLASS_COUNT), backend=backend).eval()
    expected = FONDLoss([1], backend=backend)(logits, z, labels, domains + 7)
    assert criterion(logits, z, labels, domains + 7) == expected


def test_all_options_under_compile_match_eager(device, backend):
    criterion = FONDLoss(
        class_counts=[[1, 2, 3, 4], [4, 3, 2, 0], [1, 1, 0, 0]],
        temperature=nn.Parameter(torch.tensor(0.1)),
        weight=[1, 2, 3, 4],
        label_smoothing=0.1,
        backend=backend,
    ).to(device)
    compiler = "inductor" if backend == "kernel" else "aot_eager"
    compiled = torch.compile(criterion, fullgraph=True, dynamic=True, backend=compiler)
    for row_count, reference_count in [(24, 50), (37, 90)]:
        logits, z, labels, domains = make_loss_inputs(row_count, device)
        reference = make_rows(reference_count, device=device)
        leaves = [logits.requires_grad_(), z.requires_grad_(), reference[0].requires_grad_(), criterion.temperature]
        results = []
        for function in (compiled, criterion):
            loss, terms = function(logits, z, labels, domains, reference=reference, return_terms=True)
            results.append([loss, *terms, *torch.autograd.grad(loss, leaves)])
        assert_all_close(*results)


def materialize_from_meta(build_module):
    with torch.device("meta"):
        module = build_module()
    assert all(buffer.is_meta for buffer in module.buffers())
    module.to_empty(device="cpu")
    for tensor in module.state_dict().values():
        tensor.fill_(3)  # stands for uninitialised memory
    module.reset_parameters()
    return module


@pytest.mark.parametrize(
    "build_module",
    [
        lambda: FONDLoss([1, 2]),
        lambda: FONDLoss(class_counts=[[1, 2, 0], [0, 3, 4]], weight=[1, 2, 3]),
        lambda: FONDLoss([], temperature=nn.Parameter(torch.tensor(0.2, device="cpu"))),
        lambda: TaxonomistLoss([[0, 2], [2, 0]]),
    ],
)
def test_reset_parameters_restores_a_module_built_on_meta(build_module):
    torch.testing.assert_close(materialize_from_meta(build_module).state_dict(), build_module().state_dict())


def test_values_lost_to_the_meta_device_are_reported():
    with pytest.warns(UserWarning, match="temperature was reset to 0.07"):
        criterion = materialize_from_meta(lambda: FONDLoss([1], temperature=nn.Parameter(torch.tensor(0.2))))
    assert criterion.temperature == 0.07
    with pytest.raises(ValueError, match="weight is on the meta device"):
        materialize_from_meta(lambda: FONDLoss([1], weight=torch.ones(4)))


@pytest.mark.parametrize("in_dims", [(0, 0, 0, 0), (None, None, 0, None), (None, None, None, 0)])
def test_vmap_equals_a_loop(in_dims, device):
    criterion = FONDLoss([1], class_counts=torch.rand(3, CLASS_COUNT), weight=[1, 2, 3, 4], label_smoothing=0.1)
    stacked = [
        torch.stack(tensors) for tensors in zip(*(make_loss_inputs(device=device) for _ in range(3)), strict=True)
    ]
    stacked[2][1, ::5] = -100
    arguments = [tensor[0] if dim is None else tensor for tensor, dim in zip(stacked, in_dims, strict=True)]
    grads, losses = torch.func.vmap(torch.func.grad_and_value(criterion, argnums=(0, 1)), in_dims)(*arguments)
    for index in range(3):
        logits, z, *ids = (
            value if dim is None else value[index] for value, dim in zip(arguments, in_dims, strict=True)
        )
        expected = compute_loss_and_grads(lambda logits, z, ids=ids: criterion(logits, z, *ids), logits, z)
        assert_all_close([losses[index], grads[0][index], grads[1][index]], expected)


def test_vmap_over_the_taxonomist_s_domains_equals_a_loop():
    criterion = TaxonomistLoss(1 - torch.eye(3))
    points = torch.randn(9, 2)
    domains = torch.randint(3, (4, 9))
    actual = torch.func.vmap(criterion, (None, 0))(points, domains)
    assert_close(actual, torch.stack([criterion(points, row) for row in domains]))


def test_vmap_with_required_kernel_points_to_the_other_backends():
    z, labels, domains = make_rows()
    with pytest.raises(ValueError, match="use backend='auto' or 'torch'"):
        torch.func.vmap(lambda labels: xdom_loss(z, labels, domains, backend="kernel"))(labels[None])
