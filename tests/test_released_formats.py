"""Models and sweeps that released versions wrote (see saved/generate.py) stay usable."""

import json
import shutil
import tarfile

import pytest
import torch
from helpers import ROOT

from refimpl import catalog, runs
from refimpl.common import records, schema
from refimpl.model import Model
from refimpl.sweep import sweep

VERSIONS_OF_FORMAT_2 = {"method 1, pipeline 1, tables 1", "method 1, pipeline 1, images 1"}


def get_archive_path(format_version):
    return ROOT / "tests" / "saved" / f"format{format_version}.tar.xz"


def read_probabilities(format_version):
    with tarfile.open(get_archive_path(format_version)) as archive:
        return json.load(archive.extractfile("probabilities.json"))


PROBABILITIES = {format_version: read_probabilities(format_version) for format_version in (1, 2)}


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    directories = {}
    for format_version in PROBABILITIES:
        directories[format_version] = tmp_path_factory.mktemp(f"format{format_version}")
        with tarfile.open(get_archive_path(format_version)) as archive:
            archive.extractall(directories[format_version], filter="data")
    return directories


@pytest.fixture
def format_2_directory(archives, tmp_path, monkeypatch):
    """A copy of the archive of format 2, as the working directory."""
    directory = shutil.copytree(archives[2], tmp_path / "format2")
    monkeypatch.chdir(directory)
    return directory


@pytest.mark.filterwarnings("ignore::UserWarning")  # about the table's outliers
@pytest.mark.parametrize(
    ("format_version", "name"), [(version, name) for version, models in PROBABILITIES.items() for name in models]
)
def test_model_predicts_as_its_release_did(format_version, name, archives):
    directory = archives[format_version]
    expected = PROBABILITIES[format_version][name]
    actual = Model(directory / "models" / name).predict(directory / expected["data"]).probabilities
    torch.testing.assert_close(actual.flatten(), torch.tensor(expected["probabilities"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("format_version", PROBABILITIES)
def test_migrated_records_have_the_present_keys(format_version, archives):
    migrated = records.read_all_records(archives[format_version] / "models")
    assert len(migrated) == len(PROBABILITIES[format_version])
    for record in migrated:
        assert record["format"] == schema.FORMAT
        assert record.keys() - {"directory"} <= set(schema.RECORD_KEYS)
        assert {*schema.RUN_ID_KEYS, "title", "family", "variant_kind", "budget", "tables"} <= record["config"].keys()


def read_sweep_runs(directory):
    return [runs.Run(**fields) for fields in json.loads((directory / "sweep.json").read_text())]


def test_unchanged_methods_keep_the_ids_and_versions_of_format_2(format_2_directory):
    finished = {
        schema.compute_run_id(record["config"]): record
        for record in records.read_all_records(format_2_directory / "sweep")
    }
    cache = runs.DatasetCache("data")
    reused = set()
    for run in read_sweep_runs(format_2_directory):
        resolved = runs.resolve_run(run, cache.load(run))
        record = finished.get(schema.compute_run_id(resolved.build_description()))
        is_current = records.is_current(record, resolved.code_version)
        assert is_current == (resolved.code_version in VERSIONS_OF_FORMAT_2), run
        if is_current:
            reused.add(run.method)
    assert {"erm", "fond", "tsda", "tsda-released", "linear"} <= reused


def test_sweep_of_format_2_is_not_repeated(format_2_directory):
    planned = [
        run for run in read_sweep_runs(format_2_directory) if run.data == "images" and run.method in ("erm", "tsda")
    ]
    before = {path: path.read_bytes() for path in format_2_directory.glob("sweep/runs/*/*.json")}
    assert not sweep(planned, "sweep", device="cpu", workers=1, keep_models=False)
    assert {path: path.read_bytes() for path in format_2_directory.glob("sweep/runs/*/*.json")} == before


def test_train_reuses_a_run_of_format_2_until_its_version_changes(format_2_directory, monkeypatch):
    settings = {"steps": 10, "batch_size": 4, "width": 4, "lr": 1e-3, "amp": False}
    run = runs.Run("erm", "images", ["west"], backbone="small-cnn", image_size=16, settings=settings)
    directory = format_2_directory / "models" / "erm-pixels"
    before = (directory / "model.pt").read_bytes()
    assert runs.train_run(run, directory, device="cpu")["versions"]["refimpl"] == "0.3.0"
    assert (directory / "model.pt").read_bytes() == before
    monkeypatch.setattr(catalog.METHODS["erm"].method, "version", 2)
    assert schema.get_method_version(runs.train_run(run, directory, device="cpu")) == 2
    assert (directory / "model.pt").read_bytes() != before
