import os
import stat
import subprocess
import sys
import threading

import pytest

from refimpl.common.files import write_atomically


def write_text(path, text):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


@pytest.mark.parametrize("target_exists", [True, False])
def test_symbolic_link_is_followed(target_exists, tmp_path):
    target = tmp_path / "elsewhere" / "target.csv"
    target.parent.mkdir()
    if target_exists:
        target.write_text("old")
    link = tmp_path / "link.csv"
    link.symlink_to(target.relative_to(tmp_path))
    write_text(link, "new")
    assert link.is_symlink()
    assert target.read_text() == "new"


@pytest.mark.parametrize("mode", [0o600, 0o400, 0o664])
def test_mode_is_kept_and_content_is_private_meanwhile(mode, tmp_path):
    path = tmp_path / "private.csv"
    path.write_text("old")
    path.chmod(mode)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert stat.S_IMODE(temporary_path.stat().st_mode) == 0o600
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert path.read_text() == "new"


def test_named_pipe_is_written(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_text()), daemon=True)
    reader.start()
    write_text(pipe, "rows")
    reader.join(timeout=10)
    assert received == ["rows"]
    assert pipe.is_fifo()


def test_standard_output_that_is_redirected_to_a_file_is_appended_to(tmp_path):
    program = """
from pathlib import Path
from refimpl.common.files import write_atomically
with write_atomically(Path("/dev/stdout")) as path:
    path.write_text("rows ")
print("later", end="")
"""
    log_path = tmp_path / "log"
    log_path.write_text("earlier ")
    with log_path.open("a") as log:
        subprocess.run([sys.executable, "-c", program], stdout=log, check=True)
    assert log_path.read_text() == "earlier rows later"


def test_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "result.csv"
    path.write_text("old")
    with pytest.raises(KeyError), write_atomically(path) as temporary_path:
        temporary_path.write_text("half")
        raise KeyError
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"
