"""The CUDA sources, run on the CPU by emulator.h. This checks indexing, arithmetic and barriers, not the hardware."""

import ctypes
import math
import platform
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_close, compute_value_and_gradient, load_golden

from refimpl.fond import FOND_OP, Terms, plain_task_and_fair, plain_xdom
from refimpl.ops import build
from refimpl.ops.inputs import build_xdom_inputs
from refimpl.tsda import plain_taxonomist

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="the emulator's fibers need Linux")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]  # in the order of Matrix::Dtype
BARRIERS = [
    f"{path.name}:{line_number}"
    for path in sorted((build.CSRC / "cuda").iterdir())
    if "sm90" not in path.name
    for line_number, line in enumerate(path.read_text("utf-8").splitlines(), 1)
    if "__syncthreads()" in line
]


class Emulator:
    """The entry points of emulator.cpp."""

    def __init__(self, library_path):
        self.library = ctypes.CDLL(str(library_path))

    def configure(self, seed=0, stage_count=2, sm_count=132, removed_barrier=""):
        self.library.configure_emulator(seed, stage_count, sm_count, removed_barrier.encode())

    def get_launched_block_counts(self):
        return [self.library.get_launched_block_count(index) for index in range(self.library.get_launch_count())]

    def call_function(self, name, *arguments):
        def convert_argument(value):
            if torch.is_tensor(value):
                return ctypes.c_void_p(value.data_ptr())
            return ctypes.c_float(value) if isinstance(value, float) else value

        if not getattr(self.library, name)(*map(convert_argument, arguments)):
            raise RuntimeError("the emulator detected an error")

    def run_fond(self, inputs, task=None, with_grad=True, with_reference_grad=True):
        """Run the kernels on `XdomInputs` and a result of `make_task`. Without a task, the loss is xdom alone."""
        z = inputs.projections
        task = task or make_task(len(z), 0, linked_classes=[], lambda_xdom=1.0, lambda_fair=0.0)
        reference_z = z[:0] if inputs.reference_projections is None else inputs.reference_projections
        sizes = [1, 3, z.numel(), task.logits.numel(), 1, reference_z.numel()]
        output = torch.empty(sum(sizes))
        self.call_function(
            "run_fond",
            *(output, z, task.logits.to(z.dtype), inputs.temperature_tensor, reference_z),
            *(inputs.labels, inputs.domains, inputs.reference_labels, inputs.reference_domains),
            *(task.linked_classes, task.log_prior, task.weight),
            *(DTYPES.index(z.dtype), DTYPES.index(reference_z.dtype), len(z), len(reference_z), z.shape[1]),
            *(task.logits.shape[1], len(task.linked_classes), 0 if task.log_prior is None else len(task.log_prior)),
            *(inputs.anchor_start, inputs.anchor_end, 1 / inputs.temperature, inputs.alpha, inputs.beta),
            *(task.lambda_xdom, task.lambda_fair, task.label_smoothing),
            *(inputs.allow_tf32, with_grad, with_grad and with_reference_grad),
        )
        loss, terms, grad_z, grad_logits, grad_temperature, grad_reference = output.split(sizes)
        return SimpleNamespace(
            loss=loss[0],
            terms=terms,
            projections=grad_z.view_as(z),
            logits=grad_logits.view_as(task.logits),
            temperature_tensor=grad_temperature[0],
            reference_projections=grad_reference.view_as(reference_z),
        )

    def run_taxonomist(self, points, domains, distances, groups, relative):
        output = torch.empty(1 + points.numel())
        sizes = (*points.shape, len(distances))
        self.call_function("run_taxonomist", output, points, domains, distances, groups, *sizes, relative)
        return output[0], output[1:].view_as(points)


@pytest.fixture(scope="module")
def compiled_emulator(tmp_path_factory):
    library_path = tmp_path_factory.mktemp("emulator") / "emulator.so"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", f"-I{build.CSRC}"]
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        flags.append("-mf16c")
    subprocess.run(["c++", *flags, Path(__file__).with_name("emulator.cpp"), "-o", library_path], check=True)
    return Emulator(library_path)


@pytest.fixture
def emulator(compiled_emulator):
    compiled_emulator.configure()
    return compiled_emulator


