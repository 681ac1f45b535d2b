"""A router's settings."""

from typing import NamedTuple

LEAST_SUM = 1e-20  # added to the chosen scores' sum, since sigmoids may all be 0


class Rule(NamedTuple):
    topk: int
    scoring: str
    normalize: bool
    scale: float
    groups: int
    top_groups: int
