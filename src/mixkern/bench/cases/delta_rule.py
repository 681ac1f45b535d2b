"""The gated delta rule with either kind of gate, and its one-token step."""

import functools
import itertools
import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import mixkern
from mixkern._core.accuracy import DELTA_RULE_BOUND_16, error_bound, relative_error
from mixkern._versions.packages import require
from mixkern.bench.case import (
    Call,
    Case,
    Check,
    Error,
    Peer,
    Setup,
    Work,
    plain_pytorch,
    traffic,
    with_backward,
)
from mixkern.bench.cases.ssd import document_offsets
from mixkern.bench.checking import sampled, spans, spread

NORMALIZED = {"use_qk_l2norm_in_kernel": True}
STRETCH = 32  # tokens in each of the affine maps that give the state before a window


def _inputs(
    setup: Setup, tokens: tuple[int, ...], Hk: int, Hv: int, K: int, V: int, channels: bool
) -> dict[str, Any]:
    """Head 0 remembers a thousand tokens, and the last head one."""
    rates = torch.logspace(-3, 0, Hv, device=setup.device)
    raw = torch.randn(*tokens, Hv, K if channels else 1, device=setup.device)
    g = F.softplus(raw).mul_(-rates[:, None])
    return {
        "q": setup.randn(*tokens, Hk, K),
        "k": setup.randn(*tokens, Hk, K),
        "v": setup.randn(*tokens, Hv, V),
        "g": g if channels else g.squeeze(-1),
        "beta": setup.randn(*tokens, Hv).sigmoid(),
    }


def rule(
    setup: Setup, b: int, T: int, channels: bool = False, backward: bool = False, **heads: int
) -> Work:
    inputs = _inputs(setup, (b, T), channels=channels, **heads)
    return Work(
        call=_ours(setup, inputs),
        check=_check_rule(inputs, [(row, 0, T) for row in range(b)]),
        bytes=traffic(inputs, inputs["v"], backward),
        peers=_gpu_peers(inputs) if setup.gpu else [_transformers(inputs)],
        timed=with_backward(inputs, inputs["v"], backward),
    )


def packed(
    setup: Setup,
    T: int,
    longest: int,
    rows: int,
    channels: bool = False,
    backward: bool = False,
    **heads: int,
) -> Work:
    inputs, offsets = (
        _inputs(setup, (1, T), channels=channels, **heads),
        document_offsets(T, longest),
    )
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=setup.device)
    unpacked = {name: x.view(rows, -1, *x.shape[2:]).detach() for name, x in inputs.items()}
    timed_unpacked = with_backward(unpacked, unpacked["v"], backward)
    return Work(
        call=_ours(setup, inputs, cu_seqlens=cu_seqlens),
        check=_check_rule(inputs, [(0, *ends) for ends in itertools.pairwise(offsets)]),
        bytes=traffic(inputs, inputs["v"], backward),
        peers=_gpu_peers(inputs, cu_seqlens=cu_seqlens.long()) if setup.gpu else [],
        baseline=Peer("unpacked", timed_unpacked(_ours(setup, unpacked))),
        timed=with_backward(inputs, inputs["v"], backward),
    )


def _ours(setup: Setup, inputs: dict[str, Any], **options: Any) -> Call:
    options |= {"normalize_qk": True, "backend": setup.backend}
    return functools.partial(mixkern.delta_rule, **inputs, **options)


