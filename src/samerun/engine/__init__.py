"""Builds a run, and trains it. Start with `loop.py` and `train_step.py`."""
