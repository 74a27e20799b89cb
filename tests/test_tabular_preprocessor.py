import datetime
import io
import warnings

import numpy as np
import pandas as pd
import polars
import pytest
import torch
from helpers import ROOT
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from refimpl.data import Columns, tabular
from refimpl.data.preprocessing import load_preprocessor, preprocess_dataset
from refimpl.estimator import DomainClassifier
from refimpl.runs import Run, train_run

CASES = ROOT / "tests" / "cases"
ROW_COUNT = 480
DOMAIN = np.arange(ROW_COUNT) % 4
IS_TARGET = DOMAIN == 3
LABELS = np.random.default_rng(0).integers(3, size=ROW_COUNT)
NOISE = np.random.default_rng(1).normal(size=ROW_COUNT)
SHIFT_WARNING = "differ from the training rows"


def preprocess(x, adapts=False):
    """Return the features of `x`, and its preprocessor after saving and loading."""
    data = tabular.from_memory(x, LABELS[: len(x)], DOMAIN[: len(x)])
    data, preprocessor = preprocess_dataset(data, [0, 1, 2], adapts)
    return data.x.numpy(), save_and_load(preprocessor)


def save_and_load(preprocessor):
    torch.save(preprocessor.to_dict(), file := io.BytesIO())
    return load_preprocessor(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def predict_linearly(x, y=LABELS):
    features = preprocess(x)[0].astype(float)
    return (
        make_pipeline(StandardScaler(), LogisticRegression()).fit(features[~IS_TARGET], y[~IS_TARGET]).predict(features)
    )


@pytest.mark.parametrize(
    ("name", "summary_line"),
    [
        ("clean", "numbers: f0, f1, f2"),
        ("constant_column", "left out, constant in the sources: f3"),
        ("float_labels", "numbers: f0, f1, f2"),
        ("nfd", "numbers: f0, f1, f2"),
        ("offset", "large offset subtracted: f0"),
        ("r_na", "rows without a label: 80, 60 in the sources"),
        ("sentinel_source", "cells far out of range: 1 in f0"),
    ],
)
def test_case_file_scores_as_the_clean_file(name, summary_line, tmp_path):
    path = CASES / f"{name}.csv"
    data = tabular.read_dataset(path)
    data, preprocessor = preprocess_dataset(data, data.split_source_target(["d"])[0])
    assert len(data.classes) == 2 and summary_line in preprocessor.format_summary()
    assert train_run(Run("erm", str(path), ["d"], settings={"steps": 100}), tmp_path)["metrics"]["overall"] == 100
    assert torch.equal(save_and_load(preprocessor).rows(path)[1], data.x)


def test_ambiguous_thousands_separator_is_located():
    with pytest.raises(ValueError, match="line 3, column 'mass' holds '1.250'.*thousands separator"):
        preprocess_dataset(tabular.read_dataset(CASES / "thousands_de.csv"), [0])


# Numbers


@pytest.mark.parametrize("value", [-9999, 999, -3.4e38, 1e300, np.inf])
@pytest.mark.parametrize("fraction", [0.002, 0.05, 0.3])
def test_no_data_value_harms_only_its_own_rows(value, fraction):
    depth = 40 + 3 * LABELS + 0.5 * NOISE
    is_spoilt = np.random.default_rng(2).permutation(ROW_COUNT) < fraction * ROW_COUNT
    x = np.where(is_spoilt, value, depth)[:, None]
    for adapts in (False, True):
        features = preprocess(x, adapts)[0][:, 0]
        assert np.array_equal(features[~is_spoilt], depth[~is_spoilt].astype(np.float32))
        assert np.abs(features - 43).max() < 13
    assert (predict_linearly(x) == LABELS)[~is_spoilt].mean() > 0.97


@pytest.mark.filterwarnings(f"ignore:.*{SHIFT_WARNING}")
@pytest.mark.parametrize("method", ["linear-by-domain", "tsda+"])
@pytest.mark.parametrize("is_target_unseen", [False, True])
def test_no_data_value_does_not_harm_the_other_rows_of_a_target(method, is_target_unseen):
    is_spoilt = IS_TARGET & (np.random.default_rng(2).random(ROW_COUNT) < 0.25)
    x = np.where(is_spoilt, -9999, 3 * LABELS + 0.5 * NOISE)[:, None]
    rows = ~IS_TARGET if is_target_unseen else slice(None)
    model = DomainClassifier(method).fit(x[rows], np.where(IS_TARGET, np.nan, LABELS)[rows], DOMAIN[rows])
    assert (model.predict(x, DOMAIN) == LABELS)[IS_TARGET & ~is_spoilt].mean() > 0.95


@pytest.mark.parametrize("codes", [[997, 998, 999], [-9999, -8888], [97, 98, 99]])
def test_several_no_data_codes_do_not_hide_a_binary_column(codes):
    rng = np.random.default_rng(2)
    is_coded = rng.random(ROW_COUNT) < 0.1
    answers = np.where(is_coded, rng.choice(codes, ROW_COUNT), LABELS == 1)[:, None]
    assert np.array_equal(preprocess(answers)[0][~is_coded, 0], answers[~is_coded, 0])
    assert (predict_linearly(answers, LABELS == 1) == (LABELS == 1))[~is_coded].all()


@pytest.mark.parametrize("domain", [0, 3])
def test_no_data_value_that_fills_a_domain_is_bounded(domain):
    features = preprocess(np.where(domain == DOMAIN, -9999, NOISE)[:, None], adapts=True)[0]
    assert features[:, 0].min() > -10


@pytest.mark.parametrize("fault_values", [[0], [-9999], [0, 110], np.linspace(0, 1, 50)])
def test_rare_extreme_value_remains_informative(fault_values):
    rng = np.random.default_rng(1)
    is_fault = rng.random(ROW_COUNT) < 0.05
    volts = np.where(is_fault, rng.choice(fault_values, ROW_COUNT), 230 + 2 * NOISE).round(2)
    assert np.array_equal(predict_linearly(volts[:, None], is_fault), is_fault)


def test_frequent_extreme_values_are_distinguished():
    volts = np.choose(LABELS, [0, 110, (230 + NOISE).round(1)])
    assert np.array_equal(predict_linearly(volts[:, None]), LABELS)


@pytest.mark.filterwarnings(f"ignore:.*{SHIFT_WARNING}")
@pytest.mark.parametrize("scale", [1e-60, 1, 1e60])
def test_transform_is_bounded_and_increasing(scale):
    preprocessor = preprocess(scale * NOISE[:, None])[1]
    magnitudes = np.geomspace(0.01, 1e9, 200)
    values = scale * np.concatenate([[-np.inf], -magnitudes[::-1], magnitudes, [np.inf]])
    features = preprocessor.rows(values[:, None])[1][:, 0]
    assert (features.diff() > 0).all()
    assert features.abs().max() < 10 * preprocessor.rows([[scale]])[1]


def test_ordinary_distributions_are_unchanged():
    rng = np.random.default_rng(0)
    uniform = rng.random(ROW_COUNT)
    columns = [NOISE, np.exp(0.7 * NOISE), rng.standard_t(5, ROW_COUNT), rng.poisson(2, ROW_COUNT), uniform < 0.02]
    columns += [np.maximum(NOISE - 1, 0), rng.choice([199, 499, 999], ROW_COUNT), NOISE + 100 * (DOMAIN == 1)]
    x = np.stack(columns, 1).astype(np.float32)
    assert np.array_equal(preprocess(x)[0], x)


@pytest.mark.filterwarnings(f"ignore:.*{SHIFT_WARNING}")
@pytest.mark.parametrize(("offset", "scale"), [(6, 1), (-1000, 1), (0, 30)])
def test_shifted_domain_stays_linear_in_adaptation(offset, scale):
    x = np.where(IS_TARGET, offset + scale * NOISE, NOISE).astype(np.float32)[:, None]
    features, preprocessor = preprocess(x, adapts=True)
    assert np.array_equal(features, x)
    assert preprocessor.rows(x[[3]], "3")[1] == x[3, 0]
    preprocessor = preprocess(NOISE[:, None], adapts=True)[1]
    new_rows = np.vstack([x[IS_TARGET], [[-1e9]]])
    features = preprocessor.rows(new_rows, "new")[1].numpy()
    assert np.array_equal(features[:-1], new_rows[:-1]) and features[-1] > -1100


@pytest.mark.parametrize("constant", [0.1, 1e-9, 3e12, np.where(np.arange(ROW_COUNT) % 3, 0.3, 0.1 + 0.2), "same"])
def test_column_that_is_constant_in_the_sources_has_no_effect(constant):
    frame = pd.DataFrame({"x": NOISE, "c": constant})
    frame.loc[IS_TARGET, "c"] *= 10
    assert np.array_equal(preprocess(frame)[0], preprocess(frame[["x"]])[0])


@pytest.mark.parametrize("offset", [1e6, -1.7e9, 1.7e12])
def test_offset_costs_no_precision(offset, tmp_path):
    np.savez(path := tmp_path / "rows.npz", x=NOISE[:, None] + offset, y=LABELS, domain=DOMAIN)
    data, preprocessor = preprocess_dataset(tabular.read_dataset(path), [0, 1, 2])
    assert np.ptp(data.x[:, 0].numpy() - NOISE) < 1e-3
    assert torch.equal(preprocessor.rows(path)[1], data.x)


# Which columns are kept


@pytest.mark.parametrize(
    "column",
    [
        {"ticked": np.where(LABELS == 1, 1, np.nan)},
        {"ticked": np.where(LABELS == 1, None, "x")},
        {"continent": np.array(["EU", "NA", "AS"])[LABELS]},
        {"dose": np.where(LABELS == 1, np.nan, NOISE)},
        {"grade": np.array(["20-40-60", "18-46-00", "20-40-60"])[LABELS]},
        {"grade": np.array(["10-10-10", "12-12-12", "20-10-10"])[LABELS]},
        {"grade": [f"{20 + index % 7}-{40 + label}-60" for index, label in enumerate(LABELS)]},
        {"version": [f"1.{label}.{index % 7}" for index, label in enumerate(LABELS)]},
        {"SoilID": [f"s{3 * (index % 7) + label}" for index, label in enumerate(LABELS)]},
        {"index": 100 * (LABELS == 1) + np.arange(ROW_COUNT) % 31},
        {"user_id": [f"u{index // 4 % 37}-{label == 1}" for index, label in enumerate(LABELS)]},
    ],
    ids=lambda column: next(iter(column)),
)
def test_informative_column_is_kept(column):
    assert np.mean(predict_linearly(pd.DataFrame(column), LABELS == 1) == (LABELS == 1)) > 0.95


@pytest.mark.parametrize(
    "convert",
    [
        *(lambda days, spec=spec: days.strftime(spec) for spec in ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y")),
        *(lambda days, spec=spec: days.strftime(spec) for spec in ("%d-%b-%y", "%B %d, %Y", "%a %d %b %Y %H:%M")),
        lambda days: days.strftime("%Y-%m-%dT%H:%M:%S+01:00"),
        lambda days: days,
        lambda days: days.tz_localize("UTC"),
        lambda days: days.date,
    ],
)
def test_dates_are_treated_alike_in_every_spelling(convert):
    days = pd.Timestamp("2024-01-20") + pd.to_timedelta(np.arange(ROW_COUNT) % 41, "D")
    frame = pd.DataFrame({"day": convert(days), "visit": convert(days[LABELS])})
    assert preprocess(frame)[1].format_summary() == "categories: visit (3)\nleft out, dates: day"


@pytest.fixture
def survey():
    rng = np.random.default_rng(0)
    columns = {
        "row": rng.permutation(ROW_COUNT),
        "mass": np.where(np.arange(ROW_COUNT) == 4, np.nan, rng.normal(3, 0.5, ROW_COUNT).round(2)),
        "doors": np.array(["02", "4", "5more"])[np.arange(ROW_COUNT) % 3],
        "wet": rng.random(ROW_COUNT) < 0.5,
        "ticked": np.where(rng.random(ROW_COUNT) < 0.5, "x", None),
        "day": [datetime.date(2024, 1, day) for day in rng.integers(1, 30, ROW_COUNT)],
        "note": [f"seen, by no. {row}" for row in range(ROW_COUNT)],
    }
    return pd.DataFrame(columns)


def test_mixed_table(survey):
    x, preprocessor = preprocess(survey)
    assert x[4, 0] == pytest.approx(survey.mass[~IS_TARGET].median())
    assert np.array_equal(x[:, 1:], np.c_[pd.get_dummies(survey.doors), survey.wet, survey.ticked.notna()])
    for line in ["categories: doors (3), wet (2), ticked (2)", "an id: row", "dates: day", "free text: note"]:
        assert line in preprocessor.format_summary()


@pytest.mark.parametrize(("rows_per_category", "feature_count"), [(2, 100), (16, 150)])
def test_only_frequent_categories_are_encoded_beyond_the_first_hundred(rows_per_category, feature_count):
    rows = np.arange(2400)
    frame = pd.DataFrame({"code": [f"c{row // rows_per_category}" for row in rows]})
    data, preprocessor = preprocess_dataset(tabular.from_memory(frame, rows % 2, rows % 2), [0, 1])
    assert data.feature_count == feature_count
    with warnings.catch_warnings(action="error"):
        preprocessor.rows(frame)


def test_durations_are_numbers_and_lists_are_text():
    frame = pd.DataFrame({"wait": pd.to_timedelta(LABELS, "min"), "tags": [[row] for row in range(ROW_COUNT)]})
    assert np.array_equal(preprocess(frame)[0], 60 * LABELS[:, None])
    assert frame.wait.dtype.kind == "m"


def test_generalization_learns_nothing_from_the_targets(survey):
    changed = survey.copy()
    changed.loc[IS_TARGET, ["row", "doors", "note"]] = [7, "new", "same"]
    changed.loc[IS_TARGET, "mass"] += 1000
    assert str(preprocess(survey)[1].to_dict()) == str(preprocess(changed)[1].to_dict())


@pytest.mark.parametrize(
    ("rows", "template"),
    [([5], "about {}"), ([7], "<{}"), (range(5, 60), "<{}"), (range(ROW_COUNT), "{} kg"), (range(ROW_COUNT), "USD {}")],
)
def test_text_among_numbers_is_located(survey, rows, template, tmp_path):
    mass = [template.format(value) if row in rows else value for row, value in enumerate(survey.mass.fillna(3))]
    pd.DataFrame({"domain": DOMAIN, "label": LABELS, "mass": mass}).to_csv(tmp_path / "rows.csv")
    with pytest.raises(ValueError, match=f"line {rows[0] + 2}, column 'mass' holds '{mass[rows[0]]}'"):
        preprocess_dataset(tabular.read_dataset(tmp_path / "rows.csv"), [0, 1, 2])


def test_one_error_lists_every_unreadable_column():
    frame = pd.DataFrame({name: NOISE.round(2).astype(str) for name in "abcd"})
    frame.loc[0, "a"] = "about 3"
    frame.loc[3, "b"] = "<1"
    frame.loc[1, "d"] = "0,5"
    with pytest.raises(ValueError, match="(?s)3 columns.*column 'a'.*row 3, column 'b'.*column 'd'.*ambiguous"):
        preprocess(frame)


def test_summary_of_wide_table_is_short():
    x = np.random.default_rng(0).normal(size=(20, 4096))
    x[:2] = np.nan
    lines = preprocess(pd.DataFrame(x).add_prefix("feature "))[1].format_summary().splitlines()
    assert len(lines) < 12 and max(map(len, lines)) <= 120
    with pytest.raises(ValueError, match="no feature column is of use"):
        preprocess(np.ones((20, 2)))


# Prediction


@pytest.mark.filterwarnings(f"ignore:.*{SHIFT_WARNING}")
@pytest.mark.parametrize("options", [{}, {"sep": ";", "decimal": ","}, {"sep": "\t", "na_rep": "NA"}])
def test_single_rows_are_read_as_in_training(survey, options, tmp_path):
    frame = survey.assign(kind=LABELS, site=DOMAIN)
    frame.to_csv(path := tmp_path / "rows.csv", **options)
    raw_data = tabular.read_dataset(path, Columns("kind", ("site",)))
    data, preprocessor = preprocess_dataset(raw_data, [0, 1, 2])
    assert np.array_equal(data.x, preprocess(survey)[0])
    preprocessor = save_and_load(preprocessor)
    assert torch.equal(preprocessor.rows(raw_data)[1], data.x)
    for row in range(6):
        single_row = frame.iloc[[row], ::-1].drop(columns=["kind", "note"]).assign(extra="?!")
        single_row.to_csv(path, index=False, **options)
        for source, name in [(path, "2"), (single_row, str(row))]:
            names, x, domains = preprocessor.rows(source)
            assert (names, domains) == ([name], [str(row % 4)])
            assert torch.equal(x[0], data.x[row])
    single_row.assign(mass=3.255, doors="unseen", wet="YES").drop(columns="site").to_csv(path, **options)
    _, x, domains = preprocessor.rows(path)
    assert x[0, :5].tolist() == pytest.approx([3.255, 1 / 3, 1 / 3, 1 / 3, 1]) and domains is None
    with pytest.raises(ValueError, match="lacks the column 'mass'; it has 'row'"):
        preprocessor.rows(survey.drop(columns="mass"))


@pytest.mark.parametrize(
    ("fitted", "predicted"),
    [
        (["04", "07", "09"], [4, 7.0, 9]),
        ([4, 7, 9], ["04", "7.00", "+9"]),
        (["1.50", "2.5", "none"], [1.5, "2,5", "None"]),
        (["clay", "fine sand", "silt"], ["Clay", "FINE  SAND", " ｓｉｌｔ"]),
        (["A", "a", "b"], ["A", "a", "B"]),
        ([True, False, "maybe"], [1, "no", "Maybe"]),
    ],
)
def test_category_spelling_differs_at_prediction(fitted, predicted):
    x, preprocessor = preprocess(pd.DataFrame({"code": pd.Categorical(np.array(fitted, object)[LABELS])}))
    assert np.array_equal(preprocessor.rows(pd.DataFrame({"code": np.array(predicted, object)[LABELS]}))[1], x)


def test_spellings_of_a_word_are_one_category_in_training():
    soil = np.array(["clay", "sand", "silt"], object)[LABELS]
    expected = preprocess(pd.DataFrame({"soil": soil}))[0]
    soil[:3] = [soil[0].upper(), soil[1] + ".", soil[2].title()]
    assert np.array_equal(preprocess(pd.DataFrame({"soil": soil}))[0], expected)
    genotypes = pd.DataFrame({"genotype": np.array(["AA", "Aa", "aa"])[LABELS]})
    assert np.array_equal(preprocess(genotypes)[0], expected)


@pytest.mark.parametrize("values", [[True, False], ["yes", "No"]])
def test_booleans_are_read_where_training_had_zero_and_one(values):
    preprocessor = preprocess(pd.DataFrame({"flag": LABELS % 2}))[1]
    assert preprocessor.rows(pd.DataFrame({"flag": values}))[1].tolist() == [[1], [0]]


@pytest.mark.parametrize("names", [["a", "b", "c"], [0, 1, 2], [2, 0, 1], [10, 20, 30]])
def test_columns_match_by_name(names):
    frame = pd.DataFrame(np.c_[NOISE, LABELS, DOMAIN], columns=names)
    x, preprocessor = preprocess(frame)
    sources = [frame[sorted(names)], frame.iloc[:, ::-1], frame.to_numpy()]
    for source in [*sources, polars.from_pandas(frame.iloc[:, ::-1].rename(columns=str))]:
        assert np.array_equal(preprocessor.rows(source)[1], x)
    with pytest.raises(ValueError, match=f"lacks the column '{names[0]}'"):
        preprocessor.rows(frame.set_axis([99, *names[1:]], axis=1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.assign(mass=np.nan), r"'mass' \(480 blank\)"),
        (lambda frame: frame.assign(mass=1000 * frame.mass), r"'mass' \(1 blank, 479 far out of range\)"),
        (lambda frame: frame.assign(doors=frame.doors.replace({"02": "two", "4": "four"})), r"'doors' \(320 unseen\)"),
    ],
)
def test_column_unlike_training_warns(change, message, survey):
    preprocessor = preprocess(survey)[1]
    with warnings.catch_warnings(action="error"):
        preprocessor.rows(survey.assign(ticked=None))
    with pytest.warns(UserWarning, match=message):
        preprocessor.rows(change(survey))
