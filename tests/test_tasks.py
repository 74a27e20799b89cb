"""Splits, sampling, inference batches and scores."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sklearn_metrics

from refimpl import runs
from refimpl.data import tabular
from refimpl.model import Model
from refimpl.training import metrics
from refimpl.training.inputs import InputLoader
from refimpl.training.tasks import GeneralizationTask

CPU = torch.device("cpu")


def resolve(run):
    return runs.resolve_run(run, runs.DatasetCache("data").load(run))


def build_indexed_task(method, y, domains, sample_weight=None, **options):
    """Return a task whose single feature is the row's index."""
    x = np.arange(len(y), dtype=np.float32)[:, None]
    data = tabular.from_memory(x, y, domains, sample_weight=sample_weight)
    resolved = runs.resolve_run(runs.Run(method, "in memory", **options), data)
    return resolved.build_task(dataclasses.replace(resolved.data, x=resolved.data.x.float()))


def count_drawn_rows(task, step_count):
    """Return how often each row appears with its label, and how often without."""
    counts = torch.zeros(2, len(task.data.y))
    for step in range(step_count):
        batch = task.sampler.sample_batch(step)
        rows = torch.searchsorted(task.data.x[:, 0].contiguous(), batch.x[..., 0].contiguous())
        assert torch.equal(batch.y, task.split.y[rows[: len(batch.y)]])
        for kind_counts, blocks in zip(counts, rows.tensor_split([len(batch.y)]), strict=True):
            kind_counts += blocks.flatten().bincount(minlength=len(kind_counts))
    return counts


def test_paper_split_and_its_validation_score():
    task = resolve(runs.Run("erm", "shapes", ["noisy"], image_size=8)).build_task()
    split = task.split
    groups = split.validation_rows + split.training_rows + split.test_rows
    assert split.spec.is_linked_class.nonzero().flatten().tolist() == [1, 6]
    assert [len(rows) for rows in groups] == [80] * 3 + [320] * 3 + [560]
    assert len(torch.cat(groups).unique()) == 1760
    assert task.validate_method(lambda x, _: torch.eye(7)[1].expand(*x.shape[:2], 7)) == 50  # one of two linked classes
    assert "circle" in next(line for line in task.describe_roles().splitlines() if line.endswith("linked"))


@pytest.mark.parametrize(("split", "expected_step"), [("high", 1), (None, 2)])
def test_tie_between_checkpoints_goes_to_the_earliest_only_in_the_paper_protocol(split, expected_step, monkeypatch):
    scores = iter([1.0, 5.0, 5.0, 2.0])
    monkeypatch.setattr(GeneralizationTask, "validate_method", lambda *_: next(scores))
    resolved = resolve(runs.Run("erm", "shapes", image_size=8, settings={"steps": 4, "eval_every": 1}))
    resolved = dataclasses.replace(resolved, roles=resolved.roles._replace(split=split))
    assert runs.fit_run(resolved, CPU)[0]["selected"] == {"step": expected_step, "validation": 5.0}


@pytest.mark.parametrize("name", ["fond", "cad", "grda", "tsda", "tsda-released"])
def test_batch_is_bounded_and_every_domain_is_drawn(name, tmp_path):
    domain = np.arange(1500) // 5
    x = np.c_[domain, domain % 7]
    np.savez(tmp_path / "rows.npz", x=x, y=np.arange(1500) % 2, domain=domain, sources=range(100))
    resolved = resolve(runs.Run(name, str(tmp_path / "rows.npz"), settings={"width": 8}))
    task = resolved.build_task(dataclasses.replace(resolved.data, x=torch.tensor(x, dtype=torch.float32)))
    batches = [task.sampler.sample_batch(step) for step in range(40)]
    for batch in batches:
        assert len(batch.y) == 32
        assert len(batch.x) <= 96
        assert batch.domain[:32].max() < 100
        assert torch.equal(batch.x[..., 0].long(), batch.domain)
    assert len(torch.cat([batch.domain[:, 0] for batch in batches]).unique()) == len(task.split.training_rows)
    assert all(loss.isfinite() for loss in runs.prepare_run(resolved, CPU).method.step(batches[0]).values())


