"""The draw's definition, in float64, a row at a time."""

import torch
from torch import Tensor


def sample(logits: Tensor, noise: Tensor, *settings: Tensor | float) -> Tensor:
    """The settings are the temperature, top-k, top-p and min-p."""
    tokens = logits.new_zeros(len(logits), dtype=torch.int64)
    columns = [torch.as_tensor(s, dtype=torch.float64).expand(len(logits)) for s in settings]
    for row, x in enumerate(logits.double()):
        temperature, top_k, top_p, min_p = (float(column[row]) for column in columns)
        x = x.masked_fill(x.isnan(), -torch.inf)
        if temperature <= 0:
            tokens[row] = x.argmax()
            continue
        odds = torch.where(x == x.max(), 1, ((x - x.max()) / temperature).exp())
        order = x.argsort(stable=True).flip(0)  # among equals, the last token comes first
        if 0 < top_k < len(x):
            order = order[x[order] >= x[order[int(top_k) - 1]]]
        if top_p < 1:
            reached = odds[order].cumsum(0) / odds[order].sum()
            order = order[: int((reached < top_p).sum()) + 1]
        order = order[odds[order] >= min(min_p, 1)].sort().values
        tokens[row] = order[(odds[order] / noise[row, order].double()).nan_to_num(0).argmax()]
    return tokens
