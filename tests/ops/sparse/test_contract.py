"""What every operation promises: clear errors, autocast, compilation, graphs and huge offsets."""

import pytest
import torch

import mixkern
from mixkern._core.checks import FLOATS
from tests.ops.sparse.inputs import attention_inputs, indexer_inputs, integers, windows
from tests.support import BACKENDS, DEVICE, assert_accurate, needs_triton, randn, replayed

ON_KERNELS = ["indexer_scores", "select_topk", "indexer_topk", "sparse_attention"]
DIFFERENTIABLE = [
    "indexer_loss",
    "indexer_scores",
    "sparse_attention",
    "softmax_with_sink",
    "grouped_output_lora",
]
NAMES = sorted({*ON_KERNELS, *DIFFERENTIABLE})


def arguments(name, dtype=torch.float16):
    indexer = indexer_inputs(6, 48, 16, 32, dtype) | windows(6, 48)
    return {
        "indexer_scores": indexer,
        "indexer_loss": indexer_inputs(6, 48, 16, 32, dtype)
        | {"indices": integers(-2, 48, 6, 10), "target": randn(6, 10).exp()},
        "select_topk": {"scores": randn(6, 48), "topk": 5} | windows(6, 48),
        "indexer_topk": indexer | {"topk": 5},
        "sparse_attention": attention_inputs(6, 48, 4, 32, 10, dtype),
        "softmax_with_sink": {"scores": randn(6, 4, 9, dtype=dtype), "sink": randn(4)},
        "grouped_output_lora": {
            "o": randn(6, 4, 8, dtype=dtype),
            "wo_a": randn(2, 3, 16, dtype=dtype),
            "wo_b": randn(7, 6, dtype=dtype),
        },
    }[name]


def floats(given):
    return [x for k, x in given.items() if getattr(x, "dtype", 0) in FLOATS and k != "target"]


def zeros(*shape, dtype=torch.float16):
    return torch.zeros((), dtype=dtype, device=DEVICE).expand(shape)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("indexer_scores", {"q": [1.0]}, TypeError, "q is of type list"),
        ("indexer_scores", {"k": zeros(48, 31)}, ValueError, r"k has shape \(48, 31\).*D=32"),
        ("indexer_scores", {"k": zeros(48, 32, dtype=torch.float8_e4m3fn)}, TypeError, "k has dt"),
        ("indexer_scores", {"weights": None}, TypeError, "weights is of type NoneType"),
        ("indexer_scores", {"weights": zeros(6, 15)}, ValueError, "weights has shape"),
        ("indexer_scores", {"start": zeros(6)}, TypeError, "start has dtype"),
        ("indexer_scores", {"k_scale": zeros(47)}, ValueError, "k_scale has shape"),
        ("indexer_scores", {"scale": torch.nan}, ValueError, "scale is nan"),
        ("indexer_scores", {"q": zeros(6, 16, 0), "k": zeros(48, 0)}, ValueError, "at least 1"),
        ("indexer_scores", {"backend": "cuda"}, ValueError, "backend is 'cuda'"),
        ("select_topk", {"topk": 0}, ValueError, "topk is 0"),
        ("select_topk", {"topk": 2.0}, TypeError, "topk is 2.0"),
        ("select_topk", {"topk": 2**31}, ValueError, "topk is .* at most"),
        ("select_topk", {"scores": zeros(48)}, ValueError, "scores has shape"),
        ("select_topk", {"scores": zeros(6, 2**31)}, ValueError, "scores has 2147483648 keys"),
        ("select_topk", {"end": zeros(5, dtype=torch.int64)}, ValueError, "end has shape.*T=6"),
        ("indexer_topk", {"topk": -1}, ValueError, "topk is -1"),
        ("indexer_topk", {"k": zeros(2**30 + 1, 32)}, ValueError, "k has 1073741825 keys"),
        ("sparse_attention", {"indices": None, "ranges": None}, ValueError, "both None"),
        ("sparse_attention", {"kv": zeros(48, 1, 32)}, ValueError, "kv has shape"),
        ("sparse_attention", {"indices": zeros(6, 3)}, TypeError, "indices has dtype"),
        ("sparse_attention", {"ranges": zeros(6, 2, 3, dtype=torch.int32)}, ValueError, "ranges"),
        ("sparse_attention", {"sinks": zeros(3)}, ValueError, "sinks has shape.*H=4"),
        ("sparse_attention", {"v_dim": 33}, ValueError, "v_dim is 33.*D=32"),
        ("sparse_attention", {"v_dim": 0}, ValueError, "v_dim is 0"),
        ("sparse_attention", {"return_lse": 1}, TypeError, "return_lse is 1"),
        ("sparse_attention", {"indices": None, "return_target": True}, ValueError, "needs them"),
        ("sparse_attention", {"kv_scale": zeros(48, 2)}, ValueError, "kv_scale is given"),
        (
            "sparse_attention",
            {"kv": zeros(48, 32, dtype=torch.float8_e4m3fn), "kv_scale": zeros(48, 3)},
            ValueError,
            "blocks divides D=32",
        ),
        ("indexer_loss", {"target": zeros(6, 9)}, ValueError, "target has shape.*K=10"),
        ("indexer_loss", {"indices": None}, TypeError, "indices is of type NoneType"),
        ("indexer_loss", {"q": zeros(6, 16, 32, dtype=torch.float8_e4m3fn)}, TypeError, "q has dt"),
        ("softmax_with_sink", {"sink": zeros(9)}, ValueError, r"broadcast to \(6, 4\)"),
        ("softmax_with_sink", {"sink": "0"}, TypeError, "sink is '0'"),
        ("softmax_with_sink", {"scores": zeros()}, ValueError, "at least one axis"),
        ("grouped_output_lora", {"o": zeros(32)}, ValueError, "o has shape"),
        ("grouped_output_lora", {"wo_a": zeros(8, 3, 4)}, ValueError, "G divides H=4"),
        ("grouped_output_lora", {"wo_b": zeros(7, 5)}, ValueError, "wo_b has shape.*G·R=6"),
    ],
)
def test_bad_arguments(name, change, error, message):
    with pytest.raises(error, match=message):
        getattr(mixkern, name)(**arguments(name) | change)


