"""Properties of every compiled op."""

import math

import pytest
import torch
from helpers import assert_close, compute_value_and_gradient, run_python

from refimpl import fond, ops, tsda
from refimpl.ops.inputs import build_xdom_inputs


@pytest.mark.parametrize("name", ["xdom", "fond", "taxonomist"])
def test_opcheck(name, device):
    rows, reference_rows, logits = (torch.randn(9, width, device=device, requires_grad=True) for width in (4, 4, 3))
    temperature = torch.tensor(0.1, device=device, requires_grad=True)
    ids = torch.randint(3, (9,), device=device)
    table = torch.rand(3, 3, device=device)
    xdom_inputs = build_xdom_inputs(rows, ids, ids // 2, 0.1, 2.0, 3.0, None)
    all_xdom_inputs = build_xdom_inputs(rows, ids, ids // 2, temperature, 2.0, 3.0, (reference_rows, ids, ids))
    arguments = {
        "xdom": (*xdom_inputs, 0b1),
        "fond": (logits, *all_xdom_inputs, ids[:1], table, table[0], 0.1, 0.5, 2.0, 0b11111),
        "taxonomist": (rows, ids, table, ids // 2, True, 0b1),
    }
    op = ops.OPS[name]
    assert ops.get_kernel_load_error(op.library, rows.device) is None
    assert set(torch.library.opcheck(op.overload, arguments[name]).values()) == {"SUCCESS"}


def test_results_do_not_depend_on_thread_count():
    z = torch.randn(900, 24)
    labels = torch.randint(5, (900,))
    reference = (torch.randn(3000, 24), torch.randint(5, (3000,)), torch.randint(2, (3000,)))
    results = []
    for thread_count in (1, 3):
        torch.set_num_threads(thread_count)
        outputs = []
        for rows, options in [(z, {}), (z.bfloat16(), {}), (z, {"reference": reference})]:
            outputs += compute_value_and_gradient(fond.xdom_loss, rows, labels, labels % 2, backend="kernel", **options)
        for points in (z, z.repeat(1, 9)):
            distances = torch.ones(5, 5)
            outputs += compute_value_and_gradient(tsda.taxonomist_loss, points, labels, distances, backend="kernel")
        results.append(outputs)
    assert all(map(torch.equal, *results))


def test_tf32_follows_old_and_new_flags_in_eager_and_compiled_code():
    # In a subprocess, because torch cannot restore the flags once the old and new ones have been mixed.
    script = """
import torch
from refimpl.ops.functional import is_tf32_allowed

matmul = torch.backends.cuda.matmul
compiled = torch.compile(lambda x: x + is_tf32_allowed(), fullgraph=True, backend="eager")
for statement, expected in [
    ("pass", False),
    ("torch.backends.fp32_precision = 'tf32'", True),
    ("torch.backends.fp32_precision = 'none'", False),
    ("matmul.allow_tf32 = True", True),
    ("matmul.allow_tf32 = False", False),
    ("torch.set_float32_matmul_precision('high')", True),
    ("torch.set_float32_matmul_precision('highest')", False),
    ("torch.set_float32_matmul_precision('medium')", True),
    ("matmul.fp32_precision = 'ieee'", False),
    ("matmul.fp32_precision = 'tf32'", True),
]:
    exec(statement)
    assert is_tf32_allowed() == expected, statement
    assert compiled(torch.zeros(())) == expected, f"compiled: {statement}"
"""
    process = run_python("-c", script)
    assert process.returncode == 0, process.stderr


@pytest.mark.cuda
def test_side_stream_and_cuda_graph_capture():
    z = torch.randn(300, 64, device="cuda")
    labels = torch.randint(5, (300,), device="cuda")
    distances = torch.ones(5, 5, device="cuda")
    reference = (torch.randn_like(z), labels, labels % 3)
    criterion = fond.FONDLoss([1], temperature=torch.nn.Parameter(torch.tensor(0.07)), backend="kernel").cuda()

    def compute_loss(z):
        fond_loss = criterion(z[:, :5], z, labels, labels % 2, reference=reference)
        return fond_loss + tsda.taxonomist_loss(z[:, :2], labels, distances, backend="kernel")

    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        compute_value_and_gradient(compute_loss, z)
    with torch.cuda.graph(graph, stream=stream):  # a host synchronisation would raise here
        captured = compute_value_and_gradient(compute_loss, z)
    z.normal_()
    criterion.temperature.data.fill_(0.2)
    graph.replay()
    for actual, expected in zip(captured, compute_value_and_gradient(compute_loss, z), strict=True):
        assert_close(actual, expected, 1e-6)


@pytest.mark.parametrize(("row_count", "width"), [(0, 40), (1, 16), (33, 16), (100, 300)])
@pytest.mark.parametrize("group_count", [1, 9])
def test_taxonomist_on_wide_rows_with_large_offset(row_count, width, group_count, device):
    points = 1e4 + torch.randn(row_count, width, device=device)
    points[5:6] = points[4:5]
    arguments = (torch.randint(5, (row_count,), device=device), torch.randint(4, (5, 5), device=device).float())
    options = {"groups": torch.randint(group_count, (row_count,), device=device), "relative": group_count > 1}
    actual = compute_value_and_gradient(tsda.taxonomist_loss, points, *arguments, **options, backend="kernel")
    expected = compute_value_and_gradient(tsda.taxonomist_loss, points.double(), *arguments, **options)
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)
    assert tsda.taxonomist_loss(points, *arguments, **options, backend="kernel") == actual[0]
    points[-1:, -1] = math.inf
    assert tsda.taxonomist_loss(points, *arguments, **options, backend="kernel").isnan() == (row_count > 0)
