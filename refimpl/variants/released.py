"""What the TSDA authors' program computes, gradient leaks included. docs/departures.md compares it with the paper."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import ops
from ..game import identify_domain, select_domain_submatrix
from ..method import BaseConfig, Batch, Method, Spec
from ..method.networks import build_mlp
from ..method.optimizers import build_adam, set_learning_rate
from ..tsda import taxonomist_loss

LR_DECAY_PER_EPOCH = 0.5 ** (1 / 100)


class TwoBranchMLP(nn.Module):
    """Passes two inputs through a branch each, then their concatenation through a trunk.

    Args:
        first_dim: The width of the first input.
        second_dim: The width of the second input.
        width: The width of each branch.
        trunk_widths: The output widths of the trunk's layers.
    """

    def __init__(self, first_dim: int, second_dim: int, width: int, trunk_widths: Sequence[int]) -> None:
        super().__init__()
        self.first = build_mlp(first_dim, width, last_relu=True)
        self.second = build_mlp(second_dim, width, width, last_relu=True)
        self.trunk = build_mlp(2 * width, *trunk_widths)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Combine `first` [blocks, n, first_dim] with `second` [blocks, n or 1, second_dim]."""
        return self.trunk(torch.cat(torch.broadcast_tensors(self.first(first), self.second(second)), -1))


@dataclass(frozen=True)
class ReleasedSpec(Spec):
    """Adds `embedding`, [domain_count, 2], for the authors' data files that come with one."""

    embedding: Tensor | None = None


