"""A data file is on a disk or at a URL. This is what the two have in common."""

import os
import re
from pathlib import Path, PurePath
from typing import Any

from samerun.data.hub import HubServer
from samerun.data.remote import RemotePath, Server
from samerun.data.web import WebServer
from samerun.errors import InputError
from samerun.paths import is_url, reachable, without_secrets

File = Path | RemotePath


def place_of(source: Any, setting: str) -> File:
    """The file, folder or glob that a user has named with a string, a `Path` or a `UPath`."""
    if not (isinstance(source, str | os.PathLike) or hasattr(source, "storage_options")):
        raise InputError(
            f"{setting} takes paths, but was given a {type(source).__name__}. Write the records to a file, as with a "
            "dataset's to_json or save_to_disk, and name that.",
            setting,
        )
    if not is_url(source):
        refuse_mangled_url(source, setting)
        return Path(source).expanduser()
    url, options = str(getattr(source, "__wrapped__", source)), getattr(source, "storage_options", {})
    if re.search(r"::\w+://", url):
        raise InputError(
            f"{setting} has {without_secrets(url)}, but chained URLs are not read. Give a plain one.", setting
        )
    kind = HubServer if url.startswith("hf://datasets/") else Server
    if url.lower().startswith(("http://", "https://")):
        kind = WebServer
    else:
        try:
            if not is_url(path := reachable(url)):
                return path
        except ValueError as error:
            raise InputError(f"{setting} {error}", setting) from None
    server = kind(url, options, setting)
    return RemotePath(server, server.path)


def refuse_mangled_url(source: str | os.PathLike[str], setting: str) -> None:
    if re.match(r"[a-z][a-z\d+]+:/[^/]", text := os.fspath(source)) and not Path(text.partition("/")[0]).exists():
        shown = without_secrets(text.replace(":/", "://", 1))
        raise InputError(f"{setting} has {shown} with one slash, as Path makes of a URL. Give it as a string.", setting)


def location(file: File) -> PurePath:
    """An absolute path with its folders and its name, to compare with those of the files beside it."""
    return PurePath("/", *file.parts) if isinstance(file, RemotePath) else file.absolute()


def size_of(file: File) -> int:
    return file.size if isinstance(file, RemotePath) else file.stat().st_size


def on_disk(file: File) -> Path:
    return file.local if isinstance(file, RemotePath) else file
