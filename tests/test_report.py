"""The report's tables and verdicts. Figures are switched off here, as in an install without matplotlib."""

import shutil
import sys

import pytest
from helpers import ROOT
from report_records import PACS_TARGETS, read_table, write_pacs_trial, write_record

from refimpl import catalog
from refimpl.common import papers, records, schema
from refimpl.report import formats, glossary, pack_records, write_report
from refimpl.report.summary import summarize_run


@pytest.fixture(autouse=True)
def hide_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


def test_validation_selects_the_configuration_and_the_oracle_is_labelled(tmp_path):
    for seed, draw, linked, validation in [(0, 0, 10, 90), (0, 1, 50, 80), (1, 0, 30, 70), (1, 1, 20, 70)]:
        write_pacs_trial(
            tmp_path, "erm", linked, validation, seed=seed, draw=draw, settings={"steps": 1, "width": draw}
        )
    (row,) = read_table(tmp_path, "paper/generalization")
    assert row["Linked"] == "15.0 ± 5.0 (13.7 ± 1.8)"  # a tie goes to the last configuration
    assert row["Oracle"] == "40.0 ± 10.0"
    assert row["Seeds"] == "2"


def test_missing_metrics_render_as_incomplete(tmp_path):
    write_pacs_trial(tmp_path, "erm", 10)
    write_pacs_trial(tmp_path, "coral", None)
    write_pacs_trial(tmp_path, "cad", 30, targets=["photo"])
    erm, coral, cad = read_table(tmp_path, "paper/generalization")
    assert [row["Linked"].split()[0] for row in (erm, coral, cad)] == ["10.0", "n/a", "incomplete"]
    assert cad["Seeds"] == "incomplete: 1 of 4 targets"


def test_fond_table_has_the_layout_of_the_paper_and_marks_the_best(tmp_path):
    for method, split, linked in [("erm", "low", 30), ("erm", "high", 10), ("fond", "low", 20), ("fond", "high", 14)]:
        write_pacs_trial(tmp_path, method, linked, split=split)
    rows = read_table(tmp_path, "paper/fond2")
    assert list(rows[0]) == ["Split", "Method", "VLCS", "PACS", "OfficeHome", "Average"]
    assert list(rows[-1].values()) == [
        "Average",
        "FOND",
        "– (60.1 ± 2.0)",
        "17.0 (27.2 ± 0.9)",
        "– (40.5 ± 0.4)",
        "– (42.6)",
    ]
    markdown = (tmp_path / "report" / "paper" / "fond2.md").read_text("utf-8")
    assert markdown.split("**")[1::2] == ["30.0", "14.0", "20.0"]


def test_stand_in_is_named_in_the_title_and_decides_no_claim(tmp_path):
    tags = {
        "data": "cub-dt-images",
        "benchmark": "cub-dt",
        "study": "standard",
        "budget": "standard",
        "tables": ["tsda2"],
    }
    for seed in range(3):
        write_record(tmp_path, "tsda", {"target": 50 + seed}, seed=seed, **tags)
        write_record(tmp_path, "dann", {"target": 60}, seed=seed, **tags)
    stand_in, paper = read_table(tmp_path, "standard/tsda2")
    assert (stand_in["TSDA"], paper["TSDA"]) == ("51.0 ± 0.6", "– (82.4)")
    page = (tmp_path / "index.html").read_text("utf-8")
    assert "TSDA, Table 2, on a stand-in: CUB-DT (rebuilt from images)" in page
    assert "Stand-in: did not hold" in page
    assert {row["Verdict"] for row in read_table(tmp_path, "claims")} == {"Not run", ""}


def test_differences_are_paired_by_seed(tmp_path):
    for seed, (erm, fond) in enumerate([(10, 11), (30, 32), (50, 53)]):
        write_pacs_trial(tmp_path, "erm", erm, seed=seed)
        write_pacs_trial(tmp_path, "fond", fond, seed=seed)
    write_pacs_trial(tmp_path, "erm", 0, seed=3)
    row = read_table(tmp_path, "paper/differences")[0]
    assert (row["Methods"], row["Difference"], row["Pairs"]) == ("FOND − ERM", "'+2.0 [-0.5, +4.5]", "3")


def test_variants_are_paired_by_their_tags_and_not_by_their_captions(tmp_path):
    for method, caption, kind in [("tsda", "", ""), ("tsda", "x", "flat-taxonomy"), ("dann", "y", "flat-taxonomy")]:
        write_record(tmp_path, method, {"target": 1}, variant=caption, variant_kind=kind, shuffle=len(kind))
    write_record(tmp_path, "dann", {"target": 1}, variant="x", variant_kind="ablation", seed=1)
    pairs = [row["Methods"] for row in read_table(tmp_path, "single-runs/differences")]
    assert pairs == ["TSDA − TSDA x", "TSDA x − DANN y"]


