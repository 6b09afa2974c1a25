"""Keeps secrets out of what the sender prints. Clients quote their URI in errors, and log those themselves too."""

import re
import sys
from typing import Any, TextIO
from urllib.parse import quote, unquote

from samerun.paths.secrets import secrets_in


class Mask:
    def __init__(self, settings: Any) -> None:
        forms = {form for secret in secrets_in(settings) for form in (secret, unquote(secret), quote(secret)) if form}
        alternatives = "|".join(map(re.escape, sorted(forms, key=len, reverse=True)))
        # As whole words, since a short password is part of many.
        self._secrets = re.compile(rf"(?<![^\W_])(?:{alternatives})(?![^\W_])") if forms else None

    def __call__(self, text: str) -> str:
        return self._secrets.sub("***", text) if self._secrets else text

    def cover_output(self) -> None:
        """For the rest of this process. Call it before a client is imported, whose loggers keep the streams."""
        sys.stdout, sys.stderr = _MaskedStream(sys.stdout, self), _MaskedStream(sys.stderr, self)


class _MaskedStream:
    def __init__(self, stream: TextIO, mask: Mask) -> None:
        self._stream, self._mask = stream, mask

    def write(self, text: str) -> int:
        self._stream.write(self._mask(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
