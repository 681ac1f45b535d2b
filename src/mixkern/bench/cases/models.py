"""Patched models of two layers: a training step, its memory at long lengths, and generation."""

import functools
from typing import Any

import torch
from torch import Tensor

from mixkern.bench.architectures import SETTINGS, VOCABULARY, stock_and_patched
from mixkern.bench.case import Call, Case, Error, Peer, Setup, Work
from mixkern.bench.checking import typical_error
from mixkern.bench.replies import logits_bound, widened

# Enough to pass the indexers' budgets. Elsewhere the stock scan's memory is the limit.
_CHECKED_TOKENS = dict.fromkeys(["deepseek_v4", "deepseek_v32", "glm_moe_dsa"], 2304)
_PIECE = 1024  # tokens in one pass of the stock model, whose attention weights fill the memory


def _tokens(setup: Setup, batch: int, length: int) -> Tensor:
    return torch.randint(2, VOCABULARY, (batch, length), device=setup.device)


@torch.no_grad()
def _reference(name: str, stock: Any, ids: Tensor) -> tuple[Tensor, float]:
    """The stock float32 logits of the first tokens, and twice stock's own error against them."""
    ids = ids[:1, : _CHECKED_TOKENS.get(name, 256)]
    expected = widened(stock)(ids, use_cache=False).logits[0]
    return expected, logits_bound(stock(ids, use_cache=False).logits[0], expected)


@torch.no_grad()
def _late_bound(stock: Any, ids: Tensor, count: int) -> float:
    """Twice stock's error on the last tokens. It grows with the keys that an indexer leaves out."""

    def last_logits(model: Any) -> Tensor:
        cache = None
        for piece in ids[:1].split(_PIECE, 1):
            out = model(piece, past_key_values=cache, use_cache=True)
            cache = out.past_key_values
        return out.logits[0, -count:]

    return logits_bound(last_logits(stock), last_logits(widened(stock)))


def train(setup: Setup, T: int, *, name: str, scaling: bool = False) -> Work:
    stock, patched = (model.train() for model in stock_and_patched(name, setup))
    ids, weights = _tokens(setup, 1, T), list(patched.parameters())
    expected, bound = _reference(name, stock, ids)

    def forward(model: Any, length: int = T) -> Call:
        return lambda: model(ids[:, :length], labels=ids[:, :length], use_cache=False)

    def step(call: Call) -> Call:
        return lambda: torch.autograd.grad(call().loss, weights, allow_unused=True)

    @torch.no_grad()
    def check(call: Call) -> list[Error]:
        logits = call().logits[0]
        error = typical_error(logits[: len(expected)], expected)
        return [Error("logits", error if logits.isfinite().all() else torch.inf, bound)]

    return Work(
        call=forward(patched),
        check=check,
        tokens=T,
        peers=[] if scaling else [Peer("transformers", forward(stock))],
        baseline=Peer("half the tokens", step(forward(patched, T // 2))) if scaling else None,
        timed=step,
    )


def generate(setup: Setup, B: int, T: int, new: int, *, name: str) -> Work:
    stock, patched = (model.eval() for model in stock_and_patched(name, setup))
    ids = _tokens(setup, B, T)
    sparse = name in _CHECKED_TOKENS
    bound = _late_bound(stock, ids, new) if sparse else _reference(name, stock, ids)[1]

    def reply(model: Any) -> Call:
        return lambda: model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=new,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )

    @torch.no_grad()
    def check(call: Call) -> list[Error]:
        """Against one uncached pass of the patched model: the stock one may not fit the GPU."""
        out = call()
        expected = patched(out.sequences[-1:, :-1], use_cache=False).logits[0, -new:].float()
        return [Error("logits", typical_error(torch.stack(out.logits)[:, -1], expected), bound)]

    return Work(reply(patched), check, tokens=B * new, peers=[Peer("transformers", reply(stock))])


_MAIN = ("gpt_oss", "gemma2", "mamba2", "deepseek_v4")

BLOCKS = [
    Case(
        f"{name}-train",
        functools.partial(train, name=name),
        {"T": 8192},
        "forward and backward",
        small={"T": 256},
        best_of=4,
    )
    for name in _MAIN
]
SCALING = [
    Case(
        f"{name}-32k",
        functools.partial(train, name=name, scaling=True),
        {"T": 32768},
        "forward and backward",
        small={"T": 512},
        best_of=2,
    )
    for name in SETTINGS
]
GENERATE = [
    Case(
        f"{name}-b{batch}-{length}",
        functools.partial(generate, name=name),
        {"B": batch, "T": length, "new": 64},
        "prompt and reply",
        small={"T": min(length // 4, 160), "new": 8},
        best_of=2,
    )
    for name in _MAIN
    for batch in (1, 8)
    for length in (128, 8192)
]
