"""What TSDA's theorems say of our losses, on cases small enough to be exact, and what Eq. 1 cannot decide."""

import math

import pytest
import torch
from helpers import assert_close
from torch import nn

from refimpl.baselines import DANN
from refimpl.common import papers
from refimpl.data.synthetic import generate_toy_dataset
from refimpl.game import identify_domain
from refimpl.method import Batch, Spec, cross_entropy
from refimpl.taxonomy import Taxonomy
from refimpl.tsda import TSDA, taxonomist_loss


def compute_distances(newick):
    edge_counts = Taxonomy.from_newick(newick).distances().double()
    return edge_counts / edge_counts.max()


def compute_mutual_information(p):
    return (p * (p / p.mean(0)).log()).sum(1).mean()


def test_the_best_discriminator_leaves_log_n_minus_the_information():
    counts = torch.tensor([[4, 1, 1], [1, 2, 3]])
    p = counts.double() / 6
    e = torch.stack([torch.repeat_interleave(row) for row in counts])
    assert_close(
        identify_domain(p.log().T[e], torch.arange(2)[:, None].expand(2, 6)),
        math.log(2) - compute_mutual_information(p),
        1e-12,
    )


@pytest.mark.parametrize("newick", ["(a,b,c,d,e);", *(tree.newick for tree in papers.TREES.values())])
def test_4_1_alignment_satisfies_the_taxonomist_only_on_a_flat_tree(newick):
    """When all domains have the same points, L_t is the variance of the distances plus what a flat tree leaves."""
    matrix = compute_distances(newick)
    count = len(matrix)
    off_diagonal = matrix[matrix > 0]
    points = torch.randn(5, 2).double().repeat(count, 1)
    domains = torch.arange(count).repeat_interleave(5)
    excess = taxonomist_loss(points, domains, matrix) - taxonomist_loss(
        points, domains, off_diagonal.mean() * (matrix > 0)
    )
    assert_close(excess, off_diagonal.var(correction=0), 1e-9, 1e-12)
    assert (excess < 1e-12) == (newick == "(a,b,c,d,e);")


def test_corollary_4_1_a_planar_taxonomist_is_constant_on_three_domains_at_most():
    def minimize_loss(domains):
        points = torch.randn(domains, 2, dtype=torch.float64, requires_grad=True)
        for _ in range(200):
            loss = taxonomist_loss(points, torch.arange(domains), 1 - torch.eye(domains))
            points = points - 0.5 * torch.autograd.grad(loss, points)[0]
        return loss

    assert minimize_loss(3) < 1e-8 < 0.01 < minimize_loss(4)


def test_corollary_4_1_without_the_taxonomist_the_game_is_dann():
    spec = Spec(torch.ones(2, 2), compute_distances("((a,b),(c,d));"))
    batch = Batch(torch.randn(4, 6, 3), torch.randint(2, (2, 6)), torch.arange(4)[:, None].expand(4, 6))
    dann = DANN(nn.Identity(), 3, spec, DANN.Config(steps=1))
    without_taxonomist, with_taxonomist = (
        TSDA(nn.Identity(), 3, spec, TSDA.Config(steps=1, lambda_t=weight)) for weight in (0.0, 1.0)
    )
    for game in (without_taxonomist, with_taxonomist):
        game.load_state_dict(dann.state_dict(), strict=False)
    for game in (without_taxonomist, with_taxonomist, dann):
        torch.manual_seed(0)
        game.step(batch)
    for name, parameter in dann.named_parameters():
        assert_close(without_taxonomist.get_parameter(name).grad, parameter.grad, 1e-6)
        assert torch.allclose(with_taxonomist.get_parameter(name).grad, parameter.grad) != name.startswith("join")


def test_4_2_giving_up_alignment_pays_only_if_lambda_t_exceeds_lambda_d():
    """Eq. 1 for an encoder that hides the domain and for one that reveals it, each before its best discriminator."""
    matrix = compute_distances("((a,b),c);")
    batch = Batch(None, None, torch.arange(3)[:, None])
    triangle = torch.tensor([[-1, 0], [1, 0], [0, math.sqrt(8)]]) / 3  # at exactly the tree's distances

    def compute_objective(ratio, logits, points):
        game = TSDA(nn.Identity(), 1, Spec(torch.ones(1, 2), matrix), TSDA.Config(lambda_d=1.0, lambda_t=ratio))
        game.discriminator.forward = lambda _: logits[:, None]
        game.taxonomist.forward = lambda _: points[:, None]
        return game.play(torch.zeros(3, 1, 1), None, batch)[1]

    aligned = (torch.zeros(3, 3), torch.zeros(3, 2))
    separated = (40 * torch.eye(3), triangle)
    assert compute_objective(1.0, *aligned) < compute_objective(1.0, *separated)
    variance = float(matrix[matrix > 0].var(correction=0))
    ratio = 1.01 * math.log(3) / variance
    assert compute_objective(ratio, *separated) < ratio * variance - math.log(
        3
    )  # which no aligned encoder beats, by Theorem 4.1


def test_eq_1_cannot_tell_a_toy_target_from_its_mirror_image():
    """Our encoder can swap one target's classes and leave every term of Eq. 1 as it was."""
    data = generate_toy_dataset("dt14")
    target = 4
    half = data.x.view(14, 100, 2)[:, :10]
    y = (torch.arange(20) // 10).expand(14, 20)
    batch = Batch(torch.cat([half, -half], 1), y[:4], torch.arange(14)[:, None].expand(14, 20))
    game = TSDA(nn.Identity(), 2, Spec(torch.ones(4, 2), data.distances), TSDA.Config(steps=30, lambda_d=0.1))
    for _ in range(30):
        game.step(batch)

    @torch.no_grad()
    def evaluate_game():
        e = game.eval().encode(batch.x, batch.domain)
        logits = game.classifier(e)
        terms = [cross_entropy(logits, batch.y).mean(), *game.play(e, logits, batch)]
        return torch.stack(terms), (logits.argmax(-1) == y)[target].float().mean()

    terms, accuracy = evaluate_game()
    # Negating the scale and making up for the bias turns the target's f(x) into f(-x). The embeddings are
    # linearly independent, so one change of the weights does that to this domain alone.
    join = game.join
    z = game.embedding * game.join.embedding_gain
    scale = 1 + join.modulation(z[target]).chunk(2)[0]
    join.modulation.weight.data += torch.cat([-2 * scale, 2 * scale * join.first.bias]).outer(z.inverse()[:, target])
    mirrored_terms, mirrored_accuracy = evaluate_game()
    assert_close(mirrored_terms, terms, 1e-5)
    assert accuracy >= 0.9 and mirrored_accuracy <= 0.1
