import dataclasses
import pickle
import sys

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
import torch
from helpers import ROOT

from refimpl.common.names import normalize_name
from refimpl.data import Columns, synthetic, tabular
from refimpl.data.preprocessing import load_preprocessor, preprocess_dataset
from refimpl.data.tabular import arrays, files

CLEAN = 'domain,label,x,y\nZürich,"a, b",1.5,-2\nZürich,007,0.25,3e2\nNA,,4,5\n'


def read_csv_text(tmp_path, text, encoding="utf-8", **columns):
    (tmp_path / "rows.csv").write_bytes(text.encode(encoding))
    return tabular.read_dataset(tmp_path / "rows.csv", Columns(**columns))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        ("# exported today\n" + CLEAN + "\nSource: a survey,,,\n", "utf-8"),
        (CLEAN.replace("NA,", "domain,label,x,y\nNA,"), "utf-8"),
        ('domain label  x y\nZürich "a, b" 1.5 -2\nZürich 007  0.25 300\nNA NA 4 5\n', "utf-8"),
        ("domain|label|x|y\n Zu\u0308rich |a, b|$1.50|(2)\nZürich|007|25%|300\nNA|N/A|4|5\n", "utf-8"),
        (CLEAN.replace("0.25", "０．２５"), "utf-8"),
        (CLEAN + "Total,,5.75,303\n", "utf-8"),
        ('domain, label, x, y\nZürich, "a, b", 1.5, -2\nZürich, 007, 0.25, 3e2\nNA, , 4, 5\n', "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace("\n", "\r"), "cp1252"),
        ("domain\tlabel\tx\ty\nZürich\ta, b\t1.5\t-2\nZürich\t007\t0.25\t3e2\nNA\t\t4\t5", "utf-16"),
        (
            "sep=;\nDomain survey; 2024\n;;;\n Domain ;LABEL;x; y\n"
            "Zürich;a, b;1,5;-2\n;;;\nZürich;007;0,25;300\nNA; ;4;5\n",
            "utf-8",
        ),
        ('"x","label","y","domain",,\n"1,5","a, b",\u22122,Zürich,,\n"0,25",007,300,Zürich\n\n4,,5,NA,,\n', "utf-8"),
        (',domain,label,x,y\n0,Zürich,"a, b",1.5,-2\n1,Zürich,007,0.25,3e2\n2,NA,,4,5\n', "utf-8"),
    ],
)
def test_csv_dialects_equal_the_clean_file(text, encoding, tmp_path):
    data = read_csv_text(tmp_path, text, encoding)
    assert (data.domains, data.classes, data.table.names) == (("NA", "Zürich"), ("007", "a, b"), ("x", "y"))
    assert data.x.tolist() == [[1.5, -2], [0.25, 300], [4, 5]] and data.y.tolist() == [1, 0, -1]
    assert data.split_source_target([]) == ([1], [0])
    assert data.fingerprint == read_csv_text(tmp_path, CLEAN).fingerprint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("domain,x\na,1\n", "line 1 lacks the column 'label'"),
        ("domain,label,x,x\na,b,1,2\n", "line 1, column 4 repeats"),
        ("domain,label,x,Label\na,b,1,b\n", "repeats the column 'label'"),
        ("domain,label\na,b\n", "no feature column"),
        ("title\ndomain,label,x\n", "no data row below the header on line 2"),
        ("domain,label,x,y\na,b,1,2\n\na,b,1\n", "line 4, column 4"),
        ("domain,label,x\na,b,1,5\n", "line 2, column 4"),
        ('domain,label,x\n"a\nb",c,1\n,b,\n', "line 4, column 'domain' is blank"),
        ("domain,label,x\n,b,1\n", "line 2, column 'domain' is blank"),
        ('domain,label,x\na,"b,1\n', "line 2 is badly quoted"),
        ('domain,label,x\na,b,"1,234"\n', "ambiguous"),
        ("domain;label;x\na;b;1.5\na;b;0,5\n", "line 2.*both decimal points and commas"),
        ("domain\tlabel\tx\na\tb\t95\na\tb\t1.250\n", "line 3.*thousands separator"),
        ("domain;label;x\na;b;950\na;b;1,250\n", "line 3.*thousands separator"),
        ("PK\x03\x04\x00\x00", "not a text file"),
    ],
)
def test_malformed_csv_error_gives_the_location(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        preprocess_dataset(read_csv_text(tmp_path, text), [0])


@pytest.mark.parametrize(
    "rows",
    [
        "a;b;950;0,5\na;b;1.250;1",
        "a;b;950,00;1\na;b;1.250,00;1",
        "a;b;950;1\na;b;1 250;1",
        "a;b;950;1\na;b;1'250;1",
        "a;b;950;0.5\na;b;1,250;1",
    ],
)
def test_thousands_separators_are_read_where_the_file_shows_its_decimal_mark(rows, tmp_path):
    assert read_csv_text(tmp_path, "domain;label;x;y\n" + rows).x[:, 0].tolist() == [950, 1250]


def test_domains_that_differ_only_by_case_log_a_warning(tmp_path, caplog):
    assert read_csv_text(tmp_path, "domain,label,x\nOak,a,1\noak,b,2\n").domains == ("Oak", "oak")
    assert "'Oak', 'oak' differ only by case" in caplog.text


def test_unnamed_column_of_data_is_kept(tmp_path):
    data = read_csv_text(tmp_path, ",domain,label,,x,\n0,a,p,1.5,1,\n1,a,q,2.5,2,see below\n2,b,p,0.5,3,\n")
    assert data.table.names == ("Unnamed: 3", "x")
    assert data.x[:, 0].tolist() == [1.5, 2.5, 0.5]


MIXED = pd.DataFrame(
    {
        "domain": ["a", "a", "NA", "NA"],
        "label": [1, 2, None, 1],
        "mass": [0.25, None, 1.5, 1250],
        "soil": ["clay", "sand", None, "clay"],
        "wet": [True, False, True, True],
    }
)


def write_workbook_with_title_and_notes(path):
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame([["About this survey"]]).to_excel(writer, sheet_name="notes", header=False, index=False)
        pd.DataFrame([["Survey, 2024"]]).to_excel(writer, sheet_name="data", header=False, index=False)
        MIXED.to_excel(writer, sheet_name="data", index=False, startrow=2, startcol=1)


@pytest.mark.parametrize(
    ("name", "write_file"),
    [
        *((f"t.csv.{suffix}", MIXED.to_csv) for suffix in ("gz", "bz2", "xz", "zip")),
        ("T.TSV.GZ", lambda path: MIXED.to_csv(path, sep="\t", encoding="utf-16")),
        ("t.parquet", MIXED.to_parquet),
        ("t.parquet", MIXED.convert_dtypes().set_index("domain").to_parquet),
        ("t.xlsx", MIXED.to_excel),
        ("t.xlsx", write_workbook_with_title_and_notes),
    ],
)
def test_other_formats_equal_csv(name, write_file, tmp_path):
    write_file(tmp_path / name)
    assert (
        tabular.read_dataset(tmp_path / name).fingerprint
        == read_csv_text(tmp_path, MIXED.to_csv(index=False)).fingerprint
    )


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet", "t.xlsx", "t.zip"])
def test_damaged_file_is_named(name, tmp_path):
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(ValueError, match=f"cannot read .*{name}"):
        tabular.read_dataset(tmp_path / name)


def test_workbook_errors(tmp_path, monkeypatch):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as writer:
        MIXED.to_excel(writer, sheet_name="2023")
        MIXED.to_excel(writer, sheet_name="2024")
    with pytest.raises(ValueError, match="worksheets '2023', '2024'"):
        tabular.read_dataset(path)
    MIXED.assign(domain=["a", None, "b", "b"]).to_excel(path, startrow=3)
    with pytest.raises(ValueError, match="line 6, column 'domain' is blank"):
        tabular.read_dataset(path)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ValueError, match="openpyxl"):
        tabular.read_dataset(path)


