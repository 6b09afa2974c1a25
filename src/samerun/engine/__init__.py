"""The parts of the trainer's loop: when things are due, when to stop, evaluating, and the summary."""
