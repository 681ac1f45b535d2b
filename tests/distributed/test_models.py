"""Whole models: the example, and patched ones under PyTorch's data-parallel wrappers."""

import copy

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import mixkern
from examples import context_parallel
from mixkern._core.accuracy import relative_error
from tests.hf import rows, tiny
from tests.support import DEVICE


def test_the_example_learns_alike_on_one_rank_and_on_four(on_ranks):
    (alone,), spread = (on_ranks(size, context_parallel.train, DEVICE, 15) for size in (1, 4))
    assert alone[-1] < 0.8 * alone[0]
    assert spread == [pytest.approx(alone, rel=1e-4)] * 4


def compiled(group):
    model = context_parallel.Hybrid().to(DEVICE)
    ids = torch.randint(context_parallel.VOCAB, (2, 10), device=DEVICE)
    outs = [one(ids, group) for one in (torch.compile(model, backend="aot_eager"), model)]
    grads = [torch.autograd.grad(out.square().mean(), model.taps)[0] for out in outs]
    torch.testing.assert_close(*zip(outs, grads, strict=True))


def test_a_compiled_model_leaves_the_calls_out_of_its_graphs(on_ranks):
    on_ranks(2, compiled)


def train(group, name, wrapper):
    """Two steps on a row for each rank, against the stock model's on both rows."""
    # gloo gathers parameters only on the CPU.
    device = "cpu" if wrapper == "fsdp2" else DEVICE
    stock = tiny.build(name).to(device).train()
    model = wrapped = tiny.patched(stock)
    if wrapper == "ddp":
        sparse = name.startswith("deepseek")  # the language loss does not reach an indexer
        wrapped = DistributedDataParallel(model, process_group=group, find_unused_parameters=sparse)
    else:
        for module in *model.base_model.layers, model:
            fully_shard(module, mesh=DeviceMesh.from_group(group, device))
    ids = torch.randint(3, tiny.VOCAB, (2, 33), device=device)
    with torch.backends.cudnn.flags(allow_tf32=False):
        for one, batch in (stock, ids), (wrapped, ids[group.rank(), None]):
            optimizer = torch.optim.SGD(one.parameters(), lr=0.01)
            for _ in range(2):
                optimizer.zero_grad()
                loss = one(batch, labels=batch, use_cache=False).loss
                loss.backward()
                optimizer.step()
    pairs = [
        (ours.grad.full_tensor() if wrapper == "fsdp2" else ours.grad, theirs.grad)
        for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True)
        if theirs.grad is not None
    ]
    tiny.assert_close(
        *(torch.cat([g.flatten() for g in side]) for side in zip(*pairs, strict=True))
    )


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize(
    "name",
    [
        "gpt_oss",
        "granitemoehybrid",
        "deepseek_v32",
        "deepseek_v4",
        "qwen3_5_text",
        *[pytest.param(x, marks=pytest.mark.slow) for x in ("kimi_linear", "olmo_hybrid", "lfm2")],
    ],
)
def test_a_patched_model_trains(on_ranks, name, wrapper):
    tiny.skip_if_too_old(tiny.config(name))
    on_ranks(2, train, name, wrapper)


def fuse_after_sharding(group, own_unit):
    stock = tiny.build("llama", num_hidden_layers=1).cpu().train()
    model, mesh = copy.deepcopy(stock), DeviceMesh.from_group(group, "cpu")
    for module in *model.model.layers, *[model.lm_head] * own_unit, model:
        fully_shard(module, mesh=mesh)
    mixkern.patch(model, fused_loss=True)
    ids = torch.arange(3, 12)[None]
    ours, theirs = (one(ids, labels=ids) for one in (model, stock))
    assert ours.logits is None
    (ours.loss + theirs.loss).backward()
    for name, weight in stock.named_parameters():
        tiny.assert_close(model.get_parameter(name).grad.full_tensor(), weight.grad, name)


@pytest.mark.parametrize("own_unit", [False, True])
def test_the_loss_is_fused_in_a_model_that_is_sharded_already(on_ranks, own_unit):
    on_ranks(2, fuse_after_sharding, own_unit)


