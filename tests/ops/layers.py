"""What the tests of the norm, the rotation and the gate share."""

import torch
from torch.utils._pytree import tree_leaves

from tests.support import randn


def fused_heads(B, T, D, *heads, dtype=torch.bfloat16):
    """Views (B, T, H, D) of one projection's result."""
    return randn(B, T, sum(heads), D, dtype=dtype).split(heads, 2)


def check_leaves_alone(function, tensors, **options):
    """Neither pass writes to an input, a result or an incoming gradient."""
    leaves = {name: x.clone().requires_grad_() for name, x in tensors.items()}
    results = tree_leaves(function(**leaves, **options))
    seeds = [torch.randn_like(x) for x in results]
    before = [x.detach().clone() for x in results + seeds]
    torch.autograd.grad(results, list(leaves.values()), seeds)
    now = [*leaves.values(), *results, *seeds]
    assert all(map(torch.equal, now, [*tensors.values(), *before]))


def kept_bytes(function, tensors, **options):
    """The size of all that a call saves for its backward pass."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda x: x):
        function(**{name: x.detach().requires_grad_() for name, x in tensors.items()}, **options)
    return sum(sizes)
