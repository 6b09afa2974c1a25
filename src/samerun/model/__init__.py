"""Prepares the user's model for a layout. Start with `build.py`."""
