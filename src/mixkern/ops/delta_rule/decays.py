"""The torch backend's products of two tokens of a chunk, under the decay between them.

Every decay is the exponential of a sum over just the tokens that it spans. A difference of running
sums would lose small gates that follow a large one, and be NaN after -inf.

Tokens are the last axis but one: t is the later of a pair, and s the earlier.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor


def decay(logs: Tensor) -> Tensor:
    """exp, without subnormal numbers, which slow a CPU many times over."""
    tiny = torch.finfo(logs.dtype).tiny
    return F.threshold(logs.clamp(min=math.log(2 * tiny)).exp_(), 3 * tiny, 0.0, inplace=True)


def up_to(x: Tensor) -> Tensor:
    """For each token, the sum over it and the earlier ones."""
    return x.cumsum(-2)


def onward(x: Tensor) -> Tensor:
    """The sum over it and the later ones."""
    return x.flip(-2).cumsum_(-2).flip(-2)


def before(x: Tensor) -> Tensor:
    return F.pad(up_to(x[..., :-1, :]), (0, 0, 1, 0))


def after(x: Tensor) -> Tensor:
    return F.pad(onward(x[..., 1:, :]), (0, 0, 0, 1))


class ByHead:
    """One gate for a head, so that the decay factors out of a product.

    Args:
        qk: (..., 2, C, K), the queries and the keys.
        g: (..., C, 1).

    Attributes:
        products: (..., 2, C, C), each query and key t times the keys s ≤ t, and 0 elsewhere.
    """

    def __init__(self, qk: Tensor, g: Tensor) -> None:
        self.qk, C = qk, g.shape[-2]
        self.between = decay(up_to(g.expand(*g.shape[:-1], C).tril(-1)))[..., None, :, :]
        products = qk.flatten(-3, -2) @ qk[..., 1, :, :].mT
        self.products: Tensor = products.unflatten(-2, (2, C)).mul_(self.between).tril_()

    def backward(self, dproducts: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of qk and g, from one that is 0 above the diagonal."""
        qk, plain = self.qk, (dproducts * self.between).flatten(-3, -2)
        dqk = (plain @ qk[..., 1, :, :]).view(qk.shape)
        dqk[..., 1, :, :] += plain.mT @ qk.flatten(-3, -2)
        # Token r's gate scales the pairs with s < r ≤ t.
        paths = (dproducts * self.products).sum(-3).cumsum_(-1).tril_(-1).sum(-2)
        return dqk, F.pad(paths[..., :-1], (1, 0))[..., None]


class ByChannel:
    """The same, with g (..., C, K), for C a power of two.

    Halve the chunk again and again. Between two halves, a decay is that of s up to the cut times
    that from the cut to t. Neither is above 1, and they leave a plain matrix product.
    """

    def __init__(self, qk: Tensor, g: Tensor) -> None:
        self.qk, self.g = qk, g
        self.products = torch.diag_embed((qk * qk[..., 1:, :, :]).sum(-1))
        for size, to_cut, from_cut in self._cuts():
            early, late = _halves(qk, size)
            block = (late * from_cut) @ (early[..., 1:, :, :, :] * to_cut).mT
            _across(self.products, size).copy_(block)

    def backward(self, dproducts: Tensor) -> tuple[Tensor, Tensor]:
        qk, own = self.qk, dproducts.diagonal(0, -2, -1)[..., None]
        dqk, dg = own * qk[..., 1:, :, :], torch.zeros_like(self.g)
        dqk[..., 1, :, :] += (own * qk).sum(-3)
        for size, to_cut, from_cut in self._cuts():
            (early, late), (dqk_early, dqk_late) = _halves(qk, size), _halves(dqk, size)
            early, late = early[..., 1:, :, :, :] * to_cut, late * from_cut
            dblock = _across(dproducts, size)
            dearly, dlate = (dblock.mT @ late).sum(-4, keepdim=True), dblock @ early
            dqk_early[..., 1:, :, :, :].addcmul_(dearly, to_cut)
            dqk_late.addcmul_(dlate, from_cut)
            dg_early, dg_late = _halves(dg, size)
            dg_early += before(dearly.mul_(early).squeeze(-4))
            dg_late += onward(dlate.mul_(late).sum(-4))
        return dqk, dg

    def _cuts(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """The size of a half, and the decays on either side of the cuts, from the finest up."""
        to_end, from_start = torch.zeros_like(self.g), self.g.clone()
        for level in range(self.g.shape[-2].bit_length() - 1):
            size = 1 << level
            to_cut, (first, from_cut) = _halves(to_end, size)[0], _halves(from_start, size)
            yield size, decay(to_cut).unsqueeze(-4), decay(from_cut).unsqueeze(-4)
            to_cut += from_cut[..., -1:, :]
            from_cut += first[..., -1:, :]


def _halves(x: Tensor, size: int) -> tuple[Tensor, ...]:
    """Two views (..., blocks, size, K): the early and the late half of each block of tokens."""
    return x.unflatten(-2, (-1, 2, size)).unbind(-3)


def _across(pairs: Tensor, size: int) -> Tensor:
    """A view (..., blocks, size, size) of the pairs with t in a late half, and s in its early."""
    blocks = _halves(pairs, size)[1].unflatten(-1, (-1, 2, size))[..., 0, :]
    return blocks.diagonal(0, -4, -2).movedim(-1, -3)
