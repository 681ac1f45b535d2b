"""Decode steps over a paged cache."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import mixkern
from mixkern.bench.case import Case, Peer, Setup, Work
from mixkern.bench.checking import sampled, spread


def step(
    setup: Setup, B: int, keys: int, page: int, Hq: int, Hkv: int, D: int, with_sinks: bool = False
) -> Work:
    q = setup.randn(B, 1, Hq, D)
    sinks = torch.randn(Hq, device=setup.device) if with_sinks else None
    k_cache, v_cache = (setup.randn(B * keys // page, page, Hkv, D) for _ in range(2))
    table = torch.randperm(len(k_cache), device=setup.device).int().view(B, -1)
    lengths = table.new_full((B,), keys)
    rows = spread(B, 4)

    def exact(q: Tensor) -> Tensor:
        # A KV head's queries go in as the tokens of one head, so that its keys are not repeated.
        queries = q[rows].view(len(rows), Hkv, -1, D).transpose(1, 2).double()
        k, v = (x[table[rows]].flatten(1, 2).double() for x in (k_cache, v_cache))
        out, lse = mixkern.attention(queries, k, v, return_lse=True, backend="reference")
        kept = torch.sigmoid(lse - (-torch.inf if sinks is None else sinks.view(Hkv, -1)))
        return (out.transpose(1, 2) * kept[..., None]).reshape(len(rows), 1, Hq, D)

    @functools.cache
    def unpaged() -> list[Tensor]:
        return [x[table].flatten(1, 2).transpose(1, 2).contiguous() for x in (k_cache, v_cache)]

    def sdpa() -> Tensor:
        k, v = unpaged()
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, enable_gqa=True)

    def cudnn() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return sdpa()

    call = functools.partial(
        mixkern.attention_paged,
        q,
        k_cache,
        v_cache,
        table,
        lengths,
        sinks=sinks,
        backend=setup.backend,
    )
    less = "unpaged, no sinks" if with_sinks else "unpaged"
    return Work(
        call=call,
        check=sampled({"q": q}, lambda out: out[rows], exact),
        bytes=k_cache.nbytes + v_cache.nbytes + 2 * q.nbytes,
        peers=[Peer("cuDNN", cudnn, less) if setup.gpu else Peer("SDPA", sdpa, less)],
    )


_OSS = {"page": 16, "Hq": 64, "Hkv": 8, "D": 64}
_with_sinks = functools.partial(step, with_sinks=True)
_ABOUT = "shuffled pages, sinks, in a CUDA graph"

CASES = [
    Case(
        "decode-batch",
        _with_sinks,
        {"B": 32, "keys": 8192} | _OSS,
        _ABOUT,
        small={"B": 4, "keys": 512},
        graph=True,
    ),
    Case(
        "decode-long",
        _with_sinks,
        {"B": 1, "keys": 131072} | _OSS,
        _ABOUT,
        small={"keys": 4096},
        graph=True,
    ),
    Case(
        "decode-one",
        step,
        {"B": 1, "keys": 2048, "page": 16, "Hq": 32, "Hkv": 8, "D": 128},
        "shuffled pages, in a CUDA graph",
        small={"keys": 256},
        graph=True,
    ),
]
