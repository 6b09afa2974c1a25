"""Paths that may be URLs. Such a one is a `UPath`, which is joined and taken apart as a `Path` is."""

import os
import re
from pathlib import Path
from typing import cast

# People leave `/` and `@` unescaped in a password, so it runs to the last `@`. Digits before a `/` are a port.
_PASSWORD = re.compile(r"(://[^/:@\[\s]*):(?!\d*/)(?:[^/?#\s]*|\S*?)@")
_SECRET_KEY = re.compile(r"pass|pwd|secret|token|key|sig|credential|auth|sas", re.IGNORECASE)


def is_url(path: object) -> bool:
    return "://" in str(path)


def without_secrets(url: str) -> str:
    """Without its password, and without the query's fields that hold a secret. Any other text is left as it is."""
    if not is_url(url):
        return url
    start, mark, query = _PASSWORD.sub(r"\1@", url).partition("?")
    fields = [field for field in query.split("&") if not ("=" in field and _SECRET_KEY.search(field.partition("=")[0]))]
    return start + (mark + "&".join(fields) if fields else "")


def as_path(text: str | os.PathLike[str]) -> Path:
    if not is_url(text):
        return Path(text)
    from upath import UPath

    url = UPath(str(text).rstrip("/"))
    return Path(url.path) if url.protocol in ("file", "local") else cast(Path, url)


def reachable(text: str) -> Path:
    """As `as_path`, for what a user has typed. A ValueError completes the sentence "<key> ..."."""
    if is_url(text):
        import fsspec

        protocol = text.partition("://")[0]
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            hint = 'Run `pip install ".[s3]"` in your clone of samerun' if protocol == "s3" else error
            raise ValueError(f"is {text!r}, but the package for {protocol}:// is missing. {hint}.") from None
        except ValueError:
            raise ValueError(f"is {text!r}, but fsspec knows no {protocol}://.") from None
    return as_path(text)
