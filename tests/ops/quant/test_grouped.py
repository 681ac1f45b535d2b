"""GroupedTensor's layout, methods and refusals."""

import pickle
from unittest import mock

import pytest
import torch

import mixkern
from mixkern import GroupedTensor
from tests.ops.quant.cases import MAIN, assert_same, assert_same_bits, quiet_numpy, varied
from tests.support import BACKENDS, DEVICE, needs_triton, replayed

pytestmark = quiet_numpy
SHAPES = [(3, 64), (0, 32), (18, 160)]
make = GroupedTensor.make_grouped_tensor_with_shapes


def members():
    return [varied(*shape, torch.bfloat16) for shape in SHAPES]


def reference(name, tensors):
    return GroupedTensor.create_and_quantize(tensors, MAIN[name](backend="reference"))


@pytest.mark.parametrize(
    ("name", "payloads", "scales", "has_amax"),
    [
        ("delayed", 3072, 3, True),
        ("current", 3072, 3, True),
        ("block-1d", 3072, 39, False),
        ("block-2d", 3072, 3, False),
        ("mxfp8", 3072, 96, False),
        ("mxfp4", 1536, 96, False),
        ("nvfp4", 1536, 192, True),
        ("nvfp4-2d", 1536, 192, True),
    ],
)
def test_members_are_views_that_lie_back_to_back(name, payloads, scales, has_amax):
    group = make(3, SHAPES, MAIN[name](backend="torch"), DEVICE)
    assert (group.data.shape, group.scale_inv.shape) == ((payloads,), (scales,))
    assert group.amax.shape == (3,) if has_amax else group.amax is None
    assert group.scale.shape == (3,) if name == "delayed" else group.scale is None
    assert not any(x.any() for x in group.dequantize())

    before, addresses = group.quantized_tensors, (group.data.data_ptr(), group.scale_inv.data_ptr())
    views = group.quantize(members())
    assert addresses == (views[0].data.data_ptr(), views[0].scale_inv.data_ptr())
    assert [view.shape for view in views] == SHAPES == group.shape
    assert_same(torch.cat([view.data.flatten() for view in before]), group.data)
    assert_same(torch.cat([view.scale_inv.flatten() for view in before]), group.scale_inv)
    for view, values in zip(views, group.dequantize(), strict=True):
        assert_same(view.dequantize(), values)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["current", "nvfp4"])
def test_quantizing_again_forgets_the_old_values(name, backend):
    group = GroupedTensor.create_and_quantize(
        [x * 100 for x in members()], MAIN[name](backend=backend)
    )
    tensors = [x.requires_grad_() for x in members()]
    group.quantize(tensors)
    assert_same_bits(group, reference(name, tensors))
    assert not group.amax.requires_grad and not group.scale_inv.requires_grad


@needs_triton
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_the_same_memory_takes_the_shortcut_and_other_views_of_it_do_not(name):
    tensors = [varied(16, 16, torch.bfloat16) for _ in range(2)]
    group = make(2, [(16, 16)] * 2, MAIN[name](backend="triton"), DEVICE)
    group.quantize(tensors)
    for _ in range(3):
        tensors[1].copy_(tensors[1].flip(0) / 3)
        with mock.patch("mixkern.ops.quant.op.quantize", side_effect=AssertionError):
            group.quantize(tensors)
        assert_same_bits(group, reference(name, tensors))
    with pytest.raises(ValueError, match="has shape"):
        group.quantize([tensors[0], tensors[1][:8]])
    with pytest.raises(TypeError, match="has dtype"):
        group.quantize([tensors[0], tensors[1].view(torch.float16)])
    for others in ([x.T for x in tensors], tensors[::-1], tensors[::-1]):
        group.quantize(others)
        assert_same_bits(group, reference(name, others))


@needs_triton
def test_autograd_notices_the_shortcuts_writes():
    tensors = [varied(16, 16, torch.bfloat16) for _ in range(2)]
    group = make(2, [(16, 16)] * 2, MAIN["nvfp4"](backend="triton"), DEVICE)
    x, sizes = varied(2, 16).requires_grad_(), torch.tensor([1, 1], device=DEVICE)
    group.quantize(tensors)
    out = mixkern.grouped_matmul(x, group, sizes, backend="torch")
    group.quantize(tensors)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_without_a_quantizer_members_are_plain_tensors():
    first, second = varied(2, 3, torch.float16), varied(2, 3, torch.float16)
    group = GroupedTensor.create_and_quantize([first, second], None)
    assert (group.scale_inv, group.amax, group.scale) == (None, None, None)
    assert_same(group.data, torch.cat([first, second]).flatten())
    views = group.quantize(group.split_into_quantized_tensors()[::-1])
    assert_same(torch.stack(views), torch.stack([second, first]))
    values = group.dequantize(torch.float16)
    views[0].zero_()
    assert not group.data[:6].any() and torch.equal(values[0], second)


def test_shape_queries():
    same, tall, wide = (make(2, [(2, 4), other]) for other in [(2, 4), (3, 4), (2, 6)])
    assert [g.logical_shape for g in (same, tall, wide)] == [(4, 4), (5, 4), (1, 20)]
    assert [g.all_same_shape() for g in (same, tall, wide)] == [True, False, False]
    assert [g.all_same_first_dim() for g in (same, tall, wide)] == [True, False, True]
    assert [g.all_same_last_dim() for g in (same, tall, wide)] == [True, True, False]
    assert (wide.get_common_first_dim(), tall.get_common_last_dim()) == (2, 4)
    with pytest.raises(ValueError, match="no common first dim"):
        tall.get_common_first_dim()
    with pytest.raises(ValueError, match="no common last dim"):
        wide.get_common_last_dim()
    tall.shape.reverse()
    assert tall.shape == [(2, 4), (3, 4)]