class ReleasedTSDA(Method):
    """The authors' networks and update. The arguments are those of `Method`.

    Attributes:
        steps_per_epoch: The interval of the learning-rate decay, which `ReleasedTask` sets from its sampler.
    """

    @dataclass(frozen=True)
    class Config(BaseConfig):
        """The defaults are the authors' settings for DT-14."""

        steps: int = 1200
        batch_size: int = 13
        width: int = 512
        lambda_f: float = 0.7464056595  # the weights of the predictor's, discriminator's and taxonomist's losses
        lambda_d: float = 0.6378050517
        lambda_t: float = 4.383769844e-5
        lambda_c: float = 1.0  # the weight of the compactness loss
        lr: float = 1.925979868e-4
        lr_d: float = 7.891014925e-4  # the learning rates of the discriminator, the taxonomist and the embedder
        lr_t: float = 3.957124762e-4
        lr_g: float = 1e-4
        real_networks: bool = False  # the architectures used on ImageNet and CUB
        similarity: bool = False  # fit 1 - distance, as on the toy sets
        toy_sampling: bool = False  # drop half of the rows, and shuffle all domains with one permutation
        standardize: bool = True

    spec_type = ReleasedSpec
    config: Config
    target_matrix: Tensor
    embedding: Tensor | None

    def __init__(self, encoder: nn.Module, width: int, spec: ReleasedSpec, config: Config) -> None:
        if spec.distances is None:
            raise ValueError("adaptation needs a taxonomy of the domains: pass --taxonomy TREE.nwk")
        hidden = config.width
        super().__init__(encoder, hidden, spec, config)
        self.steps_per_epoch = config.steps
        self.register_buffer("target_matrix", rescale_distances(spec.distances, config.similarity), persistent=False)
        self.register_buffer("embedding", spec.embedding, persistent=False)
        self.embedder = build_mlp(spec.domain_count, hidden, 2) if spec.embedding is None else None
        if config.real_networks:
            self.join = TwoBranchMLP(width, 2, hidden, [2 * hidden, hidden])
            self.classifier = build_mlp(hidden, hidden, hidden, spec.class_count)
            self.discriminator = build_mlp(*[hidden] * 8, spec.domain_count, last_relu=True)
        else:
            self.join = TwoBranchMLP(width, 2, hidden, [2 * hidden, 2 * hidden, 2 * hidden, hidden])
            self.classifier = build_mlp(hidden, hidden, spec.class_count)
            self.discriminator = build_mlp(*[hidden] * 6, spec.domain_count)
        self.taxonomist = build_mlp(*[hidden] * 6, 2)
        self._initialize_weights()

    def _initialize_weights(self) -> None:
        input_layers = [self.join.first[0], self.join.second[0]]
        if self.embedder is not None:
            input_layers.append(self.embedder[0])
        # A network narrower than the authors' needs larger hidden weights, or its activations vanish.
        authors_width = 4096 if self.config.real_networks else 512
        hidden_std = 0.01 * math.sqrt(authors_width / self.config.width)
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Linear) and not name.startswith("encoder"):
                nn.init.normal_(layer.weight, std=0.01 if layer in input_layers else hidden_std)
                nn.init.zeros_(layer.bias)

    def embed_domains(self, domain: Tensor) -> Tensor:
        """Map domain indices [...] to embeddings [..., 2]: the data's own if it has them, or else learned ones."""
        if self.embedder is None:
            assert self.embedding is not None
            return self.embedding[domain]
        one_hot = domain[..., None] == torch.arange(self.spec.domain_count, device=domain.device)
        return self.embedder(one_hot.to(self.target_matrix.dtype))

    def encode(self, x: Tensor, domain: Tensor) -> Tensor:
        return self.join(self.encoder(x), self.embed_domains(domain[:, :1]))

    def predict_unseen_domain(self, x: Tensor, path: Sequence[str] | None = None) -> Tensor:
        raise ValueError(
            "TSDA (released) has no embedding for a domain that training never saw: "
            "train again with that domain's unlabelled rows, or use tsda or tsda+"
        )

    def step(self, batch: Batch) -> dict[str, Tensor]:
        config = self.config
        target_matrix = select_domain_submatrix(self.target_matrix, batch)
        z = self.embed_domains(batch.domain[:, 0])
        z_leaf = z.detach().requires_grad_(self.embedder is not None)
        e = self.join(self.encoder(batch.x), z_leaf[:, None])

        # Each head reads its own copy of e, so it is differentiated once and the leaks are sums of the gradients.
        predictor_input, discriminator_input, taxonomist_input = (e.detach().requires_grad_() for _ in range(3))
        label_probability = self.classifier(predictor_input[: len(batch.y)]).softmax(-1).gather(-1, batch.y[..., None])
        losses = {
            "predictor": -(label_probability + 1e-4).log().mean(),
            "compactness": (predictor_input - predictor_input.mean(1, keepdim=True)).square().mean(),
            "discriminator": identify_domain(self.discriminator(discriminator_input), batch.domain),
            "taxonomist": self._compute_taxonomist_loss(taxonomist_input, target_matrix),
        }

        self.zero_grad()
        # The encoder's objective leaks into both heads, which scales their gradients.
        discriminator_scale = 1 - config.lambda_d
        taxonomist_scale = 1 + config.lambda_t
        _backward_scaled(losses["discriminator"], self.discriminator, discriminator_scale)
        _backward_scaled(losses["taxonomist"], self.taxonomist, taxonomist_scale)
        (config.lambda_f * losses["predictor"] + config.lambda_c * losses["compactness"]).backward()
        grad_f, grad_d, grad_t = map(_get_gradient, (predictor_input, discriminator_input, taxonomist_input))
        if self.embedder is not None:
            grad_e = grad_f + discriminator_scale * grad_d + taxonomist_scale * grad_t
            (grad_z,) = torch.autograd.grad(e, z_leaf, grad_e, retain_graph=True)
            losses["embedding"] = compute_embedding_loss(z, target_matrix)
            (losses["embedding"] + (z * grad_z).sum()).backward()
        e.backward(grad_f - config.lambda_d * grad_d + config.lambda_t * grad_t, inputs=self._get_encoder_parameters())
        for optimizer in self.optimizers:
            optimizer.step()
        self._step_schedules()
        return {name: loss.detach() for name, loss in losses.items()}

    def _compute_taxonomist_loss(self, e: Tensor, target_matrix: Tensor) -> Tensor:
        """Return the released L_t, which pairs only the rows at the same position of their blocks."""
        block, position = torch.cartesian_prod(*(torch.arange(size, device=e.device) for size in e.shape[:2])).T
        points = self.taxonomist(e).flatten(0, 1)
        return taxonomist_loss(
            points, block, target_matrix, relative=True, groups=position, backend=self.config.backend
        )

    def get_loss_backend(self) -> str:
        return ops.choose_backend("taxonomist", self.target_matrix.new_empty(0, 2), self.config.backend)

    def _get_encoder_parameters(self) -> list[nn.Parameter]:
        return [weight for weight in (*self.encoder.parameters(), *self.join.parameters()) if weight.requires_grad]

    def _step_schedules(self) -> None:
        """Set the next step's learning rates, which decay after each epoch."""
        for optimizer in self.optimizers:
            (group,) = optimizer.param_groups
            epoch = optimizer.state[group["params"][0]]["step"] // self.steps_per_epoch
            if not epoch.is_mps:  # which has no float64
                epoch = epoch.double()
            set_learning_rate(group, group["initial_lr"] * group["decay_per_epoch"] ** epoch)

    @functools.cached_property
    def optimizers(self) -> list[Optimizer]:
        config = self.config

        def build_optimizer(parameters: Iterable[Tensor], lr: float, decay: float = LR_DECAY_PER_EPOCH) -> Optimizer:
            optimizer = build_adam(parameters, lr, config.weight_decay)
            optimizer.param_groups[0].update(initial_lr=lr, decay_per_epoch=decay)
            return optimizer

        optimizers = [
            build_optimizer([*self._get_encoder_parameters(), *self.classifier.parameters()], config.lr),
            build_optimizer(self.discriminator.parameters(), config.lr_d),
        ]
        if self.embedder is None:
            return [*optimizers, build_optimizer(self.taxonomist.parameters(), config.lr_t, decay=1.0)]
        return [
            *optimizers,
            build_optimizer(self.taxonomist.parameters(), config.lr_t),
            build_optimizer(self.embedder.parameters(), config.lr_g),
        ]


