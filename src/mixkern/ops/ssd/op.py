"""The scan's ops: each chooses a backend, out of torch.compile's sight."""

from typing import Any

import torch
from torch import Tensor

from mixkern._core.backends import use_kernels
from mixkern._core.checks import wide
from mixkern._core.ops import (
    distinct,
    empty_gradients,
    first_order,
    needs_grad,
    present,
    register_call,
    restored,
)
from mixkern._core.pools import Forward, through_pool
from mixkern._core.sequences import any_tokens, state_count
from mixkern.ops.ssd import portable, reference
from mixkern.ops.ssd.inputs import Scan

MAX_STATE = 256  # the kernels keep whole rows of a state in registers


def scan(call: Scan, indices: Tensor | None, keep_final: bool, backend: str) -> Any:
    """y, or it and the final states."""
    if indices is not None:
        with torch.no_grad():
            results = _pooled(*call, indices, backend)
    elif backend == "reference":
        results = _reference(call)
    elif needs_grad(*call[:9]):  # type: ignore[arg-type]
        return _Scan.apply(*distinct(*call), keep_final, backend)
    else:
        results = _forward(*call, keep_final, backend)
    return results if keep_final else results[0]


def _on_kernels(call: Scan, backend: str) -> bool:
    N = call.B.shape[3]
    limit = f"N is {N}; the kernels take at most {MAX_STATE}" if N > MAX_STATE else None
    any_work = any_tokens(call.x, call.cu_seqlens) and N > 0
    return use_kernels("ssd", backend, call.x, limit) and any_work


def _reference(call: Scan) -> tuple[Tensor, Tensor]:
    any_tokens(call.x, call.cu_seqlens)
    y, final = reference.ssd(*call)
    return y.to(call.x.dtype).contiguous(), final.to(wide(call.x.dtype)).contiguous()


def _empty_results(call: Scan, keep_final: bool) -> tuple[Tensor, Tensor]:
    x, count = call.x, state_count(call.x, call.cu_seqlens) if keep_final else 0
    final = x.new_empty(count, *x.shape[2:], call.B.shape[3], dtype=wide(x.dtype))
    return x.new_empty(x.shape), final


@register_call("ssd", fake=lambda call, keep_final, _: _empty_results(call, keep_final))
def _forward(call: Scan, keep_final: bool, backend: str) -> tuple[Tensor, Tensor]:
    if not _on_kernels(call, backend):
        return portable.forward(call, keep_final)
    from mixkern.ops.ssd.kernels import forward

    return forward.forward(call, keep_final)


@register_call("ssd_backward", fake=lambda call, *_: empty_gradients(call))
def _backward(call: Scan, dy: Tensor, dfinal: Tensor | None, backend: str) -> list[Tensor]:
    if not _on_kernels(call, backend):
        return present(portable.backward(call, dy, dfinal), call)
    from mixkern.ops.ssd.kernels import backward

    return present(backward.backward(call, dy, dfinal), call)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.save_for_backward(*args[:11])
        ctx.options, ctx.backend = args[11:-2], args[-1]
        results = _forward(*args)
        return results if args[-2] else results[0]

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor | None = None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        found = _backward(*tensors, *ctx.options, dy, dfinal, ctx.backend)
        return *restored(found, tensors[:9]), *[None] * 7


@register_call("ssd_pooled", fake=lambda call, *_: _empty_results(call, True), mutates=("initial",))
def _pooled(call: Scan, indices: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    assert call.initial is not None
    if _on_kernels(call, backend):
        from mixkern._device import pools
        from mixkern.ops.ssd.kernels.forward import forward

        return pools.through_pool(forward, call, indices)
    return through_pool(_without_kernels(backend), call, indices)


@register_call(
    "ssd_step", fake=lambda call, *_: call.x.new_empty(call.x.shape), mutates=("initial",)
)
def step(call: Scan, indices: Tensor | None, backend: str) -> Tensor:
    """`call` has no T axis, and its initial states are updated."""
    if use_kernels("ssd_step", backend, call.x) and call.x.numel() > 0:
        from mixkern.ops.ssd.kernels.step import step

        return step(call, indices)
    x, dt, B, C, z = (
        v if v is None else v[:, None] for v in (call.x, call.dt, call.B, call.C, call.z)
    )
    call = call._replace(x=x, dt=dt, B=B, C=C, z=z)  # type: ignore[arg-type]
    return through_pool(_without_kernels(backend), call, indices)[0][:, 0].clone()


def _without_kernels(backend: str) -> Forward[Scan]:
    return (lambda call, _: _reference(call)) if backend == "reference" else portable.forward
