"""Reading checkpoints: one reader for each stored layout."""
