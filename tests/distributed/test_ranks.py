"""The layout, the kinds of group, and calls that differ between ranks."""

import inspect
from unittest import mock

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import mixkern
from mixkern import distributed
from mixkern._core.backends import LIMITS
from mixkern.distributed import shard, unshard
from tests.ops.attention.cases import inputs
from tests.ops.moe.cases import layer
from tests.ops.recurrent.cases import conv_inputs, offsets, rule_inputs, scan_inputs
from tests.ops.sparse.inputs import attention_inputs
from tests.support import DEVICE, assert_accurate, needs_triton, randn


@pytest.mark.parametrize("name", sorted(set(distributed.__all__) - {"shard", "unshard"}))
def test_the_arguments_are_the_local_functions_and_group(name):
    ours, local = (inspect.signature(getattr(m, name)).parameters for m in (distributed, mixkern))
    assert list(ours.values()) == [*local.values(), ours["group"]]


def positions(group, T):
    return shard(torch.arange(T), 0, group=group).tolist()


def test_each_rank_has_an_early_piece_and_a_late_one(on_ranks):
    assert on_ranks(2, positions, 10) == [[0, 1, 2, 8, 9], [3, 4, 5, 6, 7]]
    assert on_ranks(4, positions, 2) == [[0], [1], [], []]
    assert len({sum(tokens) for tokens in on_ranks(4, positions, 64)}) == 1


def round_trips(group):
    dtypes = torch.float64, torch.float8_e4m3fn, torch.int32, torch.bool
    for given in group, DeviceMesh.from_group(group, "cpu"), None:
        for dtype, dim in zip(dtypes, (0, 1, -1, np.int64(2)), strict=True):
            x = randn(3, 13, 22).to(dtype).transpose(0, 1)
            back = unshard(shard(x, dim, group=given), dim, group=given)
            assert back.dtype == dtype and torch.equal(back.double(), x.double())


def test_unshard_undoes_shard(on_ranks):
    on_ranks(4, round_trips)


def complex_gradient(group):
    x = torch.randn(1, 4, dtype=torch.complex64, requires_grad=True)
    (unshard(x, group=group) * 1j).imag.sum().backward()
    return x.grad.tolist()


def test_unshard_sums_the_ranks_gradients(on_ranks):
    assert on_ranks(2, complex_gradient) == [[[2] * 4]] * 2


def on_a_mesh(_):
    mesh, x = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "context")), randn(1, 8)
    with pytest.raises(ValueError, match="group has 2 axes"):
        shard(x, group=mesh)
    part = shard(x, group=mesh["context"])
    assert part.shape == (1, 4) and torch.equal(unshard(part, group=mesh["context"]), x)


def test_one_axis_of_a_mesh(on_ranks):
    on_ranks(4, on_a_mesh)


