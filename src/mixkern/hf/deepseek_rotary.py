"""deepseek_v4's RoPE, which turns adjacent pairs among the last channels of each head.

It gives what the stock function gives, in fewer launches. A layer rotates up to four tensors by the
same angles, so they are prepared once.
"""

import torch
from torch import Tensor
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb


def _angles_are_repeated() -> bool:
    """transformers 5.17 gives an angle for each pair, and 5.27 one for each channel."""
    zeros = torch.zeros(1, 1, 2, device="cpu")
    return bool(apply_rotary_pos_emb(zeros.new_ones(1, 1, 1, 6), zeros, zeros).sum() == 4)


_REPEATED = _angles_are_repeated()


class Rotation:
    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        """From what the model's rotary embedding returns."""
        if _REPEATED:
            cos, sin = cos[..., ::2], sin[..., ::2]
        shape = *cos.shape[:2], 1, 2 * cos.shape[2]
        self.cos = torch.stack([cos, cos], -1).reshape(shape).float()
        self.sin = torch.stack([-sin, sin], -1).reshape(shape).float()

    def __call__(self, x: Tensor, undo: bool = False) -> Tensor:
        """x is (B, T, H, D). The products are in float32."""
        width = self.cos.shape[-1]
        plain, pairs = x.split([x.shape[-1] - width, width], -1)
        swapped = pairs.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        turned = torch.addcmul(pairs * self.cos, swapped, self.sin, value=-1 if undo else 1)
        return torch.cat([plain, turned.to(x.dtype)], -1)
