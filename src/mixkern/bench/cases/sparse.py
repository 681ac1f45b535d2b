"""DeepSeek sparse attention: the indexer, its top-k, and attention over the chosen keys."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import mixkern
from mixkern._core.accuracy import error_bound, relative_error
from mixkern.bench.case import Call, Case, Error, Peer, Setup, Work, with_backward
from mixkern.bench.checking import mismatch, sampled, spread

FP8 = torch.float8_e4m3fn
FP8_INDEXER_BOUND = 2e-3
SAMPLE_TOKENS = 24
EAGER_TOKENS = 256  # a block of an eager peer, whose whole intermediate would be 10 to 34 GB


def _blocks(tokens: int) -> list[slice]:
    return [slice(at, min(at + EAGER_TOKENS, tokens)) for at in range(0, tokens, EAGER_TOKENS)]


def _eager_scores(
    q: Tensor, k: Tensor, weights: Tensor, end: Tensor, ends: list[int]
) -> Iterator[tuple[slice, Tensor]]:
    """Blocks of tokens with their scores, as far as the block's last token sees."""
    weights = (weights * (q.shape[1] * q.shape[2]) ** -0.5).to(q.dtype)
    for block in _blocks(len(q)):
        keys = k[: ends[block.stop - 1]]
        scores = (weights[block, None] @ (q[block] @ keys.T).relu_())[:, 0]
        hidden = torch.arange(len(keys), device=q.device) >= end[block, None]
        yield block, scores.masked_fill_(hidden, -math.inf)


def _exact_scores(q: Tensor, k: Tensor, weights: Tensor, end: Tensor, rows: list[int]) -> Tensor:
    q, k, weights = q[rows].double(), k.double(), weights[rows].double()
    return mixkern.indexer_scores(q, k, weights, end=end[rows], backend="reference")


def indexer(setup: Setup, T: int, S: int, H: int, D: int) -> Work:
    q8, k8 = setup.randn(T, H, D).to(FP8), setup.randn(S, D).to(FP8)
    weights = torch.randn(T, H, device=setup.device)
    k_scale = torch.rand(S, device=setup.device) + 0.5
    ends = list(range(S - T + 1, S + 1))
    end = torch.tensor(ends, dtype=torch.int32, device=setup.device)
    # A positive scale commutes with the relu, so it can be folded into the keys.
    q, exact_k = q8.to(setup.dtype), k8.double() * k_scale[:, None]
    k = exact_k.to(setup.dtype)
    rows = spread(T, SAMPLE_TOKENS)

    def check(call: Call) -> list[Error]:
        error = relative_error(call()[rows], _exact_scores(q, exact_k, weights, end, rows))
        return [Error("scores", error, FP8_INDEXER_BOUND)]

    def eager() -> Tensor:
        out = torch.full((T, S), -math.inf, device=setup.device)
        for block, scores in _eager_scores(q, k, weights, end, ends):
            out[block, : scores.shape[1]] = scores
        return out

    return Work(
        call=lambda: mixkern.indexer_scores(
            q8, k8, weights, end=end, k_scale=k_scale, backend=setup.backend
        ),
        check=check,
        flops=2 * H * D * sum(ends),
        peers=[Peer("eager", eager)],
    )


def topk(setup: Setup, T: int, S: int, K: int) -> Work:
    scores = torch.randn(T, S, device=setup.device)
    rows = spread(T, 4 * SAMPLE_TOKENS)

    def check(call: Call) -> list[Error]:
        expected = mixkern.select_topk(scores[rows], K, backend="reference")
        return [Error("indices", mismatch(call()[rows], expected), 0)]

    return Work(
        call=lambda: mixkern.select_topk(scores, K, backend=setup.backend),
        check=check,
        bytes=scores.nbytes + 4 * T * K,
        peers=[Peer("torch.topk", lambda: scores.topk(K, sorted=False).indices, "unordered")],
    )


