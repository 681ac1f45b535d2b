"""The delta rule's registered ops, and its autograd."""

from typing import Any

from torch import Tensor

from mixkern._core.autograd import Needs, Tensors, differentiable, empty_gradients, needed
from mixkern._core.backends import use_kernels
from mixkern._core.checks import wide
from mixkern._core.ops import define_op
from mixkern._core.pools import through_pool
from mixkern._core.sequences import any_tokens, state_count
from mixkern.ops.delta_rule import portable, reference
from mixkern.ops.delta_rule.inputs import Rule

LIMITS = {"K": 256, "V": 256}


def _on_kernels(operation: str, call: Rule, backend: str) -> bool:
    sizes = {"K": call.k.shape[-1], "V": call.v.shape[-1]}
    any_work = any_tokens(call.v, call.cu_seqlens) and sizes["K"] > 0
    return use_kernels(operation, backend, call.v, sizes) and any_work


def exact(call: Rule, *_: bool) -> tuple[Tensor, Tensor]:
    """The reference, in the usual dtypes."""
    any_tokens(call.v, call.cu_seqlens)
    o, final = reference.delta_rule(*call)
    return o.to(call.v.dtype).contiguous(), final.to(wide(call.v.dtype)).contiguous()


def _empty_results(call: Rule, backend: str, keep_final: bool) -> tuple[Tensor, Tensor]:
    v, count = call.v, state_count(call.v, call.cu_seqlens) if keep_final else 0
    final = v.new_empty(count, v.shape[2], call.k.shape[3], v.shape[3], dtype=wide(v.dtype))
    return v.new_empty(v.shape), final


@define_op("delta_rule", fake=_empty_results, serves=["delta_rule"], limits=LIMITS)
def _forward(call: Rule, backend: str, keep_final: bool) -> tuple[Tensor, Tensor]:
    if not _on_kernels("delta_rule", call, backend):
        return portable.forward(call, keep_final)
    from mixkern.ops.delta_rule.kernels import forward

    return forward.forward(call, keep_final)


@define_op("delta_rule_backward", fake=empty_gradients)
def _backward(
    call: Rule, backend: str, needs: Needs, do: Tensor, dfinal: Tensor | None = None
) -> list[Tensor]:
    if not _on_kernels("delta_rule", call, backend):
        return needed(portable.backward(call, do, dfinal), call.inputs, needs)
    from mixkern.ops.delta_rule.kernels import backward

    if 0 in do.stride():  # a sum's gradient, which the fastest kernels cannot address
        do = do.contiguous()
    return needed(backward.backward(call, do, dfinal), call.inputs, needs)


@differentiable(_backward)
def rule(call: Rule, backend: str, keep_final: bool) -> tuple[Any, Tensors]:
    results = _forward(call, backend, keep_final)
    return (results if keep_final else results[0]), ()


@define_op(
    "delta_rule_pooled",
    fake=lambda call, *_: _empty_results(call, "", True),
    mutates=["call.initial"],
)
def pooled(call: Rule, backend: str, indices: Tensor) -> tuple[Tensor, Tensor]:
    if not _on_kernels("delta_rule", call, backend):
        return through_pool(exact if backend == "reference" else portable.forward, call, indices)
    from mixkern._device import pools
    from mixkern.ops.delta_rule.kernels import forward

    return pools.through_pool(forward.forward, call, indices)


@define_op(
    "delta_rule_step",
    fake=lambda call, *_: call.v.new_empty(call.v.shape),
    mutates=["call.initial"],
    serves=["delta_rule_step"],
    limits=LIMITS,
)
def step(call: Rule, backend: str, indices: Tensor | None) -> Tensor:
    """`call` has no T axis, and its initial states are updated."""
    if _on_kernels("delta_rule_step", call, backend):
        from mixkern.ops.delta_rule.kernels import tokens

        return tokens.step(call, indices)
    if backend != "reference":
        return through_pool(portable.step, call, indices)[0]
    q, k, v, g, beta = (x[:, None] for x in call[:5])
    call = call._replace(q=q, k=k, v=v, g=g, beta=beta)
    return through_pool(exact, call, indices)[0][:, 0].clone()
