"""What a sweep keeps, repeats, downloads, estimates and recommends."""

import json
import logging
import pickle
import re
import shlex
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import write_image_directory
from sweep_helpers import in_process, write_shifted_table  # noqa: F401

from refimpl import baselines, catalog, experiments, runs
from refimpl.__main__ import main
from refimpl.common import papers, records
from refimpl.data import datasets, download, sources
from refimpl.experiments import budgets, tables
from refimpl.method import Method
from refimpl.report import write_report
from refimpl.sweep import downloads, estimate, local, profiling, sweep
from refimpl.sweep.workers import WorkerPool
from refimpl.taxonomy import Taxonomy

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.mark.parametrize(
    ("run_options", "sweep_options", "message"),
    [
        ({}, {"device": "cuda:99"}, "'cuda:99'"),
        ({}, {"workers": 0}, "workers must be 1 or more"),
        ({"settings": {"rate": 1}}, {}, "no setting 'rate'"),
        ({"data": "shapes", "backbone": "resnet1", "image_size": 8}, {}, "unknown backbone"),
        ({"split": "low"}, {}, "--split"),
        ({"data": "pacs"}, {}, "python -m refimpl download pacs"),
    ],
)
def test_invalid_run_is_rejected_before_any_work(run_options, sweep_options, message, table, tmp_path):
    valid = runs.Run("erm", str(table[0]))
    with pytest.raises(ValueError, match=message):
        sweep([valid, replace(valid, **run_options)], tmp_path / "out", data_dir=tmp_path, **sweep_options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("shift", "expected"), [(3, "linear-by-domain"), (0, "linear")])
def test_recommendation_reads_no_target_label(shift, expected, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset := Mock(wraps=datasets.load_dataset))
    recommendations = []
    for is_flipped in (True, False):
        options = write_shifted_table(tmp_path / "rows.csv", shift, is_flipped)
        options += ["--target", "s6", "s7", "--out", str(is_flipped)]
        assert main(["sweep", *options, "--methods", "linear", "linear-by-domain", "--seeds", "1"]) == 0
        output = capsys.readouterr().out
        recommendations.append(output[output.index("Recommended") :])
    assert load_dataset.call_count == 2
    assert max(map(len, output.splitlines()[1:])) <= 120
    assert recommendations[0] == recommendations[1]
    assert recommendations[0].startswith(f"Recommended: {expected}.")
    assert main(shlex.split(recommendations[0].partition("python -m refimpl")[2].replace("\\\n", ""))) == 0
    assert json.loads(capsys.readouterr().out)["target"] == 100


def test_interrupted_sweep_averages_no_partial_trial(tmp_path, monkeypatch):
    run_locally = local.run_locally
    monkeypatch.setattr(local, "run_locally", lambda jobs, *arguments: run_locally(jobs[:2], *arguments))
    write_shifted_table(tmp_path / "rows.csv", 0)
    base = runs.Run("", str(tmp_path / "rows.csv"), label_column="kind", domain_columns="site")
    sweep(experiments.comparison(base, seeds=1, methods=["linear"]), tmp_path / "out", device="cpu")
    summary = write_report(tmp_path / "out")
    assert "incomplete: 2 of 8 targets" in summary and "no recommendation" in summary
    assert "100" not in summary.split("\n", 1)[1]


def test_result_of_an_earlier_version_is_not_reported_even_if_the_new_run_fails(table, tmp_path, monkeypatch):
    planned = [runs.Run("erm", str(table[0]), settings={"steps": 2})]
    sweep(planned, tmp_path, device="cpu")
    monkeypatch.setattr(baselines.ERM, "version", 99)
    monkeypatch.setattr(runs, "execute_run", Mock(side_effect=RuntimeError("a new bug")))
    assert len(sweep(planned, tmp_path, device="cpu")) == 1
    assert ["metrics" in record for record in records.read_all_records(tmp_path)] == [False]


def test_run_planned_in_two_studies_is_trained_once(table, tmp_path, monkeypatch):
    monkeypatch.setattr(runs, "execute_run", execute_run := Mock(wraps=runs.execute_run))
    sweep([runs.Run("linear", str(table[0]), study=study) for study in "ab"], tmp_path, device="cpu")
    studies = {record["config"]["study"] for record in records.read_all_records(tmp_path) if "metrics" in record}
    assert studies == {"a", "b"} and execute_run.call_count == 1