def indexer_topk(setup: Setup, T: int, S: int, H: int, D: int, K: int) -> Work:
    q, k = setup.randn(T, H, D), setup.randn(S, D)
    weights = torch.randn(T, H, device=setup.device)
    ends = [(token + 1) * S // T for token in range(T)]
    end = torch.tensor(ends, dtype=torch.int32, device=setup.device)
    rows = spread(T, SAMPLE_TOKENS)

    def check(call: Call) -> list[Error]:
        """Near-ties may fall either way, so compare what the chosen keys score."""
        scores = _exact_scores(q, k, weights, end, rows)
        chosen = call()[rows].long()
        best = mixkern.select_topk(scores, K, end=end[rows], backend="reference").long()
        # Padding is in the same places, and the rest ascend within the keys.
        malformed = ((chosen == -1) != (best == -1)) | (chosen < -1) | (chosen >= S)
        malformed[:, 1:] |= (chosen.diff() <= 0) & (best[:, 1:] >= 0)
        ours, wanted = (
            scores.gather(1, keys.clamp(0, S - 1)).masked_fill(best < 0, 0).sort().values
            for keys in (chosen, best)
        )
        return [
            Error("chosen scores", relative_error(ours, wanted), error_bound(setup.dtype)),
            Error("order and padding", float(malformed.float().mean()), 0),
        ]

    def eager() -> Tensor:
        out = torch.full((T, K), -1, dtype=torch.int32, device=setup.device)
        for block, scores in _eager_scores(q, k, weights, end, ends):
            count = min(K, scores.shape[1])
            out[block, :count] = scores.topk(count, sorted=False).indices
        return out

    return Work(
        call=lambda: mixkern.indexer_topk(q, k, weights, K, end=end, backend=setup.backend),
        check=check,
        flops=2 * H * D * sum(ends),
        peers=[Peer("eager", eager, "unordered")],
    )


def gathered(
    setup: Setup, T: int, S: int, H: int, D: int, v_dim: int, K: int, backward: bool = False
) -> Work:
    q, kv = setup.randn(T, H, D), setup.randn(S, D)
    sinks = torch.randn(H, device=setup.device)
    inputs = {"q": q, "kv": kv, "sinks": sinks}
    indices = torch.randint(S, (T, K), dtype=torch.int32, device=setup.device)
    rows = spread(T, SAMPLE_TOKENS)
    attend: Callable[..., Any] = functools.partial(mixkern.sparse_attention, v_dim=v_dim)

    def exact(q: Tensor, kv: Tensor, sinks: Tensor) -> Tensor:
        return attend(
            q[rows].double(), kv.double(), indices[rows], sinks=sinks, backend="reference"
        )

    def eager() -> Tensor:
        parts = []
        for block in _blocks(T):
            keys = kv.index_select(0, indices[block].flatten()).view(-1, K, D)
            logits = (q[block] @ keys.mT).float() * D**-0.5
            logits = torch.cat([logits, sinks[:, None].expand(len(keys), H, 1)], -1)
            parts.append(logits.softmax(-1)[..., :K].to(q.dtype) @ keys[..., :v_dim])
        return torch.cat(parts)

    return Work(
        call=lambda: attend(q, kv, indices, sinks=sinks, backend=setup.backend),
        check=sampled(inputs, lambda out: out[rows], exact),
        flops=2 * T * H * K * (4 * D + 3 * v_dim if backward else D + v_dim),
        peers=[Peer("eager", eager)],
        timed=with_backward(inputs, q[..., :v_dim], backward),
    )


def output_lora(setup: Setup, T: int, H: int, D: int, G: int, R: int, hidden: int) -> Work:
    o, wo_a, wo_b = setup.randn(T, H, D), setup.randn(G, R, H * D // G), setup.randn(hidden, G * R)
    rows = spread(T, SAMPLE_TOKENS)

    def exact(o: Tensor, wo_a: Tensor, wo_b: Tensor) -> Tensor:
        wide = (o[rows].double(), wo_a.double(), wo_b.double())
        return mixkern.grouped_output_lora(*wide, backend="reference")

    def eager() -> Tensor:
        return torch.einsum("tgc,grc->tgr", o.view(T, G, -1), wo_a).flatten(1) @ wo_b.T

    return Work(
        call=lambda: mixkern.grouped_output_lora(o, wo_a, wo_b, backend=setup.backend),
        check=sampled({"o": o, "wo_a": wo_a, "wo_b": wo_b}, lambda out: out[rows], exact),
        flops=2 * T * R * (H * D + G * hidden),
        peers=[Peer("eager", eager)],
    )


CASES = [
    Case(
        "indexer",
        indexer,
        {"T": 4096, "S": 32768, "H": 64, "D": 128},
        "FP8, causal, the last T tokens",
        small={"T": 256, "S": 2048, "H": 16},
    ),
    Case(
        "topk",
        topk,
        {"T": 4096, "S": 32768, "K": 2048},
        "float32 scores",
        small={"T": 256, "S": 4096, "K": 256},
    ),
    Case(
        "indexer-topk",
        indexer_topk,
        {"T": 32768, "S": 8192, "H": 64, "D": 128, "K": 512},
        "causal over compressed keys",
        small={"T": 2048, "S": 512, "H": 16, "K": 64},
    ),
    *Case(
        "sparse-v4",
        gathered,
        {"T": 4096, "S": 32768, "H": 64, "D": 512, "v_dim": 512, "K": 640},
        "random indices, sinks",
        small={"T": 128, "S": 2048, "K": 160},
    ).and_backward(),
    Case(
        "sparse-v32",
        gathered,
        {"T": 4096, "S": 32768, "H": 128, "D": 576, "v_dim": 512, "K": 2048},
        "random indices, sinks",
        small={"T": 64, "S": 2048, "K": 256},
    ),
    Case(
        "output-lora",
        output_lora,
        {"T": 4096, "H": 64, "D": 512, "G": 8, "R": 1024, "hidden": 4096},
        "the grouped output projection",
        small={"T": 256, "D": 64, "R": 128, "hidden": 512},
    ),
]
