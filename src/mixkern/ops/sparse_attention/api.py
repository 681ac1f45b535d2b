"""Attention of each token to its own choice of rows."""

import torch
from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import (
    FP8,
    Arguments,
    check_flag,
    check_float,
    check_int,
    check_keys,
    wide,
)
from mixkern._core.replay import replayed
from mixkern.ops.sparse_attention import op, reference
from mixkern.ops.sparse_attention.inputs import SparseAttention


@replayed
def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor | None = None,
    *,
    ranges: Tensor | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    v_dim: int | None = None,
    kv_scale: Tensor | None = None,
    return_lse: bool = False,
    return_target: bool = False,
    backend: Backend = "auto",
) -> Tensor | tuple[Tensor, ...]:
    """Attend to the rows of `kv` that each token names, in one softmax with the sink.

    A row named twice counts twice. Rows that no token names have no effect, NaN or not. A token
    that names no row gives zeros.

    Args:
        q: (T, H, D).
        kv: (S, D), shared by all heads. A row is a key; its first `v_dim` entries are its value.
            Of q's dtype, or FP8 E4M3, which gets no gradient.
        indices: (T, K) rows. Those outside 0..S−1 are skipped.
        ranges: (T, R, 2) runs of rows, [start, end), clipped to 0..S.
        sinks: (H,), one more logit per head, which is not scaled and carries no value.
        scale: multiplies q·k; defaults to D^-½.
        v_dim: defaults to D.
        kv_scale: (S, blocks), for FP8 rows: the scales of equal runs of D.
        return_lse: also return the log of the softmax's denominator, sink included.
        return_target: also return the probabilities of `indices`, summed over heads, which is the
            target of `indexer_loss`. It carries no gradient.
        backend: "auto", "triton", "torch" or "reference".

    Returns:
        (T, H, v_dim); then, where asked for, the float32 lse (T, H) and the float32 target (T, K).
    """
    check_backend(backend)
    check_flag("return_lse", return_lse)
    check_flag("return_target", return_target)
    args = Arguments()
    q = args.main("q", q, "T H D")
    kv, kv_scale = _check_rows(args, kv, kv_scale)
    args.index("indices", indices, "T K")
    args.index("ranges", ranges, "T R 2")
    args.small("sinks", sinks, "H")
    if return_target and indices is None:
        raise ValueError("indices is None; return_target needs them")
    if indices is None and ranges is None:
        raise ValueError("indices and ranges are both None; it needs at least one of them")
    if ranges is not None and ranges.shape[2] != 2:
        raise ValueError(f"ranges has shape {tuple(ranges.shape)}; it needs (T, R, 2)")
    dim = q.shape[2]
    if dim == 0:
        raise ValueError(f"q has shape {tuple(q.shape)}; it needs D of at least 1")
    v_dim = dim if v_dim is None else check_int("v_dim", v_dim, least=1)
    if v_dim > dim:
        raise ValueError(f"v_dim is {v_dim}; it needs to be at most D={dim}")
    scale = dim**-0.5 if scale is None else check_float("scale", scale)

    call = SparseAttention(q, kv, kv_scale, indices, ranges, sinks, scale, v_dim)
    if backend == "reference":
        out, lse, target = reference.sparse_attention(*call)
        out, lse, target = out.to(q.dtype), lse.to(wide(q.dtype)), target.detach().to(wide(q.dtype))
    else:
        out, lse = op.attend(call.inputs, call, backend)
        if return_target and indices is not None:
            with torch.no_grad():
                target = op.target(q, kv, kv_scale, indices, lse, scale, backend)
    if return_target:
        return (out, lse, target) if return_lse else (out, target)
    return (out, lse) if return_lse else out


def _check_rows(
    args: Arguments, kv: Tensor, kv_scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if isinstance(kv, Tensor) and kv.dtype == FP8:
        args.tensor("kv", kv, "S D", (FP8,))
        kv = kv.detach()
    else:
        kv = args.main("kv", kv, "S D")
    check_keys("kv", kv.shape[0])
    if kv_scale is None:
        return kv, None
    args.small("kv_scale", kv_scale, "S blocks")
    if kv.dtype != FP8:
        raise ValueError(f"kv_scale is given for kv of dtype {kv.dtype}; it needs {FP8}")
    if kv_scale.shape[1] == 0 or kv.shape[1] % kv_scale.shape[1]:
        raise ValueError(
            f"kv_scale has shape {tuple(kv_scale.shape)}; "
            f"it needs (S, blocks), where blocks divides D={kv.shape[1]}"
        )
    return kv, kv_scale.detach()
