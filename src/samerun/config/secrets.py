"""Keeps passwords and keys out of what a run stores and shows."""

import re
from collections.abc import Mapping
from typing import Any

from samerun.paths import is_url, without_secrets

_SECRET_KEY = re.compile(
    r"(.*[_-])?(password|passwd|secret|credentials?|authorization|(api|access|secret|private)[_-]?key"
    r"|(hf|hub|api|auth|access|session)[_-]?token)",
    re.IGNORECASE,
)


def public(value: Any) -> Any:
    """Settings without the keys that hold a secret, and without the passwords in their URLs."""
    if isinstance(value, Mapping):
        return {public(key): public(item) for key, item in value.items() if not _is_secret(str(key), item)}
    if isinstance(value, list):
        return [public(item) for item in value]
    return without_secrets(value) if isinstance(value, str) and is_url(value) else value


def _is_secret(key: str, value: object) -> bool:
    # A plain `token` is a word of the vocabulary as often as a login.
    return isinstance(value, str) and bool(_SECRET_KEY.fullmatch(key) or (key == "token" and value.startswith("hf_")))
