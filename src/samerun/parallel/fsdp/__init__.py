"""`fsdp=N`: weights, gradients and optimizer state are sharded, and each block is gathered when it runs."""
