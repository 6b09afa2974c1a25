"""Keeps passwords, tokens and API keys out of what a run stores and shows."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

# People leave `/` and `@` unescaped in a password, so it runs to the last `@`. Digits before a `/` are a port.
_PASSWORD = re.compile(r"(://[^/:@\[\s]*):(?!\d*/)(?:[^/?#\s]*|\S*?)@")
# On the web, a token often stands in the user's place.
_WEB_USER = re.compile(r"(https?://)[^/?#\s]*@", re.IGNORECASE)
_QUERY = re.compile(r"(://[^?\n]*)\?([^\s'\"]*)")
_SECRET_FIELD = re.compile(
    r"([^=]*(pass|pwd|secret|token|key|sig|credential|auth|sas|jwt|hmac)[^=]*"
    # The rest of a signature, which is new each time that the same file's URL is signed.
    r"|x-(amz|goog)-[^=]*|expires|policy)=|sk?[et]=\d{4}-",
    re.IGNORECASE,
)
_SECRET_KEY = re.compile(
    r"(.*[_-])?(password|passwd|secret|credentials?|authorization|(api|access|secret|private)[_-]?key"
    r"|(hf|hub|api|auth|access|session)[_-]?token)",
    re.IGNORECASE,
)


def without_secrets(value: Any) -> Any:
    """Text or nested settings, without the keys that hold a secret, and without the secrets of the URLs in them."""
    if isinstance(value, Mapping):
        return {without_secrets(k): without_secrets(item) for k, item in value.items() if not _is_secret(k, item)}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if not isinstance(value, str):
        return value
    return _QUERY.sub(_without_secret_fields, _WEB_USER.sub(r"\1", _PASSWORD.sub(r"\1@", value)))


def hiding_secrets_of(url: str, text: str) -> str:
    """A client's message, which may quote the URL's secrets in any form. Short parts would match by chance."""
    forms = {form for secret in secrets_in(url) for form in (secret, unquote(secret), quote(secret)) if len(form) > 3}
    for form in sorted(forms, key=len, reverse=True):
        text = without_secrets(text).replace(form, "***")
    return without_secrets(text)


def secrets_in(value: Any) -> Iterator[str]:
    """What `without_secrets` removes. A URL's secret comes in parts, as a client may split it in the wrong place."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from [item] if _is_secret(key, item) else secrets_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from secrets_in(item)
    elif isinstance(value, str):
        parts, public_parts = (set(re.split(r"[:@/?#&=]", text)) for text in (value, without_secrets(value)))
        yield from parts - public_parts


def _is_secret(key: object, value: object) -> bool:
    if not isinstance(value, str):
        return False
    # A key named just `token` is as likely to hold a tokenizer's token as a login.
    return bool(_SECRET_KEY.fullmatch(str(key))) or (key == "token" and value.startswith("hf_"))


def _without_secret_fields(url: re.Match[str]) -> str:
    fields = [field for field in url[2].split("&") if not _SECRET_FIELD.match(field)]
    return f"{url[1]}?{'&'.join(fields)}" if fields else url[1]
