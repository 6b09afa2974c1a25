"""Keeps the passwords and tokens of URLs out of files and messages."""

import re

# People leave `/` and `@` unescaped in a password, so it runs to the last `@`. Digits before a `/` are a port.
_PASSWORD = re.compile(r"(://[^/:@\[\s]*):(?!\d*/)(?:[^/?#\s]*|\S*?)@")
_QUERY = re.compile(r"(://[^?\s]*)\?([^\s'\"]*)")
_SECRET_FIELD = re.compile(r"[^=]*(pass|pwd|secret|token|key|sig|credential|auth|sas)[^=]*=", re.IGNORECASE)


def without_secrets(url: str) -> str:
    """Without its password, and without the query's fields that hold a secret. It may stand in a longer text."""
    return _QUERY.sub(_without_secret_fields, _PASSWORD.sub(r"\1@", url))


def _without_secret_fields(url: re.Match[str]) -> str:
    fields = [field for field in url[2].split("&") if not _SECRET_FIELD.match(field)]
    return f"{url[1]}?{'&'.join(fields)}" if fields else url[1]
