"""Whole models: the example, and patched ones under PyTorch's data-parallel wrappers."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from examples import context_parallel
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
    from tests.hf import tiny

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
        for one, rows in (stock, ids), (wrapped, ids[group.rank(), None]):
            optimizer = torch.optim.SGD(one.parameters(), lr=0.01)
            for _ in range(2):
                optimizer.zero_grad()
                loss = one(rows, labels=rows, use_cache=False).loss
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
@pytest.mark.parametrize("name", ["gpt_oss", "granitemoehybrid", "deepseek_v32", "deepseek_v4"])
def test_a_patched_model_trains(on_ranks, name, wrapper):
    on_ranks(2, train, name, wrapper)
