"""Data at a URL, through fsspec. Files are listed at every start, and downloaded into the cache when they are read."""

import errno
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from rich.console import Console
from rich.text import Text

from samerun.data.cache import cached_file, is_settled
from samerun.errors import InputError, suggest
from samerun.paths.secrets import hiding_secrets_of, without_secrets

logger = logging.getLogger("samerun")

_T = TypeVar("_T")
Info = Mapping[str, Any]
"""What fsspec's `info` gives: a `type`, a `size`, and whatever else the protocol has."""

_ATTEMPTS = 3
_TAGS = "blob_id", "xet_hash", "ETag", "etag"
_TIMES = "mtime", "last_modified", "LastModified"


class Server:
    """One client, and the part that its URLs share. A path is what follows that part, without a leading slash."""

    wildcards = "*?["

    def __init__(self, url: str, options: Mapping[str, Any], setting: str) -> None:
        """`url` is as the user typed it, and `options` are fsspec's."""
        self._typed, self.setting, self.asked_at = url, setting, time.time()
        self.start, self.path = self.call(url, partial(self._connect, url, options))

    def _connect(self, url: str, options: Mapping[str, Any]) -> tuple[str, str]:
        """Makes the client. Gives the shared part of the URL, and its path."""
        from fsspec.core import url_to_fs

        self._client = url_to_fs(url, **options, skip_instance_cache=True, use_listings_cache=False)[0]
        protocol, _, rest = url.partition("://")
        host, _, path = rest.partition("/")
        return f"{protocol}://{host}", path

    def url(self, path: str) -> str:
        """With its secrets."""
        return f"{self.start}/{path}"

    def name(self, part: str) -> str:
        """Of a file or folder, from its part of a path."""
        return part

    def key(self, path: str) -> str:
        """The path as the client names it."""
        from fsspec.core import strip_protocol

        return strip_protocol(self.url(path))

    def info(self, path: str) -> Info:
        return self._client.info(self.key(path))

    def entries(self, folder: str) -> Mapping[str, Info]:
        """By their part of a path."""
        key = self.key(folder).rstrip("/")
        listed = {info["name"].strip("/"): info for info in self._client.ls(f"{key}/", detail=True)}
        listed.pop(key.strip("/"), None)
        return {
            name.rpartition("/")[2]: self._client.info(info["name"]) if info["type"] == "link" else info
            for name, info in listed.items()
        }

    def download(self, path: str, to: Path) -> None:
        self._client.get_file(self.key(path), str(to))

    def call(self, url: str, work: Callable[[], _T]) -> _T:
        """Tries again after an error that may pass, and reports any other as bad input."""
        import tenacity

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._may_pass),
            wait=tenacity.wait_exponential(0.25),
            stop=tenacity.stop_after_attempt(_ATTEMPTS),
            reraise=True,
        )
        try:
            return retrying(work)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # each client has errors of its own, which may quote the URL
            if _is_disk_full(error):
                raise
            cause = hiding_secrets_of(self._typed, self._cause(error))
            raise InputError(f"{without_secrets(url)} cannot be read: {cause}", self.setting) from None

    def _may_pass(self, error: BaseException) -> bool:
        is_refused = isinstance(error, FileNotFoundError | PermissionError | ValueError | ImportError)
        return isinstance(error, Exception) and not (is_refused or _is_disk_full(error))

    def _cause(self, error: Exception) -> str:
        if isinstance(error, FileNotFoundError):
            return "it does not exist. Check the URL."
        text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        return f"{text}. Check the address and the credentials, and start again."