@pytest.mark.parametrize("changed_file", ["rows.csv", "tree.nwk"])
def test_changed_input_file_gives_one_recommendation(changed_file, table, tmp_path, monkeypatch):
    def run_sweep():
        base = runs.Run("", str(table[0]), taxonomy=str(table[1]))
        assert sweep(experiments.comparison(base, seeds=1, methods=["linear"]), tmp_path / "out", device="cpu") == []
        assert write_report(tmp_path / "out").count("Recommended:") == 1
        (ids,) = {(r["config"]["data_id"], r["config"]["taxonomy_id"]) for r in records.read_all_records(tmp_path)}
        return ids

    path = tmp_path / changed_file
    original = path.read_text()
    original_ids = run_sweep()
    path.write_text(original + "north,wet,3.0,0.1\n" if changed_file == "rows.csv" else "((north,south),(east,west));")
    assert run_sweep() != original_ids
    path.write_text(original)
    monkeypatch.setattr(runs, "execute_run", Mock(side_effect=AssertionError("the earlier results must be restored")))
    assert run_sweep() == original_ids


def test_other_columns_of_an_unchanged_file_keep_their_results(table, tmp_path):
    for ignored in ([], ["width"]):
        sweep([runs.Run("linear", str(table[0]), ignore_columns=ignored)], tmp_path / "out", device="cpu")
    assert len(list(tmp_path.glob("out/runs/*/result.json"))) == 2