@pytest.mark.parametrize("convert", [polars.from_pandas, pyarrow.table, lambda frame: polars.from_pandas(frame).lazy()])
def test_other_frame_libraries_equal_pandas(convert):
    x = MIXED[["mass", "soil", "wet"]].assign(zone=pd.Categorical(["1", "2", "1", None]))
    expected = tabular.from_memory(x, MIXED.label, MIXED[["domain"]])
    labels = polars.Series(MIXED.label) if convert is not pyarrow.table else pyarrow.array(MIXED.label)
    assert tabular.from_memory(convert(x), labels, convert(MIXED[["domain"]])).fingerprint == expected.fingerprint


def test_sample_weights_are_validated_and_fingerprinted():
    arguments = np.eye(3), [0, 1, None], ["a", "a", "b"]
    data = tabular.from_memory(*arguments, sample_weight=pd.Series([1, 2, 0], index=[5, 4, 3]))
    assert data.sample_weight.tolist() == [1, 2, 0]
    assert data.fingerprint != tabular.from_memory(*arguments).fingerprint
    assert data.select_rows(torch.tensor([1])).sample_weight.tolist() == [2]
    for weights, message in [([1, -1, 1], "-1.0 in row 1"), ([1, 1], "each of the 3 rows"), ([0, 0, 1], "zero in all")]:
        with pytest.raises(ValueError, match=f"sample_weight.*{message}"):
            tabular.from_memory(*arguments, sample_weight=weights)