@pytest.mark.parametrize("name", ["delayed", "mxfp4"])
def test_a_group_of_no_members(name):
    group = GroupedTensor.create_and_quantize([], MAIN[name]())
    assert (group.quantize([]), group.dequantize(), group.logical_shape) == ([], [], (0, 0))


def test_clear():
    group = reference("delayed", members())
    view, values = group.quantized_tensors[2], group.dequantize()[2]
    group.clear()
    assert (group.data, group.scale_inv, group.amax, group.scale) == (None,) * 4
    assert (group.has_data(), group.num_tensors, group.logical_shape) == (False, 0, (0, 0))
    assert_same(view.dequantize(), values)
    with pytest.raises(ValueError, match="cleared"):
        group.quantize(members())


def test_to_moves_every_buffer():
    group = reference("delayed", members())
    group.update_scale()
    assert group.to(DEVICE) is group
    moved = group.to("meta")
    view = moved.quantized_tensors[0]
    assert all(
        x.is_meta for x in (view.data, view.scale_inv, view.amax, moved.scale, moved.amax_history)
    )
    assert not group.quantized_tensors[0].data.is_meta


def test_a_pickled_groups_members_are_still_views():
    group = reference("mxfp8", members())
    group.split_into_quantized_tensors()
    copy = pickle.loads(pickle.dumps(group))
    assert copy.quantize(members())[0].data.data_ptr() == copy.data.data_ptr()


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda xs: xs[:2], ValueError, "2 members; it needs 3"),
        (lambda xs: [*xs[:2], xs[2].T], ValueError, r"tensors\[2\] has shape \(160, 18\)"),
        (lambda xs: [*xs[:2], xs[2][0]], ValueError, r"tensors\[2\] has shape \(160,\)"),
        (lambda xs: [*xs[:2], xs[2].float()], TypeError, r"tensors\[2\] has dtype"),
        (lambda xs: [x.int() for x in xs], TypeError, r"tensors\[0\] has dtype"),
        (lambda xs: [*xs[:2], None], TypeError, r"tensors\[2\] is of type NoneType"),
        (lambda xs: [x.to("meta") for x in xs], ValueError, r"tensors\[0\] is on meta"),
        (lambda xs: xs[0], TypeError, "tensors is one tensor"),
        (lambda xs: None, TypeError, "tensors is of type NoneType"),
    ],
)
def test_refused_tensors_change_nothing(spoil, error, message):
    tensors = members()
    group = reference("delayed", tensors)
    with pytest.raises(error, match=message):
        group.quantize(spoil([x * 2 for x in tensors]))
    assert_same_bits(group, reference("delayed", tensors))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((2, [(1, 2)]), ValueError, "num_tensors=2"),
        ((-1, []), ValueError, "num_tensors is -1"),
        ((2, (4, 4)), TypeError, r"shape\[0\] is 4"),
        ((1, [(1, 2, 3)]), ValueError, r"shape\[0\] is \(1, 2, 3\)"),
        ((1, [(1, -2)]), ValueError, r"shape\[0\]\[1\] is -2"),
        ((1, [(1.0, 2)]), TypeError, r"shape\[0\]\[0\] is 1.0"),
        ((1, [(2, 3)], mixkern.NVFP4Quantizer()), ValueError, "even number of columns"),
        ((1, [(2, 2)], "mxfp8"), TypeError, "quantizer is 'mxfp8'"),
        ((1, [(2, 2)], None, None, torch.int8), TypeError, "dtype is torch.int8"),
    ],
)
def test_bad_layouts(arguments, error, message):
    with pytest.raises(error, match=message):
        make(*arguments)


@pytest.mark.compiles
@pytest.mark.parametrize("name", ["delayed", "mxfp8"])
def test_compiles_as_one_graph(name):
    def step(group, tensors):
        views = group.quantize([x * 2 for x in tensors])
        if name == "delayed":
            group.update_scale()
        alone = group.quantizer(tensors[0])
        return [q.dequantize(torch.bfloat16) for q in (views[2], alone)]

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    ours, eager = (make(3, SHAPES, MAIN[name](), DEVICE) for _ in range(2))
    for _ in range(2):
        tensors = members()
        for out, expected in zip(compiled(ours, tensors), step(eager, tensors), strict=True):
            assert_same(out, expected)
        assert_same_bits(ours, eager)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["delayed", "mxfp8", "nvfp4"])
def test_cuda_graph(name):
    tensors = members()
    group, eager = (make(3, SHAPES, MAIN[name](), DEVICE) for _ in range(2))

    def step(group):
        group.quantize([x * 2 for x in tensors])  # at addresses that only the capture sees
        if name == "delayed":
            group.update_scale()
        return group.dequantize(torch.bfloat16)

    replay = replayed(lambda: step(group))
    step(eager)
    for _ in range(2):
        for x, fresh in zip(tensors, members(), strict=True):
            x.copy_(fresh)
        for size in (24, 48):  # these would land on the graph's table if it had been released
            torch.zeros(size, dtype=torch.int64).pin_memory()
        for out, expected in zip(replay(), step(eager), strict=True):
            assert_same(out, expected)
        assert_same_bits(group, eager)


@pytest.mark.gpu
def test_a_side_stream_and_no_sync():
    tensors, group = members(), make(3, SHAPES, MAIN["nvfp4"](), DEVICE)
    group.quantize(tensors)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            tensors = [x * 2 for x in tensors]
            group.quantize(tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_same_bits(group, reference("nvfp4", tensors))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device():
    tensors = members()
    group = GroupedTensor.create_and_quantize(tensors, MAIN["nvfp4"](), "cuda:1")
    assert_same_bits(group, reference("nvfp4", tensors))
