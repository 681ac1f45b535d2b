"""The Mamba-2 scan, and its one-token step."""

import functools
import itertools
import random
from typing import Any

import torch
from torch import Tensor

import mixkern
from mixkern._core.accuracy import error_bound, relative_error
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
from mixkern.bench.checking import sampled, spans, spread

PEER_CHUNK = 256  # the default of both mamba-ssm and transformers


def _inputs(
    setup: Setup, tokens: tuple[int, ...], H: int, P: int, N: int, G: int
) -> dict[str, Any]:
    """Steps and decays cover Mamba-2's initial ranges: head 0 remembers a thousand tokens."""
    step = torch.logspace(-3, -1, H, device=setup.device)
    return {
        "x": setup.randn(*tokens, H, P),
        "dt": (2 * step * torch.rand(*tokens, H, device=setup.device)).to(setup.dtype),
        "A": -torch.linspace(1, 16, H, device=setup.device),
        "B": setup.randn(*tokens, G, N),
        "C": setup.randn(*tokens, G, N),
        "D": torch.randn(H, device=setup.device),
    }


def scan(
    setup: Setup,
    b: int,
    T: int,
    H: int,
    P: int,
    N: int,
    G: int,
    sliced: bool = False,
    backward: bool = False,
    calls: int = 1,
) -> Work:
    inputs = _inputs(setup, (b, T), H, P, N, G)
    if sliced:
        parts = setup.randn(b, T, H * P + 2 * G * N).split([H * P, G * N, G * N], 2)
        for name, part in zip("xBC", parts, strict=True):
            inputs[name] = part.view(inputs[name].shape).detach()
    if setup.gpu:
        peer = Peer("mamba-ssm", lambda: _mamba_scan(inputs))
    else:
        peer = Peer("transformers", lambda: _transformers_scan(inputs))
    return Work(
        call=lambda **options: mixkern.ssd(**inputs, **options, backend=setup.backend),
        check=_check_scan(inputs, [(row, 0, T) for row in range(b)]),
        bytes=traffic(inputs, inputs["x"], backward),
        peers=[peer],
        timed=with_backward(inputs, inputs["x"], backward, calls),
        calls=calls,
    )


def packed(
    setup: Setup,
    T: int,
    longest: int,
    rows: int,
    H: int,
    P: int,
    N: int,
    G: int,
    backward: bool = False,
) -> Work:
    inputs = _inputs(setup, (1, T), H, P, N, G)
    offsets = document_offsets(T, longest)
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=setup.device)
    tokens = torch.arange(T, dtype=torch.int32, device=setup.device)
    seq_idx = torch.bucketize(tokens, cu_seqlens[1:], right=True, out_int32=True)[None]
    unpacked = {
        name: x.view(rows, -1, *x.shape[2:]).detach() if x.ndim > 1 else x.detach()
        for name, x in inputs.items()
    }
    timed_unpacked = with_backward(unpacked, unpacked["x"], backward)
    mamba = Peer("mamba-ssm", lambda: _mamba_scan(inputs, seq_idx))
    ssd = functools.partial(mixkern.ssd, backend=setup.backend)
    return Work(
        call=functools.partial(ssd, **inputs, cu_seqlens=cu_seqlens),
        check=_check_scan(inputs, [(0, *ends) for ends in itertools.pairwise(offsets)]),
        bytes=traffic(inputs, inputs["x"], backward),
        peers=[mamba] if setup.gpu else [],
        baseline=Peer("unpacked", timed_unpacked(functools.partial(ssd, **unpacked))),
        timed=with_backward(inputs, inputs["x"], backward),
    )


def document_offsets(total: int, longest: int) -> list[int]:
    """A document of each extreme length, then seeded ones of any length between."""
    lengths = random.Random(0)
    offsets = [0, longest, longest + 1]
    while offsets[-1] < total:
        offsets.append(min(total, offsets[-1] + lengths.randint(1, longest)))
    return offsets