def test_every_row_of_unequal_domains_is_drawn_and_target_rows_have_no_label():
    task = build_indexed_task("tsda", [0, 1] * 20, ["a"] * 3 + ["b"] * 27 + ["c"] * 10, targets=["c"])
    labelled_counts, unlabelled_counts = count_drawn_rows(task, 30)
    assert (labelled_counts > 0).tolist() == [True] * 30 + [False] * 10
    assert (unlabelled_counts > 0).tolist() == [False] * 30 + [True] * 10


@pytest.mark.parametrize("name", ["tsda", "tsda-released"])
def test_label_in_a_partly_labelled_domain_weighs_as_one_row(name):
    y = ["x", "y"] * 20 + ["x"] + [None] * 19
    task = build_indexed_task(name, y, np.repeat(["a", "b", "c"], 20))
    labelled_counts, unlabelled_counts = count_drawn_rows(task, 1000)
    assert float(labelled_counts[40] / labelled_counts[:40].mean()) == pytest.approx(1, abs=0.35)
    assert labelled_counts[41:].sum() == 0
    assert (unlabelled_counts[41:] > 0).all()
    full_batch = task.get_full_batch()
    assert full_batch.is_labelled.tolist() == [True] * 41 + [False] * 19
    assert full_batch.domain.tolist() == [0] * 20 + [1] * 20 + [2] * 20
    assert "partly labelled, and adapted to: 'c'" in task.describe_roles()


def test_rows_are_drawn_in_proportion_to_their_weights():
    weights = [1, 3, 0, 4] * 2 + [0, 0]
    task = build_indexed_task("dann", ["x", "y", "z", "x"] * 2 + ["z", "z"], list("aaaabbbbcc"), weights, targets=["b"])
    counts = count_drawn_rows(task, 500).sum(0)
    assert (counts / counts.sum() * 16).tolist() == pytest.approx([1, 3, 4] * 2, rel=0.1)
    assert task.split.domains == ["a", "b"]
    assert task.split.spec.class_counts.tolist() == [[2, 1]]
    assert task.get_full_batch().sample_weight.tolist() == [1, 3, 4] * 2
    repeated = np.repeat(np.arange(10.0), weights)
    assert [float(moment) for moment in task.compute_feature_moments()] == pytest.approx(
        [repeated.mean(), repeated.std()]
    )


@pytest.mark.parametrize("name", ["erm", "dann", "linear"])
def test_rows_of_weight_zero_have_no_effect(name):
    rng = np.random.default_rng(0)
    y = np.r_[rng.integers(2, size=60), [2] * 20]
    x = np.r_[y[:60, None] + rng.normal(size=(60, 2)), rng.normal(50, 9, size=(20, 2))]
    domains = np.tile(["a", "b"], 40)
    probabilities = []
    for row_count in (60, 80):
        weights = np.arange(row_count) < 60
        data = tabular.from_memory(x[:row_count], y[:row_count], domains[:row_count], sample_weight=weights * 2.0)
        _, saved = runs.fit_run(runs.resolve_run(runs.Run(name, "in memory", settings={"steps": 5}), data), CPU)
        probabilities.append(Model(saved).predict(x[:60], domains[:60]).probabilities)
    assert torch.equal(*probabilities)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_validation_score_is_weighted_as_in_scikit_learn(task):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=200)
    x = y[:, None] + rng.normal(size=(200, 2))
    weights = rng.exponential(size=200) ** 2
    data = tabular.from_memory(x, y, np.arange(200) % 2, task=task, sample_weight=weights)
    resolved = runs.resolve_run(runs.Run("erm", "in memory", settings={"steps": 20}), data)
    record, saved = runs.fit_run(resolved, CPU)
    rows = torch.cat(resolved.build_task().split.validation_rows).numpy()
    predictions = Model(saved).predict(x[rows])
    if task == "regression":
        expected = sklearn_metrics.r2_score(y[rows], predictions.values.numpy(), sample_weight=weights[rows])
    else:
        predicted = predictions.probabilities.argmax(1).numpy()
        expected = 100 * sklearn_metrics.balanced_accuracy_score(y[rows], predicted, sample_weight=weights[rows])
    assert record["selected"]["validation"] == pytest.approx(expected, abs=1e-3)


