"""The committed records, and the manual's tables of them."""

import re
import runpy
import sys

import pytest
from helpers import ROOT

from refimpl import catalog
from refimpl.common import records, schema

UPDATER = runpy.run_path(str(ROOT / "docs" / "update_results.py"))


@pytest.fixture(scope="module")
def table_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(sys.modules, "matplotlib", None)
        return UPDATER["build_report"](tmp_path_factory.mktemp("results"))


def test_tables_in_the_manual_equal_those_of_the_records(table_directory):
    texts = {page.name: page.read_text("utf-8") for page in UPDATER["PAGES"]}
    assert UPDATER["TABLE_PATTERN"].search(texts["README.md"])
    assert "\n|" not in UPDATER["TABLE_PATTERN"].sub("", texts["results.md"]), "results.md has a handwritten table"
    for name, text in texts.items():
        assert text == UPDATER["replace_tables"](text, table_directory), f"{name}: run python docs/update_results.py"


def test_table_that_lacks_a_row_is_detected(table_directory):
    text = (ROOT / "docs" / "results.md").read_text("utf-8")
    damaged = re.sub(r"\n\| TSDA\+ \|.*", "", text, count=1)
    assert damaged != text
    assert UPDATER["replace_tables"](damaged, table_directory) == text


def test_committed_records_are_of_the_present_version_of_each_method():
    for record in records.read_all_records(ROOT / "results"):
        config = record["config"]
        if "metrics" in record and config["method"] in catalog.METHODS:
            reads_pixels = config["backbone"] and not config["freeze"]
            entry = catalog.get_entry(config["method"]).for_kind(catalog.PIXELS if reads_pixels else catalog.TABLE)
            assert schema.get_method_version(record) == entry.method.version, (config["study"], config["method"])