def read_claim(root, statement):
    return next(row for row in read_table(root, "claims") if row["Claim"].startswith(statement))


@pytest.mark.parametrize(
    ("gains", "verdict"),
    [
        ([4, 5, 6], "Held"),
        ([-4, 5, 6], "Not confirmed"),
        ([-4, -5, -6], "Did not hold"),
        ([-0.5, 0, 0.5], "Did not hold"),  # below half of the paper's 5.4
    ],
)
def test_verdict_follows_the_interval(gains, verdict, tmp_path):
    for seed, gain in enumerate(gains):
        write_pacs_trial(tmp_path, "erm", 10, seed=seed)
        write_pacs_trial(tmp_path, "fond", 10 + gain, seed=seed)
    row = read_claim(tmp_path, "FOND beats ERM")
    assert row["Verdict"] == verdict
    assert row["Evidence"].endswith("(paper: +5.4)")
    row = read_claim(tmp_path, "FOND beats all seven baselines there")
    assert row["Verdict"] == ("Not confirmed" if verdict == "Held" else verdict)
    assert "only 1 of the 7 baselines ran" in row["Setting"]
    assert "--only fond2" in read_claim(tmp_path, "FOND beats all seven baselines on VLCS")["Evidence"]


def test_claim_over_all_baselines_fails_on_any_one(tmp_path):
    for seed in range(2):
        for method in papers.FOND_BASELINES:
            write_pacs_trial(tmp_path, method, 30 if method == "cad" else 10, seed=seed)
        write_pacs_trial(tmp_path, "fond", 20 + seed / 10, seed=seed)
    row = read_claim(tmp_path, "FOND beats all seven baselines there")
    assert (row["Verdict"], row["Evidence"][:10]) == ("Did not hold", "FOND − CAD")


def test_longest_training_decides_a_claim_and_one_seed_is_paired_by_target(tmp_path):
    for index, target in enumerate(PACS_TARGETS):
        for study, step_count, gain in [("short", 100, -10), ("long", 5001, 10)]:
            options = {"targets": [target], "study": study, "settings": {"steps": step_count, "width": 8}}
            write_pacs_trial(tmp_path, "erm", 20, **options)
            write_pacs_trial(tmp_path, "fond", 20 + gain + index, **options)
    row = read_claim(tmp_path, "FOND beats ERM")
    assert row["Verdict"] == "Held"
    assert "5,001 steps" in row["Setting"] and "4 target domains" in row["Setting"]


@pytest.mark.parametrize("name", ["index.html", "report/notes.txt"])
def test_files_of_another_program_are_never_replaced(name, tmp_path):
    write_pacs_trial(tmp_path, "erm", 10)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("user content")
    with pytest.raises(ValueError, match="not part of a refimpl report"):
        write_report(tmp_path)
    assert (tmp_path / name).read_text() == "user content"


def test_recall_by_class_and_sampling_error(tmp_path):
    confusion = {"rows": "the targets", "counts": {"cat": {"cat": 6, "dog": 3, "owl": 1}, "dog": {"dog": 5}}}
    write_record(tmp_path, "dann", {"target": 70, "sampling_error": 4.2}, {"confusion": confusion})
    rows = read_table(tmp_path, "single-runs/classes")
    actual = [(row["Class"], row["Recall"], row["Most often confused with"]) for row in rows]
    assert actual == [("cat", "60.0", "dog (30%)"), ("dog", "100.0", "")]
    assert read_table(tmp_path, "single-runs/adaptation")[0]["Sampling error"] == "4.2"


def test_regression_marks_the_highest_r2_and_the_lowest_error(tmp_path):
    for method, r2, rmse in [("linear", 0.25, 1234.5), ("tsda", 0.5, 0.01234)]:
        write_record(tmp_path, method, {"r2": r2, "rmse": rmse, "per_domain": {"west": r2}}, task="regression")
    assert "TSDA 0.500, LINEAR 0.250" in write_report(tmp_path)
    directory = tmp_path / "report" / "single-runs"
    assert (directory / "adaptation-regression.md").read_text("utf-8").split("**")[1::2] == ["0.500", "0.01234"]
    assert read_table(tmp_path, "single-runs/domains1") == [{"Target": "west", "LINEAR": "0.250", "TSDA": "0.500"}]


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        ({"r2": 0.5, "rmse": 12.0}, "R² 0.500 and RMSE 12, on the targets"),
        ({"r2": None, "rmse": None}, "R² 0.750, on the sources' training rows"),
    ],
)
def test_summary_of_a_regression_run_says_which_rows_were_scored(metrics, expected, tmp_path):
    record = write_record(tmp_path, "tsda", metrics, {"selected": {"validation": 0.75}}, task="regression")
    assert summarize_run(record) == expected