def test_target_skew_subsamples_only_the_scored_targets():
    options = {"targets": ["b", "c"], "unscored": ["c"], "target_skew": True}
    split = build_indexed_task("dann", [0, 1, 2] * 900, np.repeat(["a", "b", "c"], 900), **options).split
    counts = [split.y[rows].bincount().tolist() for rows in split.training_rows[:2]]
    assert counts[0] == [300] * 3
    assert max(counts[1]) == 300
    assert 15 < min(counts[1]) < 250
    assert len(split.training_rows[2]) == 900


def test_small_domains_share_inference_batches_and_rows_keep_their_order():
    groups = list(torch.randperm(9000).split([4, 5] * 500 + [4500]))
    loader = InputLoader(torch.arange(9000.0)[:, None], CPU)
    batch_sizes = []

    def pair_with_domain(batch):
        batch_sizes.append(batch.rows.numel())
        return torch.stack([batch.x[..., 0].long(), batch.domain], -1)

    outputs = loader.map_rows(pair_with_domain, groups, range(len(groups)))
    assert torch.equal(outputs[:, 0], torch.cat(groups))
    assert torch.equal(outputs[:, 1].bincount(), torch.tensor([len(rows) for rows in groups]))
    assert sorted(batch_sizes) == [404, 2000, 2500, 4096]


@pytest.mark.parametrize(("image_size", "expected"), [(32, 256), (224, 256), (384, 80), (1024, 8)])
def test_image_batches_on_a_gpu_are_large_and_hold_whole_groups_of_arm(image_size, expected):
    assert InputLoader(torch.empty(0), torch.device("cuda"), image_size).get_batch_size() == expected


def test_scores_match_a_hand_computation():
    y, predicted, domain = torch.tensor([[0, 0, 0, 1, 0, 1], [0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 1, 1]])
    result = metrics.EvaluationResult(predicted, torch.zeros(6), y, domain, torch.ones(6))
    assert metrics.map_to_percent("abc", result.compute_recall(3)) == {"a": 50, "b": 100, "c": None}
    assert result.compute_domain_accuracy(2).tolist() == [0.75, 0.5]
    assert result.compute_domain_mean_recall(2, 3).tolist() == pytest.approx([5 / 6, 0.5])
    assert result.count_confusions("abc", "")["counts"] == {"a": {"a": 2, "b": 2}, "b": {"b": 2}}
    expected_error = 50 * math.sqrt(3 / 64 + 1 / 8)
    assert metrics.compute_sampling_error(result.is_correct, domain) == pytest.approx(expected_error, abs=1e-3)


@pytest.mark.parametrize("name", ["erm", "dann"])
def test_brier_score_and_balanced_accuracy_match_scikit_learn(name):
    rng = np.random.default_rng(0)
    domains = np.repeat(["a", "b", "c", "d"], 50)
    y = rng.choice(3, 200, p=[0.6, 0.3, 0.1])
    y[-3:] = 3  # a class that no source holds
    x = y[:, None] + rng.normal(size=(200, 2))
    run = runs.Run(name, "in memory", ["c", "d"], settings={"steps": 30})
    record, saved = runs.fit_run(runs.resolve_run(run, tabular.from_memory(x, y, domains)), CPU)
    probabilities = np.pad(Model(saved).predict(x[100:], domains[100:]).probabilities.numpy(), [(0, 0), (0, 1)])
    expected_brier = sklearn_metrics.brier_score_loss(y[100:], probabilities)
    expected_accuracy = sklearn_metrics.balanced_accuracy_score(y[100:], probabilities.argmax(1))
    assert record["metrics"]["brier"] == pytest.approx(100 * expected_brier, abs=1e-3)
    assert record["metrics"]["balanced_accuracy"] == pytest.approx(100 * expected_accuracy, abs=1e-3)


def test_source_distance_is_in_standard_deviations_of_the_sources():
    x = np.tile([0.0, 10.0], 15)[:, None] + np.repeat([0, 0, 20], 10)[:, None]
    task = build_indexed_task("dann", ["x", "y"] * 15, np.repeat(["a", "near", "far"], 10), targets=["near", "far"])
    task = dataclasses.replace(task, data=dataclasses.replace(task.data, x=torch.tensor(x, dtype=torch.float32)))
    assert task.evaluator.compute_source_distances() == pytest.approx({"near": 0, "far": 2})
