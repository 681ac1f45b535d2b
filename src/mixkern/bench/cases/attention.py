"""Causal attention, as gpt-oss, Gemma, Llama, DeepSeek and others use it."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import mixkern
from mixkern._versions.torch import causal_flash_attention, packed_flash_attention
from mixkern.bench.case import Case, Peer, Setup, Work, compiled, with_backward
from mixkern.bench.checking import sampled, spans, spread


def causal(
    setup: Setup,
    B: int,
    T: int,
    Hq: int,
    Hkv: int,
    D: int,
    Dv: int | None = None,
    window: int | None = None,
    softcap: float | None = None,
    with_sinks: bool = False,
    backward: bool = False,
    calls: int = 1,
) -> Work:
    Dv = Dv or D
    q, k, v = setup.randn(B, T, Hq, D), setup.randn(B, T, Hkv, D), setup.randn(B, T, Hkv, Dv)
    inputs = {"q": q, "k": k, "v": v}
    if with_sinks:
        inputs["sinks"] = torch.randn(Hq, device=setup.device)
    attend: Callable[..., Tensor] = functools.partial(
        mixkern.attention, causal=True, window=window, softcap=softcap
    )
    # A row's norm falls as it averages more keys, so the first rows would drown the rest.
    queries = spans(T, 6, 24)
    keys = (torch.arange(T, device=setup.device) + 1).clamp(max=window or T)
    gain = keys.sqrt()[:, None, None]

    def pick(out: Tensor) -> Tensor:
        return torch.cat([out[:, span] * gain[span] for span in queries], 1)

    def exact(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        q, k, v = q.double(), k.double(), v.double()
        parts = [
            attend(q[:, s], k[:, : s.stop], v[:, : s.stop], sinks=sinks, backend="reference")
            * gain[s]
            for s in queries
        ]
        return torch.cat(parts, 1)

    reach = min(window or T, T)
    pairs = reach * (reach + 1) // 2 + (T - reach) * reach
    timed = with_backward(inputs, q.new_empty(B, T, Hq, Dv), backward, calls)
    return Work(
        # As users call it: "triton" would keep it from handing a pass to cuDNN.
        call=lambda: attend(**inputs, backend="auto" if setup.gpu else setup.backend),
        check=sampled(inputs, pick, exact),
        flops=_flops(B * Hq * pairs, D, Dv, backward),
        peers=_peers(setup, inputs, window, softcap, backward),
        timed=timed,
        calls=calls,
    )


# Documents' lengths, as shares of the longest. Their squares sum to 3, so under a causal mask they
# hold as many logits as three rows of that longest length.
SHARES = (1, 0.0625, 0.366, 0.793, 0.147, 0.624, 0.854, 0.152, 0.2635)


def packed(
    setup: Setup,
    longest: int,
    Hq: int,
    Hkv: int,
    D: int,
    repeats: int = 1,
    backward: bool = False,
    calls: int = 1,
) -> Work:
    lengths = [round(share * longest) for share in SHARES] * repeats
    offsets = [0, *itertools.accumulate(lengths)]
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=setup.device)
    heads = {"q": Hq, "k": Hkv, "v": Hkv}
    inputs = {name: setup.randn(offsets[-1], H, D) for name, H in heads.items()}
    rows = {name: setup.randn(3 * repeats, longest, H, D) for name, H in heads.items()}
    # The first and the last queries of some documents, with the keys that they see.
    documents = [offsets[i : i + 2] for i in spread(len(lengths), len(SHARES))]
    samples = [
        (slice(stop - 16, stop), slice(start, stop), (stop - start) ** 0.5)
        for start, end in documents
        for stop in (start + 16, end)
    ]

    def pick(out: Tensor) -> Tensor:
        return torch.cat([out[queries].float() * gain for queries, _, gain in samples])

    def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        parts = []
        for queries, keys, gain in samples:
            seen = q[None, queries].double(), k[None, keys].double(), v[None, keys].double()
            parts.append(mixkern.attention(*seen, causal=True, backend="reference")[0] * gain)
        return torch.cat(parts)

    def call() -> Tensor:
        q, k, v = inputs.values()
        return mixkern.attention_varlen(
            q, k, v, cu_seqlens, cu_seqlens, causal=True, backend=setup.backend
        )

    def dense() -> Tensor:
        q, k, v = rows.values()
        return mixkern.attention(q, k, v, causal=True, backend=setup.backend)

    def flash() -> Tensor:
        q, k, v = inputs.values()
        return packed_flash_attention(q, k, v, cu_seqlens, longest)

    def one_by_one() -> Tensor:
        runs = zip(
            *(x.transpose(0, 1)[None].split(lengths, 2) for x in inputs.values()), strict=True
        )
        sdpa = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        return torch.cat([sdpa(*x).squeeze(0).transpose(0, 1) for x in runs])

    return Work(
        call=call,
        check=sampled(inputs, pick, exact),
        flops=_flops(Hq * sum(n * (n + 1) // 2 for n in lengths), D, D, backward),
        peers=[Peer("SDPA flash", flash) if setup.gpu else Peer("SDPA", one_by_one)],
        baseline=Peer("dense", with_backward(rows, rows["q"], backward, calls)(dense)),
        timed=with_backward(inputs, inputs["q"], backward, calls),
        calls=calls,
    )


def _flops(pairs: int, D: int, Dv: int, backward: bool) -> int:
    """By the usual count, forward has two matrix products and backward five."""
    return 2 * pairs * (4 * D + 3 * Dv if backward else D + Dv)


def _peers(
    setup: Setup,
    inputs: dict[str, Tensor],
    window: int | None,
    softcap: float | None,
    backward: bool,
) -> list[Peer]:
    q, k, v, sinks = inputs["q"], inputs["k"], inputs["v"], inputs.get("sinks")
    T = q.shape[1]
    no_sinks = None if sinks is None else "no sinks"
    less = no_sinks or ("no softcap" if softcap else None)
    left, right = (window - 1, 0) if window else (-1, -1)

    def heads_first() -> tuple[Tensor, Tensor, Tensor]:
        return inputs["q"].transpose(1, 2), inputs["k"].transpose(1, 2), inputs["v"].transpose(1, 2)

    def sdpa(mask: Tensor | None = None) -> Tensor:
        out = F.scaled_dot_product_attention(
            *heads_first(), attn_mask=mask, is_causal=mask is None, enable_gqa=True
        )
        return out.transpose(1, 2)

    def cudnn() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return sdpa()

    def efficient() -> Tensor:
        keys, values = (x.repeat_interleave(q.shape[2] // k.shape[2], 1) for x in heads_first()[1:])
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):  # it takes no grouped heads
            out = F.scaled_dot_product_attention(heads_first()[0], keys, values, is_causal=True)
        return out.transpose(1, 2)

    def flash() -> Tensor:
        return causal_flash_attention(inputs["q"], inputs["k"], inputs["v"], left, right)

    def flash_attn() -> Tensor:
        from flash_attn import flash_attn_func

        return flash_attn_func(
            inputs["q"],
            inputs["k"],
            inputs["v"],
            causal=True,
            window_size=(left, right),
            softcap=softcap or 0.0,
        )

    if not setup.gpu:
        band = torch.ones(T, T, dtype=torch.bool).tril().triu(-left) if window else None
        return [Peer("SDPA", lambda: sdpa(band), less)]
    if q.shape[3] > 256:  # too wide for cuDNN and both flash kernels
        return [] if window else [Peer("SDPA efficient", efficient, less)]
    peers = [] if window else [Peer("cuDNN", cudnn, less)]
    if q.shape[3] != v.shape[3]:  # neither flash kernel takes that
        return peers
    peers.append(Peer("SDPA flash", flash, less))
    # Flex is slow to compile. It is left out where those two do the whole job, and in backward,
    # where it is the slowest.
    if less and not backward:
        peers.append(flex(*heads_first(), sinks, window or T, softcap))
    return [*peers, Peer("flash-attn", flash_attn, no_sinks)]


def flex(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, window: int, softcap: float | None
) -> Peer:
    """FlexAttention on (B, H, T, D) inputs."""

    @functools.cache
    def ready() -> Callable[[], Tensor]:
        from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

        # A tensor, so that rows that differ only in their window share one compiled kernel.
        reach = torch.tensor(window, dtype=torch.int32, device=q.device)

        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query - key < reach)

        def capped(
            score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor
        ) -> Tensor:
            assert softcap
            return softcap * torch.tanh(score * (1 / softcap))

        def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, mask: Any) -> Tensor:
            score_mod = capped if softcap else None
            out, aux = flex_attention(
                q, k, v, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
            )
            assert aux.lse is not None
            if sinks is not None:
                out = (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(q.dtype)
            return out.transpose(1, 2)

        mask = create_block_mask(visible, None, None, q.shape[2], k.shape[2], device=q.device)
        return functools.partial(compiled(attend), q, k, v, sinks, mask)

    return Peer("FlexAttention", lambda: ready()())


_OSS = {"B": 1, "T": 8192, "Hq": 64, "Hkv": 8, "D": 64}
_SMALL_OSS = {"T": 1024, "Hq": 16, "Hkv": 2}
_with_sinks = functools.partial(causal, with_sinks=True)

_GEMMA = {"B": 1, "T": 8192, "Hq": 16, "Hkv": 8, "D": 256, "window": 4096, "softcap": 50}
_PLAIN = {"Hq": 32, "Hkv": 8, "D": 128}

CASES = [
    *Case("attn-oss", _with_sinks, _OSS, "causal, sinks", small=_SMALL_OSS).and_backward(),
    *Case(
        "attn-window",
        _with_sinks,
        _OSS | {"window": 128},
        "causal, sinks",
        small=_SMALL_OSS,
    ).and_backward(calls=8),
    *Case(
        "attn-gemma",
        causal,
        _GEMMA,
        "causal",
        small={"T": 1024, "Hq": 4, "Hkv": 2, "window": 512},
    ).and_backward(),
    *Case(
        "attn-gemma4",
        causal,
        {"B": 1, "T": 8192, "Hq": 32, "Hkv": 4, "D": 512},
        "causal",
        small={"T": 512, "Hq": 4, "Hkv": 1},
    ).and_backward(),
    *Case(
        "attn-plain",
        causal,
        {"B": 1, "T": 8192} | _PLAIN,
        "causal",
        small={"T": 1024, "Hq": 8, "Hkv": 2},
    ).and_backward(),
    *Case(
        "attn-gpt2",
        causal,
        {"B": 16, "T": 1024, "Hq": 12, "Hkv": 12, "D": 64},
        "causal",
        small={"B": 2, "T": 256, "Hq": 2, "Hkv": 2},
    ).and_backward(calls=8),
    *Case(
        "attn-llama-512",
        causal,
        {"B": 32, "T": 512} | _PLAIN,
        "causal",
        small={"B": 2, "T": 128, "Hq": 4, "Hkv": 1},
    ).and_backward(calls=8),
    *Case(
        "attn-mla",
        causal,
        {"B": 1, "T": 8192, "Hq": 32, "Hkv": 32, "D": 192, "Dv": 128},
        "causal",
        small={"T": 256, "Hq": 2, "Hkv": 2},
    ).and_backward(),
    *Case(
        "attn-qwen35",
        causal,
        {"B": 2, "T": 8192, "Hq": 16, "Hkv": 2, "D": 256},
        "causal",
        small={"T": 256, "Hq": 2, "Hkv": 1},
    ).and_backward(),
    *Case(
        "attn-packed",
        packed,
        {"longest": 8192} | _PLAIN,
        "causal, nine documents",
        small={"longest": 512, "Hq": 4, "Hkv": 2},
    ).and_backward(),
    Case(
        "attn-small",
        causal,
        {"B": 1, "T": 128, "Hq": 8, "Hkv": 2, "D": 64},
        "causal",
        wall=True,
    ),
]
