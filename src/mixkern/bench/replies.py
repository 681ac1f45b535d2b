"""Checking a generated reply against one uncached pass over it."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from mixkern._core.accuracy import error_bound
from mixkern.bench.case import Error
from mixkern.bench.checking import typical_error
from mixkern.bench.published import sharing_weights

LONGEST = 2304  # tokens for the stock model: past the indexers' budgets, and within its memory


class _Widened(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def widened(stock: Any) -> Any:
    """An eager twin in float32. Each weight is widened as it is used: a whole copy may not fit."""
    exact = sharing_weights(stock)
    exact.set_attn_implementation("eager")
    exact.set_experts_implementation("eager")
    for module in list(exact.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            parametrize.register_parametrization(module, name, _Widened(), unsafe=True)
    return exact


class Oracle:
    """The stock eager model in float32. A longer row goes to `fallback`, in its own dtype."""

    def __init__(self, stock: Any, fallback: Any) -> None:
        self.stock, self.exact, self.fallback = stock, widened(stock), fallback

    @torch.no_grad()
    def logits(self, row: Tensor, new: int) -> tuple[Tensor, float]:
        """Those that predict a row's last tokens, and twice the error of stock in its dtype."""
        run = functools.partial(_last_logits, new=new)
        start = row[: LONGEST + 1]
        expected = run(self.exact, start)
        bound = logits_bound(run(self.stock, start), expected)
        return expected if len(start) == len(row) else run(self.fallback, row), bound


def logits_bound(stock_logits: Tensor, expected: Tensor) -> float:
    return max(2 * typical_error(stock_logits, expected), error_bound(torch.float32, gradient=True))


def _last_logits(model: Any, row: Tensor, new: int) -> Tensor:
    return model(row[None, :-1], use_cache=False, logits_to_keep=new).logits[0, -new:].float()


def greedy_errors(tokens: Tensor, expected: Tensor, bound: float) -> list[Error]:
    """Rounding decides near ties, so this is how far the tokens' logits fall short of the best."""
    shortfall = expected.amax(1) - expected.gather(1, tokens[:, None])[:, 0]
    return [Error("tokens", float((shortfall / expected.std(1)).mean()), bound)]


def top_p_errors(tokens: Tensor, expected: Tensor, bound: float, top_p: float) -> list[Error]:
    """The chance of all likelier tokens stays under `top_p`, and is spread evenly below it."""
    chances = expected.softmax(1)
    own = chances.gather(1, tokens[:, None])
    above = chances.where(chances > own, 0).sum(1)
    bias = float((above + own[:, 0] / 2).mean()) / top_p - 0.5
    deviation = (12 * len(tokens)) ** -0.5  # of a mean of uniform numbers
    return [
        Error("tokens", max(float(above.max()) - top_p, 0.0), bound),
        Error("the draws' mean rank", abs(bias), 4.5 * deviation),
    ]