def cast_the_heads_output(group):
    """The tokens' losses add up to more than float16 holds."""
    stock = tiny.build("llama", num_hidden_layers=1).cpu().train()
    stock.lm_head.weight.data *= 1000
    model, mesh = copy.deepcopy(stock), DeviceMesh.from_group(group, "cpu")
    mixkern.patch(model, fused_loss=True)
    policy = MixedPrecisionPolicy(output_dtype=torch.float16)
    fully_shard(model.lm_head, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh)
    ids = torch.arange(3, 68)[None]
    ours, theirs = (one(ids, labels=ids, num_items_in_batch=64).loss for one in (model, stock))
    assert 64 * theirs > torch.finfo(torch.float16).max
    torch.testing.assert_close(ours.half(), theirs.half())


def test_a_fused_loss_survives_fsdp2s_cast_of_the_heads_output(on_ranks):
    on_ranks(2, cast_the_heads_output)


def train_in_fp8(group, wrapper):
    """Two steps on the same row on every rank, against the same model unwrapped."""
    device = "cpu" if wrapper == "fsdp2" else DEVICE
    alone = tiny.build("mixtral", num_hidden_layers=1, num_local_experts=2).to(device).train()
    mixkern.patch(alone, fp8=True)
    model = wrapped = copy.deepcopy(alone)
    if wrapper == "ddp":
        wrapped = DistributedDataParallel(model, process_group=group)
    else:
        for module in *model.base_model.layers, model:
            fully_shard(module, mesh=DeviceMesh.from_group(group, device))
    ids, outs = torch.arange(3, 36, device=device)[None], []
    for one in alone, wrapped:
        optimizer = torch.optim.SGD(one.parameters(), lr=0.5)
        for _ in range(2):
            optimizer.zero_grad()
            out = one(ids, labels=ids, use_cache=False)
            out.loss.backward()
            optimizer.step()
        outs.append(out.logits)
    tiny.assert_close(*outs)
    layer = model.base_model.layers[0]
    for module in layer.self_attn.q_proj, layer.mlp.experts:
        assert (module._mixkern_state.nbytes > 0) == (wrapper == "ddp")


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_fp8_follows_the_optimizer(on_ranks, wrapper):
    on_ranks(2, train_in_fp8, wrapper)


def train_in_bfloat16(group, name):
    """Packed rows under FSDP2's mixed precision, which copies a layer's keywords to cast them."""
    # With all its experts chosen, no token's route can flip and drown the gradients' error.
    routing = {"num_experts_per_tok": 4} if name == "gpt_oss" else {}
    exact, drawn = tiny.build(name, use_cache=False, **routing).cpu().train(), rows.draw(0)
    drawn = rows.Rows(*(x.cpu() for x in vars(drawn).values()))
    model, stock = copy.deepcopy(exact), copy.deepcopy(exact).bfloat16()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    mixkern.patch(model)
    for module in *model.base_model.layers, model.base_model, model:
        fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"), mp_policy=policy)
    expected = rows.alone(exact, drawn)
    outs = model(**drawn.marked_by("position_ids")).logits[drawn.real], rows.alone(stock, drawn)
    seed = torch.randn_like(expected)
    for out in expected, *outs:
        out.float().backward(seed)

    def errors(one, out):
        """The median token's and the median weight's: a few tokens choose other keys or experts."""
        gradients = [
            relative_error(getattr(ours.grad, "full_tensor", ours.grad.clone)(), theirs.grad)
            for ours, theirs in zip(one.parameters(), exact.parameters(), strict=True)
            if theirs.grad is not None
        ]
        logits = list(map(relative_error, out, expected))
        return torch.stack([torch.tensor(x).median() for x in (logits, gradients)])

    assert (errors(model, outs[0]) <= 2 * errors(stock, outs[1])).all()
    mixkern.unpatch(model)
    ids = drawn.ids[:, :5]
    assert relative_error(model(ids).logits, stock(ids).logits) < 1e-2


@pytest.mark.parametrize("name", ["gpt_oss", "granitemoehybrid", "deepseek_v32"])
def test_fsdp2_with_mixed_precision_on_packed_rows(on_ranks, name):
    on_ranks(2, train_in_bfloat16, name)
