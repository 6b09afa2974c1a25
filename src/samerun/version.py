"""The version stands in the source, so that a checkout knows it without an install."""

__version__ = "0.2.0"
