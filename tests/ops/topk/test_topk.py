import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mixkern import indexer_scores, indexer_topk, select_topk
from mixkern.ops.indexer import selection
from tests.ops.sparse.inputs import indexer_inputs, integers, quantized, windows
from tests.support import (
    BACKENDS,
    DEVICE,
    misaligned,
    needs_triton,
    randn,
    replayed,
    replays_only,
    transposed,
)

backends = pytest.mark.parametrize("backend", BACKENDS)


def check(scores, topk, backend, **window):
    got = select_topk(scores, topk, **window, backend=backend)
    assert got.dtype == torch.int32
    wrong = (got != select_topk(scores, topk, **window, backend="reference")).any(1)
    assert not wrong.any(), f"rows {wrong.nonzero().flatten().tolist()} are wrong"


def awkward_rows(length):
    noise, position = randn(length), torch.arange(length, device=DEVICE)
    specials = [torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-45, -1e-45, 3e38, -3e38]
    specials = torch.tensor(specials, device=DEVICE)
    rows = [
        noise,
        noise.sort().values,
        noise.sort(descending=True).values,
        noise.round(),
        noise.bfloat16().float(),
        -noise.abs(),
        torch.ones_like(noise),
        torch.full_like(noise, torch.nan),
        torch.zeros_like(noise).copysign(noise),
        (0x3F800000 + integers(0, 40, length)).view(torch.float32),  # one bit apart
        integers(0, 40, length).view(torch.float32).copysign(noise),  # subnormal
        integers(-(2**31), 2**31, length).view(torch.float32),
        specials[integers(0, len(specials), length)],
        noise.where(position % 500 == 3, torch.nan).where(position % 3 > 0, -torch.inf),
        noise + 10 * (position % 32 == 5),  # the best scores crowd into a few lanes
        noise + 10 * (position % 128 < 32),  # a regular sample overrates the row
        noise - 10 * (position % 128 < 32),
        noise.where(position % 128 < 32, noise.where(position % 20 > 0, torch.nan) - 10),
    ]
    return torch.stack(rows)


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
def test_a_worked_example(backend):
    scores = torch.tensor([[1, 7, -0.0, 0, torch.nan, -torch.inf, 9]], device=DEVICE).repeat(4, 1)
    start, end = torch.tensor([[0, 2, 4, 5], [7, 6, 6, 2]], device=DEVICE)
    assert select_topk(scores[:1], 4, backend=backend).tolist() == [[0, 1, 2, 6]]
    expected = [[0, 1, 6], [2, 3, 4], [4, 5, -1], [-1, -1, -1]]
    assert select_topk(scores, 3, start, end, backend=backend).tolist() == expected


