"""What is timed: each workload, with this package's implementation and its peers'."""

import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peers
import torch
from PIL import Image

from refimpl.fond import FONDLoss, xdom_loss
from refimpl.tsda import taxonomist_loss

OURS = "refimpl"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
IS_GPU = DEVICE.type == "cuda"
DTYPES = {"bfloat16": torch.bfloat16, "TF32": torch.float32, "float32": torch.float32}


class Operation(NamedTuple):
    """`run()` is timed. For a loss it returns (value, gradients), and `run_expected()` is what ours returns."""

    run: Callable
    run_expected: Callable | None = None


class Case(NamedTuple):
    family: str
    shape: str
    precision: str  # a key of DTYPES, or "" for a training step
    implementation: str
    build_operation: Callable[[], Operation]
    required_bytes: int = 0  # an upper estimate; the case is skipped on a smaller device
    flop_count: int = 0  # of the matrix products that autograd needs

    @property
    def name(self):
        return " ".join(filter(None, [self.family, self.shape, self.precision, self.implementation]))


def compile_function(function, **options):
    return torch.compile(function, dynamic=False, **options)


def make_loss_operation(compute_loss, compute_expected, leaves):
    def differentiate(function):
        value = function()
        return value.detach(), torch.autograd.grad(value, leaves)

    return Operation(
        lambda: differentiate(compute_loss), compute_expected and (lambda: differentiate(compute_expected))
    )


def make_rows(row_count, width, precision="float32"):
    """Return projections that require a gradient, their labels and their domains."""
    z = torch.randn(row_count, width, device=DEVICE, dtype=DTYPES[precision], requires_grad=True)
    y = torch.randperm(row_count, device=DEVICE) % peers.CLASS_COUNT
    return z, y, torch.randint(peers.DOMAIN_COUNT, (row_count,), device=DEVICE)


def build_contrastive(implementation, row_count, width, precision):
    z, y, d = make_rows(row_count, width, precision)
    expected_options = {}
    match implementation:
        case "eager":
            loss = peers.compute_dense_xdom
        case "compiled":
            loss = compile_function(peers.compute_dense_xdom)
        case "flex_attention":
            loss = compile_function(peers.compute_flex_xdom)
        case "Triton":
            from triton_peer import compute_triton_xdom as loss
        case "SupConLoss":
            from pytorch_metric_learning.losses import SupConLoss

            criterion = SupConLoss(peers.TEMPERATURE)
            expected_options = {"alpha": 1, "beta": 1}

            def loss(z, y, _):
                return criterion(z.float(), y)
        case _:
            return make_loss_operation(lambda: xdom_loss(z, y, d), None, [z])
    return make_loss_operation(lambda: loss(z, y, d), lambda: xdom_loss(z, y, d, **expected_options), [z])


def list_contrastive_cases():
    if IS_GPU:
        shapes = [*itertools.product([4096, 16384], [128, 256, 1024], DTYPES), (6001, 384, "bfloat16")]
        shapes += [(32768, 256, "bfloat16"), (32768, 1024, "bfloat16"), (131072, 256, "bfloat16")]
        pair_bytes = {OURS: 0, "compiled": 20, "flex_attention": 0, "Triton": 0}
    else:
        shapes = [(*shape, "float32") for shape in [(512, 256), (500, 2048), (2048, 128), (3001, 173), (4096, 256)]]
        shapes += [(3517, 192, "bfloat16"), (32768, 256, "float32")]
        pair_bytes = {OURS: 0, "eager": 32, "compiled": 20, "SupConLoss": 64}
    for (row_count, width, precision), implementation in itertools.product(shapes, pair_bytes):
        if implementation == "flex_attention" and width > 256:
            continue  # it has no kernel for such widths
        build = functools.partial(build_contrastive, implementation, row_count, width, precision)
        required_bytes = pair_bytes[implementation] * row_count**2
        shape = f"{row_count} x {width}"
        yield Case("contrastive", shape, precision, implementation, build, required_bytes, 6 * row_count**2 * width)


def build_memory_bank(implementation, row_count, bank_size, width, precision):
    z, y, d = make_rows(row_count, width, precision)
    bank = tuple(tensor.detach() for tensor in make_rows(bank_size, width, precision))
    if implementation == OURS:
        return make_loss_operation(lambda: xdom_loss(z, y, d, reference=bank), None, [z])
    if implementation == "compiled":
        loss = compile_function(peers.compute_dense_xdom)
        return make_loss_operation(lambda: loss(z, y, d, bank), lambda: xdom_loss(z, y, d, reference=bank), [z])

    from pytorch_metric_learning.losses import CrossBatchMemory, SupConLoss

    memory = CrossBatchMemory(SupConLoss(peers.TEMPERATURE), width, bank_size + row_count).to(DEVICE)
    memory.embedding_memory[:bank_size] = bank[0]
    memory.label_memory[:bank_size] = bank[1]

    def compute_with_memory():
        memory.queue_idx = bank_size  # each call enqueues the batch after the bank, in the same rows
        return memory(z, y)

    def compute_expected():  # it detaches the batch's rows as candidates, so only the value can agree
        return xdom_loss(z.detach(), y, d, alpha=1, beta=1, reference=bank), None

    return make_loss_operation(compute_with_memory, None, [z])._replace(run_expected=compute_expected)


