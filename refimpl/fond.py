"""FOND: Kaai, Hossain and Rambhatla, "Domain Generalization for Domain-Linked Classes" (2023).

Eq. 1 to 3 come first, in plain PyTorch. `xdom_loss` and `FONDLoss` compute the same with the fused kernels in csrc/,
each new build of which is compared with those equations. `FOND` is Algorithm 1.
"""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import ops
from .method import Batch, GeneralizationConfig, Method, Spec
from .method.networks import build_mlp
from .method.prior import compute_log_prior
from .method.search import SearchTrial, Settings
from .ops import samples, validation
from .ops.distributed import all_gather_rows, all_reduce_sum, is_distributed
from .ops.functional import normalize_rows, select_rows_or_nan, sum_in_blocks, upcast_to_float32
from .ops.inputs import FOND_SCHEMA, IGNORE_INDEX, XDOM_SCHEMA, Reference, XdomInputs, build_xdom_inputs

DEFAULT_TEMPERATURE = 0.07
MAX_AUTO_CUDA_WIDTH = 512  # the CUDA kernel recomputes the similarities for every 256 columns of the gradient


class Terms(NamedTuple):
    """The unweighted terms of FOND's objective, each a scalar."""

    task: Tensor
    xdom: Tensor
    fair: Tensor

    def total(self, lambda_xdom: float, lambda_fair: float) -> Tensor:
        """Eq. 1."""
        return self.task + lambda_xdom * self.xdom + lambda_fair * self.fair


def plain_xdom(
    projections: Tensor,
    labels: Tensor,
    domains: Tensor,
    temperature: float | Tensor,
    alpha: float,
    beta: float,
    anchor_start: int = 0,
    anchor_end: int | None = None,
    reference: Reference | None = None,
) -> Tensor:
    """Eq. 2, the contrastive term, for [N, D] `projections`. The other arguments are those of `xdom_loss`.

    Only the rows in [anchor_start, anchor_end) are anchors, but the divisor counts all rows, so the results of several
    ranges add up to the mean. The paper prints alpha inside the logarithm, where it has no gradient. Here, as in the
    authors' code, it weights each positive's log-probability.
    """
    row_sets = [(projections, labels, domains)] if reference is None else [(projections, labels, domains), reference]
    unit_rows = [
        normalize_rows(torch.where(y[:, None] != IGNORE_INDEX, upcast_to_float32(z), 0)) for z, y, _ in row_sets
    ]
    all_labels = torch.cat([y for _, y, _ in row_sets])
    all_domains = torch.cat([d for _, _, d in row_sets])
    index = torch.arange(len(all_labels), device=labels.device)
    if isinstance(temperature, Tensor):
        temperature = torch.where((temperature > 0) & temperature.isfinite(), temperature, math.nan)

    def sum_anchor_losses(start: int, end: int) -> Tensor:
        with torch.autocast("cpu" if labels.is_meta else labels.device.type, enabled=False):
            anchors = unit_rows[0][start:end] / temperature
            similarity = anchors @ unit_rows[0].T
            if reference is not None:
                similarity = torch.cat([similarity, anchors @ unit_rows[1].T], 1)
        same_class = all_labels[start:end, None] == all_labels
        same_domain = all_domains[start:end, None] == all_domains
        is_candidate = (index[start:end, None] != index) & (all_labels != IGNORE_INDEX)
        is_positive = same_class & is_candidate
        logits = torch.where(same_domain & ~same_class, similarity + math.log(beta), similarity)
        lse = torch.where(is_candidate, logits, -1e30).logsumexp(1, keepdim=True)
        pair_weight = torch.where(is_positive, torch.where(same_domain, 1, similarity.new_full((), alpha)), 0)
        return ((pair_weight * (lse - similarity)).sum(1) / is_positive.sum(1).clamp(min=1)).sum()

    anchor_end = len(labels) if anchor_end is None else anchor_end
    loss_sum = sum_in_blocks(sum_anchor_losses, anchor_start, anchor_end, len(all_labels), labels.device)
    return loss_sum / (labels != IGNORE_INDEX).sum().clamp(min=1)


