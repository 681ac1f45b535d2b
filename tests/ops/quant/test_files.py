"""save and load. The files in fixtures/ are of format version 1, and must never be rewritten."""

import functools
import json
import zlib
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch

import mixkern
from mixkern import GroupedTensor
from tests.ops.quant.cases import MAIN, RECIPES, assert_same, delayed, varied
from tests.support import DEVICE

FIXTURES = Path(__file__).parent / "fixtures"
RHT = functools.partial(mixkern.NVFP4Quantizer, with_rht=True, columnwise=True)
SAVED = MAIN | {
    "plain": lambda **_: None,
    "mxfp8-e5m2": RECIPES["mxfp8-e5m2"],
    "nvfp4-hadamard": functools.partial(RHT, with_post_rht_amax=True),
}
OTHERS = {
    "both-copies": functools.partial(delayed, columnwise=True),
    "one-copy": functools.partial(RHT, rowwise=False, with_random_sign_mask=False),
    "stochastic": functools.partial(mixkern.NVFP4Quantizer, stochastic_rounding=True),
}


def fixed_groups(make, dtype=torch.bfloat16):
    """Groups of values that depend on no random generator."""
    x = ((torch.arange(32 * 18) * 37 % 101 - 50) / 8).view(32, 18).to(DEVICE, dtype)
    sizes = torch.tensor([0, 16], device=DEVICE)
    return {
        "list": GroupedTensor.create_and_quantize([x[:16], x[16:, :2]], make(backend="torch")),
        "rows": GroupedTensor.from_rows(x, sizes, make(backend="torch")),
    }


def assert_same_group(out, expected):
    for name in ("shape", "logical_shape", "dtype", "recipe", "device"):
        assert getattr(out, name) == getattr(expected, name), name
    for name in ("data", "scale_inv", "amax", "scale", "amax_history", "row_offsets"):
        if getattr(expected, name) is None:
            assert getattr(out, name) is None, name
        else:
            assert_same(getattr(out, name), getattr(expected, name), name)
    assert type(out.quantizer) is type(expected.quantizer)
    assert (out.columnwise is None) == (expected.columnwise is None)
    if expected.columnwise is not None:
        assert_same_group(out.columnwise, expected.columnwise)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "weights.safetensors"
    mixkern.save(path, fixed_groups(MAIN["nvfp4"]))
    return path


@pytest.mark.parametrize("name", RECIPES | SAVED | OTHERS)
def test_round_trip(name, tmp_path):
    make = (RECIPES | SAVED | OTHERS)[name]
    groups = fixed_groups(make)
    groups["again"] = groups["list"]
    groups["empty"] = GroupedTensor.create_and_quantize([], make(), DEVICE)
    mixkern.save(str(tmp_path / "file"), groups)
    loaded = mixkern.load(tmp_path / "file", DEVICE, backend="torch")
    assert list(loaded) == list(groups)
    for key, group in groups.items():
        assert_same_group(loaded[key], group)
    tensors = [varied(16, 18), varied(16, 2)]
    for group in (loaded["list"], groups["list"]):
        torch.manual_seed(1)
        group.quantize(tensors)
    assert_same_group(loaded["list"], groups["list"])


@pytest.mark.parametrize("name", SAVED)
def test_files_of_the_first_release_open(name):
    loaded = mixkern.load(FIXTURES / f"{name}.safetensors", DEVICE)
    # These files hold a Hadamard transform that was not rounded to bfloat16.
    dtype = torch.float32 if "hadamard" in name else torch.bfloat16
    for key, group in fixed_groups(SAVED[name], dtype).items():
        for copy in filter(None, (group, group.columnwise)):
            copy.dtype = torch.bfloat16
        assert_same_group(loaded[key], group)


def test_delayed_scaling_resumes_with_its_history(path):
    group = fixed_groups(OTHERS["both-copies"])["list"]
    group.update_scale(history_len=3)
    group.quantizer(varied(2, 2))
    group.quantizer.update_scale()
    mixkern.save(path, {"w": group})
    loaded = mixkern.load(path, DEVICE, backend="torch")["w"]
    assert_same(loaded.quantizer.scale, group.quantizer.scale)
    assert_same(loaded.quantizer.amax_history, group.quantizer.amax_history)
    for one in (group, loaded):
        for _ in range(2):
            one.quantize([torch.ones(shape, device=DEVICE) for shape in one.shape])
            one.update_scale(history_len=3)
    assert_same_group(loaded, group)


def test_delayed_state_may_be_views_of_a_table(path):
    table = torch.tensor([[2.0, 3.0]], device=DEVICE)
    quantizer = mixkern.Float8Quantizer(*table.T, backend="torch")
    mixkern.save(path, {"w": GroupedTensor.create_and_quantize([varied(2, 2)], quantizer)})
    loaded = mixkern.load(path)["w"].quantizer
    assert (loaded.scale.item(), loaded.amax.item()) == (2, 3)