def list_memory_bank_cases():
    for implementation in [OURS, "compiled", "CrossBatchMemory"]:
        build = functools.partial(build_memory_bank, implementation, 256, 65536, 128, "float32")
        yield Case("memory bank", "256 x 128 against 65536", "float32", implementation, build)


def build_fond(implementation, row_count, width, return_terms):
    z, y, d = make_rows(row_count, width)
    logits = torch.randn(row_count, peers.CLASS_COUNT, device=DEVICE, requires_grad=True)
    criterion = FONDLoss([1, 6]).to(DEVICE)
    is_linked_class = torch.arange(peers.CLASS_COUNT, device=DEVICE) % 5 == 1
    match implementation:
        case "eager":
            loss = peers.compute_dense_fond
        case "compiled":
            loss = compile_function(peers.compute_dense_fond)
        case "compiled with CUDA graphs":
            loss = compile_function(peers.compute_dense_fond, mode="reduce-overhead")
        case _ if return_terms:
            return make_loss_operation(lambda: criterion(logits, z, y, d, return_terms=True)[0], None, [logits, z])
        case _:
            return make_loss_operation(lambda: criterion(logits, z, y, d), None, [logits, z])
    return make_loss_operation(
        lambda: loss(logits, z, y, d, is_linked_class), lambda: criterion(logits, z, y, d), [logits, z]
    )


def list_fond_cases():
    implementations = [OURS, "eager", "compiled"]
    if IS_GPU:
        implementations.append("compiled with CUDA graphs")
    for (row_count, width), implementation in itertools.product([(32, 256), (84, 224), (256, 256)], implementations):
        build = functools.partial(build_fond, implementation, row_count, width, False)
        yield Case("FONDLoss", f"{row_count} x {width}", "float32", implementation, build)
    yield Case("FONDLoss with terms", "84 x 224", "float32", OURS, functools.partial(build_fond, OURS, 84, 224, True))


def build_taxonomist(implementation, row_count, width):
    points = make_rows(row_count, width)[0]
    inputs = (points, torch.randint(40, (row_count,), device=DEVICE), torch.rand(40, 40, device=DEVICE))
    if implementation == OURS:
        return make_loss_operation(lambda: taxonomist_loss(*inputs), None, [points])
    loss = peers.compute_cdist_taxonomist
    if implementation == "compiled":
        loss = compile_function(peers.compute_dense_taxonomist)
    return make_loss_operation(lambda: loss(*inputs), lambda: taxonomist_loss(*inputs), [points])


def list_taxonomist_cases():
    shapes = [(400, 2), (4096, 2), (3001, 7), (300, 2048)]
    if IS_GPU:
        shapes += [(16384, 2), (4096, 256), (4096, 2048)]
    for row_count, width in shapes:
        pair_bytes = {OURS: 0, "compiled": 32 + 8 * width, "cdist": 48}
        for implementation, byte_count in pair_bytes.items():
            build = functools.partial(build_taxonomist, implementation, row_count, width)
            yield Case(
                "taxonomist", f"{row_count} x {width}", "float32", implementation, build, byte_count * row_count**2
            )


def write_images(root):
    """Write JPEG files in PACS's layout and size: 4 domains, 7 classes and 227 pixels."""
    rng = np.random.default_rng(0)
    for domain, label, index in itertools.product("abcd", range(peers.CLASS_COUNT), range(10)):
        directory = root / domain / str(label)
        directory.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(255, size=(40, 40, 3), dtype=np.uint8))
        image.resize((227, 227)).save(directory / f"{index}.jpg")
    return root


def build_training_step(implementation, scratch_directory):
    images = write_images(Path(scratch_directory) / implementation)
    if implementation != OURS:
        sources = [images / domain for domain in "abc"]
        return Operation(peers.DomainBedTrainer(sources, DEVICE, max(1, os.cpu_count() // 3)).step)

    from refimpl import runs
    from refimpl.training.trainer import build_step_function

    run = runs.Run("erm", str(images), ["d"])
    resolved = runs.resolve_run(run, runs.DatasetCache(scratch_directory).load(run))
    prepared = runs.prepare_run(resolved, DEVICE, pretrained=False)
    update = build_step_function(prepared.method.train())
    steps = itertools.count()
    return Operation(lambda: update(prepared.task.sampler.sample_batch(next(steps))))


def list_cases(scratch_directory):
    """Return every case for this machine's device. Those of one workload are adjacent."""
    cases = [*list_contrastive_cases(), *list_memory_bank_cases(), *list_fond_cases(), *list_taxonomist_cases()]
    for implementation in [OURS, "DomainBed-style loop"]:
        build = functools.partial(build_training_step, implementation, scratch_directory)
        cases.append(Case("ERM step", "3 x 32 images at 224 px", "", implementation, build))
    return cases