def _check_rule(inputs: dict[str, Tensor], sequences: list[tuple[int, int, int]]) -> Check:
    """Check windows of some (row, start, end) sequences, at some heads.

    The reference walks a token at a time, so it gets only a window, with the state before it.
    """
    Hk, Hv = inputs["k"].shape[2], inputs["v"].shape[2]
    heads = spread(Hv, 3)
    key_heads = [head // (Hv // Hk) for head in heads]
    shortest = min(sequences, key=lambda sequence: sequence[2] - sequence[1])
    chosen = sorted({shortest, *(sequences[i] for i in spread(len(sequences), 2))})
    windows = [
        (row, slice(start, start + span.start), slice(start + span.start, start + span.stop))
        for row, start, end in chosen
        for span in spans(end - start, 3, 72)
    ]

    def pick(o: Tensor) -> Tensor:
        o = o[:, :, heads]
        return torch.cat([o[row, window] for row, _, window in windows])

    def exact(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        sample = [x[:, :, key_heads].double() for x in (q, k)]
        sample += [x[:, :, heads].double() for x in (v, g, beta)]
        parts = []
        for row, before, window in windows:
            state = _state_after(*(x[row, before] for x in sample[1:]))
            tokens = (x[row, window][None] for x in sample)
            o = mixkern.delta_rule(
                *tokens, normalize_qk=True, initial_states=state[None], backend="reference"
            )
            parts.append(o[0])
        return torch.cat(parts)

    return sampled(inputs, pick, exact, DELTA_RULE_BOUND_16)


def _state_after(k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Each stretch of tokens is a map S ↦ M S + N, by one triangular solve.

    A gate for each channel does not factor out of the keys' products, so keys are divided by their
    decay. In float64 that is safe for a short stretch of these gates.
    """
    (_, H, K), V = k.shape, v.shape[2]
    k, v, g, beta = (
        F.pad(x, (0, 0, 0, 0, 0, -len(x) % STRETCH)).unflatten(0, (-1, STRETCH)).transpose(1, 2)
        for x in (_unit(k), v, g if g.ndim == 3 else g[..., None], beta[..., None])
    )
    decay = g.cumsum(2).exp()
    reading, writing = k * decay, k / decay
    wanted = beta * torch.cat([-reading, v], 3)
    U = torch.linalg.solve_triangular(
        beta * reading @ writing.mT, wanted, upper=False, unitriangular=True
    )
    state = k.new_zeros(H, K, V)
    for keys, written, whole in zip(writing, U, decay[:, :, -1, :, None], strict=True):
        state = whole * (state + keys.mT @ (written[..., :K] @ state + written[..., K:]))
    return state


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _gpu_peers(inputs: dict[str, Tensor], **options: Any) -> list[Peer]:
    channels, arguments = inputs["g"].ndim == 4, inputs | NORMALIZED | options

    def fla() -> Tensor:
        from fla.ops import chunk_gated_delta_rule, chunk_kda

        # Its own kernels: it would hand the call to FlashQLA, which is the other peer.
        before, os.environ["FLA_FLASH_QLA"] = os.environ.get("FLA_FLASH_QLA"), "0"
        try:
            return (chunk_kda if channels else chunk_gated_delta_rule)(**arguments)[0]
        finally:
            del os.environ["FLA_FLASH_QLA"]
            os.environ.update({} if before is None else {"FLA_FLASH_QLA": before})

    def flash_qla() -> Tensor:
        from flash_qla import chunk_gated_delta_rule

        return chunk_gated_delta_rule(**arguments)[0]

    takes_it = not channels and inputs["k"].shape[3] == inputs["v"].shape[3] == 128
    return [Peer("fla", fla), *[Peer("FlashQLA", flash_qla)] * takes_it]


def _transformers(inputs: dict[str, Tensor]) -> Peer:
    def call() -> Tensor:
        require("transformers", "5.17")
        from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
        from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

        q, k, v, g, beta = inputs.values()
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
        theirs: Any = chunk_kimi_delta_attention if g.ndim == 4 else torch_chunk_gated_delta_rule
        return theirs(q, k, v, g, beta, **NORMALIZED)[0]

    return Peer("transformers", call)


def step(setup: Setup, b: int, Hk: int, Hv: int, K: int, V: int, channels: bool = False) -> Work:
    inputs = _inputs(setup, (b,), Hk, Hv, K, V, channels)
    state = torch.randn(b, Hv, K, V, device=setup.device)
    rows, newest = spread(b, 4), [state]

    def check(call: Call) -> list[Error]:
        exact: dict[str, Any] = {name: x[rows].double() for name, x in inputs.items()}
        exact_state, newest[0] = state[rows].double(), state
        exact_o = mixkern.delta_rule_step(
            exact_state, **exact, normalize_qk=True, backend="reference"
        )
        o, bound = call(), error_bound(setup.dtype)
        return [
            Error("output", relative_error(o[rows], exact_o), bound),
            Error("state", relative_error(newest[0][rows], exact_state), bound),
        ]

    token = {name: x[:, None] for name, x in inputs.items()} | NORMALIZED

    def fla() -> Tensor:
        from fla.ops import fused_recurrent_gated_delta_rule, fused_recurrent_kda

        theirs = fused_recurrent_kda if channels else fused_recurrent_gated_delta_rule
        o, newest[0] = theirs(**token, initial_state=state, output_final_state=True)  # not in place
        return o[:, 0]

    peers = [plain_pytorch(setup, _plain_step, state, *inputs.values())]
    return Work(
        call=functools.partial(
            mixkern.delta_rule_step, state, **inputs, normalize_qk=True, backend=setup.backend
        ),
        check=check,
        bytes=traffic(inputs, inputs["v"], backward=False) + 2 * state.nbytes,
        peers=peers + [Peer("fla", fla)] * setup.gpu,
    )


def _plain_step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    repeats = v.shape[1] // k.shape[1]
    q, k = (_unit(x.float()).repeat_interleave(repeats, 1)[..., None] for x in (q, k))
    kept = state * g.view(*beta.shape, -1, 1).exp()
    new = kept + k * (beta[..., None] * (v - (kept * k).sum(2)))[:, :, None]
    state.copy_(new)
    return ((new * q).sum(2) * q.shape[2] ** -0.5).to(v.dtype)


_QWEN, _KIMI = ({"Hk": Hk, "Hv": 32, "K": 128, "V": 128} for Hk in (16, 32))
_FEW = {"Hk": 2, "Hv": 4, "K": 32, "V": 32}
_ROWS, _DOCUMENTS = {"b": 4, "T": 8192}, {"T": 32768, "longest": 4096, "rows": 4}
_SHORT_ROWS, _SHORT_DOCUMENTS = {"b": 2, "T": 128}, {"T": 256, "longest": 48, "rows": 2}
_HEAD, _CHANNEL = "a gate for each head", "a gate for each channel"

CASES = [
    *Case("gdn-9b", rule, _ROWS | _QWEN, _HEAD, small=_SHORT_ROWS | _FEW).and_backward(),
    *Case(
        "gdn-long", rule, {"b": 1, "T": 32768} | _QWEN, _HEAD, small={"T": 512} | _FEW
    ).and_backward(),
    Case(
        "gdn-128k+bwd",
        functools.partial(rule, backward=True),
        {"b": 1, "T": 131072} | _QWEN,
        "four times gdn-long",
        small={"T": 2048} | _FEW,
    ),
    *Case(
        "gdn-olmo",
        rule,
        _ROWS | {"Hk": 30, "Hv": 30, "K": 96, "V": 192},
        _HEAD,
        small=_SHORT_ROWS | {"Hk": 2, "Hv": 2, "K": 24, "V": 48},
    ).and_backward(),
    *Case(
        "gdn-packed",
        packed,
        _DOCUMENTS | _QWEN,
        "documents by cu_seqlens",
        small=_SHORT_DOCUMENTS | _FEW,
    ).and_backward(),
    Case("gdn-step", step, {"b": 64} | _QWEN, "float32 state, in place", {"b": 4}, graph=True),
    *Case(
        "kda",
        functools.partial(rule, channels=True),
        _ROWS | _KIMI,
        _CHANNEL,
        small=_SHORT_ROWS | _FEW | {"Hv": 2},
    ).and_backward(),
    *Case(
        "kda-packed",
        functools.partial(packed, channels=True),
        _DOCUMENTS | _KIMI,
        "documents by cu_seqlens",
        small=_SHORT_DOCUMENTS | _FEW | {"Hv": 2},
    ).and_backward(),
    Case(
        "kda-step",
        functools.partial(step, channels=True),
        {"b": 64} | _KIMI,
        "float32 state, in place",
        small={"b": 4},
        graph=True,
    ),
]
