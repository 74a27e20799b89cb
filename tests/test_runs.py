"""Whole runs: what reaches a method, what a record says, and what happens to the output directory."""

import math
import resource

import numpy as np
import pytest
import torch
from helpers import TINY_IMAGE_OPTIONS, have_equal_weights, train_on_cpu, write_image_directory, write_table
from PIL import Image

from refimpl import catalog, runs
from refimpl.method import Method, backbones
from refimpl.model import Model
from refimpl.training import trainer
from refimpl.training.sampler import Sampler

PIXEL_METHODS = [name for name, entry in catalog.GENERALIZATION.items() if catalog.SMALL_CNN in entry.reads]


@pytest.fixture
def photos(tmp_path):
    return write_image_directory(tmp_path / "photos")


def resolve(run):
    return runs.resolve_run(run, runs.DatasetCache("data").load(run))


@pytest.mark.parametrize("name", PIXEL_METHODS)
def test_generalization_method_trains_saves_and_predicts(name, photos, tmp_path):
    record = train_on_cpu(
        tmp_path / "run", name, photos, targets=["pencil"], settings={"batch_size": 8}, **TINY_IMAGE_OPTIONS
    )
    assert record["linked_classes"] == ["cat", "owl"]
    assert record["backend"] == ("kernel" if "fond" in name and name != "fond+" else None)
    predictions = Model(tmp_path / "run").predict(photos / "pencil")
    is_correct = np.equal(predictions.labels, [path.split("/")[-2] for path in predictions.inputs])
    assert 100 * is_correct.mean() == pytest.approx(record["metrics"]["overall"], abs=1e-3)


@pytest.mark.parametrize("name", catalog.ADAPTATION)
def test_target_labels_never_reach_an_adaptation_method(name, table, tmp_path):
    options = {"taxonomy": table[1], "targets": ["south", "west"], "settings": {"width": 8}}
    records = [
        train_on_cpu(tmp_path / str(index), name, write_table(tmp_path / f"{index}.csv", labels), **options)
        for index, labels in enumerate([("wet", "dry"), ("dry", "a third class"), ("", "")])
    ]
    assert have_equal_weights(tmp_path / "0", tmp_path / "1")
    assert have_equal_weights(tmp_path / "0", tmp_path / "2")
    assert records[0]["selected"] == records[1]["selected"] == records[2]["selected"]
    assert records[0]["backend"] == ("kernel" if name in ("tsda", "tsda-released") else None)
    assert records[2]["metrics"]["target"] is None
    predicted = Model(tmp_path / "0").predict(table[0]).labels[-23:]
    accuracy = 100 * np.mean([label == ("wet", "dry")[row % 2] for row, label in enumerate(predicted)])
    assert accuracy == pytest.approx(records[0]["metrics"]["per_domain"]["west"], abs=1e-3)


@pytest.mark.parametrize("name", ["erm", "fond+"])
def test_generalization_sees_no_target_image_or_label(name, photos, tmp_path):
    options = {"targets": ["oil"], "settings": {"eval_every": 1}} | TINY_IMAGE_OPTIONS
    first = train_on_cpu(tmp_path / "a", name, photos, **options)
    (photos / "oil" / "owl").rename(photos / "oil" / "aardvark")
    for path in (photos / "oil").rglob("*.png"):
        Image.new("RGB", (14, 12), "green").save(path)
    second = train_on_cpu(tmp_path / "b", name, photos, **options)
    assert have_equal_weights(tmp_path / "a", tmp_path / "b")
    assert first["history"] == second["history"]
    assert second["metrics"]["per_class"]["aardvark"] == 0


def test_erm_learns_shapes_and_linked_classes_score_lower(tmp_path):
    metrics = train_on_cpu(tmp_path, "erm", "shapes", 150, image_size=24)["metrics"]
    assert metrics["shared"] > 60
    assert metrics["shared"] > metrics["linked"]


@pytest.mark.parametrize(("data", "accuracy"), [("vowels:clade:0", 60.70), ("seasons:skewed:1", 70.74)])
def test_linear_matches_scikit_learn_on_the_shipped_tasks(data, accuracy, tmp_path):
    assert train_on_cpu(tmp_path, "linear", data)["metrics"]["target"] == pytest.approx(accuracy, abs=0.3)


def test_fitted_method_learns_every_row_and_is_scored_on_held_out_ones(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 400))  # noise, which a linear model can memorise
    y = rng.integers(2, size=200)
    np.savez(tmp_path / "rows.npz", x=x, y=y, domain=np.arange(200) % 2)
    counts = train_on_cpu(tmp_path, "linear", tmp_path / "rows.npz")["confusion"]["counts"]
    assert Model(tmp_path).predict(x).labels == list(map(str, y))
    assert counts["0"]["0"] + counts["1"]["1"] < 30


# Resolution


def test_method_of_both_families_adapts_only_with_a_taxonomy(table):
    assert not resolve(runs.Run("linear", str(table[0]))).family.adapts
    assert resolve(runs.Run("linear", str(table[0]), taxonomy=table[1])).family.adapts
    assert resolve(runs.Run("tsda", str(table[0]))).family.adapts
    with pytest.raises(ValueError, match="erm does not use --taxonomy"):
        resolve(runs.Run("erm", str(table[0]), taxonomy=table[1]))