def test_paper_budget_runs_on_small_copies_of_all_seven_data_sets(tmp_path, monkeypatch):
    """Every method and every data set, with a search, though not every method on every data set."""
    import timm

    monkeypatch.setitem(sys.modules, "matplotlib", None)  # skips the figures

    def is_selected(run):
        if run.method in ("erm", "tsda", "tsda-released"):
            return not (run.split and run.draw and run.data != "vlcs")
        return run.data in ("vlcs", "cub-dt") and run.split != "low" and run.targets in ((), ["SUN09"])

    def shrink(run):
        free_settings = catalog.get_entry(run.method).get_free_settings()
        sizes = {
            name: size for name, size in {"steps": 1, "width": 4, "batch_size": 2}.items() if name in free_settings
        }
        image_options = {"backbone": str(tmp_path / "test_resnet.pt"), "image_size": 8} if run.split else {}
        return replace(run, settings={**run.settings, **sizes}, **image_options)

    data_directory = tmp_path / "data"
    for name in papers.TABLE_SETS["fond2"]:
        benchmark = papers.IMAGES[name]
        classes = [f"c{index:02}" for index in range(benchmark.class_count)]
        write_image_directory(data_directory / name, dict.fromkeys(benchmark.domains, classes), 1 + 20 // len(classes))
    for name in ("imagenet-dt", "cub-dt", "dt14-authors", "dt40-authors"):
        rows = np.arange(6 * len(Taxonomy.from_newick(papers.TREES[name.removesuffix("-authors")].newick).leaves))
        content = {"data": np.random.default_rng(0).random((len(rows), 3)), "label": rows // 3 % 2, "domain": rows // 6}
        (data_directory / sources.DOWNLOADED[name].paths[0]).write_bytes(pickle.dumps(content, 4))
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "test_resnet.pt")
    planned = tables.plan_tables(budgets.PAPER, list(papers.TABLE_SETS), seed_count=1, draw_count=2)
    planned = [shrink(run) for run in planned if is_selected(run)]
    assert {run.method for run in planned} == set(catalog.METHODS)
    assert sweep(planned, tmp_path / "out", data_dir=data_directory, device="cpu", keep_models=False) == []
    write_report(tmp_path / "out", budget="paper")
    report_directory = tmp_path / "out" / "report" / "paper"
    assert all((report_directory / f"{table}.csv").exists() for table in papers.TABLE_SETS)
    assert "VLCS,PACS,OfficeHome,Average" in (report_directory / "fond2.csv").read_text("utf-8")
    assert "Oracle" in (tmp_path / "out" / "index.html").read_text("utf-8")


# Downloads and estimates


def test_estimate_downloads_nothing_and_says_how_to_shorten_a_long_sweep(tmp_path, monkeypatch, capsys):
    import timm

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(download, "download_dataset", download_dataset := Mock())
    monkeypatch.setattr(timm.models._builder, "load_pretrained", load_pretrained := Mock())
    monkeypatch.setattr(budgets, "PAPER", replace(budgets.PAPER, image_size=32))
    options = ["--only", "fond2", "tsda2", "--methods", "erm", "linear", "dann", "--seeds", "2", "--draws", "2"]
    assert main(["sweep", "paper", *options, "--device", "cpu", "--estimate-only"]) == 0
    output = capsys.readouterr().err
    assert not download_dataset.called and not load_pretrained.called and not list(tmp_path.iterdir())
    assert "leaves out" not in output and "150 runs, 0 of them done" in output
    assert re.search(r"download: about \d\.\d GB \('pacs', 'vlcs', 'officehome', 'cub-dt'", output)
    assert re.search(r"time: about [\d.]+ (hours|days)", output)


def test_every_downloadable_data_set_has_a_placeholder(tmp_path):
    cache = downloads.PlaceholderCache(runs.DatasetCache(tmp_path))
    for name in sources.DOWNLOADED:
        run = runs.Run("erm" if name in papers.IMAGES else "tsda", name)
        assert runs.check_run(runs.resolve_run(run, cache.load(run)))


def test_estimate_extrapolates_steps_and_rows(tmp_path, monkeypatch, caplog):
    """A simulated clock charges 1 s for a step, and 0.5 s plus 0.01 s a row for a fit."""
    clock = [0.0]

    class Stepped(Method):
        def step(self, batch):
            clock[0] += 1
            return {"loss": torch.zeros(())}

    class Fitted(Method):
        optimizers = []

        def prepare(self, task):
            clock[0] += 0.5 + 0.01 * len(task.get_full_batch().y)

    def read_clock():
        clock[0] += 1e-9
        return clock[0]

    monkeypatch.setattr(profiling.time, "process_time", read_clock)
    monkeypatch.setattr(profiling, "MIN_TIMED_SECONDS", 0)
    monkeypatch.setitem(catalog.METHODS, "stepped", catalog.Entry("Stepped", Stepped))
    monkeypatch.setitem(catalog.METHODS, "fitted", catalog.Entry("Fitted", Fitted))
    caplog.set_level(logging.INFO, "refimpl")

    planned = [runs.Run("stepped", "seasons", seed=seed, settings={"steps": 43_200}) for seed in range(4)]
    sweep(planned, tmp_path / "out", device="cpu", workers=1, estimate_only=True)
    assert "time: about 2 days" in caplog.text and "--seeds 1 (25% of the time)" in caplog.text

    start = clock[0]
    sweep([runs.Run("fitted", "seasons")], tmp_path / "out", device="cpu", workers=1, estimate_only=True)
    profile_seconds = clock[0] - start
    runs.train_run(runs.Run("fitted", "seasons"), tmp_path / "run", device="cpu")
    run_seconds = clock[0] - start - profile_seconds
    assert int(re.search(r"about (\d+) seconds", caplog.text)[1]) == pytest.approx(run_seconds, rel=0.1)
    assert profile_seconds < run_seconds / 2 and caplog.text.count("more than a day") == 1


def test_profile_sets_the_number_of_workers_on_a_gpu(table, tmp_path, monkeypatch, caplog):
    profile = profiling.Profile(fixed_seconds=10, step_seconds=0.01, gpu_bytes=20 << 30, free_gpu_bytes=78 << 30)
    monkeypatch.setattr(local, "list_devices", lambda _: ["cuda:0"])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(estimate.os, "cpu_count", lambda: 16)
    monkeypatch.setattr(estimate.devices, "describe_device", lambda _: "H100")
    monkeypatch.setattr(estimate, "profile_job", lambda *_: profile)
    monkeypatch.setattr(WorkerPool, "map_jobs", lambda *a, real=WorkerPool.map_jobs: calls.append(a[3]) or real(*a))
    calls = []
    caplog.set_level(logging.INFO, "refimpl")
    planned = [runs.Run("erm", str(table[0]), seed=seed, settings={"steps": 2}) for seed in range(6)]
    assert sweep(planned, tmp_path) == []
    assert calls == [["cuda:0"], ["cuda:0"] * 3]
    assert "time: about 20 seconds with --workers 3 on 1 x H100" in caplog.text


def test_tsda2_falls_back_on_the_images(tmp_path, monkeypatch, caplog):
    def download_only_images(name, directory):
        if name != "cub-dt-images":
            raise sources.MissingDatasetError(f"could not download {name}")
        return directory

    monkeypatch.setattr(download, "download_dataset", download_only_images)
    planned = tables.plan_tables(budgets.STANDARD, ["tsda1", "tsda2"], seed_count=1)
    available = downloads.download_for_runs(planned, tmp_path)
    assert {(run.data, run.backbone, *run.tables) for run in available} == {("cub-dt-images", "vgg16.tv_in1k", "tsda2")}
    assert [run.method for run in available] == list(catalog.ADAPTATION)
    assert "falling back on cub-dt-images" in caplog.text
