"""Turns a private name that a new release of PyTorch or Transformers has dropped into a message that says so.

There is no list of those names to keep up. It goes by where the error was raised, and by whose name is missing.
"""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from samerun.errors import SamerunError

TESTED = {"torch": ("2.11", "2.14"), "transformers": ("5.17", "5.27")}
"""The oldest and the newest release that `.ci/run` has tested."""
_LOOK_UPS = "__getattr__", "__getattribute__"


class ReleaseError(SamerunError):
    """The installed release of a library lacks a name."""


@contextmanager
def naming_missing_names() -> Iterator[None]:
    """It also serves as a decorator. An error in the user's code, or inside a library, passes unchanged."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        if not (_is_ours(error) and (library := _library_of(error))):
            raise
        (oldest, newest), version = TESTED[library], getattr(sys.modules[library], "__version__", "")
        raise ReleaseError(
            f"samerun uses a private name that {library} {version} lacks: {str(error).partition(' (/')[0]}.\n"
            f"Upgrade samerun, or install a release from {oldest} to {newest}, which it is tested with: "
            f'pip install "{library}=={newest}.*"'
        ) from error


def _is_ours(error: Exception) -> bool:
    """Whether a line of samerun's asked for the name."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name not in _LOOK_UPS]
    return frames[-1].f_globals.get("__name__", "").startswith("samerun.")


def _library_of(error: AttributeError | ImportError) -> str | None:
    if isinstance(error, ImportError):
        modules = [error.name or ""]
    elif isinstance(error.obj, ModuleType):
        modules = [error.obj.__name__]
    else:
        kinds = (error.obj if isinstance(error.obj, type) else type(error.obj)).__mro__
        modules = [kind.__module__ for kind in kinds] if (error.name or "").startswith("_") else []
    libraries = (module.partition(".")[0] for module in modules)
    return next((library for library in libraries if library in TESTED and sys.modules.get(library)), None)