def _check_scan(inputs: dict[str, Tensor], sequences: list[tuple[int, int, int]]) -> Check:
    """Check windows of some (row, start, end) sequences, at some heads.

    The reference walks a token at a time, so it gets only a window, with the state before it.
    """
    H, G = inputs["x"].shape[2], inputs["B"].shape[2]
    heads = spread(H, 8)
    groups = [head // (H // G) for head in heads]
    shortest = min(sequences, key=lambda sequence: sequence[2] - sequence[1])
    chosen = sorted({shortest, *(sequences[i] for i in spread(len(sequences), 3))})
    windows = [
        (row, slice(start, start + span.start), slice(start + span.start, start + span.stop))
        for row, start, end in chosen
        for span in spans(end - start, max(3, 6 // len(chosen)), 72)
    ]

    def pick(y: Tensor) -> Tensor:
        y = y[:, :, heads]
        return torch.cat([y[row, window] for row, _, window in windows])

    def exact(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor) -> Tensor:
        x, dt, A, D = (t.double() for t in (x[:, :, heads], dt[:, :, heads], A[heads], D[heads]))
        B, C = B[:, :, groups].double(), C[:, :, groups].double()
        parts = []
        for row, before, window in windows:
            state = _state_after(x[row, before], dt[row, before], A, B[row, before])
            at = slice(row, row + 1), window
            y = mixkern.ssd(
                x[at], dt[at], A, B[at], C[at], D=D, initial_states=state[None], backend="reference"
            )
            parts.append(y[0])
        return torch.cat(parts)

    return sampled(inputs, pick, exact)


def _state_after(x: Tensor, dt: Tensor, A: Tensor, B: Tensor) -> Tensor:
    """The recurrence in closed form: each token's δ·x ⊗ B, decayed by all the later tokens."""
    later = dt.sum(0) - dt.cumsum(0)
    return torch.einsum("thp,thn->hpn", x * (dt * (later * A).exp())[..., None], B)


def _mamba_scan(inputs: dict[str, Tensor], seq_idx: Tensor | None = None) -> Tensor:
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    return mamba_chunk_scan_combined(**inputs, chunk_size=PEER_CHUNK, seq_idx=seq_idx)


def _transformers_scan(inputs: dict[str, Tensor]) -> Tensor:
    require("transformers", "5.23")  # older scans take far more memory
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan

    x, dt, A, B, C, D = inputs.values()
    return mamba2_chunk_scan(x, dt, A, B, C, PEER_CHUNK, D=D)


def step(setup: Setup, b: int, H: int, P: int, N: int, G: int) -> Work:
    inputs = _inputs(setup, (b,), H, P, N, G)
    state = torch.randn(b, H, P, N, device=setup.device)
    rows = spread(b, 4)

    def check(call: Call) -> list[Error]:
        exact: dict[str, Any] = {
            name: (x[rows] if x.ndim > 1 else x).double() for name, x in inputs.items()
        }
        exact_state = state[rows].double()
        exact_y = mixkern.ssd_step(exact_state, **exact, backend="reference")
        y, bound = call(), error_bound(setup.dtype)
        return [
            Error("output", relative_error(y[rows], exact_y), bound),
            Error("state", relative_error(state[rows], exact_state), bound),
        ]

    x, dt, A, B, C, D = inputs.values()
    # mamba-ssm takes these per channel, and is fastest when it finds strides of 0.
    per_channel = {
        "dt": dt[..., None].expand(b, H, P),
        "A": A[:, None, None].expand(H, P, N),
        "D": D[:, None].expand(H, P),
        "dt_bias": torch.zeros_like(D)[:, None].expand(H, P),
    }

    def mamba() -> Tensor:
        from mamba_ssm.ops.triton.selective_state_update import selective_state_update

        return selective_state_update(state, x, B=B, C=C, **per_channel)

    peers = [plain_pytorch(setup, _plain_step, state, x, dt, A, B, C, D)]
    if setup.gpu:
        peers.append(Peer("mamba-ssm", mamba))
    return Work(
        call=functools.partial(mixkern.ssd_step, state, **inputs, backend=setup.backend),
        check=check,
        bytes=traffic(inputs, x, backward=False) + 2 * state.nbytes,
        peers=peers,
    )


def _plain_step(
    state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor
) -> Tensor:
    B, C = (t.float().repeat_interleave(x.shape[1] // t.shape[1], 1)[:, :, None] for t in (B, C))
    dt = dt.float()[..., None]
    new = state * (dt * A[:, None]).exp()[..., None] + (dt * x)[..., None] * B
    state.copy_(new)
    return ((new * C).sum(-1) + D[:, None] * x).to(x.dtype)


_HEAD = {"P": 64, "N": 128}

CASES = [
    *Case(
        "ssd-2.7b",
        scan,
        {"b": 4, "T": 8192, "H": 80, **_HEAD, "G": 1},
        "with D",
        small={"b": 2, "T": 1024, "H": 16},
    ).and_backward(),
    *Case(
        "ssd-long",
        scan,
        {"b": 1, "T": 32768, "H": 128, **_HEAD, "G": 8},
        "with D",
        small={"T": 3072, "H": 6, "G": 2},
    ).and_backward(),
    *Case(
        "ssd-falcon",
        functools.partial(scan, sliced=True),
        {"b": 2, "T": 8192, "H": 32, "P": 128, "N": 256, "G": 2},
        "with D, slices of one projection",
        small={"b": 1, "T": 256, "H": 2, "P": 32},
    ).and_backward(),
    *Case(
        "ssd-small",
        scan,
        {"b": 1, "T": 2048, "H": 24, **_HEAD, "G": 1},
        "with D, wall time",
        small={"T": 256, "H": 4},
        wall=True,
    ).and_backward(calls=8),
    *Case(
        "ssd-packed",
        packed,
        {"T": 32768, "longest": 4096, "rows": 4, "H": 80, **_HEAD, "G": 1},
        "documents by cu_seqlens",
        small={"T": 2048, "longest": 256, "rows": 2, "H": 16},
    ).and_backward(),
    Case(
        "ssd-step",
        step,
        {"b": 64, "H": 80, **_HEAD, "G": 1},
        "float32 state, in place",
        small={"b": 4},
    ),
]
