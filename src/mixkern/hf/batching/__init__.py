"""Patched models in transformers' continuous batching, which schedules and owns the cache."""
