"""The draw in plain PyTorch, which sorts each row if it has to filter."""

import torch
from torch import Tensor

from mixkern._core.checks import wide
from mixkern.ops.sample.inputs import Filters


def forward(logits: Tensor, noise: Tensor, filters: Filters) -> Tensor:
    x = logits.to(wide(logits.dtype))
    x = x.masked_fill(x.isnan(), -torch.inf)
    temperature, top_k, top_p, min_p = (_column(setting, x) for setting in filters)
    peak = x.amax(1, keepdim=True)
    odds = torch.where(x == peak, 1, ((x - peak) / temperature).exp())
    kept = (odds >= min_p.clamp(max=1)) & (odds > 0)
    if filters.by_count or filters.by_mass:
        rising, order = x.sort(dim=1, stable=True)
        place = torch.where(top_k > 0, x.shape[1] - top_k.long(), 0).clamp(min=0)
        counted = rising >= rising.gather(1, place)
        mass = (odds.gather(1, order) * counted).cumsum(1)
        counted &= mass > (1 - top_p) * mass[:, -1:]
        counted[:, -1] = True
        kept &= counted.scatter(1, order, counted)
    race = torch.where(kept, odds / noise.to(x.dtype), -1)
    return torch.where(temperature > 0, race, x).argmax(1)


def _column(setting: Tensor | float, x: Tensor) -> Tensor:
    if isinstance(setting, Tensor):
        return setting.to(x.dtype).expand(len(x))[:, None]
    return x.new_full((len(x), 1), setting)
