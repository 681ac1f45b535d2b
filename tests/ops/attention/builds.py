import torch

from mixkern import attention
from tests.ops.attention import paged_builds

LENGTH = 4096


def case(D, *, Tq=LENGTH, Dv=None, dtype=torch.bfloat16, **options):
    def call():
        q = torch.empty(1, Tq, 16, D, dtype=dtype)
        k, v = (torch.empty(1, LENGTH, 2, size, dtype=dtype) for size in (D, Dv or D))
        attention(q, k, v, causal=True, sinks=torch.empty(16), **options, backend="triton")

    return f"D={D} Tq={Tq} {dtype} {' '.join(options)}", call


def once():
    yield from paged_builds.once()
    ends = torch.zeros(1, dtype=torch.int64)
    yield case(192, Dv=128, softcap=30.0, kv_end=ends)
    yield case(64, Tq=64, softcap=30.0, kv_end=ends)


def every():
    """Each configuration at its widest heads. On sm_90, short queries take the Triton kernel."""
    yield from once()
    yield from paged_builds.others()
    yield case(64)
    yield case(64, window=400)
    for D in 128, 256:
        yield case(D)
        yield case(D, Tq=64)
        yield case(D, Tq=1)
        yield case(D, bias=torch.empty(LENGTH))
    yield case(128, Tq=64, window=128)
    for D in 64, 128, 256:
        yield case(D, dtype=torch.float32, bias=torch.empty(LENGTH))
