"""RoPE that turns adjacent pairs among the last channels of each head.

It gives what the stock function gives, in fewer launches. A layer rotates up to four tensors by the
same angles, so they are prepared once.
"""

import torch
from torch import Tensor

from mixkern.hf.adapters.plain import is_cpu_step, keeping_dtype, sole_input
from mixkern.ops.rotary import rotary


class Rotation:
    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        """From what the model's rotary embedding returns: each pair's angle, twice."""
        sin = sin[..., ::2]
        # In a step of decoding only the number of launches counts, and the kernel takes one.
        self.is_step = cos.shape[1] == 1 and not torch.is_grad_enabled()
        self.is_step = self.is_step and sole_input((cos,), {}) is not None and not is_cpu_step(cos)
        if self.is_step:
            self.cos, self.sin = cos[..., ::2], sin
            return
        self.cos = cos[:, :, None].float()
        self.sin = torch.stack([-sin, sin], -1).view(self.cos.shape).float()

    def __call__(self, x: Tensor, undo: bool = False) -> Tensor:
        """x is (B, T, H, D). The products are in float32."""
        width = self.cos.shape[-1] * (1 + self.is_step)
        plain, pairs = x.split_with_sizes([x.shape[-1] - width, width], -1)
        if self.is_step:
            angles = self.cos, -self.sin if undo else self.sin
            with keeping_dtype(x):  # the kernel needs keys too
                turned = rotary(pairs, pairs[:, :, :1], *angles, interleaved=True)[0]
            return torch.cat([plain, turned], -1)
        swapped = pairs.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        turned = torch.addcmul(pairs * self.cos, swapped, self.sin, value=-1 if undo else 1)
        return torch.cat([plain, turned.to(x.dtype)], -1)