def make_rows(row_count, width, dtype=torch.float32):
    return torch.randn(row_count, width).to(dtype), torch.randint(6, (row_count,)), torch.randint(3, (row_count,))


def make_irregular_rows(row_count, width, dtype):
    """Rows of very different norms, with zero and ignored rows, and ids that collide if narrowed to 32 bits."""
    z, labels, domains = make_rows(row_count, width)
    z *= 10 ** (6 * torch.rand(row_count, 1) - 3)
    z[7::13] = 0
    labels = torch.tensor([0, 1, -1, -2, 1 << 32, -(1 << 63)])[labels]
    labels[5::11] = -100
    return z.to(dtype), labels, domains << 31


def make_inputs(rows, temperature=0.07, reference=None, **changes):
    return build_xdom_inputs(*rows, temperature, 3.0, 2.0, reference)._replace(**changes)


def make_task(row_count, class_count, linked_classes=(1, 4), **changes):
    defaults = {"log_prior": None, "weight": None, "label_smoothing": 0.0, "lambda_xdom": 0.5, "lambda_fair": 2.0}
    logits = torch.randn(row_count, class_count).bfloat16().float()  # exact in every dtype
    linked_classes = torch.tensor(linked_classes, dtype=torch.int64)
    return SimpleNamespace(logits=logits, linked_classes=linked_classes, **defaults | changes)


def check_fond(emulator, inputs, task=None, tolerance=1e-4, with_reference_grad=True):
    """Compare the loss, its terms and every gradient with the PyTorch reference in float64."""
    actual = emulator.run_fond(inputs, task, with_reference_grad=with_reference_grad)
    tensors = {name: getattr(inputs, name) for name in inputs._fields[: FOND_OP.gradient_count - 1]}
    leaves = {name: tensor.double().requires_grad_() for name, tensor in tensors.items() if tensor is not None}
    exact = inputs._replace(**leaves)
    temperature = leaves.get("temperature_tensor", exact.temperature)
    ids = (exact.labels, exact.domains)
    anchors = (exact.anchor_start, exact.anchor_end)
    loss = plain_xdom(exact.projections, *ids, temperature, exact.alpha, exact.beta, *anchors, exact.get_reference())
    if task:
        leaves["logits"] = task.logits.double().requires_grad_()
        tables = (task.linked_classes, task.log_prior, task.weight)
        task_term, fair_term = plain_task_and_fair(leaves["logits"], *ids, *tables, task.label_smoothing)
        terms = Terms(task_term, loss, fair_term)
        assert_close(actual.terms, torch.stack(terms))
        loss = terms.total(task.lambda_xdom, task.lambda_fair)
    assert_close(actual.loss, loss)
    if not with_reference_grad:
        del leaves["reference_projections"]
    dtypes = {tensor.dtype for name, tensor in tensors.items() if name.endswith("projections") and tensor is not None}
    if torch.float32 not in dtypes or inputs.allow_tf32:
        tolerance = 2e-3
    for name, expected in zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True):
        assert_close(getattr(actual, name), expected, 1e-4 if name == "logits" else tolerance)
    return actual


