import pytest
import torch

import mixkern
from mixkern.distributed import moe_experts, shard, unshard
from tests.distributed.support import bytes_received, compare
from tests.ops.moe import cases
from tests.ops.packed import packed
from tests.support import DEVICE, assert_accurate

ROUTING = ["hidden", "expert_ids", "expert_weights"]


def split(group, tensors):
    """Seven experts share out unevenly."""
    return {
        name: shard(x, 0, group=group)
        if name in ROUTING
        else x.tensor_split(group.size())[group.rank()]
        for name, x in tensors.items()
    }


def layer(group, T, dtype=torch.float32, only=None, format=None, wrt=None, **options):
    tensors = cases.layer(T, k=3, E=7, dtype=dtype, activation=options.get("activation", "swiglu"))
    if only is not None:
        tensors["expert_ids"].fill_(only)
    frozen = ["w_up", "w_down"] if format else []
    floats = [k for k in tensors if k not in ["expert_ids", *frozen]]
    exact = tensors | {k: tensors[k].double().detach() for k in floats}
    leaves = {k: (tensors[k].requires_grad_(), exact[k].requires_grad_()) for k in wrt or floats}
    parts = split(group, tensors)
    for name in frozen:
        parts[name], exact[name] = (cases.group(x[name], format) for x in (parts, exact))
    out = moe_experts(**parts, **options, group=group)
    expected = mixkern.moe_experts(**exact, **options | {"backend": "reference"})
    assert out.dtype == dtype
    compare(group, [unshard(out, 0, group=group)], [expected], leaves, dtype)


def on_packed_weights(group):
    torch.manual_seed(0)
    tensors = cases.layer(E=4, D=64, inner=32, dtype=torch.float32)
    whole = {name: packed("int4", *tensors[name].shape) for name in ("w_up", "w_down")}
    own = {
        name: w._replace(**{x: getattr(w, x).chunk(2)[group.rank()] for x in ("codes", "scales")})
        for name, w in whole.items()
    }
    routing = [tensors[name] for name in ("hidden", "expert_ids", "expert_weights")]
    expected = mixkern.moe_experts(*routing, **whole, backend="reference")
    assert_accurate(moe_experts(*routing, **own, group=group), expected, torch.float32)
    own["w_up"] = own["w_up"]._replace(scales=own["w_up"].scales[group.rank() :])
    with pytest.raises(ValueError, match="of several sizes"):
        moe_experts(*routing, **own, group=group)


def test_packed_weights(on_ranks):
    on_ranks(2, on_packed_weights)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("T", [0, 1, 37])
@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
def test_values_and_gradients(on_ranks, size, T, activation):
    on_ranks(size, layer, T, activation=activation)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("only", [6, -1])
@pytest.mark.parametrize("wrt", [None, ["w_down"], ["expert_weights"]])
def test_ranks_that_receive_no_tokens(on_ranks, backend, only, wrt):
    on_ranks(4, layer, 9, only=only, wrt=wrt, backend=backend)


@pytest.mark.parametrize("format", [None, "mxfp4", "block-2d"])
def test_bfloat16_and_quantized_weights(on_ranks, format):
    on_ranks(4, layer, 37, torch.bfloat16, format=format, activation="gpt_oss", limit=7.0)


def traffic(group):
    tensors = cases.layer(T=8, E=4) | {"expert_ids": torch.tensor([[0, 1]] * 8, device=DEVICE)}
    return bytes_received(group, lambda: moe_experts(**split(group, tensors), group=group))


def test_a_token_visits_a_rank_once(on_ranks):
    row, routing = 80 * 2, 2 * (8 + 4)
    assert on_ranks(2, traffic) == [4 * (row + routing), 4 * row]