def _backward_scaled(loss: Tensor, head: nn.Module, scale: float) -> None:
    """Backpropagate `loss`, and multiply the gradients of `head`, but not that of its input, by `scale`."""
    loss.backward()
    for parameter in head.parameters():
        _get_gradient(parameter).mul_(scale)


def _get_gradient(tensor: Tensor) -> Tensor:
    assert tensor.grad is not None
    return tensor.grad


def rescale_distances(distances: Tensor, similarity: bool) -> Tensor:
    """Rescale `distances` [domains, domains] so that the smallest is 0 and the largest 1, or the reverse."""
    min_distance = distances.clone().fill_diagonal_(math.inf).min()
    distance_range = distances.max() - min_distance
    scaled = (distances - min_distance) / distance_range if distance_range > 0 else torch.ones_like(distances)
    return (1 - scaled if similarity else scaled).fill_diagonal_(0)


def compute_embedding_loss(z: Tensor, target_matrix: Tensor) -> Tensor:
    """Return the released L_g: the norm of the elementwise product of two rows of `z` should be their matrix entry."""
    errors = ((z[:, None] * z).square().sum(2) + 1e-10).sqrt() - target_matrix
    return errors.square().triu(1).sum() / math.comb(len(z), 2)


_TOY = {"similarity": True, "toy_sampling": True}
_TUNED = {"lambda_f": 0.7786359421, "lambda_d": 0.2488505602, "lambda_t": 0.5947952944, "lr_d": 1e-5, "lr_t": 1e-4}
_REAL = _TUNED | {"lr": 1e-5, "batch_size": 5, "width": 4096, "real_networks": True, "standardize": False}
# The authors' settings for each of their data sets, where they differ from the defaults of the config.
BENCHMARK_SETTINGS: dict[str, Mapping[str, float]] = {
    "dt14": _TOY,
    "dt40": _TOY | _TUNED | {"lr": 3e-5, "batch_size": 10, "steps": 1500},
    "imagenet-dt": _REAL | {"steps": 1500},
    "cub-dt": _REAL | {"steps": 3600, "lambda_d": 0.5},
}
