"""Calls that reach the loss's kernels, for tests/builds.py."""

import torch

import mixkern
from tests.ops.blanks import BF16, F16, F32, backward, empty, labelled, zero_indices


def loss(V, dtype=BF16, options=False, training=True):
    extras = {"bias": empty(V), "softcap": 30.0, "label_smoothing": 0.1} if options else {}
    tensors = empty(2, 8, dtype=dtype), empty(V, 8, dtype=dtype), zero_indices(2)
    with torch.set_grad_enabled(training):
        result = mixkern.linear_cross_entropy(*tensors, **extras, backend="triton")
    if training:
        backward(result)


def once():
    return labelled((loss, 151936))


def every():
    return once() + labelled(
        (loss, 151936, BF16, False, False),
        (loss, 262144, BF16, True),
        (loss, 151936, F32),
        (loss, 50257),
        (loss, 50257, F16, True),
        (loss, 1000, F32, True),
        (loss, 1),
    )