@pytest.mark.parametrize(("shape", "dtype"), [((4,), "i8"), ((4, 5), "u1"), ((4, 2, 7), "f8"), ((4, 3, 2, 2), "f4")])
def test_raw_inputs_are_not_preprocessed(shape, dtype, tmp_path):
    x = (np.arange(np.prod(shape)).reshape(shape) * 7).astype(dtype)
    y, domain = [0, 1, 0, 1], ["a", "a", "b", "b"]
    np.savez(path := tmp_path / "x.npz", x=x, y=y, domain=domain)
    for data in (tabular.from_memory(x, y, domain, raw=True), tabular.read_dataset(path, raw=x.ndim < 3)):
        data, preprocessor = preprocess_dataset(data, [0])
        assert data.is_raw and not data.has_images and data.x.dtype != torch.float64
        assert np.array_equal(data.x, x)
        _, inputs, domains = load_preprocessor(preprocessor.to_dict()).rows(path)
        assert torch.equal(inputs, data.x) and domains == domain
    with pytest.raises(ValueError, match="must have shape"):
        preprocessor.rows(x[..., None])
    with pytest.raises(ValueError, match="must be finite, got nan at index"):
        preprocessor.rows(x * np.nan)


GROUPED = "Region,Country,kind,x,y\nEU,FR,p,1,1\nEU,FR,,2,2\nEU,DE,q,3,3\nNA,US,p,4,4\nNA,CA,,5,5\n"


def test_grouping_columns_give_the_taxonomy_and_the_roles(tmp_path):
    data = read_csv_text(tmp_path, GROUPED, label="kind", domains=("region", "country"), ignore=("y",))
    assert (data.domains, data.table.names) == (("EU/DE", "EU/FR", "NA/CA", "NA/US"), ("x",))
    assert data.distances[0].tolist() == [0, 2, 4, 4]
    assert data.split_source_target([]) == ([0, 1, 3], [2])
    assert data.split_source_target(["EU"]) == ([3], [0, 1, 2]) and data.split_source_target(["EU/DE"]) == (
        [1, 3],
        [0, 2],
    )
    for targets, message in [(["EU", "NA/US"], "no source"), (["Asia"], "valid: .*'EU/DE'")]:
        with pytest.raises(ValueError, match=message):
            data.split_source_target(targets)


def test_a_target_may_be_an_inner_node_of_a_newick_tree():
    data = tabular.from_memory(np.eye(3), [0, 1, 0], ["a", "b", "far c"])
    assert data.split_source_target([]) == ([0, 1, 2], [])
    assert dataclasses.replace(data, newick="(a,(b,far_c,d)east);").split_source_target(["east"]) == ([0], [1, 2])


def test_fingerprints(tmp_path):
    columns = {"label": "kind", "domains": ("Country",)}
    edits = [("", ""), ("x,y", "y,x"), ("EU,DE", "AS,DE"), ("5,5", "5,5.000000001")]
    fingerprints = {read_csv_text(tmp_path, GROUPED.replace(*edit), **columns).fingerprint for edit in edits}
    assert len(fingerprints | {read_csv_text(tmp_path, GROUPED, **columns, ignore=("y",)).fingerprint}) == 5
    assert tabular.from_arrays(np.eye(3), [10, -1, 2], ["b", "a", "b"]).fingerprint == "a7b8ed5eeefe"  # as in 0.2.0
    assert tabular.read_dataset(ROOT / "tests/cases/clean.csv").fingerprint == "09fadccaac49"  # as in 0.3.0


