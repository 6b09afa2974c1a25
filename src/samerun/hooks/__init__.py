"""Hooks: the user's way into the loop, and the built-in ones."""

from samerun.hooks.base import Event, Hook, Step
from samerun.hooks.early_stopping import EarlyStopping
from samerun.hooks.profiler import Profiler
from samerun.hooks.progress import Progress
from samerun.hooks.tracker import TensorBoard

__all__ = ["EarlyStopping", "Event", "Hook", "Profiler", "Progress", "Step", "TensorBoard"]
