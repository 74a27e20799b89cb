"""The rules for labels, each checked on a CSV file, an `.npz` file and data in memory."""

import numpy as np
import pandas as pd
import pytest

from refimpl.data import UNLABELLED, Columns, tabular


@pytest.fixture(params=["csv", "npz", "memory"])
def read_labels(request, tmp_path):
    """Return a function that reads labels, given as one list for each domain, from one form of input."""

    def read(*labels_by_domain, **options):
        y = np.array([label for labels in labels_by_domain for label in labels])
        domain = np.repeat(np.arange(len(labels_by_domain)), [len(labels) for labels in labels_by_domain])
        x = np.zeros((len(y), 1))
        if request.param == "memory":
            return tabular.from_memory(x, y, domain, **options)
        path = tmp_path / f"table.{request.param}"
        if request.param == "csv":
            pd.DataFrame({"domain": domain, "label": y, "x": 0}).to_csv(path, index=False)
        else:
            np.savez(path, x=x, y=y, domain=domain)
        return tabular.read_dataset(path, Columns(**options))

    return read


def get_row_labels(data):
    return " ".join("_" if index == UNLABELLED else data.classes[index] for index in data.y.tolist())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 1.0 2 | 10 NA null", "1 1 2 10 _ _"),
        ("-1 1 None | - ? #N/A", "-1 1 _ _ _ _"),
        ("None mild bad | None bad mild", "None mild bad None bad mild"),
        ("mild bad bad | None None unknown", "mild bad bad _ _ _"),
        ("+ - + | - + -", "+ - + - + -"),
        ("A A+ A- | C C++ C#", "A A+ A- C C++ C#"),
        ("01 1 | 1 2", "01 1 1 2"),
        (">50K <=50K | >50K. <=50K.", ">50K <=50K >50K <=50K"),
        ("cat dog | ｃａｔ dog,", "cat dog cat dog"),
        ("True False | 1 0.0 TRUE", "1 0 1 0 1"),
        ("True False | TRUE false", "TRUE False TRUE False"),
        ("a b | unlabelled Unlabeled | -1 -1", "a b _ _ _ _"),
        ("A E I O | U V i u 3", "A E I O U V i u 3"),
    ],
)
def test_text_labels(text, expected, read_labels):
    assert get_row_labels(read_labels(*(part.split() for part in text.split("|")))) == expected


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([[0, 1], [-1, -1]], "0 1 _ _"),
        ([[0, 1, 2], [-100, -100]], "0 1 2 _ _"),
        ([[0, 1], [np.nan, 1.0]], "0 1 _ 1"),
        ([[-1, 1], [-1, -1]], "-1 1 -1 -1"),
        ([[1, 1], [-1, -1]], "1 1 -1 -1"),
        ([[-1, 0, 1], [1, -1]], "-1 0 1 1 -1"),
        ([[-2, -1, 0, 1], [-1, -1]], "-2 -1 0 1 -1 -1"),
    ],
)
def test_numeric_labels(labels, expected, read_labels):
    assert get_row_labels(read_labels(*labels)) == expected


@pytest.mark.parametrize(
    ("labels", "keep_labels", "message"),
    [
        ([[0, 1, 2], [-1, 2]], ("-1",), "'-1' shares a domain"),
        ([[0, 1], [1, *[-1] * 20]], ("-1",), "'-1' shares a domain.*20 rows"),
        ([["a", "b"], ["a", "unlabelled"]], ("unlabelled",), "'unlabelled' shares a domain"),
        ([["Oak", "elm"], ["oak", "elm"]], ("Oak", "oak"), "'Oak', 'oak' differ only by case"),
        ([["y", "n"], ["Y", "n"]], ("Y",), "'Y', 'y' differ only by case"),
        ([["yes", "no"], ["yes?", "no"]], ("yes?",), "'yes', 'yes\\?' differ"),
    ],
)
def test_ambiguous_labels_raise_unless_kept(labels, keep_labels, message, read_labels):
    with pytest.raises(ValueError, match=f"{message}.*--keep-labels"):
        read_labels(*labels)
    assert get_row_labels(read_labels(*labels, keep_labels=keep_labels)) == " ".join(map(str, sum(labels, [])))


def test_missing_token_is_counted_unless_kept(read_labels, caplog):
    assert get_row_labels(read_labels(["EU", "NA", "AS", "NA"])) == "EU _ AS _"
    assert "2 rows labelled 'NA' count as unlabelled" in caplog.text
    assert get_row_labels(read_labels(["EU", "NA", "n/a"], keep_labels=("NA",))) == "EU NA _"


@pytest.mark.parametrize(
    "labels",
    [[0.5, 1, 1.5], list(range(18, 80)) * 3, [100 * value for value in range(30)], ["1,5", "2,25"], ["$3.50", "$4"]],
)
def test_continuous_labels_raise_without_a_task(labels, read_labels):
    with pytest.raises(ValueError, match="continuous.*--task regression"):
        read_labels(labels)


def test_numbers_that_are_classes(read_labels):
    assert len(read_labels(range(1, 500)).classes) == 499
    assert len(read_labels(list(range(100, 130)) * 3, task="classification").classes) == 30
    assert read_labels(["1.1", "1.10"], task="classification").classes == ("1.1", "1.10")
    for y in ([0.5, 1.5], 1000 + 7 * np.arange(50)):
        with pytest.raises(ValueError, match="continuous"):
            tabular.from_memory(np.zeros((len(y), 1)), y, ["a"] * len(y), task="classification")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([[0.5, np.nan], [1.7e9 + 0.25, -1]], [0.5, np.nan, 1.7e9 + 0.25, -1]),
        ([["1,5", "NA"], ["2", "unlabelled"]], [1.5, np.nan, 2, np.nan]),
        ([[3, 4], [-1, -1]], [3, 4, np.nan, np.nan]),
        ([[3, -4], [-1, -1]], [3, -4, -1, -1]),
    ],
)
def test_regression_labels_are_values(labels, expected, read_labels):
    data = read_labels(*labels, task="regression")
    np.testing.assert_array_equal(data.y, expected)
    assert (data.task, data.classes) == ("regression", ())
    assert data.is_labelled.tolist() == [not np.isnan(value) for value in expected]


@pytest.mark.parametrize("value", ["high", "inf"])
def test_invalid_regression_label_is_located(value, read_labels):
    with pytest.raises(ValueError, match=f"(row 1|line 3), column '(label|y)' holds '{value}'"):
        read_labels(["1", value], task="regression")


def test_labels_are_matched_for_scoring():
    assert tabular.match_labels([True, 0.0, "1", None, -1, 7], ["0", "1"]).tolist() == [1, 0, 1, -1, -1, 2]
    assert tabular.match_labels([1, 0], ["False", "True"]).tolist() == [1, 0]
    assert tabular.match_labels(["Cat.", "i", "NA"], ["I", "NA", "cat", "i"]).tolist() == [2, 3, 1]
    assert tabular.match_labels([0, 1, -1], ["0", "1"], ["a", "a", "b"]).tolist() == [0, 1, -1]
    assert tabular.match_labels([-1, 1, -1], ["0", "1"], ["a", "a", "b"]).tolist() == [2, 1, 2]


@pytest.mark.parametrize("y", [[True, False], [3, 1], ["b", "a"], [1.0, 0.0]])
def test_class_values_keep_their_type(y):
    data = tabular.from_memory(np.eye(2), y, ["a", "a"])
    values = tabular.get_class_values(y, data.classes).tolist()
    assert values == y[::-1] and type(values[0]) is type(y[0])
