import hashlib
import http.server
import io
import pickle
import shutil
import threading
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import write_image_directory

from refimpl.__main__ import main
from refimpl.common import papers
from refimpl.data import datasets, download, sources

FEATURES = np.random.default_rng(0).bytes(3 << 20)


@pytest.fixture
def server_state(monkeypatch):
    """Point every link at a loopback server, which serves `files["/<data set>/<link index>"]`."""
    server_state = SimpleNamespace(files={}, ranges=[], supports_ranges=True, truncate_at=None, range_errors=[])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path not in server_state.files:
                return self.send_error(404)
            content, range_header = (
                server_state.files[self.path],
                server_state.supports_ranges and self.headers["Range"],
            )
            if range_header and server_state.range_errors:
                return self.send_error(server_state.range_errors.pop())
            start = int(range_header.strip("bytes=-")) if range_header else 0
            server_state.ranges.append(start)
            self.send_response(206 if range_header else 200)
            self.send_header("Content-Length", len(content) - start)
            if range_header:
                self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
            self.end_headers()
            self.wfile.write(content[start : server_state.truncate_at])

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *_: None  # a client that resumes hangs up on the first answer
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def redirect_links(name, source):
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        return source._replace(links=[link | {"url": f"{url}/{i}"} for i, link in enumerate(source.links)])

    for name, source in sources.DOWNLOADED.items():
        monkeypatch.setitem(sources.DOWNLOADED, name, redirect_links(name, source))
    monkeypatch.setattr(download, "DT40_EMBEDDING", redirect_links("embedding", sources.DT40_EMBEDDING))
    yield server_state
    server.shutdown()
    server.server_close()


def set_expected_content(name, content):
    sources.DOWNLOADED[name] = sources.DOWNLOADED[name]._replace(
        checksum=f"sha256:{hashlib.sha256(content).hexdigest()}"
    )


def build_zip(name, content):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return file.getvalue()


def list_remaining_files(directory):
    return [path.name for path in directory.iterdir() if path.suffix != ".lock"]


def test_every_dataset_has_two_verified_links():
    for name, source in [*sources.DOWNLOADED.items(), ("embedding", sources.DT40_EMBEDDING)]:
        assert len({link["url"] for link in source.links}) == 2
        assert source.checksum or name in papers.IMAGES or all("checksum" in link for link in source.links)


@pytest.mark.parametrize(
    ("name", "link", "top_directory", "kind"),
    [
        ("pacs", 0, "repo-abc/PACS", "zip"),
        ("pacs", 1, "PACS", "gztar"),
        ("vlcs", 0, "VLCS", "gztar"),
        ("vlcs", 1, "VLCS", "gztar"),
        ("officehome", 0, "OfficeHomeDataset_10072016", "zip"),
        ("officehome", 1, "OfficeHomeDataset_10072016", "zip"),
    ],
)
def test_an_archive_is_checked_unpacked_and_counted(
    name, link, top_directory, kind, server_state, tmp_path, monkeypatch
):
    benchmark, fields = papers.IMAGES[name], sources.DOWNLOADED[name].links[link]
    write_image_directory(
        tmp_path / "tree" / top_directory,
        dict.fromkeys(benchmark.domains, list(map(str, range(benchmark.class_count)))),
        images_per_class=1,
    )
    archive = (tmp_path / shutil.make_archive(tmp_path / name, kind, tmp_path / "tree")).read_bytes()
    server_state.files[f"/{name}/{link}"] = archive
    if "checksum" in fields:
        with pytest.raises(sources.MissingDatasetError, match="its checksum is"):
            download.download_dataset(name, tmp_path / "data")
        fields["checksum"] = f"md5:{hashlib.md5(archive).hexdigest()}"
    with pytest.raises(sources.MissingDatasetError, match="should hold"):
        download.download_dataset(name, tmp_path / "data")
    assert not list_remaining_files(tmp_path / "data")
    monkeypatch.setitem(
        papers.IMAGES, name, benchmark._replace(domains=dict.fromkeys(benchmark.domains, benchmark.class_count))
    )
    download.download_dataset(name, tmp_path / "data")
    assert datasets.load_dataset(name, tmp_path / "data", 16).benchmark == name and list_remaining_files(
        tmp_path / "data"
    ) == [name]


