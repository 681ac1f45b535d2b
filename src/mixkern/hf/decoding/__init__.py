"""`generate`'s decoding loop, with one CUDA graph for each step."""