def test_grouped_benchmark_weighs_tables_equally(tmp_path):
    tasks = [("a", "scattered", 50, 54), ("a", "skewed", 70, 74), ("b", "scattered", 90, 88)]
    for name, kind, linear, ours in tasks:
        for method, accuracy in [("linear", linear), ("tsda+", ours)]:
            metrics = {"overall": accuracy, "balanced_accuracy": 50, "brier": 100 - accuracy}
            options = {"data": f"{name}:{kind}:5", "benchmark": name, "data_id": name + kind, "tables": ["grouped"]}
            write_record(tmp_path, method, metrics, **options)
    _, row = read_table(tmp_path, "single-runs/classification")
    assert (row["Accuracy"], row["Worst table"], row["Gain over LINEAR"]) == ("76.0", "-2.0", "'+1.0 [-37.1, +39.1]")


@pytest.mark.parametrize("is_packed", [False, True])
def test_records_of_format_1_give_the_figures_that_their_release_printed(is_packed, tmp_path):
    root = tmp_path / "loose"
    shutil.copytree(ROOT / "tests" / "saved" / "records" / "runs", root / "runs")
    if is_packed:
        pack_records(root, tmp_path / "packed")
        root = tmp_path / "packed"
    erm, cad = read_table(root, "standard-cpu/generalization")
    assert list(erm.values()) == ["ERM", "13.0 (13.7 ± 1.8)", "68.0", "47.2", "52.3", "1"]
    assert cad["Seeds"] == "incomplete: 2 of 4 targets"
    assert read_table(root, "standard-cpu/tsda3")[0] == {
        "Data": "DT-14",
        "TSDA": "55.6 ± 26.3 (100.0)",
        "Majority": "50.0",
    }


def test_other_data_settings_and_studies_are_never_averaged(tmp_path):
    write_pacs_trial(tmp_path, "erm", 10)
    write_pacs_trial(tmp_path, "erm", 20, data_id="other")
    write_pacs_trial(tmp_path, "erm", 30, settings={"steps": 1, "width": 8})
    write_pacs_trial(tmp_path, "erm", 40, study="quick", seed=1)
    assert sorted(row["Linked"][:4] for row in read_table(tmp_path, "paper/generalization")) == ["10.0", "20.0", "30.0"]


def test_older_version_of_a_method_is_labelled(tmp_path):
    write_record(tmp_path, "tsda+", {"target": 10})
    write_record(tmp_path, "tsda+", {"target": 20}, {"code": schema.format_code_version({"method": 2})}, seed=1)
    actual = {row["Method"]: row["Accuracy"] for row in read_table(tmp_path, "single-runs/adaptation")}
    assert actual == {"TSDA+": "20.0", "TSDA+ (version 1)": "10.0"}


def test_damaged_record_failed_run_and_missing_matplotlib_are_reported(tmp_path, caplog):
    config = write_record(tmp_path, "dann", {"target": 10})["config"] | {"seed": 1}
    records.write_record(tmp_path / "failed", {"config": config, "reason": "out of memory"}, records.FAILURE_FILE)
    (tmp_path / "result.json").write_text('{"format": 1, "con')
    summary = write_report(tmp_path)
    assert "out of memory" in summary
    assert "need matplotlib" in summary
    assert "damaged record" in caplog.text


def test_names_are_escaped_in_every_format(tmp_path):
    name = r"=1+$\frac$ <b>&|_"
    write_record(tmp_path, "tsda", {"target": 1, "per_domain": {name: 1}})
    assert read_table(tmp_path, "single-runs/domains1")[0]["Target"] == "'" + name
    directory = tmp_path / "report" / "single-runs"
    latex = (directory / "domains1.tex").read_text("utf-8")
    assert r"=1+\$\textbackslash{}frac\$ \textless{}b\textgreater{}\&\textbar{}\_" in latex
    assert r"\<b\>\&\|\_" in (directory / "domains1.md").read_text("utf-8")
    assert [formats.escape_csv(text) for text in ("-1", "+", "-a", "a-b")] == ["-1", "+", "'-a", "a-b"]


def test_glossary_defines_every_method_under_its_title():
    assert {name: glossary.DEFINITIONS[name][0] for name in catalog.METHODS} == {
        name: entry.title for name, entry in catalog.METHODS.items()
    }
