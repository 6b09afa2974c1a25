"""Shards of tensors, meta parameters, lazy tensors and proxies."""
