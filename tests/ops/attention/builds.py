import contextlib

import torch

from mixkern import attention, attention_varlen
from tests.ops.attention.paged import builds as paged_builds
from tests.support import deterministic

LENGTH = 4096


def case(
    D,
    *,
    Tq=LENGTH,
    Tk=LENGTH,
    Dv=None,
    dtype=torch.bfloat16,
    backward=True,
    packed=False,
    repeats=False,
    **options,
):
    def call():
        q = torch.empty(1, Tq, 16, D, dtype=dtype, requires_grad=backward)
        k, v = (torch.empty(1, Tk, 2, size, dtype=dtype) for size in (D, Dv or D))
        common = {"causal": True, "sinks": torch.empty(16), "backend": "triton", **options}
        if packed:
            offsets = torch.tensor([0, Tq]), torch.tensor([0, Tk])
            out = attention_varlen(q[0], k[0], v[0], *offsets, **common)
        else:
            out = attention(q, k, v, **common)
        if backward:
            with deterministic() if repeats else contextlib.nullcontext():
                out.backward(torch.empty_like(out))

    return f"D={D} Tq={Tq} {dtype} {'packed ' * packed}{' '.join(options)}", call


def bias():
    return torch.empty(LENGTH, requires_grad=True)


def once():
    yield from paged_builds.once()
    yield case(128, packed=True)
    yield case(512, backward=False)
    yield case(64, softcap=30.0, bias=bias(), kv_end=torch.zeros(1, dtype=torch.int64))


def every():
    """Each configuration at its widest heads. On sm_90, short queries take the Triton kernels."""
    yield from once()
    yield from paged_builds.others()
    yield case(64)
    yield case(64, Tk=1024, packed=True, backward=False)
    yield case(64, Dv=128)
    yield case(192, Dv=128)
    yield case(192, Dv=128, packed=True, softcap=30.0, dropout=0.1)
    yield case(64, repeats=True)
    yield case(128, packed=True, hidden_keys=torch.tensor([5]))
    yield case(40, Dv=24, Tq=32, packed=True)  # rows that are not copied asynchronously
    yield case(64, window=400, backward=False)
    yield case(256, softcap=30.0)
    yield case(64, Tq=32, packed=True)
    yield case(128, Tq=32, packed=True, backward=False)
    for D in 128, 256:
        yield case(D, bias=bias())
        yield case(D, Tq=1, packed=True, backward=False)
    for D in 64, 256:
        yield case(D, dtype=torch.float32, bias=torch.empty(LENGTH))
    yield case(128, dtype=torch.float32, bias=torch.empty(LENGTH), backward=False)
    yield from with_dropout()
    yield from with_wide_heads()


def with_dropout():
    for D in 64, 128, 256:
        yield case(D, dropout=0.1)
    for D in 64, 128:
        yield case(D, packed=True, repeats=True, dropout=0.1)
        yield case(D, Tq=32, dropout=0.1)
    yield case(64, window=400, dropout=0.1)
    yield case(64, softcap=30.0, bias=bias(), dropout=0.1)
    yield case(64, dtype=torch.float32, dropout=0.1)


def with_wide_heads():
    yield case(512)
    yield case(512, packed=True, softcap=30.0, dropout=0.1)
    yield case(512, softcap=30.0, bias=bias(), dropout=0.1)
    yield case(512, Tq=16, packed=True, dropout=0.1)
    yield case(512, Tq=1, packed=True, backward=False)
    yield case(500, dropout=0.1)  # rows that are not copied asynchronously
    yield case(500, Dv=20, backward=False)
