"""Comparisons with PyTorch, run by `make test-torch`."""