@dataclass(frozen=True)
class RemotePath:
    """A file or folder on a server. Its text has no secrets."""

    server: Server = field(compare=False, repr=False)
    path: str = field(compare=False)
    listed: Info | None = field(default=None, compare=False, repr=False)
    """What its folder's listing has said of it."""
    _url: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_url", self.server.url(self.path))

    def __str__(self) -> str:
        return without_secrets(self._url).rstrip("/")

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.server.name(part) for part in self.path.split("/") if part)

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else ""

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.server, self.path.rstrip("/").rpartition("/")[0], {"type": "directory"})

    @property
    def is_glob(self) -> bool:
        return not set(self.path).isdisjoint(self.server.wildcards)

    def __truediv__(self, name: str) -> "RemotePath":
        return self._child(name, None)

    def resolve(self) -> "RemotePath":
        return self

    def exists(self) -> bool:
        return self._info is not None

    def is_dir(self) -> bool:
        return (self.listed or self._info or {}).get("type") == "directory"

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    @property
    def size(self) -> int:
        return (self._info or {}).get("size") or 0

    def files(self, skip: Callable[[str], bool]) -> list["RemotePath"]:
        """Those of the file, folder or glob that this names, in the order that they would have on a disk."""
        parts = [part for part in self.path.split("/") if part]
        literal = next((n for n, part in enumerate(parts) if set(part) & set(self.server.wildcards)), None)
        base = self if literal is None else RemotePath(self.server, "/".join(parts[:literal]), {"type": "directory"})
        if literal is None and not self.exists():
            raise self._missing()
        matches = base._matches([] if literal is None else parts[literal:], skip)
        return sorted({file for match in matches for file in match._walk(skip)}, key=lambda file: file.parts)

    @cached_property
    def local(self) -> Path:
        """Its copy in the cache."""
        if (info := self._info) is None:
            raise self._missing()
        version = _version(info)
        # A signed URL is new each time. Without a tag, its query may be all that tells one file from another.
        key = str(self) if any(map(info.get, _TAGS)) else self._url, version

        def download(to: Path) -> None:
            self.server.download(self.path, to)
            if version and _version(self.server.info(self.path)) != version:
                raise self._error("changed while it was being read. Start again once it is complete.")
            if self.size not in (0, size := to.stat().st_size):
                raise EOFError(f"{size:,} bytes of it came, but it has {self.size:,}")

        def build(to: Path) -> None:
            logger.info("Downloading %s.", self)
            console = Console(stderr=True)
            with console.status(Text(f"Downloading {self}")) if console.is_terminal else nullcontext():
                self.server.call(self._url, partial(download, to))

        # With no version to go by, only a copy that another rank has just finished is known to be current.
        return cached_file("downloads", key, build, newer_than=0 if version else self.server.asked_at)

    @cached_property
    def _info(self) -> Info | None:
        def ask() -> Info | None:
            with suppress(FileNotFoundError):
                return self.server.info(self.path)
            return None

        return self.listed if self.listed and "size" in self.listed else self.server.call(self._url, ask)

    @cached_property
    def _children(self) -> list["RemotePath"]:
        entries = self.server.call(self._url, partial(self.server.entries, self.path))
        return [self._child(part, info) for part, info in entries.items()]

    def _child(self, part: str, info: Info | None) -> "RemotePath":
        return RemotePath(self.server, f"{self.path.rstrip('/')}/{part}".lstrip("/"), info)

    # Not fsspec's `glob` and `find`, which take an error for an empty folder.
    def _matches(self, pattern: Sequence[str], skip: Callable[[str], bool]) -> Iterator["RemotePath"]:
        if not pattern:
            yield self
        elif self.is_dir():
            first, rest = self.server.name(pattern[0]), pattern[1:]
            visible = [child for child in self._children if not skip(child.name)]
            if first == "**":
                yield from self._matches(rest, skip)
                yield from (match for child in visible if child.is_dir() for match in child._matches(pattern, skip))
                return
            # A folder may well be called "books [en]".
            named = [child for child in self._children if child.name == first]
            for child in named or [child for child in visible if fnmatchcase(child.name, first)]:
                yield from child._matches(rest, skip)

    def _walk(self, skip: Callable[[str], bool]) -> Iterator["RemotePath"]:
        if not self.is_dir():
            yield self
            return
        for child in self._children:
            yield from () if skip(child.name) else child._walk(skip)

    def _missing(self) -> InputError:
        hint = " Braces are not expanded: use a glob, with * or [0-3]." if "{" in self.path else ""
        with suppress(InputError):  # not every server lists its folders
            hint = hint or suggest(self.name, [child.name for child in self.parent._children])
        return self._error(f"does not exist.{hint}")

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self} {problem}", self.server.setting)


def _version(info: Info) -> list[Any] | None:
    """Changes whenever the file does. None if the server gives nothing that would."""
    if tag := next(filter(None, map(info.get, _TAGS)), None):
        return [info["size"], tag]
    written = next(filter(None, map(info.get, _TIMES)), None)
    written = written.timestamp() if isinstance(written, datetime) else written
    return [info["size"], written] if isinstance(written, int | float) and is_settled(written * 1e9) else None


def _is_disk_full(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
