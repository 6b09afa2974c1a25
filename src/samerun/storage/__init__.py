"""Where checkpoints and weights are kept: on a file system or on an object store.

Both storages have the same methods, and any may raise an OSError. What is written is durable once its call returns.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from samerun.paths import is_url
from samerun.storage.local import LocalStorage

if TYPE_CHECKING:
    from samerun.storage.objects import ObjectStorage


def storage_of(path: Path) -> "LocalStorage | ObjectStorage":
    if not is_url(path):
        return LocalStorage()
    from samerun.storage.objects import object_storage  # only now, as fsspec is slow to load

    return object_storage(str(path).partition("://")[0])