def test_checksum_mismatch_falls_back_to_second_link(server_state, tmp_path):
    set_expected_content("imagenet-dt", b"features")
    server_state.files["/imagenet-dt/0"] = b"<html>Sign in</html>"
    with pytest.raises(sources.MissingDatasetError, match="its checksum is sha256.* or .*404"):
        download.download_dataset("imagenet-dt", tmp_path)
    server_state.files["/imagenet-dt/1"] = build_zip("TSDA-abc/Real/data/feature_brown.pkl", b"features")
    assert download.download_dataset("imagenet-dt", tmp_path).read_bytes() == b"features"


@pytest.mark.parametrize("link", [0, 1])
def test_cub_dt_comes_as_a_pickle_or_in_a_zip(link, server_state, tmp_path):
    rows = np.arange(36)
    content = pickle.dumps({"data": np.eye(36), "label": rows % 2, "domain": rows // 2}, protocol=4)
    set_expected_content("cub-dt", content)
    server_state.files[f"/cub-dt/{link}"] = build_zip("data/feature_upperparts_black.pkl", content) if link else content
    download.download_dataset("cub-dt", tmp_path)
    assert datasets.load_dataset("cub-dt", tmp_path, 16).benchmark == "cub-dt"


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_is_resumed(supports_ranges, server_state, tmp_path):
    set_expected_content("imagenet-dt", FEATURES)
    server_state.files["/imagenet-dt/0"], server_state.truncate_at, server_state.supports_ranges = (
        FEATURES,
        2 << 20,
        supports_ranges,
    )
    with pytest.raises(sources.MissingDatasetError, match="what arrived is kept"):
        download.download_dataset("imagenet-dt", tmp_path)
    server_state.truncate_at = None
    assert download.download_dataset("imagenet-dt", tmp_path).read_bytes() == FEATURES
    assert server_state.ranges[-1] == (2 << 20 if supports_ranges else 0) and list_remaining_files(tmp_path) == [
        "feature_brown.pkl"
    ]


@pytest.mark.parametrize("status", [403, 429, 500, 503])
def test_failed_range_request_keeps_the_partial_file(status, server_state, tmp_path):
    set_expected_content("imagenet-dt", FEATURES)
    server_state.files["/imagenet-dt/0"] = FEATURES
    server_state.truncate_at = 2 << 20
    with pytest.raises(sources.MissingDatasetError):
        download.download_dataset("imagenet-dt", tmp_path)
    server_state.truncate_at = None
    server_state.range_errors = [status] * 100
    with pytest.raises(sources.MissingDatasetError, match="what arrived is kept"):
        download.download_dataset("imagenet-dt", tmp_path)
    server_state.range_errors = [503] * 2  # a transient failure is retried within one call
    assert download.download_dataset("imagenet-dt", tmp_path).read_bytes() == FEATURES
    assert server_state.ranges[-1] == 2 << 20


def test_sizes_are_known_without_downloading():
    for name, source in sources.DOWNLOADED.items():
        assert source.size_bytes > source.row_count > 0
        if name in papers.IMAGES:
            assert source.row_count == sum(papers.IMAGES[name].domains.values())
    assert sources.DOWNLOADED["cub-dt"].fallback in sources.DOWNLOADED


def test_archive_is_kept_when_unpacking_fills_the_disk(server_state, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    set_expected_content("imagenet-dt", b"features")
    server_state.files["/imagenet-dt/1"] = build_zip("TSDA-abc/Real/data/feature_brown.pkl", b"features")
    with (
        monkeypatch.context() as patch,
        pytest.raises(sources.MissingDatasetError, match="No space left.*what arrived is kept"),
    ):
        patch.setattr(download, "unpack_archive", raise_disk_full)
        download.download_dataset("imagenet-dt", tmp_path)
    server_state.files.clear()
    assert download.download_dataset("imagenet-dt", tmp_path).read_bytes() == b"features"


def test_dead_link_prints_instructions(server_state, tmp_path, capsys):
    assert main(["download", "vlcs", "--data", str(tmp_path)]) == 1
    assert f"project_iccv2017 and put it at {tmp_path / 'vlcs'}" in " ".join(capsys.readouterr().err.split())
