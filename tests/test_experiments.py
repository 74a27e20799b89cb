"""Which runs a budget or a comparison plans."""

import collections

import pandas as pd
import pytest

from refimpl import catalog, experiments, runs
from refimpl.__main__ import TABLE_HELP
from refimpl.common.schema import COMPARISON, HELD_OUT
from refimpl.experiments import budgets, tables

BASELINES = {"linear", "boosting", "extra-trees"}


def test_paper_budget_follows_the_fond_protocol():
    planned = tables.plan_tables(budgets.PAPER, ["fond2"])
    assert len([run for run in planned if run.method not in {"fond+", *BASELINES}]) == 3960
    drawn = {(run.method, run.seed, run.draw): run.settings for run in planned}
    assert all(run.settings == drawn[run.method, run.seed, run.draw] for run in planned)  # on every set and target
    assert drawn["fond", 0, 0] == dict.fromkeys(["alpha", "beta", "lambda_fair"], 1)
    assert drawn["cad", 0, 0] == {"lambda_cad": 0.1}
    assert drawn["fond", 0, 1] != drawn["fond", 1, 1]
    for (method, _, draw), settings in drawn.items():
        catalog.METHODS[method].method.Config(**settings)
        if draw > 0:
            assert 1e-5 <= settings["lr"] <= 10**-3.5
            assert "batch_size" not in settings if method == "arm" else 8 <= settings["batch_size"] <= 45


def test_adaptation_methods_share_one_search():
    counts = collections.Counter(run.method for run in tables.plan_tables(budgets.PAPER, ["tsda1"]))
    assert {counts.pop(name) for name in ("tsda-released", "tsda+", "linear-by-domain", *BASELINES)} == {10}
    assert set(counts.values()) == {100}
    tsda_settings = experiments.search_settings("tsda", 3, 0)
    assert tsda_settings.pop("lambda_t") > tsda_settings["lambda_d"]
    assert tsda_settings == experiments.search_settings("dann", 3, 0)


def test_every_table_plans_valid_settings_and_is_listed_in_the_help():
    for run in tables.plan_tables(budgets.STANDARD, list(tables.EXPERIMENTS), seed_count=1, draw_count=1):
        assert set(run.settings) <= catalog.get_entry(run.method).get_free_settings(), run
    assert set(tables.EXPERIMENTS) <= set(TABLE_HELP.replace(";", " ").split())


def test_controls_have_typed_tags():
    planned = tables.plan_tables(budgets.STANDARD, ["tsda-dann", "tsda-ablation"], seed_count=1, draw_count=1)
    tags = {(run.variant_kind, run.taxonomy, run.shuffle, bool(run.variant)) for run in planned}
    assert tags == {
        ("", None, 0, False),
        ("ablation", None, 0, True),
        ("flat-taxonomy", "flat", 0, True),
        ("shuffled-taxonomy", None, 1, True),
    }


def test_fully_labelled_images_hold_out_each_domain_in_turn(image_directory, tmp_path):
    planned = experiments.comparison(runs.Run("", str(image_directory), image_size=16), tmp_path, seeds=1)
    methods = set(catalog.GENERALIZATION) - {"fond-f", "fond-fb", "fond-fba"}
    expected = {(method, domain) for method in methods for domain in ("ink", "oil", "pencil")}
    assert {(run.method, *run.targets) for run in planned} == expected


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("taxonomy", [None, "flat"])
def test_every_comparison_has_the_baselines_and_held_out_runs(task, taxonomy, table, tmp_path):
    rows = pd.read_csv(table[0])
    if task == "regression":
        rows["label"] = rows.height.where(rows.label.notna())
    rows.to_csv(tmp_path / "task.csv", index=False)
    planned = experiments.comparison(runs.Run("", str(tmp_path / "task.csv"), task=task, taxonomy=taxonomy), seeds=2)
    methods = {run.method for run in planned}
    assert methods > BASELINES
    assert all(catalog.get_entry(name).for_kind(catalog.TABLE).method.supports_regression for name in methods) == (
        task == "regression"
    )
    roles = collections.Counter((*run.tables, run.target_skew) for run in planned if run.method == "boosting")
    skewed_count = 2 if taxonomy and task == "classification" else 0
    assert roles == collections.Counter({(COMPARISON, False): 2, (HELD_OUT, False): 2, (HELD_OUT, True): skewed_count})


def test_search_on_a_table_is_centred_on_the_table_learning_rate(table):
    planned = experiments.comparison(runs.Run("", str(table[0])), seeds=3, draws=9, methods=["erm"])
    rates = [run.settings["lr"] for run in planned if run.draw]
    assert 2e-4 <= min(rates) < 1e-3 < max(rates) <= 6.4e-3


def test_unknown_names_are_rejected(table):
    planned = [runs.Run("erm", str(table[0]))]
    with pytest.raises(ValueError, match="has the setting 'gamma'"):
        experiments.apply_settings(planned, {"gamma": 1}, runs.DatasetCache("."))
    with pytest.raises(ValueError, match="no method 'tsda'"):
        experiments.filter_methods(planned, ["tsda"])
    with pytest.raises(ValueError, match="unknown table 'fond9'"):
        tables.plan_tables(budgets.QUICK, ["fond9"])
