"""Every private name of PyTorch that samerun uses, each with its reason. tests/test_internals.py checks them."""
