"""The contrastive term in Triton, in the style of flash-attention: a streamed log-sum-exp and a recomputed gradient.

To be a strong peer it assumes more than `xdom_loss` may: small ids, no ignored row, and an ordinary temperature.
"""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from peers import ALPHA, BETA, CLASS_COUNT, DOMAIN_COUNT, TEMPERATURE

SOFTMAX_SCALE = tl.constexpr(1 / TEMPERATURE / math.log(2))
LOG2_BETA = tl.constexpr(math.log2(BETA))
CROSS_DOMAIN_WEIGHT = tl.constexpr(ALPHA)
MAX_CHUNK_WIDTH = 256  # the gradient's accumulator must fit in registers
TILE_SHAPES = [(128, 64, 3), (128, 128, 2), (64, 64, 3), (64, 32, 2)]  # BLOCK_M, BLOCK_N, pipeline stages

autotune = triton.autotune(
    [triton.Config({"BLOCK_M": m, "BLOCK_N": n}, num_warps=m // 16, num_stages=s) for m, n, s in TILE_SHAPES],
    key=["ROW_COUNT", "WIDTH", "PRECISION"],
)


@triton.jit
def load_rows(pointer, rows, start, ROW_COUNT: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    return tl.load(pointer + (rows % ROW_COUNT)[:, None] * WIDTH + start + tl.arange(0, CHUNK))


@triton.jit
def compute_logits(
    u, y, d, anchors, rows, columns,
    ROW_COUNT: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Return a tile's weighted logits and its positives' weights. `anchors` is used if one chunk holds the width."""
    if WIDTH == CHUNK:
        candidates = load_rows(u, columns, 0, ROW_COUNT, WIDTH, CHUNK)
        products = tl.dot(anchors, tl.trans(candidates), input_precision=PRECISION)
    else:
        products = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
        for start in range(0, WIDTH, 64):
            a = load_rows(u, rows, start, ROW_COUNT, WIDTH, 64)
            b = load_rows(u, columns, start, ROW_COUNT, WIDTH, 64)
            products = tl.dot(a, tl.trans(b), products, input_precision=PRECISION)
    same_class = tl.load(y + rows % ROW_COUNT)[:, None] == tl.load(y + columns % ROW_COUNT)[None]
    same_domain = tl.load(d + rows % ROW_COUNT)[:, None] == tl.load(d + columns % ROW_COUNT)[None]
    is_candidate = rows[:, None] != columns[None]
    if ROW_COUNT % columns.shape[0] != 0:
        is_candidate &= columns[None] < ROW_COUNT
    logits = products * SOFTMAX_SCALE + tl.where(same_domain & ~same_class, LOG2_BETA, 0.0)
    weights = tl.where(same_class & is_candidate, tl.where(same_domain, 1.0, CROSS_DOMAIN_WEIGHT), 0.0)
    return tl.where(is_candidate, logits, -1e30), weights


@autotune
@triton.jit
def forward_kernel(
    u, y, d, row_sums, positive_sums,
    ROW_COUNT: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    anchors = load_rows(u, rows, 0, ROW_COUNT, WIDTH, CHUNK)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    positive_sum = tl.zeros([BLOCK_M], tl.float32)
    for start in range(0, ROW_COUNT, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        logits, weights = compute_logits(u, y, d, anchors, rows, columns, ROW_COUNT, WIDTH, CHUNK, PRECISION)
        row_sum += tl.sum(tl.exp2(logits), 1)
        positive_sum += tl.sum(weights * logits, 1)
    tl.store(row_sums + rows, row_sum, rows < ROW_COUNT)
    tl.store(positive_sums + rows, positive_sum, rows < ROW_COUNT)


@autotune
@triton.jit
def backward_kernel(
    u, y, d, softmax_grads, positive_grads, grad,
    ROW_COUNT: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    chunk_start = 0 if WIDTH == CHUNK else tl.program_id(1) * CHUNK
    anchors = load_rows(u, rows, 0, ROW_COUNT, WIDTH, CHUNK)
    softmax_grad = tl.load(softmax_grads + rows % ROW_COUNT)[:, None]
    positive_grad = tl.load(positive_grads + rows % ROW_COUNT)[:, None]
    accumulator = tl.zeros([BLOCK_M, CHUNK], tl.float32)
    for start in range(0, ROW_COUNT, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        logits, weights = compute_logits(u, y, d, anchors, rows, columns, ROW_COUNT, WIDTH, CHUNK, PRECISION)
        logit_grads = tl.exp2(logits) * (softmax_grad + tl.load(softmax_grads + columns % ROW_COUNT)[None])
        logit_grads -= weights * positive_grad
        candidates = load_rows(u, columns, chunk_start, ROW_COUNT, WIDTH, CHUNK)
        accumulator = tl.dot(logit_grads.to(candidates.dtype), candidates, accumulator, input_precision=PRECISION)
    tl.store(grad + rows[:, None] * WIDTH + chunk_start + tl.arange(0, CHUNK), accumulator, rows[:, None] < ROW_COUNT)


class TritonXdom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, u, y, d):
        row_count, width = u.shape
        chunk_width = math.gcd(width, MAX_CHUNK_WIDTH)
        precision = "tf32x3" if torch.get_float32_matmul_precision() == "highest" else "tf32"
        constants = (row_count, width, chunk_width, precision)

        cell = y * DOMAIN_COUNT + d
        cell_sizes = torch.zeros(CLASS_COUNT * DOMAIN_COUNT, device=u.device)
        cell_sizes.index_add_(0, cell, torch.ones(row_count, device=u.device))
        same_domain_count = cell_sizes[cell] - 1
        positive_count = cell_sizes.view(CLASS_COUNT, DOMAIN_COUNT).sum(1)[y] - 1
        inverse_count = 1 / positive_count.clamp(min=1)
        mean_alpha = same_domain_count.lerp(positive_count, ALPHA) * inverse_count

        inputs = (u, y.int(), d.int())
        row_sums, positive_sums = torch.empty(2, row_count, device=u.device)
        grad = torch.empty(u.shape, device=u.device)
        forward_kernel[lambda meta: [triton.cdiv(row_count, meta["BLOCK_M"])]](
            *inputs, row_sums, positive_sums, *constants
        )
        backward_kernel[lambda meta: [triton.cdiv(row_count, meta["BLOCK_M"]), width // chunk_width]](
            *inputs, mean_alpha / row_sums, 2 * inverse_count, grad, *constants
        )
        ctx.save_for_backward(grad)
        return (mean_alpha * row_sums.log2() - inverse_count * positive_sums).mean() * math.log(2)

    @staticmethod
    def backward(ctx, grad_output):
        (grad,) = ctx.saved_tensors
        return grad * (grad_output / (TEMPERATURE * len(grad))), None, None


def compute_triton_xdom(z, y, d):
    """The width must be a multiple of 64."""
    return TritonXdom.apply(F.normalize(z), y, d)
