"""Every private name of PyTorch that samerun uses, each with its reason. tests/test_internals.py tests each of them.

The `torch._foreach_*` functions are documented, and are used wherever they are needed.
"""
