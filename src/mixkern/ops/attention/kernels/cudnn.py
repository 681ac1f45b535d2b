"""Plain attention on cuDNN, for the passes in which `configs.prefer_cudnn` finds it faster."""

import os

import torch
from torch import Tensor
from torch.backends import cuda, cudnn

from mixkern._core.cache import entry
from mixkern._device.gpu import tma_ready
from mixkern._versions.torch import cudnn_attention, cudnn_attention_backward
from mixkern.ops.attention.inputs import Rule

OLDEST = 91900  # the version that the choice was measured on
REACH = 2**31  # elements that an int32 offset addresses
RAGGED = "TORCH_CUDNN_SDPA_AVOID_RECOMPILE"  # with this set, PyTorch reads the lse in another order


def takes(rule: Rule, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> bool:
    """Whether PyTorch's switches allow cuDNN now, and it can read these tensors in place."""
    if torch.are_deterministic_algorithms_enabled() or not cudnn.enabled or RAGGED in os.environ:
        return False
    if not cuda.cudnn_sdp_enabled() or _version() < OLDEST:
        return False
    causal, tensors = rule.right == 0, (q, k, v, *others)
    layouts = [(x.shape, x.stride(), x.data_ptr() % 16) for x in tensors]
    known = entry(takes, causal, q.dtype, q.get_device(), *layouts)
    if known.value is None:
        q, k, v = _heads_first(q, k, v)
        params = cuda.SDPAParams(q, k, v, None, 0.0, causal, True)
        known.value = all(map(_readable, tensors)) and cuda.can_use_cudnn_attention(params)
    return known.value


def forward(q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    q, k, v = _heads_first(q, k, v)
    out, lse = cudnn_attention(q, k, v, rule.right == 0, rule.scale)
    # Autograd would refuse to let a caller write to a view that was made here.
    return out.transpose(1, 2).contiguous().detach(), lse.contiguous().detach()


def backward(
    dout: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, rule: Rule
) -> list[Tensor]:
    """`out` and `lse` may come from any kernel. They and `dout` are contiguous."""
    given = _heads_first(dout, q, k, v, out)
    grads = cudnn_attention_backward(given, lse, rule.right == 0, rule.scale)
    return [x.transpose(1, 2).contiguous() for x in grads]


def _version() -> int:
    try:
        return cudnn.version() or 0
    except RuntimeError:  # an older library than PyTorch's own comes first on the path
        return 0


def _readable(x: Tensor) -> bool:
    """cuDNN's results take the inputs' order of axes, and ours is (B, T, H, D)."""
    (B, T, H, D), (batch, token, head, _) = x.shape, x.stride()
    ordered = batch >= T * token and token >= H * head and head >= D
    return ordered and B * batch < REACH and tma_ready(x)


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]