def under_autocast(group):
    tensors = inputs(Tq=8, Tk=8, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        out = distributed.attention(**tensors, group=group)
        assert shard(tensors["q"].half(), group=group).dtype == torch.float16
    narrowed = tensors | {name: tensors[name].bfloat16() for name in "qkv"}
    assert out.dtype == torch.bfloat16
    assert_accurate(out, distributed.attention(**narrowed, group=group), torch.float32)


def test_autocast(on_ranks):
    on_ranks(2, under_autocast)


GOOD = {
    "attention": lambda: inputs(Tq=8, Tk=8),
    "ssd": lambda: scan_inputs(b=1, T=8) | {"cu_seqlens": offsets(4, 20)},
    "causal_conv1d": lambda: conv_inputs(T=8),
    "delta_rule": lambda: rule_inputs(T=8),
    "sparse_attention": lambda: attention_inputs(8, 8, 4, 32, 3),
    "moe_experts": lambda: layer(T=8),
    "unshard": lambda: {"x": randn(2, 8)},
}
# The function, its changed arguments, the error, and whether every rank makes the change.
BAD = [
    ("attention", lambda q, **_: {"q": q[:, :, :2]}, r"q is .*4, 64\).* on rank 0 and .*2, 64", 0),
    ("attention", lambda q, **_: {"q": q[:, :3]}, r"q has \[8, 8, 8, 3\] tokens", 0),
    ("attention", lambda v, **_: {"v": v[:, :7]}, r"v has sizes \[8, 8, 8, 7\]", 0),
    ("attention", lambda k, **_: {"k": k.float()}, "k is torch.bfloat16", 0),
    ("attention", lambda k, **_: {"k": k.to("meta")}, "apart, on meta", 0),
    ("attention", lambda k, **_: {"k": k.requires_grad_()}, "with a gradient on rank 3", 0),
    ("attention", lambda **_: {"k": None}, "None on rank 3", 0),
    ("attention", lambda **_: {"window": (1, 2)}, r"window is None on rank 0 and \(1, 2\)", 0),
    ("attention", lambda **_: {"q": None}, "q has no axis", 1),
    ("attention", lambda **_: {"softcap": -1.0}, "softcap is -1.0", 1),
    ("ssd", lambda **_: {"cu_seqlens": offsets(5, 19)}, r"holding \[0, 5, 24\]", 0),
    ("ssd", lambda **_: {"cu_seqlens": offsets(4, 20).to("meta")}, "apart, on meta", 0),
    ("delta_rule", lambda g, **_: {"g": g[:, :7]}, "g has sizes", 0),
    ("delta_rule", lambda **_: {"normalize_qk": True}, "normalize_qk is False on rank 0", 0),
    ("delta_rule", lambda **_: {"beta": None}, "beta is of type NoneType", 1),
    ("delta_rule", lambda **_: {"scale": "1"}, "scale is '1'", 1),
    ("ssd", lambda dt, **_: {"dt": dt[:, :7]}, "dt has sizes", 0),
    ("ssd", lambda **_: {"cu_seqlens": offsets(33)}, "at or before 32", 1),
    ("ssd", lambda **_: {"dt_limit": 3}, "dt_limit is 3", 1),
    ("causal_conv1d", lambda weight, **_: {"weight": weight[:, :3]}, "weight is", 0),
    ("causal_conv1d", lambda **_: {"return_final_states": True}, "return_final_states is", 0),
    ("sparse_attention", lambda indices, **_: {"indices": indices[:7]}, "indices has sizes", 0),
    ("sparse_attention", lambda kv, **_: {"kv": kv[:2]}, "kv has .* tokens", 0),
    ("moe_experts", lambda w_down, **_: {"w_down": w_down[:3]}, "w_down has sizes", 0),
    ("moe_experts", lambda hidden, **_: {"hidden": hidden[:3]}, "expert_ids has sizes", 0),
    ("moe_experts", lambda **x: {k: x[k][:0] for k in x if k[1] == "_"}, "some on each", 0),
    ("moe_experts", lambda **_: {"activation": "mish"}, "activation is 'mish'", 1),
    ("unshard", lambda **_: {"dim": 0}, "x is", 0),
    ("unshard", lambda **_: {"dim": 2}, "dim is 2", 1),
]


def refused(group, index):
    name, change, message, everywhere = BAD[index]
    function, arguments = getattr(distributed, name), GOOD[name]()
    if everywhere or group.rank() == 3:
        arguments |= change(**arguments)
    with pytest.raises((ValueError, TypeError), match=message):
        function(**arguments, group=group)
    function(**GOOD[name](), group=group)  # the ranks are still in step


@pytest.mark.parametrize("index", range(len(BAD)))
def test_a_bad_call_raises_on_every_rank(on_ranks, index):
    on_ranks(4, refused, index)


def past_a_limit(group, name):
    """Only rank 0 is past the limit, which is lowered to just what rank 1 needs."""
    extra, ids = int(group.rank() == 0), torch.zeros(4, 2, dtype=torch.int64, device=DEVICE)
    function, limit, value, arguments = {
        "queries": ("attention", "B × Tq × Hq", 16, inputs(1, 8 + extra, 4)),
        "keys": ("attention", "Tk", 7, inputs(1, 2, 4, 1, 1)),
        "ssd": ("ssd", "_core.sequences.MAX_LENGTH", 8, scan_inputs(T=8 + extra)),
        "conv": ("causal_conv1d", "_core.sequences.MAX_LENGTH", 8, conv_inputs(T=8 + extra)),
        "experts": ("moe_experts", "E", 2, layer(T=4, E=2 + extra)),
        "arrivals": (
            "moe_experts",
            "_core.checks.MAX_ROWS",
            8,
            layer(T=4, k=2) | {"expert_ids": ids},
        ),
    }[name]
    if name == "keys":  # the last query, which is rank 0's, sees all 8
        arguments["causal"] = True
    if limit in LIMITS[function]:
        backend, lowered = "triton", mock.patch.dict(LIMITS[function], {limit: value})
    else:
        backend, lowered = "torch", mock.patch(f"mixkern.{limit}", value)
    with lowered, pytest.raises(ValueError, match="most"):
        getattr(distributed, function)(**arguments, backend=backend, group=group)
    return unshard(torch.full((1, 2), group.rank()), group=group).tolist()


@needs_triton
@pytest.mark.parametrize("name", ["queries", "keys", "ssd", "conv", "experts", "arrivals"])
def test_a_size_limit_that_one_rank_meets_raises_on_every_rank(on_ranks, name):
    assert on_ranks(2, past_a_limit, name) == [[[0, 1, 1, 0]]] * 2  # the ranks are still in step


def expanded_pool(group):
    tensors = conv_inputs(T=8) | {"state_indices": torch.arange(2, device=DEVICE)}
    if group.rank():
        tensors["initial_states"] = tensors["initial_states"][:1].expand(2, -1, -1)
    with pytest.raises(ValueError, match="expanded view is False on rank 0 and True on rank 1"):
        distributed.causal_conv1d(**tensors, group=group)


def test_one_expanded_pool_raises_on_every_rank(on_ranks):
    on_ranks(2, expanded_pool)


def crossed(group):
    name = "ssd" if group.rank() else "attention"
    with pytest.raises(ValueError, match="the function is attention on rank 0 and ssd on rank 1"):
        getattr(distributed, name)(**GOOD[name](), group=group)


def test_different_functions_raise_on_every_rank(on_ranks):
    on_ranks(2, crossed)
