"""Register a fused loss as a `torch.library` op, call it, and choose between its kernel and its PyTorch reference.

A kernel returns the loss and its float32 gradients from one call, so the backward pass only scales them.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import build
from .functional import are_transforms_active, assume_constant_result
from .validation import check_backend

type SampleInputs = Callable[[torch.Generator], Iterator[Sequence[Any]]]


@dataclass(frozen=True)
class FusedOp:
    """A registered op. `register` documents the fields, and `overload` is `torch.ops.refimpl.<name>.default`."""

    overload: Callable[..., tuple[Any, ...]]
    plain: Callable[..., Any]
    sample_inputs: SampleInputs
    gradient_count: int
    term_count: int
    library: str
    tensor_indices: list[int]  # of the parameters that are tensors

    def __call__(self, inputs: Sequence[Any], return_terms: bool = False) -> Any:
        """Run the kernel, which `choose_backend` must have loaded. Returns the loss, or (loss, detached terms)."""
        output_mask = 1 << self.gradient_count if return_terms else 0
        differentiable_inputs = inputs[: self.gradient_count]
        if torch.is_grad_enabled():
            for index, tensor in enumerate(differentiable_inputs):
                if tensor is not None and tensor.requires_grad:
                    output_mask |= 1 << index
        if torch.compiler.is_compiling():
            outputs = self.overload(*inputs, output_mask)
            loss = outputs[0]
        else:
            with torch._C._AutoDispatchBelowAutograd():
                outputs = self.overload(*inputs, output_mask)
            loss = FusedLossFunction.apply((self, inputs, outputs), *differentiable_inputs)
        return (loss, outputs[-1]) if return_terms else loss

    def compute_outputs_plain(self, inputs: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
        """Return the loss and its terms, or None for an op without terms, from the PyTorch reference."""
        return self.plain(*inputs) if self.term_count else (self.plain(*inputs), None)


OPS: dict[str, FusedOp] = {}
_load_errors: dict[tuple[str, torch.device], str | None] = {}  # None for a library that is loaded
_reported_errors: set[str] = set()


def register(
    name: str,
    parameters: str,
    plain: Callable[..., Any],
    probes: SampleInputs,
    *,
    gradients: int = 1,
    library: str = "",
    term_count: int = 0,
) -> FusedOp:
    """Define the op `torch.ops.refimpl.<name>`, with its fake and autograd rules.

    The kernel takes `parameters` and then `int output_mask`. It returns the loss, one gradient for each differentiable
    input, and the terms if there are any. Bit i of `output_mask` requests output i + 1, which is otherwise None.

    Args:
        name: The op's name.
        parameters: The parameters of `plain`, in torch's schema syntax.
        plain: The PyTorch reference. It returns the loss, or (loss, terms [term_count]) if `term_count` is not 0.
        probes: Yields the inputs on which a new build must agree with `plain`.
        gradients: How many of the leading parameters are differentiable tensors. They may be optional.
        library: The key of `build.SOURCES` that holds the kernel. The default is `name`.
        term_count: The number of the loss's terms that the kernel can return for logging.
    """
    qualified_name = f"refimpl::{name}"
    optional_outputs = ", Tensor?" * (gradients + bool(term_count))
    schema = f"({parameters}, int output_mask) -> (Tensor{optional_outputs})"
    torch.library.define(qualified_name, schema, tags=[torch.Tag.pt2_compliant_tag])
    overload = getattr(torch.ops.refimpl, name).default
    tensor_indices = [index for index, parameter in enumerate(parameters.split(",")) if "Tensor" in parameter]
    op = FusedOp(overload, plain, probes, gradients, term_count, library or name, tensor_indices)

    def compute_fake_outputs(*inputs: Any) -> tuple[Tensor | None, ...]:
        shapes = [None if tensor is None else tensor.shape for tensor in inputs[:gradients]]
        if term_count:
            shapes.append((term_count,))
        outputs = [inputs[0].new_empty((), dtype=torch.float32)]
        for index, shape in enumerate(shapes):
            outputs.append(inputs[0].new_empty(shape, dtype=torch.float32) if inputs[-1] >> index & 1 else None)
        return tuple(outputs)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor | None, ...]) -> None:
        ctx.mark_non_differentiable(*(tensor for tensor in output[1:] if tensor is not None))
        ctx.set_materialize_grads(False)
        _save_for_backward(ctx, op, inputs[:-1], output)

    def backward(ctx: Any, grad_output: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        input_grads = [] if grad_output is None else _compute_input_grads(ctx, grad_output)
        return (*input_grads, *[None] * (len(ctx.needs_input_grad) - len(input_grads)))

    torch.library.register_fake(qualified_name, compute_fake_outputs)
    torch.library.register_autograd(qualified_name, backward, setup_context=setup_context)
    OPS[name] = op
    return op


class FusedLossFunction(torch.autograd.Function):
    """Attaches a kernel's loss to the graph in eager mode, with less overhead than the rule of `register_autograd`."""

    @staticmethod
    def forward(ctx: Any, call: tuple[FusedOp, Sequence[Any], Sequence[Any]], *differentiable_inputs: Any) -> Tensor:
        op, inputs, outputs = call
        _save_for_backward(ctx, op, inputs, outputs)
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_compute_input_grads(ctx, grad_output)


