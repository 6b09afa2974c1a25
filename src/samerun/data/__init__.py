"""Data as one endless stream of samples, cut into micro-batches and distributed over the data ranks."""