def rewrite(path, edit):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load(path.read_bytes())
    edit(tensors, metadata)
    path.write_bytes(safetensors.torch.save(tensors, metadata or None))


def described(group, **changes):
    """An edit of a group's description that leaves its checksum right."""

    def edit(tensors, metadata):
        contents = json.loads(metadata["mixkern_contents"])
        contents["groups"][group] |= changes
        text = metadata["mixkern_contents"] = json.dumps(contents)
        metadata["mixkern_contents_crc32"] = str(zlib.crc32(text.encode()))

    return edit


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t, m: t.pop("list.scale_inv"), "'list.scale_inv' is missing"),
        (lambda t, m: t.update(extra=torch.ones(1)), "'extra' belongs to no group"),
        (lambda t, m: t.update({"list.amax": torch.ones(3)}), r"'list.amax' is .* needs .*\(2,\)"),
        (lambda t, m: t.update({"list.data": t["list.data"].char()}), "'list.data' is torch.int8"),
        (lambda t, m: t["rows.data"][5].add_(1), "'rows.data' does not match its checksum"),
        (lambda t, m: m.clear(), "did not write"),
        (lambda t, m: m.update(mixkern_version="2"), "version is 2.*newer"),
        (lambda t, m: m.update(mixkern_contents="{}"), "contents does not match its checksum"),
        (lambda t, m: m.pop("mixkern_contents"), "malformed"),
        (described("list", shape=[[16, 18], [16, 4]]), "'list.data' is .* needs"),
        (described("list", shape=[[16, 18], [32, 1]]), "even number of columns"),
        (described("list", shape=[[2**62, 2**62]]), "malformed"),
        (described("rows", from_rows=[8, 18]), "are not rows of"),
        (described("list", state_shapes=[[-1], [1], None, None]), "needs one element"),
        (described("list", state_shapes=[[1], [1], None, [4, 3]]), r"needs \(length, 2\)"),
        (described("list", scaling="nvfp3"), "malformed.*nvfp3"),
    ],
)
def test_a_damaged_file_is_refused_with_its_path_and_the_cause(edit, cause, path):
    rewrite(path, edit)
    with pytest.raises(ValueError, match=f"weights.safetensors: .*{cause}"):
        mixkern.load(path)


def test_cut_foreign_and_missing_files(path):
    whole = path.read_bytes()
    for content in (b"", whole[:5], whole[:100], whole[:-1], b"a text file, of some length"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"weights\.safetensors: it is cut short or not"):
            mixkern.load(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        mixkern.load(path.with_name("absent"))


def test_loaded_groups_do_not_depend_on_the_file(path):
    loaded = mixkern.load(path, DEVICE)
    path.write_bytes(bytes(path.stat().st_size))
    assert_same_group(loaded["list"], fixed_groups(MAIN["nvfp4"])["list"])


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(error, path, monkeypatch):
    def fail(tensors, partial, metadata):
        partial.write_bytes(b"half")
        raise error

    before = path.read_bytes()
    monkeypatch.setattr(safetensors.torch, "save_file", fail)
    with pytest.raises(type(error)):
        mixkern.save(path, fixed_groups(MAIN["mxfp8"]))
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_saving_onto_a_link_leaves_the_shared_file_alone(link, path):
    before, snapshot = path.read_bytes(), path.with_name("snapshot.safetensors")
    link(snapshot, path)
    groups = fixed_groups(MAIN["mxfp8"])
    mixkern.save(snapshot, groups)
    assert path.read_bytes() == before and not snapshot.is_symlink()
    assert_same_group(mixkern.load(snapshot, DEVICE)["list"], groups["list"])


def test_what_cannot_be_saved(path):
    before, cleared = path.read_bytes(), fixed_groups(MAIN["mxfp8"])["list"]
    cleared.clear()
    for groups, error, message in [
        (cleared, TypeError, "needs to be a dict"),
        ({"w": torch.ones(2)}, TypeError, "maps 'w' to a Tensor"),
        ({"w": cleared}, ValueError, "cleared"),
        ({"w": fixed_groups(RHT)["list"].columnwise}, ValueError, "columnwise copy"),
    ]:
        with pytest.raises(error, match=message):
            mixkern.save(path, groups)
    assert path.read_bytes() == before
    with pytest.raises(FileNotFoundError, match=r"nowhere.weights"):
        mixkern.save(path.parent / "nowhere" / "weights", {})


def test_objects_that_the_first_release_pickled_still_open():
    saved = torch.load(FIXTURES / "pickled-0.1.0.pt", weights_only=False)
    for quantized, values in saved:
        torch.testing.assert_close(quantized.dequantize(), values, rtol=0, atol=0)
    group, values = saved[0]
    for _ in range(2):
        group.quantize([2 * x for x in values])
    torch.testing.assert_close(group.dequantize(), [2 * x for x in values], rtol=0, atol=0)
