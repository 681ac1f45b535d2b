"""Calls that reach the router's kernel, for tests/builds.py."""

import mixkern
from tests.ops.blanks import BF16, empty, labelled


def softmax(E, topk):
    mixkern.route(empty(2, E, dtype=BF16), topk, backend="triton")


def grouped(E, groups):
    options = {"scoring": "sigmoid", "bias": empty(E), "groups": groups, "top_groups": 2}
    mixkern.route(empty(2, E), 8, **options, backend="triton")


def once():
    return labelled((softmax, 128, 8))


def every():
    return once() + labelled((softmax, 32, 4), (softmax, 4096, 1), (grouped, 256, 8))
