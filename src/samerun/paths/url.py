"""The type of a path that is a URL. It is imported only for one, as UPath and fsspec are slow to load."""

import warnings
from typing import Any, Self

from upath import UPath
from upath.extensions import ProxyUPath

from samerun.paths.secrets import without_secrets


class Url(ProxyUPath):
    """A `UPath` whose text has the host as it was typed, and no password.

    fsspec moves the host, the user and the password into `storage_options`, so a plain `UPath` prints
    `hdfs://host:8020/run` as `hdfs:///run`, which names another place.
    """

    _starts: tuple[str, str] = "", ""
    """The URL up to its path: as `UPath` prints it, and as it was typed."""

    @classmethod
    def parse(cls, text: str) -> Self:
        protocol, _, rest = text.partition("://")
        typed = f"{protocol}://{rest.partition('/')[0]}"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "UPath .* not explicitly implemented")  # fsspec does all the work
            printed = str(UPath(f"{typed}/name")).removesuffix("/name")
            return cls._of(UPath(text), (printed, typed))

    @classmethod
    def _of(cls, path: UPath, starts: tuple[str, str]) -> Self:
        url = cls(path)
        url._starts = starts
        return url

    def _from_upath(self, path: UPath, /) -> Self:  # type: ignore[override]
        """`ProxyUPath` makes every derived path here."""
        return self._of(path, self._starts)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._of, (self.__wrapped__, self._starts)

    def __str__(self) -> str:
        return without_secrets(str(self.__wrapped__).replace(*self._starts, 1))

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"
