import pytest
import torch

from mixkern import append_paged, attention_paged

Q, NEW, POOL = torch.zeros(2, 1, 4, 8), torch.ones(2, 1, 2, 8), torch.zeros(5, 4, 2, 8)
TABLE, LENS = torch.tensor([[0, 1, -1], [2, 3, 4]]), torch.tensor([5, 12])
CACHE = {"k_cache": POOL, "v_cache": POOL, "page_table": TABLE, "kv_lens": LENS}


def cases(*rows):
    return pytest.mark.parametrize(
        ("change", "error", "message"), rows, ids=lambda x: x if isinstance(x, str) else ""
    )


@cases(
    ({"k_cache": POOL[0]}, ValueError, "k_cache has shape"),
    ({"k_cache": POOL[..., :4]}, ValueError, "k_cache has shape.*D=8"),
    ({"v_cache": POOL[:4]}, ValueError, "v_cache has shape.*pages=5"),
    ({"v_cache": POOL.half()}, TypeError, "v_cache has dtype torch.float16"),
    ({"k_cache": POOL.to(torch.float8_e5m2)}, TypeError, "k_cache has dtype torch.float8_e5m2"),
    ({"k_cache": POOL.half(), "v_cache": POOL.half()}, TypeError, "k_cache.*needs torch.float32"),
    ({"k_cache": POOL[:, :0], "v_cache": POOL[:, :0]}, ValueError, "page size of 0"),
    ({"page_table": None}, TypeError, "page_table is of type NoneType"),
    ({"page_table": TABLE.float()}, TypeError, "page_table has dtype"),
    ({"page_table": TABLE[:1]}, ValueError, "page_table has shape.*B=2"),
    ({"page_table": TABLE + 1}, ValueError, r"page_table\[1, 2\] is 5.*5 pages"),
    ({"kv_lens": LENS + torch.tensor([4, 0])}, ValueError, r"page_table\[0, 2\] is -1"),
    ({"kv_lens": LENS + 1}, ValueError, "kv_lens is.*from 0 to 12"),
    ({"kv_lens": -LENS}, ValueError, "kv_lens is"),
    ({"kv_lens": LENS.to("meta")}, ValueError, "kv_lens is on meta"),
    ({"k_scale": "1"}, TypeError, "k_scale is '1'"),
    ({"v_scale": float("inf")}, ValueError, "v_scale is inf"),
    ({"k_scale": torch.ones(4)}, ValueError, "k_scale has shape.*Hkv=2"),
    ({"cu_seqlens_q": torch.tensor([0, 2])}, ValueError, r"cu_seqlens_q has shape.*\(3,\)"),
    ({"cu_seqlens_q": torch.tensor([0, 2, 1])}, ValueError, "cu_seqlens_q is.*never fall"),
    ({"cu_seqlens_q": torch.tensor([0, 1, 3])}, ValueError, "cu_seqlens_q is.*before 2"),
    ({"backend": "cuda"}, ValueError, "backend is 'cuda'"),
)
def test_bad_cache(change, error, message):
    q, new = (Q[:, 0], NEW[:, 0]) if "cu_seqlens_q" in change else (Q, NEW)
    with pytest.raises(error, match=message):
        attention_paged(q, **CACHE | change)
    with pytest.raises(error, match=message):
        append_paged(new, new, **CACHE | change)
    assert not POOL.any()


@cases(
    ({"q": Q[0]}, ValueError, "q has shape"),
    ({"q": Q[:, :, :3]}, ValueError, "k_cache has 2 heads.*divides q's 3"),
    ({"v_cache": POOL[..., :0]}, ValueError, "head sizes 8 and 0"),
    ({"sinks": torch.zeros(2)}, ValueError, "sinks has shape.*Hq=4"),
    ({"window": 0}, ValueError, "window is 0"),
    ({"softcap": -1.0}, ValueError, "softcap is -1.0"),
)
def test_bad_attention_argument(change, error, message):
    with pytest.raises(error, match=message):
        attention_paged(**{"q": Q} | CACHE | change)


@cases(
    ({"v": NEW[..., :4]}, ValueError, "v_cache has shape.*Dv=4"),
    ({"v": NEW.half()}, TypeError, "v has dtype"),
    ({"k_scale": 0}, ValueError, "k_scale is 0"),
    ({"v_cache": POOL[:1].expand_as(POOL)}, ValueError, "v_cache has strides"),
)
def test_bad_append_argument(change, error, message):
    with pytest.raises(error, match=message):
        append_paged(**{"k": NEW, "v": NEW} | CACHE | change)
    assert not POOL.any()
