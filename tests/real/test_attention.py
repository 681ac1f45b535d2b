"""Trained heads are sharp and lean on the first token, which random ones do not."""

import pytest
import torch

import mixkern
from mixkern.ops.attention.kernels.configs import HOPPER_LOGITS
from tests.real.capture import LAYERS, TOKENS
from tests.support import BACKENDS, DEVICE, DTYPES, check_against_reference

each_backend = pytest.mark.parametrize("backend", BACKENDS)


def layers_as_a_batch(real, dtype=torch.bfloat16):
    return {x: torch.stack([real[f"{x}.{layer}"] for layer in LAYERS]).to(dtype) for x in "qkv"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@each_backend
def test_causal(real, dtype, backend):
    tensors = layers_as_a_batch(real, dtype)
    check_against_reference(mixkern.attention, tensors, backend, causal=True, return_lse=True)


@pytest.mark.slow
@each_backend
def test_window_sinks_and_softcap(real, backend):
    tensors = layers_as_a_batch(real) | {"sinks": torch.linspace(-4, 8, 9, device=DEVICE)}
    options = dict(causal=True, window=100, softcap=20.0)
    check_against_reference(mixkern.attention, tensors, backend, **options)


@each_backend
def test_decoding_a_padded_batch(real, backend):
    tensors = layers_as_a_batch(real)
    tensors["q"] = tensors["q"][:, -1:]
    options = dict(causal=True, kv_start=torch.tensor([37, 0], device=DEVICE))
    check_against_reference(mixkern.attention, tensors, backend, gradients=False, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 100])
def test_a_batch_large_enough_for_the_hopper_kernel(real, window):
    copies = HOPPER_LOGITS // (2 * 9 * TOKENS * (window or TOKENS)) + 1
    tensors = {name: x.repeat(copies, 1, 1, 1) for name, x in layers_as_a_batch(real).items()}
    options = dict(causal=True, window=window, return_lse=True)
    check_against_reference(mixkern.attention, tensors, "triton", gradients=False, **options)