def plain_task_and_fair(
    logits: Tensor,
    labels: Tensor,
    domains: Tensor,
    linked_classes: Tensor,
    log_prior: Tensor | None = None,
    weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    gather: bool = False,
) -> tuple[Tensor, Tensor]:
    """The mean cross-entropy, and Eq. 3: the gap between its means over the linked and over the shared classes.

    `logits` is [N, classes], and `log_prior` is [domains, classes]. The other arguments are those of `FONDLoss`.
    """
    is_kept = labels != IGNORE_INDEX
    is_linked = (labels[:, None] == linked_classes).any(1)
    logits = upcast_to_float32(logits)
    if log_prior is not None:
        logits = logits + select_rows_or_nan(log_prior, domains)
    logits = torch.where(is_kept[:, None], logits, 0)
    targets = labels.clamp(0, logits.shape[1] - 1)
    weight = logits.new_ones(logits.shape[1]) if weight is None else weight.to(logits.dtype)
    losses = F.cross_entropy(logits, targets, weight, reduction="none", label_smoothing=label_smoothing)
    is_invalid = is_kept & ((labels != targets) | ~logits.isfinite().all(1))
    losses = losses * torch.where(is_invalid, math.nan, 1)  # a product, so that the gradient is NaN too

    group_masks = torch.stack([is_kept, is_linked, is_kept & ~is_linked]).to(losses.dtype)
    sums = torch.stack([group_masks * losses, group_masks * weight[targets]]).sum(2)
    loss_sums, weight_sums = all_reduce_sum(sums) if gather else sums
    task, linked_mean, shared_mean = loss_sums / torch.where(weight_sums > 0, weight_sums.detach(), 1)
    return task, torch.where(weight_sums.all(), (linked_mean - shared_mean).abs(), 0)


def xdom_loss(
    projections: Tensor,
    labels: Tensor,
    domains: Tensor,
    *,
    temperature: float | Tensor = DEFAULT_TEMPERATURE,
    alpha: float = 3.0,
    beta: float = 3.0,
    reference: Reference | None = None,
    gather: bool = False,
    backend: str = "auto",
) -> Tensor:
    """FOND's domain-weighted contrastive loss (Eq. 2).

    Args:
        projections: [N, D] or [N, views, D]. They are normalised here.
        labels: Integer class ids, [N]. A row with the label -100 is treated as deleted.
        domains: Integer domain ids, [N].
        temperature: A positive number, or a one-element tensor, which receives a gradient.
        alpha: The weight of a positive from another domain.
        beta: The weight of a negative from the anchor's own domain.
        reference: (projections [M, D], labels [M], domains [M]) of further candidates that are not anchors, such as a
            memory bank. The cost is N x (N + M).
        gather: Use the batch of all `torch.distributed` ranks together. `reference` is not gathered.
        backend: "kernel" requires the compiled kernel, "torch" uses `plain_xdom`, and "auto" chooses.

    Returns:
        The mean over the batch's rows, a scalar. An anchor without a positive adds 0, and counts in the divisor.
    """
    inputs = build_xdom_inputs(projections, labels, domains, temperature, alpha, beta, reference)
    gather = gather and is_distributed()
    if gather:
        rows = upcast_to_float32(inputs.projections)  # so that the ranks add their gradients in float32
        (rows, labels, domains), start, end = all_gather_rows(rows, inputs.labels, inputs.domains)
        rows = rows.to(projections.dtype)
        inputs = inputs._replace(projections=rows, labels=labels, domains=domains, anchor_start=start, anchor_end=end)
    is_fused = choose_xdom_backend(inputs.projections, backend) == "kernel"
    loss = XDOM_OP(inputs) if is_fused else _plain_xdom_op(*inputs)
    return all_reduce_sum(loss) if gather else loss


def choose_xdom_backend(projections: Tensor, backend: str = "auto") -> str:
    """Return the implementation that `xdom_loss` uses for `projections` [..., D]: "kernel" or "torch"."""
    prefer_kernel = not projections.is_cuda or projections.shape[-1] <= MAX_AUTO_CUDA_WIDTH
    return ops.choose_backend("xdom", projections, backend, prefer_kernel=prefer_kernel)


