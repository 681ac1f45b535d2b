"""The adapters for sparse attention under an indexer."""
