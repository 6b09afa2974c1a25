"""What a file holds, as a hash: the cache goes by content, since sizes and dates can be restored."""

import hashlib
import time
from pathlib import Path

from samerun import InputError
from samerun.text.cache import cached

# Smaller files are hashed at every start, which is quicker than looking their hash up.
_LARGE_BYTES = 1 << 24
# Two writes within one tick of the file system's clock leave the same stamp. The coarsest tick is 2 s.
_SETTLED_NS = 3 * 10**9


def content_digest(path: Path) -> str:
    """The SHA-256 of the file. A large one is read again only if it was written to or replaced."""
    try:
        status = path.stat()
        if status.st_size < _LARGE_BYTES or time.time_ns() - status.st_ctime_ns < _SETTLED_NS:
            return _hash(path)
        # Unlike the modification time, the change time cannot be set back.
        stamp = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]

        def build(folder: Path) -> None:
            (folder / "sha256").write_text(_hash(path))

        return (cached("digests", stamp, build) / "sha256").read_text()
    except OSError as error:
        raise _unreadable(path, error) from None


def _hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path} cannot be read: {error.strerror}.")
