"""Comparing a distributed call with the float64 reference in one process."""

from unittest import mock

import torch
import torch.distributed as dist

import mixkern
from mixkern._core.accuracy import BOUND_16
from mixkern.distributed import shard
from tests.support import assert_accurate


def check(
    group, name, inputs, axes, out_axes, *, backend="auto", wrt=None, bound_16=BOUND_16, **options
):
    """`axes` gives the token axis of the sharded inputs, and `out_axes` each result's or None.

    Every rank makes the same whole inputs. Its gradients are its part of the whole gradient.
    """
    dtype = next(iter(inputs.values())).dtype
    wrt = [k for k, x in inputs.items() if x.is_floating_point()] if wrt is None else wrt
    ours = inputs | {k: inputs[k].detach().requires_grad_() for k in wrt}
    exact = {k: x.double() if x.dtype == dtype or k in wrt else x for k, x in inputs.items()}
    exact |= {k: exact[k].detach().requires_grad_() for k in wrt}
    parts = ours | {k: shard(ours[k], dim, group=group) for k, dim in axes.items() if k in ours}
    results = getattr(mixkern.distributed, name)(**parts, **options, backend=backend, group=group)
    expected = getattr(mixkern, name)(**exact, **options, backend="reference")
    if len(out_axes) == 1:
        results, expected = [results], [expected]
    assert results[0].dtype == dtype
    wholes = [
        out if dim is None else mixkern.distributed.unshard(out, dim, group=group)
        for out, dim in zip(results, out_axes, strict=True)
    ]
    compare(group, wholes, expected, {k: (ours[k], exact[k]) for k in wrt}, dtype, bound_16)


def compare(group, results, expected, leaves, dtype, bound_16=BOUND_16):
    """The results are whole on every rank, so each sends back its share of one gradient."""
    # Every collective comes before the first assertion, so that a failure leaves no rank waiting.
    got = wanted = []
    if leaves:
        pairs = [pair for pair in zip(results, expected, strict=True) if pair[1].requires_grad]
        outs, wants = zip(*pairs, strict=True)
        seeds = [torch.randn(out.shape).to(out) for out in outs]
        ours, exact = zip(*leaves.values(), strict=True)
        shares = [seed * (group.rank() == group.size() - 1) for seed in seeds]
        got = [g.double() for g in torch.autograd.grad(outs, ours, shares)]
        for grad in got:
            dist.all_reduce(grad, group=group)
        wanted = torch.autograd.grad(
            wants, exact, [s.double() for s in seeds], materialize_grads=True
        )
    for i, (out, want) in enumerate(zip(results, expected, strict=True)):
        assert out.shape == want.shape
        assert_accurate(out, want, dtype, name=f"result {i}", bound_16=bound_16)
    for name, grad, want in zip(leaves, got, wanted, strict=True):
        assert_accurate(grad, want, dtype, gradient=True, name=f"gradient of {name}")


def bytes_received(group, call):
    """From other ranks."""
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        call()
    sizes = [one.args[2] for one in spy.call_args_list if len(one.args) > 2]
    return sum(sum(counts) - counts[group.rank()] for counts in sizes)
