"""The process that sends a run's log to a tracker. It imports no PyTorch."""