def anchors_without_positive(labels: Tensor) -> int:
    """Return how many of `labels` [N] occur once. Without reference rows, those anchors add 0 to `xdom_loss`."""
    _, counts = labels[labels != IGNORE_INDEX].unique(return_counts=True)
    return int((counts == 1).sum())


class FONDLoss(nn.Module):
    """FOND's objective (Eq. 1): task + lambda_xdom * xdom + lambda_fair * fair.

    Args:
        linked_classes: The indices of the classes that only one training domain holds. May be empty.
        temperature: As in `xdom_loss`. An `nn.Parameter` becomes a parameter of this module.
        alpha: As in `xdom_loss`.
        beta: As in `xdom_loss`.
        lambda_xdom: The weight of the contrastive term.
        lambda_fair: The weight of the fairness term.
        class_counts: Training row counts, [domains, classes]. They supply `linked_classes` if that is None, and enable
            a correction that is not in the paper: in training mode, log p(class | domain) is added to the logits.
        weight: Class weights, [classes], as in `nn.CrossEntropyLoss`. They apply to the task and fairness terms.
        label_smoothing: In [0, 1], as in `nn.CrossEntropyLoss`. It applies to the task and fairness terms.
        gather: As in `xdom_loss`, for all three terms.
        backend: As in `xdom_loss`.
    """

    linked_classes: Tensor
    log_prior: Tensor | None
    weight: Tensor | None

    def __init__(
        self,
        linked_classes: Iterable[int] | None = None,
        *,
        temperature: float | Tensor = DEFAULT_TEMPERATURE,
        alpha: float = 3.0,
        beta: float = 3.0,
        lambda_xdom: float = 1.0,
        lambda_fair: float = 1.0,
        class_counts: Any = None,
        weight: Any = None,
        label_smoothing: float = 0.0,
        gather: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        validation.check_temperature(temperature)
        validation.check_number("alpha", alpha)
        validation.check_number("beta", beta)
        validation.check_number("lambda_xdom", lambda_xdom, allow_zero=True)
        validation.check_number("lambda_fair", lambda_fair, allow_zero=True)
        validation.check_number("label_smoothing", label_smoothing, allow_zero=True, maximum=1)
        validation.check_backend(backend)
        self.temperature = temperature
        self.alpha = alpha
        self.beta = beta
        self.lambda_xdom = lambda_xdom
        self.lambda_fair = lambda_fair
        self.label_smoothing = label_smoothing
        self.gather = gather
        self.backend = backend

        counts = None if class_counts is None else validation.copy_to_cpu("class_counts", class_counts)
        log_prior = None if counts is None else compute_log_prior(counts)
        if linked_classes is None:
            if counts is None:
                raise ValueError("FONDLoss needs linked_classes (which may be empty) or class_counts, got neither")
            linked_classes = ((counts > 0).sum(0) == 1).nonzero().flatten().tolist()
        linked_indices = validation.parse_class_indices("linked_classes", linked_classes)
        self._min_class_count = max(linked_indices, default=0) + 1
        # CPU copies for `reset_parameters`. They are not buffers, so `to_empty` leaves them intact.
        self._initial_values = {
            "linked_classes": torch.tensor(linked_indices, dtype=torch.int64, device="cpu"),
            "log_prior": log_prior,
            "weight": None if weight is None else validation.parse_class_weights("weight", weight),
        }
        for name, value in self._initial_values.items():
            self.register_buffer(name, None if value is None else value.to(torch.get_default_device(), copy=True))
        if isinstance(temperature, nn.Parameter) and not temperature.is_meta:
            self._initial_values["temperature"] = validation.copy_to_cpu("temperature", temperature)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Restore the buffers and a learned temperature to their initial values, for example after `to_empty`."""
        for name, value in self._initial_values.items():
            if value is not None:
                getattr(self, name).copy_(value)
        if isinstance(self.temperature, nn.Parameter) and "temperature" not in self._initial_values:
            self.temperature.fill_(DEFAULT_TEMPERATURE)
            warnings.warn(
                f"temperature was reset to {DEFAULT_TEMPERATURE}, because its initial value is unknown: to keep "
                "another value under the meta device, create the parameter with device='cpu'",
                stacklevel=3,
            )

    def forward(
        self,
        logits: Tensor,
        projections: Tensor,
        labels: Tensor,
        domains: Tensor,
        *,
        reference: Reference | None = None,
        return_terms: bool = False,
    ) -> Any:
        """Compute Eq. 1 and its gradients in one fused call.

        Args:
            logits: [N, classes] or [N, views, classes].
            projections: [N, D] or [N, views, D].
            labels: Class indices, [N]. A row with the label -100 is treated as deleted.
            domains: Integer domain ids, [N]. With `class_counts`, in training mode, they index its rows.
            reference: Further candidates for the contrastive term, as in `xdom_loss`.
            return_terms: Also return the unweighted terms, detached, for logging.

        Returns:
            The scalar loss, or (loss, `Terms`) with `return_terms`.
        """
        inputs = build_xdom_inputs(projections, labels, domains, self.temperature, self.alpha, self.beta, reference)
        logit_rows = validation.validate_and_flatten_views("logits", logits)
        use_unfused_path = (
            (self.gather and is_distributed())
            or logits.shape[:-1] != projections.shape[:-1]
            or logits.device != projections.device
            or logits.dtype == torch.float64
            or choose_xdom_backend(projections, self.backend) == "torch"
        )
        if use_unfused_path:
            terms = self.terms(logits, projections, labels, domains, reference=reference)
            loss = terms.total(self.lambda_xdom, self.lambda_fair)
            return (loss, Terms(*(term.detach() for term in terms))) if return_terms else loss

        tables = self._get_class_tables(logit_rows)
        output = FOND_OP(
            (logit_rows, *inputs, *tables, self.label_smoothing, self.lambda_xdom, self.lambda_fair), return_terms
        )
        loss = output[0] if return_terms else output
        if validation.can_read_values(loss) and math.isnan(loss.item()):
            self._check_id_ranges(inputs.labels, inputs.domains, logit_rows.shape[1])
        return (loss, Terms(*output[1].unbind())) if return_terms else loss

    def terms(
        self,
        logits: Tensor,
        projections: Tensor,
        labels: Tensor,
        domains: Tensor,
        *,
        reference: Reference | None = None,
    ) -> Terms:
        """Compute the three terms separately, each with its own gradient. The arguments are those of `forward`."""
        logit_rows = validation.validate_and_flatten_views("logits", logits)
        row_labels = validation.validate_and_repeat_ids("labels", labels, "logits", logits)
        row_domains = validation.validate_and_repeat_ids("domains", domains, "logits", logits)
        tables = self._get_class_tables(logit_rows)
        self._check_id_ranges(row_labels, row_domains, logit_rows.shape[1])
        gather = self.gather and is_distributed()
        task, fair = plain_task_and_fair(logit_rows, row_labels, row_domains, *tables, self.label_smoothing, gather)
        xdom = xdom_loss(
            projections,
            labels,
            domains,
            temperature=self.temperature,
            alpha=self.alpha,
            beta=self.beta,
            reference=reference,
            gather=gather,
            backend=self.backend,
        )
        return Terms(task, xdom, fair)

    def _get_class_tables(self, logits: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the linked classes, the log-prior and the class weights, on the device of `logits` [N, classes]."""
        class_count = logits.shape[1]
        if class_count < self._min_class_count:
            raise ValueError(f"linked class {self._min_class_count - 1} is outside the {class_count} classes of logits")
        linked_classes = self.linked_classes
        if linked_classes.device != logits.device:
            linked_classes = linked_classes.to(logits.device, non_blocking=logits.is_cuda)
        log_prior = validation.match_class_table("class_counts", self.log_prior, logits) if self.training else None
        return linked_classes, log_prior, validation.match_class_table("weight", self.weight, logits)

    def _check_id_ranges(self, labels: Tensor, domains: Tensor, class_count: int) -> None:
        is_kept = labels != IGNORE_INDEX
        validation.check_index_range("labels", labels.where(is_kept, 0), class_count, "classes of logits")
        if self.training and self.log_prior is not None:
            validation.check_index_range(
                "domains", domains.where(is_kept, 0), len(self.log_prior), "rows of class_counts"
            )

    def extra_repr(self) -> str:
        names = ("alpha", "beta", "lambda_xdom", "lambda_fair", "label_smoothing", "gather", "backend")
        temperature = "tensor" if isinstance(self.temperature, Tensor) else self.temperature
        return ", ".join([f"temperature={temperature}", *(f"{name}={getattr(self, name)!r}" for name in names)])


class FOND(Method):
    """Algorithm 1. The ablations FOND\\F, FOND\\FB and FOND\\FBA are settings of it. The arguments are `Method`'s."""

    @dataclass(frozen=True)
    class Config(GeneralizationConfig):
        """The options of `FONDLoss`. As in the authors' code, `lambda_xdom` is multiplied by temperature / 0.07."""

        temperature: float = DEFAULT_TEMPERATURE
        alpha: float = 3.0
        beta: float = 3.0
        lambda_xdom: float = 1.0
        lambda_fair: float = 1.0

        @classmethod
        def sample_search_space(cls, trial: SearchTrial) -> Settings:
            return super().sample_search_space(trial) | {
                "lambda_xdom": trial.sample_log_uniform("lambda_xdom", -1, 3),
                "lambda_fair": trial.sample_log_uniform("lambda_fair", -1, 3),
                "alpha": trial.sample_log_uniform("alpha", 0, 1),
                "beta": trial.sample_log_uniform("beta", 0, 1),
                "temperature": DEFAULT_TEMPERATURE * trial.sample_uniform("temperature", 0.75, 1.25),
            }

    PROJECTION_WIDTH = 256
    supports_sample_weight = True
    config: Config

    def __init__(self, encoder: nn.Module, width: int, spec: Spec, config: Config) -> None:
        super().__init__(encoder, width, spec, config)
        self.projector = build_mlp(width, width, self.PROJECTION_WIDTH)
        for parameter in self.projector.parameters():
            if parameter.dim() == 2:
                nn.init.xavier_uniform_(parameter)
            else:
                nn.init.zeros_(parameter)
        self.criterion = FONDLoss(
            spec.is_linked_class.nonzero().flatten(),
            temperature=config.temperature,
            alpha=config.alpha,
            beta=config.beta,
            lambda_xdom=config.lambda_xdom * config.temperature / DEFAULT_TEMPERATURE,
            lambda_fair=config.lambda_fair,
            backend=config.backend,
        )

    def loss(self, batch: Batch) -> Tensor:
        features = self.encode(batch.x, batch.domain)
        logits = self.classify(features, batch.domain).flatten(0, 1)
        projections = self.projector(features).flatten(0, 1)
        return self.criterion(logits, projections, batch.y.flatten(), batch.domain.flatten())

    def get_loss_backend(self) -> str | None:
        empty_projections = next(self.projector.parameters()).new_empty(0, self.PROJECTION_WIDTH)
        return choose_xdom_backend(empty_projections, self.config.backend)


def _plain_xdom_op(*values: Any) -> Tensor:
    """The equations with the parameters of `XDOM_SCHEMA`."""
    inputs = XdomInputs(*values)
    temperature = inputs.temperature if inputs.temperature_tensor is None else inputs.temperature_tensor
    rows = (inputs.projections, inputs.labels, inputs.domains)
    anchors = (inputs.anchor_start, inputs.anchor_end)
    return plain_xdom(*rows, temperature, inputs.alpha, inputs.beta, *anchors, inputs.get_reference())


def _plain_fond_op(logits: Tensor, *values: Any) -> tuple[Tensor, Tensor]:
    """The equations with the parameters of `FOND_SCHEMA`."""
    *xdom_values, linked_classes, log_prior, weight, label_smoothing, lambda_xdom, lambda_fair = values
    inputs = XdomInputs(*xdom_values)
    tables = (linked_classes, log_prior, weight)
    task, fair = plain_task_and_fair(logits, inputs.labels, inputs.domains, *tables, label_smoothing)
    terms = Terms(task, _plain_xdom_op(*inputs), fair)
    return terms.total(lambda_xdom, lambda_fair), torch.stack(terms)


XDOM_OP = ops.register("xdom", XDOM_SCHEMA, _plain_xdom_op, samples.generate_xdom_inputs, gradients=3)
FOND_OP = ops.register(
    "fond", FOND_SCHEMA, _plain_fond_op, samples.generate_fond_inputs, gradients=4, library="xdom", term_count=3
)
