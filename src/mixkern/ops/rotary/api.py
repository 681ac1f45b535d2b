"""Turning queries and keys by their positions' angles."""

from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import FLOATS, Arguments, check_flag, check_float
from mixkern._core.replay import replayed
from mixkern.ops.rotary import op, reference
from mixkern.ops.rotary.inputs import Rotary, Turn


@replayed
def rotary(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """q and k, with the first R channels of each head turned in pairs.

    A pair (a, b) becomes (a · cos − b · sin, b · cos + a · sin).

    Args:
        q, k: (..., T, H, D). They may differ in H.
        cos, sin: (T, R/2), or (b, T, R/2) where b is 1 or the size of q's axis before T.
            They may have any float dtype, and get no gradient.
        interleaved: channel 2i pairs with 2i + 1. By default, i pairs with i + R/2.
        q_weight, k_weight: (D,). With its weight, q or k first goes through `rms_norm`.
        eps, offset: those of the norms.
    """
    check_backend(backend)
    check_flag("interleaved", interleaved)
    eps, offset = check_float("eps", eps, 0.0), check_float("offset", offset)
    args = Arguments()
    q, k = args.main("q", q, None), args.main("k", k, None)
    args.tensor("cos", cos, None, FLOATS)
    args.tensor("sin", sin, None, FLOATS)
    args.sizes["D"] = head_size(tuple(q.shape), tuple(k.shape), tuple(cos.shape), tuple(sin.shape))
    args.small("q_weight", q_weight, "D")
    args.small("k_weight", k_weight, "D")
    if backend == "reference":
        rest = cos, sin, interleaved, eps, offset
        q_out, k_out = reference.rotary(q, q_weight, *rest), reference.rotary(k, k_weight, *rest)
        return q_out.to(q.dtype), k_out.to(k.dtype)
    if cos.requires_grad or sin.requires_grad:
        cos, sin = cos.detach(), sin.detach()
    call = Rotary(q, k, q_weight, k_weight, Turn(cos, sin, interleaved, eps, offset))
    return op.rotate(call.inputs, call.turn, backend, call)


def head_size(
    q: tuple[int, ...], k: tuple[int, ...], cos: tuple[int, ...], sin: tuple[int, ...]
) -> int:
    """D, once these shapes are seen to agree."""
    if len(q) < 3:
        raise ValueError(f"q has shape {q}; it needs (..., T, H, D)")
    T, D, b = q[-3], q[-1], q[-4] if len(q) > 3 else 1
    if k[:-2] != q[:-2] or k[-1] != D:
        raise ValueError(f"k has shape {k}; it needs q's {q}, with any number of heads")
    batched = len(cos) == 3 and (cos[0] == 1 or cos[0] == b)
    if not (batched or len(cos) == 2) or cos[-2] != T or 2 * cos[-1] > D:
        needs = f"(T={T}, R/2) or (b={b}, T={T}, R/2), with R at most D={D}"
        raise ValueError(f"cos has shape {cos}; it needs {needs}")
    if sin != cos:
        raise ValueError(f"sin has shape {sin}; it needs {cos}, as cos has")
    return D
