"""The files of the disk cache: private, written whole or not at all, checked when read, and limited in size.

No lock is needed. A file is only ever replaced by a rename, and any file may vanish at any time.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import warnings

from jaxstable import origins, settings

# Part of every file and every key. Raise it with any change to what is stored, or to how it is keyed.
FORMAT = 2
_HEADER = f"jaxstable {FORMAT}\n".encode()
_CHECKSUM_SIZE = 32
# Nothing else is ever deleted, as the folder may be one that the user keeps other files in.
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.[a-z]+(\.\w+\.partial)?")
_SCANS_PER_LIMIT = 16  # so that processes which write side by side notice each other


def digest(text: str) -> str:
    """A key, as the names of the files start with."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


class Folder:
    """Maps names to bytes. An error of the file system only makes it forgetful."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._room = 0  # how many more bytes may be written before the folder is measured again

    def read(self, name: str) -> bytes | None:
        """None for a file that is missing, damaged, of another format, or not the user's own."""
        path = os.path.join(self.path, name)
        try:
            with open(path, "rb") as file:
                if _who_else_may_write(os.fstat(file.fileno()), stat.S_IWGRP | stat.S_IWOTH):
                    return None
                header, checksum, data = file.read(len(_HEADER)), file.read(_CHECKSUM_SIZE), file.read()
        except OSError:
            return None
        if header != _HEADER or checksum != _checksum(name, data):
            return None
        with contextlib.suppress(OSError):  # as in a read-only folder
            os.utime(path)
        return data

    def write(self, name: str, data: bytes) -> str | None:
        """Returns why it could not."""
        size, limit = len(_HEADER) + _CHECKSUM_SIZE + len(data), settings.max_cache_bytes()
        if size > limit:
            return "it is larger than JAXSTABLE_MAX_CACHE_MB allows"
        try:
            os.makedirs(self.path, mode=0o700, exist_ok=True)  # the user may have deleted it meanwhile
            if size > self._room:
                self._room = size + min(self._evict(limit - size), limit // _SCANS_PER_LIMIT)
            self._room -= size
            self._replace(name, data)
        except OSError as error:
            warn_once(f"jaxstable cannot write to its disk cache {self.path}: {error}. Later runs may start cold.")
            return f"the folder cannot be written to ({error})"
        return None

    def _replace(self, name: str, data: bytes) -> None:
        """There is no `fsync`: the checksum finds out a file that a power cut has left incomplete."""
        descriptor, partial = tempfile.mkstemp(prefix=f"{name}.", suffix=".partial", dir=self.path)
        try:
            with open(descriptor, "wb") as file:
                file.writelines([_HEADER, _checksum(name, data), data])
            os.replace(partial, os.path.join(self.path, name))
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            raise

    def _evict(self, allowed: int) -> int:
        """Delete the least recently used files until the rest fit. Returns the bytes that are to spare."""
        files = []
        for entry in list(os.scandir(self.path)):
            with contextlib.suppress(FileNotFoundError):
                if _OWN_NAME.fullmatch(entry.name):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        spare = allowed - sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if spare >= 0:
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            spare += size
        return spare


def _checksum(name: str, data: bytes) -> bytes:
    """It covers the name too, so that a file cannot pass for another."""
    checksum = hashlib.sha256(name.encode())
    checksum.update(data)
    return checksum.digest()


def _who_else_may_write(status: os.stat_result, permissions: int) -> str | None:
    if os.name != "posix":
        return None
    if status.st_mode & permissions:
        return "anybody can write to it"
    return None if status.st_uid in (0, os.geteuid()) else "it belongs to another user"


def open_folder(path: str) -> Folder:
    """Make it, private to the user, if need be. Raises a ValueError for one that is not safe to load code from."""
    with contextlib.suppress(OSError):  # the first write will say so
        os.makedirs(path, mode=0o700, exist_ok=True)
    try:
        status = os.stat(path)
    except OSError:
        return Folder(path)
    if not stat.S_ISDIR(status.st_mode):
        raise ValueError(f"{path} cannot be jaxstable's disk cache, as it is not a folder. Choose another path.")
    if (problem := _who_else_may_write(status, stat.S_IWOTH)) is not None:
        raise ValueError(
            f"jaxstable refuses to use {path} as its disk cache, because {problem}, and what is stored there is run "
            "as code. Choose a folder of your own, or make it private with `chmod 700`."
        )
    with contextlib.suppress(OSError):
        if status.st_mode & 0o077 and all(map(_OWN_NAME.fullmatch, os.listdir(path))):
            os.chmod(path, status.st_mode & 0o700)
    return Folder(path)


_folders: dict[str, Folder | None] = {}  # by the setting. None for one that was refused
_has_warned = False


def current() -> Folder | None:
    """None if the disk cache is off."""
    if (setting := settings.cache_dir()) is None:
        return None
    settings.max_cache_bytes()  # a bad value is the user's to hear of
    if setting not in _folders:
        _folders[setting] = None
        try:
            use(setting)
        except ValueError as refusal:
            warn_once(f"{refusal} This run goes on without it.")
    return _folders[setting]


def use(setting: str) -> None:
    _folders[setting] = open_folder(os.path.abspath(os.path.expanduser(setting)))


def warn_once(message: str) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        site = origins.user_site()
        with contextlib.suppress(UserWarning):  # under `-W error`. The run is sound, and `explain()` says it too
            warnings.warn_explicit(message, UserWarning, site.filename, site.line)