@pytest.mark.slow
@backends
@pytest.mark.parametrize(
    ("topk", "length"),
    [(1, 1200), (200, 5008), (512, 5008), (2048, 20000), (4096, 18000), (8500, 9008)],
)
def test_exact_on_awkward_rows(backend, topk, length):
    scores = awkward_rows(length)
    # Every other row's window starts where the patterns do.
    start = integers(1, length // 8, len(scores))
    start[::2], start[-3:] = 0, 0
    check(scores, topk, backend, start=start, end=length - integers(-9, 99, len(scores)))


@backends
@given(length=st.integers(1, 4000), topk=st.integers(1, 300))
def test_any_length(backend, length, topk):
    scores = torch.stack([randn(length), randn(length).mul(20).round(), randn(length).round()])
    check(scores, topk, backend, **windows(3, length))


@backends
def test_zeros_fill_up_from_the_lowest_index(backend):
    scores = torch.zeros(1, 9050, device=DEVICE)
    scores[0, -50:] = 1 + randn(50).abs()
    expected = [*range(1998), *range(9000, 9050)]
    assert select_topk(scores, 2048, backend=backend).tolist() == [expected]


@backends
def test_a_million_keys(backend):
    check(randn(1, 1 << 20), 4096, backend)


@needs_triton
def test_rows_cut_into_segments(monkeypatch):
    monkeypatch.setattr("mixkern.ops.topk.kernels.configs.segments", lambda *_: 3)
    scores = awkward_rows(4000)[[0, 2, 3, 6, 7, 13, 0, 0, 7]]
    start = torch.tensor([0, 5, 77, 1, 0, 900, 3990, 50, 2600], device=DEVICE)
    end = torch.tensor([4000, 3999, 1430, 2700, 1340, 5000, 4000, 20, 3944], device=DEVICE)
    check(scores, 64, "triton", start=start, end=end)


@backends
@pytest.mark.parametrize(
    ("dtype", "layout"), [(torch.bfloat16, misaligned), (torch.float16, transposed)]
)
def test_narrow_scores_in_any_strides(backend, dtype, layout):
    end = torch.tensor([[2**40, 0], [2500, 0], [-(2**40), 0]], device=DEVICE)[:, 0]
    check(layout(randn(3, 3000, dtype=dtype)), 100, backend, end=end)


def test_float64_scores_keep_their_precision():
    scores = 1 + 1e-12 * randn(3, 500, dtype=torch.float64)
    check(scores, 20, "torch")


@backends
@pytest.mark.parametrize(("tokens", "keys"), [(0, 5), (5, 0)])
def test_empty(backend, tokens, keys):
    check(randn(tokens, keys), 3, backend)
    chosen = indexer_topk(**indexer_inputs(tokens, keys, 2, 8), topk=3, backend=backend)
    assert chosen.tolist() == [[-1] * 3] * tokens


@backends
@pytest.mark.parametrize("fp8", [False, True])
def test_indexer_topk_is_the_two_steps(backend, fp8, monkeypatch):
    monkeypatch.setattr(selection, "SCORE_BYTES", 4 * 4 * 1200)  # four tokens at a time
    tensors, window = indexer_inputs(10, 1200, 64, 128, torch.bfloat16), windows(10, 1200)
    tensors = (quantized(tensors) if fp8 else tensors) | window
    expected = select_topk(indexer_scores(**tensors, backend=backend), 100, **window)
    assert torch.equal(indexer_topk(**tensors, topk=100, backend=backend), expected)


@backends
def test_indexer_topk_matches_the_reference(backend):
    # Small integers make every score exact, ties included.
    tensors = {k: x.round() for k, x in indexer_inputs(9, 700, 16, 32, torch.float16).items()}
    tensors |= windows(9, 700) | {"topk": 40, "scale": 1}
    expected = indexer_topk(**tensors, backend="reference")
    assert torch.equal(indexer_topk(**tensors, backend=backend), expected)


@backends
def test_indexer_topk_over_blocks_of_keys(backend, monkeypatch):
    monkeypatch.setattr(selection, "BLOCK_KEYS", 128)
    tensors = {k: x.round() for k, x in indexer_inputs(5, 300, 16, 32, torch.float16).items()}
    tensors["weights"][1], tensors["k"][100:140] = 0, torch.nan
    edges = [[-(2**31), 110, 120, 250, 200], [2**31 - 1, 300, 135, 299, 9]]
    start, end = torch.tensor(edges, dtype=torch.int32, device=DEVICE)
    tensors |= {"start": start, "end": end, "k_scale": integers(1, 3, 300).float()}
    tensors |= {"topk": 40, "scale": 1}
    expected = indexer_topk(**tensors, backend="reference")
    assert torch.equal(indexer_topk(**tensors, backend=backend), expected)


@pytest.mark.gpu
def test_blocks_of_keys_in_a_cuda_graph(monkeypatch):
    tensors = indexer_inputs(5, 300, 16, 32, torch.float16) | windows(5, 300) | {"topk": 40}
    with monkeypatch.context() as patch:
        patch.setattr(selection, "BLOCK_KEYS", 128)
        replay = replayed(lambda: indexer_topk(**tensors))
    tensors["end"].copy_(integers(0, 300, 5))
    assert torch.equal(replay(), indexer_topk(**tensors))


@pytest.mark.gpu
def test_a_repeated_call_is_planned():
    def call():
        tensors = {k: x.round() for k, x in indexer_inputs(9, 700, 16, 32, torch.float16).items()}
        tensors |= windows(9, 700) | {"topk": 40, "scale": 1}
        expected = indexer_topk(**tensors, backend="reference")
        assert torch.equal(indexer_topk(**tensors, backend="triton"), expected)

    call(), call()
    with replays_only():
        call()


@pytest.mark.gpu
@backends
@pytest.mark.parametrize(("tokens", "keys"), [(4096, 200_000), (20, (1 << 23) + 99_999)])
def test_indexer_topk_stays_inside_its_workspace(backend, tokens, keys):
    q, weights = randn(tokens, 16, 32, dtype=torch.float16), randn(tokens, 16)
    k = torch.randn(keys, 32, dtype=torch.float16, device=DEVICE)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    chosen = indexer_topk(q, k, weights, 4096, backend=backend)
    assert torch.cuda.max_memory_allocated() - before - chosen.nbytes <= 512 << 20
    scores = indexer_scores(q[-2:], k, weights[-2:], backend=backend)
    best = scores.gather(1, chosen[-2:].long()).sort(descending=True).values
    torch.testing.assert_close(best, scores.topk(4096).values)
