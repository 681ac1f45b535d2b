"""Host code for every operation. It imports no Triton."""