def check_taxonomist(emulator, points, *arguments):
    expected = compute_value_and_gradient(plain_taxonomist, points.double(), *arguments)
    for pair in zip(emulator.run_taxonomist(points, *arguments), expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("case", ["both", "cold", "ragged", "no_positives", "one_class", "paper_size"])
def test_xdom_matches_golden_values(case, emulator):
    expected = load_golden(f"xdom/{case}/")
    rows = (expected.z.float(), expected.y.long(), expected.d.long())
    inputs = make_inputs(rows, float(expected.temperature), alpha=float(expected.alpha), beta=float(expected.beta))
    actual = emulator.run_fond(inputs)
    assert_close(actual.loss, expected.loss)
    assert_close(actual.projections, expected.grad_z)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(
    ("row_count", "width", "anchor_start", "anchor_end", "hardware"),
    [
        (0, 3, 0, 0, {}),
        (1, 3, 0, 1, {}),
        (63, 2, 0, 63, {}),
        (65, 17, 0, 65, {"stage_count": 1}),
        (130, 100, 0, 130, {"sm_count": 1}),
        (150, 256, 0, 150, {}),
        (70, 170, 0, 70, {"sm_count": 1, "stage_count": 1}),
        (70, 270, 0, 70, {"sm_count": 1}),
        (33, 530, 0, 33, {"stage_count": 1}),
        (300, 9, 140, 200, {"sm_count": 5}),
        (90, 9, 30, 30, {}),
    ],
)
def test_xdom_with_partial_tiles_and_anchor_ranges(
    row_count, width, anchor_start, anchor_end, hardware, dtype, emulator
):
    emulator.configure(**hardware)
    rows = make_irregular_rows(row_count, width, dtype)
    check_fond(emulator, make_inputs(rows, torch.tensor(0.07), anchor_start=anchor_start, anchor_end=anchor_end))


@pytest.mark.parametrize(
    ("row_count", "reference_count", "width", "dtypes", "anchors", "hardware"),
    [
        (0, 5, 3, (0, 0), (0, 0), {}),
        (1, 1, 3, (0, 0), (0, 1), {}),
        (20, 0, 3, (0, 0), (0, 20), {}),
        (40, 300, 20, (0, 0), (0, 40), {}),
        (40, 300, 20, (1, 1), (0, 40), {"sm_count": 2, "stage_count": 1}),
        (30, 70, 270, (1, 0), (0, 30), {"sm_count": 4}),
        (260, 130, 9, (0, 1), (140, 200), {"sm_count": 5}),
    ],
)
def test_xdom_with_reference_rows(row_count, reference_count, width, dtypes, anchors, hardware, emulator):
    emulator.configure(**hardware)
    rows = make_irregular_rows(row_count, width, DTYPES[dtypes[0]])
    reference = make_irregular_rows(reference_count, width, DTYPES[dtypes[1]])
    reference[1][::9] = 1 << 50  # a class that the batch lacks
    inputs = make_inputs(rows, torch.tensor(0.07), reference, anchor_start=anchors[0], anchor_end=anchors[1])
    check_fond(emulator, inputs)


def test_reference_rows_fill_the_gpu_and_their_gradient_is_optional(emulator):
    emulator.configure(sm_count=12)
    inputs = make_inputs(make_rows(8, 4, torch.bfloat16), torch.tensor(0.1), make_rows(1500, 4, torch.bfloat16))
    actual = check_fond(emulator, inputs, make_task(8, 6), with_reference_grad=False)
    _, forward_blocks, backward_blocks, *other_launches = emulator.get_launched_block_counts()
    assert min(forward_blocks, backward_blocks) >= 12
    assert len(other_launches) == 2
    assert actual.reference_projections.isnan().all()  # never written


def test_tf32_uses_one_product_and_has_tf32_accuracy(emulator):
    z, labels, domains = make_rows(70, 40)
    full = check_fond(emulator, make_inputs((z, labels, domains)), tolerance=1e-5)
    reduced = check_fond(emulator, make_inputs((z, labels, domains), allow_tf32=True))
    assert (reduced.projections - full.projections).norm() > 1e-4 * full.projections.norm()
    half = z.half()
    from_float32 = emulator.run_fond(make_inputs((half.float(), labels, domains), allow_tf32=True))
    assert torch.equal(from_float32.projections, emulator.run_fond(make_inputs((half, labels, domains))).projections)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(("scale", "temperature"), [(1e30, 0.07), (1e-6, 0.07), (1, 1e-3)])
def test_xdom_with_extreme_norms_and_temperatures(scale, temperature, dtype, emulator):
    z, labels, domains = make_rows(24, 16)
    labels[3] = -100
    rows = ((z * scale).to(dtype), labels, domains)
    for reference in (None, make_rows(30, 16, dtype)):
        check_fond(emulator, make_inputs(rows, torch.tensor(temperature), reference), tolerance=3e-4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("row_count", "class_count", "has_options"), [(0, 6, True), (32, 6, False), (150, 45, True)])
def test_whole_loss_takes_three_launches(row_count, class_count, has_options, dtype, emulator):
    z, labels, domains = make_rows(row_count, 20, dtype)
    labels[5::11] = -100
    options = {"log_prior": torch.randn(3, class_count), "weight": torch.rand(class_count), "label_smoothing": 0.1}
    task = make_task(row_count, class_count, **options) if has_options else make_task(row_count, class_count, [])
    inputs = make_inputs((z, labels, domains), torch.tensor(0.07) if has_options else 0.07)
    actual = check_fond(emulator, inputs, task)
    assert len(emulator.get_launched_block_counts()) == 3
    assert emulator.run_fond(inputs, task, with_grad=False).loss == actual.loss
    assert len(emulator.get_launched_block_counts()) == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("projections", math.inf),
        ("projections", math.nan),
        ("reference_projections", math.nan),
        ("logits", -math.inf),
        ("logits", math.nan),
        ("labels", 6),
        ("labels", -1),
        ("domains", 1 << 40),
        ("temperature_tensor", 0),
        ("temperature_tensor", -1),
        ("temperature_tensor", math.inf),
    ],
)
def test_invalid_value_gives_nan_even_without_positives(name, value, emulator):
    ids = torch.arange(4)
    reference = (torch.randn(2, 3), ids[:2] + 10, ids[:2].clone())
    inputs = make_inputs((torch.randn(4, 3), ids, ids % 3), torch.tensor(0.07), reference)
    task = make_task(4, 6, log_prior=torch.zeros(3, 6))
    getattr(task if name == "logits" else inputs, name).view(-1)[-1] = value
    assert emulator.run_fond(inputs, task).loss.isnan()


