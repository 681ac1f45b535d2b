"""Paged inputs, and the checks that their tests share."""

import itertools

import torch

from mixkern import attention_paged
from tests.ops.attention.cases import BF16, ints
from tests.support import DEVICE, assert_accurate, randn

FP8 = torch.float8_e4m3fn
NO_PAGE = 2**31 - 1


def paged(lens, counts=1, *, page=16, Hq=8, Hkv=2, D=64, Dv=None, dtype=BF16, stored=None, pad=0):
    """Shuffled pages, with NaN in every unused slot and no page in every unused table entry.

    `counts` is every sequence's count of queries, or a list of them to pack, with `pad` to spare.
    """
    needs = [-(-n // page) for n in lens]
    pages = sum(needs) + 2
    table = torch.full((len(lens), max(needs, default=0) + 1), NO_PAGE, dtype=torch.int32)
    unused = torch.ones(pages, page, 1, 1, dtype=torch.bool)
    for b, ids in enumerate(torch.randperm(pages).split([*needs, 2])[:-1]):
        table[b, : len(ids)] = ids
        j = torch.arange(lens[b])
        unused[ids[j // page], j % page] = False
    k, v = (
        torch.randn(pages, page, Hkv, n).masked_fill(unused, torch.nan).to(DEVICE, stored or dtype)
        for n in (D, Dv or D)
    )
    call = {"k_cache": k, "v_cache": v, "page_table": table.to(DEVICE), "kv_lens": ints(*lens)}
    if isinstance(counts, int):
        return call | {"q": randn(len(lens), counts, Hq, D, dtype=dtype), "sinks": randn(Hq)}
    q = randn(sum(counts) + pad, Hq, D, dtype=dtype)
    q[sum(counts) :] = torch.nan
    offsets = ints(0, *itertools.accumulate(counts))
    return call | {"q": q, "sinks": randn(Hq), "cu_seqlens_q": offsets}


def exact(call, **options):
    names = [name for name in ("q", "k_cache", "v_cache") if call[name].dtype != FP8]
    wide = call | {name: call[name].double() for name in names}
    return attention_paged(**wide, **options, return_lse=True, backend="reference")


def check(call, backend, **options):
    dtype = call["q"].dtype
    results = attention_paged(**call, **options, return_lse=True, backend=backend)
    for name, got, want in zip(("out", "lse"), results, exact(call, **options), strict=True):
        assert_accurate(got, want, dtype, name=name)
    assert results[0].dtype == dtype
    return results


def bits(x):
    return x.contiguous().view(torch.uint8)
