"""The two halves of a hyper-connection, which stand before and after a layer's branch."""

from torch import Tensor

from mixkern._core.backends import Backend, check_backend
from mixkern._core.checks import FLOATS, Arguments, check_float, check_int, wide
from mixkern.ops.hyper import op, reference
from mixkern.ops.hyper.inputs import Collapse, Mix


def hyper_collapse(
    streams: Tensor,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    *,
    iterations: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """A branch's input from N residual streams, and the weights that `hyper_mix` takes after it.

    A token's streams are joined, divided by their root mean square and projected by `fn`. Times
    `scale` and plus `base`, that gives M = N · (N + 2) logits, in three parts:

    - pre = sigmoid(the first N) + eps, which weighs the streams in the branch's input.
    - post = 2 · sigmoid(the next N).
    - comb = softmax(each row of the last N × N) + eps, balanced by Sinkhorn's iteration.

    Args:
        streams: (..., N, D).
        fn: (M, N · D). It is not rounded to the streams' dtype, also under autocast.
        base: (M,).
        scale: (3,), one factor for each part.
        iterations: how often comb's columns are divided by their sums plus `eps`. Between those
            steps, its rows are.
        norm_eps: is added to the mean square.

    Returns:
        post (..., N) and comb (..., N, N) in float32, and the branch's input (..., D).
    """
    check_backend(backend)
    iterations = check_int("iterations", iterations, 1)
    eps, norm_eps = check_float("eps", eps, 0.0), check_float("norm_eps", norm_eps, 0.0)
    args = Arguments()
    streams = _streams(args, streams)
    N, D = streams.shape[-2:]
    args.sizes.update({"M": N * (N + 2), "N·D": N * D, "parts": 3})
    args.tensor("fn", fn, "M N·D", FLOATS)
    args.tensor("base", base, "M", FLOATS)
    args.tensor("scale", scale, "parts", FLOATS)
    call = Collapse(streams, fn, base, scale, iterations, eps, norm_eps)
    if backend == "reference":
        post, comb, collapsed = reference.collapse(*call)
        dtype = streams.dtype
        return post.to(wide(dtype)), comb.to(wide(dtype)), collapsed.to(dtype)
    return op.collapse(call.inputs, call, backend)


def hyper_mix(
    streams: Tensor, branch: Tensor, post: Tensor, comb: Tensor, *, backend: Backend = "auto"
) -> Tensor:
    """The new streams, of which stream k is post[k] · branch + Σⱼ comb[j, k] · streams[j].

    Args:
        streams: (..., N, D).
        branch: (..., D).
        post, comb: (..., N) and (..., N, N), of any float dtype.
    """
    check_backend(backend)
    args = Arguments()
    streams = _streams(args, streams)
    branch = args.main("branch", branch, None)
    args.tensor("post", post, None, FLOATS)
    args.tensor("comb", comb, None, FLOATS)
    *tokens, N, D = streams.shape
    for name, x, own in ("branch", branch, (D,)), ("post", post, (N,)), ("comb", comb, (N, N)):
        if x.shape != (*tokens, *own):
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it needs {(*tokens, *own)}")
    call = Mix(streams, branch, post, comb)
    if backend == "reference":
        return reference.mix(*call).to(streams.dtype)
    return op.mix(call.inputs, call, backend)


def _streams(args: Arguments, streams: Tensor) -> Tensor:
    streams = args.main("streams", streams, None)
    if streams.ndim < 2 or streams.shape[-2] == 0:
        shape = tuple(streams.shape)
        raise ValueError(f"streams has shape {shape}; it needs (..., N, D), with N at least 1")
    return streams