@pytest.mark.parametrize(
    "y",
    [
        [1, None, -1],
        np.array([1, np.nan, -1]),
        torch.tensor([1, torch.nan, -1]),
        pd.Series([1, pd.NA, -1], dtype="Int64", index=[7, 5, 6]),
        pd.Categorical(["1", None, "-1"]),
        np.array(["1", np.nan, "-1"]),
    ],
)
@pytest.mark.parametrize(
    "domains", [[("n", 1), ("s", 2), ("n", 1)], pd.DataFrame({"side": ["n", "s", "n"], "site": [1.0, 2, 1]}, [2, 1, 1])]
)
def test_rows_in_memory_match_by_position(y, domains):
    data = tabular.from_memory(torch.eye(3, requires_grad=True), y, domains)
    assert (data.classes, data.y.tolist(), data.domain.tolist()) == (("-1", "1"), [1, -1, 0], [0, 1, 0])
    assert tabular.get_domain_names(domains) == ["n/1", "s/2", "n/1"] and data.domains == ("n/1", "s/2")
    assert normalize_name(y[7 if isinstance(y, pd.Series) else 0]) == "1"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": [1, 2]}, r"X must have shape \[rows, columns\]"),
        ({"X": pd.DataFrame(np.eye(2), columns=["x", "x"])}, "repeats the column 'x'"),
        ({"y": [0]}, "y must hold one value for each of the 2 rows"),
        ({"y": [0.5, 1]}, "continuous"),
        ({"domains": ["a", None]}, "row 1, column 'domain' is blank"),
        ({"domains": [("a/b", "c"), ("a", "b/c")]}, "repeats the leaf 'a/b/c'"),
    ],
)
def test_invalid_arguments_in_memory_raise(change, message):
    with pytest.raises(ValueError, match=message):
        tabular.from_memory(**{"X": np.eye(2), "y": [0, 1], "domains": ["a", "b"]} | change)


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="10001 classes"):
        tabular.from_arrays(np.ones((10_001, 1)), np.arange(10_001), np.zeros(10_001))
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10)
    monkeypatch.setattr(arrays, "MAX_ARRAY_BYTES", 10_000)
    np.savez_compressed(tmp_path / "big.npz", x=np.zeros((10_000, 1)))
    for attempt in (lambda: read_csv_text(tmp_path, CLEAN), lambda: tabular.read_dataset(tmp_path / "big.npz")):
        with pytest.raises(ValueError, match="larger than the limit"):
            attempt()


@pytest.mark.parametrize(
    ("content", "domains", "sources"),
    [
        (
            {"domain": [2, 0, 1], "y": [10, -1, 2], "domain_names": ["z", "y", "x"], "sources": [2, 1]},
            ("x", "y", "z"),
            [0, 1],
        ),
        ({"domain": [3, 30, 10], "y": [10, np.nan, 2], "sources": [3, 10]}, ("3", "10", "30"), [0, 1]),
        ({"domain": ["a", "c", "b"], "y": ["b", "", "a"]}, ("a", "b", "c"), [0, 1]),
    ],
)
def test_npz_domains_and_sources(content, domains, sources, tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.eye(3), **content)
    data = tabular.read_dataset(tmp_path / "rows.npz")
    assert (data.domains, data.domain.tolist(), data.y.tolist()) == (domains, [0, 2, 1], [1, -1, 0])
    assert data.split_source_target([])[0] == sources and data.benchmark is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [1, 2]}, "x must be"),
        ({"y": [0]}, "y must hold one value"),
        ({"y": [0.5, 1]}, "continuous"),
        ({"domain_names": ["a"]}, "domain holds 1"),
        ({"sources": [7]}, "source domain '7'"),
        ({"domain": np.array(["a", "b"], object)}, "astype"),
    ],
)
def test_invalid_npz_raises(change, message, tmp_path):
    np.savez(tmp_path / "rows.npz", **{"x": np.eye(2), "y": [0, 1], "domain": [0, 1]} | change)
    with pytest.raises(ValueError, match=message):
        tabular.read_dataset(tmp_path / "rows.npz")


@pytest.mark.parametrize(
    ("count", "name", "source"), [(11, "imagenet-dt", "Cougar"), (18, "cub-dt", "Loggerhead_Shrike")]
)
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_tsda_pickles(count, name, source, protocol, tmp_path):
    content = {"data": np.eye(count, dtype=np.float32), "label": np.arange(count) % 2, "domain": np.arange(count)}
    (tmp_path / "features.pkl").write_bytes(pickle.dumps(content, protocol))
    data = tabular.read_dataset(tmp_path / "features.pkl")
    assert (
        data.benchmark == name and data.domains[data.sources[-1]] == source and data.distances.shape == (count, count)
    )


def test_a_pickle_may_hold_arrays_only(tmp_path):
    (tmp_path / "features.pkl").write_bytes(pickle.dumps({"data": print}))
    with pytest.raises(ValueError, match="builtins.print, and only NumPy arrays"):
        tabular.read_dataset(tmp_path / "features.pkl")


@pytest.mark.parametrize(("name", "last_centre"), [("dt14", [-4, 0]), ("dt40", [6.57, 2.13])])
def test_toy_generator(name, last_centre):
    data, pruned = synthetic.generate_toy_dataset(name), synthetic.generate_toy_dataset(name, 3)
    clusters = data.x.view(-1, 2, 50, 2)
    assert (clusters[-1] - torch.tensor([1, -1])[:, None, None] * torch.tensor(last_centre)).norm(dim=-1).max() < 1.02
    assert pruned.x.shape == data.x.shape and not torch.equal(pruned.distances, data.distances)
