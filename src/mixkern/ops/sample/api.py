"""Drawing tokens from logits."""

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import FLOATS, Arguments, check_float, check_int, wide
from mixkern.ops.sample import op, reference
from mixkern.ops.sample.inputs import Filters


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    generator: torch.Generator | None = None,
    noise: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """One token for each row, drawn from softmax(logits / temperature) over the tokens kept.

    The filters apply in the order below, as transformers' do, and keep at least one token. Each
    setting is a number, or a tensor of shape () or (B,), which may change between a graph's
    replays. A NaN counts as −inf, and in a row of nothing else all tokens are equally likely.

    Args:
        logits: (B, V).
        temperature: 0 takes the first of the most likely tokens.
        top_k: keep the k most likely tokens, and those that tie with the last. 0 keeps all.
        top_p: keep the fewest most likely tokens whose probabilities sum to this.
        min_p: keep the tokens that are at least this many times as likely as the most likely.
        generator: PyTorch's default one, if None. It is used as `torch.multinomial` uses it.
        noise: (B, V) draws from the exponential distribution, in place of the generator's. The
            token with the highest probability over its noise wins.

    Returns:
        int64 (B,).
    """
    check_backend(backend)
    args = Arguments()
    args.tensor("logits", logits, "B V", FLOATS)
    args.small("noise", noise, "B V")
    V = logits.shape[1]
    if V == 0:
        raise ValueError(f"logits has shape {tuple(logits.shape)}; it needs at least one token")
    if isinstance(top_k, Tensor):
        args.index("top_k", top_k, "B" if top_k.ndim else "")
    else:
        top_k = min(check_int("top_k", top_k, 0), V)
    filters = Filters(
        _setting(args, "temperature", temperature, torch.inf),
        top_k,
        _setting(args, "top_p", top_p, 1.0),
        _setting(args, "min_p", min_p, 1.0),
    )
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator is {generator!r}; it needs to be a torch.Generator")
    if generator is not None and noise is not None:
        raise ValueError("noise is given with generator; it needs only one of the two")
    with torch.no_grad():
        if noise is None:
            noise = logits.new_empty(logits.shape, dtype=wide(logits.dtype))
            noise.exponential_(generator=generator)
        if backend == "reference":
            return reference.sample(logits, noise, *filters)
        return op.draw(logits, noise, filters, backend)


def _setting(args: Arguments, name: str, value: float | Tensor, most: float) -> float | Tensor:
    if isinstance(value, Tensor):
        args.small(name, value, "B" if value.ndim else "")
        return value
    if check_float(name, value, 0.0) > most:
        raise ValueError(f"{name} is {value}; it needs to be at most {most}")
    return float(value)
