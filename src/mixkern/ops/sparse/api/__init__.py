"""Validation, dispatch and autograd."""
