import errno
import os

import pytest

from onnxtrt.core.files import atomic_open, write_bytes
from onnxtrt.errors import InputError


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "old.engine").write_bytes(b"old")
    return path


def test_the_old_contents_stay_until_the_new_are_complete(old):
    with atomic_open(old) as file:
        file.write(b"new")
        file.flush()
        assert old.read_bytes() == b"old"
    assert old.read_bytes() == b"new" and list(old.parent.iterdir()) == [old]


@pytest.mark.parametrize(
    ("failure", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), InputError)]
)
def test_a_failure_leaves_the_old_file_and_no_draft(old, failure, raised):
    with pytest.raises(raised), atomic_open(old) as file:
        file.write(b"half")
        raise failure
    assert old.read_bytes() == b"old" and list(old.parent.iterdir()) == [old]


def test_a_link_is_written_through(old):
    (link := old.with_name("link")).symlink_to(old)
    write_bytes(link, b"new")
    assert link.is_symlink() and old.read_bytes() == b"new"


def test_a_private_file_stays_private(old):
    old.chmod(0o600)
    write_bytes(old, b"new")
    assert old.stat().st_mode & 0o777 == 0o600


def test_the_longest_name_can_be_written(tmp_path):
    write_bytes(path := tmp_path / ("n" * 255), b"new")
    assert path.read_bytes() == b"new"


@pytest.mark.parametrize("name", ["absent/file", "folder", "pipe"])
def test_what_cannot_be_a_file_is_named_and_left_alone(tmp_path, name):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match=name):
        write_bytes(tmp_path / name, b"new")
    assert not any(path.is_file() for path in tmp_path.rglob("*"))
