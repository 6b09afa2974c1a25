"""An object store or a remote file system, through fsspec. Renaming is not atomic there."""

import errno
import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, cast

import fsspec
import tenacity
from torch import Tensor

from samerun.paths import without_secrets
from samerun.paths.url import Url
from samerun.storage.local import File, write_safetensors

logger = logging.getLogger("samerun")

_SECONDS_OF_RETRIES = 300.0
_STOP_OF_FIRST_RETRIES = tenacity.stop_after_delay(5)
"""Until the store has answered once, a wrong address is likelier than an outage."""
_BLOCK_BYTES = 2**20
_RANGE_BYTES = 2**25
_PERMANENT = (
    *(FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError),
    *(NotImplementedError, ValueError),
)


class ObjectStorage:
    is_file_system = False

    def __init__(self, protocol: str) -> None:
        self._protocol, self._has_answered = protocol, False

    def _call(self, url: Path, work: Callable[[Any, str], Any]) -> Any:
        """`work(client, key)` with fsspec's client for `url`, retried after transient errors."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            wait=tenacity.wait_random_exponential(0.2, max=15),
            stop=_failing_for(_SECONDS_OF_RETRIES) if self._has_answered else _STOP_OF_FIRST_RETRIES,
            before_sleep=_warn_of_outage,
            reraise=True,
        )
        options = {**cast(Url, url).storage_options, "use_listings_cache": False}
        try:
            # fsspec keeps one client for each process, while `url.fs` would hand a fork its parent's.
            result = retrying(lambda: work(fsspec.filesystem(self._protocol, **options), _key(url)))
        except OSError:
            raise
        except Exception as error:  # each client has errors of its own, which may quote the URL
            raise OSError(errno.EIO, without_secrets(str(error))) from None
        self._has_answered = True
        return result

    def _put(self, url: Path, work: Callable[[Any, str], Any]) -> None:
        """A remote file system needs the folder first. Where keys start with a bucket, `makedirs` would make that."""
        if _key(url).startswith("/"):
            self._call(url.parent, lambda client, key: client.makedirs(key, exist_ok=True))
        self._call(url, work)

    def names(self, folder: Path) -> list[str]:
        try:
            keys = self._call(folder, lambda client, key: client.ls(f"{key.rstrip('/')}/", detail=False))
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [key.rstrip("/").rpartition("/")[2] for key in keys if key.strip("/") != _key(folder).strip("/")]

    def existing(self, folder: Path) -> list[str]:
        """The `names` that exist."""
        # One request finds nearly all. The rest are asked for one by one, as `find` takes an error for an empty folder.
        found = {name.partition("/")[0] for name in self._files_in(folder)}
        return [name for name in self.names(folder) if name in found or self.exists(folder / name)]

    def exists(self, path: Path) -> bool:
        """A folder exists only while it holds a file, though some stores go on listing an emptied one."""
        try:  # fsspec's own `exists` returns False after any error
            is_folder = self._call(path, lambda client, key: client.info(key))["type"] == "directory"
        except FileNotFoundError:
            return False
        return not is_folder or any(self.exists(path / name) for name in self.names(path))

    def _files_in(self, folder: Path) -> list[str]:
        """At any depth, relative to it."""
        start = f"{_key(folder).strip('/')}/"
        keys = [key.lstrip("/") for key in self._call(folder, lambda client, key: client.find(key))]
        return [key.removeprefix(start) for key in keys if key.startswith(start) and not key.endswith("/")]

    def open(self, path: Path) -> "_Object":
        return _Object(self, path, self._call(path, lambda client, key: client.info(key))["size"])

    def read(self, path: Path, **byte_range: int) -> bytes:
        return self._call(path, lambda client, key: client.cat_file(key, **byte_range))

    @contextmanager
    def local_copy(self, path: Path) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="samerun-") as folder:
            copy = Path(folder, path.name)
            self._call(path, lambda client, key: client.get_file(key, str(copy)))
            yield copy

    def make_folder(self, folder: Path) -> None:
        pass

    def write(self, path: Path, content: bytes) -> None:
        self._put(path, lambda client, key: client.pipe_file(key, content))

    replace = write

    def create(self, path: Path, content: bytes) -> None:
        self._put(path, lambda client, key: client.pipe_file(key, content, mode="create"))

    def write_tensors(self, path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(prefix="samerun-") as folder:
            written = write_safetensors(copy := Path(folder, path.name), tensors)
            self._put(path, lambda client, key: client.put_file(str(copy), key))
        return written

    def flush(self, path: Path) -> None:
        pass

    def rename(self, path: Path, to: Path) -> None:
        for name in self.names(path):
            self._copy(path / name, to / name)
        self.remove(path)

    def _copy(self, path: Path, to: Path) -> None:
        self._put(to, lambda client, key: client.cp_file(_key(path), key))

    def remove(self, path: Path) -> None:
        # By name, as fsspec's `rm` would read brackets in a run's name as a pattern.
        with suppress(FileNotFoundError):
            if self._call(path, lambda client, key: client.info(key))["type"] != "directory":
                self._call(path, lambda client, key: client.rm_file(key))
                return
        for name in self._files_in(path):
            with suppress(FileNotFoundError):
                self._call(path / name, lambda client, key: client.rm_file(key))
        self._call(path, _remove_empty_folder)


object_storage = cache(ObjectStorage)


class _Object(File):
    """Most tensors are small and lie side by side, so small reads share blocks."""

    checksum_bytes = _RANGE_BYTES

    def __init__(self, storage: ObjectStorage, url: Path, size: int) -> None:
        self._storage, self._url, self.size = storage, url, size

    def _read_some(self, buffer: memoryview, start: int) -> int:
        if len(buffer) >= _BLOCK_BYTES:
            part = self.fetch(start, min(len(buffer), _RANGE_BYTES))
        else:
            number, within = divmod(start, _BLOCK_BYTES)
            part = _block(self, number)[within : within + len(buffer)]
        buffer[: len(part)] = part
        return len(part)

    def fetch(self, start: int, length: int) -> bytes:
        return self._storage.read(self._url, start=start, end=min(start + length, self.size))


@lru_cache(maxsize=32)
def _block(file: _Object, number: int) -> bytes:
    return file.fetch(number * _BLOCK_BYTES, _BLOCK_BYTES)


def _key(url: Path) -> str:
    """The path as the client names it."""
    return cast(Url, url).path


def _remove_empty_folder(client: Any, key: str) -> None:
    """Only for tidiness, on the stores that keep one and can remove it."""
    with suppress(Exception):
        if client.isdir(key) and "/" in key.strip("/"):
            client.rmdir(key)


def _failing_for(seconds: float) -> Callable[[tenacity.RetryCallState], bool]:
    """Counts from the first failure, as a large upload may have run for longer than that before it."""
    failures: list[float] = []

    def is_over(_state: tenacity.RetryCallState) -> bool:
        failures.append(time.monotonic())
        return failures[-1] - failures[0] >= seconds

    return is_over


def _is_transient(error: BaseException) -> bool:
    is_refused = isinstance(error, _PERMANENT) or getattr(error, "errno", None) == errno.EINVAL
    return isinstance(error, Exception) and not (is_refused or "Credentials" in type(error).__name__)


def _warn_of_outage(state: tenacity.RetryCallState) -> None:
    if state.attempt_number == 3 and state.outcome:
        logger.warning("The object store fails (%s). Trying again.", without_secrets(str(state.outcome.exception())))
