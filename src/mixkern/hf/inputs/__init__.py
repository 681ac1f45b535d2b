"""Masks, positions and documents, read once for a forward pass into immutable values."""
