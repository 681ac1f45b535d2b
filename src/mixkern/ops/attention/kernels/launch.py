"""Choosing between the Triton kernel and the Hopper one."""

import torch
from torch import Tensor

from mixkern._core.gpu import gpu_of, tma_ready
from mixkern._core.plans import allocate, planned
from mixkern.ops.attention.kernels import configs, decode, decode_configs, hopper_forward
from mixkern.ops.attention.kernels import forward as triton_forward
from mixkern.ops.attention.paged_cache import Cache
from mixkern.ops.attention.rule import Rule


def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, bias: Tensor | None, rule: Rule
) -> tuple[Tensor, Tensor]:
    if rule.scale <= 0:  # the kernels take a row's maximum before they scale it
        q, rule = q * (-1 if rule.scale else 0), rule._replace(scale=-rule.scale or 1.0)
    if sinks is not None:
        sinks = sinks.contiguous()
    return _forward(q, k, v, sinks, bias, rule)


@planned
def _forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, bias: Tensor | None, rule: Rule
) -> tuple[Tensor, Tensor]:
    (B, Tq, Hq, D), (_, Tk, Hkv, Dv) = q.shape, v.shape
    out, lse = allocate(q, B, Tq, Hq, Dv), allocate(q, B, Hq, Tq, dtype=torch.float32)
    if B * Tq * Hq == 0:
        return out, lse
    gpu, group, window = gpu_of(q), Hq // Hkv, rule.left + rule.right + 1
    problem = configs.Problem(
        Tq * group, group, min(window, Tk), window < Tk, D, Dv, q.element_size(), bias is not None
    )
    if bias is None and decode_configs.suits_dense(problem.rows, B * Hkv, problem.keys, gpu):
        decode.decode(q, Cache(k, v), sinks, rule, out, lse)
    elif (
        B * Hq * Tq * problem.keys >= configs.HOPPER_LOGITS
        and gpu.hopper
        and problem.rows >= configs.HOPPER_ROWS
        and problem.element_bytes == 2
        and bias is None
        and Dv % 8 == 0  # the output's rows
        and tma_ready(q)
        and tma_ready(k)
        and tma_ready(v)
    ):
        hopper_forward.forward(q, k, v, sinks, rule, out, lse, configs.hopper_tiles(problem, gpu))
    else:
        triton_forward.forward(q, k, v, sinks, bias, rule, out, lse, configs.tiles(problem, gpu))
    return out, lse
