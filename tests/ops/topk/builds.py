"""Calls that reach the selection's kernel, for tests/builds.py."""

import torch

import mixkern
from tests.ops.blanks import labelled, zero_indices


def topk(count):
    edge = zero_indices(8).long()
    mixkern.select_topk(torch.empty(8, 64), count, edge, edge, backend="triton")


def once():
    return labelled((topk, 512))


def every():
    return once() + labelled((topk, 2048), (topk, 4096))