@needs_triton
@pytest.mark.op("indexer", "sparse_attention")
def test_the_kernels_state_their_limits():
    with pytest.raises(ValueError, match="D is 264; the kernels take at most 256"):
        mixkern.indexer_scores(**indexer_inputs(1, 1, 1, 264), backend="triton")
    with pytest.raises(ValueError, match="D is 640; the kernels take at most 576"):
        mixkern.sparse_attention(**attention_inputs(1, 1, 1, 640, 1), backend="triton")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", NAMES)
def test_autocast_casts_the_main_inputs(name, backend):
    function, given = getattr(mixkern, name), arguments(name)
    widened = {k: x.float() if getattr(x, "dtype", 0) in FLOATS else x for k, x in given.items()}
    with torch.autocast(DEVICE, torch.float16):
        out = function(**widened, backend=backend)
    torch.testing.assert_close(out, function(**given, backend=backend), rtol=0, atol=0)


@pytest.mark.compiles
@pytest.mark.parametrize("name", NAMES)
def test_compiles_whole(name):
    function, given = getattr(mixkern, name), arguments(name)
    leaves = [x.requires_grad_() for x in floats(given)]
    out = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")(**given)
    expected = function(**given)
    torch.testing.assert_close(out, expected)
    assert out.requires_grad == (name in DIFFERENTIABLE)
    if out.requires_grad:
        got, wanted = (torch.autograd.grad(x, leaves, torch.ones_like(x)) for x in (out, expected))
        for grad, want in zip(got, wanted, strict=True):
            assert_accurate(grad, want, torch.float16)


def with_gradients(name, given):
    leaves = [x.requires_grad_() for x in floats(given)]
    out = getattr(mixkern, name)(**given)
    grads = torch.autograd.grad(out, leaves, torch.ones_like(out)) if out.requires_grad else ()
    return out.detach(), *grads


def assert_same(got, wanted):
    """Atomic sums make gradients differ in their last bits."""
    assert torch.equal(got[0], wanted[0])
    for grad, want in zip(got[1:], wanted[1:], strict=True):
        assert_accurate(grad, want, torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_a_cuda_graph_follows_new_values(name):
    given = arguments(name)
    replay = replayed(lambda: with_gradients(name, given))
    for key, value in arguments(name).items():
        if torch.is_tensor(value):
            given[key].detach().copy_(value)
    assert_same(replay(), with_gradients(name, given))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_KERNELS)
def test_a_side_stream(name):
    given, stream = arguments(name), torch.cuda.Stream()
    expected = with_gradients(name, given)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        got = with_gradients(name, given)
    stream.synchronize()
    assert_same(got, expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", NAMES)
def test_a_device_that_is_not_current(name):
    given = arguments(name)
    moved = {k: x.to("cuda:1") if torch.is_tensor(x) else x for k, x in given.items()}
    got = with_gradients(name, moved)
    assert {x.device.index for x in got} == {1}
    assert_same([x.to(DEVICE) for x in got], with_gradients(name, given))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "spread"),
    [
        ("indexer_scores", "q"),
        ("indexer_scores", "k"),
        ("select_topk", "scores"),
        ("sparse_attention", "q"),
        ("sparse_attention", "kv"),
    ],
)
def test_a_view_that_ends_past_two_billion_elements(name, spread):
    given = arguments(name)
    if "end" in given:
        given["end"][-1] = 48
    x = given[spread]
    stride = (2**31 // (len(x) - 1) // 16 + 1) * 16
    far = torch.empty_strided(x.shape, (stride, *x.stride()[1:]), dtype=x.dtype, device=DEVICE)
    assert_same(with_gradients(name, given | {spread: far.copy_(x)}), with_gradients(name, given))
