"""A hyper-connection's definition, in float64."""

import torch
from torch import Tensor


def collapse(
    streams: Tensor,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    iterations: int,
    eps: float,
    norm_eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    x, fn, base, scale = (t.double() for t in (streams, fn, base, scale))
    N, joined = x.shape[-2], x.flatten(-2)
    projected = joined / (joined.square().mean(-1, keepdim=True) + norm_eps).sqrt() @ fn.T
    pre, post, comb = (
        projected[..., part] * scale[i] + base[part]
        for i, part in enumerate([slice(N), slice(N, 2 * N), slice(2 * N, None)])
    )
    comb = comb.unflatten(-1, (N, N)).softmax(-1) + eps
    for i in range(iterations):
        if i:
            comb = comb / (comb.sum(-1, keepdim=True) + eps)
        comb = comb / (comb.sum(-2, keepdim=True) + eps)
    return 2 * post.sigmoid(), comb, torch.einsum("...n,...nd->...d", pre.sigmoid() + eps, x)


def mix(streams: Tensor, branch: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    kept = torch.einsum("...jk,...jd->...kd", comb.double(), streams.double())
    return kept + torch.einsum("...k,...d->...kd", post.double(), branch.double())
