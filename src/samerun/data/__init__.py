"""Data as one endless stream of samples, cut into micro-batches and dealt to the data ranks."""
