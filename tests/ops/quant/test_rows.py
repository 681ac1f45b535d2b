"""Groups made from runs of rows, and from bytes that exist already."""

import pytest
import torch

import mixkern
from mixkern import GroupedTensor
from tests.ops.quant.cases import MAIN, assert_same, assert_same_bits, delayed, quiet_numpy, varied
from tests.support import BACKENDS, DEVICE, misaligned, randn, replayed, replays_only

pytestmark = quiet_numpy


def sizes_of(*sizes, dtype=torch.int32):
    return torch.tensor(sizes, dtype=dtype, device=DEVICE)


def check_rows(group, x, sizes, quantizer):
    """Hold a group to the one made from a list of the same members, followed by zeros."""
    expected = GroupedTensor.create_and_quantize(x[: sum(sizes)].split(sizes), quantizer)
    assert group.row_offsets.diff().tolist() == sizes and group.logical_shape == x.shape
    for ours, theirs in ((group, expected), (group.columnwise, expected.columnwise)):
        if theirs is None:
            continue
        assert ours.shape == theirs.shape
        for name in ("amax", "scale_inv", "data"):
            if (want := getattr(theirs, name)) is not None:
                assert_same(getattr(ours, name)[: len(want)], want, name)
                assert not getattr(ours, name)[len(want) :].any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MAIN)
def test_rows_past_the_sum_have_no_effect(name, backend):
    sizes, width = ([5, 0, 130, 0], 144) if "2d" in name else ([5, 0, 35, 0], 256)
    x = varied(sum(sizes) + 40, width, torch.bfloat16)
    x[-40:], x[-1] = 1e4, torch.nan
    group = GroupedTensor.from_rows(x, sizes_of(*sizes), MAIN[name](backend=backend))
    check_rows(group, x, sizes, MAIN[name](backend="reference"))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "shape", "sizes"),
    [
        ("mxfp8", (9, 131), [1, 8]),
        ("current", (0, 3), [0, 0]),
        ("current", (4, 0), [1, 3]),
        ("block-2d", (4, 3), [1, 1, 1, 1]),
        ("nvfp4", (4, 6), []),
    ],
)
def test_odd_shapes_and_strides(name, shape, sizes, backend):
    x = misaligned(varied(*shape))
    strided = sizes_of(*sizes, dtype=torch.int64).repeat_interleave(2)[::2]
    group = GroupedTensor.from_rows(x, strided, MAIN[name](backend=backend))
    check_rows(group, x, sizes, MAIN[name](backend="reference"))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "options", "sizes"),
    [
        ("block-1d", {}, [3, 0, 131]),
        ("block-2d", {}, [131, 0]),
        ("nvfp4", {"with_rht": True, "with_post_rht_amax": True}, [16, 0, 32]),
    ],
)
def test_columnwise_copies_of_rows(name, options, sizes, backend):
    x, options = varied(140, 80, torch.bfloat16), options | {"columnwise": True}
    group = GroupedTensor.from_rows(x, sizes_of(*sizes), MAIN[name](backend=backend, **options))
    check_rows(group, x, sizes, MAIN[name](backend="reference", **options))


@pytest.mark.parametrize("backend", BACKENDS)
def test_sizes_that_were_not_checked_are_clipped(backend, monkeypatch):
    monkeypatch.setattr("mixkern.ops.quant.checks.check_rows", lambda *_: None)
    x, sizes = varied(9, 32, torch.bfloat16), sizes_of(2, -5, 2**63 - 1, 2**62, dtype=torch.int64)
    group = GroupedTensor.from_rows(x, sizes, MAIN["mxfp8"](backend=backend))
    check_rows(group, x, [2, 0, 7, 0], MAIN["mxfp8"](backend="reference"))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_hundreds_of_members(backend):
    x, sizes = varied(9, 32, torch.bfloat16), [0] * 260
    sizes[3], sizes[255], sizes[258] = 2, 1, 5
    group = GroupedTensor.from_rows(x, sizes_of(*sizes), MAIN["mxfp8"](backend=backend))
    check_rows(group, x, sizes, MAIN["mxfp8"](backend="torch"))


