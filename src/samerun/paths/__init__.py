"""Paths that may be URLs. Such a one is a `Url`, which is joined and taken apart as a `Path` is."""

import os
from pathlib import Path
from typing import cast

from samerun.paths.secrets import without_secrets

__all__ = ["as_path", "is_url", "reachable", "without_secrets"]


def is_url(path: object) -> bool:
    return "://" in str(path)


def as_path(text: str | os.PathLike[str]) -> Path:
    if not is_url(text):
        return Path(text)
    from samerun.paths.url import Url

    url = Url.parse(text.rstrip("/")) if isinstance(text, str) else cast(Url, text)
    return Path(url.path) if url.protocol in ("file", "local") else cast(Path, url)


def reachable(text: str | os.PathLike[str]) -> Path:
    """As `as_path`, for what a user has typed. A ValueError completes the sentence "<key> ..."."""
    if not is_url(text):
        return Path(text)
    import fsspec

    protocol, shown = str(text).partition("://")[0], without_secrets(str(text))
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        hint = 'Run `pip install ".[s3]"` in your clone of samerun' if protocol == "s3" else error
        raise ValueError(f"is {shown!r}, but the package for {protocol}:// is missing. {hint}.") from None
    except ValueError:
        raise ValueError(f"is {shown!r}, but fsspec knows no {protocol}://.") from None
    try:
        path = as_path(text)
    except ValueError:  # whose text may quote a part of the password
        raise ValueError(f"is {shown!r}, which fsspec cannot parse. Check its host, port and password.") from None
    name = f"://{getattr(path, 'path', '')}"
    if protocol not in ("http", "https") and without_secrets(name) != name:
        raise ValueError(
            f"is {shown!r} with a password or token, which {protocol}:// would take for a part of the name.\n"
            "Remove it from the URL, and give it to the client by its environment variables or fsspec's config."
        )
    return path