def test_flat_taxonomy_has_every_domain_equally_far_apart(table):
    table[0].write_text(table[0].read_text().replace("west", "St. Ives (o'er; there)"))
    data = resolve(runs.Run("tsda+", str(table[0]), taxonomy="flat")).data
    assert torch.equal(data.distances, 2 - 2 * torch.eye(4))


def test_default_backbone_is_the_paper_s_unless_a_user_s_images_are_frozen(photos):
    data = runs.DatasetCache("data").load(runs.Run("erm", str(photos), image_size=16))

    def get_backbone(method, source, **options):
        return runs.resolve_run(runs.Run(method, source, ["pencil"], **options), data).run.backbone

    assert get_backbone("fond+", "photos", freeze=True) == backbones.DEFAULT_FROZEN_BACKBONE
    assert get_backbone("tsda", "photos") == backbones.DEFAULT_FROZEN_BACKBONE
    assert get_backbone("fond+", "photos") == backbones.PAPER_BACKBONE
    assert get_backbone("fond+", "pacs", freeze=True) == backbones.PAPER_BACKBONE


def test_class_that_no_source_holds_is_reported_before_training(tmp_path):
    write_image_directory(tmp_path, {"a": ["cat", "dog"], "b": ["eel", "dog"], "c": ["dog", "owl"]})
    text = runs.check_run(resolve(runs.Run("erm", str(tmp_path), ["c"], **TINY_IMAGE_OPTIONS)))
    assert "no source holds 'owl'" in text
    assert ["dog", "6", "6", "shared"] in [line.split() for line in text.splitlines()]


# Checkpoints and the output directory


@pytest.mark.parametrize("name", ["selfreg", "tsda-released", "tsda"])
def test_interrupted_run_resumes_to_the_same_weights(name, table, tmp_path, monkeypatch):
    options = {"taxonomy": table[1] if "tsda" in name else None, "settings": {"width": 8, "steps": 12}}
    train_on_cpu(tmp_path / "whole", name, table[0], **options)
    sample_batch = Sampler.sample_batch
    steps = []

    def interrupt_once(sampler, step):
        steps.append(step)
        if len(steps) == 8:
            raise KeyboardInterrupt
        return sample_batch(sampler, step)

    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(Sampler, "sample_batch", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        train_on_cpu(tmp_path / "resumed", name, table[0], **options)
    train_on_cpu(tmp_path / "resumed", name, table[0], **options)
    assert steps == [*range(8), *range(7, 12)]
    assert have_equal_weights(tmp_path / "whole", tmp_path / "resumed")


def test_divergence_names_the_step_and_keeps_the_last_finite_checkpoint(table, tmp_path, monkeypatch):
    factors = iter([1] * 7 + [math.nan] * 99)
    compute_loss = Method.loss
    monkeypatch.setattr(Method, "loss", lambda *arguments: compute_loss(*arguments) * next(factors))
    with pytest.raises(trainer.DivergenceError, match="at step 7"):
        train_on_cpu(tmp_path / "run", "erm", table[0], 20, settings={"eval_every": 5})
    (checkpoint_path,) = (tmp_path / "run").glob("*.pt")
    assert torch.load(checkpoint_path)["progress"]["done"] == 6


def test_finished_run_is_never_overwritten(table, tmp_path):
    first = train_on_cpu(tmp_path, "erm", table[0])
    assert train_on_cpu(tmp_path, "erm", table[0]) == first
    with pytest.raises(ValueError, match="other settings or data"):
        train_on_cpu(tmp_path, "erm", table[0], seed=1)
    (tmp_path / "result.json").unlink()
    with pytest.raises(ValueError, match="other settings or data"):
        train_on_cpu(tmp_path, "erm", table[0], seed=1)


@pytest.mark.parametrize("name", ["model.pt", "result.json"])
@pytest.mark.parametrize("write", [lambda path: path.write_text("{}"), lambda path: torch.save({"w": 1}, path)])
def test_another_program_s_file_is_never_replaced(name, write, table, tmp_path):
    write(tmp_path / name)
    before = (tmp_path / name).read_bytes()
    with pytest.raises(ValueError, match=f"{name}.*another --out"):
        train_on_cpu(tmp_path, "erm", table[0])
    assert (tmp_path / name).read_bytes() == before


def test_two_runs_cannot_share_a_directory(table, tmp_path):
    with runs.lock_output_directory(tmp_path, {}), pytest.raises(ValueError, match="locked by another process"):
        train_on_cpu(tmp_path, "erm", table[0])


def test_corrected_column_names_never_get_the_stale_model(table, tmp_path):
    train_on_cpu(tmp_path, "erm", table[0])
    table[0].write_text(table[0].read_text().replace("height,width", "width,height"))
    with pytest.raises(ValueError, match="other settings or data"):
        train_on_cpu(tmp_path, "erm", table[0])


def test_truncated_checkpoint_restarts_training(table, tmp_path, caplog):
    resolved = resolve(runs.Run("erm", str(table[0]), settings={"steps": 3}))
    (tmp_path / "checkpoint.pt").write_bytes(b"PK\x03\x04 truncated")
    record, _ = runs.fit_run(resolved, torch.device("cpu"), tmp_path / "checkpoint.pt")
    assert record["selected"]["step"] == 2
    assert "starts again" in caplog.text


def test_full_disk_names_the_file_and_leaves_no_partial_one(table, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match="model.pt"):
            train_on_cpu(tmp_path / "full", "erm", table[0])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name for path in (tmp_path / "full").iterdir()} <= {"run.lock"}