def test_plain_rows_are_a_copy_that_remembers_its_source():
    x, sizes = varied(6, 4).requires_grad_(), sizes_of(1, 3)
    group = GroupedTensor.from_rows(x, sizes)
    sizes.zero_()
    assert group.source is x and not group.data.requires_grad
    check_rows(group, x.detach(), [1, 3], None)
    group.quantize([x[:1] * 0, x[:3] * 0])
    assert group.source is None and not group.data.any() and x.any()


def test_a_group_of_rows_moves_and_quantizes_in_place():
    x, quantizer = varied(6, 32), MAIN["current"](backend="torch", columnwise=True)
    group = GroupedTensor.from_rows(x * 9, sizes_of(1, 3), quantizer)
    group.quantize(x[:4].split([1, 3]))
    check_rows(group, x, [1, 3], quantizer)
    moved = group.to("meta")
    assert moved.row_offsets.is_meta and moved.columnwise.row_offsets.is_meta
    assert (moved.num_tensors, moved.get_common_last_dim()) == (2, 32)


@pytest.mark.parametrize(
    ("sizes", "options", "error", "message"),
    [
        (torch.tensor([3, 4]), {}, ValueError, "add up to at most 6"),
        (torch.tensor([3, -1]), {}, ValueError, "group_sizes is"),
        (torch.tensor([[3]]), {}, ValueError, "group_sizes has shape"),
        (torch.tensor([3.0]), {}, TypeError, "group_sizes has dtype"),
        ([3, 3], {}, TypeError, "group_sizes is of type list"),
        (torch.tensor([3, 3]), {"columnwise": True}, ValueError, "multiple of 2"),
    ],
)
def test_bad_sizes(sizes, options, error, message):
    with pytest.raises(error, match=message):
        GroupedTensor.from_rows(torch.ones(6, 4), sizes, mixkern.MXFP4Quantizer(**options))


@pytest.mark.compiles
def test_making_groups_compiles_as_one_graph():
    quantizer = MAIN["block-1d"](columnwise=True)

    def buffers(x, sizes, blocks, scales):
        rows = GroupedTensor.from_rows(x, sizes, quantizer)
        plain, wrapped = GroupedTensor.from_rows(x, sizes), GroupedTensor.from_mxfp4(blocks, scales)
        values = wrapped.dequantize(torch.bfloat16)
        return rows.data, rows.columnwise.scale_inv, rows.row_offsets, plain.data, *values

    compiled = torch.compile(buffers, fullgraph=True, backend="aot_eager")
    for height in (9, 12):
        inputs = varied(height, 32, torch.bfloat16), sizes_of(2, height - 3), *checkpoint(2, 3, 2)
        for out, expected in zip(compiled(*inputs), buffers(*inputs), strict=True):
            assert_same(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["block-2d", "nvfp4"])
