"""Adapters call submodules, so hooks, offloading and replicas work."""

import copy

import pytest
import torch
from torch import nn

import mixkern
from tests.hf import rows, tiny
from tests.support import DEVICE

accelerate = pytest.importorskip("accelerate")


@pytest.mark.parametrize("name", tiny.MODELS)
@torch.no_grad()
def test_every_module_with_weights_is_called(name):
    model, called = tiny.patched(tiny.build(name)), set()
    for module in model.modules():
        module.register_forward_hook(lambda module, *_: called.add(module))
    model(tiny.batch()[0])
    for path, module in model.named_modules():
        assert module in called or not list(module.parameters(recurse=False)), path


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("name", [*tiny.KINDS, "mamba2"])
@torch.no_grad()
def test_offloaded_weights(name, patch_first):
    stock, drawn = tiny.build(name), rows.draw(0)
    model = tiny.patched(stock) if patch_first else copy.deepcopy(stock)
    accelerate.cpu_offload(model, torch.device(DEVICE))
    mixkern.patch(model)
    rows.check_logits(model, stock, drawn)
    tiny.check_pieces(model, stock, lengths=(33,))
    assert all(weight.is_meta for weight in model.parameters())


@pytest.mark.parametrize("name", tiny.KINDS)
@torch.no_grad()
def test_a_replica_reads_its_own_weights(name):
    """As `nn.DataParallel` makes one: shallow copies of the modules, with other tensors."""
    stock, drawn = tiny.build(name), rows.draw(0)
    model = tiny.patched(stock)
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in replicas.items():
        replica._modules = {key: replicas.get(child) for key, child in module._modules.items()}
        for key, weight in module._parameters.items():
            setattr(replica, key, None if weight is None else weight.detach().clone())
    for weight in model.parameters():
        weight.fill_(torch.nan)
    rows.check_logits(replicas[model], stock, drawn)


@pytest.mark.gpu
@pytest.mark.parametrize("name", tiny.KINDS)
def test_data_parallel(name):
    stock = tiny.build(name, use_cache=False)
    model = tiny.patched(stock).train()
    rows.check_backward(model, stock, rows.draw(5), call=nn.DataParallel(model, [0, 0]))