def _save_for_backward(ctx: Any, op: FusedOp, inputs: Sequence[Any], outputs: Sequence[Tensor | None]) -> None:
    """Save the gradients, and the inputs for a second derivative.

    Inputs without a gradient bypass `ctx.save_for_backward`, because it would forbid updating a memory bank in place
    before the backward pass. Their versions are checked only if a second derivative reads them.
    """
    saved_tensors = list(outputs[1 : 1 + op.gradient_count])
    constants = list(inputs)
    for index in range(op.gradient_count):
        if saved_tensors[index] is not None:
            saved_tensors.append(inputs[index])
            constants[index] = None
    ctx.save_for_backward(*saved_tensors)
    ctx.saved_call = (op, constants, _get_versions(op, constants))


def _get_versions(op: FusedOp, values: Sequence[Any]) -> list[int]:
    tensors = [values[index] for index in op.tensor_indices]
    return [tensor._version for tensor in tensors if tensor is not None and not tensor.is_inference()]


def _compute_input_grads(ctx: Any, grad_output: Tensor) -> list[Tensor | None]:
    op, constants, versions = ctx.saved_call
    saved_tensors = ctx.saved_tensors
    grads = saved_tensors[: op.gradient_count]
    if not torch.is_grad_enabled():
        return [None if grad is None else grad * grad_output for grad in grads]

    # With create_graph=True the result must be differentiable, which only the PyTorch reference is.
    if _get_versions(op, constants) != versions:
        raise RuntimeError("create_graph=True needs the loss's inputs, but one was modified in place after the call")
    indices = [index for index, grad in enumerate(grads) if grad is not None]
    inputs = list(constants)
    for index, tensor in zip(indices, saved_tensors[op.gradient_count :], strict=True):
        inputs[index] = tensor.view_as(tensor)  # a view, because one input may have been computed from another
    loss, _ = op.compute_outputs_plain(inputs)
    input_grads = torch.autograd.grad(loss, [inputs[index] for index in indices], grad_output, create_graph=True)
    grads_by_index = dict(zip(indices, input_grads, strict=True))
    return [grads_by_index.get(index) for index in range(op.gradient_count)]


def self_check(library: str, device: str) -> None:
    """Exit with a message unless the loaded kernels of `library` on `device` agree with the reference in float64."""
    for op in OPS.values():
        if op.library == library:
            for inputs in op.sample_inputs(torch.Generator().manual_seed(0)):
                _check_against_float64(op, inputs, device)


def _check_against_float64(op: FusedOp, inputs: Sequence[Any], device: str) -> None:
    indices = [index for index in range(op.gradient_count) if inputs[index] is not None]
    float64_inputs = list(inputs)
    for index in indices:
        float64_inputs[index] = inputs[index].double().requires_grad_()
    loss, _ = op.compute_outputs_plain(float64_inputs)
    grads = torch.autograd.grad(loss, [float64_inputs[index] for index in indices])

    device_inputs = [value.to(device) if isinstance(value, Tensor) else value for value in inputs]
    outputs = op.overload(*device_inputs, sum(1 << index for index in indices))
    grad_tolerance = 3e-3 if inputs[0].element_size() == 2 else 1e-4
    comparisons = [("value", outputs[0], loss.detach(), 1e-4)]
    comparisons += [("gradient", outputs[1 + i], grad, grad_tolerance) for i, grad in zip(indices, grads, strict=True)]
    for name, actual, expected, tolerance in comparisons:
        error = float((actual.cpu() - expected).norm() / expected.norm())
        if not error < tolerance:
            raise SystemExit(
                f"the kernel's {name} has a relative error of {error:.1e}, above {tolerance:.0e}, for an output of "
                f"shape {list(actual.shape)} and a {inputs[0].dtype} input of shape {list(inputs[0].shape)}"
            )


def get_kernel_load_error(library: str, device: torch.device) -> str | None:
    """Return why the kernels of `library` cannot run on `device`, or None. The first call builds and loads them."""
    key = (library, device)
    if key not in _load_errors:
        try:
            build.load_library(library, OPS[library].plain.__module__, device)
            _load_errors[key] = None
        except build.KernelUnavailableError as error:
            _load_errors[key] = str(error)
    return _load_errors[key]


@assume_constant_result
def _try_load_kernel(library: str, device: torch.device, is_required: bool) -> bool:
    error = get_kernel_load_error(library, device)
    if error is None:
        return True
    if is_required:
        raise build.KernelUnavailableError(f"backend='kernel' requires the {library} kernel on {device}, but {error}")
    if error not in _reported_errors:
        _reported_errors.add(error)
        warnings.warn(f"refimpl is using plain PyTorch on {device}, because {error}", RuntimeWarning, stacklevel=2)
    return False


def choose_backend(library: str, rows: Tensor, backend: str, *, prefer_kernel: bool = True) -> str:
    """Return the implementation that computes a loss of `rows`: "kernel", which is then loaded, or "torch".

    Args:
        library: A key of `build.SOURCES`.
        rows: The loss's main input. Only its device and dtype are read.
        backend: The user's choice: "auto", "kernel" or "torch".
        prefer_kernel: False makes "auto" choose "torch".
    """
    check_backend(backend)
    if backend == "torch":
        return "torch"
    if rows.dtype == torch.float64:
        if backend == "kernel":
            raise TypeError("backend='kernel' takes float32, bfloat16 or float16, got float64: use backend='torch'")
        return "torch"
    if are_transforms_active():
        if backend == "kernel":
            raise ValueError("backend='kernel' does not support torch.func transforms: use backend='auto' or 'torch'")
        return "torch"
    if backend == "auto" and not (prefer_kernel and (rows.is_cpu or rows.is_cuda)):
        return "torch"
    return "kernel" if _try_load_kernel(library, rows.device, backend == "kernel") else "torch"