def test_a_graph_follows_new_sizes(name):
    x, sizes, quantizer = varied(128, 256, torch.bfloat16), sizes_of(64, 64), MAIN[name]()
    replay = replayed(lambda: GroupedTensor.from_rows(x, sizes, quantizer))
    for now in ([64, 64], [0, 128], [3, 1]):
        sizes.copy_(sizes_of(*now))
        check_rows(replay(), x, now, MAIN[name](backend="reference"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["delayed", "nvfp4"])
def test_repeated_calls_are_replayed_from_plans(name):
    def check():  # it quantizes both runs of rows and a list
        x = varied(40, 256, torch.bfloat16)
        group = GroupedTensor.from_rows(x, sizes_of(7, 30), MAIN[name]())
        check_rows(group, x, [7, 30], MAIN[name]())
        check_rows(group, x, [7, 30], MAIN[name](backend="reference"))

    check()
    check()
    with replays_only():
        check()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("updated", ["quantizer", "group"])
def test_delayed_scaling_follows_each_steps_rows(updated, backend):
    quantizer, largest = delayed(1.0, backend=backend), 0.0
    for _ in range(5):
        x = 2000 * randn(24, 32)
        x[20:] = 1e9  # past the sizes' sum
        group = GroupedTensor.from_rows(x, sizes_of(7, 0, 13), quantizer)
        (quantizer if updated == "quantizer" else group).update_scale()
        largest = max(largest, x[:20].abs().max().item())
        assert quantizer.scale.item() == torch.tensor(448 / largest).item()
    assert (torch.cat(group.dequantize()) - x[:20]).norm() < 0.03 * x[:20].norm()


@pytest.mark.compiles
def test_delayed_scaling_of_rows_compiles():
    def step(x, sizes, quantizer):
        GroupedTensor.from_rows(x, sizes, quantizer)
        quantizer.update_scale()

    quantizer, x = delayed(1.0), torch.full((4, 16), 7.0, device=DEVICE)
    torch.compile(step, fullgraph=True, backend="aot_eager")(x, sizes_of(1, 2), quantizer)
    assert quantizer.scale.item() == 64


def checkpoint(experts, rows, blocks):
    data = torch.randint(256, (experts, rows, blocks, 16), dtype=torch.uint8)
    return data.to(DEVICE), torch.randint(120, 130, data.shape[:-1], dtype=torch.uint8).to(DEVICE)


def test_from_mxfp4_reads_a_checkpoint_in_place():
    blocks, scales = checkpoint(2, 3, 90)
    group = GroupedTensor.from_mxfp4(blocks, scales)
    assert group.data.data_ptr() == blocks.data_ptr() and group.shape == [(3, 2880)] * 2
    assert group.scale_inv.data_ptr() == scales.data_ptr()
    half = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=DEVICE)
    codes = torch.stack([blocks % 16, blocks // 16], -1).flatten(-2).long()
    values = torch.cat([half, -half])[codes] * torch.exp2(scales - 127.0)[..., None]
    assert_same(torch.stack(group.dequantize(torch.bfloat16)), values.flatten(2).bfloat16())


@pytest.mark.parametrize("name", MAIN)
def test_from_quantized_wraps_stacked_members(name):
    quantizer = MAIN[name](backend="torch")
    members = [quantizer(varied(130, 40)) for _ in range(2)]
    data, scales = (torch.stack([getattr(q, n) for q in members]) for n in ("data", "scale_inv"))
    amax = torch.cat([q.amax for q in members]) if "nvfp4" in name else None
    typed = data if "fp4" in name else data.view(torch.float8_e4m3fn)
    group = GroupedTensor.from_quantized(typed, scales, quantizer, amax)
    for values, member in zip(group.dequantize(), members, strict=True):
        assert_same(values, member.dequantize())
    x = varied(130, 40)
    assert_same_bits(group.quantize([x, x])[1], quantizer(x))
    assert_same(data[1], quantizer(x).data)


BYTES = torch.zeros(2, 4, 32, dtype=torch.uint8)
ONE_EACH = torch.zeros(2, 4, 1, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((BYTES, BYTES, MAIN["mxfp8"]()), ValueError, r"scale_inv has .* needs \(2, 4, 1\)"),
        ((BYTES[0], ONE_EACH, MAIN["mxfp8"]()), ValueError, "data has shape"),
        ((BYTES.view(torch.float8_e5m2), ONE_EACH, MAIN["mxfp8"]()), TypeError, "data has dtype"),
        ((BYTES[..., :16], ONE_EACH, MAIN["mxfp8"]()), ValueError, "contiguous"),
        ((BYTES, ONE_EACH, MAIN["block-1d"]()), TypeError, "scale_inv has dtype"),
        ((BYTES, ONE_EACH, MAIN["mxfp8"](), torch.ones(2)), ValueError, "amax is given"),
        ((BYTES, ONE_EACH.repeat(1, 1, 4), MAIN["nvfp4"]()), ValueError, "amax is None"),
        ((BYTES, torch.ones(3), MAIN["current"]()), ValueError, r"needs \(2,\)"),
        ((BYTES, ONE_EACH, MAIN["mxfp8"](columnwise=True)), ValueError, "columnwise"),
        ((BYTES, ONE_EACH, None), TypeError, "quantizer is None"),
    ],
)
def test_bad_bytes(arguments, error, message):
    with pytest.raises(error, match=message):
        GroupedTensor.from_quantized(*arguments)


def test_bad_checkpoints():
    blocks, scales = checkpoint(2, 3, 2)
    with pytest.raises(ValueError, match="blocks has shape"):
        GroupedTensor.from_mxfp4(blocks.view(2, 3, 4, 8), scales)
    with pytest.raises(ValueError, match="scales has shape"):
        GroupedTensor.from_mxfp4(blocks, scales[:1])
