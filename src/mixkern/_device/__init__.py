"""Kernel code that several operations use."""
