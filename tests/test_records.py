"""Run ids, code versions, and the merging of records."""

import dataclasses
import importlib.util
import json

import pytest
import torch
from helpers import train_on_cpu

from refimpl import catalog, runs
from refimpl.common import records, schema
from refimpl.model.assembly import Inputs

USER_METHOD = """
from refimpl.method import Method
{constant}
def get_weight():
    {body}
class UserMethod(Method):
    {attribute}
    def loss(self, batch):
        return get_weight() * super().loss(batch)
"""


def describe(run):
    return runs.resolve_run(run, runs.DatasetCache("data").load(run)).build_description()


def test_stored_keys_are_those_in_the_schema(table, tmp_path):
    record = train_on_cpu(tmp_path, "erm", table[0])
    assert record.keys() <= set(schema.RECORD_KEYS)
    assert tuple(record["config"]) == schema.CONFIG_KEYS
    assert {field.name for field in dataclasses.fields(runs.Run)} <= set(schema.CONFIG_KEYS)
    saved = torch.load(tmp_path / "model.pt", weights_only=True)
    assert saved.keys() <= set(schema.MODEL_KEYS)
    assert tuple(saved["spec"]) == schema.SPEC_KEYS
    assert tuple(field.name for field in dataclasses.fields(Inputs)) == schema.INPUTS_KEYS


def test_run_id_ignores_captions_and_tags_but_not_settings(table):
    run = runs.Run("tsda", str(table[0]))
    run_id = schema.compute_run_id(describe(run))
    tagged = dataclasses.replace(run, study="a", variant="b", variant_kind="ablation", draw=1, budget="c", tables=["d"])
    assert schema.compute_run_id(describe(tagged)) == run_id
    changes = [{"seed": 1}, {"settings": {"lr": 0.5}}, {"taxonomy": table[1]}, {"shuffle": 1}, {"target_skew": True}]
    changed_ids = {schema.compute_run_id(describe(dataclasses.replace(run, **change))) for change in changes}
    assert len(changed_ids - {run_id}) == len(changes)


def test_run_planned_in_two_studies_is_reported_in_both(table, tmp_path):
    record = train_on_cpu(tmp_path / "runs" / "any-name", "erm", table[0], study="first")
    plan = [{"config": record["config"] | change} for change in ({"study": "second"}, {"study": "third", "seed": 1})]
    records.write_pack(tmp_path / f"plan{records.PACK_SUFFIX}", plan)
    by_study = {record["config"]["study"]: record for record in records.read_all_records(tmp_path)}
    assert by_study["first"]["metrics"] == by_study["second"]["metrics"] == record["metrics"]
    assert by_study["second"]["directory"] == "runs/any-name"
    assert "metrics" not in by_study["third"]
    run_id = schema.compute_run_id(record["config"])
    assert records.find_run_directories(tmp_path) == {run_id: [tmp_path / "runs" / "any-name"]}


def test_packed_result_of_an_earlier_version_is_superseded_in_every_study(table, tmp_path):
    record = train_on_cpu(tmp_path / "run", "erm", table[0], study="first")
    stale = record | {"config": record["config"] | {"study": "second"}, "code": "method 0", "metrics": {}}
    records.write_pack(tmp_path / f"old{records.PACK_SUFFIX}", [stale])
    assert [merged["code"] for merged in records.read_all_records(tmp_path)] == [record["code"]] * 2


@pytest.mark.parametrize(
    ("version", "is_repeated"),
    [
        ("PIPELINE_VERSION", True),
        ("TABLE_PREPROCESSING_VERSION", True),
        ("IMAGE_PREPROCESSING_VERSION", False),
        ("PARTIAL_LABELS_VERSION", False),
    ],
)
def test_run_is_repeated_only_for_a_version_that_it_uses(version, is_repeated, table, tmp_path, monkeypatch):
    first = train_on_cpu(tmp_path, "erm", table[0])
    monkeypatch.setattr(schema, version, 99)
    assert (train_on_cpu(tmp_path, "erm", table[0]) != first) == is_repeated


@pytest.mark.parametrize(
    ("change", "is_repeated"),
    [
        ({"body": "return WEIGHT  # a comment"}, False),
        ({"body": '"""A docstring."""; return WEIGHT'}, False),
        ({"attribute": '"""A docstring."""; scale = 1'}, False),
        ({"body": "return 2 * WEIGHT"}, True),
        ({"constant": "WEIGHT = 2"}, True),
        ({"attribute": "scale = 2"}, True),
    ],
)
def test_user_method_is_repeated_when_its_code_changes(change, is_repeated, table, tmp_path, monkeypatch):
    original = {"constant": "WEIGHT = 1", "body": "return WEIGHT", "attribute": "scale = 1"}
    results = []
    for name, parts in (("before", original), ("after", original | change)):
        path = tmp_path / f"{name}.py"
        path.write_text(USER_METHOD.format(**parts))
        module_spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(module_spec)
        module_spec.loader.exec_module(module)
        monkeypatch.setitem(catalog.METHODS, "user", catalog.Entry("User", module.UserMethod))
        results.append(train_on_cpu(tmp_path / "run", "user", table[0]))
    assert (results[0] != results[1]) == is_repeated


def test_later_format_is_refused(table, tmp_path):
    record = train_on_cpu(tmp_path, "erm", table[0])
    (tmp_path / "result.json").write_text(json.dumps(record | {"format": schema.FORMAT + 1}))
    with pytest.raises(ValueError, match=f"format {schema.FORMAT + 1}.*upgrade"):
        train_on_cpu(tmp_path, "erm", table[0])
