"""Where checkpoints and weights are kept: on a file system or on an object store."""

from pathlib import Path
from typing import TYPE_CHECKING

from samerun.paths import is_url

if TYPE_CHECKING:
    from samerun.storage.protocol import Storage


def storage_of(path: Path) -> "Storage":
    # Imported here, so that a command which only writes a file does not wait for PyTorch or fsspec.
    if is_url(path):
        from samerun.storage.objects import object_storage

        return object_storage(str(path).partition("://")[0])
    from samerun.storage.local import LOCAL

    return LOCAL
