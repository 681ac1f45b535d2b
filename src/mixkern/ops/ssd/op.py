"""The scan's registered ops, and its autograd."""

from typing import Any

from torch import Tensor

from mixkern._core.autograd import (
    Needs,
    Tensors,
    differentiable,
    empty_gradients,
    needed,
)
from mixkern._core.backends import use_kernels
from mixkern._core.checks import wide
from mixkern._core.ops import define_op
from mixkern._core.pools import through_pool
from mixkern._core.sequences import any_tokens, state_count
from mixkern.ops.ssd import portable, reference
from mixkern.ops.ssd.inputs import Scan

MAX_STATE = 256  # the kernels keep whole rows of a state in registers


def _on_kernels(call: Scan, backend: str) -> bool:
    N = call.B.shape[3]
    any_work = any_tokens(call.x, call.cu_seqlens) and N > 0
    return use_kernels("ssd", backend, call.x, {"N": N}) and any_work


def exact(call: Scan, *_: bool) -> tuple[Tensor, Tensor]:
    """The reference, in the usual dtypes."""
    any_tokens(call.x, call.cu_seqlens)
    y, final = reference.ssd(*call)
    return y.to(call.x.dtype).contiguous(), final.to(wide(call.x.dtype)).contiguous()


def _empty_results(call: Scan, backend: str, keep_final: bool) -> tuple[Tensor, Tensor]:
    x, count = call.x, state_count(call.x, call.cu_seqlens) if keep_final else 0
    final = x.new_empty(count, *x.shape[2:], call.B.shape[3], dtype=wide(x.dtype))
    return x.new_empty(x.shape), final


@define_op("ssd", fake=_empty_results, serves=["ssd"], limits={"N": MAX_STATE})
def _forward(call: Scan, backend: str, keep_final: bool) -> tuple[Tensor, Tensor]:
    if not _on_kernels(call, backend):
        return portable.forward(call, keep_final)
    from mixkern.ops.ssd.kernels import forward

    return forward.forward(call, keep_final)


@define_op("ssd_backward", fake=empty_gradients)
def _backward(
    call: Scan, backend: str, needs: Needs, dy: Tensor, dfinal: Tensor | None = None
) -> list[Tensor]:
    if not _on_kernels(call, backend):
        return needed(portable.backward(call, dy, dfinal), call.inputs, needs)
    from mixkern.ops.ssd.kernels import backward

    return needed(backward.backward(call, dy, dfinal), call.inputs, needs)


@differentiable(_backward)
def scan(call: Scan, backend: str, keep_final: bool) -> tuple[Any, Tensors]:
    results = _forward(call, backend, keep_final)
    return (results if keep_final else results[0]), ()


@define_op(
    "ssd_pooled", fake=lambda call, *_: _empty_results(call, "", True), mutates=["call.initial"]
)
def pooled(call: Scan, backend: str, indices: Tensor) -> tuple[Tensor, Tensor]:
    if not _on_kernels(call, backend):
        return through_pool(exact if backend == "reference" else portable.forward, call, indices)
    from mixkern._device import pools
    from mixkern.ops.ssd.kernels import forward

    return pools.through_pool(forward.forward, call, indices)


@define_op(
    "ssd_step",
    fake=lambda call, *_: call.x.new_empty(call.x.shape),
    mutates=["call.initial"],
    serves=["ssd_step"],
)
def step(call: Scan, backend: str, indices: Tensor | None) -> Tensor:
    """`call` has no T axis, and its initial states are updated."""
    if use_kernels("ssd_step", backend, call.x) and call.x.numel() > 0:
        from mixkern.ops.ssd.kernels.step import step

        return step(call, indices)
    if backend != "reference":
        return through_pool(portable.step, call, indices)[0]
    x, dt, B, C, z = (
        v if v is None else v[:, None] for v in (call.x, call.dt, call.B, call.C, call.z)
    )
    call = call._replace(x=x, dt=dt, B=B, C=C, z=z)  # type: ignore[arg-type]
    return through_pool(exact, call, indices)[0][:, 0].clone()