def test_results_do_not_depend_on_warp_and_block_order(emulator):
    inputs = make_inputs(make_rows(200, 8), torch.tensor(0.07), make_rows(100, 8))
    results = []
    for seed in range(2):
        emulator.configure(seed, sm_count=6)
        results.append(vars(emulator.run_fond(inputs)))
    for name, value in results[0].items():
        assert torch.equal(value, results[1][name]), name


@pytest.mark.parametrize("barrier", ["", *BARRIERS])
def test_removing_any_barrier_is_detected(barrier, emulator):
    def check_xdom_configurations():
        for seed, (stage_count, sm_count) in enumerate([(2, 1), (1, 1), (2, 8)]):
            emulator.configure(seed, stage_count, sm_count, barrier)
            check_fond(emulator, make_inputs(make_rows(250, 8, torch.bfloat16)))

    def check_taxonomist_widths():
        emulator.configure(removed_barrier=barrier)
        torch.manual_seed(["", *BARRIERS].index(barrier))  # static shared memory holds the previous test's values
        for width in (2, 70):
            check_taxonomist(emulator, *make_rows(70, width)[:2], torch.rand(6, 6), None, False)

    if barrier:
        with pytest.raises((AssertionError, RuntimeError)):
            check_taxonomist_widths() if "taxonomist" in barrier else check_xdom_configurations()
    else:
        check_xdom_configurations()
        check_taxonomist_widths()


@pytest.mark.parametrize(("row_count", "width"), [(0, 2), (1, 2), (0, 5), (1, 5), (33, 2), (70, 1), (45, 37)])
@pytest.mark.parametrize("has_groups", [False, True])
def test_taxonomist_matches_float64(row_count, width, has_groups, emulator):
    points = torch.randn(row_count, width)
    domains = torch.randint(5, (row_count,))
    distances = torch.randint(4, (5, 5)).float()
    groups = torch.randint(3, (row_count,)) if has_groups else None
    check_taxonomist(emulator, points, domains, distances, groups, has_groups)
    if row_count:
        domains[-1] = 2**40
        assert emulator.run_taxonomist(points, domains, distances, groups, has_groups)[0].isnan()


@pytest.mark.parametrize(
    ("row_count", "width", "domain_count", "sm_count"),
    [(300, 2, 70, 132), (300, 2, 5, 132), (200, 70, 5, 2), (330, 5, 5, 2)],
)
def test_taxonomist_with_many_domains_or_tiles(row_count, width, domain_count, sm_count, emulator):
    emulator.configure(sm_count=sm_count)
    domains = torch.randint(domain_count, (row_count,))
    distances = torch.rand(domain_count, domain_count)
    check_taxonomist(emulator, torch.randn(row_count, width), domains, distances, None, False)
