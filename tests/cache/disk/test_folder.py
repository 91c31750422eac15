"""The files: permissions, damage, failing writes and the limit on size."""

import errno
import os
import re

import numpy as np
import pytest
from checks import assert_close
from disk_checks import work

import jaxstable as js
from jaxstable.cache.disk import folder

X = np.arange(3, dtype="float32")
SOURCE = "def core(x): return jnp.sin(x)\nfast = js.stable_jit(core)"


@pytest.fixture(autouse=True)
def not_yet_warned(monkeypatch):
    monkeypatch.setattr(folder, "_has_warned", False)


def is_warm(restart):
    done = work(restart(SOURCE).fast, X)
    assert_close(done.result, np.sin(X))
    return done.is_warm


def name(number):
    return f"{number:064x}.entry"


def test_folder_and_files_are_private(restart, tmp_path):
    is_warm(restart)
    paths = [tmp_path / "cache", *(tmp_path / "cache").iterdir()]
    assert len(paths) > 1 and [path for path in paths if path.stat().st_mode & 0o077] == []


@pytest.mark.parametrize(("files", "mode"), [([], 0o700), (["notes.txt"], 0o755)])
def test_existing_folder_is_made_private_unless_it_holds_other_files(tmp_path, files, mode):
    tmp_path.chmod(0o755)
    for file in files:
        (tmp_path / file).touch()
    folder.open_folder(str(tmp_path))
    assert tmp_path.stat().st_mode & 0o777 == mode


def test_folder_that_anybody_can_write_to_is_refused(restart, tmp_path):
    is_warm(restart)
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o777)
    with pytest.raises(ValueError, match=rf"{re.escape(__file__)}:\d+: .*anybody can write.*chmod 700"):
        js.set_cache_dir(shared)
    assert is_warm(restart)  # from the folder that was chosen before


@pytest.mark.parametrize("bad", [3, "", b"cache"])
def test_bad_path_is_refused(bad):
    with pytest.raises(TypeError, match="path of a folder"):
        js.set_cache_dir(bad)


def test_turning_it_off_stops_loads_and_writes(restart, tmp_path):
    is_warm(restart)
    before = sorted((tmp_path / "cache").iterdir())
    js.set_cache_dir(None)
    assert not is_warm(restart)
    restart(SOURCE).fast(X[:2])
    assert sorted((tmp_path / "cache").iterdir()) == before


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "one bit flipped": lambda path: path.write_bytes((data := path.read_bytes())[:-1] + bytes([data[-1] ^ 1])),
    "another version": lambda path: path.write_bytes(re.sub(rb"^jaxstable \d+", b"jaxstable 0", path.read_bytes())),
    "open to others": lambda path: path.chmod(0o666),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["recipes", "entry", "executable", "packages"])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damaged_file_is_a_miss_and_is_replaced(restart, tmp_path, kind, damage):
    is_warm(restart)
    for path in (tmp_path / "cache").glob(f"*.{kind}"):
        damage(path)
    assert [is_warm(restart), is_warm(restart)] == [False, True]


def test_file_cannot_pass_for_another(tmp_path):
    files = folder.Folder(str(tmp_path))
    files.write(name(1), b"one")
    (tmp_path / name(1)).rename(tmp_path / name(2))
    assert files.read(name(2)) is None


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_failing_writes_give_one_warning_and_leave_nothing(restart, tmp_path, monkeypatch, number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    is_warm(restart)
    before = sorted((tmp_path / "cache").iterdir())
    monkeypatch.setattr(os, "replace", fail)
    monkeypatch.setattr(os, "utime", fail)
    assert is_warm(restart)
    fast = restart(SOURCE).fast
    with pytest.warns(UserWarning, match=os.strerror(number)) as caught:
        assert_close([fast(X[:1]), fast(X[:2])], [np.sin(X[:1]), np.sin(X[:2])])
    assert len(caught) == 1 and "cannot be written to" in fast.explain()
    assert sorted((tmp_path / "cache").iterdir()) == before


def test_least_recently_used_go_first(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSTABLE_MAX_CACHE_MB", "1")
    (tmp_path / "notes.txt").write_bytes(bytes(2 << 20))
    files = folder.Folder(str(tmp_path))
    for number in range(3):
        files.write(name(number), bytes(300_000))
        os.utime(tmp_path / name(number), (number, number))
    files.read(name(0))
    files.write(name(3), bytes(300_000))
    assert sorted(os.listdir(tmp_path)) == [name(0), name(2), name(3), "notes.txt"]
    assert "JAXSTABLE_MAX_CACHE_MB" in files.write(name(4), bytes(2 << 20))
