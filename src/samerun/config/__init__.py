"""Settings. Nothing here imports PyTorch, so that a mistake is reported at once."""

from samerun.config.schema import Config, FileConfig

__all__ = ["Config", "FileConfig"]
