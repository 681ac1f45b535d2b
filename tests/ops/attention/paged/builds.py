import torch

from mixkern import append_paged, attention_paged

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def cache(D, stored):
    pool = torch.empty(256, 16, 4, D, dtype=stored)
    return pool, pool, torch.arange(256)[None], torch.tensor([4096])


def attend(D, T, dtype=BF16, stored=None, **options):
    def call():
        q, offsets = torch.empty(T, 16, D, dtype=dtype), torch.tensor([0, T])
        common = {"sinks": torch.empty(16), "cu_seqlens_q": offsets, "backend": "triton"}
        attention_paged(q, *cache(D, stored or dtype), **common, **options)

    return f"paged D={D} T={T} {dtype} {stored or ''}", call


def append():
    k, offsets = torch.empty(3, 4, 64, dtype=BF16), torch.tensor([0, 3])
    scales = {"k_scale": torch.ones(4), "v_scale": 2.0}
    append_paged(k, k, *cache(64, FP8), **scales, cu_seqlens_q=offsets, backend="triton")


def single(D, stored=BF16, Hq=16, **options):
    def call():
        q, sinks = torch.empty(1, 1, Hq, D, dtype=BF16), torch.empty(Hq)
        attention_paged(q, *cache(D, stored), sinks=sinks, backend="triton", **options)

    return f"paged D={D} Hq={Hq} {stored}, in one launch", call


def once():
    yield single(128)
    yield single(128, FP8)
    yield attend(64, 1, stored=FP8, softcap=30.0, k_scale=torch.ones(4))
    yield "append", append


def others():
    """The configurations that `once` does not reach."""
    yield single(64, Hq=4, softcap=30.0, k_scale=torch.ones(4))
    yield single(96, Hq=4)
    yield single(256, Hq=64)
    yield attend(64, 1)
    yield attend(64, 64)
    yield attend(256, 64, stored=FP8)
    yield attend(512, 1, stored=FP8)
    yield attend(512, 64, stored=FP8)
    yield attend(500, 64)
    for D in 128, 256, 512:
        yield attend(D, 1)
        yield attend(D, 64)
        yield attend(D, 1, torch.float32)
